//! The DecodeAudio op.

use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{Cursor, ErrorKind};

use feedline_core::{
    Binding, Context, DType, Fault, Field, Fields, JointKernel, Kind, Place, Result, Schema, Value,
};
use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::errors::Error as Failure;
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;

use super::containers::{checked, cut_short};
use super::sinc::resample;
use super::waveform::{RATE_LIMIT, SAMPLE_LIMIT, Waveform, add_rate_field, check_rate};
use crate::define::{Behaviour, define_op, ensure};
use crate::fields::{FieldSink, find_field};

const USUAL_NAMES: [&str; 5] = ["audio", "wav", "flac", "mp3", "ogg"];
/// A rare long file must not pin its memory for the rest of the run.
const MOST_KEPT_VALUES: usize = 8 << 20;

thread_local! {
    static DECODED: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

define_op! {
    /// Decodes WAV, FLAC, MP3 or Ogg Vorbis into float32 from -1 to 1.
    ///
    /// The format is told from the bytes. WAV and FLAC give soundfile's values, and the others are
    /// within 1e-4 of them. Ogg with over two channels has them in WAV's order. A file that is empty or
    /// cut short is a bad sample, as is damage that its format can show.
    DecodeAudio() {
        /// The rate to resample to, as `Resample` does. By default each file keeps its own. Either
        /// goes into the field `sample_rate`.
        sample_rate: Option<u32> = None,
        /// Whether to give the mean of the channels. Otherwise the result is channels × time.
        mono: bool = true,
        /// The field to decode in place. By default the only one that could be, which becomes `audio`.
        field: Option<String> = None,
    }
}

struct Decoder {
    op: DecodeAudio,
    field: usize,
    rate_field: usize,
}

impl Behaviour for DecodeAudio {
    fn check(&self) -> Result<()> {
        check_rate("sample_rate", self.sample_rate.unwrap_or(1))
    }

    fn bind(&self, schema: &mut Schema, _: Place) -> Result<Binding> {
        let field = find_field(schema, self.field.as_deref(), &USUAL_NAMES, |field| {
            field.kind == Kind::Bytes
        })?;
        let old = &schema.fields[field];
        ensure(matches!(old.kind, Kind::Bytes | Kind::Unknown), || {
            let advice =
                if old.kind == Kind::Text { "; for a path, put ReadFile() before it" } else { "" };
            format!(
                "it needs the bytes of an audio file, but {:?} is {}{advice}",
                old.name,
                old.type_name()
            )
        })?;
        let name = if self.field.is_some() { old.name.clone() } else { "audio".into() };
        schema.fields[field] =
            Field::ragged(name, Kind::Audio, DType::F32, &[None; 2][usize::from(self.mono)..]);
        schema.fields[field].rate = self.sample_rate.map(Into::into);
        let rate_field = add_rate_field(schema, field)?;
        Ok(Binding::Joint(Box::new(Decoder { op: self.clone(), field, rate_field })))
    }
}

fn fault(failure: Failure) -> Fault {
    match failure {
        Failure::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => cut_short(),
        Failure::Unsupported(_) => {
            Fault::bad_data(format!("it is no WAV, FLAC, MP3 or Ogg Vorbis file ({failure})"))
        }
        other => Fault::bad_data(format!("the audio file is damaged: {other}")),
    }
}

/// Fills `values` with the channels interleaved or mixed, and gives their number and the rate.
fn decode(bytes: &[u8], mixes: bool, values: &mut Vec<f32>) -> Result<(usize, u32), Fault> {
    let bytes = checked(bytes)?;
    let stream = MediaSourceStream::new(Box::new(Cursor::new(&*bytes)), Default::default());
    let mut reader = symphonia::default::get_probe()
        .probe(&Default::default(), stream, Default::default(), Default::default())
        .map_err(fault)?;
    let track = reader.default_track(TrackType::Audio);
    let params = track.and_then(|track| track.codec_params.as_ref()?.audio());
    let (track, params) =
        track.zip(params).ok_or_else(|| Fault::bad_data("the file has no audio"))?;
    let mut decoder = symphonia::default::get_codecs()
        .make_audio_decoder(params, &Default::default())
        .map_err(fault)?;
    // Without its encoder's header, an MP3's length is a guess.
    let stated = track.num_frames.filter(|_| params.codec != CODEC_ID_MP3 || track.delay.is_some());
    let (id, mut form, mut frames, mut part) = (track.id, None, 0, Vec::<f32>::new());
    loop {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) if packet.track_id == id => packet,
            Ok(Some(_)) => continue,
            Ok(None) => break,
            Err(Failure::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(failure) => return Err(fault(failure)),
        };
        let decoded = decoder.decode(&packet).map_err(fault)?;
        let own @ (channels, _) = (decoded.num_planes(), decoded.spec().rate());
        if *form.get_or_insert(own) != own {
            return Err(Fault::bad_data("its sample rate or its channels change midway"));
        }
        frames += decoded.frames() as u64;
        part.resize(channels * decoded.frames(), 0.0);
        match channels {
            // The same values, by a loop that vectorises.
            1 => decoded.copy_to_slice_planar(&mut [&mut part[..]]),
            _ => decoded.copy_to_slice_interleaved(&mut part),
        }
        if mixes && channels > 1 {
            values.extend(
                part.chunks_exact(channels)
                    .map(|frame| frame.iter().sum::<f32>() / channels as f32),
            );
        } else {
            values.extend_from_slice(&part);
        }
        if values.len() > SAMPLE_LIMIT {
            return Err(Fault::bad_data(format!("it is above the limit of {SAMPLE_LIMIT} values")));
        }
    }
    match form {
        _ if stated.is_some_and(|stated| frames < stated) => Err(cut_short()),
        Some((channels, rate @ 1..=RATE_LIMIT)) if frames > 0 => {
            if values.iter().fold(true, |all, value| all & value.is_finite()) {
                return Ok((channels, rate));
            }
            Err(Fault::bad_data("the audio has values that are not finite"))
        }
        Some((_, rate)) if frames > 0 => Err(Fault::bad_data(format!("its sample rate is {rate}"))),
        _ => Err(Fault::bad_data("the audio file is empty")),
    }
}

impl JointKernel for Decoder {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let Value::Bytes(bytes) = fields.take(self.field)? else {
            return Err(Fault::bad_data("it has no audio file"));
        };
        let mut decoded = DECODED.take();
        decoded.clear();
        let (channels, rate) = decode(&bytes, self.op.mono, &mut decoded)?;
        cx.spares.give(bytes);
        let waveform = if self.op.mono {
            Waveform { values: Cow::Borrowed(&decoded), len: decoded.len(), channels: None }
        } else {
            let planar =
                (0..channels).flat_map(|channel| decoded[channel..].iter().step_by(channels));
            let (values, len) = (planar.copied().collect(), decoded.len() / channels);
            Waveform { values, len, channels: Some(channels) }
        };
        let wanted = self.op.sample_rate.unwrap_or(rate);
        fields.put(self.rate_field, Value::scalar(i64::from(wanted))?);
        resample(&waveform, rate, wanted, &mut FieldSink(fields, self.field))?;
        if decoded.capacity() <= MOST_KEPT_VALUES {
            DECODED.set(decoded);
        }
        Ok(())
    }
}
