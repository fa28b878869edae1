//! Looking at a cache folder, and emptying it. Running jobs go on, and make again what they lose.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use feedline_core::{Error, Result};
use serde::Serialize;

use super::About;
use super::folder::{Folder, Ledger, Segment, Stock, segment_path};
use super::index::Progress;
use super::writer::Writer;
use crate::derived::{Derived, DerivedKind};
use crate::now;

const PATIENCE: Duration = Duration::from_secs(30);

/// One source after some steps.
#[derive(Debug, Serialize)]
pub struct Cached {
    /// The name of its folder.
    pub id: String,
    /// Where the data lies.
    pub source: String,
    /// What was done to it.
    pub steps: Vec<String>,
    /// The `version` that it was cached under.
    pub version: Option<String>,
    /// Its samples, or pieces of remote shards.
    pub entries: u64,
    /// The size of its files.
    pub bytes: u64,
    /// In seconds since 1970.
    pub last_used: u64,
}

/// All derived files of one kind.
#[derive(Debug, Serialize)]
pub struct DerivedFiles {
    /// Their kind, whose name is their id.
    pub id: DerivedKind,
    /// How many files or jobs there are.
    pub entries: u64,
    /// Their size.
    pub bytes: u64,
    /// The latest use of any, in seconds since 1970.
    pub last_used: u64,
}

/// What was taken out of a folder.
#[derive(Debug, Default, Serialize)]
pub struct Removed {
    /// The datasets that went whole.
    pub datasets: u64,
    /// The bytes that went.
    pub bytes: u64,
    /// The bytes that stay.
    pub bytes_left: u64,
}

fn failure(dir: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::Source(format!("cannot use the cache in {}: {error}", dir.display()))
}

/// Nothing is made where there is no cache.
fn existing(dir: &Path) -> Result<Option<Folder>> {
    let is_there = Folder::path_in(dir).try_exists().map_err(failure(dir))?;
    is_there.then(|| Folder::open(dir)).transpose().map_err(failure(dir))
}

/// The datasets in the cache at `dir`, the most recently used first.
pub fn list(dir: &Path) -> Result<Vec<Cached>> {
    let stocks = existing(dir)?.map(|folder| folder.stocks()).unwrap_or_default();
    Ok(stocks.into_iter().rev().filter(|stock| stock.bytes > 0).map(describe).collect())
}

/// What the cache at `dir` holds beside samples.
pub fn list_derived(dir: &Path) -> Vec<DerivedFiles> {
    let all = Derived::all_in(dir);
    let describe = |kind| {
        let files = all.iter().filter(move |file| file.kind == kind && file.bytes > 0);
        Some(DerivedFiles {
            id: kind,
            entries: files.clone().count() as u64,
            bytes: files.clone().map(|file| file.bytes).sum(),
            last_used: files.map(|file| file.last_used).max()? / 1000,
        })
    };
    DerivedKind::ALL.into_iter().filter_map(describe).collect()
}

fn describe(stock: Stock) -> Cached {
    let About { source, steps, version, .. } =
        stock.about().unwrap_or(About { source: "unknown".into(), ..About::default() });
    let (mut ids, mut lines) = (HashSet::new(), Vec::new());
    for segment in &stock.segments {
        if let Ok(index) = File::open(segment_path(&stock.path, segment.number, "index")) {
            Progress::default().read_on(&index, &mut lines);
            ids.extend(lines.drain(..).map(|line| line.id));
        }
    }
    let Stock { name: id, bytes, last_used, .. } = stock;
    Cached {
        id,
        source,
        steps,
        version,
        entries: ids.len() as u64,
        bytes,
        last_used: last_used / 1000,
    }
}

/// Removes the datasets whose ids begin with any of `ids` and the kinds of derived files that `ids`
/// name, or everything if there are none.
pub fn clear(dir: &Path, ids: &[String]) -> Result<Removed> {
    let known = existing(dir)?.map(|folder| folder.stocks()).unwrap_or_default();
    let is_kind = |id: &str| DerivedKind::ALL.iter().any(|kind| kind.name() == id);
    for id in ids.iter().filter(|id| !is_kind(id)) {
        let count = known.iter().filter(|stock| stock.name.starts_with(id)).count();
        if count != 1 || id.is_empty() {
            let (dir, which) = (dir.display(), if count == 0 { "no" } else { "more than one" });
            return Err(Error::Argument(format!(
                "{which} dataset in {dir} has the id {id:?}; `feedline cache ls` shows the ids"
            )));
        }
    }
    let is_named =
        |stock: &Stock| ids.is_empty() || ids.iter().any(|id| stock.name.starts_with(id));
    let mut removed = remove(dir, |stock, _| is_named(stock).then_some(0))?;
    for file in Derived::all_in(dir) {
        let goes = ids.is_empty() || ids.iter().any(|id| id == file.kind.name());
        removed.settle(&file, goes).map_err(failure(dir))?;
    }
    Ok(removed)
}

