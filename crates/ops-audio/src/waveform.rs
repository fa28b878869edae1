//! Finding a waveform and its sample rate.

use std::borrow::Cow;

use feedline_op_kit::prelude::*;

/// The field that stores each sample's rate, so that it survives callables and packing.
pub const RATE_FIELD: &str = "sample_rate";
/// Limits a waveform's size, so that a corrupt header causes an error, not a huge allocation.
pub const MAX_VALUES: usize = 1 << 30;
pub const MAX_SAMPLE_RATE: u32 = 1_000_000;
const MAX_CHANNELS: usize = 64;

pub fn check_rate(name: &str, rate: u32) -> Result<()> {
    check_between(name, rate, 1, MAX_SAMPLE_RATE)
}

/// The position of the field `wanted`, or by default of the waveform or spectrogram.
pub fn find_time_series(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let is_time_series = |field: &Field| field.kind == Kind::Audio || field.rate.is_some();
    let position = find_field(schema, wanted, &["audio", "input_features"], is_time_series)?;
    let field = &schema.fields[position];
    let has_axes = field.shape.as_ref().is_some_and(|shape| !shape.is_empty());
    let advice = if field.kind == Kind::Bytes { "put DecodeAudio() before it" } else { "" };
    check_type(has_axes || field.kind == Kind::Unknown, field, "an array", advice)?;
    Ok(position)
}

/// Like [`find_time_series`], but requires a waveform, and makes it float32 in the schema.
pub fn find_waveform(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let position = find_time_series(schema, wanted)?;
    let field = &mut schema.fields[position];
    let is_float = field.dtype.is_none_or(DType::is_float);
    let is_spectrogram = field.kind == Kind::Array && field.rate.is_some();
    let has_few_axes = field.shape.as_ref().is_none_or(|shape| shape.len() <= 2);
    let is_waveform = is_float && !is_spectrogram && has_few_axes;
    check_type(is_waveform, field, "a waveform of floats from -1 to 1", "")?;
    if field.kind != Kind::Unknown {
        field.kind = Kind::Audio;
        field.dtype = Some(DType::F32);
        field.nullable = false;
    }
    Ok(position)
}

/// Adds the field for the rate of `waveform`. Fails if another waveform's rate is stored there.
pub fn add_rate_field(schema: &mut Schema, waveform: usize) -> Result<usize> {
    let relies = |(at, field): &(usize, &Field)| {
        *at != waveform && field.kind == Kind::Audio && field.rate.is_none()
    };
    let other = schema.fields.iter().enumerate().find(relies).map(|(_, field)| &field.name);
    ensure(other.is_none(), || {
        let other = other.cloned().unwrap_or_default();
        format!("{RATE_FIELD:?} has the rate of {other:?}; decode that with sample_rate=")
    })?;
    let field = Field::array(RATE_FIELD, DType::I64, &[]);
    let at = schema.position(RATE_FIELD).unwrap_or(schema.fields.len());
    schema.fields.splice(at..schema.fields.len().min(at + 1), [field]);
    Ok(at)
}

/// Sets the length of the last axis.
pub fn set_length(field: &mut Field, length: Option<usize>) {
    field.shape.iter_mut().flat_map(|shape| shape.last_mut()).for_each(|last| *last = length);
}

/// Where a waveform's sample rate comes from.
#[derive(Clone, Copy)]
pub enum Rate {
    Fixed(u32),
    InField(usize),
    Unknown,
}

impl Rate {
    pub fn of(schema: &Schema, waveform: usize) -> Self {
        match (schema.fields[waveform].rate, schema.position(RATE_FIELD)) {
            (Some(rate), _) => Rate::Fixed(rate as u32),
            (None, Some(field)) => Rate::InField(field),
            (None, None) => Rate::Unknown,
        }
    }

    pub fn read(self, fields: &mut dyn Fields) -> Result<Option<u32>, Fault> {
        let field = match self {
            Rate::Fixed(rate) => return Ok(Some(rate)),
            Rate::InField(field) => field,
            Rate::Unknown => return Ok(None),
        };
        let value = fields.take(field)?;
        let number = value.as_array().filter(|array| array.shape().is_empty());
        let rate = number.map(|array| array.dtype().read_f32(array.bytes()) as u32);
        fields.put(field, value);
        let rate = rate.filter(|rate| (1..=MAX_SAMPLE_RATE).contains(rate));
        rate.map(Some)
            .ok_or_else(|| Fault::bad_data(format!("its {RATE_FIELD} is not a valid sample rate")))
    }
}

/// A waveform in planar layout: one channel after another.
pub struct Waveform<'a> {
    pub values: Cow<'a, [f32]>,
    pub len: usize,
    /// `None` if the array has no channel axis.
    pub channels: Option<usize>,
}

impl<'a> Waveform<'a> {
    pub fn of(array: ArrayView<'a>) -> Result<Self, Fault> {
        let shape = array.shape;
        let (channels, len) = match *shape {
            [len] if len > 0 => (None, len),
            [channels, len] if channels > len.max(MAX_CHANNELS) => {
                return Err(Fault::fatal(format!(
                    "the waveform is {shape:?}, but time must be its last axis"
                )));
            }
            [channels, len] if channels * len > 0 => (Some(channels), len),
            _ => return Err(Fault::bad_data(format!("the waveform has the shape {shape:?}"))),
        };
        let values = if array.dtype == DType::F32 {
            Cow::Borrowed(cast_slice(array.bytes))
        } else {
            let mut values = vec![0.0; array.bytes.len() / array.dtype.size()];
            convert(array.dtype, array.bytes, DType::F32, cast_slice_mut(&mut values))?;
            Cow::Owned(values)
        };
        Ok(Self { values, len, channels })
    }

    pub fn in_value(value: &'a Value) -> Result<Self, Fault> {
        Self::of(value.as_array().ok_or_else(|| Fault::bad_data("it has no waveform"))?.view())
    }

    pub fn each_channel(&self) -> impl Iterator<Item = &[f32]> {
        self.values.chunks_exact(self.len)
    }

    /// The shape of a result that has the shape `per_channel` for each channel.
    pub fn shape_with(&self, per_channel: &[usize]) -> Shape {
        self.channels.into_iter().chain(per_channel.iter().copied()).collect()
    }
}
