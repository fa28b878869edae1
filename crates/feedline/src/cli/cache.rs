//! `feedline cache`: looking at the disk tier, filling it, and emptying it.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use feedline_cache::{Cached, Removed};
use feedline_core::cache_root;
use feedline_core::units::{format_bytes, format_duration, parse_bytes, parse_duration};
use serde::Serialize;

use super::{Report, finish, warm};
use crate::{Error, Result};

/// So many letters of an id tell it from the others.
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
    /// List the cached datasets, the most recently used first
    Ls,
    /// Read a dataset, and cache all of it. A recipe runs up to its first random op
    Warm(Box<warm::Arguments>),
    /// Delete cached datasets, and no other file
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
        /// Delete the datasets that were last used before this long ago, such as 30d or 12h
        #[arg(long, group = "limit", value_parser = parse_duration)]
        older_than: Option<Duration>,
    },
}

#[derive(Serialize)]
struct Listing {
    dir: String,
    bytes: u64,
    datasets: Vec<Cached>,
}

#[derive(Serialize)]
struct Removal {
    dir: String,
    removed: Removed,
}

pub fn run(Arguments { action, dir }: Arguments, json: bool) -> u8 {
    let dir = match dir.map_or_else(cache_root, Ok) {
        Ok(dir) => dir,
        Err(error) => {
            return finish::<Listing>(Err(Error::Argument(format!("{error}; pass --dir"))), json);
        }
    };
    let shown = dir.display().to_string();
    let removal =
        |removed: Result<Removed>| removed.map(|removed| Removal { dir: shown.clone(), removed });
    match action {
        Action::Ls => {
            let listing = |datasets: Vec<Cached>| Listing {
                dir: shown.clone(),
                bytes: datasets.iter().map(|each| each.bytes).sum(),
                datasets,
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

impl Report for Listing {
    fn has_problems(&self) -> bool {
        false
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.datasets.is_empty() {
            writeln!(
                f,
                "{:SHORT_ID$} {:>10} {:>9} {:>10}  data",
                "id", "entries", "size", "last used"
            )?;
        }
        for Cached { id, source, steps, version, entries, bytes, last_used } in &self.datasets {
            let age =
                SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_secs(*last_used));
            let (size, age) = (format_bytes(*bytes), format_duration(age.unwrap_or_default()));
            let data = std::iter::once(source)
                .chain(steps)
                .map(String::as_str)
                .collect::<Vec<_>>()
                .join(" > ");
            let version =
                version.as_ref().map(|version| format!(" (version {version})")).unwrap_or_default();
            writeln!(
                f,
                "{} {entries:>10} {size:>9} {age:>6} ago  {data}{version}",
                &id[..SHORT_ID]
            )?;
        }
        writeln!(
            f,
            "{} in {} in {}",
            format_bytes(self.bytes),
            counted(self.datasets.len() as u64),
            self.dir
        )
    }
}

impl Report for Removal {
    fn has_problems(&self) -> bool {
        false
    }
}

impl fmt::Display for Removal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Removed { datasets, bytes, bytes_left } = self.removed;
        let [bytes, left] = [bytes, bytes_left].map(format_bytes);
        writeln!(
            f,
            "deleted {bytes} ({} in whole); {left} are left in {}",
            counted(datasets),
            self.dir
        )
    }
}
