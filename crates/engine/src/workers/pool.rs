//! The lifecycle that `Loader` and `Feed` share: pushing jobs, taking batches, cancelling, and
//! replacing the workers between epochs or after a fork.

use std::mem;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use feedline_cache::CacheStats;
use feedline_core::{Result, Traffic};
use feedline_dataset::{Batch, Dataset};
use feedline_report::Monitor;
use feedline_scheduler::{Job, Limits};
use feedline_sys::Arena;
use feedline_telemetry::{Front, Levels, MetricsRecorder};

use super::{
    ClusterChannel, Placement, Prefetcher, ProcessPool, Settings, Shared, State, Waiter, snapshot,
    threads,
};

/// The seconds between updates of the queue levels for tiny batches, which are not each worth a lock.
const LEVEL_INTERVAL: f64 = 1e-3;

type Processes = Option<Arc<dyn ProcessPool>>;

/// A pool of threads, which start with its first job.
#[derive(derive_more::Deref)]
pub struct Workers {
    #[deref(forward)]
    pub shared: Arc<Shared>,
    supervised: bool,
    monitor: Option<(Arc<Monitor>, Front)>,
}

fn start_processes(settings: Settings) -> Result<Processes> {
    let Limits { workers, memory, .. } = settings.limits;
    let start = settings.start_processes.filter(|_| settings.placement != Placement::Thread);
    start.map(|start| Ok(start(workers, Arena::new(memory)?))).transpose()
}

impl Workers {
    pub fn new(
        dataset: Dataset,
        settings: Settings,
        recorder: Arc<MetricsRecorder>,
    ) -> Result<Self> {
        let cache = dataset.caching().cache_stats().unwrap_or_default();
        let earlier = (dataset.storage().traffic(), cache);
        Ok(Self::build(dataset, settings, start_processes(settings)?, recorder, earlier))
    }

    /// Workers that report to `monitor`, as do those that replace them.
    pub fn monitored(
        dataset: Dataset,
        settings: Settings,
        monitor: &Arc<Monitor>,
        front: Front,
    ) -> Result<Self> {
        let mut workers = Self::new(dataset, settings, monitor.recorder.clone())?;
        workers.monitor = Some((monitor.clone(), front));
        workers.publish();
        Ok(workers)
    }

    /// Makes the monitor read these workers.
    pub fn publish(&self) {
        if let Some((monitor, front)) = &self.monitor {
            monitor.watch(self.shared.clone(), *front);
        }
    }

    fn build(
        dataset: Dataset,
        settings: Settings,
        process_pool: Processes,
        recorder: Arc<MetricsRecorder>,
        earlier: (Traffic, CacheStats),
    ) -> Self {
        let mut state = State::new(&dataset, settings, process_pool.as_deref());
        let open = |cluster| ClusterChannel::open(&dataset, cluster, &mut state.scheduler);
        let shared = Shared {
            channel: settings.cluster.map(open),
            state: Mutex::new(state),
            dataset,
            settings,
            recorder,
            earlier,
            process_pool,
            prefetcher: Prefetcher::default(),
            process: std::process::id(),
            origin: Instant::now(),
            work_available: Condvar::new(),
            batch_ready: Condvar::new(),
            supervisor_wanted: Condvar::new(),
        };
        Self { shared: Arc::new(shared), supervised: settings.limits.workers == 0, monitor: None }
    }

    /// Drops all work, and starts new threads and processes. Buffers, statistics and cost estimates stay.
    pub fn renew(&mut self) {
        self.cancel();
        let processes = self.process_pool().map(|pool| pool.successor());
        let next = self.successor(self.dataset.clone(), self.settings, processes);
        mem::swap(&mut self.state().scheduler, &mut next.state().scheduler);
        self.switch_to(next).dismiss();
        self.publish();
    }

    /// Drops all work, and continues with other data or settings. The statistics stay.
    pub fn replace(&mut self, dataset: Dataset, settings: Settings) -> Result<()> {
        let local = Settings { cluster: None, ..settings };
        if self.is_inherited() {
            let next = Self::new(dataset, local, self.recorder.clone())?;
            if self.switch_to(next).channel.is_some() {
                let warning =
                    "a forked process loads its samples itself, since the actors are its parent's";
                self.state().reports.push(warning.into());
            }
        } else if let Some((channel, cluster)) = self.channel.as_ref().zip(settings.cluster) {
            // The data is the same, so the remote workers can stay.
            self.cancel();
            channel.adjust(settings.limits, cluster, &mut self.state().scheduler);
        } else {
            let next = self.successor(dataset, local, start_processes(local)?);
            next.state().scheduler.count_from(self.state().scheduler.counts());
            self.switch_to(next).stop();
        }
        self.publish();
        Ok(())
    }

    /// Returns the old workers.
    fn switch_to(&mut self, mut next: Self) -> Self {
        next.monitor = self.monitor.take();
        mem::replace(self, next)
    }

