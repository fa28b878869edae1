//! The worker threads, and the meeting point between them and the user's thread.

mod context;
mod coordinator;
pub(crate) mod describe;
mod dispatch;
mod executor;
mod holder;
mod read_ahead;
mod readahead;
mod settings;
mod snapshot;
mod supervisor;
mod threads;
mod tuner;
mod watchdog;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process};

use feedline_cache::CacheStats;
use feedline_core::{Context, Meter, Result, SampleError, Traffic, lock};
use feedline_dataset::batch::{Layout, Pool};
use feedline_dataset::{Batch, Dataset};
use feedline_scheduler::cluster::Membership;
use feedline_scheduler::{Job, Limits, Scheduler};
use feedline_sys::Arena;
use feedline_telemetry::{Levels, MetricsRecorder, Task};

use self::context::WorkerContext;
use self::read_ahead::ReadAhead;

pub use self::coordinator::{Coordinator, Reply};
use self::dispatch::ClusterChannel;
pub use self::dispatch::ClusterSettings;
pub use self::executor::{Executor, News, Order, ProcessPool, StartProcesses};
pub use self::holder::{Holder, PinPolicy, Pins};
pub use self::read_ahead::PrefetchLimits;
pub use self::readahead::Readahead;
pub use self::settings::{Placement, Settings};
pub use self::threads::{callables_are_thread_safe, spawn};
pub use self::watchdog::Heartbeat;

const NOTE_INTERVAL: f64 = 1e-3;

/// Everything that the workers and the user's thread share, under one lock.
pub struct State {
    pub scheduler: Scheduler,
    pub timeouts: u64,
    pub stragglers_seen: u64,
    /// Threads that were given up and have not returned, each with its time-out.
    stuck: Vec<(Arc<Heartbeat>, SampleError)>,
    pub peak_workers: usize,
    /// What the watchdog has to tell.
    reports: Vec<String>,
    threads: Vec<Arc<Heartbeat>>,
    membership: Option<Membership>,
    /// How many threads there have been.
    spawned: u32,
    idle_workers: usize,
    busy_seconds: f64,
    /// When the next task is probed.
    next_probe: f64,
    /// When the levels are next noted.
    next_note: f64,
    waiting_users: usize,
    supervisor_sleeps: bool,
    dispatch_sleeps: bool,
    /// Not with actors, who may make the later rows, and not once a hint has hung.
    uses_readahead: bool,
    stopped: bool,
}

pub struct Shared {
    dataset: Dataset,
    settings: Settings,
    recorder: Arc<MetricsRecorder>,
    /// What the sources had asked of their storage before the first workers, and the caches had done.
    earlier: (Traffic, CacheStats),
    process_pool: Option<Arc<dyn ProcessPool>>,
    read_ahead: Option<ReadAhead>,
    channel: Option<ClusterChannel>,
    process: u32,
    origin: Instant,
    state: Mutex<State>,
    work_available: Condvar,
    batch_ready: Condvar,
    supervisor_wanted: Condvar,
}

/// A pool of threads, which start with its first job.
pub struct Workers {
    shared: Arc<Shared>,
    supervised: bool,
}

impl std::ops::Deref for Workers {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}

impl State {
    fn new(
        dataset: &Dataset,
        settings: Settings,
        process_pool: Option<&Arc<dyn ProcessPool>>,
    ) -> Self {
        let data = dataset.clone();
        let mut cx = Context::default();
        let estimate =
            move |index, rng_root| data.pipeline.features(data.locate(index), rng_root, &mut cx);
        let Settings { limits, policy, .. } = settings;
        let layout = Layout::declared(dataset.schema());
        let pool = Pool::new(process_pool.map(|process_pool| process_pool.arena().clone()));
        Self {
            scheduler: Scheduler::new(limits, policy, layout, pool, Box::new(estimate)),
            timeouts: 0,
            stragglers_seen: 0,
            stuck: Vec::new(),
            peak_workers: limits.workers,
            reports: Vec::new(),
            threads: Vec::new(),
            membership: None,
            spawned: 0,
            idle_workers: 0,
            busy_seconds: 0.0,
            next_probe: 0.0,
            next_note: 0.0,
            waiting_users: 0,
            supervisor_sleeps: false,
            dispatch_sleeps: false,
            uses_readahead: settings.cluster.is_none(),
            stopped: false,
        }
    }

