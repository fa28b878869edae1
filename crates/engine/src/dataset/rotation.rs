//! Datasets that have other samples in each epoch, as a mix that uses part of a source does.
//!
//! Inside the engine, sample `i` of epoch `e` has the index `e * len + i`. So workers, caches and
//! read-ahead need no notion of the epoch, and may work on two at once. Users only ever see `i`.

use feedline_core::{Error, Result};

use super::Dataset;

impl Dataset {
    pub(crate) fn rotates(&self) -> bool {
        self.index.rotates()
    }

    /// The engine's index of sample 0 in `epoch`. The epochs start again where it would overflow.
    pub(crate) fn first_index(&self, epoch: u64) -> u64 {
        if self.rotates() { epoch % (u64::MAX / self.len()) * self.len() } else { 0 }
    }

    /// The index that users know the engine's `index` by.
    #[inline]
    pub(crate) fn public_index(&self, index: u64) -> u64 {
        if self.rotates() { index % self.len() } else { index }
    }

    /// Whether the engine's `index` names a sample of any epoch.
    pub(crate) fn has_index(&self, index: u64) -> bool {
        self.public_index(index) < self.len()
    }

    /// Fails if it rotates, since `action` would only ever see the samples of the first epoch.
    #[doc(hidden)]
    pub fn refuse_rotation(&self, action: &str) -> Result<()> {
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
