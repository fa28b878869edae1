//! A source and its mirrors, each with the stores that reach it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::Result;

use crate::object::mirrors::TURN;
use crate::{Address, Mirror, Replicas, StorageOptions, Stores};

pub struct Places {
    /// The source comes first. All count their requests together.
    pub all: Vec<(PathBuf, Arc<Stores>)>,
    options: StorageOptions,
}

impl Places {
    pub fn new(source: &Path, stores: &Arc<Stores>, mirrors: &[Mirror]) -> Result<Self> {
        let hasty = |options: &StorageOptions| -> Result<_> {
            let options = options.with_patience(TURN)?;
            let counters = stores.counters.clone();
            let keeper = stores.keeper.clone();
            let allow = stores.allow.clone();
            Ok(Arc::new(Stores { options, counters, keeper, allow, ..Stores::default() }))
        };
        let own = if mirrors.is_empty() { stores.clone() } else { hasty(&stores.options)? };
        let mut all = vec![(source.to_owned(), own.clone())];
        for Mirror { place, storage } in mirrors {
            all.push((place.clone(), storage.as_ref().map_or(Ok(own.clone()), hasty)?));
        }
        Ok(Self { all, options: stores.options.clone() })
    }

    pub fn stores(&self) -> &Arc<Stores> {
        &self.all[0].1
    }

    /// `roots` has the folder of each place.
    pub fn replicas(&self, roots: Vec<Address>) -> Result<Arc<Replicas>> {
        Ok(Replicas::new(roots, self.stores().counters.clone(), self.options.retry_timeout()?))
    }
}
