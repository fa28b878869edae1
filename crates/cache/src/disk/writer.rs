//! Appends to a segment. Each segment has at most one writer at a time.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::seed::{combine, hash_bytes};
use feedline_sys::locks::Guard;
use feedline_sys::{OpenFiles, ReopenCost};

use super::catalog::UNIT;
use super::folder::{Folder, Ledger, segment_path};
use super::index::{self, ENTRY_LEN, IndexEntry, IndexReader};
use crate::files::private;

const MAGIC: &[u8] = b"feedline segment 1\n";
/// The size of a segment and its index without any record, including the seal.
pub const OVERHEAD: u64 = UNIT + 2 * ENTRY_LEN;

pub struct Writer {
    pub number: u32,
    collection: PathBuf,
    pool: OpenFiles,
    _guard: Option<Guard>,
}

/// A writer's files, which stay open for as long as this is held.
pub struct Files {
    pub segment: Arc<File>,
    pub index: Arc<File>,
}

fn lock_name(collection: &Path, number: u32) -> u64 {
    let name = collection.file_name().unwrap_or_default();
    combine(hash_bytes(name.as_encoded_bytes()), number.into())
}

impl Writer {
    fn new(collection: &Path, number: u32, guard: Option<Guard>) -> Self {
        Self { number, collection: collection.into(), pool: OpenFiles::default(), _guard: guard }
    }

    fn files(&self) -> io::Result<Files> {
        let file = |id, extension| {
            let open = || private().open(segment_path(&self.collection, self.number, extension));
            self.pool.get_or_open(id, ReopenCost::Cheap, open)
        };
        Ok(Files { segment: file(0, "segment")?, index: file(1, "index")? })
    }

    /// Creates a segment. Requires the lock on sizes.
    pub fn create(folder: &Folder, collection: &Path, ledger: &mut Ledger) -> io::Result<Self> {
        let (number, segment) = loop {
            // Numbers are never reused, so a reader cannot confuse this segment with an earlier
            // one.
            ledger.changes += 1;
            let number = ledger.changes as u32;
            match private().create_new(true).open(segment_path(collection, number, "segment")) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => break (number, created?),
            }
        };
        let guard = folder.locks.try_take(lock_name(collection, number));
        segment.write_all_at(MAGIC, 0)?;
        let index = segment_path(collection, number, "index");
        index::begin(&private().create(true).truncate(true).open(index)?)?;
        ledger.used += OVERHEAD;
        Ok(Self::new(collection, number, guard))
    }

    /// Continues a segment whose writer has exited, so that short runs leave no small files.
    pub fn adopt(folder: &Folder, collection: &Path, number: u32) -> Option<Self> {
        let guard = folder.locks.try_take(lock_name(collection, number));
        let guard = guard.filter(Guard::excludes_processes)?;
        Some(Self::new(collection, number, Some(guard))).filter(|writer| writer.files().is_ok())
    }

    /// Deletes at least `excess` bytes from a segment's end, unless it has a writer. The rest gets
    /// a new number, so that readers load its index again. Requires the lock on sizes.
    pub fn truncate(
        folder: &Folder,
        collection: &Path,
        number: u32,
        excess: u64,
        ledger: &mut Ledger,
    ) -> io::Result<()> {
        let Some(adopted) = Self::adopt(folder, collection, number) else { return Ok(()) };
        let old = adopted.files()?;
        let found = old.segment.metadata()?;
        let mut entries = Vec::new();
        IndexReader::default().read_new(&old.index, &mut entries);
        entries.retain(|entry| entry.offset + entry.len + excess + ENTRY_LEN <= found.len());
        let Some(end) = entries.iter().map(|entry| entry.offset + entry.len).max() else {
            return Ok(());
        };
        fs::remove_file(segment_path(collection, number, "index"))?;
        old.segment.set_len(end)?;
        let new = Self::create(folder, collection, ledger)?;
        let [from, to] = [number, new.number].map(|n| segment_path(collection, n, "segment"));
        fs::rename(from, to)?;
        let new = new.files()?;
        for entry in entries.iter().chain([&IndexEntry::seal()]) {
            entry.append_to(&new.index)?;
        }
        // Truncating does not count as a use.
        [old.segment, new.index].iter().try_for_each(|file| file.set_modified(found.modified()?))
    }

    /// Whether the segment has a writer, so that its last record may be incomplete.
    pub fn is_in_use(folder: &Folder, collection: &Path, number: u32) -> bool {
        folder.locks.try_take(lock_name(collection, number)).is_none()
    }

    /// The offset of the next record. Returns `None` if the segment has been deleted, or if it is
    /// full, in which case this seals it.
    pub fn next_offset(&self, len: u64, limit: u64) -> io::Result<Option<(Files, u64)>> {
        let files = match self.files() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            files => files?,
        };
        let found = files.segment.metadata()?;
        let offset = found.len().max(1).next_multiple_of(UNIT);
        if offset > UNIT && offset + len > limit {
            IndexEntry::seal().append_to(&files.index)?;
            return Ok(None);
        }
        Ok((found.nlink() > 0).then_some((files, offset)))
    }
}