/// Removes the entries of one collection.
pub fn remove_collection(dir: &Path, name: &str) -> Result<()> {
    remove(dir, |stock, _| (stock.name == name).then_some(0)).map(drop)
}

/// Removes what was last used more than `older_than` ago, and then the least recently used entries
/// and files until at most `max_size` bytes are left.
pub fn prune(dir: &Path, max_size: Option<u64>, older_than: Option<Duration>) -> Result<Removed> {
    let oldest = older_than.map_or(0, |age| now().saturating_sub(age.as_millis() as u64));
    let stocks = existing(dir)?.map(|folder| folder.stocks()).unwrap_or_default();
    // A listing cannot be made again, so it is the last to go for lack of room.
    let priority = |file: &Derived| (file.kind == DerivedKind::Listings, file.last_used);
    let mut files = Derived::all_in(dir);
    files.sort_by_key(priority);
    let mut later_bytes: u64 = files.iter().map(|file| file.bytes).sum();
    let mut derived = Removed::default();
    for file in &files {
        // It stays if there is room for it and for all that would go after it.
        let later_stocks = stocks.iter().filter(|stock| (false, stock.last_used) > priority(file));
        let needed =
            derived.bytes_left + later_bytes + later_stocks.map(|own| own.bytes).sum::<u64>();
        let goes = file.last_used < oldest || max_size.is_some_and(|size| needed > size);
        derived.settle(file, goes).map_err(failure(dir))?;
        later_bytes -= file.bytes;
    }
    let max_size = max_size.map(|size| size.saturating_sub(derived.bytes_left));
    let mut removed = remove(dir, |stock, ledger| match stock.last_used < oldest {
        true => Some(0),
        false => max_size.filter(|&size| ledger.used > size),
    })?;
    removed.bytes += derived.bytes;
    removed.bytes_left += derived.bytes_left;
    Ok(removed)
}

impl Removed {
    /// Deletes `file` if it `goes` and is not in use, and counts it either way.
    fn settle(&mut self, file: &Derived, goes: bool) -> io::Result<()> {
        if goes && file.remove()? {
            self.bytes += file.bytes;
        } else {
            self.bytes_left += file.bytes;
        }
        Ok(())
    }
}

/// Cuts the segment of which only a part has to go.
fn cut_to(folder: &Folder, stock: &mut Stock, target: u64, ledger: &mut Ledger) -> io::Result<()> {
    while let Some(&Segment { number, bytes, .. }) =
        stock.segments.first().filter(|_| ledger.used > target)
    {
        if bytes > ledger.used - target {
            let others = ledger.used - stock.bytes;
            Writer::cut(folder, &stock.path, number, ledger.used - target, ledger)?;
            *stock = Stock::at(stock.path.clone(), stock.name.clone());
            ledger.used = others + stock.bytes;
            break;
        }
        stock.remove_segment(number, ledger)?;
    }
    Ok(())
}

/// `target` says to what size of the whole folder each dataset is to be cut, if at all.
fn remove(dir: &Path, target: impl Fn(&Stock, Ledger) -> Option<u64>) -> Result<Removed> {
    let Some(folder) = existing(dir)? else { return Ok(Removed::default()) };
    let _sizes = folder.lock_sizes(PATIENCE).ok_or_else(|| {
        failure(dir)(io::Error::other("a process that writes to it is suspended or stuck"))
    })?;
    let (mut stocks, mut removed) = (folder.stocks(), Removed::default());
    let mut ledger = folder.recounted(&stocks);
    for stock in &mut stocks {
        let before = stock.bytes;
        if let Some(target) = target(stock, ledger) {
            cut_to(&folder, stock, target, &mut ledger).map_err(failure(dir))?;
            stock.shrink(target, &mut ledger).and(folder.write(ledger)).map_err(failure(dir))?;
        }
        removed.datasets += u64::from(before > 0 && stock.bytes == 0);
        removed.bytes += before - stock.bytes;
        removed.bytes_left += stock.bytes;
    }
    Ok(removed)
}
