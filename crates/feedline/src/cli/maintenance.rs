//! `feedline reshard`, `verify` and `gc`, which maintain a packed dataset.

use std::fmt;
use std::path::PathBuf;

use feedline_core::units::{format_bytes, parse_bytes};
use serde::Serialize;

use super::data::Storage;
use super::ray::{Connect, Ray};
use super::{Outcome, progress, write_resumed};
use crate::{
    Damage, GcOptions, GcReport, ReshardOptions, ReshardReport, Result, VerifyOptions, VerifyReport,
};

#[derive(clap::Args)]
pub struct Reshard {
    /// The folder or URL that `feedline pack` wrote
    dataset: PathBuf,
    /// How many shards there are to be. By default as many as its shard size gives
    #[arg(long)]
    shards: Option<u64>,
    /// Or else the size of each before compression
    #[arg(long, value_parser = parse_bytes)]
    shard_size: Option<u64>,
    /// A shard may stay if it is within this factor of the mean. By default 1.25
    #[arg(long)]
    max_skew: Option<f64>,
    /// Only show the skew and what would move
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    ray: Ray,
}

#[derive(clap::Args)]
pub struct Verify {
    /// The folder or URL that `feedline pack` wrote
    dataset: PathBuf,
    /// By default the latest
    #[arg(long)]
    revision: Option<u64>,
    /// Restore damaged files, from mirrors and then from parity
    #[arg(long)]
    repair: bool,
    /// A copy to repair from; once for each
    #[arg(long, value_name = "PLACE")]
    mirror: Vec<PathBuf>,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    ray: Ray,
}

#[derive(clap::Args)]
pub struct Gc {
    /// The folder or URL that `feedline pack` wrote
    dataset: PathBuf,
    /// How many of the latest revisions stay. By default 1
    #[arg(long)]
    keep: Option<u64>,
    /// Remove the work of interrupted jobs too. On an object store, none may be running
    #[arg(long)]
    unfinished: bool,
    /// Only show what would go
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    storage: Storage,
}

#[derive(Serialize)]
pub struct Verified {
    #[serde(flatten)]
    report: VerifyReport,
    #[serde(skip)]
    tried_repair: bool,
}

impl Reshard {
    pub fn run(self, connect: Connect<'_>) -> Result<ReshardReport> {
        let mut options = options!(ReshardOptions, self => shards, shard_size, max_skew, dry_run);
        options.storage = self.storage.options()?;
        options.cluster = self.ray.cluster(connect, &[])?;
        progress::shown(&options.progress, || crate::reshard(self.dataset, &options))
    }
}

impl Verify {
    pub fn run(self, connect: Connect<'_>) -> Result<Verified> {
        let mut options = options!(VerifyOptions, self => revision, repair);
        options.storage = self.storage.options()?;
        options.mirrors = self.mirror.into_iter().map(Into::into).collect();
        options.cluster = self.ray.cluster(connect, &[])?;
        let report = progress::shown(&options.progress, || crate::verify(self.dataset, &options))?;
        Ok(Verified { report, tried_repair: self.repair })
    }
}

impl Gc {
    pub fn run(self) -> Result<GcReport> {
        let mut options = options!(GcOptions, self => keep, unfinished, dry_run);
        options.storage = self.storage.options()?;
        progress::shown(&options.progress, || crate::gc(self.dataset, &options))
    }
}

impl Outcome for ReshardReport {
    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let Self { path, revision, samples, before, after, moved_samples, kept_shards, .. } = self;
        let [bytes, moved, written] =
            [self.bytes, self.moved_bytes, self.written_bytes].map(format_bytes);
        let share = 100.0 * *moved_samples as f64 / *samples as f64;
        writeln!(f, "before   {before}\nafter    {after}")?;
        writeln!(f, "to move  {moved_samples} of {samples} samples ({share:.1}%), {moved}")?;
        writeln!(f, "to write {written} of {bytes}; {kept_shards} shards stay as they are")?;
        write_resumed(f, self.resumed_tasks)?;
        if self.committed {
            writeln!(f, "{path} is at revision {revision} now; feedline gc removes the old shards")
        } else {
            writeln!(f, "nothing was changed; {path} is at revision {revision}")
        }
    }
}

impl Outcome for Verified {
    fn has_problems(&self) -> bool {
        !self.report.ok
    }

    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let VerifyReport { path, revision, files, bytes, damaged, resumed_tasks, .. } =
            &self.report;
        for Damage { path, problem, repaired_from, .. } in damaged {
            match repaired_from {
                Some(source) => {
                    writeln!(f, "repaired {path}: {problem}, and was restored from {source}")
                }
                None => writeln!(f, "damaged  {path}: {problem}"),
            }?;
        }
        write_resumed(f, *resumed_tasks)?;
        let outcome = match damaged.iter().filter(|own| own.repaired_from.is_none()).count() {
            0 => "all are intact".into(),
            left if self.tried_repair => format!(
                "{left} are damaged, and no parity or mirror covers them; give an intact copy as --mirror, or pack the data again"
            ),
            left => {
                format!(
                    "{left} are damaged; --repair restores those that parity or a --mirror covers"
                )
            }
        };
        let bytes = format_bytes(*bytes);
        writeln!(f, "revision {revision} of {path} has {files} files of {bytes}: {outcome}")
    }
}

impl Outcome for GcReport {
    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let GcReport { kept, removed, files, .. } = self;
        let verb = if self.dry_run { "would remove" } else { "removed" };
        let bytes = format_bytes(self.bytes);
        writeln!(
            f,
            "{verb} the revisions {removed:?} and {files} files of {bytes}; {kept:?} stay"
        )?;
        if self.unfinished_bytes > 0 {
            let bytes = format_bytes(self.unfinished_bytes);
            writeln!(
                f,
                "{bytes} stay for jobs that are running or were interrupted; see --unfinished"
            )?;
        }
        Ok(())
    }
}
