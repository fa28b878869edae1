//! Appending to a segment, which only one thread does at a time.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{OpenFiles, Reopening};

use super::catalogue::UNIT;
use super::folder::{Folder, Ledger, private, segment_path};
use super::index::{self, LINE, Line, Progress};
use crate::locks::Guard;

const MARK: &[u8] = b"feedline segment 1\n";
/// What a segment and its index take before any record, with room for the seal.
pub const OVERHEAD: u64 = UNIT + 2 * LINE;

pub struct Writer {
    pub number: u32,
    collection: PathBuf,
    pool: OpenFiles,
    _own: Option<Guard>,
}

/// A writer's files, which stay open for as long as this is held.
pub struct Files {
    pub segment: Arc<File>,
    pub index: Arc<File>,
}

fn lock_name(collection: &Path, number: u32) -> u64 {
    combine(
        hash_bytes(collection.file_name().unwrap_or_default().as_encoded_bytes()),
        number.into(),
    )
}

impl Writer {
    fn new(collection: &Path, number: u32, own: Option<Guard>) -> Self {
        Self { number, collection: collection.into(), pool: OpenFiles::default(), _own: own }
    }

    fn files(&self) -> io::Result<Files> {
        let file = |id, extension| {
            let open = || private().open(segment_path(&self.collection, self.number, extension));
            self.pool.get_or_open(id, Reopening::Cheap, open)
        };
        Ok(Files { segment: file(0, "segment")?, index: file(1, "index")? })
    }

    /// Needs the lock on sizes.
    pub fn create(folder: &Folder, collection: &Path, ledger: &mut Ledger) -> io::Result<Self> {
        let (number, segment) = loop {
            // No number comes twice, so what a reader knows of an earlier segment cannot mislead it.
            ledger.changes += 1;
            let number = ledger.changes as u32;
            match private().create_new(true).open(segment_path(collection, number, "segment")) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => break (number, created?),
            }
        };
        let own = folder.locks.try_take(lock_name(collection, number));
        segment.write_all_at(MARK, 0)?;
        let index = private()
            .create(true)
            .truncate(true)
            .open(segment_path(collection, number, "index"))?;
        index::begin(&index)?;
        ledger.used += OVERHEAD;
        Ok(Self::new(collection, number, own))
    }

    /// Goes on with a segment whose writer has ended, so that short runs leave no small files.
    pub fn adopt(folder: &Folder, collection: &Path, number: u32) -> Option<Self> {
        let own = folder
            .locks
            .try_take(lock_name(collection, number))
            .filter(Guard::excludes_processes)?;
        Some(Self::new(collection, number, Some(own))).filter(|writer| writer.files().is_ok())
    }

    /// Deletes at least `excess` bytes from a segment's end, unless someone is writing to it. What
    /// stays gets a new number, so that readers start afresh. Needs the lock on sizes.
    pub fn cut(
        folder: &Folder,
        collection: &Path,
        number: u32,
        excess: u64,
        ledger: &mut Ledger,
    ) -> io::Result<()> {
        let Some(adopted) = Self::adopt(folder, collection, number) else { return Ok(()) };
        let old = adopted.files()?;
        let (found, mut lines) = (old.segment.metadata()?, Vec::new());
        Progress::default().read_on(&old.index, &mut lines);
        lines.retain(|line| line.offset + line.len + excess + LINE <= found.len());
        let Some(end) = lines.iter().map(|line| line.offset + line.len).max() else {
            return Ok(());
        };
        fs::remove_file(segment_path(collection, number, "index"))?;
        old.segment.set_len(end)?;
        let new = Self::create(folder, collection, ledger)?;
        let [from, to] = [number, new.number].map(|n| segment_path(collection, n, "segment"));
        fs::rename(from, to)?;
        let new = new.files()?;
        lines.iter().chain([&Line::new([0; 5])]).try_for_each(|line| line.append_to(&new.index))?;
        // Cutting is no use of it.
        [old.segment, new.index].iter().try_for_each(|file| file.set_modified(found.modified()?))
    }

    /// Whether the segment's last record may be unfinished.
    pub fn is_at_work(folder: &Folder, collection: &Path, number: u32) -> bool {
        folder.locks.try_take(lock_name(collection, number)).is_none()
    }

    /// Where the next record goes, unless the segment has been deleted, or is full and now sealed.
    pub fn next_offset(&self, len: u64, limit: u64) -> io::Result<Option<(Files, u64)>> {
        let files = match self.files() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            files => files?,
        };
        let found = files.segment.metadata()?;
        let offset = found.len().max(1).next_multiple_of(UNIT);
        if offset > UNIT && offset + len > limit {
            Line::new([0; 5]).append_to(&files.index)?;
            return Ok(None);
        }
        Ok((found.nlink() > 0).then_some((files, offset)))
    }
}
