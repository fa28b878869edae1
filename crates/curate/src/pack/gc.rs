//! Removing old revisions, and what unfinished jobs have left.

use std::collections::HashSet;
use std::path::Path;

use feedline_core::{Progress, Result};
use feedline_io::StorageOptions;
use feedline_io::packed::{Manifest, Names, manifest_path, unfinished};
use serde::Serialize;

use super::draft::Home;
use super::ensure;
use crate::job::is_running;

/// What [`gc`] is to do.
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
    /// Can end the job.
    pub progress: Progress,
}

/// What [`gc`] has done, or would do.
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
/// those need. It removes nothing that Feedline did not write.
pub fn gc(path: impl AsRef<Path>, options: &GcOptions) -> Result<GcReport> {
    let keep = options.keep.unwrap_or(1);
    ensure(keep > 0, || "keep must be at least 1".into())?;
    let home = Home::new(path.as_ref(), &options.storage)?;
    let (folder, mut files) = (&home.folder, home.list(&options.progress)?);
    // A job that has ended by now has committed before the latest revision is looked up.
    let jobs = files.iter().filter_map(|file| Names::of(&file.name));
    let scratches: HashSet<String> = jobs.map(Names::scratch).collect();
    let is_busy = |scratch: &String| folder.0.join(scratch).local().is_some_and(is_running);
    let busy: HashSet<&String> = scratches.iter().filter(|scratch| is_busy(scratch)).collect();
    let latest = match folder.latest()? {
        None if !files.iter().any(|file| file.name.starts_with(feedline_io::packed::OWN)) => {
            return Err(unfinished(&folder.place()));
        }
        latest => latest.unwrap_or(0),
    };
    let mut report =
        GcReport { path: folder.place(), dry_run: options.dry_run, ..GcReport::default() };
    let (mut needed, tombstone) = (HashSet::new(), Manifest::tombstone());
    let standing: HashSet<&str> = files
        .iter()
        .filter(|file| file.size != tombstone.len() as u64)
        .map(|file| &*file.name)
        .collect();
    for revision in 1..=latest {
        let stands = revision == latest || standing.contains(&*manifest_path(revision));
        if latest - revision >= keep {
            report.removed.extend(stands.then_some(revision));
        } else if (stands || folder.has(revision)?)
            && let Some(manifest) = folder.read_if_kept(revision)?
        {
            needed.extend(manifest.all_files().map(|file| file.path.clone()));
            report.kept.push(revision);
        }
    }
    // A job for a revision that exists can never commit.
    let is_over = |names: Names| {
        names.revision <= latest || options.unfinished && !busy.contains(&names.scratch())
    };
    files.retain(|file| !needed.contains(&file.name));
    for (file, names) in files.iter().filter_map(|file| Some((file, Names::of(&file.name)?))) {
        report.files += usize::from(is_over(names));
        *if is_over(names) { &mut report.bytes } else { &mut report.unfinished_bytes } += file.size;
    }
    if !options.dry_run {
        report.removed.iter().try_for_each(|&revision| folder.replace(revision, &tombstone))?;
        options.progress.check().and_then(|()| home.remove(&files, is_over))?;
    }
    Ok(report)
}