    /// New workers whose statistics continue from these.
    fn successor(&self, dataset: Dataset, settings: Settings, processes: Processes) -> Self {
        let traffic = dataset.storage().traffic().merged(self.traffic(), u64::wrapping_sub);
        let earlier = (traffic, self.earlier.1);
        let next = Self::build(dataset, settings, processes, self.recorder.clone(), earlier);
        let mut old = self.state();
        let mut new = next.state();
        new.reports = mem::take(&mut old.reports);
        new.watchdog.timeouts = old.watchdog.timeouts;
        new.watchdog.stragglers = old.watchdog.stragglers;
        drop(new);
        next
    }

    /// Queues `job` after all earlier ones.
    pub fn push(&mut self, job: Job) -> Result<()> {
        let job = Arc::new(job);
        if self.prefetch_limits().is_some() {
            self.prefetcher.push(job.clone());
        } else if self.channel.is_some() && !self.state().scheduler.has_steps() {
            self.prefetcher.clear();
        }
        self.state().scheduler.push(job);
        if let Some(channel) = &self.channel {
            channel.wanted.notify_one();
        }
        self.work_available.notify_one();
        self.shared.spawn_workers()?;
        if !self.supervised {
            let shared = self.shared.clone();
            threads::spawn("feedline-watch".into(), move || shared.supervise())?;
            self.supervised = true;
        }
        Ok(())
    }

    /// Drops all work, and leaves the threads idle. It does nothing in a forked child.
    pub fn cancel(&self) {
        if !self.is_inherited() {
            let old_samples = self.state().scheduler.clear();
            drop(old_samples);
            self.prefetcher.clear();
            self.batch_ready.notify_all();
        }
    }

    /// Drops all work and memory, and lets the threads exit. It never joins them, since one may be
    /// stuck in user code; each owns what it needs until it is done.
    pub fn stop(&self) {
        if !self.is_inherited() && !self.state().stopped {
            self.dismiss();
            if let Some(pool) = &self.process_pool {
                pool.arena().close();
            }
        }
    }

    fn dismiss(&self) {
        self.cancel();
        if let Some(pool) = self.process_pool() {
            pool.dismiss();
        }
        self.prefetcher.clear_recent();
        let mut state = self.state();
        state.stopped = true;
        state.scheduler.window().pool().set_room(0);
        self.work_available.notify_all();
        self.supervisor_wanted.notify_all();
        if let Some(channel) = &self.channel {
            channel.wanted.notify_all();
        }
    }

    /// The next batch and its step, if it is finished. New warnings are appended to `reports`.
    pub fn take(&self, reports: &mut Vec<String>) -> Option<(u64, Result<Batch>)> {
        let now = self.clock(Instant::now());
        let mut state = self.state();
        reports.append(&mut state.reports);
        reports.extend(self.dataset.caching().take_cache_warnings());
        reports.extend(self.dataset.storage().take_notices());
        let batch = state.scheduler.take(now);
        let wake = state.threads.idle > 0 && state.scheduler.wants_worker(now);
        let has_no_threads =
            batch.is_none() && state.threads.running.is_empty() && state.workers() > 0;
        let updates_levels = batch.is_some()
            && self.settings.measures
            && (!self.settings.policy.columnar || state.level_updates.is_due(now, LEVEL_INTERVAL));
        let levels = updates_levels.then(|| self.levels(&state));
        let oldest = state.scheduler.window().steps().start;
        drop(state);
        if wake {
            self.work_available.notify_one();
        }
        if let (Some((_, Ok(batch))), Some(levels)) = (&batch, levels) {
            self.record_batch(batch, levels, reports);
        }
        if has_no_threads && let Err(error) = self.shared.spawn_workers() {
            return Some((oldest, Err(error)));
        }
        batch
    }

    fn levels(&self, state: &State) -> Levels {
        let remote = state.remote.as_ref().map_or(0, |pool| pool.threads());
        let idles =
            remote > 0 && self.settings.cluster.is_some_and(|cluster| !cluster.loads_locally);
        let workers = remote + if idles { 0 } else { state.workers() };
        Levels { workers, running: state.threads.busy(), ready: state.scheduler.window().ready() }
    }

    fn record_batch(&self, batch: &Batch, levels: Levels, reports: &mut Vec<String>) {
        let mut metrics = self.recorder.open();
        metrics.levels = levels;
        reports.append(&mut metrics.warnings);
        if metrics.pictures.is_none() && self.settings.placement != Placement::CollatingProcess {
            drop(metrics);
            let pictures = snapshot::thumbnails(batch);
            self.recorder.open().pictures = Some(pictures);
        }
    }

    pub fn waiter(&self) -> Waiter {
        Waiter(self.shared.clone())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.is_inherited() {
            mem::forget(self.shared.clone());
        } else {
            self.stop();
        }
    }
}
