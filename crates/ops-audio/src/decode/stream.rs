//! The trait that each audio format implements, and the buffer that it decodes into.

use std::io::ErrorKind;
use std::ops::Range;

use feedline_core::Fault;
use symphonia::core::audio::GenericAudioBufferRef;
use symphonia::core::errors::Error;

use super::input::{Input, damaged, truncated};
use crate::waveform::MAX_VALUES;

/// An audio file whose header has been read. Positions count the samples of one channel.
pub trait Stream {
    fn sample_rate(&self) -> u32;

    /// The number of samples. Counting may stop once it reaches `limit`.
    fn length(&mut self, input: &mut Input, limit: u64) -> Result<u64, Fault>;

    /// Decodes at least the part of [`Output::range`] that the file has.
    fn decode(&mut self, input: &mut Input, output: &mut Output) -> Result<(), Fault>;
}

/// Keeps the decoded samples that lie in a range.
pub struct Output {
    pub range: Range<u64>,
    /// Interleaved, or mixed down to one channel.
    pub values: Vec<f32>,
    /// The number of channels in `values`, or 0 while it is empty.
    pub channels: usize,
    mono: bool,
    interleaved: Vec<f32>,
}

impl Output {
    pub fn new(range: Range<u64>, mono: bool, mut values: Vec<f32>) -> Self {
        values.clear();
        Self { range, values, channels: 0, mono, interleaved: Vec::new() }
    }

    /// Appends those of the `len` samples from `start` that are in range. `convert` is given their
    /// positions among the `len`, and must append them interleaved.
    pub fn push(
        &mut self,
        start: u64,
        len: usize,
        channels: usize,
        convert: impl FnOnce(Range<usize>, &mut Vec<f32>),
    ) -> Result<(), Fault> {
        let position = |sample: u64| sample.saturating_sub(start).min(len as u64) as usize;
        let kept = position(self.range.start)..position(self.range.end);
        if kept.is_empty() {
            return Ok(());
        }
        let kept_channels = if self.mono { 1 } else { channels };
        if ![0, kept_channels].contains(&self.channels) {
            return Err(Fault::bad_data("its number of channels changes midway; pass mono=True"));
        }
        self.channels = kept_channels;
        if kept_channels == channels {
            convert(kept, &mut self.values);
        } else {
            self.interleaved.clear();
            convert(kept, &mut self.interleaved);
            if channels == 2 {
                // A special case that vectorises, with the same result.
                let frames = self.interleaved.as_chunks::<2>().0.iter();
                self.values.extend(frames.map(|&[left, right]| (left + right) / 2.0));
            } else {
                let frames = self.interleaved.chunks_exact(channels);
                self.values.extend(frames.map(|frame| frame.iter().sum::<f32>() / channels as f32));
            }
        }
        if self.values.len() > MAX_VALUES {
            return Err(Fault::bad_data(format!("it is above the limit of {MAX_VALUES} values")));
        }
        Ok(())
    }

    /// Like [`Self::push`], for `part` of a codec's output.
    pub fn push_decoded(
        &mut self,
        start: u64,
        decoded: &GenericAudioBufferRef<'_>,
        part: Range<usize>,
    ) -> Result<(), Fault> {
        let channels = decoded.num_planes();
        self.push(start, part.len(), channels, |kept, values| {
            let slice = decoded.slice(part.start + kept.start..part.start + kept.end);
            let old_len = values.len();
            values.resize(old_len + channels * kept.len(), 0.0);
            let added = &mut values[old_len..];
            match channels {
                // A special case that vectorises, with the same result.
                1 => slice.copy_to_slice_planar(&mut [added]),
                _ => slice.copy_to_slice_interleaved(added),
            }
        })
    }
}

pub fn rate_changes() -> Fault {
    Fault::bad_data("its sample rate changes midway; split it, or convert it with ffmpeg")
}

/// The error for a valid file in an unsupported format.
pub fn unsupported(format: impl std::fmt::Display) -> Fault {
    Fault::bad_data(format!(
        "{format} is not supported; DecodeAudio reads WAV, FLAC, MP3 and Ogg Vorbis. Convert the \
         file (ffmpeg -i FILE out.flac), or decode it in a callable with soundfile or PyAV"
    ))
}

pub fn codec_fault(error: Error) -> Fault {
    match error {
        Error::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => truncated(),
        Error::Unsupported(feature) => unsupported(format_args!("a feature of it ({feature})")),
        other => damaged(other),
    }
}
