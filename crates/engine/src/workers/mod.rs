//! The worker threads, and the state that they share with the training thread.

mod context;
pub(crate) mod describe;
mod executor;
mod pool;
mod prefetch;
mod remote;
mod settings;
mod snapshot;
mod supervisor;
mod threads;
mod timers;
mod tuner;
mod waiter;
mod watchdog;

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Instant;

use feedline_cache::CacheStats;
use feedline_core::{Context, Meter, Traffic, lock};
use feedline_dataset::Dataset;
use feedline_dataset::batch::{Layout, Pool};
use feedline_scheduler::Scheduler;
use feedline_telemetry::{MetricsRecorder, Task};

pub use self::executor::{Executor, LoadRequest, PoolEvent, ProcessPool, StartProcesses};
pub use self::pool::Workers;
pub use self::prefetch::{PinPolicy, PrefetchLimits, Prefetcher, Readahead, Slots};
pub use self::remote::{ClusterChannel, ClusterOptions, ClusterSettings, RemotePool, Totals};
pub use self::settings::{Placement, Settings};
pub use self::threads::{callables_are_thread_safe, spawn};
pub use self::timers::{Backoff, MAX_TICK, Reminder, SLOW_START};
pub use self::waiter::Waiter;
pub use self::watchdog::{Heartbeat, timeout_reason};

/// Everything that the workers and the training thread share under one lock.
pub struct State {
    pub scheduler: Scheduler,
    pub threads: threads::Threads,
    pub sleepers: Sleepers,
    pub remote: Option<Box<dyn RemotePool>>,
    watchdog: watchdog::Watchdog,
    /// Warnings that the user has not seen yet.
    reports: Vec<String>,
    probes: timers::Throttle,
    level_updates: timers::Throttle,
    /// False with remote workers, which may load the later rows, and after a readahead has hung.
    uses_readahead: bool,
    pub stopped: bool,
}

/// Who is waiting on a condition variable, so that nobody else is notified for nothing.
#[derive(Default)]
pub struct Sleepers {
    pub users: usize,
    pub coordinator: bool,
    supervisor: bool,
}

pub struct Shared {
    pub dataset: Dataset,
    pub settings: Settings,
    recorder: Arc<MetricsRecorder>,
    /// What the sources had asked of their storage before the first workers, and the caches had done.
    earlier: (Traffic, CacheStats),
    process_pool: Option<Arc<dyn ProcessPool>>,
    prefetcher: Prefetcher,
    pub channel: Option<ClusterChannel>,
    process: u32,
    pub origin: Instant,
    state: Mutex<State>,
    work_available: Condvar,
    batch_ready: Condvar,
    supervisor_wanted: Condvar,
}

impl State {
    fn new(dataset: &Dataset, settings: Settings, processes: Option<&dyn ProcessPool>) -> Self {
        let data = dataset.clone();
        let mut cx = Context::default();
        let estimate =
            move |index, rng_root| data.pipeline.features(data.locate(index), rng_root, &mut cx);
        let Settings { limits, policy, .. } = settings;
        let layout = Layout::declared(dataset.schema());
        let pool =
            Pool::new(processes.map(|pool| (pool.arena().clone(), pool.seek_indexes().clone())));
        Self {
            scheduler: Scheduler::new(limits, policy, layout, pool, Box::new(estimate)),
            threads: threads::Threads { peak: limits.workers, ..Default::default() },
            sleepers: Sleepers::default(),
            remote: None,
            watchdog: Default::default(),
            reports: Vec::new(),
            probes: Default::default(),
            level_updates: Default::default(),
            uses_readahead: settings.cluster.is_none(),
            stopped: false,
        }
    }

    /// How many workers there should be.
    pub fn workers(&self) -> usize {
        self.scheduler.window().limits.workers
    }

    /// Returns whether that is a change.
    fn resize(&mut self, workers: usize) -> bool {
        let changed = workers != self.workers();
        self.scheduler.set_workers(workers);
        self.threads.peak = self.threads.peak.max(workers);
        changed
    }
}

impl Shared {
    /// `time` as the scheduler counts it.
    pub fn clock(&self, time: Instant) -> f64 {
        time.saturating_duration_since(self.origin).as_secs_f64()
    }

    /// What the sources have asked of their storage since the first workers were created.
    pub fn traffic(&self) -> Traffic {
        let own = self.dataset.storage().traffic().merged(self.earlier.0, u64::wrapping_sub);
        self.remote_totals().map_or(own, |more| own.merged(more.traffic, u64::wrapping_add))
    }

    /// What the caches have done since the first workers were created, if there are any.
    pub fn caching(&self) -> Option<CacheStats> {
        let own = self.dataset.caching().cache_stats()?.since(self.earlier.1);
        Some(self.remote_totals().and_then(|more| more.cache).map_or(own, |more| own.and(more)))
    }

    /// The limits for prefetching along the plan, which remote workers rule out.
    fn prefetch_limits(&self) -> Option<PrefetchLimits> {
        self.settings.prefetch_depth.filter(|_| self.channel.is_none())
    }

    /// The prefetcher's budget, the bytes that it has pinned, and their peak.
    fn read_ahead_bytes(&self) -> [u64; 3] {
        let Some(limits) = self.prefetch_limits().filter(|_| !self.is_inherited()) else {
            return [0; 3];
        };
        let (bytes, peak) = self.prefetcher.bytes();
        [limits.budget, bytes, peak]
    }

    /// Adds a finished task, and what `meter` has measured of it, to the metrics.
    pub fn record(&self, task: &Task<'_>, meter: &mut Meter) {
        let shard_of = |index| {
            let at = self.dataset.locate(index);
            (at.branch, self.dataset.pipeline.source(at).storage().shard_of(at.row))
        };
        self.recorder.open().add_task(&shard_of, task, meter);
    }

    /// The worker processes, if samples are loaded in any.
    pub fn process_pool(&self) -> Option<&Arc<dyn ProcessPool>> {
        self.process_pool.as_ref().filter(|_| !self.is_inherited())
    }

    /// Reads the state. A forked child must not touch its parent's, and reads a blank one.
    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        if self.is_inherited() {
            return read(&State::new(&self.dataset, self.settings, None));
        }
        read(&self.state())
    }

    /// Whether this is a forked child's copy. Its threads are gone, and its locks may be stuck.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
