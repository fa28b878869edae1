//! Making a dataset again when its sources have grown.

use std::sync::Arc;

use feedline_core::{Error, Growth, Progress, Result, Source};

use super::Dataset;

type Make = dyn Fn(&[Dataset], &Progress) -> Result<Dataset> + Send + Sync;
type Grow<'a> = dyn FnMut(&dyn Growth) -> Result<Option<Arc<dyn Source>>> + 'a;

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

    /// Whether later epochs may have more samples.
    #[doc(hidden)]
    pub fn grows(&self) -> bool {
        self.origin.is_some()
    }

    pub(crate) fn is_followed(&self) -> bool {
        self.growths().iter().any(|growth| growth.is_followed())
    }

    /// The name of each growing source's listing.
    pub(crate) fn listings(&self) -> Vec<String> {
        self.growths().iter().map(|growth| growth.listing().to_owned()).collect()
    }

    /// The same dataset over the versions that `grow` gives, in the order of `growths`. It is
    /// `None` if `grow` gives none.
    pub(crate) fn regrown(&self, progress: &Progress, grow: &mut Grow<'_>) -> Result<Option<Self>> {
        match self.origin.as_deref() {
            None => Ok(None),
            Some(Origin::Source(source)) => {
                source.growth().map_or(Ok(None), grow)?.map(Dataset::from_source).transpose()
            }
            Some(Origin::Derived(parts, make)) => {
                let (mut grown, mut changed) = (parts.clone(), false);
                for part in &mut grown {
                    if let Some(newer) = part.regrown(progress, grow)? {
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
