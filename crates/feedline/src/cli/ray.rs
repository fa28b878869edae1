//! `--ray`, which only the Python package's command can carry out.

use feedline_curate::Cluster;

use crate::{Dataset, Error, Result};

/// Given a cluster's address and a job's datasets, it connects to the cluster.
pub type Connect<'a> = Option<&'a dyn Fn(&str, &[Dataset]) -> Result<Cluster>>;

#[derive(clap::Args)]
pub struct Ray {
    /// Run the tasks on the Ray cluster at this address, such as head:6379 or auto
    #[arg(long, value_name = "ADDRESS")]
    ray: Option<String>,
}

impl Ray {
    pub fn cluster(&self, connect: Connect<'_>, datasets: &[Dataset]) -> Result<Cluster> {
        match (&self.ray, connect) {
            (None, _) => Ok(Cluster::default()),
            (Some(address), Some(connect)) => connect(address, datasets),
            (Some(_), None) => Err(Error::Argument(
                "--ray needs the Python package's command; get it with pip install 'feedline[ray]'"
                    .into(),
            )),
        }
    }
}
