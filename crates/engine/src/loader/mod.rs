//! The loader: epochs, passes over them, and the position that can be saved.

mod batches;
mod buckets;
mod explain;
mod jobs;
mod options;
mod passes;
mod planning;
mod record;
mod relisting;
mod resizing;
mod rotation;
mod settings;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use feedline_core::units::format_bytes;
use feedline_core::{Error, Name, Progress, Result};
use feedline_dataset::{Batch, Dataset, Values};
use feedline_plan::{Cursor, Plan, Resumed, State};
use feedline_report::{Monitor, MonitorOptions, Stats};
use feedline_telemetry::Front;

pub use self::batches::{Batches, Lookup};
pub use self::options::{BlockShuffle, Buckets, Budget, LoaderOptions, Shuffle};
use self::passes::PassLog;
use self::planning::Planner;
use self::record::{Recorder, Replay};
pub use self::relisting::{Relisted, Relisting};
use self::rotation::Rotation;
use crate::workers::{ProcessPool, Settings, Waiter, Workers};

/// A message for the user.
#[derive(Debug)]
pub enum Notice {
    /// About the data: for the log.
    Data(String),
    /// About how the loader is being used.
    Usage(String),
}

/// Names one pass over an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass(u64);

/// The state of a pass's next batch.
pub enum Poll {
    Ready(Batch),
    Pending(Waiter),
    /// A followed source must grow first.
    Starved(Box<Relisting>),
    Ended,
}

#[derive(Clone, Copy)]
struct Running {
    pass: Pass,
    replaced: u64,
    /// When the loop was last told that a followed source must grow first.
    starved_since: Option<Instant>,
}

/// Yields a dataset's samples in batches, which worker threads prefetch. Each call of
/// [`iter`](Self::iter) is a pass over the current epoch. An epoch ends when its last batch is
/// yielded, or when the next pass begins.
pub struct Loader {
    planner: Planner,
    options: LoaderOptions,
    /// The plan of the current epoch.
    plan: Plan,
    /// The epoch that keeps a loaded state's order, which the loader would not have chosen.
    resumed_epoch: Option<u64>,
    rotation: Rotation,
    /// Whether there is one endless pass, over a source that is followed.
    follows: bool,
    /// The number of the version of a growing dataset that is in use.
    listed: Option<u64>,
    settings: Settings,
    cursor: Cursor,
    pass_log: PassLog,
    workers: Workers,
    /// The next batch, if `take_ahead` has taken it from the workers, and its size.
    ahead: Option<(Result<Batch>, usize)>,
    /// How many epochs the workers have, from the cursor on. With 0, they must be started again.
    epochs_fed: u64,
    recorder: Option<Recorder>,
    replay: Option<Replay>,
    passes: u64,
    running: Option<Running>,
    closed: bool,
    /// An epoch in which the batch size was changed, and the largest stride that it has had.
    resized: Option<(u64, u64)>,
    monitor: Arc<Monitor>,
    /// Whether a loaded state has yet to be used, so that discarding it is worth a warning.
    warns_of_discarded_state: bool,
    /// Whether the warning about a batch above the memory budget is still to be given.
    warns_of_budget: bool,
    notices: Vec<Notice>,
}

impl Loader {
    /// Checks the options. Nothing is read until the first pass, except what `balance` and `buckets` need.
    pub fn new(dataset: &Dataset, options: &LoaderOptions) -> Result<Self> {
        Self::prepare(dataset, options, &Progress::default())
    }

