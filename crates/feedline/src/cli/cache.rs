//! `feedline cache`: looking at the disk tier, filling it, and emptying it.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use feedline_cache::{Cached, DerivedFiles, DerivedKind, Removed};
use feedline_core::cache_root;
use feedline_core::units::{format_bytes, format_duration, parse_bytes, parse_duration};
use serde::Serialize;

use super::{Outcome, fail, finish, warm};
use crate::{Error, Result};

/// This many letters of an id tell it from the others.
const SHORT_ID: usize = 12;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// The cache's folder. By default FEEDLINE_CACHE_DIR, or ~/.cache/feedline
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the cached datasets, the most recently used first, and all else that Feedline keeps
    Ls,
    /// Read a dataset, and cache all of it. A recipe runs up to its first random op
    Warm(Box<warm::Arguments>),
    /// Delete what `ls` shows, and no other file
    Clear {
        /// The ids that `ls` shows. By default all
        ids: Vec<String>,
    },
    /// Delete what has not been used for longest
    #[command(group = clap::ArgGroup::new("limit").required(true).multiple(true))]
    Prune {
        /// Leave at most this much, such as 50GB
        #[arg(long, group = "limit", value_parser = parse_bytes)]
        max_size: Option<u64>,
        /// Delete what was last used before this long ago, such as 30d or 12h
        #[arg(long, group = "limit", value_parser = parse_duration)]
        older_than: Option<Duration>,
    },
}

#[derive(Serialize)]
struct Listing {
    dir: String,
    bytes: u64,
    datasets: Vec<Cached>,
    derived: Vec<DerivedFiles>,
}

#[derive(Serialize)]
struct Removal {
    dir: String,
    removed: Removed,
}

pub fn run(Arguments { action, dir }: Arguments, json: bool) -> u8 {
    let dir = match dir.map_or_else(cache_root, Ok) {
        Ok(dir) => dir,
        Err(error) => return fail(Error::Argument(format!("{error}; pass --dir")), json),
    };
    let shown = dir.display().to_string();
    let removal =
        |removed: Result<Removed>| removed.map(|removed| Removal { dir: shown.clone(), removed });
    match action {
        Action::Ls => {
            let derived = feedline_cache::list_derived(&dir);
            let derived_bytes: u64 = derived.iter().map(|each| each.bytes).sum();
            let listing = |datasets: Vec<Cached>| Listing {
                dir: shown.clone(),
                bytes: derived_bytes + datasets.iter().map(|each| each.bytes).sum::<u64>(),
                datasets,
                derived,
            };
            finish(feedline_cache::list(&dir).map(listing), json)
        }
        Action::Warm(arguments) => finish(warm::run(*arguments, dir), json),
        Action::Clear { ids } => finish(removal(feedline_cache::clear(&dir, &ids)), json),
        Action::Prune { max_size, older_than } => {
            finish(removal(feedline_cache::prune(&dir, max_size, older_than)), json)
        }
    }
}

fn counted(datasets: u64) -> String {
    format!("{datasets} dataset{}", if datasets == 1 { "" } else { "s" })
}

fn write_row(
    f: &mut dyn fmt::Write,
    id: &str,
    [entries, bytes, last_used]: [u64; 3],
    contents: &str,
) -> fmt::Result {
    let age = SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_secs(last_used));
    let age = format_duration(age.unwrap_or_default());
    writeln!(f, "{id:SHORT_ID$} {entries:>10} {:>9} {age:>6} ago  {contents}", format_bytes(bytes))
}

impl Outcome for Listing {
    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        if !self.datasets.is_empty() || !self.derived.is_empty() {
            writeln!(f, "{:SHORT_ID$}    entries      size  last used  data", "id")?;
        }
        for Cached { id, source, steps, version, entries, bytes, last_used } in &self.datasets {
            let data = [std::slice::from_ref(source), steps].concat().join(" > ");
            let version =
                version.as_ref().map(|version| format!(" (version {version})")).unwrap_or_default();
            write_row(f, &id[..SHORT_ID], [*entries, *bytes, *last_used], &(data + &version))?;
        }
        for DerivedFiles { id, entries, bytes, last_used } in &self.derived {
            let contents = match id {
                DerivedKind::Indexes => "indexes of shards and tables",
                DerivedKind::Prepared => "tokens for pack_sequences, and lengths for Buckets",
                DerivedKind::Jobs => "the work of interrupted jobs",
                DerivedKind::Listings => "listings of watched data, which saved states need",
            };
            write_row(f, id.name(), [*entries, *bytes, *last_used], contents)?;
        }
        let datasets = counted(self.datasets.len() as u64);
        writeln!(f, "{} in {}, with {datasets}", format_bytes(self.bytes), self.dir)
    }
}

impl Outcome for Removal {
    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let Removed { datasets, bytes, bytes_left } = self.removed;
        let [bytes, left] = [bytes, bytes_left].map(format_bytes);
        let datasets = counted(datasets);
        writeln!(f, "deleted {bytes} ({datasets} in whole); {left} are left in {}", self.dir)
    }
}
