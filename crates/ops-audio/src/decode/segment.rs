//! Finds the segment of a file to decode, from the op's parameters or a manifest's fields.

use std::ops::Range;

use feedline_op_kit::prelude::*;

use super::input::Input;
use super::stream::Stream;
use super::times::{Role, TimeFieldName, Unit, fields_with, other_times};

/// How far rounded timestamps may extend past the end of a file, in seconds.
const MAX_OVERSHOOT: f64 = 0.05;
/// The error, in seconds, of a file length that was rounded to hundredths.
const MAX_ROUNDING: f64 = 0.011;
/// How far a clip that was cut and re-encoded may differ from its stated length, in seconds.
const MAX_CLIP_ERROR: f64 = 0.2;
const WHOLE_FILE_ADVICE: &str = "for whole files, pass DecodeAudio(offset=0)";

/// A time in seconds, or the name of the field that holds it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected seconds, or the name of a field")]
pub enum Seconds {
    /// The same for every sample.
    Fixed(f64),
    /// Read from each sample.
    Field(String),
}

impl_json_schema!(Seconds, {"anyOf": [{"type": "number"}, {"type": "string"}]});

impl From<f64> for Seconds {
    fn from(seconds: f64) -> Self {
        Self::Fixed(seconds)
    }
}

impl From<&str> for Seconds {
    fn from(field: &str) -> Self {
        Self::Field(field.into())
    }
}

enum Time {
    Fixed(f64),
    InField { at: usize, name: Name, unit: Unit },
}

/// Where each sample's segment comes from.
pub struct Segment {
    start: Option<Time>,
    /// An end or a duration.
    extent: Option<(Role, Time)>,
    /// Whether the fields were found by name. If so, their times may refer to a longer recording
    /// from which the file was cut.
    is_inferred: bool,
}

fn ambiguous(schema: &Schema, fields: &[usize], ambiguity: &str) -> Error {
    let names: Vec<_> = fields.iter().map(|&at| &schema.fields[at].name).collect();
    Error::Argument(format!(
        "the fields {names:?} may describe a segment of the audio, but {ambiguity}. If they hold \
         seconds, name them, as in DecodeAudio(offset={:?}), with duration= unless an end is among \
         them; for other units, rename them like \
         start_ms and end_ms, or start_sample and end_sample; {WHOLE_FILE_ADVICE}",
        names[0]
    ))
}

/// Refuses to decode whole files if fields with unrecognised names may describe a segment.
fn refuse_other_times(schema: &Schema) -> Result<()> {
    if let Some(pair) = other_times(schema) {
        return Err(ambiguous(schema, &pair, "their names do not say so"));
    }
    let is_nested = |field: &Field| field.kind == Kind::Object && &*field.name == "segment";
    ensure(!schema.fields.iter().any(is_nested), || {
        format!(
            "\"segment\" may hold the times of a segment; have a callable give them as the fields \
             \"start\" and \"end\" in its place; {WHOLE_FILE_ADVICE}"
        )
    })
}

impl Time {
    fn in_field(schema: &Schema, at: usize) -> Self {
        let name = schema.fields[at].name.clone();
        let unit = TimeFieldName::of(&name).map_or(Unit::Unstated, |meaning| meaning.unit);
        Self::InField { at, name, unit }
    }

    fn given(schema: &mut Schema, seconds: &Seconds) -> Result<Self> {
        let at = match seconds {
            Seconds::Fixed(seconds) => return Ok(Self::Fixed(*seconds)),
            Seconds::Field(name) => schema.require(name)?,
        };
        let field = &schema.fields[at];
        let is_scalar = field.shape.as_ref().is_some_and(Vec::is_empty);
        ensure(is_scalar || matches!(field.kind, Kind::Unknown | Kind::Object), || {
            format!("{:?} must hold a number of seconds, but is {}", field.name, field.type_name())
        })?;
        Ok(Self::in_field(schema, at))
    }

