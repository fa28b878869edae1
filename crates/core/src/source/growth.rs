//! Sources that gain rows. Each version is a separate source, built from a named listing.

use std::sync::Arc;

use crate::{Progress, Result, Source};

/// Finds the other versions of a growing source.
pub trait Growth: Send + Sync {
    /// Whether it is consumed continuously, and not an epoch at a time.
    fn is_followed(&self) -> bool;

    /// Whether all ranks get the same version for the same number.
    fn is_shared(&self) -> bool;

    /// The name of this version's listing.
    fn listing(&self) -> &str;

    /// The version with `number`, or `None` if that is this one.
    ///
    /// Numbers count epochs, or for a followed source the times that it has grown.
    fn next(&self, number: u64, progress: &Progress) -> Result<Option<Arc<dyn Source>>>;

    /// The version whose listing has the name `listing`.
    fn named(&self, listing: &str, progress: &Progress) -> Result<Arc<dyn Source>>;
}
