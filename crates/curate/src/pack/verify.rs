//! Checking every file of a revision against its manifest, and restoring the damaged ones.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use feedline_core::seed::combine;
use feedline_core::{Error, Progress, Result, ensure, parallel};
use feedline_io::packed::{FileEntry, Folder, JOBS, Manifest, OWN, manifest_path};
use feedline_io::{Address, Mirror, StorageOptions, Upload};
use serde::{Deserialize, Serialize};

use super::home::{LocationSpec, PackedFolder, writers};
use super::parity::{Group, Joined, members};
use crate::Cluster;
use crate::job::{Id, Job, Stage};
use crate::remote::{Handler, JobInputs, TaskSpec};

const PIECE: u64 = 4 << 20;

/// The options of [`verify`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// By default the latest.
    pub revision: Option<u64>,
    /// Whether damaged files are restored.
    pub repair: bool,
    /// Copies to take them from. Parity serves for what those lack.
    pub mirrors: Vec<Mirror>,
    /// Credentials and settings for the dataset's store.
    pub storage: StorageOptions,
    /// Shows how far the job is, and can cancel it.
    pub progress: Progress,
    #[doc(hidden)]
    pub cluster: Cluster,
}

/// A file that is not as it was written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// From the dataset's folder.
    pub path: String,
    /// What is wrong with it.
    pub problem: String,
    /// What it has been restored from: `parity`, `shards`, or a mirror's place.
    pub repaired_from: Option<String>,
}

/// The result of [`verify`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct VerifyReport {
    /// The dataset's folder.
    pub path: String,
    /// The revision that was checked.
    pub revision: u64,
    /// Its files.
    pub files: usize,
    /// Their bytes.
    pub bytes: u64,
    /// Whether all are as they were written, now.
    pub ok: bool,
    /// Those that were not.
    pub damaged: Vec<Damage>,
    /// The tasks that an interrupted run had done.
    pub resumed_tasks: u64,
}

/// Passes all bytes of `files` to `sink`. Fails if one is damaged.
fn stream(files: &mut Joined<'_>, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    loop {
        match files.next(PIECE)?.as_ref() {
            [] => return Ok(()),
            bytes => sink(bytes)?,
        }
    }
}

/// What is wrong with `file`, if anything is.
pub fn problem(folder: &Folder, file: &FileEntry, job: &Job) -> Result<Option<String>> {
    let mut file = Joined::new(folder, [file]);
    let read = stream(&mut file, |bytes| job.advance(bytes.len() as u64));
    if file.damage.is_some() { Ok(file.damage) } else { read.map(|()| None) }
}

#[derive(Serialize, Deserialize)]
pub struct VerifySpec(LocationSpec);

impl TaskSpec for VerifySpec {
    const NAME: &'static str = "verify";
    type Task = FileEntry;
    type Output = Option<String>;

    fn prepare(self, _: &JobInputs) -> Result<Handler<Self::Task, Self::Output>> {
        let folder = self.0.open()?.folder;
        Ok(Box::new(move |file, job| problem(&folder, &file, job)))
    }
}

