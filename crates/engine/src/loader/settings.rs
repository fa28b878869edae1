//! Resolves a loader's options into the workers' settings, and divides its memory budget.

use std::time::Duration;

use feedline_core::units::format_bytes;
use feedline_core::{Error, Result, machine};
use feedline_dataset::Dataset;
use feedline_dataset::batch::Layout;
use feedline_plan::{Order, Plan};
use feedline_report::DEFAULT_SLIP;
use feedline_scheduler::Limits;

use super::LoaderOptions;
use super::planning::Planner;
use crate::workers::{ClusterOptions, ClusterSettings, PinPolicy, PrefetchLimits, Settings};

/// Beside actors, the rows that the local threads read ahead: of local files, and at most.
const DIRECT_PREFETCH_DEPTH: usize = 32;
const MAX_PREFETCH_DEPTH: usize = 256;

impl LoaderOptions {
    /// What is costly about them is added to `warnings`.
    pub(super) fn settings(
        &self,
        planner: &Planner,
        plan: &Plan,
        warnings: &mut Vec<String>,
    ) -> Result<Settings> {
        let dataset = &planner.dataset;
        let mut limits = self.limits(dataset, plan)?;
        let prefetch = planner.prefetch_depth(plan, limits.memory as u64, warnings);
        let budget = prefetch.map_or(0, |prefetch| prefetch.budget as usize);
        let mut for_batches = limits.memory.saturating_sub(budget);
        let cluster = self
            .cluster
            .map(|options| self.with_actors(options, dataset, plan, prefetch, for_batches / 2));
        match cluster {
            Some(cluster) => for_batches -= cluster.memory,
            None => limits.span = planner.span(plan, limits.rows, &mut for_batches),
        }
        limits.memory = for_batches.max(Layout::declared(dataset.schema()).bytes(limits.rows));
        let problem = match self.timeout {
            Some(Duration::ZERO) => Some("timeout must be above 0; leave it out to wait for ever"),
            Some(_) if limits.workers == 0 => {
                Some("timeout needs worker threads, since the calling thread cannot be interrupted")
            }
            _ if self.record.is_some() && self.replay.is_some() => {
                Some("pass record or replay, not both")
            }
            _ => None,
        };
        if let Some(problem) = problem {
            return Err(Error::Argument(problem.into()));
        }
        // Rows that are gathered from memory have nothing slow to overtake.
        let may_slip = !self.in_order && !dataset.pipeline.columnar && self.replay.is_none();
        let grows = self.workers.is_none();
        let mut settings =
            Settings::new(dataset, limits, self.executor, self.start_processes, grows)?;
        settings.prefetch_depth = prefetch;
        settings.cluster = cluster;
        settings.is_thread_safe = cluster.is_none();
        settings.policy.predicts &= cluster.is_none();
        settings.timeout = self.timeout.map(|timeout| timeout.as_secs_f64());
        settings.policy.has_timeout = settings.thread_timeout().is_some();
        settings.policy.slip =
            may_slip.then(|| self.max_slip.unwrap_or(DEFAULT_SLIP)).filter(|&slip| slip > 0);
        Ok(settings)
    }

    /// `memory` is what samples may take between the actors and their batches.
    fn with_actors(
        &self,
        options: ClusterOptions,
        dataset: &Dataset,
        plan: &Plan,
        prefetch: Option<PrefetchLimits>,
        memory: usize,
    ) -> ClusterSettings {
        let rows: u64 = dataset.pipeline.branches().map(|branch| branch.source.rows()).sum();
        // Most rows of a sparse selection's blocks are not wanted.
        let takes_blocks = matches!(plan.order, Order::Block(..)) && dataset.len() >= rows / 4;
        let fitting = prefetch.map(|limits| (limits.budget / limits.row_bytes / 4) as usize);
        let budget = prefetch.map_or(0, |limits| limits.budget);
        ClusterSettings {
            options,
            pin_policy: PinPolicy { budget, takes_blocks },
            prefetch_depth: fitting.unwrap_or(DIRECT_PREFETCH_DEPTH).clamp(1, MAX_PREFETCH_DEPTH),
            loads_locally: self.workers != Some(0),
            memory: memory.min(options.max_bytes as usize),
        }
    }

    fn limits(&self, dataset: &Dataset, plan: &Plan) -> Result<Limits> {
        // Even with no share of their own, threads must finish what the actors make.
        let workers =
            machine::workers(self.workers.filter(|&count| count > 0 || self.cluster.is_none()))?;
        let rows = plan.largest_batch().max(1) as usize;
        let one_batch = Layout::declared(dataset.schema()).bytes(rows);
        let memory = match self.memory {
            None => machine::default_memory().max(one_batch),
            Some(memory) if memory >= one_batch as u64 => memory as usize,
            Some(memory) => {
                return Err(Error::Argument(format!(
                    "memory is {}, but one batch takes {} ({one_batch} bytes); \
                     raise memory or lower batch_size",
                    format_bytes(memory),
                    format_bytes(one_batch as u64)
                )));
            }
        };
        Ok(Limits { memory, workers, rows, batches: None, overtaking: 0, span: None })
    }
}
