//! The layout of a packed dataset's folder, and its revisions.
//!
//! A revision is committed by creating its manifest, which only one writer can do. Everything but
//! the shards is under a name with an underscore, which table readers skip.

use feedline_core::{Error, Result};
use feedline_store::Address;

use crate::Manifest;

pub const OWN: &str = "_feedline";
const REVISIONS: &str = "_feedline/revisions";
const PARITY: &str = "_feedline/parity";
const INDEX: &str = "_feedline/index";
/// The file that a job has in its folder from its start.
const JOB_LOCK: &str = "lock";
pub const JOBS: &str = "_feedline/jobs";
const SHARD_ENDINGS: [&str; 7] =
    [".tar", ".tar.gz", ".tar.zst", ".parquet", ".arrow", ".tfrecord", ".tfrecord.gz"];

#[derive(Clone)]
pub struct Folder(pub Address);

/// The names of the files that one job writes for one revision.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Names {
    pub revision: u64,
    job: u64,
}

impl Names {
    pub fn new(revision: u64, job: u64) -> Self {
        Self { revision, job: job >> 16 }
    }

    /// `run` distinguishes two runs of the job, so that neither replaces the other's files.
    fn stem(self, kind: &str, number: usize, run: u64) -> String {
        format!("{kind}-r{:04}-{number:05}-{:012x}{:08x}", self.revision, self.job, run as u32)
    }

    pub fn shard(self, number: usize, run: u64) -> String {
        self.stem("shard", number, run)
    }

    pub fn parity(self, number: usize, run: u64) -> String {
        format!("{PARITY}/{}.bin", self.stem("parity", number, run))
    }

    pub fn key_directory(self, run: u64) -> String {
        format!("{INDEX}/{}.bin", self.stem("keys", 0, run))
    }

    /// The folder of the job's checkpoints and scratch files.
    pub fn scratch(self) -> String {
        format!("{JOBS}/{}", self.stem("job", 0, 0))
    }

    /// The job that wrote the file at `path`, or `None` if it is not one of Feedline's. `is_group`
    /// says whether a folder is a column group's.
    pub fn of(path: &str, is_group: impl Fn(&str) -> bool) -> Option<Self> {
        let shard = |name| SHARD_ENDINGS.iter().find_map(|ending| str::strip_suffix(name, ending));
        let stem = match path.split('/').collect::<Vec<_>>()[..] {
            [OWN, "jobs", job, ..] => job,
            [OWN, "index" | "parity", name] => name.strip_suffix(".bin")?,
            [name] => shard(name)?,
            [group, name] if is_group(group) => shard(name)?,
            _ => return None,
        };
        let ["shard" | "parity" | "keys" | "job", revision, number, writer] =
            stem.split('-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        number.parse::<u64>().ok().filter(|_| writer.len() == 20)?;
        let job = (u128::from_str_radix(writer, 16).ok()? >> 32) as u64;
        Some(Self { revision: revision.strip_prefix('r')?.parse().ok()?, job })
    }
}

pub fn index_path(shard: &str) -> String {
    format!("{INDEX}/{shard}.bin")
}

pub fn manifest_path(revision: u64) -> String {
    format!("{REVISIONS}/{revision:06}.json")
}

/// What to do when the manifest of `revision` is damaged or missing.
fn recovery(revision: u64) -> String {
    let restore = "restore it from a copy, as feedline verify --repair --mirror COPY does";
    match revision {
        ..=1 => format!("{restore}; without one, the shards still open by a glob"),
        _ => format!("{restore}, or open the older data with revision={}", revision - 1),
    }
}

pub fn unfinished(place: &str) -> Error {
    Error::NotFound(format!(
        "{place} holds no dataset that feedline pack has finished; if one was interrupted, run it again"
    ))
}

impl Folder {
    pub fn place(&self) -> String {
        self.0.place()
    }

    fn manifest(&self, revision: u64) -> Address {
        self.0.join(manifest_path(revision))
    }

    pub fn has(&self, revision: u64) -> Result<bool> {
        Ok(self.manifest(revision).object(String::new())?.is_some())
    }

