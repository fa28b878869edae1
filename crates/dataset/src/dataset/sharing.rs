//! Opening the same dataset on other machines.

use std::sync::Arc;

use feedline_core::seed::combine;
use feedline_core::{Error, Result};

use super::Dataset;
use super::views::SharingView;
use crate::pipeline::{Branch, Pipeline};

impl SharingView<'_> {
    /// Fails unless another machine that opens the same dataset is guaranteed to get the same
    /// samples.
    pub fn check_shareable(self) -> Result<()> {
        let problem = if self.0.versions().grows() {
            "each machine would see a dataset that grows at another moment; leave out watch and follow"
        } else if self.0.sources().any(|source| source.has_query) {
            "each machine would read its own snapshot of a query; pack the query on one machine first"
        } else {
            return Ok(());
        };
        Err(Error::Argument(format!("executor: {problem}")))
    }

    /// The same samples, which actors load up to their deferred transforms. Any automatic cache must
    /// be added after this.
    pub fn for_actors(self) -> Result<Dataset> {
        self.check_shareable()?;
        let branches =
            self.0.pipeline.branches().map(|own| Branch { is_for_actors: true, ..own.clone() });
        let pipeline = Arc::new(Pipeline::compile(branches.collect())?);
        Ok(Dataset { pipeline, ..self.0.clone() })
    }

    /// The local files and folders that it reads.
    pub fn local_paths(self) -> Vec<String> {
        let places = self.0.sources().flat_map(|source| source.location.split(" + "));
        let there = |place: &str| {
            // The location of a glob is not itself a file.
            let path = std::path::Path::new(place).ancestors().find(|path| path.exists());
            Some(path.filter(|path| path.is_absolute())?.to_str()?.to_owned())
        };
        places.filter_map(there).collect()
    }

    /// A hash of what could differ on another machine that opens it: the rows, and the ops' files.
    pub fn consistency_hash(self) -> u64 {
        let versions = self.0.pipeline.branches().flat_map(Branch::op_versions);
        versions.map(u64::from).fold(self.0.rows_hash(), combine)
    }
}
