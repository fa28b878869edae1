//! What the engine and the jobs need of a dataset beyond its public methods.
//!
//! There is one view for each concern, as in `dataset.storage().access()`. Each view's methods are
//! in the modules that implement them.

use super::Dataset;

macro_rules! views {
    ($($(#[$doc:meta])* $method:ident: $view:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $view<'a>(pub(super) &'a Dataset);

        impl Dataset {
            #[doc(hidden)]
            #[inline]
            pub fn $method(&self) -> $view<'_> {
                $view(self)
            }
        }
    )*};
}

views! {
    /// How its batches are collated and transformed.
    batching: BatchingView,
    /// Its caches.
    caching: CachingView,
    /// The indices of a mix that has different samples in each epoch.
    rotation: RotationView,
    /// What is known of it without a pass over its samples.
    metadata: MetadataView,
    /// Its single samples, by index.
    samples: SamplesView,
    /// Passes over all its samples.
    scanner: Scanner,
    /// Opening it again on other machines.
    sharing: SharingView,
    /// How its samples are stored, and prefetching them.
    storage: StorageView,
    /// Its other versions, if one of its sources grows.
    versions: VersionsView,
}
