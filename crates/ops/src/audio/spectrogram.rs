//! The logarithm of a mel spectrogram, some frames at a time so that it vectorises.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

use super::mel::MelScale;
use crate::image::PaddingMode;
use crate::simd::{logarithm, vectorised};

const BLOCK: usize = 16;

#[derive(Clone, PartialEq)]
pub struct Settings {
    pub rate: u32,
    pub n_fft: usize,
    pub window: usize,
    pub hop: usize,
    pub mels: usize,
    pub hertz: (f64, f64),
    pub scale: MelScale,
    /// Whether each filter has the same area, and not the same height.
    pub has_even_areas: bool,
    pub is_power: bool,
    pub is_centred: bool,
    pub floor: f32,
    /// What the natural logarithm is multiplied by.
    pub factor: f32,
}

pub struct Spectrogram {
    pub settings: Settings,
    fft: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    /// Each one's first bin, and its weights from there.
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
        let (low, high) = (self.scale.mels(self.hertz.0), self.scale.mels(self.hertz.1));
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

    /// The frames of a waveform of `len` values.
    pub fn frames(&self, len: usize) -> usize {
        let padded = if self.is_centred { len + self.n_fft / 2 * 2 } else { len };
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
            fft: RealFftPlanner::new().plan_fft_forward(n_fft),
            window: (0..n_fft).map(hann).collect(),
            filters: (0..settings.mels).map(|number| settings.filter(number)).collect(),
            settings,
        }
    }

    /// Fills `output`, which is mels × frames, for `values` and then silence up to `len`.
    pub fn write(&self, values: &[f32], len: usize, output: &mut [f32]) {
        vectorised(
            #[inline(always)]
            || self.write_blocks(values, len, output),
        );
    }

    #[inline(always)]
    fn write_blocks(&self, values: &[f32], len: usize, output: &mut [f32]) {
        let Settings { n_fft, hop, mels, is_power, floor, factor, .. } = self.settings;
        let (frames, lead) =
            (output.len() / mels, if self.settings.is_centred { n_fft / 2 } else { 0 });
        let sounding = match values.len() + n_fft < len {
            true => frames.min((values.len() + lead).div_ceil(hop)),
            false => frames,
        };
        let (mut frame, mut bins, mut scratch) =
            (self.fft.make_input_vec(), self.fft.make_output_vec(), self.fft.make_scratch_vec());
        let (mut strengths, mut block) =
            (vec![0.0f32; bins.len()], vec![[0.0f32; BLOCK]; bins.len()]);
        for first in (0..sounding).step_by(BLOCK) {
            let count = BLOCK.min(sounding - first);
            for lane in 0..count {
                self.cut(values, len, ((first + lane) * hop) as isize - lead as isize, &mut frame);
                let done = self.fft.process_with_scratch(&mut frame, &mut bins, &mut scratch);
                done.expect("the buffers are the transform's own");
                strengths
                    .iter_mut()
                    .zip(&bins)
                    .for_each(|(to, bin)| *to = bin.re * bin.re + bin.im * bin.im);
                if !is_power {
                    strengths.iter_mut().for_each(|strength| *strength = strength.sqrt());
                }
                block
                    .iter_mut()
                    .zip(&strengths)
                    .for_each(|(to, &strength)| to[lane % BLOCK] = strength);
            }
            for ((start, weights), row) in self.filters.iter().zip(output.chunks_exact_mut(frames))
            {
                let mut sums = [0.0f32; BLOCK];
                for (weight, strengths) in weights.iter().zip(&block[*start..]) {
                    sums = std::array::from_fn(|lane| sums[lane] + weight * strengths[lane]);
                }
                for sum in &mut sums {
                    *sum = factor * logarithm(sum.max(floor));
                }
                row[first..][..count].copy_from_slice(&sums[..count]);
            }
        }
        let silence = factor * logarithm(floor);
        output.chunks_exact_mut(frames).for_each(|row| row[sounding..].fill(silence));
    }

    /// The windowed frame from `start` on. Beyond its ends, the waveform is mirrored.
    #[inline(always)]
    fn cut(&self, values: &[f32], len: usize, start: isize, frame: &mut [f32]) {
        let inside =
            usize::try_from(start).ok().and_then(|start| values.get(start..start + frame.len()));
        match inside {
            Some(inside) => {
                for ((to, value), weight) in frame.iter_mut().zip(inside).zip(&self.window) {
                    *to = value * weight;
                }
            }
            None => {
                for ((to, at), weight) in frame.iter_mut().zip(start..).zip(&self.window) {
                    let value = PaddingMode::Reflect.source(at, len).and_then(|at| values.get(at));
                    *to = value.map_or(0.0, |value| value * weight);
                }
            }
        }
    }
}
