//! A loader's settings, and how the automatic ones are resolved.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use feedline_cache::CacheOptions;
use feedline_core::units::format_bytes;
use feedline_core::{Error, Result, Step, machine};
use feedline_dataset::batch::Layout;
use feedline_dataset::{Dataset, Pad};
use feedline_plan::{Last, Order, Plan};
use feedline_report::DEFAULT_SLIP;
use feedline_scheduler::cluster::ClusterOptions;
use feedline_scheduler::{Limits, OnError};
use serde::{Deserialize, Deserializer};

use super::Buckets;
use super::planning::{Planner, Shuffle};
use crate::workers::{
    ClusterSettings, PinPolicy, Placement, PrefetchLimits, Settings, StartProcesses,
};

/// Beside actors, the rows that the local threads read ahead: of local files, and at most.
const DIRECT_PREFETCH_DEPTH: usize = 32;
const MAX_PREFETCH_DEPTH: usize = 256;

/// How a [`Loader`](crate::Loader) works. Start from `new`, and set what differs.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct LoaderOptions {
    /// The samples in one rank's batch. With `buckets`, the most.
    pub batch_size: u64,
    /// Makes batches of samples of like length.
    pub buckets: Option<Buckets>,
    /// Pads the arrays whose shapes differ, which otherwise come as lists.
    #[serde(skip)]
    pub collate: Option<Pad>,
    /// Ops on whole batches, such as MixUp, after those that end the dataset's steps.
    #[serde(skip)]
    pub batch_ops: Vec<Step>,
    /// How often each sample comes in a row, with its own draws. An epoch keeps its length, and so
    /// has only some of the samples. Above 1, it implies a full shuffle.
    pub repeats: u64,
    /// How each epoch is ordered.
    pub shuffle: Shuffle,
    /// For each sample, how often it comes in an epoch, in any unit. It implies a shuffle.
    #[serde(skip)]
    pub sample_weights: Option<Arc<[f64]>>,
    /// A field whose values all come equally often, in each batch. It implies a shuffle.
    pub balance: Option<String>,
    /// With `balance`, each class in a batch has at least so many samples there.
    pub per_class: Option<u64>,
    /// Decides the order and every random draw. Give all ranks the same.
    pub seed: u64,
    /// False lets ready samples overtake slow ones. Each sample stays the same, in another batch.
    pub in_order: bool,
    /// Out of order, the most batches that a sample may be from its own. By default 24.
    pub max_slip: Option<u64>,
    /// What to do with an epoch's final, short step.
    pub last: Last,
    /// This process's rank. By default `RANK`, or 0.
    pub rank: Option<u64>,
    /// The number of ranks. By default `WORLD_SIZE`, or 1. One of several tasks of srun or mpirun
    /// must have one or the other.
    pub world_size: Option<u64>,
    /// Worker threads; 0 works on the calling thread. By default this rank's share of the cores,
    /// and more while steps block.
    pub workers: Option<usize>,
    /// The bytes for batches not yet handed over. By default this rank's share of a quarter of all.
    pub memory: Option<u64>,
    /// What to do with a sample that cannot be made.
    pub on_error: OnError,
    /// The most samples that this rank may replace in one pass over an epoch.
    pub max_errors: Option<u64>,
    /// A sample that takes longer is an error, under `on_error`.
    #[serde(deserialize_with = "seconds")]
    pub timeout: Option<Duration>,
    /// Whether the next epoch is started on before this one ends.
    pub prefetch_next_epoch: bool,
    /// A file to which the delivered order is added. `{rank}` stands for the rank.
    pub record: Option<PathBuf>,
    /// Such a file, whose batches are given again.
    pub replay: Option<PathBuf>,
    /// A cache that finds by itself what is best kept. It has a local disk unless `disk` is 0.
    #[serde(skip)]
    pub cache: Option<CacheOptions>,
    /// Serves Prometheus metrics and a health check on this port plus `LOCAL_RANK`. 0 takes a free one.
    pub metrics_port: Option<u16>,
    /// The address to serve them on. By default only this machine can ask.
    pub metrics_host: Option<String>,
    /// With processes, the caller must fill the vacancies of `Loader::process_pool`.
    #[doc(hidden)]
    pub executor: Placement,
    /// How to get those processes.
    #[doc(hidden)]
    #[serde(skip)]
    pub start_processes: Option<StartProcesses>,
    /// With this, the dataset must be one that travels, and the caller must serve `Loader::dispatch`.
    #[doc(hidden)]
    pub cluster: Option<ClusterOptions>,
}

fn seconds<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Duration>, D::Error> {
    let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    Ok(Option::<f64>::deserialize(json)?.map(duration))
}

fn unranked(tasks: &machine::Tasks) -> String {
    let machine::Tasks { launcher, count, rank_variable } = tasks;
    format!(
        "{launcher} has started {count} tasks, but the loader does not know its rank, so each \
         would read the same data. Make the loader after torch.distributed.init_process_group or \
         jax.distributed.initialize, or pass rank= (from {rank_variable}) and world_size={count}. \
         If the tasks are independent, pass world_size=1"
    )
}

