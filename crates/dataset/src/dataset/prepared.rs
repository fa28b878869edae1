//! The results of a pass over a whole dataset, stored in the user's cache folder for later runs.
//!
//! A file has a body of any size, a table in postcard's encoding, and a trailer: the body's length,
//! the dataset's version, a checksum of the table, and magic bytes that end in the format's
//! version. It is only renamed into place when it is complete. One that does not match is rebuilt.

use std::collections::BTreeSet;
use std::fs::{self, File, FileTimes};
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use feedline_cache::{MIN_PROBES, REPEATS, spread_row};
use feedline_core::seed::{Purpose, combine, derive, hash_bytes};
use feedline_core::{Error, Progress, Result, cache_folder, lock_file, scratch_file};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::views::Scanner;
use super::{Dataset, Located};
use crate::pipeline::describe;

const MAGIC: &[u8; 16] = b"feedline pass  \x01";
const TRAILER: usize = 24 + MAGIC.len();

pub struct Prepared<T> {
    /// It begins with the body.
    pub file: File,
    /// Where later runs find it, if they do.
    pub path: Option<PathBuf>,
    pub table: T,
    /// The dataset's version, if every change to it can be detected.
    pub version: Option<u64>,
}

pub fn unwritable(error: io::Error) -> Error {
    Error::Resources(format!("cannot write to the cache folder: {error}; set FEEDLINE_CACHE_DIR"))
}

fn create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn trailer(body: u64, version: u64, table: &[u8]) -> Vec<u8> {
    [[body, version, hash_bytes(table)].map(u64::to_le_bytes).as_flattened(), MAGIC].concat()
}

fn read<T: DeserializeOwned>(path: &Path, version: u64) -> Option<Prepared<T>> {
    let file = File::open(path).ok()?;
    let mut found = [0; TRAILER];
    let end = file.metadata().ok()?.len().checked_sub(TRAILER as u64)?;
    file.read_exact_at(&mut found, end).ok().filter(|()| found.ends_with(MAGIC))?;
    let body = u64::from_le_bytes(*found.first_chunk()?);
    let mut table = vec![0; end.checked_sub(body)? as usize];
    file.read_exact_at(&mut table, body)
        .ok()
        .filter(|()| found[..] == trailer(body, version, &table))?;
    // `feedline cache prune` uses this time, which a file system may not update by itself.
    let _ = file.set_times(FileTimes::new().set_accessed(SystemTime::now()));
    let table = postcard::from_bytes(&table).ok()?;
    Some(Prepared { table, file, path: Some(path.into()), version: Some(version) })
}

fn write<T: Serialize>(
    file: File,
    version: Option<u64>,
    build: impl FnOnce(&mut (dyn Write + Send)) -> Result<T>,
) -> Result<Prepared<T>> {
    let mut writer = BufWriter::with_capacity(1 << 20, &file);
    let table = build(&mut writer)?;
    let mut finish = || {
        let body = writer.stream_position()?;
        let encoded = postcard::to_stdvec(&table).map_err(io::Error::other)?;
        writer.write_all(&encoded)?;
        writer.write_all(&trailer(body, version.unwrap_or(0), &encoded))?;
        writer.flush()
    };
    finish().map_err(unwritable)?;
    drop(writer);
    Ok(Prepared { file, path: None, table, version })
}

impl Scanner<'_> {
    /// The version under which a job's results may be stored, or `None` if a change could go
    /// unnoticed.
    ///
    /// It covers what user code now returns for a few samples, since its identity may not show a
    /// change.
    pub fn results_version(self, progress: &Progress) -> Result<Option<u64>> {
        // Every job starts here.
        feedline_cache::begin_pass();
        if self.0.pipeline.branches().any(|branch| branch.reads_untracked_files()) {
            return Ok(None);
        }
        let Some(mut version) = self.0.version(progress)? else { return Ok(None) };
        for at in self.0.examples() {
            progress.check()?;
            let program = &self.0.pipeline.programs[at.branch];
            // The job itself reports a sample that fails.
            if let Ok(Some(digest)) =
                program.fresh_digest(at, derive(Purpose::Augmentation, 0, 0), |_| true)
            {
                version = combine(version, digest as u64);
            }
        }
        Ok(Some(version))
    }
}

