//! The engine's interface to remote workers. An executor starts them and carries their requests.

use std::any::Any;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use feedline_cache::CacheStats;
use feedline_core::{Access, Traffic, lock};
use feedline_dataset::Dataset;
use feedline_dataset::pipeline::Arrival;
use feedline_scheduler::dispatcher::{Dispatcher, Id, LOCAL, Locality, Situation, Terms};
use feedline_scheduler::{Limits, Offload, Scheduler};
use feedline_telemetry::RemoteStats;
use serde::{Deserialize, Serialize};

use super::prefetch::{PinPolicy, Prefetcher, Slots};
use super::{Shared, State};

/// The remote workers that a loader may have.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct ClusterOptions {
    pub min_workers: usize,
    pub max_workers: usize,
    /// The threads of each worker.
    pub threads: usize,
    /// How long the training loop must not have waited before workers are released.
    pub idle_seconds: f64,
    /// How much the transport can store for this loader.
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct ClusterSettings {
    pub options: ClusterOptions,
    pub pin_policy: PinPolicy,
    /// How many rows the local threads prefetch.
    pub prefetch_depth: usize,
    /// Whether the local threads take a share of the samples.
    pub loads_locally: bool,
    /// The memory for samples between the remote workers and their batches.
    pub memory: usize,
}

/// A remote worker's counters since it started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub traffic: Traffic,
    pub cache: Option<CacheStats>,
}

/// An executor's record of its remote workers, which is kept under the engine's lock.
pub trait RemotePool: Any + Send {
    fn threads(&self) -> usize;
    fn totals(&self) -> Totals;
    fn stats(&self, dispatcher: &Dispatcher<Arrival>, now: f64) -> RemoteStats;
    /// Records that a sample which failed on worker `id` with `error` was then loaded locally.
    fn disprove(&mut self, dispatcher: &mut Dispatcher<Arrival>, id: Id, error: &str, now: f64);
}

/// What the engine shares with the executor's coordinator thread, outside its lock.
pub struct ClusterChannel {
    settings: Mutex<ClusterSettings>,
    slots: Arc<Slots>,
    /// The coordinator waits on this.
    pub wanted: Condvar,
}

impl ClusterChannel {
    /// Also makes `scheduler` send its rows through a dispatcher.
    pub(super) fn open(
        dataset: &Dataset,
        settings: ClusterSettings,
        scheduler: &mut Scheduler,
    ) -> Self {
        let slots = Arc::new(Slots::of(dataset));
        let limits = scheduler.window().limits;
        let dispatcher = Dispatcher::new(Terms {
            locality: match dataset.storage().access() {
                _ if !dataset.caching().caches().is_empty() => Locality::Cached,
                Access::Direct | Access::Objects => Locality::Free,
                Access::Ranges | Access::Blocks => Locality::Blocks,
            },
            weights: slots.weights(dataset),
            local_threads: if settings.loads_locally { limits.workers } else { 0 },
            memory: settings.memory,
            batch_rows: limits.rows,
        });
        let channel =
            Self { settings: settings.into(), slots: slots.clone(), wanted: Condvar::new() };
        let dataset = dataset.clone();
        let slot_of = Box::new(move |index| slots.slot(dataset.locate(index)));
        scheduler.offload =
            Some(Offload { dispatcher, slot_of, prefetch_depth: settings.prefetch_depth });
        channel
    }

    pub fn settings(&self) -> ClusterSettings {
        *lock(&self.settings)
    }

    /// Adapts an idle `scheduler` to another batch size or order.
    pub(super) fn adjust(
        &self,
        limits: Limits,
        settings: ClusterSettings,
        scheduler: &mut Scheduler,
    ) {
        *lock(&self.settings) = settings;
        scheduler.set_batches(limits.rows, limits.memory);
        if let Some(offload) = &mut scheduler.offload {
            offload.prefetch_depth = settings.prefetch_depth;
            offload.dispatcher.set_room(limits.rows, settings.memory);
        }
    }

    /// Wakes the coordinator, since a worker thread assigns rows after it has made room for them.
    pub(super) fn wake_if_assigned(&self, state: &mut State) {
        let is_busy = |offload: &Offload| offload.dispatcher.is_busy();
        if state.sleepers.coordinator && state.scheduler.offload.as_ref().is_some_and(is_busy) {
            state.sleepers.coordinator = false;
            self.wanted.notify_one();
        }
    }

    /// Starts loading the local threads' next samples, and releases those that they have passed.
    pub(super) fn prefetch(&self, prefetcher: &Prefetcher, dataset: &Dataset, indices: &[u64]) {
        if !indices.is_empty() {
            let ClusterSettings { pin_policy, prefetch_depth, .. } = self.settings();
            let pins = prefetcher.pin(dataset, &self.slots, indices, pin_policy);
            prefetcher.keep(pins, indices.len() as u64, 2 * prefetch_depth as u64);
        }
    }

    pub fn situation(&self, state: &State) -> Situation {
        Situation {
            is_low: state.scheduler.window().is_low(),
            has_idle_thread: state.threads.idle > 0,
            local_threads: if self.settings().loads_locally { state.workers() } else { 0 },
            local_row_seconds: state.scheduler.spread().map(|spread| spread.mean),
        }
    }
}

impl State {
    pub fn remote_workers(&mut self) -> Option<(&mut dyn RemotePool, &mut Dispatcher<Arrival>)> {
        Some((self.remote.as_deref_mut()?, &mut self.scheduler.offload.as_mut()?.dispatcher))
    }
}

impl Shared {
    /// Passes on the coordinator's `warnings`, and wakes a thread if rows have arrived.
    pub fn wake_after_dispatch(&self, state: &mut State, warnings: Vec<String>, now: f64) {
        if !warnings.is_empty() {
            state.reports.extend(warnings);
            self.batch_ready.notify_all();
        }
        if state.threads.idle > 0 && state.scheduler.has_work(now) {
            self.work_available.notify_one();
        }
    }

    pub(super) fn remote_totals(&self) -> Option<Totals> {
        self.channel.as_ref()?;
        self.read(|state| Some(state.remote.as_ref()?.totals()))
    }

    pub(super) fn remote_stats(&self) -> Option<RemoteStats> {
        let settings = self.channel.as_ref()?.settings();
        let now = self.clock(Instant::now());
        self.read(|state| {
            let dispatcher = &state.scheduler.offload.as_ref()?.dispatcher;
            Some(RemoteStats {
                max: settings.options.max_workers,
                budget: settings.memory,
                local_samples: state.scheduler.counts().loaded,
                local_share: dispatcher.share_of(LOCAL),
                redone: dispatcher.counts.redone,
                reissued: dispatcher.counts.reissued,
                taken_over: dispatcher.counts.taken_over,
                failed: dispatcher.counts.failed,
                waiting_bytes: dispatcher.waiting_bytes(),
                ..state.remote.as_ref().map(|pool| pool.stats(dispatcher, now)).unwrap_or_default()
            })
        })
    }
}
