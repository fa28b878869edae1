//! Finding a waveform and its sample rate.

use std::borrow::Cow;

use bytemuck::{cast_slice, cast_slice_mut};
use feedline_core::{ArrayView, DType, Fault, Field, Fields, Kind, Result, Schema, Shape, Value};

use crate::convert;
use crate::define::ensure;
use crate::fields::find_field;

/// The field that has each sample's rate, which outlasts callables and packing.
pub const RATE_FIELD: &str = "sample_rate";
/// No waveform may have more values, so that a wrong header is an error and not an allocation.
pub const SAMPLE_LIMIT: usize = 1 << 30;
pub const RATE_LIMIT: u32 = 1_000_000;
const MOST_CHANNELS: usize = 64;

pub fn check_rate(name: &str, rate: u32) -> Result<()> {
    ensure((1..=RATE_LIMIT).contains(&rate), || {
        format!("{name} must be from 1 to {RATE_LIMIT}, not {rate}")
    })
}

/// The position of the array over time that is called `wanted`, or else was meant.
pub fn find_timed(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let is_timed = |field: &Field| field.kind == Kind::Audio || field.rate.is_some();
    let position = find_field(schema, wanted, &["audio", "input_features"], is_timed)?;
    let field = &schema.fields[position];
    ensure(
        field.kind == Kind::Unknown || field.shape.as_ref().is_some_and(|shape| !shape.is_empty()),
        || {
            let advice =
                if field.kind == Kind::Bytes { "; put DecodeAudio() before it" } else { "" };
            format!("it needs an array, but {:?} is {}{advice}", field.name, field.type_name())
        },
    )?;
    Ok(position)
}

/// The same for a waveform, which is float32 in the schema afterwards.
pub fn find_waveform(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let position = find_timed(schema, wanted)?;
    let field = &mut schema.fields[position];
    let is_float =
        matches!(field.dtype, None | Some(DType::F32 | DType::F64 | DType::F16 | DType::BF16));
    let is_spectrogram = field.kind == Kind::Array && field.rate.is_some();
    ensure(
        is_float && !is_spectrogram && field.shape.as_ref().is_none_or(|shape| shape.len() <= 2),
        || {
            format!(
                "it needs a waveform of floats from -1 to 1, but {:?} is {}",
                field.name,
                field.type_name()
            )
        },
    )?;
    if field.kind != Kind::Unknown {
        (field.kind, field.dtype, field.nullable) = (Kind::Audio, Some(DType::F32), false);
    }
    Ok(position)
}

/// The position of the field for the rate of `waveform`, which no other may rely on.
pub fn add_rate_field(schema: &mut Schema, waveform: usize) -> Result<usize> {
    let relies = |(at, own): &(usize, &Field)| {
        *at != waveform && own.kind == Kind::Audio && own.rate.is_none()
    };
    let other = schema.fields.iter().enumerate().find(relies).map(|(_, own)| &own.name);
    ensure(other.is_none(), || {
        format!(
            "{RATE_FIELD:?} has the rate of {:?}; decode that with sample_rate=",
            other.cloned().unwrap_or_default()
        )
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

/// Where a waveform's rate is known from.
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
        let rate = rate.filter(|rate| (1..=RATE_LIMIT).contains(rate));
        rate.map(Some).ok_or_else(|| Fault::bad_data(format!("its {RATE_FIELD} is no sample rate")))
    }
}

/// Channels, one after another.
pub struct Waveform<'a> {
    pub values: Cow<'a, [f32]>,
    pub len: usize,
    /// `None` if there is no such axis.
    pub channels: Option<usize>,
}

impl<'a> Waveform<'a> {
    pub fn of(array: ArrayView<'a>) -> Result<Self, Fault> {
        let (channels, len) = match *array.shape {
            [len] if len > 0 => (None, len),
            [channels, len] if channels > len.max(MOST_CHANNELS) => {
                let shape = array.shape;
                return Err(Fault::fatal(format!(
                    "the waveform is {shape:?}, but time must be its last axis"
                )));
            }
            [channels, len] if channels * len > 0 => (Some(channels), len),
            _ => {
                return Err(Fault::bad_data(format!(
                    "the waveform has the shape {:?}",
                    array.shape
                )));
            }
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

    /// The shape of a result that has `own` for each channel.
    pub fn shape_with(&self, own: &[usize]) -> Shape {
        self.channels.into_iter().chain(own.iter().copied()).collect()
    }
}
