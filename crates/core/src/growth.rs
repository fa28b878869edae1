//! Sources that gain rows. Each version is a source of its own, made from a named listing.

use std::sync::Arc;

use crate::{Progress, Result, Source};

/// What leads from one version of a growing source to another.
pub trait Growth: Send + Sync {
    /// Whether it is consumed continuously, and not an epoch at a time.
    fn is_followed(&self) -> bool;

    /// Whether every rank that asks for a number gets the same version.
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
