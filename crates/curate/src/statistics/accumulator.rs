//! What is gathered of one field's values.

use std::borrow::Cow;
use std::collections::BTreeMap;

use feedline_core::{Array, DType, Field, Kind, Value};
use serde::{Deserialize, Serialize};

use super::FieldStatistics;
use super::moments::{self, Moments};
use super::sizes::Histogram;

const MAX_CLASSES: usize = 100_000;
const MAX_CLASS_NAME: usize = 200;
const MAX_COLUMNS: usize = 1 << 16;
const MAX_COLOURS: usize = 4;

/// How an array's numbers are told apart.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Form {
    /// The channels' axis, as NumPy counts: 0 or -1.
    axis: Option<i8>,
    channels: usize,
    /// The value of a white pixel, for an image of uint8 or uint16.
    white: Option<f64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Class {
    Number(i128),
    Name(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Accumulator {
    present: u64,
    numbers: u64,
    form: Option<Form>,
    channels: Vec<Moments>,
    classes: BTreeMap<Class, u64>,
    /// Whether a value was no class, or the classes were too many.
    is_classless: bool,
    sizes: BTreeMap<Cow<'static, str>, Histogram>,
}

impl Form {
    fn of(array: &Array, field: Option<&Field>, given: Option<i8>) -> Self {
        let shape = array.shape();
        let is_u8 = array.dtype() == DType::U8;
        let volume = field.filter(|field| field.kind == Kind::Volume);
        let is_pixels =
            is_u8 && volume.is_none() && matches!(shape, [_, _] | [_, _, 1..=MAX_COLOURS]);
        let is_image = is_pixels || field.is_some_and(|field| field.kind == Kind::Image);
        let axis = match (shape, volume) {
            ([1..=MAX_COLUMNS], _) => Some(-1),
            ([1..=MAX_COLUMNS, _, ..], _) if given == Some(0) => given,
            ([_, .., 1..=MAX_COLUMNS], _) if given == Some(-1) => given,
            ([_, _, _, _], Some(volume)) => Some(if volume.channels_last { -1 } else { 0 }),
            (_, Some(_)) => None,
            ([_, _, _], _) if is_image => Some(-1),
            ([1..=MAX_COLOURS, _, _, ..], _) => Some(0),
            ([_, _, .., 1..=MAX_COLOURS], _) => Some(-1),
            _ => None,
        };
        let channels = axis.map_or(1, |axis| shape[if axis == 0 { 0 } else { shape.len() - 1 }]);
        let has_white = is_image && matches!(array.dtype(), DType::U8 | DType::U16);
        Self { axis, channels: channels.max(1), white: has_white.then(|| array.dtype().white()) }
    }

    /// The names of the axes other than the channels', which a list of numbers has too.
    fn sizes(self, shape: &[usize]) -> impl Iterator<Item = (&'static str, usize)> {
        let rest = match self.axis {
            Some(_) if shape.len() == 1 => shape,
            Some(0) => &shape[1..],
            Some(_) => &shape[..shape.len() - 1],
            None => shape,
        };
        let names: &[&str] = match rest.len() {
            2 => &["height", "width"],
            3 => &["depth", "height", "width"],
            _ => &["length"],
        };
        names.iter().copied().zip(rest.iter().copied())
    }
}

fn integer(array: &Array) -> Option<i128> {
    if array.dtype().is_float() || !array.shape().is_empty() {
        return None;
    }
    let mut number = [0i64];
    let output = bytemuck::cast_slice_mut(&mut number);
    feedline_ops::convert(array.dtype(), array.bytes(), DType::I64, output).ok()?;
    Some(if array.dtype() == DType::U64 { (number[0] as u64).into() } else { number[0].into() })
}

impl Accumulator {
    pub fn add(&mut self, value: &Value, field: Option<&Field>, channel_axis: Option<i8>) {
        let mut class = None;
        match value {
            Value::Null => return,
            Value::Array(array) => {
                self.add_array(array, Form::of(array, field, channel_axis));
                class = integer(array).map(Class::Number);
            }
            Value::Text(text) => {
                self.add_size("characters", text.chars().count());
                let is_name = !self.is_classless && text.len() <= MAX_CLASS_NAME;
                class = is_name.then(|| Class::Name(text.clone()));
            }
            Value::Bytes(bytes) => self.add_size("bytes", bytes.len()),
            Value::List(items) => self.add_size("length", items.len()),
            _ => {}
        }
        self.present += 1;
        self.count_classes(class.is_none(), class.map(|class| (class, 1)));
    }

    fn add_size(&mut self, name: &'static str, size: usize) {
        self.sizes.entry(name.into()).or_default().add(size);
    }

    fn add_array(&mut self, array: &Array, form: Form) {
        form.sizes(array.shape()).for_each(|(name, size)| self.add_size(name, size));
        self.numbers += array.shape().iter().product::<usize>() as u64;
        let divisor = self.adopt(form);
        let are_last = form.axis != Some(0);
        if divisor == 1.0 {
            return moments::add(&mut self.channels, array, are_last);
        }
        let mut own = vec![Moments::default(); self.channels.len()];
        moments::add(&mut own, array, are_last);
        self.channels.iter_mut().zip(own).for_each(|(all, own)| all.merge(own.divided(divisor)));
    }

    /// Arrays that differ in their channels are all taken as one channel, and images of 8 and 16
    /// bits on the scale of 8. It returns what the numbers of `form` must be divided by for that.
    fn adopt(&mut self, form: Form) -> f64 {
        let Some(own) = &mut self.form else {
            self.form = Some(form);
            self.channels = vec![Moments::default(); form.channels];
            return 1.0;
        };
        if (own.axis, own.channels) != (form.axis, form.channels) {
            let mut all = Moments::default();
            self.channels.drain(..).for_each(|channel| all.merge(channel));
            self.channels.push(all);
            own.axis = None;
            own.channels = 1;
        }
        let Some((ours, theirs)) = own.white.zip(form.white) else {
            own.white = None;
            return 1.0;
        };
        if theirs < ours {
            self.channels.iter_mut().for_each(|channel| *channel = channel.divided(ours / theirs));
            own.white = Some(theirs);
        }
        theirs / ours.min(theirs)
    }

    fn count_classes(
        &mut self,
        is_classless: bool,
        counts: impl IntoIterator<Item = (Class, u64)>,
    ) {
        if !self.is_classless {
            counts.into_iter().for_each(|(class, n)| *self.classes.entry(class).or_default() += n);
            self.is_classless = is_classless || self.classes.len() > MAX_CLASSES;
        }
        if self.is_classless {
            self.classes.clear();
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.present += other.present;
        self.numbers += other.numbers;
        let divisor = other.form.map_or(1.0, |form| self.adopt(form));
        let width = self.channels.len();
        for (at, channel) in other.channels.into_iter().enumerate() {
            self.channels[at % width].merge(channel.divided(divisor));
        }
        self.count_classes(other.is_classless, other.classes);
        for (name, sizes) in other.sizes {
            self.sizes.entry(name).or_default().merge(sizes);
        }
    }

    pub fn report(self, name: String, samples: u64) -> FieldStatistics {
        let scale = self.form.and_then(|form| form.white).unwrap_or(1.0);
        let each = |figure: fn(&Moments) -> f64| {
            let of = |own: &Moments| {
                Some(figure(own) / scale).filter(|n| own.count > 0.0 && n.is_finite())
            };
            self.channels.iter().map(of).collect()
        };
        let finite: u64 = self.channels.iter().map(|channel| channel.count as u64).sum();
        let count = |(class, count)| match class {
            Class::Number(number) => (serde_json::json!(number), count),
            Class::Name(name) => (name.into(), count),
        };
        let sizes =
            self.sizes.into_iter().filter_map(|(name, own)| Some((name.into(), own.report()?)));
        FieldStatistics {
            name,
            missing: samples - self.present,
            not_finite: self.numbers - finite,
            mean: each(|channel| channel.mean),
            std: each(Moments::std),
            min: each(|channel| channel.min),
            max: each(|channel| channel.max),
            scale,
            channel_axis: self.form.and_then(|form| form.axis),
            counts: (!self.is_classless).then(|| self.classes.into_iter().map(count).collect()),
            sizes: sizes.collect(),
        }
    }
}