    #[doc(hidden)]
    pub fn prepare(
        dataset: &Dataset,
        options: &LoaderOptions,
        progress: &Progress,
    ) -> Result<Self> {
        let dataset = dataset.batching().with_batch_ops(options.batch_ops.clone())?;
        let padded = options.collate.clone().map(|pad| dataset.batching().padded(pad));
        let dataset = padded.unwrap_or(Ok(dataset))?;
        let cache = options.cache.as_ref().map(|cache| {
            feedline_dataset::new_cache(cache, true, dataset.len(), options.memory, None)
        });
        let dataset = &cache
            .map_or_else(|| Ok(dataset.clone()), |cache| dataset.caching().cached_in(cache?))?;
        if options.timeout.is_some() {
            for cache in dataset.caching().caches().iter() {
                cache.hurry();
            }
        }
        let planner = Planner::new(dataset, options, progress)?;
        let mut warnings = Vec::new();
        let plan = planner.plan.clone();
        let settings = planner.settings(&plan, &mut warnings)?;
        let mut rotation = Rotation::default();
        let fingerprint = rotation.fingerprint(dataset, 0);
        let slip = settings.policy.slip.unwrap_or(0);
        let recorder =
            options.record.as_ref().map(|path| Recorder::open(path, &plan, fingerprint, slip));
        let replay = options.replay.as_ref().map(|path| rotation.open_replay(path, &plan, dataset));
        let recorder = recorder.transpose()?;
        let replay = replay.transpose()?;
        let monitor = Monitor::new(MonitorOptions {
            front: Front::Loader,
            rank: plan.rank,
            world_size: plan.world_size,
            metrics_port: options.metrics_port,
            metrics_host: options.metrics_host.clone(),
        });
        let workers = Workers::monitored(dataset.clone(), settings, &monitor, Front::Loader)?;
        let troubles = monitor.take_warnings().into_iter().map(Notice::Data);
        Ok(Self {
            planner,
            options: options.clone(),
            plan,
            resumed_epoch: None,
            rotation,
            follows: dataset.versions().is_followed(),
            listed: None,
            settings,
            cursor: replay.as_ref().map(Replay::start).unwrap_or_default(),
            workers,
            ahead: None,
            pass_log: PassLog::default(),
            epochs_fed: 0,
            recorder,
            replay,
            passes: 0,
            running: None,
            closed: false,
            resized: None,
            monitor,
            warns_of_discarded_state: false,
            warns_of_budget: true,
            notices: warnings.into_iter().map(Notice::Usage).chain(troubles).collect(),
        })
    }

    /// The batches in a whole epoch: the same on every rank, and never 0.
    ///
    /// For a dataset that grows, this is as of the latest pass, and if it is followed it may be 0.
    pub fn steps(&self) -> u64 {
        self.planner.plan.steps_from(0)
    }

    /// This loader's rank.
    pub fn rank(&self) -> u64 {
        self.plan.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> u64 {
        self.plan.world_size
    }

    /// The epoch of the running pass, or else of the next one.
    pub fn epoch(&self) -> u64 {
        self.cursor.epoch()
    }

    /// Makes the next pass `epoch`. Naming the current epoch keeps a loaded position.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.pass_log.is_next_epoch_chosen = true;
        if epoch == self.epoch() || self.follows {
            return;
        }
        if std::mem::take(&mut self.warns_of_discarded_state) {
            self.notices.push(Notice::Usage(format!(
                "set_epoch({epoch}) discards the loaded state, which resumes in epoch {}; \
                 to resume exactly, start the loop at loader.epoch",
                self.epoch()
            )));
        }
        self.move_to(Cursor::at(epoch, 0));
    }

    /// The position after the batches yielded so far. With `in_order`, all ranks have the same.
    pub fn state(&self) -> State {
        let slip = self.replay.as_ref().map(|replay| replay.slip).or(self.settings.policy.slip);
        let plan = self.plan_of(self.epoch());
        let fingerprint = self.rotation.fingerprint(&self.planner.dataset, self.epoch());
        State::new(plan, fingerprint, &self.cursor, self.rewind_steps(slip.unwrap_or(0)))
            .with_listing(self.listing())
    }

    /// Makes the next pass continue from `state`, which any batch size or world size may have
    /// saved.
    ///
    /// A state that was saved out of order is exact only if it has every rank's: see
    /// [`State::from_json`]. Otherwise the pass goes back `max_slip` steps, and warns.
    pub fn load_state(&mut self, state: &State) -> Result<()> {
        self.relist(self.relisting_for(state)?)?;
        self.load_relisted_state(state)
    }

    /// The same, once what `relisting_for` gives is done.
    #[doc(hidden)]
    pub fn load_relisted_state(&mut self, state: &State) -> Result<()> {
        self.check_open()?;
        let plan = self.planner.resuming(state.order()?)?;
        let rotation = match self.replay {
            Some(_) => self.rotation.clone(),
            None => Rotation::of_state(state, &plan, &self.planner.dataset),
        };
        let fingerprint = rotation.fingerprint(&self.planner.dataset, state.epoch());
        let for_any_data =
            self.is_between_listings(state).then(|| state.for_data(&plan, fingerprint));
        let Resumed { cursor, warning } =
            for_any_data.as_ref().unwrap_or(state).resume(&plan, fingerprint)?;
        let keeps_order = cursor.position() > 0 && !plan.has_order_of(&self.planner.plan);
        if keeps_order || self.resumed_epoch.is_some() {
            self.use_plan(if keeps_order { plan } else { self.planner.plan.clone() })?;
        }
        self.resumed_epoch = keeps_order.then_some(cursor.epoch());
        self.rotation = rotation;
        // A state of fixed data that fits has the samples which are there now.
        self.listed = state.listing().map_or(Some(cursor.epoch()), |listing| listing.number);
        self.notices.extend(warning.map(Notice::Usage));
        self.warns_of_discarded_state = cursor != Cursor::default();
        self.move_to(cursor);
        Ok(())
    }