    /// How many workers there should be.
    pub fn workers(&self) -> usize {
        self.scheduler.window().limits.workers
    }

    pub fn stuck_threads(&self) -> usize {
        self.stuck.len()
    }

    pub fn busy_workers(&self) -> usize {
        self.threads.len().saturating_sub(self.idle_workers)
    }

    /// Says whether that is a change.
    fn resize(&mut self, workers: usize) -> bool {
        let changed = workers != self.workers();
        self.scheduler.set_workers(workers);
        self.peak_workers = self.peak_workers.max(workers);
        changed
    }
}

impl Shared {
    /// `time` as the scheduler counts it.
    fn clock(&self, time: Instant) -> f64 {
        time.saturating_duration_since(self.origin).as_secs_f64()
    }

    /// What the sources have asked of their storage since the first workers were made.
    pub fn traffic(&self) -> Traffic {
        let own = self.dataset().storage().traffic().merged(self.earlier.0, u64::wrapping_sub);
        self.of_actors(|membership| Some(membership.totals().traffic))
            .map_or(own, |more| own.merged(more, u64::wrapping_add))
    }

    fn of_actors<T>(&self, read: impl FnOnce(&Membership) -> Option<T>) -> Option<T> {
        self.channel.as_ref().and_then(|_| self.read(|state| read(state.membership.as_ref()?)))
    }

    /// What the caches have done since the first workers were made, if there are any.
    pub fn caching(&self) -> Option<CacheStats> {
        let own = self.dataset().caching().cache_stats()?.since(self.earlier.1);
        Some(
            self.of_actors(|membership| membership.totals().cache)
                .map_or(own, |more| own.and(more)),
        )
    }

    /// The read-ahead's budget, the bytes that it holds, and the most that it has.
    pub fn read_ahead_bytes(&self) -> [u64; 3] {
        self.read_ahead.as_ref().filter(|_| !self.is_inherited()).map_or([0; 3], ReadAhead::bytes)
    }

    /// Adds a finished task, and what `meter` has measured of it, to the metrics.
    pub fn record(&self, task: &Task<'_>, meter: &mut Meter) {
        self.recorder.open().add_task(&|index| shard_of(&self.dataset, index), task, meter);
    }

