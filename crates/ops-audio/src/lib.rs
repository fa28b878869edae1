//! Audio ops. A waveform is float32, with time as its last axis and any channels before it.

#![deny(unsafe_code)]

mod decode;
mod f32x8;
mod fft;
mod length;
mod mel;
mod resample;
mod sinc;
mod spec_augment;
mod spectrogram;
mod waveform;

feedline_op_kit::builtin_ops! {
    [
        decode::DecodeAudio,
        resample::Resample,
        resample::ToMono,
        resample::SpeedPerturbation,
        length::PadOrTrim,
        mel::LogMelSpectrogram,
        mel::WhisperLogMel,
        spec_augment::SpecAugment,
    ]
    pub use crate::decode::Seconds;
    pub use crate::length::TrimPosition;
    pub use crate::mel::LogScale;
    pub use crate::spectrogram::MelScale;
}
