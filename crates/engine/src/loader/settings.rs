//! Resolves a loader's options into the workers' settings, and divides its memory budget.

use std::time::Duration;

use feedline_core::units::format_bytes;
use feedline_core::{Result, ensure, machine};
use feedline_dataset::batch::Layout;
use feedline_plan::{Order, Plan};
use feedline_report::DEFAULT_SLIP;
use feedline_scheduler::Limits;

use super::planning::Planner;
use crate::workers::{ClusterOptions, ClusterSettings, PinPolicy, PrefetchLimits, Settings};

/// Beside actors, the rows that the local threads read ahead: of local files, and at most.
const DIRECT_PREFETCH_DEPTH: usize = 32;
const MAX_PREFETCH_DEPTH: usize = 256;

impl Planner {
    /// What is costly about the options is added to `warnings`.
    pub(super) fn settings(&self, plan: &Plan, warnings: &mut Vec<String>) -> Result<Settings> {
        let Self { dataset, options, .. } = self;
        let mut limits = self.limits(plan)?;
        let prefetch = self.prefetch_depth(plan, limits.memory as u64, warnings);
        let budget = prefetch.map_or(0, |prefetch| prefetch.budget as usize);
        let mut for_batches = limits.memory.saturating_sub(budget);
        let cluster = options
            .cluster
            .map(|cluster| self.with_actors(cluster, plan, prefetch, for_batches / 2));
        match cluster {
            Some(cluster) => for_batches -= cluster.memory,
            None => limits.span = self.span(plan, limits.rows, &mut for_batches),
        }
        limits.memory = for_batches.max(Layout::declared(dataset.schema()).bytes(limits.rows));
        ensure(options.timeout != Some(Duration::ZERO), || {
            "timeout must be above 0; leave it out to wait for ever".into()
        })?;
        ensure(options.timeout.is_none() || limits.workers > 0, || {
            "timeout needs worker threads, since the calling thread cannot be interrupted".into()
        })?;
        ensure(options.record.is_none() || options.replay.is_none(), || {
            "pass record or replay, not both".into()
        })?;
        // Rows that are gathered from memory have nothing slow to overtake.
        let may_slip = !options.in_order && !dataset.pipeline.columnar && options.replay.is_none();
        let grows = options.workers.is_none();
        let mut settings =
            Settings::new(dataset, limits, options.executor, options.start_processes, grows)?;
        settings.prefetch_depth = prefetch;
        settings.cluster = cluster;
        settings.is_thread_safe = cluster.is_none();
        settings.policy.predicts &= cluster.is_none();
        settings.timeout = options.timeout.map(|timeout| timeout.as_secs_f64());
        settings.policy.has_timeout = settings.thread_timeout().is_some();
        settings.policy.slip =
            may_slip.then(|| options.max_slip.unwrap_or(DEFAULT_SLIP)).filter(|&slip| slip > 0);
        Ok(settings)
    }

    /// `memory` is what samples may take between the actors and their batches.
    fn with_actors(
        &self,
        options: ClusterOptions,
        plan: &Plan,
        prefetch: Option<PrefetchLimits>,
        memory: usize,
    ) -> ClusterSettings {
        let dataset = &self.dataset;
        let rows: u64 = dataset.pipeline.branches().map(|branch| branch.source.rows()).sum();
        // Most rows of a sparse selection's blocks are not wanted.
        let takes_blocks = matches!(plan.order, Order::Block(..)) && dataset.len() >= rows / 4;
        let fitting = prefetch.map(|limits| (limits.budget / limits.row_bytes / 4) as usize);
        let budget = prefetch.map_or(0, |limits| limits.budget);
        ClusterSettings {
            options,
            pin_policy: PinPolicy { budget, takes_blocks },
            prefetch_depth: fitting.unwrap_or(DIRECT_PREFETCH_DEPTH).clamp(1, MAX_PREFETCH_DEPTH),
            loads_locally: self.options.workers != Some(0),
            memory: memory.min(options.max_bytes as usize),
        }
    }

    fn limits(&self, plan: &Plan) -> Result<Limits> {
        let Self { dataset, options, .. } = self;
        // Even with no share of their own, threads must finish what the actors make.
        let workers = machine::workers(
            options.workers.filter(|&count| count > 0 || options.cluster.is_none()),
        )?;
        let rows = plan.largest_batch().max(1) as usize;
        let one_batch = Layout::declared(dataset.schema()).bytes(rows);
        let default = || machine::default_memory().max(one_batch);
        let memory = options.memory.map_or_else(default, |memory| memory as usize);
        ensure(memory >= one_batch, || {
            format!(
                "memory is {}, but one batch takes {} ({one_batch} bytes); \
                 raise memory or lower batch_size",
                format_bytes(memory as u64),
                format_bytes(one_batch as u64)
            )
        })?;
        Ok(Limits { memory, workers, rows, batches: None, overtaking: 0, span: None })
    }
}
