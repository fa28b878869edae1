//! Audio ops. A waveform is float32, with time as its last axis and any channels before it.

mod decode;
mod fourier;
mod lanes;
mod length;
mod mel;
mod resample;
mod sinc;
mod spec_augment;
mod spectrogram;
mod waveform;

pub use decode::{DecodeAudio, Decoder, Seconds};
pub use length::{PadOrTrim, TrimPosition};
pub use mel::{LogMelSpectrogram, LogScale, MelScale, WhisperLogMel};
pub use resample::{Resample, SpeedPerturbation, ToMono};
pub use spec_augment::SpecAugment;