impl Dataset {
    /// Rejects user code that returns random `fields`, since `job` would keep one result for all
    /// epochs.
    pub(super) fn refuse_random(
        &self,
        job: &str,
        fields: &[&str],
        progress: &Progress,
    ) -> Result<()> {
        let examples = self.examples();
        for &at in &examples {
            let program = &self.pipeline.programs[at.branch];
            if program
                .branch
                .cache_points()
                .any(|point| point.collection.cache().options().allow_random)
            {
                continue;
            }
            let digest = |epoch| {
                let rng_root = derive(Purpose::Augmentation, 0, epoch);
                program.fresh_digest(at, rng_root, |name| fields.contains(&name)).ok().flatten()
            };
            let Some(first) = digest(0) else { continue };
            let rows = examples.iter().filter(|other| other.branch == at.branch).count();
            for epoch in 1..=REPEATS.div_ceil(rows as u64) {
                progress.check()?;
                if digest(epoch).is_some_and(|again| again != first) {
                    return Err(Error::Argument(format!(
                        "{job}: the transforms gave two different results for {}, so they are random, \
                         and every epoch would repeat one result; apply the random part in a map \
                         after {job}, or put .cache(allow_random=True) before it to keep one result",
                        program.branch.source.location(at.row)
                    )));
                }
            }
        }
        Ok(())
    }

    /// A few samples from all over each branch, if there is any user code. They are the same in
    /// every run, since they go into a version.
    fn examples(&self) -> Vec<Located> {
        let by_branch =
            if self.pipeline.has_callables() { self.indices_by_branch() } else { Vec::new() };
        let mut examples = Vec::new();
        for (branch, known) in by_branch.into_iter().enumerate() {
            let count = known.len() as u64;
            let places = self.pipeline.programs[branch].affordable_reads().clamp(1, MIN_PROBES);
            // If few scattered reads are affordable, each contributes several neighbouring rows.
            let rows_at = |place| {
                let first = known[spread_row(place, 0, count) as usize];
                (first..self.len()).take((MIN_PROBES / places) as usize)
            };
            let indices: BTreeSet<u64> = match count <= places {
                true => known.iter().copied().collect(),
                false => (0..places).flat_map(rows_at).collect(),
            };
            let located = indices.into_iter().map(|index| self.locate(index));
            let own = located.filter(|at| at.branch == branch);
            examples.extend(own.map(|at| Located { occurrence: 0, ..at }));
        }
        examples
    }

    /// What `build` writes and returns. It runs once for each version of the dataset and each
    /// `purpose`, even if several processes want it at once. If a change could go unnoticed, it
    /// runs every time.
    pub(super) fn prepared<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        progress: &Progress,
        build: impl FnOnce(&mut (dyn Write + Send)) -> Result<T>,
    ) -> Result<Prepared<T>> {
        let version = self.scanner().results_version(progress)?;
        let place = cache_folder("prepared")
            .ok()
            .map(|folder| folder.join(format!("{:016x}", self.name_for(purpose))));
        if let Some(found) =
            place.as_ref().zip(version).and_then(|(path, version)| read(path, version))
        {
            return Ok(found);
        }
        let lock = place.as_ref().and_then(|path| create(&path.with_extension("lock")).ok());
        let (Some(path), Some(lock), Some(known)) = (&place, lock, version) else {
            return write(scratch_file().map_err(unwritable)?, version, build);
        };
        lock_file(&lock, progress)?;
        let part = path.with_extension("part");
        let rebuild = || {
            // Where locks do not work, two writers must still not share a file.
            let _ = fs::remove_file(&part);
            let built = write(create(&part).map_err(unwritable)?, version, build)?;
            let _ = built.file.sync_data().and_then(|()| fs::rename(&part, path));
            Ok(Prepared { path: Some(path.clone()), ..built })
        };
        let built = read(path, known)
            .map_or_else(rebuild, Ok)
            .inspect_err(|_| drop(fs::remove_file(&part)));
        // Closing is not enough if the process has forked meanwhile.
        let _ = lock.unlock();
        built
    }

    /// The file's name. It stays the same when the data changes, so a new version replaces the old
    /// one.
    fn name_for(&self, purpose: &str) -> u64 {
        let identities =
            self.pipeline.branches().map(|branch| describe(&*branch.source, &branch.edits));
        let words = identities.flat_map(|own| [own.place, own.reading]).chain([purpose.into()]);
        words.map(|word| hash_bytes(word.as_bytes())).fold(self.fingerprint.selection, combine)
    }
}
