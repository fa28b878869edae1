//! Making a dataset again when its sources have grown.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use feedline_core::{Error, Growth, Progress, Result, Source};

use super::Dataset;

type Make = dyn Fn(&[Dataset], &Progress) -> Result<Dataset> + Send + Sync;
type Grow<'a> = dyn FnMut(usize, &dyn Growth) -> Result<Option<Arc<dyn Source>>> + 'a;

/// How a dataset that can grow was made.
pub enum Origin {
    Source(Arc<dyn Source>),
    Derived(Vec<Dataset>, Arc<Make>),
}

impl Dataset {
    /// What `make` gives for `parts`. If any of them grows, so does the result.
    pub(super) fn derived(
        parts: &[Dataset],
        progress: &Progress,
        make: impl Fn(&[Dataset], &Progress) -> Result<Dataset> + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(make(parts, progress)?.made_from(parts, Arc::new(make)))
    }

    pub(super) fn made_from(self, parts: &[Dataset], make: Arc<Make>) -> Self {
        let grows = parts.iter().any(|part| part.origin.is_some());
        Self { origin: grows.then(|| Arc::new(Origin::Derived(parts.to_vec(), make))), ..self }
    }

    /// What grows in each source that does.
    pub(crate) fn growths(&self) -> Vec<&dyn Growth> {
        match self.origin.as_deref() {
            None => Vec::new(),
            Some(Origin::Source(source)) => source.growth().into_iter().collect(),
            Some(Origin::Derived(parts, _)) => parts.iter().flat_map(Dataset::growths).collect(),
        }
    }

    pub(crate) fn grows(&self) -> bool {
        self.origin.is_some()
    }

    pub(crate) fn is_followed(&self) -> bool {
        self.growths().iter().any(|growth| growth.is_followed())
    }

    /// The name of each growing source's listing.
    #[doc(hidden)]
    pub fn listings(&self) -> Vec<String> {
        self.growths().iter().map(|growth| growth.listing().to_owned()).collect()
    }

    /// The same dataset over the versions that `grow` gives for each of `growths`. It is
    /// `None` if `grow` gives none.
    pub(crate) fn regrown(&self, progress: &Progress, grow: &mut Grow<'_>) -> Result<Option<Self>> {
        // A source that is used twice must be the same version both times.
        let (mut versions, mut count) = (HashMap::new(), 0);
        self.remade(progress, &mut |_, growth| {
            count += 1;
            Ok(match versions.entry(std::ptr::from_ref(growth).addr()) {
                Entry::Occupied(known) => Option::clone(known.get()),
                Entry::Vacant(place) => place.insert(grow(count - 1, growth)?).clone(),
            })
        })
    }

    /// The dataset over the listings with `names`, unless it is that already.
    #[doc(hidden)]
    pub fn as_listed(&self, names: &[String], progress: &Progress) -> Result<Option<Self>> {
        self.regrown(progress, &mut |number, growth| {
            let other = names.get(number).filter(|name| *name != growth.listing());
            other.map(|name| growth.named(name, progress)).transpose()
        })
    }

    fn remade(&self, progress: &Progress, grow: &mut Grow<'_>) -> Result<Option<Self>> {
        match self.origin.as_deref() {
            None => Ok(None),
            Some(Origin::Source(source)) => source
                .growth()
                .map_or(Ok(None), |growth| grow(0, growth))?
                .map(Dataset::from_source)
                .transpose(),
            Some(Origin::Derived(parts, make)) => {
                let (mut grown, mut changed) = (parts.clone(), false);
                for part in &mut grown {
                    if let Some(newer) = part.remade(progress, grow)? {
                        (*part, changed) = (newer, true);
                    }
                }
                let made = changed.then(|| make(&grown, progress)).transpose()?;
                Ok(made.map(|made| made.made_from(&grown, make.clone())))
            }
        }
    }

    /// An offset only stays true if new samples come after all old ones.
    pub(super) fn refuse_followed(parts: &[Dataset], action: &str) -> Result<()> {
        if parts.iter().any(Dataset::is_followed) {
            return Err(Error::Argument(format!(
                "{action} cannot take a dataset that is followed, since new samples would not come \
                 last; open it with watch= alone"
            )));
        }
        Ok(())
    }
}
