//! The engine without a plan: it loads batches of whatever samples the caller lists, as a user's
//! sampler does.

use std::sync::Arc;

use feedline_core::{Error, Name, Result, ensure, machine};
use feedline_dataset::{Batch, Dataset, Values};
use feedline_report::Monitor;
use feedline_scheduler::{Job, Limits, Listed, MAX_ROWS, RngRoot};
use feedline_telemetry::Front;
use serde::Deserialize;

use crate::workers::{Placement, ProcessPool, Settings, StartProcesses, Waiter, Workers, describe};

/// How a [`Feed`] works.
#[derive(Deserialize)]
pub struct FeedOptions {
    /// By default this rank's share of the cores, and more threads while steps block.
    pub workers: Option<usize>,
    /// Where samples are loaded.
    pub placement: Placement,
    /// How to get worker processes.
    #[serde(skip)]
    pub start_processes: Option<StartProcesses>,
    /// How many batches may be in progress or waiting. By default that adapts.
    pub batches: Option<usize>,
    /// How many batches may be yielded before an earlier one.
    pub overtaking: usize,
    /// The bytes for those batches. By default this rank's share of a quarter of all.
    pub memory: Option<usize>,
    /// The interface that uses this engine.
    pub front: Front,
}

/// Loads the steps that are pushed. An error fails only its own step.
pub struct Feed {
    workers: Workers,
    rng_root: RngRoot,
    monitor: Arc<Monitor>,
    front: Front,
    reports: Vec<String>,
}

impl Feed {
    /// No thread starts until the first step is pushed.
    pub fn new(dataset: &Dataset, options: &FeedOptions, monitor: Arc<Monitor>) -> Result<Self> {
        let &FeedOptions { placement, start_processes, batches, overtaking, front, .. } = options;
        let memory = options.memory.unwrap_or_else(machine::default_memory);
        let workers = machine::workers(options.workers)?;
        let limits = Limits { memory, workers, rows: 1, batches, overtaking, span: None };
        let grows = options.workers.is_none();
        let mut settings = Settings::new(dataset, limits, placement, start_processes, grows)?;
        settings.policy.isolates_errors = true;
        let workers = Workers::monitored(dataset.clone(), settings, &monitor, front)?;
        Ok(Self { workers, rng_root: RngRoot::default(), monitor, front, reports: Vec::new() })
    }

    /// Starts a pass, whose steps count from 0, and cancels what is left of any earlier one.
    pub fn begin(&mut self, rng_root: RngRoot) -> Result<()> {
        self.check_process()?;
        self.workers.cancel();
        self.rng_root = rng_root;
        self.workers.publish();
        Ok(())
    }

    /// Cancels what is left of the pass.
    pub fn cancel(&self) {
        self.workers.cancel();
    }

    /// Cancels all work and stops the worker processes. The cost estimates stay.
    pub fn renew_workers(&mut self) {
        if !self.workers.is_inherited() {
            self.workers.renew();
        }
    }

    /// Adds a step after all others.
    pub fn push(&mut self, step: Listed) -> Result<()> {
        self.check_process()?;
        let rows = step.indices.len() as u64;
        let samples = self.workers.dataset.len();
        ensure((1..=MAX_ROWS).contains(&rows), || {
            format!("a batch must have 1 to 2^28 samples, not {rows}")
        })?;
        if let Some(index) = step.indices.iter().find(|&&index| index >= samples) {
            return Err(Error::Argument(format!(
                "index {index} is out of range for {samples} samples"
            )));
        }
        self.workers.push(Job::listed(step, self.rng_root))
    }

    /// The next finished step's number and batch, without waiting.
    pub fn take(&mut self) -> Result<Option<(u64, Result<Batch>)>> {
        self.check_process()?;
        let taken = self.workers.take(&mut self.reports);
        match &taken {
            _ if self.front == Front::DropIn => {}
            Some((_, Ok(batch))) => self.monitor.count(&batch.valid, &batch.replaced),
            Some((_, Err(error))) => self.monitor.end_wait(Some(error.to_string())),
            None => {}
        }
        Ok(taken)
    }

    /// The steps and fields of up to `max` finished batches. `take` later gives them without
    /// fields.
    pub fn take_ahead(&mut self, max: usize) -> Vec<(u64, Vec<(Name, Values)>)> {
        let mut state = self.workers.state();
        let whole = state.scheduler.finished().filter(|(_, batch)| !batch.fields.is_empty());
        whole.take(max).map(|(step, batch)| (step, std::mem::take(&mut batch.fields))).collect()
    }

    /// Whether `take` would return anything.
    pub fn is_ready(&self) -> bool {
        !self.workers.is_inherited() && self.workers.state().scheduler.is_ready()
    }

    /// Whether the workers have finished every step that was pushed.
    pub fn has_loaded_all(&self) -> bool {
        !self.workers.is_inherited() && self.workers.state().scheduler.has_loaded_all()
    }

    /// Waits for the next step.
    pub fn waiter(&self) -> Waiter {
        self.workers.waiter()
    }

    /// The warnings since the last call.
    pub fn take_reports(&mut self) -> Vec<String> {
        std::mem::take(&mut self.reports)
    }

    /// The worker processes, if samples are loaded in any.
    pub fn process_pool(&self) -> Option<&Arc<dyn ProcessPool>> {
        self.workers.process_pool()
    }

    /// Describes the transforms and the workers.
    pub fn explain(&self, with_steps: bool) -> String {
        let workers = &self.workers;
        let stats = self.monitor.stats();
        feedline_report::table([
            ("Steps", if with_steps { describe::steps(workers) } else { Vec::new() }),
            ("Cache", describe::caching(&workers.dataset, &stats)),
            ("Engine", describe::engine(workers, &stats)),
        ])
    }

    /// Stops the workers and frees the buffers.
    pub fn close(&mut self) {
        self.workers.stop();
    }

    fn check_process(&self) -> Result<()> {
        if self.workers.is_inherited() {
            return Err(Error::Stopped(
                "this pass was begun before a fork; start a new one".into(),
            ));
        }
        Ok(())
    }
}
