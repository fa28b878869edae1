//! The cores and memory that this process may use, and its position among its job's ranks.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, thread};

use feedline_sys::cgroups::Host;
use feedline_sys::host::physical_memory;

pub use crate::launcher::{Tasks, local_rank, tasks};
use crate::{Error, Result, ensure, launcher};

/// The maximum number of worker threads or processes in one loader.
pub const MAX_WORKERS: usize = 1024;

/// The arguments of `set_job`, with 0 for unknown.
static JOB_RANKS: AtomicUsize = AtomicUsize::new(0);
static JOB_LOCAL_RANKS: AtomicUsize = AtomicUsize::new(0);

/// The number of workers: `wanted`, or else this rank's share of the cores.
pub fn workers(wanted: Option<usize>) -> Result<usize> {
    let workers = wanted.unwrap_or_else(|| cores().clamp(1, MAX_WORKERS));
    ensure(workers <= MAX_WORKERS, || {
        format!("workers must be at most {MAX_WORKERS}, not {workers}")
    })?;
    Ok(workers)
}

fn cores() -> usize {
    let ranks = local_ranks();
    let share = if ranks > 1 { Host::current().cores(ranks) } else { None };
    share.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from) / ranks)
}

/// A quarter of this rank's share of the memory.
pub fn default_memory() -> usize {
    Host::current().memory(local_ranks(), physical_memory()) / 4
}

/// The memory that this process could use, if no other rank used any.
pub fn allowed_memory() -> usize {
    Host::current().memory(1, physical_memory())
}

/// A whole number from the environment; `None` if the variable is unset or empty.
pub fn env_number(name: &str) -> Result<Option<u64>> {
    let Some(text) = env::var(name).ok().filter(|text| !text.trim().is_empty()) else {
        return Ok(None);
    };
    text.trim().parse().map(Some).map_err(|_| {
        Error::Argument(format!("the variable {name} must be a whole number, but is {text:?}"))
    })
}

/// Records what a framework knows of the job: its ranks in all, and on this machine.
pub fn set_job(ranks: usize, local_ranks: Option<usize>) {
    JOB_RANKS.store(ranks, Ordering::Relaxed);
    JOB_LOCAL_RANKS.store(local_ranks.unwrap_or(0), Ordering::Relaxed);
}

/// The job's ranks on this machine: at least 1.
pub fn local_ranks() -> usize {
    let of_framework = Some(JOB_LOCAL_RANKS.load(Ordering::Relaxed)).filter(|&ranks| ranks > 0);
    // A single task may have started several ranks.
    let of_tasks = || launcher::local_tasks().filter(|&tasks| tasks > 1);
    launcher::local_ranks().or(of_framework).or_else(of_tasks).unwrap_or_else(count_ranks).max(1)
}

/// For launchers that do not report the ranks, such as `torch.multiprocessing.spawn`.
fn count_ranks() -> usize {
    let in_all = JOB_RANKS.load(Ordering::Relaxed).max(launcher::world_size().unwrap_or(0));
    if in_all <= 1 {
        return 1;
    }
    Host::current().running_copies().max(local_rank().saturating_add(1)).min(in_all)
}
