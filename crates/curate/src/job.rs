//! A job: stages of independent tasks, whose results a journal keeps until the job is done.
//!
//! A task is a function of its number. It writes its files whole, and returns a small result. The same
//! job, started again, takes the results that are in the journal and runs only the other tasks.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use feedline_cache::{JOB_LOCK, JOB_MAGIC, is_job_folder};
use feedline_core::machine::workers as worker_count;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Fault, Progress, Result, cache_folder, parallel};
use feedline_dataset::Dataset;
use feedline_io::{Address, Object, Stores};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::executor::Cluster;

/// It is part of every job's id, so no journal is read by another version.
const VERSION: &str = concat!("1 ", env!("CARGO_PKG_VERSION"));
/// A journal in the user's cache is removed after this.
pub const MAX_JOURNAL_AGE: Duration = Duration::from_secs(14 * 24 * 3600);
/// A compressed stream of this many bytes is worth a warning, if task runners must each decode it.
const LONG_STREAM: u64 = 32 << 20;

/// Identifies a job.
#[derive(Clone, Copy)]
pub struct Id {
    pub hash: u64,
    /// Whether another run would have the same, and so could resume this one.
    pub is_resumable: bool,
}

impl Id {
    /// `input` is a hash of the data, unless a change of that could go unseen.
    pub fn new(input: Option<u64>, settings: impl std::fmt::Debug) -> Self {
        let settings = hash_bytes(format!("{VERSION} {settings:?}").as_bytes());
        let hash = combine(settings, input.unwrap_or_else(random));
        Self { hash, is_resumable: input.is_some() }
    }
}

pub fn random() -> u64 {
    // A forked child inherits the hasher's keys, so they are not enough.
    RandomState::new().hash_one((SystemTime::now(), std::process::id()))
}

pub struct Stage {
    /// It names the tasks in the journal too, together with the stage's place in the job.
    pub name: &'static str,
    pub unit: &'static str,
    /// How many units each task has.
    pub amounts: Vec<u64>,
    /// A hash of what the tasks take from earlier stages, if two runs could differ in that.
    pub inputs: u64,
    /// Whether its tasks only send their work to another machine, and wait.
    pub is_remote: bool,
}

impl Stage {
    pub fn new(
        name: &'static str,
        unit: &'static str,
        amounts: impl IntoIterator<Item = u64>,
    ) -> Self {
        Self { name, unit, amounts: amounts.into_iter().collect(), inputs: 0, is_remote: false }
    }
}

#[derive(Default)]
pub struct Job {
    journal: Option<Address>,
    /// Whether the work is worth nothing if the journal cannot be written.
    needs_journal: bool,
    done: HashSet<String>,
    stages: AtomicU64,
    resumed: AtomicU64,
    pub threads: usize,
    pub progress: Progress,
    pub cluster: Cluster,
    _lock: Option<File>,
}

