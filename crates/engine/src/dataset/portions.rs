//! What a job that goes through a whole dataset must know of it.

use std::thread;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Access, Block, Hold, Identity, Progress, Result, Source, Step};
use feedline_plan::Layout;

use super::Dataset;
use crate::pipeline::{describe, steps_of};

/// A dataset has about so many portions, unless those would be too large.
const USUAL_COUNT: u64 = 128;
const MOST_BYTES: u64 = 32 << 20;
const MOST_ROWS: u64 = 1 << 17;
/// Network folders gain from more threads than cores.
const STAMPING_THREADS: u64 = 16;

/// The samples in groups that are cheap to read. They depend on the dataset alone.
pub struct Portions {
    layout: Layout,
    /// The place in the layout at which each starts, and then the number of samples.
    starts: Vec<u64>,
}

impl Portions {
    /// The samples of each.
    pub fn sizes(&self) -> Vec<u64> {
        self.starts.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    pub fn indices(&self, portion: usize) -> Vec<u64> {
        (self.starts[portion]..self.starts[portion + 1]).map(|at| self.layout.index(at)).collect()
    }
}

/// How the samples lie.
pub struct Storage {
    pub access: Access,
    /// The most bytes that can only be read one after another.
    pub longest_run: u64,
    /// Whether the blocks follow one another as the indices do.
    pub is_in_order: bool,
}

/// A hash of the version of each row.
fn version_of(source: &dyn Source, progress: &Progress) -> Result<Option<u64>> {
    if let Some(version) = source.version() {
        return Ok(Some(version));
    }
    let share = |number: u64| {
        let mut rows = (number..source.rows()).step_by(STAMPING_THREADS as usize);
        rows.try_fold(0, |hash, row| {
            let own = progress.check().ok().and_then(|()| source.provenance(row))?;
            Some([own.id, own.stamp, own.listed].into_iter().fold(hash, combine))
        })
    };
    let version = thread::scope(|scope| {
        let start = |number| thread::Builder::new().spawn_scoped(scope, move || share(number));
        let threads: Vec<_> = (0..STAMPING_THREADS).map(start).collect();
        threads
            .into_iter()
            .try_fold(0, |hash, thread| Some(combine(hash, thread.ok()?.join().ok()??)))
    });
    progress.check().map(|()| version)
}

#[doc(hidden)]
impl Dataset {
    pub fn portions(&self) -> Portions {
        let (blocks, indices) = self.blocks();
        let most_rows = self.len().div_ceil(USUAL_COUNT).min(MOST_ROWS);
        let (mut starts, mut end, mut bytes) = (vec![0], 0, 0);
        for block in &blocks {
            (end, bytes) = (end + block.rows, bytes + block.bytes);
            if end - starts[starts.len() - 1] >= most_rows
                || bytes >= MOST_BYTES
                || end == self.len()
            {
                starts.push(end);
                bytes = 0;
            }
        }
        Portions { layout: Layout::new(&blocks, indices), starts }
    }

    pub fn storage(&self) -> Storage {
        let (blocks, indices) = self.blocks();
        let runs = blocks.chunk_by(|_, next| next.continues);
        let bytes = |run: &[Block]| run.iter().map(|block| block.bytes).sum();
        let longest_run = runs.filter(|run| run.len() > 1).map(bytes).max().unwrap_or(0);
        Storage { access: self.access(), longest_run, is_in_order: indices.is_none() }
    }

    /// Starts to load the samples at `indices`. They stay in memory while the result does.
    pub fn hold_each(&self, indices: impl Iterator<Item = u64>) -> Vec<Hold> {
        if self.access() == Access::Direct {
            return Vec::new();
        }
        self.hold(&indices.map(|index| index..index + 1).collect::<Vec<_>>(), true)
    }

    /// The steps of all its parts.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.pipeline.branches().flat_map(|branch| steps_of(&branch.edits))
    }

    /// Runs a thread's `work`, within whatever the callables keep for each thread.
    pub fn host_thread(&self, work: &mut (dyn FnMut() + Send)) {
        match self.pipeline.first_callable() {
            Some(callable) => callable.host_thread(work),
            None => work(),
        }
    }

    /// A hash that changes whenever any sample may have. `None` if that could go unseen.
    pub fn version(&self, progress: &Progress) -> Result<Option<u64>> {
        if self.pipeline.is_outdated() {
            return Ok(None);
        }
        let own = self.fingerprint;
        let mut hash = [own.keys, own.sizes, own.selection].into_iter().fold(self.len(), combine);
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
