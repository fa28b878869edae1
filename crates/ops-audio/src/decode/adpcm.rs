//! The two ADPCM codecs of WAV files. Symphonia's decoders round differently from libsndfile's, and
//! the error accumulates within a block.

use feedline_core::Fault;

use super::input::damaged;

const IMA_STEPS: [i32; 89] = [
    7, 8, 9, 10, 11, 12, 13, 14, 16, 17, 19, 21, 23, 25, 28, 31, 34, 37, 41, 45, 50, 55, 60, 66,
    73, 80, 88, 97, 107, 118, 130, 143, 157, 173, 190, 209, 230, 253, 279, 307, 337, 371, 408, 449,
    494, 544, 598, 658, 724, 796, 876, 963, 1060, 1166, 1282, 1411, 1552, 1707, 1878, 2066, 2272,
    2499, 2749, 3024, 3327, 3660, 4026, 4428, 4871, 5358, 5894, 6484, 7132, 7845, 8630, 9493,
    10442, 11487, 12635, 13899, 15289, 16818, 18500, 20350, 22385, 24623, 27086, 29794, 32767,
];
const IMA_INDEX_CHANGES: [isize; 8] = [-1, -1, -1, -1, 2, 4, 6, 8];
const MS_ADAPTATION: [i64; 16] =
    [230, 230, 230, 230, 307, 409, 512, 614, 768, 614, 512, 409, 307, 230, 230, 230];
const MS_PREDICTORS: [(i64, i64); 7] =
    [(256, 0), (512, -256), (0, 0), (192, 64), (240, 0), (460, -208), (392, -232)];

#[derive(Clone, Copy)]
pub enum Adpcm {
    Ima,
    Microsoft,
}

impl Adpcm {
    /// The number of samples per channel in a block of `bytes`.
    pub fn samples(self, bytes: usize, channels: usize) -> usize {
        let (header, in_header) = match self {
            Self::Ima => (4, 1),
            Self::Microsoft => (7, 2),
        };
        let body = bytes.checked_sub(header * channels);
        body.map_or(0, |body| 2 * body / channels.max(1) + in_header)
    }

    /// Fills `samples`, interleaved. Bytes missing from `block` count as zeros.
    pub fn decode(self, block: &[u8], channels: usize, samples: &mut [i16]) -> Result<(), Fault> {
        let byte = |at: usize| block.get(at).copied().unwrap_or(0);
        let word = |at: usize| i16::from_le_bytes([byte(at), byte(at + 1)]);
        for channel in 0..channels {
            let output = samples[channel..].iter_mut().step_by(channels);
            match self {
                Self::Ima => {
                    // The channels are interleaved in groups of four bytes, low nibble first.
                    let codes = (0..).map(|at: usize| {
                        byte(4 * (channels * (1 + at / 8) + channel) + at % 8 / 2) >> (at % 2 * 4)
                            & 15
                    });
                    ima(word(4 * channel), byte(4 * channel + 2), codes, output);
                }
                Self::Microsoft => {
                    let predictor = MS_PREDICTORS.get(usize::from(byte(channel)));
                    let predictor =
                        predictor.ok_or_else(|| damaged("an ADPCM block is invalid"))?;
                    let state = [1, 3, 5].map(|field| word(field * channels + 2 * channel));
                    // The channels are interleaved by nibble, high nibble first.
                    let nibbles = (channel..).step_by(channels);
                    let codes =
                        nibbles.map(|at| byte(7 * channels + at / 2) >> (4 - at % 2 * 4) & 15);
                    microsoft(*predictor, state, codes, output);
                }
            }
        }
        Ok(())
    }
}

fn ima<'a>(
    first: i16,
    index: u8,
    codes: impl Iterator<Item = u8>,
    samples: impl Iterator<Item = &'a mut i16>,
) {
    let mut index = usize::from(index).min(IMA_STEPS.len() - 1);
    let mut latest = first;
    for (sample, code) in samples.zip(codes) {
        *sample = latest;
        let step = IMA_STEPS[index];
        let parts = (0..3).filter(|bit| code >> bit & 1 == 1).map(|bit| step >> (2 - bit));
        let change = (step >> 3) + parts.sum::<i32>();
        let next = i32::from(latest) + if code & 8 == 0 { change } else { -change };
        latest = next.clamp(i16::MIN.into(), i16::MAX.into()) as i16;
        index = index.saturating_add_signed(IMA_INDEX_CHANGES[usize::from(code & 7)]);
        index = index.min(IMA_STEPS.len() - 1);
    }
}

fn microsoft<'a>(
    predictor: (i64, i64),
    state: [i16; 3],
    codes: impl Iterator<Item = u8>,
    samples: impl Iterator<Item = &'a mut i16>,
) {
    let [mut step, mut newer, mut older] = state.map(i64::from);
    for (sample, code) in samples.zip(codes) {
        *sample = older as i16;
        let predicted = (newer * predictor.0 + older * predictor.1) >> 8;
        let signed_code = i64::from((code << 4).cast_signed() >> 4);
        older = newer;
        newer = (predicted + signed_code * step).clamp(i16::MIN.into(), i16::MAX.into());
        // libsndfile keeps the step in 16 bits.
        step = i64::from(((MS_ADAPTATION[usize::from(code)] * step) >> 8) as i16).max(16);
    }
}
