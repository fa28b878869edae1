//! Datasets that have different samples in each epoch, such as a mix that uses part of a source.
//!
//! Inside the engine, sample `i` of epoch `e` has the index `e * len + i`. So workers, caches and
//! the prefetcher need no notion of the epoch, and may work on two at once. Users only ever see
//! `i`.

use feedline_core::{Error, Result};

use super::views::RotationView;

impl RotationView<'_> {
    /// Whether an index refers to different samples in different epochs.
    pub fn rotates(self) -> bool {
        self.0.index.rotates
    }

    /// The engine's index of sample 0 in `epoch`. The epochs start again where it would overflow.
    pub fn first_index(self, epoch: u64) -> u64 {
        if self.rotates() { epoch % (u64::MAX / self.0.len()) * self.0.len() } else { 0 }
    }

    /// The index that users see for the engine's `index`.
    #[inline]
    pub fn public_index(self, index: u64) -> u64 {
        if self.rotates() { index % self.0.len() } else { index }
    }

    /// Whether the engine's `index` names a sample of any epoch.
    pub fn has_index(self, index: u64) -> bool {
        self.public_index(index) < self.0.len()
    }

    /// Fails if the samples vary by epoch, since `action` would only ever see those of the first.
    pub fn refuse_rotation(self, action: &str) -> Result<()> {
        if !self.rotates() {
            return Ok(());
        }
        Err(Error::Argument(format!(
            "{action} requires the same samples in every epoch, but this mix uses only part of a \
             source in one epoch and goes on through it in the next. Apply filter, split, zip and \
             pack_sequences to the sources before mixing; or leave out the mix's length= and \
             exhausted=, so that an epoch has every sample; or pass mixed[:] to keep the first \
             epoch's samples and never see the others"
        )))
    }
}
