//! Where a worker's samples are loaded: on its own thread, or in a process that it controls.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use feedline_core::{Context, Fault, Result};
use feedline_dataset::batch::{Assembly, BatchSlot, Chunk};
use feedline_dataset::pipeline::Row;
use feedline_dataset::{Batch, Dataset};
use feedline_scheduler::{Attempt, Job};
use feedline_sys::Arena;
use feedline_telemetry::ProcessStats;

use super::{Heartbeat, Shared};

/// A sample to load. Those that are wanted next, if all goes well, come after it.
pub struct LoadRequest<'a> {
    pub attempt: Attempt,
    pub job: &'a Job,
    pub positions: &'a [u64],
    pub indices: &'a [u64],
}

pub trait Executor {
    /// Whether it can start on work at once.
    fn is_ready(&self) -> bool {
        true
    }

    /// Blocks until it can.
    fn get_ready(&mut self) {}

    /// Whether these rows are better left for `finish` to load.
    fn loads_at_finish(&self, _job: &Job, _chunk: Option<&Chunk>) -> bool {
        false
    }

    /// Loads the order's first sample into `row` and `batch_slot`, and returns how long it took.
    fn load(
        &mut self,
        order: &LoadRequest<'_>,
        batch_slot: &mut BatchSlot<'_>,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Duration, Fault>;

    /// Turns a filled assembly into a batch.
    fn finish(
        &mut self,
        assembly: Assembly,
        attempt: Attempt,
        job: &Job,
        cx: &mut Context,
    ) -> Result<Batch>;

    /// The index and the time of each slow sample that `finish` has loaded.
    fn take_slow_samples(&mut self) -> Vec<(u64, Duration)> {
        Vec::new()
    }
}

/// Loads samples on the calling thread.
pub struct Local {
    pub dataset: Dataset,
    pub heartbeat: Arc<Heartbeat>,
}

impl Executor for Local {
    fn load(
        &mut self,
        order: &LoadRequest<'_>,
        batch_slot: &mut BatchSlot<'_>,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Duration, Fault> {
        let index = order.indices[0];
        let rng_root = order.job.rng_root_at(order.positions[0]);
        let at = self.dataset.locate(index);
        let started = cx.last_lap();
        self.heartbeat.start(order.attempt, Some(batch_slot.offset), index, started);
        self.dataset.pipeline.load(at, rng_root, cx, row, Some(batch_slot))?;
        Ok(cx.end_of_work() - started)
    }

    fn finish(
        &mut self,
        assembly: Assembly,
        _: Attempt,
        _: &Job,
        _: &mut Context,
    ) -> Result<Batch> {
        self.dataset.batching().collate(assembly)
    }
}

/// An event to report to the user, which may also require starting a worker.
pub enum PoolEvent {
    Report(String),
    TimedOut,
}

/// One generation of a loader's worker processes, each controlled by a worker thread.
pub trait ProcessPool: Any + Send + Sync {
    /// The shared memory that batches must be allocated in.
    fn arena(&self) -> &Arc<Arena>;

    /// The JPEG seek indexes that the processes share, and pass on to their successors.
    fn seek_indexes(&self) -> &Arc<feedline_core::SeekIndexes>;

    /// The executor for the thread of worker `number`.
    fn executor(
        self: Arc<Self>,
        number: usize,
        shared: Arc<Shared>,
        heartbeat: Arc<Heartbeat>,
    ) -> Box<dyn Executor>;

    /// The numbers of the workers that the training thread has to start.
    fn vacancies(&self) -> Vec<usize>;

    /// Empty slots for the next generation, over the same memory.
    fn successor(&self) -> Arc<dyn ProcessPool>;

    /// Tells every worker to exit, without waiting. None is replaced afterwards.
    fn dismiss(&self);

    /// The live processes, and how many have died.
    fn stats(&self) -> ProcessStats;
}

/// Creates a pool with empty slots for this many workers.
pub type StartProcesses = fn(usize, Arc<Arena>) -> Arc<dyn ProcessPool>;
