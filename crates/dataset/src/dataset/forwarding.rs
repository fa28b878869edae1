//! Methods that forward to a view, for the callers that do not use it yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use feedline_core::{ArrayView, BlockPin, Fault, Op, Progress, Result, Sample, SampleError, Step};

use super::Dataset;
use super::scan_partitions::{ScanPartitions, StorageProfile};

#[doc(hidden)]
impl Dataset {
    pub fn for_actors(&self) -> Result<Dataset> {
        self.sharing().for_actors()
    }

    pub fn without_last_op(&self) -> Option<(Dataset, Arc<dyn Op>)> {
        self.batching().without_last_op()
    }

    pub fn selection(&self) -> &[u64] {
        self.metadata().selection()
    }

    pub fn splits(&self) -> u64 {
        self.metadata().splits()
    }

    pub fn shift_labels(&self) -> Option<bool> {
        self.metadata().shift_labels()
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.metadata().notes()
    }

    pub fn keeps_classes(&self) -> Result<bool> {
        self.metadata().keeps_classes()
    }

    pub fn label_counts(&self, field: &str) -> Option<BTreeMap<i64, u64>> {
        self.metadata().label_counts(field)
    }

    pub fn has_callables(&self) -> bool {
        self.pipeline.has_callables()
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.pipeline.transforms()
    }

    pub fn host_thread(&self, work: &mut (dyn FnMut() + Send)) {
        self.pipeline.host_thread(work)
    }

    pub fn listed(&self, index: u64, field: &str) -> Option<ArrayView<'_>> {
        self.samples().column_value(index, field)
    }

    pub fn stored_size(&self, index: u64) -> Option<u64> {
        self.samples().stored_size(index)
    }

    pub fn location(&self, index: u64) -> String {
        self.samples().location(index)
    }

    pub fn key_without_fetch(&self, index: u64) -> Option<String> {
        self.samples().key_without_fetch(index)
    }

    pub fn sample_with_rng(&self, index: u64, rng_root: u64) -> Result<Sample> {
        self.samples().load(index, rng_root)
    }

    pub fn blame(&self, index: u64, fault: Fault) -> SampleError {
        self.samples().error(index, fault)
    }

    pub fn footprint(&self) -> (u64, f64) {
        self.storage().footprint()
    }

    pub fn scan_partitions(&self) -> ScanPartitions {
        self.storage().scan_partitions()
    }

    pub fn storage_profile(&self) -> StorageProfile {
        self.storage().profile()
    }

    pub fn pin_each(&self, indices: impl Iterator<Item = u64>) -> Vec<BlockPin> {
        self.storage().pin_each(indices)
    }

    pub fn check_pass(&self, action: &str, bytes_each: u64) -> Result<()> {
        self.scanner().check_memory(action, bytes_each)
    }

    pub fn results_version(&self, progress: &Progress) -> Result<Option<u64>> {
        self.scanner().results_version(progress)
    }

    pub fn lengths(
        &self,
        named: Option<&str>,
        in_seconds: bool,
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<Vec<(u64, f64)>> {
        self.scanner().lengths(named, in_seconds, skips_bad, progress)
    }
}
