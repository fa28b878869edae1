//! The ops that turn a waveform into log-mel features.

use std::cell::RefCell;
use std::f32::consts::LOG10_E;
use std::sync::Arc;

use feedline_op_kit::prelude::*;

use crate::length::TRIMMED;
use crate::spectrogram::{MelScale, Settings, Spectrogram};
use crate::waveform::{MAX_VALUES, Rate, Waveform, check_rate, find_waveform};

const WHISPER_RATE: u32 = 16_000;
const WHISPER_HOP: usize = 160;
const MAX_FFT_SIZE: u32 = 1 << 14;
const MAX_CACHED_SPECTROGRAMS: usize = 4;
const TRANSCRIPT_NAMES: [&str; 6] =
    ["text", "txt", "sentence", "transcript", "transcription", "labels"];

/// Which logarithm is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LogScale {
    /// The natural logarithm.
    Ln,
    /// The base-10 logarithm.
    Log10,
    /// Decibels.
    Db,
}

define_op! {
    /// Converts a waveform to a log-mel spectrogram, mels × frames.
    ///
    /// It uses a Hann window. It is within 1e-3 of the logarithm of torchaudio's `MelSpectrogram`,
    /// down to 50 dB below a frame's loudest mel; below that, float32 rounding affects both. A
    /// waveform that is known to have another sample rate is an error.
    ///
    /// In Python: `ops.LogMelSpectrogram(n_mels=128, hop_length=160)`
    LogMelSpectrogram() {
        /// The waveform's sample rate.
        sample_rate: u32 = 16_000,
        /// The FFT size. A large prime factor makes it slow.
        n_fft: u32 = 400,
        /// The window length (default: `n_fft`).
        win_length: Option<u32> = None,
        /// The distance between frames (default: half the window).
        hop_length: Option<u32> = None,
        /// The lowest frequency.
        f_min: f64 = 0.0,
        /// The highest frequency (default: half the sample rate).
        f_max: Option<f64> = None,
        /// The number of mel filters.
        n_mels: u32 = 80,
        /// 2 for power, or 1 for magnitude.
        power: f64 = 2.0,
        /// Whether to center the frames, with reflection padding.
        center: bool = true,
        /// Whether all filters have equal area, as with torchaudio's `norm="slaney"`.
        even_areas: bool = false,
        /// How the filters are spaced.
        mel_scale: MelScale = MelScale::Htk,
        /// The logarithm.
        log: LogScale = LogScale::Ln,
        /// The lower bound applied before the logarithm.
        floor: f64 = 1e-10,
        /// The field to transform (default: `audio`).
        field: Option<String> = None,
    }
}

impl LogMelSpectrogram {
    pub(super) fn settings(&self) -> Settings {
        let window = self.win_length.unwrap_or(self.n_fft);
        Settings {
            rate: self.sample_rate,
            n_fft: self.n_fft as usize,
            window: window as usize,
            hop: self.hop_length.unwrap_or(window / 2) as usize,
            mels: self.n_mels as usize,
            hertz: (self.f_min, self.f_max.unwrap_or((self.sample_rate / 2).into())),
            scale: self.mel_scale,
            has_even_areas: self.even_areas,
            is_power: self.power == 2.0,
            is_centered: self.center,
            floor: self.floor as f32,
            factor: match self.log {
                LogScale::Ln => 1.0,
                LogScale::Log10 => LOG10_E,
                LogScale::Db => 20.0 / self.power as f32 * LOG10_E,
            },
        }
    }
}