    /// The time in seconds. `None` for a missing value, or for a list such as word timestamps.
    fn read(
        &self,
        fields: &mut dyn Fields,
        rate: f64,
        ignores_lists: bool,
    ) -> Result<Option<f64>, Fault> {
        let (at, name, unit) = match self {
            Self::Fixed(seconds) => return Ok(Some(*seconds)),
            Self::InField { at, name, unit } => (*at, name, unit),
        };
        let value = fields.take(at)?;
        let number = match &value {
            Value::Null => None,
            Value::List(_) | Value::Array(_) if ignores_lists && !is_number(&value) => None,
            Value::Array(array) if is_number(&value) => Some(match array.dtype() {
                DType::F64 => bytemuck::pod_read_unaligned(array.bytes()),
                DType::I64 => bytemuck::pod_read_unaligned::<i64>(array.bytes()) as f64,
                DType::I32 => bytemuck::pod_read_unaligned::<i32>(array.bytes()).into(),
                dtype => dtype.read_f32(array.bytes()).into(),
            }),
            _ => Some(f64::NAN),
        };
        fields.put(at, value);
        let per_second = match unit {
            Unit::Unstated | Unit::Seconds => 1.0,
            Unit::Milliseconds => 1000.0,
            Unit::Samples | Unit::Frames => rate,
        };
        match number {
            Some(number) if !(0.0..f64::INFINITY).contains(&number) => {
                Err(Fault::bad_data(format!("its {name:?} must be a time from 0 up, not {number}")))
            }
            _ => Ok(number.map(|number| number / per_second)),
        }
    }
}

fn is_number(value: &Value) -> bool {
    value.as_array().is_some_and(|array| array.shape().is_empty())
}

impl Segment {
    /// `None` if every sample is its whole file.
    pub fn bind(
        schema: &mut Schema,
        offset: Option<&Seconds>,
        duration: Option<&Seconds>,
    ) -> Result<Option<Self>> {
        if offset == Some(&Seconds::Fixed(0.0)) && duration.is_none() {
            return Ok(None);
        }
        let start = offset.map(|seconds| Time::given(schema, seconds)).transpose()?;
        let extent = duration.map(|seconds| Time::given(schema, seconds)).transpose()?;
        let mut segment = Self {
            is_inferred: start.is_none() && extent.is_none(),
            start,
            extent: extent.map(|time| (Role::Duration, time)),
        };
        // Infer what no parameter names. A duration without a start is just the file's length.
        let mut starts = Vec::new();
        let mut subject = String::new();
        match offset {
            None => starts = fields_with(schema, "", Role::Start),
            Some(Seconds::Field(name)) => {
                subject.extend(TimeFieldName::of(name).map(|meaning| meaning.subject))
            }
            Some(Seconds::Fixed(_)) => {}
        }
        if offset.is_none() && starts.is_empty() {
            refuse_other_times(schema)?;
        }
        let has_start_field = !starts.is_empty() || matches!(offset, Some(Seconds::Field(_)));
        let extent = [Role::End, Role::Duration, Role::Length]
            .into_iter()
            .filter(|_| has_start_field && duration.is_none())
            .map(|role| (role, fields_with(schema, &subject, role)))
            .find(|(_, fields)| !fields.is_empty());
        let extents = extent.as_ref().map_or(&[][..], |(_, fields)| fields);
        if let Some(ambiguity) = ambiguity(schema, &starts, extents, &segment) {
            return Err(ambiguous(schema, &[&starts, extents].concat(), ambiguity));
        }
        if let Some(&at) = starts.first() {
            segment.start = Some(Time::in_field(schema, at));
        }
        if let Some((role, fields)) = extent {
            segment.extent = Some((role, Time::in_field(schema, fields[0])));
        }
        Ok(Some(segment).filter(|segment| segment.start.is_some() || segment.extent.is_some()))
    }

