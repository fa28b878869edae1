//! A revision in the making. Until its manifest is committed, no reader sees any of it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use feedline_core::{Error, Progress, Result, Sample};
use feedline_engine::Dataset;
use feedline_io::packed::{
    Checksum, FileEntry, Folder, Index, JOBS, Manifest, Names, OWN, Packed, ShardEntry,
    ShardWriter, directory,
};
use feedline_io::{Address, Object, Places, Replicas, StorageOptions, Stores, Upload, parallel};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::partition::Planned;
use super::survey::{Entry, Input};
use super::{parity, spill};
use crate::job::{Id, Job, Stage, random};

/// A shard's samples are fetched so many at a time.
const WINDOW_BYTES: u64 = 32 << 20;
const WINDOW_SAMPLES: usize = 1 << 16;

/// A packed dataset's folder, with the means to read it.
pub struct Home {
    pub folder: Folder,
    stores: Arc<Stores>,
    replicas: Arc<Replicas>,
}

impl Home {
    pub fn new(path: &Path, storage: &StorageOptions) -> Result<Self> {
        let stores = Stores::new(storage.clone());
        let folder = Folder(stores.address(path)?);
        let replicas = Places::new(path, &stores, &[])?.replicas(vec![folder.0.clone()])?;
        Ok(Self { folder, stores, replicas })
    }

    /// All files but the hidden ones.
    pub fn list(&self, progress: &Progress) -> Result<Vec<Object>> {
        match self.folder.0.local().is_some_and(|path| !path.exists()) {
            true => Ok(Vec::new()),
            false => self.folder.0.list(usize::MAX, progress),
        }
    }

    /// The samples of the shards with the rising `numbers`.
    pub fn dataset(&self, manifest: &Manifest, numbers: &[usize]) -> Result<Dataset> {
        let source = Packed::new(
            manifest.clone(),
            numbers,
            None,
            (&self.replicas, &self.stores),
            Vec::new(),
        );
        Dataset::from_source(Arc::new(source?))
    }

    /// What `read` takes from the index of each of `shards`.
    pub fn indexes<'a, T: Send>(
        &self,
        shards: impl IntoIterator<Item = &'a ShardEntry>,
        read: impl Fn(Index) -> Result<T, feedline_core::Fault> + Sync,
    ) -> Result<Vec<T>> {
        let shards: Vec<_> = shards.into_iter().collect();
        let each = parallel::map(&shards, |shard| read(Index::new(&self.replicas, shard)));
        let failed = |fault: feedline_core::Fault| {
            Error::BadData(format!("{}: {}", self.folder.place(), fault.reason()))
        };
        each.into_iter().collect::<Result<_, _>>().map_err(failed)
    }

    pub fn write_key_directory(&self, manifest: &Manifest, file: &mut Upload) -> Result<()> {
        let hashes = self.indexes(&manifest.shards, |index| index.hashes())?;
        directory::write(hashes.into_iter().flatten(), file)
    }

    /// Removes the `files` that Feedline wrote, and whose job is `finished` with them.
    pub fn remove(&self, files: &[Object], finished: impl Fn(Names) -> bool) -> Result<()> {
        let goes = |file: &&Object| Names::of(&file.name).is_some_and(&finished);
        let files: Vec<_> = files.iter().filter(goes).collect();
        parallel::map(&files, |file| file.address.remove()).into_iter().collect::<Result<()>>()?;
        // On a disk, a job's folder also has the hidden files that it did not finish.
        let Some(root) = self.folder.0.local() else { return Ok(()) };
        for job in root.join(JOBS).read_dir().into_iter().flatten().flatten() {
            let name = format!("{JOBS}/{}", job.file_name().to_string_lossy());
            if Names::of(&name).is_some_and(&finished) {
                self.folder.0.join(name).remove_folder()?;
            }
        }
        for name in [JOBS, &format!("{OWN}/index"), OWN] {
            let _ = std::fs::remove_dir(root.join(name));
        }
        Ok(())
    }
}

pub struct Draft<'a> {
    pub home: &'a Home,
    pub manifest: Manifest,
    pub job: Job,
    pub names: Names,
    pub scratch: Address,
    shards_written: usize,
    is_committing: bool,
}

/// A result in a journal's form, for types that leave fields out of their JSON.
pub fn as_text(result: &impl Serialize) -> String {
    serde_json::json!(result).to_string()
}

pub fn from_text<T: DeserializeOwned>(text: &str) -> T {
    serde_json::from_str(text).expect("it is read as it was written")
}