/// Whether a process on this machine is at work in `folder`.
pub fn is_running(folder: &Path) -> bool {
    feedline_sys::open_regular(&folder.join(JOB_LOCK))
        .is_ok_and(|(file, _)| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
}

/// The file at `address`, which the job itself has written.
pub fn own_file(address: &Address) -> Result<Object> {
    let missing =
        || Error::Source(format!("{} has been removed while the job needs it", address.place()));
    address.object(String::new())?.ok_or_else(missing)
}

pub fn unreadable(object: &Object) -> impl Fn(Fault) -> Error {
    move |fault| Error::Source(format!("{}: {}", object.place(), fault.reason()))
}

impl Job {
    /// A job that cannot be resumed.
    pub fn without_journal(progress: &Progress) -> Result<Self> {
        let threads = worker_count(None)?.max(1);
        Ok(Self { threads, progress: progress.clone(), ..Self::default() })
    }

    /// A job whose journal and scratch files are in `folder`, which it owns.
    pub fn at(folder: &Address, id: Id, progress: &Progress) -> Result<Self> {
        let mut job = Self::without_journal(progress)?;
        if let Some(path) = folder.local() {
            let unwritable =
                |error| Error::Source(format!("cannot write {}: {error}", folder.place()));
            fs::create_dir_all(path).map_err(unwritable)?;
            let file =
                File::options().write(true).create(true).truncate(false).open(path.join(JOB_LOCK));
            let file = file.map_err(unwritable)?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                let problem =
                    format!("another writer is doing this very job now, in {}", folder.place());
                return Err(Error::Source(problem));
            }
            file.write_all_at(JOB_MAGIC, 0).map_err(unwritable)?;
            job._lock = Some(file);
        } else {
            folder.join(JOB_LOCK).jot(JOB_MAGIC)?;
            // Half of them wait for the store.
            job.threads *= 2;
        }
        if id.is_resumable {
            job.done = folder.list(0, progress)?.into_iter().map(|file| file.name).collect();
            job.journal = Some(folder.clone());
            job.needs_journal = true;
        }
        Ok(job)
    }

    /// A job that writes nothing but its journal, into the user's cache folder if it can.
    pub fn in_cache(id: Id, progress: &Progress) -> Result<Self> {
        let start = || {
            let all = cache_folder("jobs").ok().filter(|_| id.is_resumable)?;
            sweep(&all, "", MAX_JOURNAL_AGE);
            let folder = Stores::default().address(&all.join(format!("{:016x}", id.hash))).ok()?;
            Some(Self { needs_journal: false, ..Self::at(&folder, id, progress).ok()? })
        };
        start().map_or_else(|| Self::without_journal(progress), Ok)
    }

    /// Removes the journal, and returns how many tasks an earlier run had done.
    pub fn finish(self) -> u64 {
        let _ = self.journal.as_ref().map(Address::remove_folder);
        self.resumed()
    }

    pub fn resumed(&self) -> u64 {
        self.resumed.load(Relaxed)
    }

    /// Counts `amount` units of the stage as done, and fails if the job was cancelled.
    pub fn advance(&self, amount: u64) -> Result<()> {
        self.progress.count_samples(amount);
        self.progress.check()
    }

    /// The result of each task.
    pub fn run<T: Serialize + DeserializeOwned + Send>(
        &self,
        stage: Stage,
        host: Option<&Dataset>,
        task: impl Fn(usize) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut results = Vec::new();
        self.drive(stage, host, |_| (), |number, ()| task(number), |result| results.push(result))?;
        Ok(results)
    }

    /// Runs a task on each partition of `dataset`, and passes the results to `merge` in order.
    ///
    /// If the job has a cluster, the tasks must submit their work to it.
    pub fn scan<T: Serialize + DeserializeOwned + Send>(
        &self,
        name: &'static str,
        dataset: &Dataset,
        task: impl Fn(usize, &[u64]) -> Result<T> + Sync,
        merge: impl FnMut(T) + Send,
    ) -> Result<()> {
        let partitions = dataset.storage().scan_partitions();
        let is_remote = self.cluster.0.is_some();
        if let Some(executor) = &self.cluster.0
            && dataset.storage().profile().longest_run > LONG_STREAM
        {
            executor.warn(
                "each worker must decode a compressed stream from its start, so one machine may be quicker",
            );
        }
        let stage = Stage { is_remote, ..Stage::new(name, "samples", partitions.sizes()) };
        // A compressed stream is only read once if its parts are asked for in order.
        let pin = |number| {
            let indices = partitions.indices(number);
            ((!is_remote).then(|| dataset.storage().pin_each(indices.iter().copied())), indices)
        };
        self.drive(stage, Some(dataset), pin, |at, (_pins, indices)| task(at, &indices), merge)
    }

    fn recall<T: DeserializeOwned>(&self, entry: &str) -> Option<T> {
        let bytes = self.journal.as_ref()?.join(entry).read_whole().ok()?;
        let (body, hash) = bytes.split_last_chunk::<8>()?;
        postcard::from_bytes(Some(body).filter(|body| hash_bytes(body).to_le_bytes() == *hash)?)
            .ok()
    }

    fn record(&self, entry: &str, result: &impl Serialize) -> Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        let mut bytes = postcard::to_stdvec(result).expect("a task's result is plain data");
        bytes.extend(hash_bytes(&bytes).to_le_bytes());
        let written = journal.join(entry).jot(&bytes);
        if self.needs_journal { written } else { Ok(()) }
    }

    /// `claim` is called for one task at a time, in order. Of several errors, the first task's counts.
    fn drive<C, T: Serialize + DeserializeOwned + Send>(
        &self,
        Stage { name, unit, amounts, inputs, is_remote }: Stage,
        host: Option<&Dataset>,
        claim: impl Fn(usize) -> C + Sync,
        task: impl Fn(usize, C) -> Result<T> + Sync,
        mut merge: impl FnMut(T) + Send,
    ) -> Result<()> {
        self.progress.begin(name, unit, amounts.iter().sum());
        let position = self.stages.fetch_add(1, Relaxed);
        let claimed = |number| {
            let entry = format!("{position}-{name}-{inputs:x}-{number}.done");
            (number, (!self.done.contains(&entry)).then(|| claim(number)), entry)
        };
        let work = |(number, claimed, entry): (usize, Option<C>, String)| {
            if let Some(result) = claimed.is_none().then(|| self.recall(&entry)).flatten() {
                self.resumed.fetch_add(1, Relaxed);
                return self.advance(amounts[number]).map(|()| result);
            }
            let result = task(number, claimed.unwrap_or_else(|| claim(number)))?;
            self.record(&entry, &result).map(|()| result)
        };
        let executor = self.cluster.0.as_ref().filter(|_| is_remote);
        let threads = executor.map_or(self.threads, |executor| executor.concurrency());
        let hosted = |drain: &mut (dyn FnMut() + Send)| match host {
            Some(dataset) => dataset.pipeline.host_thread(drain),
            None => drain(),
        };
        let mut merged = 0;
        let collect = |result| {
            merge(result);
            merged += 1;
        };
        let tasks = (0..amounts.len()).map(claimed);
        parallel::try_for_each_ordered(threads.min(amounts.len()), &hosted, tasks, work, collect)?;
        // A host that is shutting down does not run its work.
        (merged == amounts.len())
            .then_some(())
            .ok_or_else(|| Error::Stopped("the work was cut off".into()))
    }
}

/// Removes the jobs' folders in `parent` that start with `prefix`, and have been idle for `idle`.
pub fn sweep(parent: &Path, prefix: &str, idle: Duration) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let modified = entry.metadata().and_then(|metadata| metadata.modified());
        let age = modified.ok().and_then(|time| time.elapsed().ok());
        let is_job =
            entry.file_name().to_string_lossy().starts_with(prefix) && is_job_folder(&entry.path());
        if is_job && age.is_some_and(|age| age >= idle) && !is_running(&entry.path()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