    /// The range of `stream` to decode for this sample.
    pub fn locate(
        &self,
        fields: &mut dyn Fields,
        stream: &mut dyn Stream,
        input: &mut Input,
    ) -> Result<Range<u64>, Fault> {
        let rate = f64::from(stream.sample_rate());
        let mut read = |time: &Time| time.read(fields, rate, self.is_inferred);
        let start = self.start.as_ref().map(&mut read).transpose()?.flatten();
        let extent = self.extent.as_ref().map(|(_, time)| read(time)).transpose()?.flatten();
        let is_end = matches!(self.extent, Some((Role::End, _)));
        if start.is_none() && self.is_inferred && !is_end {
            return Ok(0..u64::MAX);
        }
        let start = start.unwrap_or(0.0);
        let samples = |seconds: f64| (seconds * rate).round_ties_even() as u64;
        let first = samples(start);
        let Some(extent) = extent else {
            let length = stream.length(input, first.saturating_add(1))?;
            if first >= length {
                return Err(self.beyond_end(&format!("from {start} s"), length as f64 / rate));
            }
            return Ok(first..u64::MAX);
        };
        let duration = if is_end { extent - start } else { extent };
        let end = if is_end { samples(extent) } else { first.saturating_add(samples(extent)) };
        if end <= first {
            return Err(Fault::bad_data(format!(
                "its segment of {duration} s from {start} s is empty"
            )));
        }
        let length = stream.length(input, end.saturating_add(samples(2.0 * MAX_ROUNDING) + 1))?;
        let seconds = length as f64 / rate;
        let overshoot = start + duration - seconds;
        let max_clip_error = if overshoot > MAX_OVERSHOOT { MAX_CLIP_ERROR } else { MAX_ROUNDING };
        if self.is_inferred && (seconds - duration).abs() <= max_clip_error {
            return Ok(0..u64::MAX);
        }
        if overshoot > MAX_OVERSHOOT || first >= length {
            return Err(self.beyond_end(&format!("of {duration} s from {start} s"), seconds));
        }
        Ok(first..end)
    }

    fn beyond_end(&self, segment: &str, seconds: f64) -> Fault {
        let mut message =
            format!("its segment {segment} is beyond the end of the audio, at {seconds:.3} s");
        if let (true, Some(Time::InField { name, .. })) = (self.is_inferred, &self.start) {
            message += &format!("; the segment is from the field {name:?}; {WHOLE_FILE_ADVICE}");
        }
        Fault::bad_data(message)
    }
}

/// The reason, if any, why fields that were found by name are too ambiguous to use.
fn ambiguity(
    schema: &Schema,
    starts: &[usize],
    extents: &[usize],
    given: &Segment,
) -> Option<&'static str> {
    let found = || starts.iter().chain(extents).map(|&at| &schema.fields[at]);
    let unit = |field: &Field| TimeFieldName::of(&field.name).map(|meaning| meaning.unit);
    let is_integer = |field: &Field| {
        let is_float = field.dtype.is_none_or(DType::is_float);
        !is_float && unit(field) == Some(Unit::Unstated)
    };
    // NeMo's manifests use seconds, even if all values are integers.
    let is_nemo = found().all(|field| ["offset", "duration"].contains(&&*field.name));
    let may_be_list = starts.iter().all(|&at| schema.fields[at].kind == Kind::Object);
    if starts.len() > 1 || extents.len() > 1 {
        Some("it is not clear which of them do")
    } else if found().any(|field| field.kind == Kind::Text) {
        Some("they hold text, which a callable must convert to seconds")
    } else if starts.is_empty() {
        None
    } else if extents.is_empty() && given.extent.is_none() && !may_be_list {
        Some("there is no end or duration")
    } else if found().any(|field| unit(field) == Some(Unit::Frames)) {
        Some("the length of a frame is not known")
    } else if !is_nemo && found().all(is_integer) {
        Some("whole numbers may be seconds, milliseconds or samples")
    } else if schema.fields.iter().any(|field| field.kind == Kind::Audio) {
        Some("there are several audio fields")
    } else {
        None
    }
}
