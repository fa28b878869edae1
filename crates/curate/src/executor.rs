//! The interface to a cluster that runs a job's tasks, and retries them if a machine is lost.

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use feedline_core::{Error, Result};

/// Carries one job's tasks to the task runners on other machines.
pub trait Executor: Debug + Send + Sync {
    /// How many tasks may be in flight.
    fn concurrency(&self) -> usize;

    /// Describes a machine that cannot see `path`, if there is one.
    fn blind_to(&self, path: &Path) -> Result<Option<String>>;

    /// Shows a warning to the user.
    fn warn(&self, message: &str);

    /// Sets the encoded task spec of the tasks that follow.
    fn begin(&self, spec: Vec<u8>) -> Result<()>;

    /// Returns a task runner's answer to `task`.
    fn run(&self, task: Vec<u8>) -> Result<Vec<u8>>;
}

/// The cluster that runs a job's tasks. By default there is none, and they run locally.
#[derive(Clone, Debug, Default)]
pub struct Cluster(pub Option<Arc<dyn Executor>>);

impl Cluster {
    /// Fails unless every machine sees `path`, if there is one.
    pub(crate) fn check_sees(&self, path: Option<&Path>) -> Result<()> {
        let blind = self.0.as_ref().zip(path).map(|(executor, path)| executor.blind_to(path));
        match blind.transpose()?.flatten() {
            Some(problem) => Err(Error::Argument(format!(
                "{problem}; use a folder that all nodes share, or a URL"
            ))),
            None => Ok(()),
        }
    }
}
