//! A loader's options.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use feedline_cache::CacheOptions;
use feedline_core::{Error, Result, Step, machine};
use feedline_dataset::Pad;
use feedline_plan::Last;
use feedline_scheduler::OnError;
use serde::{Deserialize, Deserializer};

use crate::workers::{ClusterOptions, Placement, StartProcesses};

/// How each epoch is ordered. `true` and `false` convert into `Auto` and `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Shuffle {
    /// The dataset's own order.
    #[default]
    None,
    /// By block where a sample is costly to read by itself, and otherwise in full.
    Auto,
    /// Any sample may come at any position.
    Full,
    /// Blocks are shuffled, and then the samples of a window of them at a time.
    Block(BlockShuffle),
}

impl From<bool> for Shuffle {
    fn from(shuffle: bool) -> Self {
        if shuffle { Shuffle::Auto } else { Shuffle::None }
    }
}

/// The settings of a block shuffle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[non_exhaustive]
pub struct BlockShuffle {
    /// The size of a rank's shuffle buffer in bytes. By default 128 MiB, or a third of a smaller
    /// `memory`.
    pub window: Option<u64>,
    /// The number of partitions that the blocks are assigned to. Any world size that divides it
    /// reads each block once.
    pub lanes: Option<u64>,
    /// Whether each rank reads the same part of the dataset in every epoch.
    pub keep_blocks: bool,
}

/// What a batch may hold, counting each sample as long as the batch's longest.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Budget {
    /// Tokens, or any other steps of a last axis.
    Tokens(u64),
    /// Seconds of audio.
    Seconds(f64),
}

/// Length bucketing: each batch has as many samples of similar length as fit a budget.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Buckets {
    /// What a batch may hold.
    pub budget: Budget,
    /// How many ranges of length there are. Their bounds are those that pad least.
    pub buckets: usize,
    /// The field whose last axis is the length, or which has it as a number.
    pub field: Option<String>,
    /// Each sample's length in the budget's unit, which saves going through the dataset.
    #[serde(skip)]
    pub lengths: Option<Arc<[f64]>>,
}

impl Buckets {
    /// Sixteen buckets, by the length of `input_ids` or `audio`.
    pub fn new(budget: Budget) -> Self {
        Self { budget, buckets: 16, field: None, lengths: None }
    }
}

/// How a [`Loader`](crate::Loader) works. Start from `new`, and set what differs.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct LoaderOptions {
    /// The samples in one rank's batch. With `buckets`, the most.
    pub batch_size: u64,
    /// Batches samples of similar length together.
    pub buckets: Option<Buckets>,
    /// Pads the arrays whose shapes differ, which otherwise come as lists.
    #[serde(skip)]
    pub collate: Option<Pad>,
    /// Ops on whole batches, such as MixUp. They follow those at the end of the dataset's
    /// transforms.
    #[serde(skip)]
    pub batch_ops: Vec<Step>,
    /// Repeated augmentation: how often each sample occurs in a row, each time with its own random
    /// parameters. An epoch keeps its length, and so has only some of the samples. Above 1, it
    /// implies a full shuffle.
    pub repeats: u64,
    /// How each epoch is ordered.
    pub shuffle: Shuffle,
    /// For each sample, how often it comes in an epoch, in any unit. It implies a shuffle.
    #[serde(skip)]
    pub sample_weights: Option<Arc<[f64]>>,
    /// A field whose values all come equally often, in each batch. It implies a shuffle.
    pub balance: Option<String>,
    /// With `balance`, each class in a batch has at least this many samples there.
    pub per_class: Option<u64>,
    /// Determines the order and all random parameters. It must be the same on all ranks.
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
    /// Worker threads; 0 loads on the calling thread. By default this rank's share of the cores,
    /// and more while transforms block.
    pub workers: Option<usize>,
    /// The bytes for batches not yet yielded. By default this rank's share of a quarter of all.
    pub memory: Option<u64>,
    /// What to do with a sample that cannot be loaded.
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
    /// A cache that chooses its own cache point. It has a local disk tier unless `disk` is 0.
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
    /// With this, the dataset must be shareable, and the caller must serve the executor's commands.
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

    /// The rank and the world size.
    pub(super) fn place(&self) -> Result<(u64, u64)> {
        let refuse = |problem: &str| Err(Error::Argument(problem.into()));
        if self.max_errors.is_some() && self.on_error != OnError::Replace {
            return refuse("max_errors has no effect unless on_error=\"replace\"");
        }
        let or_env = |given: Option<u64>, name| {
            given.map_or_else(|| machine::env_number(name), |n| Ok(Some(n)))
        };
        let world_size = or_env(self.world_size, "WORLD_SIZE")?;
        // A loader for the whole dataset, whichever rank of its job this process is.
        if world_size == Some(1) && self.rank.is_none() {
            return Ok((0, 1));
        }
        match (or_env(self.rank, "RANK")?, world_size) {
            (Some(rank), Some(world_size)) => Ok((rank, world_size)),
            (None | Some(0), None) => {
                machine::tasks().map_or(Ok((0, 1)), |tasks| refuse(&unranked(&tasks)))
            }
            (Some(_), None) => {
                refuse("a rank is set but no world size; pass world_size= or set WORLD_SIZE")
            }
            (None, Some(_)) => refuse("a world size is set but no rank; pass rank= or set RANK"),
        }
    }
}
