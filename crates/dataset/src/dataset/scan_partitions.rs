//! What a job that scans a whole dataset needs of it: its partitions, its storage profile and its
//! version.

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Access, Block, Identity, Progress, Result, Source, parallel};
use feedline_plan::Layout;

use super::Dataset;
use super::views::StorageView;
use crate::pipeline::describe;

/// A dataset has about this many partitions, unless those would be too large.
const USUAL_COUNT: u64 = 128;
const MAX_BYTES: u64 = 32 << 20;
const MAX_ROWS: u64 = 1 << 17;
/// The rows are hashed in this many interleaved shares. Stored versions depend on it.
const VERSION_SHARES: u64 = 16;

/// The samples in groups that are cheap to read. They depend on the dataset alone.
pub struct ScanPartitions {
    layout: Layout,
    /// The position in the layout at which each partition starts, and then the number of samples.
    starts: Vec<u64>,
}

impl ScanPartitions {
    /// The number of samples in each partition.
    pub fn sizes(&self) -> Vec<u64> {
        self.starts.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    pub fn indices(&self, partition: usize) -> Vec<u64> {
        (self.starts[partition]..self.starts[partition + 1])
            .map(|at| self.layout.index(at))
            .collect()
    }
}

/// How the samples are stored.
pub struct StorageProfile {
    pub access: Access,
    /// The maximum number of bytes that can only be read sequentially.
    pub longest_run: u64,
    /// Whether the blocks are in the same order as the indices.
    pub is_in_order: bool,
}

/// A hash of the version of each row.
fn version_of(source: &dyn Source, progress: &Progress) -> Result<Option<u64>> {
    if let Some(version) = source.capabilities().cacheable.and_then(|own| own.version()) {
        return Ok(Some(version));
    }
    let share = |&number: &u64| {
        let mut rows = (number..source.rows()).step_by(VERSION_SHARES as usize);
        rows.try_fold(0, |hash, row| {
            let own = progress.check().ok().and_then(|()| source.provenance(row))?;
            Some([own.id, own.stamp, own.listed].into_iter().fold(hash, combine))
        })
    };
    let shares = parallel::map(&Vec::from_iter(0..VERSION_SHARES), share);
    let version = shares.into_iter().try_fold(0, |hash, share| Some(combine(hash, share?)));
    progress.check().map(|()| version)
}

impl StorageView<'_> {
    pub fn scan_partitions(self) -> ScanPartitions {
        let len = self.0.len();
        let (blocks, indices) = self.0.blocks();
        let max_rows = len.div_ceil(USUAL_COUNT).min(MAX_ROWS);
        let mut starts = vec![0];
        let mut end = 0;
        let mut bytes = 0;
        for block in &blocks {
            end += block.rows;
            bytes += block.bytes;
            if end - starts[starts.len() - 1] >= max_rows || bytes >= MAX_BYTES || end == len {
                starts.push(end);
                bytes = 0;
            }
        }
        ScanPartitions { layout: Layout::new(&blocks, indices), starts }
    }

    pub fn profile(self) -> StorageProfile {
        let (blocks, indices) = self.0.blocks();
        let runs = blocks.chunk_by(|_, next| next.continues);
        let bytes = |run: &[Block]| run.iter().map(|block| block.bytes).sum();
        let longest_run = runs.filter(|run| run.len() > 1).map(bytes).max().unwrap_or(0);
        StorageProfile { access: self.access(), longest_run, is_in_order: indices.is_none() }
    }
}

impl Dataset {
    /// A hash that changes whenever any sample may have. `None` if a change could go unnoticed.
    pub(super) fn version(&self, progress: &Progress) -> Result<Option<u64>> {
        if self.pipeline.is_outdated() {
            return Ok(None);
        }
        let mut hash = self.rows_hash();
        for branch in self.pipeline.branches() {
            let Identity { place, reading, is_versioned } =
                describe(&*branch.source, &branch.edits);
            let version = is_versioned.then(|| version_of(&*branch.source, progress));
            let Some(version) = version.transpose()?.flatten() else { return Ok(None) };
            let parts = [hash_bytes(place.as_bytes()), hash_bytes(reading.as_bytes()), version];
            hash = parts.into_iter().fold(hash, combine);
        }
        Ok(Some(hash))
    }
}