impl Behaviour for LogMelSpectrogram {
    fn check(&self) -> Result<()> {
        let Settings { n_fft, window, hop, mels, hertz: (low, high), floor, .. } = self.settings();
        check_rate("sample_rate", self.sample_rate)?;
        let max = MAX_FFT_SIZE as usize;
        ensure((2..=n_fft).contains(&window) && n_fft <= max && hop > 0, || {
            format!("it needs 2 <= win_length <= n_fft <= {max}, and a hop_length of at least 1")
        })?;
        check_between("n_mels", mels, 1, max)?;
        ensure(0.0 <= low && low < high && high <= f64::from(self.sample_rate) / 2.0, || {
            format!("it needs 0 <= f_min < f_max <= half of sample_rate, not {low} and {high}")
        })?;
        ensure([1.0, 2.0].contains(&self.power), || {
            format!("power must be 1 or 2, not {}", self.power)
        })?;
        ensure(floor.is_normal() && floor > 0.0, || {
            format!("floor must be above 0, not {}", self.floor)
        })
    }

    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let field = find_waveform(schema, self.field.as_deref())?;
        bind(self.settings(), None, schema, field)
    }
}

define_op! {
    /// Converts a 16 kHz waveform to Whisper's features, within 1e-4 of `WhisperFeatureExtractor`.
    ///
    /// The waveform is first padded with silence, or trimmed and counted as `samples_trimmed`. A
    /// recording that is too long and has a transcript is a bad sample, since they would no longer
    /// match.
    ///
    /// In Python: `ops.WhisperLogMel(n_mels=128)`
    WhisperLogMel() {
        /// 80, or 128 for large-v3.
        n_mels: u32 = 80,
        /// The length of the model's input, at 100 frames per second.
        seconds: u32 = 30,
        /// The field to transform in place (default: `audio`, which is renamed `input_features`).
        field: Option<String> = None,
    }
}

impl WhisperLogMel {
    fn general(&self) -> LogMelSpectrogram {
        let op = LogMelSpectrogram::new().hop_length(WHISPER_HOP as u32).n_mels(self.n_mels);
        op.even_areas(true).mel_scale(MelScale::Slaney).log(LogScale::Log10)
    }
}

impl Behaviour for WhisperLogMel {
    const VERSION: u32 = 2;

    fn check(&self) -> Result<()> {
        check_between("seconds", self.seconds, 1, 3600)?;
        Behaviour::check(&self.general())
    }

    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let field = find_waveform(schema, self.field.as_deref())?;
        if self.field.is_none() && schema.position("input_features").is_none() {
            schema.fields[field].name = "input_features".into();
        }
        bind(self.general().settings(), Some((self.seconds * WHISPER_RATE) as usize), schema, field)
    }
}

struct Features {
    spectrogram: Arc<Spectrogram>,
    /// For Whisper, the length that every waveform is padded or trimmed to.
    whisper_len: Option<usize>,
    has_transcript: bool,
    field: usize,
    rate: Rate,
}

/// Cached, because after a callable an op is bound for every sample, and FFT planning is slow.
fn cached_spectrogram(settings: Settings) -> Arc<Spectrogram> {
    thread_local!(static LATEST: RefCell<Vec<Arc<Spectrogram>>> = const { RefCell::new(Vec::new()) });
    LATEST.with_borrow_mut(|latest| {
        let matches = |known: &Arc<Spectrogram>| known.settings == settings;
        let build = || Arc::new(Spectrogram::new(settings.clone()));
        find_or_insert(latest, MAX_CACHED_SPECTROGRAMS, matches, build).clone()
    })
}

fn is_transcript(field: &Field) -> bool {
    let is_class = field.shape.as_ref().is_some_and(Vec::is_empty);
    field.kind == Kind::Tokens || (TRANSCRIPT_NAMES.contains(&&*field.name) && !is_class)
}

fn wrong_rate(found: u32, wanted: u32) -> String {
    format!(
        "the waveform has {found} Hz, not {wanted}; use DecodeAudio(sample_rate={wanted}) or Resample"
    )
}

