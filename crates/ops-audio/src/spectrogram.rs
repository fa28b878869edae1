//! Computes a log-mel spectrogram, several frames at a time so that it vectorises.

use std::f64::consts::TAU;

use feedline_op_kit::simd::logarithm;
use feedline_op_kit::{reflect, vectorised};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::f32x8::{F32x8, LANES, has_avx2};
use crate::fft::Fft;

/// How frequencies are spaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MelScale {
    /// As in HTK, and by default in torchaudio.
    Htk,
    /// Evenly up to 1 kHz, as by default in librosa.
    Slaney,
}

#[derive(Clone, PartialEq)]
pub struct Settings {
    pub rate: u32,
    pub n_fft: usize,
    pub window: usize,
    pub hop: usize,
    pub mels: usize,
    pub hertz: (f64, f64),
    pub scale: MelScale,
    /// Whether the filters have equal area instead of equal height.
    pub has_even_areas: bool,
    pub is_power: bool,
    pub is_centered: bool,
    pub floor: f32,
    /// Multiplies the natural logarithm.
    pub factor: f32,
}

pub struct Spectrogram {
    pub settings: Settings,
    fft: Fft,
    window: Vec<f32>,
    /// Each mel filter's first bin, and its weights from that bin on.
    filters: Vec<(usize, Vec<f32>)>,
}

impl MelScale {
    const KNEE: (f64, f64) = (1000.0, 15.0);

    fn mels(self, hertz: f64) -> f64 {
        match self {
            MelScale::Htk => 2595.0 * libm::log10(1.0 + hertz / 700.0),
            MelScale::Slaney if hertz < Self::KNEE.0 => hertz * Self::KNEE.1 / Self::KNEE.0,
            MelScale::Slaney => {
                Self::KNEE.1 + libm::log(hertz / Self::KNEE.0) * 27.0 / libm::log(6.4)
            }
        }
    }

    fn hertz(self, mels: f64) -> f64 {
        match self {
            MelScale::Htk => 700.0 * (libm::pow(10.0, mels / 2595.0) - 1.0),
            MelScale::Slaney if mels < Self::KNEE.1 => mels * Self::KNEE.0 / Self::KNEE.1,
            MelScale::Slaney => Self::KNEE.0 * libm::pow(6.4, (mels - Self::KNEE.1) / 27.0),
        }
    }
}

impl Settings {
    fn filter(&self, number: usize) -> (usize, Vec<f32>) {
        let low = self.scale.mels(self.hertz.0);
        let high = self.scale.mels(self.hertz.1);
        let [left, peak, right] = [0, 1, 2].map(|corner| {
            self.scale.hertz(low + (high - low) * (number + corner) as f64 / (self.mels + 1) as f64)
        });
        let height = if self.has_even_areas { 2.0 / (right - left) } else { 1.0 };
        let spacing = f64::from(self.rate / 2) / (self.n_fft / 2) as f64;
        let bins =
            (left / spacing).ceil() as usize..((right / spacing) as usize).min(self.n_fft / 2) + 1;
        let weight = |bin: usize| {
            let hertz = bin as f64 * spacing;
            (height
                * ((hertz - left) / (peak - left)).min((right - hertz) / (right - peak)).max(0.0))
                as f32
        };
        (bins.start.min(bins.end), bins.map(weight).collect())
    }

    /// The number of frames for a waveform of `len` values.
    pub fn frames(&self, len: usize) -> usize {
        let padded = if self.is_centered { len + self.n_fft / 2 * 2 } else { len };
        padded.checked_sub(self.n_fft).map_or(0, |rest| 1 + rest / self.hop)
    }
}

