//! Loading and describing single samples.

use feedline_core::{ArrayView, Context, Fault, Result, Sample, SampleError};

use super::Dataset;
use super::views::SamplesView;
use crate::pipeline::Row;

impl Dataset {
    /// Loads the sample at the engine's `index`, which may be that of a later epoch.
    pub(super) fn load(&self, index: u64, rng_root: u64) -> Result<Sample> {
        let at = self.locate(index);
        let mut row = Row::default();
        self.pipeline.programs[at.branch].route_bytes();
        let loaded = self.pipeline.load(at, rng_root, &mut Context::default(), &mut row, None);
        loaded.map_err(|fault| self.samples().error(index, fault))?;
        Ok(row.take_sample())
    }
}

impl<'a> SamplesView<'a> {
    /// Loads the sample, with the random parameters that follow from `rng_root`.
    pub fn load(self, index: u64, rng_root: u64) -> Result<Sample> {
        self.0.check_index(index)?;
        self.0.load(index, rng_root)
    }

    /// The value of `field`, if the source has that column in memory and no transform changes it.
    pub fn column_value(self, index: u64, field: &str) -> Option<ArrayView<'a>> {
        let at = self.0.locate(index);
        let field = self.0.pipeline.programs[at.branch].untouched_field(field)?;
        Some(self.0.pipeline.source(at).columnar().column(field)?.row(at.row as usize))
    }

    /// The sample's size in its source, if that is known without reading.
    pub fn stored_size(self, index: u64) -> Option<u64> {
        let (source, row) = self.0.source_row(index);
        source.size(row)
    }

    /// Where to find the sample: its file, and its record if the file has many.
    pub fn location(self, index: u64) -> String {
        let (source, row) = self.0.source_row(index);
        source.location(row)
    }

    /// The sample's key for reports, which must never wait for a server.
    pub fn key_without_fetch(self, index: u64) -> Option<String> {
        let (source, row) = self.0.rotation().has_index(index).then(|| self.0.source_row(index))?;
        Some(source.key_without_fetch(row))
    }

    /// The error that says that `fault` happened to this sample.
    pub fn error(self, index: u64, fault: Fault) -> SampleError {
        let (source, row) = self.0.source_row(index);
        fault.at(self.0.rotation().public_index(index), source.key(row), source.location(row))
    }
}