/// Reads every file of the packed dataset at `path`, and compares it with the manifest.
pub fn verify(path: impl AsRef<Path>, options: &VerifyOptions) -> Result<VerifyReport> {
    ensure(options.repair || options.mirrors.is_empty(), || {
        "mirrors are only used to repair; verify each by its own path".into()
    })?;
    let home = PackedFolder::new(path.as_ref(), &options.storage)?;
    let mirror = |own: &Mirror| {
        Ok(PackedFolder::new(&own.place, own.storage.as_ref().unwrap_or(&options.storage))?.folder)
    };
    let mirrors = options.mirrors.iter().map(mirror).collect::<Result<Vec<_>>>()?;
    let (manifest, manifest_damage) = manifest(&home.folder, &mirrors, options.revision)?;
    let folder = &home.folder;
    let files = manifest.all_files().collect::<Vec<_>>();
    let stamp = |file: &&FileEntry| {
        Ok(folder.0.join(&file.path).object(String::new())?.map_or(Some(0), |own| own.version()))
    };
    let stamps = parallel::map(&files, stamp).into_iter().collect::<Result<Vec<_>>>()?;
    let version =
        stamps.into_iter().try_fold(manifest.writer.0, |hash, stamp| Some(combine(hash, stamp?)));
    options.cluster.check_sees(folder.0.join(OWN).local().filter(|path| path.exists()))?;
    let mut job = Job::in_cache(Id::new(version, ("verify", folder.place())), &options.progress)?;
    job.cluster = options.cluster.clone();
    let remote = job.remote(|| VerifySpec(home.spec.clone()))?;
    let check = |number: usize| match &remote {
        Some(remote) => remote.run(files[number], files[number].bytes),
        None => problem(folder, files[number], &job),
    };
    let stage = Stage::new("checking", "bytes", files.iter().map(|file| file.bytes));
    let stage = Stage { is_remote: remote.is_some(), ..stage };
    let problems = files.iter().zip(job.run(stage, None, check)?);
    let damage =
        |path: &String, problem| Damage { path: path.clone(), problem, repaired_from: None };
    let mut damaged: Vec<_> =
        problems.filter_map(|(file, problem)| Some(damage(&file.path, problem?))).collect();
    let resumed_tasks = job.finish();
    if options.repair {
        let drafts = folder.0.join(JOBS);
        let job = Job::without_journal(&options.progress)?;
        let lost = damaged.iter().map(|own| own.path.clone()).collect();
        let repaired = BTreeMap::new();
        let mut repair = Repair { home: &home, manifest: &manifest, drafts, job, lost, repaired };
        repair.copy(&mirrors).and_then(|()| repair.rebuild()).and_then(|()| repair.derive())?;
        damaged.iter_mut().for_each(|own| own.repaired_from = repair.repaired.remove(&own.path));
    }
    // It comes last, so that a lost copy is not opened before it is whole again.
    if let Some(damage) = manifest_damage {
        folder.replace(manifest.revision, &manifest.to_text())?;
        for earlier in 1..manifest.revision {
            folder.fill(earlier)?;
        }
        damaged.push(damage);
    }
    if options.revision.is_none() && folder.0.can_list() {
        let writers = writers(&home.list(&options.progress)?, Some(&manifest));
        let lost = home.lost_revision(&writers, manifest.revision)?;
        damaged.extend(lost.map(|revision| {
            damage(&manifest_path(revision), "it is missing, though its shards are there".into())
        }));
    }
    Ok(VerifyReport {
        path: folder.place(),
        revision: manifest.revision,
        files: files.len(),
        bytes: files.iter().map(|file| file.bytes).sum(),
        ok: damaged.iter().all(|own| own.repaired_from.is_some()),
        damaged,
        resumed_tasks,
    })
}

/// A mirror of the same dataset may have a revision whose manifest this copy has lost.
fn latest(folder: &Folder, mirrors: &[Folder]) -> Result<Option<u64>> {
    let Ok(own) = folder.read(None) else { return folder.latest() };
    let theirs = mirrors.iter().filter_map(|mirror| mirror.read(None).ok());
    let later = theirs.filter(|other| other.dataset == own.dataset).map(|other| other.revision);
    Ok(later.chain([own.revision]).max())
}

/// The manifest and, if it comes from a mirror, what is wrong with the dataset's own.
fn manifest(
    folder: &Folder,
    mirrors: &[Folder],
    revision: Option<u64>,
) -> Result<(Manifest, Option<Damage>)> {
    let revision = revision.map_or_else(|| latest(folder, mirrors), |given| Ok(Some(given)))?;
    let is_lost = |error: &Error| match (error, revision) {
        (Error::NotFound(_), Some(revision)) => folder.has(revision).is_ok_and(|has| !has),
        (error, _) => matches!(error, Error::NotFound(_) | Error::BadData(_)),
    };
    let error = match folder.read(revision) {
        Err(error) if is_lost(&error) => error,
        read => return Ok((read?, None)),
    };
    let found = mirrors.iter().find_map(|mirror| Some((mirror, mirror.read(revision).ok()?)));
    let (mirror, manifest) = found.ok_or(error.clone())?;
    let problem =
        if matches!(error, Error::BadData(_)) { "it is damaged" } else { "it is missing" };
    let path = manifest_path(manifest.revision);
    let damage = Damage { path, problem: problem.into(), repaired_from: Some(mirror.place()) };
    Ok((manifest, Some(damage)))
}

