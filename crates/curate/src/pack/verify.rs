//! Checking every file of a revision against its manifest, and making the damaged ones again.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use feedline_core::seed::combine;
use feedline_core::{Error, Progress, Result, ensure};
use feedline_io::packed::{FileEntry, Folder, JOBS, Manifest, OWN, manifest_path};
use feedline_io::{Address, Mirror, StorageOptions, Upload, parallel};
use serde::Serialize;

use super::errands::Checking;
use super::home::{Home, writers};
use super::parity::{Group, Joined, members};
use crate::errand::Elsewhere;
use crate::job::{Id, Job, Stage};

const PIECE: u64 = 4 << 20;

/// What [`verify`] is to do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// By default the latest.
    pub revision: Option<u64>,
    /// Whether damaged files are made again.
    pub repair: bool,
    /// Copies to take them from. Parity serves for what those lack.
    pub mirrors: Vec<Mirror>,
    /// Credentials and settings for the dataset's store.
    pub storage: StorageOptions,
    /// Shows how far the job is, and can end it.
    pub progress: Progress,
    #[doc(hidden)]
    pub elsewhere: Elsewhere,
}

/// A file that is not as it was written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// From the dataset's folder.
    pub path: String,
    /// What is wrong with it.
    pub problem: String,
    /// What it has been made again from: `parity`, `shards`, or a mirror's place.
    pub repaired_from: Option<String>,
}

/// What [`verify`] has found.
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

/// Gives `sink` all of `file` in `folder`, and fails unless it is sound.
fn stream(
    folder: &Folder,
    file: &FileEntry,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut joined = Joined::new(folder, [file]);
    loop {
        match joined.next(PIECE)?.as_ref() {
            [] => return Ok(()),
            bytes => sink(bytes)?,
        }
    }
}

/// What is wrong with `file`, if anything is.
pub fn problem(folder: &Folder, file: &FileEntry, job: &Job) -> Result<Option<String>> {
    match stream(folder, file, |bytes| job.step(bytes.len() as u64)) {
        Err(Error::BadData(why)) => {
            let place = folder.0.join(&file.path).place();
            Ok(Some(format!("it{}", why.trim_start_matches(&place))))
        }
        // A bad sector is damage too, but a store that is down says nothing of its files.
        Err(Error::Source(why)) if why.contains("Input/output error") => {
            Ok(Some("it cannot be read".into()))
        }
        checked => checked.map(|()| None),
    }
}

