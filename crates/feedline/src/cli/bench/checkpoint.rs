//! The checkpoint workload: ranks save a model for good, again and again, and then read each back.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use feedline_core::parallel;
use feedline_core::units::{format_bytes, format_seconds};
use feedline_io::synthetic::{Container, MadeFile};
use serde::Serialize;

use super::{Options, Workspace, validity};
use crate::cli::{self, Outcome, progress};
use crate::{Error, Progress, Result};

/// MLPerf's smallest model.
const BYTES: f64 = 105e9;
const RANKS: u64 = 8;
const CHECKPOINTS: u64 = 10;
const PAUSE: Duration = Duration::from_secs(5);
const PIECE: u64 = 32 << 20;

#[derive(Serialize)]
pub struct Report {
    workload: &'static str,
    ranks: u64,
    /// Those of one checkpoint.
    bytes: u64,
    write_seconds: Vec<f64>,
    read_seconds: Vec<f64>,
    write_bytes_per_second: f64,
    read_bytes_per_second: f64,
    bytes_read: u64,
    counts: bool,
    objections: Vec<String>,
}

/// The seconds that `work` takes on all `files` at once.
fn timed(files: &[MadeFile], work: impl Fn(&MadeFile) -> Result<()> + Sync) -> Result<f64> {
    let started = Instant::now();
    parallel::map(files, work).into_iter().collect::<Result<()>>()?;
    Ok(started.elapsed().as_secs_f64())
}

fn read(workspace: &Workspace, file: &MadeFile, progress: &Progress) -> Result<()> {
    let address = workspace.folder.join(&file.name);
    let failed = |why: &str| Error::Source(format!("cannot read {}: {why}", address.place()));
    let object = address.object(file.name.clone())?.filter(|object| file.fits(object));
    let object = object.ok_or_else(|| failed("it is gone or changed"))?;
    for start in (0..object.size).step_by(PIECE as usize) {
        let piece = workspace.reader.read(&object, start..object.size.min(start + PIECE));
        progress.count_samples(piece.map_err(|fault| failed(fault.reason()))?.len() as u64);
    }
    Ok(())
}

pub fn run(options: &Options) -> Result<Report> {
    let workspace = Workspace::new(options, "checkpoint")?;
    let progress = Progress::default();
    let record_bytes = (options.scale * BYTES) as u64 / RANKS;
    let bytes = RANKS * record_bytes;
    let file = |number, rank| MadeFile {
        name: format!("{number}-rank{rank}.bin"),
        container: Container::Raw,
        records: 1,
        record_bytes,
    };
    let checkpoints: Vec<Vec<MadeFile>> = (0..CHECKPOINTS)
        .map(|number| (0..RANKS).map(|rank| file(number, rank)).collect())
        .collect();
    let all: Vec<&MadeFile> = checkpoints.iter().flatten().collect();
    // A run that was killed has left its own.
    workspace.remove(&all)?;
    workspace.check_room(CHECKPOINTS * bytes)?;
    let measured = progress::shown(&progress, || -> Result<_> {
        progress.begin("writing checkpoints", "bytes", CHECKPOINTS * bytes);
        let write = |(number, files): (usize, &Vec<MadeFile>)| {
            thread::sleep(PAUSE.mul_f64(if number == 0 { 0.0 } else { options.scale.min(1.0) }));
            timed(files, |file| file.write(&workspace.folder, &progress))
        };
        let writes = checkpoints.iter().enumerate().map(write).collect::<Result<Vec<_>>>()?;
        progress.begin("reading them", "bytes", CHECKPOINTS * bytes);
        let reads =
            checkpoints.iter().map(|files| timed(files, |file| read(&workspace, file, &progress)));
        Ok((writes, reads.collect::<Result<Vec<_>>>()?))
    });
    let removed = workspace.remove(&all);
    let (write_seconds, read_seconds) = measured.and_then(|times| removed.map(|()| times))?;
    let rate = |seconds: &[f64]| (CHECKPOINTS * bytes) as f64 / seconds.iter().sum::<f64>();
    let small = (options.scale < 1.0).then(|| {
        format!("it is too small, with {} of {}", format_bytes(bytes), format_bytes(BYTES as u64))
    });
    let objections: Vec<String> = small.into_iter().chain(workspace.objection()).collect();
    Ok(Report {
        workload: "checkpoint",
        ranks: RANKS,
        bytes,
        write_bytes_per_second: rate(&write_seconds),
        read_bytes_per_second: rate(&read_seconds),
        write_seconds,
        read_seconds,
        bytes_read: workspace.reader.bytes_read(),
        counts: objections.is_empty(),
        objections,
    })
}

impl Outcome for Report {
    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        let bytes = format_bytes(self.bytes);
        writeln!(f, "checkpoint: {CHECKPOINTS} of {bytes} each, from {} ranks", self.ranks)?;
        let row = |(what, seconds, rate): (&str, &[f64], f64)| {
            let mean = self.bytes as f64 / rate;
            let longest = seconds.iter().copied().fold(0.0, f64::max);
            let rate = format_bytes(rate as u64) + "/s";
            [what.into(), rate, format_seconds(mean), format_seconds(longest)]
        };
        let rows = [
            ("write", &*self.write_seconds, self.write_bytes_per_second),
            ("read", &self.read_seconds, self.read_bytes_per_second),
        ];
        cli::write_table(f, ["", "Rate", "Mean", "Longest"], rows.map(row))?;
        writeln!(f, "{}", validity(&self.objections))
    }
}