    /// What the loader has done so far, and where the time went.
    pub fn stats(&self) -> Stats {
        let mut stats = self.monitor.stats();
        stats.epoch = self.epoch();
        stats
    }

    /// Writes that as one HTML page with charts, or as JSON if `path` ends in `.json`.
    pub fn report(&self, path: impl AsRef<Path>) -> Result<()> {
        self.monitor.write_report(path.as_ref())
    }

    /// Writes what each thread has done recently, as a trace that Perfetto opens.
    pub fn trace(&self, path: impl AsRef<Path>) -> Result<()> {
        self.monitor.write_trace(path.as_ref())
    }

    /// The port that its metrics are served on, if they are.
    pub fn metrics_port(&self) -> Option<u16> {
        self.monitor.metrics_port()
    }

    /// Stops the threads and frees the buffers. Batches that were yielded stay valid.
    pub fn close(&mut self) {
        self.monitor.close();
        self.end_pass();
        self.recorder = None;
        self.closed = true;
        self.workers.stop();
    }

    fn plan_of(&self, epoch: u64) -> &Plan {
        if self.resumed_epoch == Some(epoch) { &self.plan } else { &self.planner.plan }
    }

    /// Replaces the workers with ones whose prefetching suits `plan`.
    fn use_plan(&mut self, plan: Plan) -> Result<()> {
        let mut warnings = Vec::new();
        self.settings = self.planner.settings(&plan, &mut warnings)?;
        self.notices.extend(warnings.into_iter().map(Notice::Usage));
        self.drop_work();
        self.plan = plan;
        self.resumed_epoch = None;
        self.workers.replace(self.planner.dataset.clone(), self.settings)
    }

    fn move_to(&mut self, cursor: Cursor) {
        self.end_pass();
        self.cursor = cursor;
        self.pass_log = PassLog::default();
    }

    fn end_pass(&mut self) {
        self.running = None;
        self.monitor.end_wait(None);
        self.drop_work();
    }

    fn check_open(&self) -> Result<()> {
        if self.closed {
            return Err(Error::Stopped("the loader is closed; create a new one".into()));
        }
        Ok(())
    }
}

/// The non-blocking interface, for the Python bindings.
#[doc(hidden)]
impl Loader {
    /// Whether a pass never ends, because the dataset is followed.
    pub fn is_endless(&self) -> bool {
        self.follows
    }

    pub fn monitor(&self) -> &Arc<Monitor> {
        &self.monitor
    }

    /// Starts a pass, and ends any earlier one.
    pub fn begin(&mut self) -> Result<Pass> {
        self.check_open()?;
        self.leave_pass();
        if self.resumed_epoch.is_some_and(|epoch| epoch != self.epoch()) {
            self.use_plan(self.planner.plan.clone())?;
        }
        self.relist(self.relisting_to_begin())?;
        self.warns_of_discarded_state = false;
        // New work, processes and actors see what the user has changed since the last pass.
        let is_fresh = !self.options.prefetch_next_epoch && self.passes > 0;
        if is_fresh {
            self.drop_work();
        }
        if is_fresh && self.process_pool().is_some() {
            self.workers.renew();
        }
        self.passes += 1;
        let pass = Pass(self.passes);
        // A loaded position may have less than a step left, under last="drop".
        if !self.follows && self.cursor.end_epoch_if_done(&self.plan) {
            self.end_pass();
            return Ok(pass);
        }
        self.running = Some(Running { pass, replaced: 0, starved_since: None });
        self.log_new_pass();
        self.recorder.iter_mut().for_each(Recorder::begin_pass);
        self.monitor.begin_pass(self.epoch());
        self.feed_workers()?;
        Ok(pass)
    }

