//! The logarithm of a mel spectrogram, some frames at a time so that it vectorises.

use std::f64::consts::TAU;

use super::fourier::Fourier;
use super::lanes::{LANES, Lanes, has_avx2};
use super::mel::MelScale;
use crate::image::PaddingMode;
use crate::simd::{logarithm, vectorised};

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
    fourier: Fourier,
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
            fourier: Fourier::new(n_fft),
            window: (0..n_fft).map(hann).collect(),
            filters: (0..settings.mels).map(|number| settings.filter(number)).collect(),
            settings,
        }
    }

    /// What a frame of silence gives.
    pub fn silence(&self) -> f32 {
        self.settings.factor * logarithm(self.settings.floor)
    }

    /// Writes `output`, which is mels × frames, for `values` and then silence up to `len`.
    ///
    /// It says how many frames it wrote. The rest are silent.
    pub fn write(&self, values: &[f32], len: usize, output: &mut [f32]) -> usize {
        if !has_avx2() {
            return self.write_blocks::<false>(values, len, output);
        }
        vectorised(
            #[inline(always)]
            || self.write_blocks::<true>(values, len, output),
        )
    }

    #[inline(always)]
    fn write_blocks<const AVX: bool>(
        &self,
        values: &[f32],
        len: usize,
        output: &mut [f32],
    ) -> usize {
        let Settings { n_fft, hop, mels, is_power, floor, factor, .. } = self.settings;
        let (frames, lead) =
            (output.len() / mels, if self.settings.is_centred { n_fft / 2 } else { 0 });
        let sounding = match values.len() + n_fft < len {
            true => frames.min((values.len() + lead).div_ceil(hop)),
            false => frames,
        };
        let (mut block, mut scratch) =
            (vec![Lanes::<AVX>::default(); n_fft], self.fourier.scratch());
        let mut strengths = vec![Lanes::default(); n_fft / 2 + 1];
        let mut edges = vec![0.0; LANES * n_fft];
        for first in (0..sounding).step_by(LANES) {
            let mut cuts: [&[f32]; LANES] = Default::default();
            for ((cut, frame), edge) in
                cuts.iter_mut().zip(first..).zip(edges.chunks_exact_mut(n_fft))
            {
                *cut =
                    &mirrored(values, len, (frame * hop) as isize - lead as isize, edge)[..n_fft];
            }
            for (at, (to, &weight)) in block.iter_mut().zip(&self.window).enumerate() {
                *to = Lanes(std::array::from_fn(|lane| cuts[lane][at])) * weight;
            }
            self.fourier.powers(&block, &mut scratch, &mut strengths);
            if !is_power {
                strengths.iter_mut().for_each(|own| own.0 = own.0.map(f32::sqrt));
            }
            for ((start, weights), row) in self.filters.iter().zip(output.chunks_exact_mut(frames))
            {
                let mut sums = Lanes::default();
                for (&weight, &strengths) in weights.iter().zip(&strengths[*start..]) {
                    sums = sums + strengths * weight;
                }
                match row[first..].first_chunk_mut() {
                    Some(to) => *to = sums.0,
                    None => write_last(sums.0, &mut row[first..]),
                }
            }
        }
        for row in output.chunks_exact_mut(frames) {
            for sum in &mut row[..sounding] {
                *sum = factor * logarithm(if *sum > floor { *sum } else { floor });
            }
        }
        sounding
    }
}

#[cold]
#[inline(never)]
fn write_last(values: [f32; LANES], output: &mut [f32]) {
    output.copy_from_slice(&values[..output.len()]);
}

/// As many values from `start` on as `edge` has room for. Beyond its ends, the waveform is mirrored.
#[inline(always)]
fn mirrored<'a>(values: &'a [f32], len: usize, start: isize, edge: &'a mut [f32]) -> &'a [f32] {
    let inside =
        usize::try_from(start).ok().and_then(|start| values.get(start..start + edge.len()));
    inside.unwrap_or_else(|| {
        for (to, at) in edge.iter_mut().zip(start..) {
            let value = PaddingMode::Reflect.source(at, len).and_then(|at| values.get(at));
            *to = value.copied().unwrap_or(0.0);
        }
        edge
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_path_gives_the_same_bits() {
        let spectrogram = Spectrogram::new(crate::LogMelSpectrogram::new().settings());
        let values: Vec<f32> = (0..4000).map(|at| (at * at % 97) as f32 / 97.0).collect();
        let [mut chosen, mut portable] = [0; 2].map(|_| vec![0.0; 80 * 21]);
        assert_eq!(spectrogram.write(&values, 4000, &mut chosen), 21);
        spectrogram.write_blocks::<false>(&values, 4000, &mut portable);
        assert_eq!(chosen, portable);
    }
}