impl<'a> Draft<'a> {
    /// Has `change` make the revision after `manifest`, and commits that unless it gives `None`.
    pub fn make<T>(
        home: &'a Home,
        mut manifest: Manifest,
        (id, progress): (Id, &Progress),
        change: impl FnOnce(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<(T, Manifest, u64)>> {
        manifest.revision += 1;
        let names = Names { revision: manifest.revision, job: id.hash };
        let scratch = home.folder.0.join(names.scratch());
        let job = Job::at(&scratch, id, progress)?;
        let mut draft =
            Self { home, manifest, job, names, scratch, shards_written: 0, is_committing: false };
        let made = draft.check_turn().and_then(|()| change(&mut draft));
        let made = made.and_then(|made| made.map(|made| draft.commit().map(|()| made)).transpose());
        let is_worth_keeping = |error: &Error| {
            id.is_lasting && !matches!(error, Error::Argument(_) | Error::BadData(_))
        };
        let is_given_up = !draft.is_committing && !made.as_ref().is_err_and(is_worth_keeping);
        match (draft.tidy(is_given_up), made) {
            (Some(winner), Err(_)) if winner != draft.manifest.writer => {
                Err(home.folder.overtaken(names.revision))
            }
            (_, made) => Ok(made?.map(|made| (made, draft.manifest, draft.job.resumed()))),
        }
    }

    fn check_turn(&self) -> Result<()> {
        let (folder, revision) = (&self.home.folder, self.names.revision);
        if folder.has(revision)? { Err(folder.overtaken(revision)) } else { Ok(()) }
    }

    /// Removes what can no longer be of use, and gives the writer of the revision if there is one.
    /// What it fails to remove is left to `gc`.
    fn tidy(&self, is_given_up: bool) -> Option<Checksum> {
        let (folder, revision) = (&self.home.folder, self.names.revision);
        let committed = match folder.has(revision).ok()? {
            true => Some(folder.read(Some(revision)).ok()?),
            false => is_given_up.then_some(None)?,
        };
        let kept: HashSet<&str> =
            committed.iter().flat_map(Manifest::all_files).map(|file| &*file.path).collect();
        let mut files = self.home.list(&Progress::default()).unwrap_or_default();
        files.retain(|file| !kept.contains(&*file.name));
        let is_over = |names: Names| {
            names.is(self.names) || committed.is_some() && names.revision == revision
        };
        let _ = self.home.remove(&files, is_over);
        committed.map(|manifest| manifest.writer)
    }

    /// The folder for the samples that the next shards are written from.
    pub fn spills(&self) -> Address {
        self.scratch.join(format!("spills-{}", self.shards_written))
    }

    /// Writes each planned shard, from `input` or else from the spills.
    pub fn write(
        &mut self,
        plan: &[Planned<'_>],
        input: Option<&Input>,
    ) -> Result<Vec<ShardEntry>> {
        let amounts = plan.iter().map(|shard| shard.entries.len() as u64).collect();
        let stage = Stage { name: "writing", unit: "samples", amounts };
        let task = |number: usize| {
            let name = self.names.shard(self.shards_written + number);
            let mut writer =
                ShardWriter::new(&self.manifest, &self.home.folder, &self.scratch, name)?;
            self.visit(&plan[number].entries, input, |entry, key, sample| {
                self.job
                    .step(1)
                    .and_then(|()| writer.push(key, sample, entry.weight, entry.value()))
            })?;
            Ok(as_text(&ShardEntry { partition: plan[number].partition, ..writer.finish()? }))
        };
        let written = self.job.run(stage, input.map(|input| &input.dataset), task)?;
        self.shards_written += plan.len();
        Ok(written.iter().map(|text| from_text(text)).collect())
    }

    fn visit(
        &self,
        mut entries: &[&Entry],
        input: Option<&Input>,
        mut visit: impl FnMut(&Entry, String, Sample) -> Result<()>,
    ) -> Result<()> {
        let mut windows = std::iter::from_fn(|| {
            let mut bytes = 0;
            let fits = |entry: &&&Entry| (bytes < WINDOW_BYTES, bytes += u64::from(entry.weight)).0;
            let len = entries.iter().take(WINDOW_SAMPLES).take_while(fits).count();
            entries.split_off(..len).filter(|window| !window.is_empty())
        });
        let Some(input) = input else {
            return windows.try_for_each(|window| spill::read(&self.spills(), window, &mut visit));
        };
        let held = windows.map(|window| {
            (window, input.dataset.hold_each(window.iter().map(|entry| entry.index)))
        });
        let mut held = held.peekable();
        while let Some((window, _held)) = held.next() {
            // The next window loads while this one is written.
            held.peek();
            for entry in window {
                let (key, sample) = input.sample(entry.index)?;
                input.check_unchanged(&self.manifest, entry, &key, &sample)?;
                visit(entry, key, sample)?;
            }
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        parity::cover(self)?;
        let path = self.names.key_directory();
        let mut file = self.home.folder.0.join(&path).upload(&self.scratch)?;
        self.home.write_key_directory(&self.manifest, &mut file)?;
        self.manifest.key_directory = FileEntry::finishing(path, file)?;
        self.check_files()?;
        self.manifest.written =
            chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true);
        self.manifest.writer = Checksum(random());
        self.job.progress.check()?;
        self.is_committing = true;
        self.home.folder.commit(&self.manifest)
    }

    /// What an interrupted run wrote may have been deleted since.
    fn check_files(&self) -> Result<()> {
        let is_own =
            |file: &&FileEntry| Names::of(&file.path).is_some_and(|names| names.is(self.names));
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
