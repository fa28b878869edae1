//! An uncommitted revision. Until its manifest is committed, no reader sees any of it.

use std::collections::HashSet;

use feedline_cache::JOB_LOCK;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Progress, Result, Sample, parallel};
use feedline_io::Address;
use feedline_io::packed::{Checksum, FileEntry, Folder, Manifest, Names, ShardEntry, ShardWriter};
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::home::{LocationSpec, PackedFolder, writers};
use super::input::{Input, InputSpec};
use super::partition::Planned;
use super::{parity, spill};
use crate::Cluster;
use crate::job::{Id, Job, Stage, random};
use crate::remote::{Handler, JobInputs, TaskSpec, as_text, from_text};

/// A shard's samples are fetched this many at a time.
const WINDOW_BYTES: u64 = 32 << 20;
const WINDOW_SAMPLES: usize = 1 << 16;

pub struct Draft<'a> {
    pub home: &'a PackedFolder,
    pub manifest: Manifest,
    pub job: Job,
    pub names: Names,
    /// A random number for this run of the job.
    pub run: u64,
    pub scratch: Address,
    /// How many shards this run has written.
    written: usize,
    is_committing: bool,
}

/// What a task runner needs to work on a draft.
#[derive(Serialize, Deserialize)]
pub struct DraftSpec {
    pub home: LocationSpec,
    /// The job's folder, relative to the dataset's.
    pub scratch: String,
    pub manifest: String,
}

impl<'a> Draft<'a> {
    /// Lets `change` build the revision after `manifest`, and commits it if that returns true. Returns
    /// the new manifest, and the number of tasks that an interrupted run had done.
    pub fn make(
        home: &'a PackedFolder,
        mut manifest: Manifest,
        (id, progress, cluster): (Id, &Progress, &Cluster),
        change: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Result<Option<(Manifest, u64)>> {
        let base = Some(&manifest).filter(|own| own.revision > 0);
        home.refuse_lost(&writers(&home.list(progress)?, base), manifest.revision)?;
        manifest.revision += 1;
        manifest.writer = Checksum(random());
        let names = Names::new(manifest.revision, id.hash);
        let run = manifest.writer.0;
        let scratch = home.folder.0.join(names.scratch());
        let mut job = Job::at(&scratch, id, progress)?;
        job.cluster = cluster.clone();
        let mut draft =
            Self { home, manifest, job, names, run, scratch, written: 0, is_committing: false };
        let made = draft
            .check_turn()
            .and_then(|()| cluster.check_sees(draft.scratch.join(JOB_LOCK).local()));
        let made = made.and_then(|()| change(&mut draft));
        let made = made.and_then(|is_changed| is_changed.then(|| draft.commit()).transpose());
        let is_worth_keeping = |error: &Error| {
            id.is_resumable && !matches!(error, Error::Argument(_) | Error::BadData(_))
        };
        let is_given_up = !draft.is_committing && !made.as_ref().is_err_and(is_worth_keeping);
        let made = match (draft.tidy(is_given_up), made) {
            (Some(winner), _) if winner.0 == run => Some(()),
            (Some(_), Err(_)) => return Err(home.folder.overtaken(names.revision)),
            (_, made) => made?,
        };
        Ok(made.map(|()| (draft.manifest, draft.job.resumed())))
    }

    pub fn spec(&self) -> DraftSpec {
        let manifest = as_text(&self.manifest);
        DraftSpec { home: self.home.spec.clone(), scratch: self.names.scratch(), manifest }
    }

    fn check_turn(&self) -> Result<()> {
        let folder = &self.home.folder;
        let revision = self.names.revision;
        if folder.has(revision)? { Err(folder.overtaken(revision)) } else { Ok(()) }
    }

    /// Removes what can no longer be of use, and returns the writer of the revision if there is one.
    /// What it fails to remove is left to `gc`.
    fn tidy(&self, is_given_up: bool) -> Option<Checksum> {
        let folder = &self.home.folder;
        let revision = self.names.revision;
        let committed = match folder.has(revision).ok()? {
            true => Some(folder.read(Some(revision)).ok()?),
            false => is_given_up.then_some(None)?,
        };
        let kept: HashSet<&str> =
            committed.iter().flat_map(Manifest::all_files).map(|file| &*file.path).collect();
        let is_over =
            |names: Names| names == self.names || committed.is_some() && names.revision == revision;
        let files = self.home.list(&Progress::default()).unwrap_or_default();
        let each = files.iter().zip(writers(&files, Some(&self.manifest).filter(|_| revision > 1)));
        let going =
            each.filter(|(file, names)| names.is_some_and(is_over) && !kept.contains(&*file.name));
        let _ = self.home.remove(&going.map(|(file, _)| file).collect::<Vec<_>>(), is_over);
        committed.map(|manifest| manifest.writer)
    }

    /// Writes each planned shard, from `input` or else from the spills.
    pub fn write(
        &mut self,
        plan: &[Planned<'_>],
        input: Option<&Input>,
    ) -> Result<Vec<ShardEntry>> {
        let stage =
            Stage::new("writing", "samples", plan.iter().map(|shard| shard.entries.len() as u64));
        let indices = plan
            .iter()
            .flat_map(|shard| shard.entries.iter().map(|entry| entry.index).chain([u64::MAX]));
        let inputs = indices.fold(hash_bytes(as_text(&self.manifest.columns).as_bytes()), combine);
        let input_spec = || input.map(|input| input.spec.clone());
        let remote = self.job.remote(|| WriteSpec { draft: self.spec(), input: input_spec() })?;
        let Self { home, scratch, manifest, job, .. } = &*self;
        let context = WriteContext { folder: &home.folder, scratch, manifest, job };
        let task = |number: usize| {
            let Planned { entries, partition } = &plan[number];
            let name = self.names.shard(self.written + number, self.run);
            let Some(remote) = &remote else {
                return context.write(name, *partition, entries, input);
            };
            let owned = entries.iter().copied().cloned().collect();
            remote.run(&(name, *partition, owned), entries.len() as u64)
        };
        let stage = Stage { inputs, is_remote: remote.is_some(), ..stage };
        let written = self.job.run(stage, input.map(|input| &input.dataset), task)?;
        self.written += plan.len();
        Ok(written.iter().map(|text| from_text(text)).collect())
    }

    fn commit(&mut self) -> Result<()> {
        parity::cover(&mut self.manifest, self.home, &self.job, self.names, self.run)?;
        let path = self.names.key_directory(self.run);
        let mut file = self.home.folder.0.join(&path).upload(&self.scratch)?;
        self.home.write_key_directory(&self.manifest, &mut file)?;
        self.manifest.key_directory = FileEntry::finishing(path, file)?;
        self.check_files()?;
        self.manifest.written =
            chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
        self.job.progress.check()?;
        self.is_committing = true;
        self.home.folder.commit(&self.manifest)
    }

    /// What an interrupted run wrote may have been deleted since.
    fn check_files(&self) -> Result<()> {
        let is_own = |file: &&FileEntry| Names::of(&file.path, |_| true) == Some(self.names);
        let own: Vec<_> = self.manifest.all_files().filter(is_own).collect();
        let check = |file: &&FileEntry| {
            let address = self.home.folder.0.join(&file.path);
            match address.object(String::new())? {
                Some(object) if object.size == file.bytes => Ok(()),
                _ => Err(Error::BadData(format!(
                    "{} was written and is gone or changed; run it again",
                    address.place()
                ))),
            }
        };
        parallel::map(&own, check).into_iter().collect()
    }
}

/// What a task needs to write shards.
struct WriteContext<'a> {
    pub folder: &'a Folder,
    pub scratch: &'a Address,
    pub manifest: &'a Manifest,
    pub job: &'a Job,
}

impl WriteContext<'_> {
    /// Writes one, from `input` or else from the spills, and returns its entry as text.
    pub fn write(
        &self,
        name: String,
        partition: Option<u64>,
        entries: &[&Entry],
        input: Option<&Input>,
    ) -> Result<String> {
        let mut writer = ShardWriter::new(self.manifest, self.folder, self.scratch, name)?;
        self.visit(entries, input, |entry, key, sample| {
            self.job.advance(1).and_then(|()| writer.push(key, sample, entry.weight, entry.value()))
        })?;
        Ok(as_text(&ShardEntry { partition, ..writer.finish()? }))
    }