struct Repair<'a> {
    home: &'a PackedFolder,
    manifest: &'a Manifest,
    drafts: Address,
    job: Job,
    lost: HashSet<String>,
    /// What each file that is no longer lost came from.
    repaired: BTreeMap<String, String>,
}

/// Puts `upload` in its place only if it is `file` to the byte, and then gives its path.
fn finish_as(file: &FileEntry, upload: Upload) -> Result<Option<String>> {
    let is_right = (upload.bytes(), upload.checksum()) == (file.bytes, file.xxh3.0);
    is_right.then(|| upload.finish().map(|()| file.path.clone())).transpose()
}

impl Repair<'_> {
    fn note(&mut self, paths: impl IntoIterator<Item = String>, source: &str) {
        for path in paths {
            self.lost.remove(&path);
            self.repaired.insert(path, source.into());
        }
    }

    fn copy(&mut self, mirrors: &[Folder]) -> Result<()> {
        for mirror in mirrors {
            let files: Vec<_> =
                self.manifest.all_files().filter(|file| self.lost.contains(&file.path)).collect();
            let task = |number: usize| {
                let mut upload =
                    self.home.folder.0.join(&files[number].path).upload(&self.drafts)?;
                let mut written = Ok(());
                // A mirror that fails is passed over, but a failure to write ends the repair.
                let _ = stream(&mut Joined::new(mirror, [files[number]]), |bytes| {
                    written = self.job.advance(bytes.len() as u64).and_then(|()| upload.add(bytes));
                    written.clone()
                });
                written.and_then(|()| finish_as(files[number], upload))
            };
            let stage = Stage::new("copying", "bytes", files.iter().map(|file| file.bytes));
            let copied = self.job.run(stage, None, task)?;
            self.note(copied.into_iter().flatten(), &mirror.place());
        }
        Ok(())
    }

    /// Runs `repair` on each parity group.
    fn each_group(
        &mut self,
        source: &str,
        repair: impl Fn(&Group<'_>, &[FileEntry], &HashSet<String>) -> Result<Vec<String>> + Sync,
    ) -> Result<()> {
        let groups = &self.manifest.parity_groups;
        let task = |number: usize| {
            let shards = members(self.manifest, &groups[number]);
            let group =
                Group { folder: &self.home.folder, drafts: &self.drafts, job: &self.job, shards };
            repair(&group, &groups[number].files, &self.lost)
                .and_then(|paths| self.job.advance(1).map(|()| paths))
        };
        let stage = Stage::new("rebuilding", "groups", vec![1; groups.len()]);
        let repaired = self.job.run(stage, None, task)?;
        self.note(repaired.concat(), source);
        Ok(())
    }

    fn rebuild(&mut self) -> Result<()> {
        self.each_group("parity", |group, parity, lost| {
            let rebuilt = group.rebuild(parity, lost)?.into_iter();
            rebuilt.filter_map(|(file, upload)| finish_as(file, upload).transpose()).collect()
        })
    }

    /// Makes the files that follow from the shards.
    fn derive(&mut self) -> Result<()> {
        self.each_group("shards", |group, parity, lost| {
            let is_lost = |file: &FileEntry| lost.contains(&file.path);
            if !parity.iter().any(is_lost)
                || group.shards.iter().flat_map(|shard| shard.all_files()).any(is_lost)
            {
                return Ok(Vec::new());
            }
            let uploads =
                group.encode(&parity.iter().map(|file| file.path.clone()).collect::<Vec<_>>())?;
            let wanted = parity.iter().zip(uploads).filter(|(file, _)| is_lost(file));
            wanted.filter_map(|(file, upload)| finish_as(file, upload).transpose()).collect()
        })?;
        let Manifest { key_directory, shards, .. } = self.manifest;
        if self.lost.contains(&key_directory.path)
            && shards.iter().all(|shard| !self.lost.contains(&shard.index.path))
        {
            let mut upload = self.home.folder.0.join(&key_directory.path).upload(&self.drafts)?;
            self.home.write_key_directory(self.manifest, &mut upload)?;
            self.note(finish_as(key_directory, upload)?, "shards");
        }
        Ok(())
    }
}
