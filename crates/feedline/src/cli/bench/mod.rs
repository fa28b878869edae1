//! `feedline bench storage`: MLPerf Storage's workloads on a folder or a bucket.

mod checkpoint;
mod training;
mod workloads;

use std::path::PathBuf;
use std::sync::Arc;

use feedline_core::parallel;
use feedline_core::units::format_bytes;
use feedline_io::synthetic::{MadeFile, Uncached};
use feedline_io::{Address, Stores};

use self::workloads::{Accelerator, Workload};
use super::data::Storage;
use crate::{Error, Result};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run one of MLPerf Storage's workloads, and say how many accelerators the storage can feed
    Storage(Options),
}

#[derive(clap::Args)]
struct Options {
    /// A folder or a bucket's URL. The data is written to a folder of its own there, and used again
    #[arg(default_value = ".")]
    place: PathBuf,
    /// What to run
    #[arg(long)]
    workload: Workload,
    /// The share of the data that a valid run has, such as 0.01
    #[arg(long, default_value_t = 1.0, value_parser = scale)]
    scale: f64,
    /// Whose step times to simulate
    #[arg(long, default_value = "h100")]
    accelerator: Accelerator,
    /// How many of them to feed
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=256))]
    accelerators: u64,
    /// The epochs with them. One more follows without
    #[arg(long, default_value_t = workloads::VALID_EPOCHS, value_parser = clap::value_parser!(u64).range(1..))]
    epochs: u64,
    /// Remove the training data afterwards. Checkpoints always are
    #[arg(long)]
    clean: bool,
    #[command(flatten)]
    storage: Storage,
}

fn scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale| (1e-7..=100.0).contains(scale));
    scale.ok_or("write a number from 0.0000001 to 100")
}

/// Where a run keeps its files, and how it reads them.
struct Workspace {
    stores: Arc<Stores>,
    folder: Address,
    reader: Arc<Uncached>,
}

impl Workspace {
    fn new(options: &Options, name: &str) -> Result<Self> {
        let stores = Stores::new(options.storage.options()?);
        let folder = stores.address(&options.place)?.join(format!("feedline-bench-{name}"));
        Ok(Self { stores, folder, reader: Arc::default() })
    }

    fn check_room(&self, needed: u64) -> Result<()> {
        match self.folder.local().and_then(feedline_sys::host::free_bytes) {
            Some(free) if needed > free - free / 20 => Err(Error::Resources(format!(
                "the run needs {} more in {}, and the disk has {} free; lower --scale",
                format_bytes(needed),
                self.folder.place(),
                format_bytes(free)
            ))),
            _ => Ok(()),
        }
    }

    /// Removes `files`, and the folder if it then holds nothing.
    fn remove(&self, files: &[&MadeFile]) -> Result<()> {
        let removed = parallel::map(files, |file| self.folder.join(&file.name).remove());
        let _ = self.folder.local().map(std::fs::remove_dir);
        removed.into_iter().collect()
    }

    fn objection(&self) -> Option<String> {
        self.reader.was_refused().then(|| {
            "this file system allows no direct reads, so they may have come from memory".into()
        })
    }
}

/// The last line of a report.
fn validity(objections: &[String]) -> String {
    match objections {
        [] => "the run is large enough to count".into(),
        all => format!("this run does not count as MLPerf Storage's would: {}", all.join("; ")),
    }
}

pub fn run(arguments: Arguments, json: bool) -> u8 {
    let Command::Storage(options) = arguments.command;
    match options.workload.training() {
        Some(spec) => super::finish(training::run(&options, spec), json),
        None => super::finish(checkpoint::run(&options), json),
    }
}