impl LoaderOptions {
    /// Batches of `batch_size`, in the dataset's order, with everything else automatic.
    pub fn new(batch_size: u64) -> Self {
        Self {
            batch_size,
            buckets: None,
            collate: None,
            batch_ops: Vec::new(),
            repeats: 1,
            shuffle: Shuffle::None,
            sample_weights: None,
            balance: None,
            per_class: None,
            seed: 0,
            in_order: true,
            max_slip: None,
            last: Last::default(),
            rank: None,
            world_size: None,
            workers: None,
            memory: None,
            on_error: OnError::default(),
            max_errors: None,
            timeout: None,
            prefetch_next_epoch: true,
            record: None,
            replay: None,
            cache: None,
            metrics_port: None,
            metrics_host: None,
            executor: Placement::Thread,
            start_processes: None,
            cluster: None,
        }
    }

    /// Tells all automatic settings the job's ranks, in all and on this machine.
    #[doc(hidden)]
    pub fn set_job(ranks: usize, local_ranks: Option<usize>) {
        machine::set_job(ranks, local_ranks);
    }

    /// The ranks among which the automatic settings divide this machine.
    #[doc(hidden)]
    pub fn local_ranks() -> usize {
        machine::local_ranks()
    }

    /// What is costly about them is added to `warnings`.
    pub(super) fn settings(
        &self,
        planner: &Planner,
        plan: &Plan,
        warnings: &mut Vec<String>,
    ) -> Result<Settings> {
        let dataset = &planner.dataset;
        let pipeline = &planner.dataset.pipeline;
        let mut limits = self.limits(dataset, plan)?;
        let prefetch_depth = planner.prefetch_depth(plan, limits.memory as u64, warnings);
        let mut for_batches = limits.memory.saturating_sub(
            prefetch_depth.map_or(0, |prefetch_depth| prefetch_depth.budget as usize),
        );
        let cluster = self
            .cluster
            .map(|own| self.with_actors(own, dataset, plan, prefetch_depth, for_batches / 2));
        match cluster {
            Some(cluster) => for_batches -= cluster.memory,
            None => limits.span = planner.span(plan, limits.rows, &mut for_batches),
        }
        limits.memory = for_batches.max(Layout::declared(dataset.schema()).bytes(limits.rows));
        let problem = match self.timeout {
            Some(Duration::ZERO) => Some("timeout must be above 0; leave it out to wait for ever"),
            Some(_) if limits.workers == 0 => {
                Some("timeout needs worker threads, since the calling thread cannot be given up")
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
        let may_slip = !self.in_order && !pipeline.columnar && self.replay.is_none();
        let mut settings = Settings::new(
            dataset,
            limits,
            self.executor,
            self.start_processes,
            self.workers.is_none(),
        )?;
        (settings.prefetch_depth, settings.cluster) = (prefetch_depth, cluster);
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
        prefetch_depth: Option<PrefetchLimits>,
        memory: usize,
    ) -> ClusterSettings {
        let rows: u64 = dataset.pipeline.branches().map(|branch| branch.source.rows()).sum();
        // Most rows of a sparse selection's blocks are not wanted.
        let takes_blocks = matches!(plan.order, Order::Block(..)) && dataset.len() >= rows / 4;
        let fitting = prefetch_depth
            .map(|prefetch_depth| (prefetch_depth.budget / prefetch_depth.row_bytes / 4) as usize);
        ClusterSettings {
            options,
            pin_policy: PinPolicy {
                budget: prefetch_depth.map_or(0, |prefetch_depth| prefetch_depth.budget),
                takes_blocks,
            },
            prefetch_depth: fitting.unwrap_or(DIRECT_PREFETCH_DEPTH).clamp(1, MAX_PREFETCH_DEPTH),
            works_here: self.workers != Some(0),
            memory: memory.min(options.most_bytes as usize),
        }
    }

    /// The rank and the world size.
    pub(super) fn place(&self) -> Result<(u64, u64)> {
        let refuse = |problem: &str| Err(Error::Argument(problem.into()));
        if self.max_errors.is_some() && self.on_error != OnError::Replace {
            return refuse("max_errors has no effect unless on_error=\"replace\"");
        }
        let or_env = |given: Option<u64>, name| {
            given.map_or_else(|| machine::env_number(name), |n| Ok(Some(n)))
        };
        Ok(match or_env(self.world_size, "WORLD_SIZE")? {
            // A loader for the whole dataset, whichever rank of its job this process is.
            Some(1) if self.rank.is_none() => (0, 1),
            world_size => match (or_env(self.rank, "RANK")?, world_size) {
                (Some(rank), Some(world_size)) => (rank, world_size),
                (None | Some(0), None) => match machine::tasks() {
                    Some(tasks) => return refuse(&unranked(&tasks)),
                    None => (0, 1),
                },
                (Some(_), None) => {
                    return refuse(
                        "a rank is set but no world size; pass world_size= or set WORLD_SIZE",
                    );
                }
                (None, Some(_)) => {
                    return refuse("a world size is set but no rank; pass rank= or set RANK");
                }
            },
        })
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
