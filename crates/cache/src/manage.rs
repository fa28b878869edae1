//! Lists, clears and prunes a cache folder. Running jobs continue, and recompute what they lose.

use std::io;
use std::path::Path;
use std::time::Duration;

use feedline_core::{Error, Result};
use serde::Serialize;

use crate::clock::now;
use crate::derived::{Derived, DerivedKind};
use crate::disk::{CollectionFiles, Description, Folder, Ledger, Segment, Writer};

const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// A cached dataset: one source after some transforms.
#[derive(Debug, Serialize)]
pub struct Cached {
    /// The name of its folder.
    pub id: String,
    /// Where the data is.
    pub source: String,
    /// The transforms that were applied to it.
    pub steps: Vec<String>,
    /// The `version` that it was cached under.
    pub version: Option<String>,
    /// The number of samples, or of chunks of remote shards.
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

/// What `clear` or `prune` has removed.
#[derive(Debug, Default, Serialize)]
pub struct Removed {
    /// The number of datasets that were removed entirely.
    pub datasets: u64,
    /// The bytes that were removed.
    pub bytes: u64,
    /// The bytes that remain.
    pub bytes_left: u64,
}

fn failure(dir: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::Source(format!("cannot use the cache in {}: {error}", dir.display()))
}

/// Opens the cache folder if it exists, and otherwise creates nothing.
fn existing(dir: &Path) -> Result<Option<Folder>> {
    let is_there = Folder::path_in(dir).try_exists().map_err(failure(dir))?;
    is_there.then(|| Folder::open(dir)).transpose().map_err(failure(dir))
}

fn scan(dir: &Path) -> Result<Vec<CollectionFiles>> {
    Ok(existing(dir)?.map(|folder| folder.collections()).unwrap_or_default())
}

/// The datasets in the cache at `dir`, the most recently used first.
pub fn list(dir: &Path) -> Result<Vec<Cached>> {
    let newest_first = scan(dir)?.into_iter().rev();
    Ok(newest_first.filter(|collection| collection.bytes > 0).map(describe).collect())
}

/// The derived files in the cache at `dir`, by kind.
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

fn describe(collection: CollectionFiles) -> Cached {
    let Description { source, transforms, version, .. } = collection
        .description()
        .unwrap_or(Description { source: "unknown".into(), ..Description::default() });
    let entries = collection.count_entries();
    let CollectionFiles { name: id, bytes, last_used, .. } = collection;
    Cached { id, source, steps: transforms, version, entries, bytes, last_used: last_used / 1000 }
}

/// Removes the datasets whose ids begin with any of `ids` and the kinds of derived files that `ids`
/// name, or everything if there are none.
pub fn clear(dir: &Path, ids: &[String]) -> Result<Removed> {
    let known = scan(dir)?;
    let is_kind = |id: &str| DerivedKind::ALL.iter().any(|kind| kind.name() == id);
    for id in ids.iter().filter(|id| !is_kind(id)) {
        let count = known.iter().filter(|collection| collection.name.starts_with(id)).count();
        if count != 1 || id.is_empty() {
            let dir = dir.display();
            let which = if count == 0 { "no" } else { "more than one" };
            return Err(Error::Argument(format!(
                "{which} dataset in {dir} has the id {id:?}; `feedline cache ls` shows the ids"
            )));
        }
    }
    let is_named = |collection: &CollectionFiles| {
        ids.is_empty() || ids.iter().any(|id| collection.name.starts_with(id))
    };
    let mut removed = remove(dir, |collection, _| is_named(collection).then_some(0))?;
    for file in Derived::all_in(dir) {
        let should_remove = ids.is_empty() || ids.iter().any(|id| id == file.kind.name());
        removed.remove_if(&file, should_remove).map_err(failure(dir))?;
    }
    Ok(removed)
}

/// Removes the entries of one collection.
pub fn remove_collection(dir: &Path, name: &str) -> Result<()> {
    remove(dir, |collection, _| (collection.name == name).then_some(0)).map(drop)
}

/// Removes what was last used more than `older_than` ago, and then the least recently used entries
/// and files until at most `max_size` bytes are left.
pub fn prune(dir: &Path, max_size: Option<u64>, older_than: Option<Duration>) -> Result<Removed> {
    let oldest = older_than.map_or(0, |age| now().saturating_sub(age.as_millis() as u64));
    let collections = scan(dir)?;
    // A listing cannot be rebuilt, so it is the last to be removed for lack of space.
    let priority = |file: &Derived| (file.kind == DerivedKind::Listings, file.last_used);
    let mut files = Derived::all_in(dir);
    files.sort_by_key(priority);
    let mut later_bytes: u64 = files.iter().map(|file| file.bytes).sum();
    let mut derived = Removed::default();
    for file in &files {
        // It stays if there is space for it and for everything of higher priority.
        let later_collections =
            collections.iter().filter(|collection| (false, collection.last_used) > priority(file));
        let needed = derived.bytes_left
            + later_bytes
            + later_collections.map(|collection| collection.bytes).sum::<u64>();
        let should_remove = file.last_used < oldest || max_size.is_some_and(|size| needed > size);
        derived.remove_if(file, should_remove).map_err(failure(dir))?;
        later_bytes -= file.bytes;
    }
    let max_size = max_size.map(|size| size.saturating_sub(derived.bytes_left));
    let mut removed = remove(dir, |collection, ledger| match collection.last_used < oldest {
        true => Some(0),
        false => max_size.filter(|&size| ledger.used > size),
    })?;
    removed.bytes += derived.bytes;
    removed.bytes_left += derived.bytes_left;
    Ok(removed)
}

impl Removed {
    /// Deletes `file` if it should be removed and is not in use, and counts it either way.
    fn remove_if(&mut self, file: &Derived, should_remove: bool) -> io::Result<()> {
        if should_remove && file.remove()? {
            self.bytes += file.bytes;
        } else {
            self.bytes_left += file.bytes;
        }
        Ok(())
    }
}

/// Removes segments until the folder is down to `target`, and truncates the one of which only a
/// part must go.
fn truncate_to(
    folder: &Folder,
    collection: &mut CollectionFiles,
    target: u64,
    ledger: &mut Ledger,
) -> io::Result<()> {
    while let Some(&Segment { number, bytes, .. }) =
        collection.segments.first().filter(|_| ledger.used > target)
    {
        if bytes > ledger.used - target {
            let others = ledger.used - collection.bytes;
            Writer::truncate(folder, &collection.path, number, ledger.used - target, ledger)?;
            *collection = CollectionFiles::at(collection.path.clone(), collection.name.clone());
            ledger.used = others + collection.bytes;
            break;
        }
        collection.remove_segment(number, ledger)?;
    }
    Ok(())
}

/// For each dataset, `target` returns the size to which it must shrink the whole folder, or `None`
/// to keep it.
fn remove(dir: &Path, target: impl Fn(&CollectionFiles, Ledger) -> Option<u64>) -> Result<Removed> {
    let Some(folder) = existing(dir)? else { return Ok(Removed::default()) };
    let _sizes = folder.lock_sizes(LOCK_TIMEOUT).ok_or_else(|| {
        failure(dir)(io::Error::other("a process that writes to it is suspended or stuck"))
    })?;
    let mut collections = folder.collections();
    let mut removed = Removed::default();
    let mut ledger = folder.recounted(&collections);
    for collection in &mut collections {
        let before = collection.bytes;
        if let Some(target) = target(collection, ledger) {
            truncate_to(&folder, collection, target, &mut ledger).map_err(failure(dir))?;
            let shrunk = collection.shrink(target, &mut ledger);
            shrunk.and(folder.write(ledger)).map_err(failure(dir))?;
        }
        removed.datasets += u64::from(before > 0 && collection.bytes == 0);
        removed.bytes += before - collection.bytes;
        removed.bytes_left += collection.bytes;
    }
    Ok(removed)
}
