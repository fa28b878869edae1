//! The DecodeAudio op.

mod adpcm;
mod detect;
mod flac;
mod input;
mod mp3;
mod ogg;
mod pcm;
mod segment;
mod sphere;
mod stream;
mod times;
mod wav;

use std::borrow::Cow;
use std::cell::RefCell;

use feedline_core::OpenFile;
use feedline_op_kit::prelude::*;
use feedline_op_kit::{RangeDecoder, RangeReading};

use self::input::Input;
pub use self::segment::Seconds;
use self::segment::Segment;
use self::stream::Output;
use crate::sinc::resample;
use crate::waveform::{MAX_SAMPLE_RATE, Waveform, add_rate_field, check_rate};

const USUAL_NAMES: [&str; 8] = ["audio", "wav", "flac", "mp3", "ogg", "sph", "opus", "m4a"];
/// Limits the reused buffer, so that one long file does not keep its memory for the whole run.
const MAX_KEPT_VALUES: usize = 8 << 20;

thread_local! {
    static DECODED: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

define_op! {
    /// Decodes WAV, FLAC, MP3, Ogg Vorbis or NIST SPHERE, or a segment of it, to float32 in [-1,
    /// 1].
    ///
    /// The format is detected from the bytes. MP3 is within 1e-4 of FFmpeg and Vorbis within 1e-4
    /// of soundfile; the others match soundfile exactly. Ogg with over two channels uses WAV's
    /// channel order. An empty or truncated file, detectable damage, or a segment past the end is a
    /// bad sample.
    ///
    /// In Python: `ops.DecodeAudio(sample_rate=16000)`
    DecodeAudio() {
        /// The rate to resample to, as in `Resample` (default: the file's own). The resulting rate
        /// is stored in the field `sample_rate`.
        sample_rate: Option<u32> = None,
        /// Whether to average the channels. Otherwise the result is channels × time.
        mono: bool = true,
        /// The field to decode in place (default: the only candidate, which is renamed `audio`).
        field: Option<String> = None,
        /// The segment's start in seconds, or the field that holds it (default: a field such as
        /// `offset` or `start`, if any). Pass 0 to ignore such fields.
        offset: Option<Seconds> = None,
        /// The segment's length in seconds, or the field that holds it (default: a field such as
        /// `end` or `duration` if the start comes from a field, otherwise the rest of the file).
        duration: Option<Seconds> = None,
    }
}

struct Decoder {
    op: DecodeAudio,
    field: usize,
    rate_field: usize,
    segment: Option<Segment>,
}

impl Behaviour for DecodeAudio {
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        if let Some(Seconds::Fixed(offset)) = self.offset {
            ensure(offset >= 0.0, || format!("offset must be 0 or more, not {offset}"))?;
        }
        if let Some(Seconds::Fixed(duration)) = self.duration {
            ensure(duration > 0.0, || format!("duration must be above 0, not {duration}"))?;
        }
        check_rate("sample_rate", self.sample_rate.unwrap_or(1))
    }

    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let field = find_field(schema, self.field.as_deref(), &USUAL_NAMES, |field| {
            field.kind == Kind::Bytes
        })?;
        let old = &schema.fields[field];
        let is_encoded = matches!(old.kind, Kind::Bytes | Kind::Unknown);
        let advice =
            if old.kind == Kind::Text { "for a path, put ReadFile() before it" } else { "" };
        check_type(is_encoded, old, "the bytes of an audio file", advice)?;
        let name = if self.field.is_some() { old.name.clone() } else { "audio".into() };
        let file_name = old.name.clone();
        let segment = Segment::bind(schema, self.offset.as_ref(), self.duration.as_ref())?;
        schema.fields[field] =
            Field::ragged(name, Kind::Audio, DType::F32, &[None; 2][usize::from(self.mono)..]);
        schema.fields[field].rate = self.sample_rate.map(Into::into);
        let rate_field = add_rate_field(schema, field)?;
        let kernel = Box::new(Decoder { op: self.clone(), field, rate_field, segment });
        if kernel.segment.is_none() {
            return Ok(Binding::Joint(kernel));
        }
        let field = (field, file_name);
        Ok(Binding::Joint(Box::new(RangeReading { op: Self::NAME, field, kernel })))
    }
}

impl Decoder {
    fn decode(&self, input: &mut Input, fields: &mut dyn Fields) -> Result<(), Fault> {
        let mut stream = detect::open(input)?;
        let rate = stream.sample_rate();
        if !(1..=MAX_SAMPLE_RATE).contains(&rate) {
            return Err(Fault::bad_data(format!("its sample rate is {rate}")));
        }
        let range = match &self.segment {
            Some(segment) => segment.locate(fields, &mut *stream, input)?,
            None => 0..u64::MAX,
        };
        let mut output = Output::new(range, self.op.mono, DECODED.take());
        stream.decode(input, &mut output)?;
        let Output { values: decoded, channels, .. } = output;
        if decoded.is_empty() {
            return Err(Fault::bad_data("the audio file is empty"));
        }
        if !decoded.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(Fault::bad_data("the audio has values that are not finite"));
        }
        let values = match channels {
            1 => Cow::Borrowed(&decoded[..]),
            _ => Cow::Owned(planar(&decoded, channels)),
        };
        let len = decoded.len() / channels;
        let waveform = Waveform { values, len, channels: (!self.op.mono).then_some(channels) };
        let wanted = self.op.sample_rate.unwrap_or(rate);
        fields.put(self.rate_field, Value::scalar(i64::from(wanted))?);
        resample(&waveform, rate, wanted, &mut FieldSink(fields, self.field))?;
        if decoded.capacity() <= MAX_KEPT_VALUES {
            DECODED.set(decoded);
        }
        Ok(())
    }
}

fn planar(interleaved: &[f32], channels: usize) -> Vec<f32> {
    let mut values = Vec::with_capacity(interleaved.len());
    for channel in 0..channels {
        values.extend(interleaved.chunks_exact(channels).map(|frame| frame[channel]));
    }
    values
}

impl RangeDecoder for Decoder {
    fn run_on(&self, file: Box<dyn OpenFile>, fields: &mut dyn Fields) -> Result<(), Fault> {
        self.decode(&mut Input::on_demand(file)?, fields)
            .map_err(|fault| fault.in_op(DecodeAudio::NAME))
    }
}

impl JointKernel for Decoder {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let Value::Bytes(bytes) = fields.take(self.field)? else {
            return Err(Fault::bad_data("it has no audio file"));
        };
        let mut input = Input::in_memory(bytes);
        self.decode(&mut input, fields)?;
        cx.scratch.give(input.into_buffer());
        Ok(())
    }
}
