//! The workers' settings, and those that follow from the dataset.

use feedline_core::{Result, machine};
use feedline_dataset::Dataset;
use feedline_report::Monitor;
use feedline_scheduler::{Chunks, Limits, Policy};
use serde::Deserialize;

use super::{ClusterSettings, PrefetchLimits, StartProcesses};

/// A pool that sizes itself grows to this many, or to this many for each core if that is more.
const MAX_AUTO_WORKERS: usize = 256;
const MAX_AUTO_WORKERS_PER_CORE: usize = 4;
/// Turns prediction off, for measuring what it gains.
const FIRST_COME: &str = "_FEEDLINE_FIRST_COME";
/// These fix what is otherwise tuned, for comparing the tuner with a search.
const CHUNK_ROWS: &str = "_FEEDLINE_CHUNK_ROWS";
const PREFETCH_BATCHES: &str = "_FEEDLINE_PREFETCH_BATCHES";

/// Where samples are loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    /// On the worker threads.
    #[default]
    Thread,
    /// In a process for each of them.
    Process,
    /// In processes whose user code also collates.
    CollatingProcess,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub limits: Limits,
    pub policy: Policy,
    pub placement: Placement,
    /// It is required unless the placement is on threads.
    pub start_processes: Option<StartProcesses>,
    /// Whether the user has chosen threads, and so vouches that the callables are thread-safe.
    pub is_thread_safe: bool,
    /// The seconds after which a sample is abandoned.
    pub timeout: Option<f64>,
    /// How far the pool may grow, if it sizes itself.
    pub max_workers: Option<usize>,
    /// How far to read ahead, if any source gains from that.
    pub prefetch_depth: Option<PrefetchLimits>,
    pub measures: bool,
    /// Present if actors load some of the samples.
    pub(crate) cluster: Option<ClusterSettings>,
}

impl Settings {
    /// In order, and with no timeout. With `grows`, a pool of threads sizes itself.
    pub fn new(
        dataset: &Dataset,
        mut limits: Limits,
        wanted: Placement,
        start_processes: Option<StartProcesses>,
        grows: bool,
    ) -> Result<Self> {
        let pipeline = &dataset.pipeline;
        let is_native = pipeline.first_callable().is_none();
        // Native transforms gain nothing from processes.
        let uses_threads = is_native || limits.workers == 0 || start_processes.is_none();
        let placement = if uses_threads { Placement::Thread } else { wanted };
        let fixed = |name| machine::env_number(name).map(|count| count.map(|n| n.max(1) as usize));
        limits.batches = limits.batches.or(fixed(PREFETCH_BATCHES)?);
        let chunks = match placement {
            _ if let Some(rows) = fixed(CHUNK_ROWS)? => Chunks::Fixed(rows),
            Placement::Thread if is_native => Chunks::ForThreads,
            Placement::Thread => Chunks::Single,
            Placement::Process => Chunks::ForProcesses,
            Placement::CollatingProcess => Chunks::ForCollating,
        };
        let predicts = !(pipeline.columnar || pipeline.tabular)
            && limits.workers > 0
            && machine::env_number(FIRST_COME)?.is_none_or(|flag| flag == 0);
        let policy = Policy { columnar: pipeline.columnar, chunks, predicts, ..Policy::default() };
        let max = MAX_AUTO_WORKERS.max(MAX_AUTO_WORKERS_PER_CORE * limits.workers);
        let max_workers =
            (grows && placement == Placement::Thread).then_some(max.min(machine::MAX_WORKERS));
        Ok(Self {
            limits,
            policy,
            placement,
            start_processes,
            is_thread_safe: true,
            timeout: None,
            max_workers,
            prefetch_depth: None,
            measures: Monitor::is_switched_on(),
            cluster: None,
        })
    }

    /// The timeout that the watchdog enforces. A process's own thread does that for it.
    pub fn thread_timeout(&self) -> Option<f64> {
        self.timeout.filter(|_| self.placement == Placement::Thread)
    }
}
