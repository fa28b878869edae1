//! Rebuilding a dataset when its sources have grown.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use feedline_core::{Error, Growth, Progress, Result, Source};

use super::Dataset;
use super::views::VersionsView;

type Build = dyn Fn(&[Dataset], &Progress) -> Result<Dataset> + Send + Sync;
type Grow<'a> = dyn FnMut(usize, &dyn Growth) -> Result<Option<Arc<dyn Source>>> + 'a;

/// How a dataset that can grow was built.
pub enum Origin {
    Source(Arc<dyn Source>),
    Derived(Vec<Dataset>, Arc<Build>),
}

impl Dataset {
    /// The result of `build` for `parts`. If any of them grows, so does the result.
    pub(super) fn derived(
        parts: &[Dataset],
        progress: &Progress,
        build: impl Fn(&[Dataset], &Progress) -> Result<Dataset> + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(build(parts, progress)?.built_from(parts, Arc::new(build)))
    }

    /// Like `derived`, for this dataset alone.
    pub(super) fn derive_with(
        &self,
        build: impl Fn(&Dataset) -> Result<Dataset> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::derived(std::slice::from_ref(self), &Progress::default(), move |parts, _| {
            build(&parts[0])
        })
    }

    /// Records that `build` rebuilds this dataset from `parts`.
    pub(super) fn built_from(self, parts: &[Dataset], build: Arc<Build>) -> Self {
        let grows = parts.iter().any(|part| part.origin.is_some());
        Self { origin: grows.then(|| Arc::new(Origin::Derived(parts.to_vec(), build))), ..self }
    }

    fn rebuilt(&self, progress: &Progress, grow: &mut Grow<'_>) -> Result<Option<Self>> {
        match self.origin.as_deref() {
            None => Ok(None),
            Some(Origin::Source(source)) => source
                .growth()
                .map_or(Ok(None), |growth| grow(0, growth))?
                .map(Dataset::from_source)
                .transpose(),
            Some(Origin::Derived(parts, build)) => {
                let mut grown = parts.clone();
                let mut changed = false;
                for part in &mut grown {
                    if let Some(newer) = part.rebuilt(progress, grow)? {
                        *part = newer;
                        changed = true;
                    }
                }
                let built = changed.then(|| build(&grown, progress)).transpose()?;
                Ok(built.map(|built| built.built_from(&grown, build.clone())))
            }
        }
    }

    /// A saved offset only stays valid if new samples come after all old ones.
    pub(super) fn refuse_followed(parts: &[Dataset], action: &str) -> Result<()> {
        if parts.iter().any(|data| data.versions().is_followed()) {
            return Err(Error::Argument(format!(
                "{action} cannot take a dataset that is followed, since new samples would not come \
                 last; open it with watch= alone"
            )));
        }
        Ok(())
    }
}

impl<'a> VersionsView<'a> {
    /// The `Growth` of each growing source.
    pub fn growths(self) -> Vec<&'a dyn Growth> {
        match self.0.origin.as_deref() {
            None => Vec::new(),
            Some(Origin::Source(source)) => source.growth().into_iter().collect(),
            Some(Origin::Derived(parts, _)) => {
                parts.iter().flat_map(|data| data.versions().growths()).collect()
            }
        }
    }

    pub fn grows(self) -> bool {
        self.0.origin.is_some()
    }

    pub fn is_followed(self) -> bool {
        self.growths().iter().any(|growth| growth.is_followed())
    }

    /// The name of each growing source's listing.
    pub fn listings(self) -> Vec<String> {
        self.growths().iter().map(|growth| growth.listing().to_owned()).collect()
    }

    /// The same dataset over the versions that `grow` returns for each of `growths`, or `None` if
    /// it returns none.
    pub fn regrown(self, progress: &Progress, grow: &mut Grow<'_>) -> Result<Option<Dataset>> {
        // A source that is used twice must be the same version both times.
        let mut versions = HashMap::new();
        let mut count = 0;
        self.0.rebuilt(progress, &mut |_, growth| {
            count += 1;
            Ok(match versions.entry(std::ptr::from_ref(growth).addr()) {
                Entry::Occupied(known) => Option::clone(known.get()),
                Entry::Vacant(place) => place.insert(grow(count - 1, growth)?).clone(),
            })
        })
    }

    /// The dataset over the listings with `names`, or `None` if it already has those.
    pub fn as_listed(self, names: &[String], progress: &Progress) -> Result<Option<Dataset>> {
        self.regrown(progress, &mut |number, growth| {
            let other = names.get(number).filter(|name| *name != growth.listing());
            other.map(|name| growth.named(name, progress)).transpose()
        })
    }
}