impl Spectrogram {
    pub fn new(settings: Settings) -> Self {
        let Settings { n_fft, window, .. } = settings;
        let hann = |at: usize| match at.checked_sub((n_fft - window) / 2) {
            Some(at) if at < window => {
                (0.5 - 0.5 * libm::cos(TAU * at as f64 / window as f64)) as f32
            }
            _ => 0.0,
        };
        Self {
            fft: Fft::new(n_fft),
            window: (0..n_fft).map(hann).collect(),
            filters: (0..settings.mels).map(|number| settings.filter(number)).collect(),
            settings,
        }
    }

    /// The output value for a silent frame.
    pub fn silence(&self) -> f32 {
        self.settings.factor * logarithm(self.settings.floor)
    }

    /// Writes `output` (mels × frames) for `values`, padded with silence to `len`.
    ///
    /// Returns the number of frames written. The remaining frames are silent, and left to the
    /// caller.
    pub fn write(&self, values: &[f32], len: usize, output: &mut [f32]) -> usize {
        if !has_avx2() {
            return self.write_blocks::<false>(values, len, output);
        }
        vectorised!(|| self.write_blocks::<true>(values, len, output))
    }

    #[inline(always)]
    pub fn write_blocks<const AVX: bool>(
        &self,
        values: &[f32],
        len: usize,
        output: &mut [f32],
    ) -> usize {
        let Settings { n_fft, hop, mels, is_power, floor, factor, .. } = self.settings;
        let frames = output.len() / mels;
        let lead = if self.settings.is_centered { n_fft / 2 } else { 0 };
        let active_frames = match values.len() + n_fft < len {
            true => frames.min((values.len() + lead).div_ceil(hop)),
            false => frames,
        };
        let mut block = vec![F32x8::<AVX>::default(); n_fft];
        let mut scratch = self.fft.scratch();
        let mut spectrum = vec![F32x8::default(); n_fft / 2 + 1];
        let mut edges = vec![0.0; LANES * n_fft];
        for first in (0..active_frames).step_by(LANES) {
            let mut cuts: [&[f32]; LANES] = Default::default();
            for ((cut, frame), edge) in
                cuts.iter_mut().zip(first..).zip(edges.chunks_exact_mut(n_fft))
            {
                *cut =
                    &mirrored(values, len, (frame * hop) as isize - lead as isize, edge)[..n_fft];
            }
            for (at, (to, &weight)) in block.iter_mut().zip(&self.window).enumerate() {
                *to = F32x8(std::array::from_fn(|lane| cuts[lane][at])) * weight;
            }
            self.fft.powers(&block, &mut scratch, &mut spectrum);
            if !is_power {
                spectrum.iter_mut().for_each(|bin| bin.0 = bin.0.map(f32::sqrt));
            }
            for ((start, weights), row) in self.filters.iter().zip(output.chunks_exact_mut(frames))
            {
                let mut sums = F32x8::default();
                for (&weight, &spectrum) in weights.iter().zip(&spectrum[*start..]) {
                    sums = sums + spectrum * weight;
                }
                match row[first..].first_chunk_mut() {
                    Some(to) => *to = sums.0,
                    None => write_last(sums.0, &mut row[first..]),
                }
            }
        }
        for row in output.chunks_exact_mut(frames) {
            for sum in &mut row[..active_frames] {
                *sum = factor * logarithm(if *sum > floor { *sum } else { floor });
            }
        }
        active_frames
    }
}

#[cold]
#[inline(never)]
fn write_last(values: [f32; LANES], output: &mut [f32]) {
    output.copy_from_slice(&values[..output.len()]);
}

/// `edge.len()` values from `start`, with reflection padding. `edge` is used only at the ends.
#[inline(always)]
fn mirrored<'a>(values: &'a [f32], len: usize, start: isize, edge: &'a mut [f32]) -> &'a [f32] {
    let inside =
        usize::try_from(start).ok().and_then(|start| values.get(start..start + edge.len()));
    inside.unwrap_or_else(|| {
        for (to, at) in edge.iter_mut().zip(start..) {
            *to = values.get(reflect(at, len)).copied().unwrap_or(0.0);
        }
        edge
    })
}
