//! `--ray`, which only the Python package's command can carry out.

use feedline_curate::Elsewhere;

use crate::{Dataset, Error, Result};

/// Given a cluster's address and a job's datasets, it gives the way to the job's helpers.
pub type Connect<'a> = Option<&'a dyn Fn(&str, &[Dataset]) -> Result<Elsewhere>>;

#[derive(clap::Args)]
pub struct Ray {
    /// Run the tasks on the Ray cluster at this address, such as head:6379 or auto
    #[arg(long, value_name = "ADDRESS")]
    ray: Option<String>,
}

impl Ray {
    pub fn elsewhere(&self, connect: Connect<'_>, datasets: &[Dataset]) -> Result<Elsewhere> {
        match (&self.ray, connect) {
            (None, _) => Ok(Elsewhere::default()),
            (Some(address), Some(connect)) => connect(address, datasets),
            (Some(_), None) => Err(Error::Argument(
                "--ray needs the Python package's command; get it with pip install 'feedline[ray]'"
                    .into(),
            )),
        }
    }
}
