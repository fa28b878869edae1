//! `feedline dedup`.

use std::fmt;
use std::path::PathBuf;

use feedline_core::units::parse_bytes;

use super::ray::{Connect, Ray};
use super::{data, progress, write_resumed};
use crate::cli::{Outcome, write_each};
use crate::{DedupMethod, DedupOptions, DedupReport, Error, Result};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: data::Arguments,
    #[command(flatten)]
    ray: Ray,
    #[command(flatten)]
    search: Search,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Duplicates")]
struct Search {
    /// The folder or URL for the clusters, the selection and the page
    #[arg(long, default_value = "duplicates")]
    destination: PathBuf,
    /// exact, text or image. By default the one that suits the field
    #[arg(long)]
    method: Option<DedupMethod>,
    /// The field to compare. By default the image, or else the main text, or else all fields
    #[arg(long)]
    field: Option<String>,
    /// Text: the minimum Jaccard similarity of the sets of word 5-grams. By default 0.8
    #[arg(long)]
    threshold: Option<f64>,
    /// Images: the maximum number of bits in which the 64-bit perceptual hashes differ. By default 6
    #[arg(long)]
    distance: Option<u32>,
    /// Find only the samples that repeat one of this data, such as a test set; once for each path
    #[arg(long, value_name = "OTHER")]
    against: Vec<PathBuf>,
    /// The limit, such as 512MB. By default a quarter of the machine's
    #[arg(long, value_parser = parse_bytes)]
    memory: Option<u64>,
    /// A local folder for what does not fit. By default the output's
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
    /// Count bad samples, and keep them without comparing them
    #[arg(long)]
    skip_bad: bool,
}

impl Arguments {
    /// The source, and then any data that it is compared against.
    pub fn sources(&self) -> Vec<data::Arguments> {
        let other = (!self.search.against.is_empty())
            .then(|| self.data.for_other(self.search.against.clone()));
        std::iter::once(self.data.clone()).chain(other).collect()
    }
}

pub fn run(arguments: Arguments, connect: Connect<'_>) -> Result<DedupReport> {
    let sources = arguments.sources();
    let Arguments { data, ray, search } = arguments;
    let whole = |path: &PathBuf| path.canonicalize().unwrap_or(path.clone());
    if data.select.iter().any(|path| whole(path).starts_with(whole(&search.destination))) {
        return Err(Error::Argument(
            "the results would replace the selection that they build on; give another --destination".into(),
        ));
    }
    let mut options = options!(DedupOptions, search =>
        method, field, skip_bad, threshold, distance, memory, scratch
    );
    options.storage = data.storage.options()?;
    let datasets =
        sources.into_iter().map(data::Arguments::open_and_warn).collect::<Result<Vec<_>>>()?;
    options.against = datasets.get(1).cloned();
    options.cluster = ray.cluster(connect, &datasets)?;
    progress::shown(&options.progress, || crate::dedup(&datasets[0], search.destination, &options))
}

impl Outcome for DedupReport {
    fn has_problems(&self) -> bool {
        self.duplicates + self.skipped > 0
    }

    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let DedupReport { skipped, clusters_file, selection, page, .. } = self;
        write_each(f, "bad  ", &self.reasons)?;
        if *skipped > 0 {
            writeln!(f, "{skipped} bad samples could not be compared, and are kept")?;
        }
        write_resumed(f, self.resumed_tasks)?;
        writeln!(f, "{}", self.summary())?;
        writeln!(f, "clusters   {clusters_file}\nselection  {selection}\npage       {page}")
    }
}
