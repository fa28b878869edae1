//! The ranks of a job, according to the environment variables that its launcher sets.

use std::env;

/// The ranks on this machine, according to torchrun and DeepSpeed. They come first, because these
/// launchers may themselves be started by MPI or Slurm.
const LOCAL_SIZES: [&str; 2] = ["LOCAL_WORLD_SIZE", "LOCAL_SIZE"];
/// Each MPI list has the variables of Open MPI, of MPICH and Intel MPI, and of MVAPICH.
const MPI_SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"];
const MPI_RANKS: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK"];
const MPI_LOCAL_SIZES: [&str; 3] =
    ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"];
const MPI_LOCAL_RANKS: [&str; 3] =
    ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"];
/// Slurm's ids from here on are those of a batch script or an interactive shell, not of srun.
const MIN_SPECIAL_STEP: usize = 0xFFFF_FFF0;

/// The copies of this program that srun or mpirun has started.
pub struct Tasks {
    /// The launcher's name.
    pub launcher: &'static str,
    /// How many copies.
    pub count: usize,
    /// The variable that has this task's number.
    pub rank_variable: &'static str,
}

/// The tasks of this job, or `None` unless there are several.
pub fn tasks() -> Option<Tasks> {
    let of_mpi = MPI_SIZES.into_iter().zip(MPI_RANKS).find_map(|(size, rank_variable)| {
        Some(Tasks { launcher: "mpirun", count: number(size)?, rank_variable })
    });
    let of_slurm = || {
        let count = slurm_tasks()?;
        Some(Tasks { launcher: "srun", count, rank_variable: "SLURM_PROCID" })
    };
    of_mpi.or_else(of_slurm).filter(|tasks| tasks.count > 1)
}

/// The number of ranks on this machine, if the innermost launcher reports it.
pub fn local_ranks() -> Option<usize> {
    LOCAL_SIZES.into_iter().find_map(number)
}

/// The tasks that srun or mpirun has started on this machine.
pub fn local_tasks() -> Option<usize> {
    MPI_LOCAL_SIZES.into_iter().find_map(number).or_else(|| {
        slurm_tasks()?;
        let counts = ["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"];
        let counts = counts.into_iter().find_map(|name| env::var(name).ok())?;
        tasks_on_node(&counts, number("SLURM_NODEID").unwrap_or(0))
    })
}

/// This process's number among the ranks on this machine.
pub fn local_rank() -> usize {
    number("LOCAL_RANK")
        .or_else(|| MPI_LOCAL_RANKS.into_iter().find_map(number))
        .or_else(|| number("SLURM_LOCALID"))
        .unwrap_or(0)
}

/// The number of ranks in the job, according to torchrun and similar launchers.
pub fn world_size() -> Option<usize> {
    number("WORLD_SIZE")
}

/// The tasks of this srun step. `SLURM_NTASKS` alone is only the size of an allocation, within
/// which a batch script or a shell is still one process.
fn slurm_tasks() -> Option<usize> {
    let is_later_task = number("SLURM_PROCID").is_some_and(|task| task > 0);
    let is_shell = env::var_os("SLURM_PTY_PORT").is_some() && !is_later_task;
    let step = number("SLURM_STEP_ID");
    if is_shell || step.is_some_and(|step| step >= MIN_SPECIAL_STEP) {
        return None;
    }
    let is_in_step = step.is_some() || is_later_task;
    number("SLURM_STEP_NUM_TASKS").or_else(|| number("SLURM_NTASKS").filter(|_| is_in_step))
}

/// `counts` is a list such as `8(x2),4`: eight tasks on each of two nodes, then four.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for run in counts.split(',') {
        let (tasks, nodes) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        let nodes: usize = nodes.parse().ok()?;
        if node < nodes {
            return tasks.parse().ok();
        }
        node -= nodes;
    }
    None
}

fn number(name: &str) -> Option<usize> {
    env::var(name).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_list_of_tasks_is_read_for_each_node() {
        let found: Vec<_> = (0..5).map(|node| tasks_on_node("8(x2),4,1", node)).collect();
        assert_eq!(found, [Some(8), Some(8), Some(4), Some(1), None]);
        assert_eq!(tasks_on_node("many", 0), None);
    }
}