    /// The number of the latest revision, or `None` if nothing has been committed here.
    pub fn latest(&self) -> Result<Option<u64>> {
        let folder = self.0.join(REVISIONS);
        if folder.local().is_some_and(|path| !path.is_dir()) {
            return Ok(None);
        }
        if folder.can_list() {
            let files = folder.list(0, &Default::default())?;
            let revisions =
                files.iter().filter_map(|file| file.name.strip_suffix(".json")?.parse().ok());
            return Ok(revisions.max());
        }
        // The numbers have no gaps.
        let has = |revision| self.manifest(revision).probe();
        let mut present = 0;
        let mut absent = 1;
        while absent < 1 << 20 && has(absent)? {
            present = absent;
            absent *= 2;
        }
        while absent - present > 1 {
            let middle = present.midpoint(absent);
            *if has(middle)? { &mut present } else { &mut absent } = middle;
        }
        Ok(Some(present).filter(|&latest| latest > 0))
    }

    fn text(&self, revision: u64) -> Result<bytes::Bytes> {
        if let Some(text) = self.manifest(revision).read_if_exists()? {
            return Ok(text);
        }
        let latest = self.latest()?.map(|latest| format!("; the latest is {latest}"));
        let latest = latest.unwrap_or_default();
        Err(Error::NotFound(format!("{} has no revision {revision}{latest}", self.place())))
    }

    /// `None` if it has been removed.
    pub fn read_if_kept(&self, revision: u64) -> Result<Option<Manifest>> {
        let read = Manifest::read(&self.text(revision)?, &self.manifest(revision).place());
        read.map_err(|error| match error {
            Error::BadData(why) => Error::BadData(format!("{why}; {}", recovery(revision))),
            other => other,
        })
    }

    /// Whether the files with these `names` have no manifest, though no running or interrupted job
    /// owns them.
    pub fn is_lost(&self, names: Names) -> Result<bool> {
        // A job removes its folder only after it has committed.
        let lock = self.0.join(names.scratch()).join(JOB_LOCK);
        Ok(lock.object(String::new())?.is_none() && !self.has(names.revision)?)
    }

    /// Fails if a revision after `latest` has lost its manifest. Each has one key directory, so
    /// only those are listed.
    pub fn refuse_lost_after(&self, latest: u64) -> Result<()> {
        for name in self.0.join(INDEX).names_starting_with("keys-")? {
            let path = format!("{INDEX}/{name}");
            let names = Names::of(&path, |_| false).filter(|names| names.revision > latest);
            // A job that has given up since the listing has removed this file before its folder.
            if let Some(names) = names
                && self.is_lost(names)?
                && self.0.join(&path).object(String::new())?.is_some()
            {
                return Err(Error::BadData(format!(
                    "{} is missing, though the files of that revision are there; if the folder is \
                     being copied, wait for that, or else {}",
                    self.manifest(names.revision).place(),
                    recovery(latest + 1)
                )));
            }
        }
        Ok(())
    }

    /// The manifest of `revision`, or of the latest.
    pub fn read(&self, revision: Option<u64>) -> Result<Manifest> {
        let place = self.place();
        let revision = if revision.is_some() { revision } else { self.latest()? };
        let revision = revision.ok_or_else(|| unfinished(&place))?;
        let why = "was removed by feedline gc, or not restored";
        let removed = || Error::NotFound(format!("revision {revision} of {place} {why}"));
        self.read_if_kept(revision)?.ok_or_else(removed)
    }

    /// Makes `manifest` the latest revision, unless another writer has taken its number.
    pub fn commit(&self, manifest: &Manifest) -> Result<()> {
        let groups = manifest.column_groups.iter().map(|group| &*group.name);
        for name in groups.chain([INDEX, PARITY, OWN, ""]) {
            self.0.join(name).settle();
        }
        let text = manifest.to_text();
        self.manifest(manifest.revision).create(text.as_bytes())?;
        // A retried request cannot tell whose file it found.
        if self.text(manifest.revision)? != text {
            return Err(self.overtaken(manifest.revision));
        }
        self.0.join(REVISIONS).settle();
        self.0.join(OWN).settle();
        Ok(())
    }

    pub fn overtaken(&self, revision: u64) -> Error {
        Error::Source(format!(
            "another writer has committed revision {revision} of {} first, so nothing of this run \
             was kept; run it again",
            self.place()
        ))
    }

    /// Writes a tombstone for `revision`, unless it has a manifest.
    pub fn fill(&self, revision: u64) -> Result<()> {
        self.manifest(revision).create(Manifest::tombstone().as_bytes())
    }

    /// Writes `text` in place of a revision's manifest.
    pub fn replace(&self, revision: u64, text: &str) -> Result<()> {
        let mut upload = self.manifest(revision).upload(&self.0.join(REVISIONS))?;
        upload.add(text.as_bytes()).and_then(|()| upload.finish())?;
        self.0.join(REVISIONS).settle();
        Ok(())
    }
}