    fn visit(
        &self,
        mut entries: &[&Entry],
        input: Option<&Input>,
        mut visit: impl FnMut(&Entry, String, Sample) -> Result<()>,
    ) -> Result<()> {
        let mut windows = std::iter::from_fn(|| {
            let mut bytes = 0;
            let fits = |entry: &&&Entry| {
                let has_room = bytes < WINDOW_BYTES;
                bytes += u64::from(entry.weight);
                has_room
            };
            let len = entries.iter().take(WINDOW_SAMPLES).take_while(fits).count();
            entries.split_off(..len).filter(|window| !window.is_empty())
        });
        let Some(input) = input else {
            return windows.try_for_each(|window| spill::read(self.scratch, window, &mut visit));
        };
        let pinned = windows.map(|window| {
            (window, input.dataset.storage().pin_each(window.iter().map(|entry| entry.index)))
        });
        let mut pinned = pinned.peekable();
        while let Some((window, _pins)) = pinned.next() {
            // The next window loads while this one is written.
            pinned.peek();
            for entry in window {
                let (key, sample) = input.sample(entry.index)?;
                input.check_unchanged(self.manifest, entry, &key, &sample)?;
                visit(entry, key, sample)?;
            }
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct WriteSpec {
    draft: DraftSpec,
    /// Without it, the samples are in the spill files.
    input: Option<InputSpec>,
}

impl TaskSpec for WriteSpec {
    const NAME: &'static str = "write";
    type Task = (String, Option<u64>, Vec<Entry>);
    type Output = String;

    fn prepare(self, inputs: &JobInputs) -> Result<Handler<Self::Task, Self::Output>> {
        let manifest = from_text(&self.draft.manifest);
        let home = self.draft.home.open()?;
        let scratch = home.folder.0.join(self.draft.scratch);
        let input = self.input.map(|input| input.open(inputs, &home, &manifest)).transpose()?;
        Ok(Box::new(move |(name, partition, entries), job| {
            let context =
                WriteContext { folder: &home.folder, scratch: &scratch, manifest: &manifest, job };
            context.write(name, partition, &Vec::from_iter(&entries), input.as_ref())
        }))
    }
}