/// Reads every file of the packed dataset at `path`, and compares it with the manifest.
pub fn verify(path: impl AsRef<Path>, options: &VerifyOptions) -> Result<VerifyReport> {
    ensure(options.repair || options.mirrors.is_empty(), || {
        "mirrors are only used to repair; verify each by its own path".into()
    })?;
    let home = Home::new(path.as_ref(), &options.storage)?;
    let mirror = |own: &Mirror| {
        Ok(Home::new(&own.place, own.storage.as_ref().unwrap_or(&options.storage))?.folder)
    };
    let mirrors = options.mirrors.iter().map(mirror).collect::<Result<Vec<_>>>()?;
    let (manifest, borrowed) = manifest(&home.folder, &mirrors, options.revision)?;
    let folder = &home.folder;
    let files = manifest.all_files().collect::<Vec<_>>();
    let stamp = |file: &&FileEntry| {
        Ok(folder.0.join(&file.path).object(String::new())?.map_or(Some(0), |own| own.version()))
    };
    let stamps = parallel::map(&files, stamp).into_iter().collect::<Result<Vec<_>>>()?;
    let version =
        stamps.into_iter().try_fold(manifest.writer.0, |hash, stamp| Some(combine(hash, stamp?)));
    options.elsewhere.check_sees(folder.0.join(OWN).local().filter(|path| path.exists()))?;
    let mut job = Job::in_cache(Id::new(version, ("verify", folder.place())), &options.progress)?;
    job.elsewhere = options.elsewhere.clone();
    let courier = job.courier(|| Checking(home.whereabouts.clone()))?;
    let check = |number: usize| match &courier {
        Some(courier) => courier.run(files[number], files[number].bytes),
        None => problem(folder, files[number], &job),
    };
    let stage = Stage::new("checking", "bytes", files.iter().map(|file| file.bytes));
    let stage = Stage { is_sent_out: courier.is_some(), ..stage };
    let problems = files.iter().zip(job.run(stage, None, check)?);
    let damage =
        |path: &String, problem| Damage { path: path.clone(), problem, repaired_from: None };
    let mut damaged: Vec<_> =
        problems.filter_map(|(file, problem)| Some(damage(&file.path, problem?))).collect();
    let resumed_tasks = job.finish();
    if options.repair {
        let drafts = folder.0.join(JOBS);
        let job = Job::fleeting(&options.progress)?;
        let lost = damaged.iter().map(|own| own.path.clone()).collect();
        let mut repair =
            Repair { home: &home, manifest: &manifest, drafts, job, lost, mended: BTreeMap::new() };
        repair.copy(&mirrors).and_then(|()| repair.rebuild()).and_then(|()| repair.derive())?;
        damaged.iter_mut().for_each(|own| own.repaired_from = repair.mended.remove(&own.path));
    }
    // It comes last, so that a lost copy is not opened before it is whole again.
    if let Some(Borrowed { problem, from, text }) = borrowed {
        folder.replace(manifest.revision, &text)?;
        for earlier in 1..manifest.revision {
            folder.fill(earlier)?;
        }
        damaged.push(Damage {
            repaired_from: Some(from),
            ..damage(&manifest_path(manifest.revision), problem)
        });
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

/// A manifest that comes from a mirror, and what is wrong with the dataset's own.
struct Borrowed {
    problem: String,
    from: String,
    text: String,
}

/// A mirror of the same dataset may have a revision whose manifest this copy has lost.
fn latest(folder: &Folder, mirrors: &[Folder]) -> Result<Option<u64>> {
    let Ok(own) = folder.read(None) else { return folder.latest() };
    let theirs = mirrors.iter().filter_map(|mirror| mirror.read(None).ok());
    let later = theirs.filter(|other| other.dataset == own.dataset).map(|other| other.revision);
    Ok(later.chain([own.revision]).max())
}

fn manifest(
    folder: &Folder,
    mirrors: &[Folder],
    revision: Option<u64>,
) -> Result<(Manifest, Option<Borrowed>)> {
    let revision = revision.map_or_else(|| latest(folder, mirrors), |given| Ok(Some(given)))?;
    let is_lost = |error: &Error| match (error, revision) {
        (Error::NotFound(_), Some(revision)) => folder.has(revision).is_ok_and(|has| !has),
        (error, _) => matches!(error, Error::NotFound(_) | Error::BadData(_)),
    };
    let error = match folder.read(revision) {
        Err(error) if is_lost(&error) => error,
        read => return Ok((read?, None)),
    };
    let (mirror, manifest) = mirrors
        .iter()
        .find_map(|own| Some((own, own.read(revision).ok()?)))
        .ok_or(error.clone())?;
    let problem =
        if matches!(error, Error::BadData(_)) { "it is damaged" } else { "it is missing" };
    let borrowed =
        Borrowed { problem: problem.into(), from: mirror.place(), text: manifest.to_text() };
    Ok((manifest, Some(borrowed)))
}

struct Repair<'a> {
    home: &'a Home,
    manifest: &'a Manifest,
    drafts: Address,
    job: Job,
    lost: HashSet<String>,
    /// What each file that is no longer lost came from.
    mended: BTreeMap<String, String>,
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
            self.mended.insert(path, source.into());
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
                let _ = stream(mirror, files[number], |bytes| {
                    written = self.job.step(bytes.len() as u64).and_then(|()| upload.add(bytes));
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

    /// Has `mend` make files of each parity group again.
    fn each_group(
        &mut self,
        source: &str,
        mend: impl Fn(&Group<'_>, &[FileEntry], &HashSet<String>) -> Result<Vec<String>> + Sync,
    ) -> Result<()> {
        let groups = &self.manifest.parity_groups;
        let task = |number: usize| {
            let shards = members(self.manifest, &groups[number]);
            let group =
                Group { folder: &self.home.folder, drafts: &self.drafts, job: &self.job, shards };
            mend(&group, &groups[number].files, &self.lost)
                .and_then(|paths| self.job.step(1).map(|()| paths))
        };
        let stage = Stage::new("rebuilding", "groups", vec![1; groups.len()]);
        let mended = self.job.run(stage, None, task)?;
        self.note(mended.concat(), source);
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