    /// The next batch of `pass`, without waiting. After an error, the same step is tried again.
    pub fn poll(&mut self, pass: Pass) -> Result<Poll> {
        self.check_open()?;
        let is_starved = self.is_starved();
        let Some(running) = self.running.as_mut().filter(|running| running.pass == pass) else {
            return Ok(Poll::Ended);
        };
        if let Some(since) = running.starved_since.take() {
            self.monitor.add_source_wait(since.elapsed().as_secs_f64());
        }
        if is_starved {
            running.starved_since = Some(Instant::now());
            self.monitor.begin_wait();
            return Ok(self.relisting().map_or(Poll::Ended, |task| Poll::Starved(Box::new(task))));
        }
        self.feed_workers()?;
        let taken = self.ahead.take().or_else(|| self.take_from_workers());
        match taken.map(|(result, bytes)| result.and_then(|batch| self.admit(batch, bytes))) {
            None => Ok(Poll::Pending(self.workers.waiter())),
            Some(Ok(batch)) => {
                if !self.follows && self.cursor.end_epoch_if_done(&self.plan) {
                    self.running = None;
                    self.epochs_fed -= 1;
                }
                Ok(Poll::Ready(batch))
            }
            Some(Err(error)) => {
                self.drop_work();
                self.monitor.end_wait(Some(error.to_string()));
                Err(error)
            }
        }
    }

    /// The fields of the next batch, if it is finished, so that their copy to a device can start.
    ///
    /// The position does not move until `poll` gives that batch, which then has no fields.
    pub fn take_ahead(&mut self) -> Option<Vec<(Name, Values)>> {
        if self.ahead.is_some() || !self.workers.read(|state| state.scheduler.is_ready()) {
            return None;
        }
        self.ahead = self.take_from_workers();
        Some(std::mem::take(&mut self.ahead.as_mut()?.0.as_mut().ok()?.fields))
    }

    fn take_from_workers(&mut self) -> Option<(Result<Batch>, usize)> {
        let mut reports = Vec::new();
        let taken = self.workers.take(&mut reports);
        self.notices.extend(reports.into_iter().map(Notice::Data));
        let (_, result) = taken?;
        let bytes = result.as_ref().map_or(0, Batch::byte_len);
        Some((result, bytes))
    }

    /// The worker processes, if samples are loaded in any.
    pub fn process_pool(&self) -> Option<&Arc<dyn ProcessPool>> {
        self.workers.process_pool()
    }

    /// Its workers, for an executor to attach to.
    pub fn workers(&self) -> &Arc<crate::workers::Shared> {
        &self.workers.shared
    }

    /// The batches that `pass` has yet to give.
    pub fn steps_left(&self, pass: Pass) -> u64 {
        let running = self.running.as_ref().is_some_and(|running| running.pass == pass);
        if running { self.plan.steps_from(self.cursor.position()) } else { 0 }
    }

    /// Whether `take_notices` would return any.
    pub fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    /// The notices since the last call.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// Moves past a batch that is about to be yielded, unless it has too many bad samples.
    fn admit(&mut self, batch: Batch, bytes: usize) -> Result<Batch> {
        let replaced = self.running.as_ref().map_or(0, |running| running.replaced);
        let allowed = self.options.max_errors.map_or(u64::MAX, |max| max - replaced);
        if let Some(error) = batch.replaced.get(allowed as usize) {
            let mut error = error.clone();
            let max = replaced + allowed;
            error.reason +=
                &format!(". That is more bad samples in this epoch than max_errors={max}");
            return Err(error.into());
        }
        let cursor = self.cursor.clone();
        self.advance(&batch)?;
        if let Some(running) = &mut self.running {
            self.pass_log.count(cursor, *running);
            running.replaced += batch.replaced.len() as u64;
        }
        self.notices
            .extend(batch.replaced.iter().map(|error| Notice::Data(format!("replaced: {error}"))));
        self.monitor.count(&batch.valid, &batch.replaced);
        if self.warns_of_budget && bytes > self.settings.limits.memory {
            self.warns_of_budget = false;
            self.notices.push(Notice::Usage(format!(
                "one batch takes {}, but memory is {}; such batches are loaded one at a time, \
                 over the budget. Raise memory or lower batch_size",
                format_bytes(bytes as u64),
                format_bytes(self.settings.limits.memory as u64)
            )));
        }
        Ok(batch)
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { rank, world_size, .. } = self.plan;
        let batch_size = self.batch_sizes();
        let steps = self.steps();
        let epoch = self.epoch();
        let ranks = format!("rank {rank} of {world_size}");
        write!(f, "Loader({steps} batches of {batch_size}, {ranks}, epoch {epoch})")
    }
}
