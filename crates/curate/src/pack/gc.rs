//! Removing old revisions, and what unfinished jobs have left.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use feedline_core::{Error, Progress, Result, ensure};
use feedline_io::packed::{
    FileEntry, Folder, JOBS, Manifest, Names, OWN, manifest_path, unfinished,
};
use feedline_io::{Object, StorageOptions};
use serde::Serialize;

use super::home::{PackedFolder, writers};
use super::verify::problem;
use crate::job::{Job, Stage, is_running};

/// The options of [`gc`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GcOptions {
    /// How many of the latest revisions stay. By default 1.
    pub keep: Option<u64>,
    /// Whether the work of interrupted jobs goes too. On an object store, none may be running.
    pub unfinished: bool,
    /// Whether it only reports what it would do.
    pub dry_run: bool,
    /// Credentials and settings for the dataset's store.
    pub storage: StorageOptions,
    /// Can cancel the job.
    pub progress: Progress,
}

/// The result of [`gc`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct GcReport {
    /// The dataset's folder.
    pub path: String,
    /// Whether nothing was changed.
    pub dry_run: bool,
    /// The revisions that stay.
    pub kept: Vec<u64>,
    /// Those that go.
    pub removed: Vec<u64>,
    /// The files that go.
    pub files: usize,
    /// Their bytes.
    pub bytes: u64,
    /// The bytes that stay for unfinished jobs.
    pub unfinished_bytes: u64,
}

/// Removes all but the latest revisions of the packed dataset at `path`, and the files that only
/// those need. It removes nothing that Feedline did not write, and nothing at all while the latest
/// revision is damaged or a manifest is lost.
pub fn gc(path: impl AsRef<Path>, options: &GcOptions) -> Result<GcReport> {
    let keep = options.keep.unwrap_or(1);
    ensure(keep > 0, || "keep must be at least 1".into())?;
    let home = PackedFolder::new(path.as_ref(), &options.storage)?;
    ensure(home.folder.0.local().is_some() || home.folder.0.can_list(), || {
        let advice = "run gc on the folder or the bucket that it serves";
        format!("{} is on a web server, which cannot be written to; {advice}", home.folder.place())
    })?;
    let folder = &home.folder;
    let files = home.list(&options.progress)?;
    // A job that has ended by now has committed before the latest revision is looked up.
    let jobs: HashSet<Names> = writers(&files, None).into_iter().flatten().collect();
    let is_busy = |names: &Names| folder.0.join(names.scratch()).local().is_some_and(is_running);
    let busy: HashSet<Names> = jobs.into_iter().filter(is_busy).collect();
    let latest = match folder.latest()? {
        None if !files.iter().any(|file| file.name.starts_with(OWN)) => {
            return Err(unfinished(&folder.place()));
        }
        latest => latest.unwrap_or(0),
    };
    let mut report =
        GcReport { path: folder.place(), dry_run: options.dry_run, ..GcReport::default() };
    let sizes: HashMap<&str, u64> = files.iter().map(|file| (&*file.name, file.size)).collect();
    let mut needed = HashSet::new();
    let mut newest = None;
    let tombstone = Manifest::tombstone();
    for revision in 1..=latest {
        let stands = sizes
            .get(&*manifest_path(revision))
            .is_some_and(|&size| size != tombstone.len() as u64);
        if latest - revision >= keep {
            report.removed.extend(stands.then_some(revision));
        } else if (stands || folder.has(revision)?)
            && let Some(manifest) = folder.read_if_kept(revision)?
        {
            needed.extend(manifest.all_files().map(|file| file.path.clone()));
            report.kept.push(revision);
            newest = Some(manifest);
        }
    }
    let file_writers = writers(&files, newest.as_ref());
    home.refuse_lost(&file_writers, latest)?;
    if latest > 0 && report.kept.last() != Some(&latest) {
        // Only a later revision's gc removes one, and that revision may need any of these files.
        return Err(Error::BadData(format!(
            "{} is missing, so nothing was removed; restore it from a copy",
            folder.0.join(manifest_path(latest + 1)).place()
        )));
    }
    newest.iter().try_for_each(|manifest| check_whole(folder, manifest, &sizes))?;
    // A job for a revision that exists can never commit.
    let is_over =
        |names: Names| names.revision <= latest || options.unfinished && !busy.contains(&names);
    let mut going = Vec::new();
    for (file, names) in files.iter().zip(file_writers) {
        match names.filter(|_| !needed.contains(&file.name)) {
            Some(names) if is_over(names) => report.bytes += going.push_mut(file).size,
            Some(_) => report.unfinished_bytes += file.size,
            None => {}
        }
    }
    let has_data = |file: &&Object| {
        let is_committed =
            Names::of(&file.name, |_| true).is_some_and(|own| own.revision <= latest);
        is_committed && !file.name.starts_with(JOBS)
    };
    if let Some(manifest) = &newest
        && (!report.removed.is_empty() || going.iter().any(has_data))
    {
        let files = files_at_risk(folder, manifest, &report.removed);
        check_contents(folder, &files, &options.progress)?;
    }
    report.files = going.len();
    if !options.dry_run {
        report.removed.iter().try_for_each(|&revision| folder.replace(revision, &tombstone))?;
        options.progress.check().and_then(|()| home.remove(&going, is_over))?;
    }
    Ok(report)
}

/// An older revision may have the only copy of what the latest has lost.
fn check_whole(folder: &Folder, latest: &Manifest, sizes: &HashMap<&str, u64>) -> Result<()> {
    for file in latest.data_files().filter(|file| sizes.get(&*file.path) != Some(&file.bytes)) {
        let address = folder.0.join(&file.path);
        if address.object(String::new())?.is_none_or(|own| own.size != file.bytes) {
            return Err(Error::BadData(format!(
                "{} is missing or cut short, so nothing was removed; run feedline verify",
                address.place()
            )));
        }
    }
    Ok(())
}

/// The files of `latest` whose damage a `removed` revision could make up for. That is all but those
/// which each of them has too, and has no parity of its own for.
fn files_at_risk<'a>(folder: &Folder, latest: &'a Manifest, removed: &[u64]) -> Vec<&'a FileEntry> {
    let own: HashSet<&str> = latest.all_files().map(|file| &*file.path).collect();
    let mut shared = if removed.is_empty() { HashSet::new() } else { own.clone() };
    for &revision in removed {
        let Ok(earlier) = folder.read(Some(revision)) else { return latest.all_files().collect() };
        let mut parity = earlier.parity_groups.iter().flat_map(|group| &group.files);
        let loses_parity = parity.any(|file| !own.contains(&*file.path));
        let theirs: HashSet<&str> = earlier.all_files().map(|file| &*file.path).collect();
        shared.retain(|path| !loses_parity && theirs.contains(path));
    }
    latest.all_files().filter(|file| !shared.contains(&*file.path)).collect()
}

/// Reads `files`, and fails unless each matches its checksum.
fn check_contents(folder: &Folder, files: &[&FileEntry], progress: &Progress) -> Result<()> {
    let job = Job::without_journal(progress)?;
    let check = |number: usize| match problem(folder, files[number], &job)? {
        None => Ok(()),
        Some(problem) => Err(Error::BadData(format!(
            "{} of the latest revision is damaged ({problem}), so nothing was removed; run \
             feedline verify --repair, or read an earlier revision",
            folder.0.join(&files[number].path).place()
        ))),
    };
    let stage = Stage::new("checking", "bytes", files.iter().map(|file| file.bytes));
    job.run(stage, None, check).map(drop)
}