    pub fn dataset(&self) -> &Dataset {
        &self.dataset
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The worker processes, if samples are made in any.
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
        self.process != process::id()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl Workers {
    pub fn new(
        dataset: Dataset,
        settings: Settings,
        recorder: Arc<MetricsRecorder>,
    ) -> Result<Self> {
        let earlier =
            (dataset.storage().traffic(), dataset.caching().cache_stats().unwrap_or_default());
        Ok(Self::with_process_pool(
            dataset,
            settings,
            Self::process_pool_for(settings)?,
            recorder,
            earlier,
        ))
    }

    fn process_pool_for(settings: Settings) -> Result<Option<Arc<dyn ProcessPool>>> {
        let Limits { workers, memory, .. } = settings.limits;
        let start = settings.start_processes.filter(|_| settings.placement != Placement::Thread);
        start.map(|start| Ok(start(workers, Arena::new(memory)?))).transpose()
    }

    fn with_process_pool(
        dataset: Dataset,
        settings: Settings,
        process_pool: Option<Arc<dyn ProcessPool>>,
        recorder: Arc<MetricsRecorder>,
        earlier: (Traffic, CacheStats),
    ) -> Self {
        let mut state = State::new(&dataset, settings, process_pool.as_ref());
        let channel =
            settings.cluster.map(|cluster| ClusterChannel::open(&dataset, cluster, &mut state));
        let shared = Shared {
            state: Mutex::new(state),
            dataset,
            settings,
            recorder,
            earlier,
            process_pool,
            read_ahead: settings.prefetch_depth.filter(|_| channel.is_none()).map(ReadAhead::new),
            channel,
            process: process::id(),
            origin: Instant::now(),
            work_available: Condvar::new(),
            batch_ready: Condvar::new(),
            supervisor_wanted: Condvar::new(),
        };
        Self { shared: Arc::new(shared), supervised: settings.limits.workers == 0 }
    }

    /// Drops all work, and takes new threads and processes. Buffers, figures and what was learnt
    /// of the samples carry over.
    pub fn renew(&mut self) {
        self.cancel();
        let process_pool = self.process_pool().map(|process_pool| process_pool.successor());
        let next = self.successor(self.dataset.clone(), self.settings, process_pool);
        mem::swap(&mut self.state().scheduler, &mut next.state().scheduler);
        mem::replace(self, next).dismiss();
    }

    /// Drops all work, and goes on with other data or settings. The figures carry over.
    pub fn replace(&mut self, dataset: Dataset, settings: Settings) -> Result<()> {
        if self.is_inherited() {
            let had_actors = self.channel.is_some();
            *self =
                Self::new(dataset, Settings { cluster: None, ..settings }, self.recorder.clone())?;
            let notice =
                "a forked process makes its samples itself, since the actors are its parent's";
            self.state().reports.extend(had_actors.then(|| notice.into()));
        } else if let Some((channel, cluster)) = self.channel.as_ref().zip(settings.cluster) {
            // The data stays the same, and so can the actors.
            self.cancel();
            channel.adjust(settings.limits, cluster, &mut self.state());
        } else {
            let settings = Settings { cluster: None, ..settings };
            let next = self.successor(dataset, settings, Self::process_pool_for(settings)?);
            next.state().scheduler.count_from(self.state().scheduler.counts());
            mem::replace(self, next).stop();
        }
        Ok(())
    }

    /// Workers that go on from the figures of these.
    fn successor(
        &self,
        dataset: Dataset,
        settings: Settings,
        process_pool: Option<Arc<dyn ProcessPool>>,
    ) -> Self {
        let earlier =
            (dataset.storage().traffic().merged(self.traffic(), u64::wrapping_sub), self.earlier.1);
        let next = Self::with_process_pool(
            dataset,
            settings,
            process_pool,
            self.recorder.clone(),
            earlier,
        );
        let mut old = self.state();
        let mut new = next.state();
        mem::swap(&mut old.reports, &mut new.reports);
        (new.timeouts, new.stragglers_seen) = (old.timeouts, old.stragglers_seen);
        drop((old, new));
        next
    }

    /// Takes on `job` after all earlier ones.
    pub fn push(&mut self, job: Job) -> Result<()> {
        let job = Arc::new(job);
        self.shared.read_ahead.iter().for_each(|read_ahead| read_ahead.push(job.clone()));
        let is_fresh = !self.state().scheduler.has_steps();
        self.state().scheduler.push(job);
        if let Some(channel) = &self.channel {
            if is_fresh {
                channel.forget();
            }
            channel.wanted.notify_one();
        }
        self.shared.work_available.notify_one();
        self.shared.spawn_workers()?;
        if !self.supervised {
            let shared = self.shared.clone();
            threads::spawn("feedline-watch".into(), move || shared.supervise())?;
            self.supervised = true;
        }
        Ok(())
    }

    /// Drops all work, and leaves the threads idle.
    pub fn cancel(&self) {
        let old_samples = self.state().scheduler.clear();
        drop(old_samples);
        self.shared.read_ahead.iter().for_each(ReadAhead::clear);
        self.shared.batch_ready.notify_all();
    }

    /// Drops all work and memory, and lets the threads end. It never waits for them, since one
    /// may be stuck in user code; each holds what it needs until it is done.
    pub fn stop(&self) {
        if !self.is_inherited() && !self.state().stopped {
            self.dismiss();
            self.process_pool().into_iter().for_each(|process_pool| process_pool.arena().close());
        }
    }

    fn dismiss(&self) {
        self.cancel();
        self.process_pool().into_iter().for_each(|process_pool| process_pool.dismiss());
        self.channel.iter().for_each(ClusterChannel::let_go);
        let mut state = self.state();
        state.stopped = true;
        state.scheduler.window().pool().set_room(0);
        self.shared.work_available.notify_all();
        self.shared.supervisor_wanted.notify_all();
        self.channel.iter().for_each(|channel| channel.wanted.notify_all());
    }

    /// The next batch and its step, if it is finished. What there is to tell is added to `reports`.
    pub fn take(&self, reports: &mut Vec<String>) -> Option<(u64, Result<Batch>)> {
        let now = self.shared.clock(Instant::now());
        let mut state = self.state();
        reports.append(&mut state.reports);
        reports.extend(
            self.dataset()
                .caching()
                .take_cache_warnings()
                .chain(self.dataset().storage().take_notices()),
        );
        let batch = state.scheduler.take(now);
        let wake = state.idle_workers > 0 && state.scheduler.wants_worker(now);
        let deserted = batch.is_none() && state.threads.is_empty() && state.workers() > 0;
        let remote =
            state.membership.as_ref().map(Membership::threads).filter(|&threads| threads > 0);
        let idles = remote.is_some() && self.settings.cluster.is_some_and(|own| !own.works_here);
        let workers = remote.unwrap_or(0) + if idles { 0 } else { state.workers() };
        let window = state.scheduler.window();
        // Tiny batches come too often for each to be worth the journal's lock.
        let is_noted = batch.is_some()
            && self.settings.measures
            && (now >= state.next_note || !self.settings.policy.columnar);
        let levels = is_noted.then(|| Levels {
            workers,
            running: state.busy_workers(),
            ready: window.ready(),
        });
        let oldest = window.steps().start;
        if is_noted {
            state.next_note = now + NOTE_INTERVAL;
        }
        drop(state);
        if wake {
            self.shared.work_available.notify_one();
        }
        if let (Some((_, Ok(batch))), Some(levels)) = (&batch, levels) {
            self.note(batch, levels, reports);
        }
        if deserted {
            self.shared.spawn_workers().err().map(|error| (oldest, Err(error)))
        } else {
            batch
        }
    }

    fn note(&self, batch: &Batch, levels: Levels, reports: &mut Vec<String>) {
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

    pub fn shared(&self) -> &Arc<Shared> {
        &self.shared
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

/// Waits for a batch without borrowing its loader, which other threads can use meanwhile.
#[doc(hidden)]
pub struct Waiter(Arc<Shared>);

impl Waiter {
    /// After the wait, the caller took so long to get the GIL back.
    pub fn add_gil_wait(&self, time: Duration) {
        // A free GIL is taken in well under this, and a thread that had to sleep never wakes in it.
        const MIN_CONTENDED: Duration = Duration::from_micros(15);
        let mut metrics = self.0.recorder.open();
        metrics.waiting += time.as_secs_f64();
        metrics.counters.gil_tries += 1.0;
        metrics.counters.gil_held += f64::from(time > MIN_CONTENDED);
    }

    /// Returns when the next batch is finished, there is news, or `timeout` is over.
    pub fn wait(&self, timeout: Duration) {
        let shared = &self.0;
        let started = Instant::now();
        shared.recorder.open().waiting_since.get_or_insert(started);
        let mut state = lock(&shared.state);
        let pending = |state: &State| {
            state.scheduler.has_steps()
                && !state.scheduler.is_ready()
                && state.reports.is_empty()
                && shared
                    .process_pool
                    .as_ref()
                    .is_none_or(|process_pool| process_pool.vacancies().is_empty())
        };
        // Without workers this thread makes the samples. With none free, it does their copying.
        let mut worker = None;
        while pending(&state) && state.idle_workers == 0 && started.elapsed() < timeout {
            let now = shared.clock(Instant::now());
            let work = match state.workers() {
                0 => state.scheduler.claim(now),
                // Finishing such a batch takes a process.
                _ if shared.settings.placement == Placement::CollatingProcess => None,
                _ => state.scheduler.claim_copying(now),
            };
            let Some(work) = work else { break };
            let worker =
                worker.get_or_insert_with(|| WorkerContext::local(&shared.dataset, Arc::default()));
            worker.cx.times_laps = shared.settings.measures;
            worker.cx.start_lap();
            state = shared.carry_out(state, work, worker);
        }
        if pending(&state) {
            state.waiting_users += 1;
            let left = timeout.saturating_sub(started.elapsed());
            let woken = shared.batch_ready.wait_timeout(state, left);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            state.waiting_users -= 1;
        }
        drop(state);
        shared.recorder.open().waiting += started.elapsed().as_secs_f64();
    }
}

/// The branch and the shard of the sample at `index`.
fn shard_of(dataset: &Dataset, index: u64) -> (usize, Option<usize>) {
    let at = dataset.locate(index);
    (at.branch, dataset.pipeline.source(at).storage().shard_of(at.row))
}