fn bind(
    settings: Settings,
    whisper_len: Option<usize>,
    schema: &mut Schema,
    field: usize,
) -> Result<Binding> {
    let rate = Rate::of(schema, field);
    if let Rate::Fixed(found) = rate {
        ensure(found == settings.rate, || wrong_rate(found, settings.rate))?;
    }
    let output = &mut schema.fields[field];
    if let Some(shape) = &mut output.shape {
        let len = shape.pop().flatten();
        let frames =
            whisper_len.map(|len| len / WHISPER_HOP).or(len.map(|len| settings.frames(len)));
        shape.extend([Some(settings.mels), frames]);
        output.kind = Kind::Array;
    }
    output.rate = Some(f64::from(settings.rate) / settings.hop as f64);
    Ok(Binding::Joint(Box::new(Features {
        spectrogram: cached_spectrogram(settings),
        whisper_len,
        has_transcript: schema.fields.iter().any(is_transcript),
        field,
        rate,
    })))
}

/// Keeps the loudest 80 dB and scales them to about [-1, 1], as Whisper does. Returns the new value
/// of `silence`.
#[inline(always)]
fn compress(features: &mut [f32], frames: usize, active_frames: usize, silence: f32) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let mut peaks = vec![silence; active_frames];
    for row in features.chunks_exact(frames) {
        peaks.iter_mut().zip(row).for_each(|(peak, &feature)| *peak = larger(feature, *peak));
    }
    let min = peaks.into_iter().fold(silence, larger) - 8.0;
    let compressed = |feature: f32| (larger(feature, min) + 4.0) / 4.0;
    for row in features.chunks_exact_mut(frames) {
        row[..active_frames].iter_mut().for_each(|feature| *feature = compressed(*feature));
    }
    compressed(silence)
}

impl JointKernel for Features {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let settings = &self.spectrogram.settings;
        if let Some(found) = self.rate.read(fields)?.filter(|&found| found != settings.rate) {
            return Err(Fault::fatal(wrong_rate(found, settings.rate)));
        }
        let value = take_loaded(fields, self.field)?;
        let waveform = Waveform::in_value(&value)?;
        let len = self.whisper_len.unwrap_or(waveform.len);
        if self.has_transcript && waveform.len > len {
            let seconds = |values: usize| values as f64 / f64::from(settings.rate);
            return Err(Fault::bad_data(format!(
                "the recording has {:.2} s and Whisper takes {} s, so its transcript would have \
                 words that the model does not hear; filter out or split long recordings, or put \
                 PadOrTrim({len}) first to trim them anyway",
                seconds(waveform.len),
                seconds(len)
            )));
        }
        let frames = self.whisper_len.map_or(settings.frames(len), |len| len / WHISPER_HOP);
        if frames == 0 || frames * settings.mels > MAX_VALUES {
            return Err(Fault::bad_data(format!("{len} values would make {frames} frames")));
        }
        let output =
            fields.claim(self.field, DType::F32, &waveform.shape_with(&[settings.mels, frames]))?;
        let outputs = cast_slice_mut(output).chunks_exact_mut(settings.mels * frames);
        for (values, output) in waveform.each_channel().zip(outputs) {
            let active_frames =
                self.spectrogram.write(&values[..len.min(values.len())], len, output);
            let mut silence = self.spectrogram.silence();
            if self.whisper_len.is_some() {
                silence = vectorised!(|| compress(output, frames, active_frames, silence));
            }
            output.chunks_exact_mut(frames).for_each(|row| row[active_frames..].fill(silence));
        }
        if self.whisper_len.is_some() {
            cx.meter.count(TRIMMED, (waveform.len > len).into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_path_gives_the_same_bits() {
        let spectrogram = Spectrogram::new(LogMelSpectrogram::new().settings());
        let values: Vec<f32> = (0..4000).map(|at| (at * at % 97) as f32 / 97.0).collect();
        let [mut chosen, mut portable] = [0; 2].map(|_| vec![0.0; 80 * 21]);
        assert_eq!(spectrogram.write(&values, 4000, &mut chosen), 21);
        spectrogram.write_blocks::<false>(&values, 4000, &mut portable);
        assert_eq!(chosen, portable);
    }
}
