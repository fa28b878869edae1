//! Adding to a record.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use feedline_core::{Fingerprint, Result};
use feedline_dataset::Batch;
use feedline_plan::{Cursor, Plan};
use feedline_sys::require_regular;

use super::{Header, Line, file_error, path_of_rank};

/// No header is longer, so a large file of another kind is not read.
const MAX_HEADER: u64 = 4096;

pub struct Recorder {
    path: PathBuf,
    file: File,
    stride: u64,
    slip: u64,
    /// False until the pass has its first batch, so that an empty pass supersedes nothing.
    pass_written: bool,
    /// The file's length and `pass_written` before the last batch was added.
    before_last_batch: Option<(u64, bool)>,
}

impl Recorder {
    /// Starts a record, or continues with one of the same run. Any other file is left alone.
    pub fn open(path: &Path, plan: &Plan, fingerprint: Fingerprint, slip: u64) -> Result<Self> {
        let path = path_of_rank(path, plan)?;
        let failed = |error| file_error(&path, error);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
        let file =
            File::options().read(true).append(true).create(true).open(&path).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        // A named pipe would block training once it is full. /dev/null is of use.
        if metadata.file_type().is_fifo() {
            require_regular(metadata.file_type()).map_err(failed)?;
        }
        let mut first = Vec::new();
        if metadata.len() > 0 {
            let mut reader = BufReader::new(&file).take(MAX_HEADER);
            reader.read_until(b'\n', &mut first).map_err(failed)?;
            Header::check(&first, &path, plan, fingerprint)?;
            end_last_line(&file).map_err(failed)?;
        }
        let mut recorder = Self {
            path,
            file,
            stride: plan.stride(),
            slip,
            pass_written: false,
            before_last_batch: None,
        };
        if first.is_empty() {
            recorder.write(&[Header::new(plan, fingerprint)])?;
        }
        Ok(recorder)
    }

    pub fn begin_pass(&mut self) {
        self.pass_written = false;
    }

    /// Records that `batch` is yielded at `cursor`.
    pub fn add(&mut self, cursor: &Cursor, batch: &Batch) -> Result<()> {
        let epoch = cursor.epoch();
        let mut lines = Vec::new();
        if !self.pass_written {
            let from = (**cursor.origin()).clone();
            lines.push(Line::Pass { epoch, max_slip: self.slip, from });
        }
        lines.push(Line::Batch {
            epoch,
            step: cursor.position() / self.stride,
            indices: batch.indices.clone(),
            positions: batch.positions.clone(),
            replacements: (0..batch.rows()).filter(|&row| !batch.valid[row]).collect(),
        });
        self.before_last_batch = Some((self.write(&lines)?, self.pass_written));
        self.pass_written = true;
        Ok(())
    }

    /// Undoes the latest `add`, whose batch did not reach the user.
    pub fn remove_last_batch(&mut self) -> Result<()> {
        let Some((length, pass_written)) = self.before_last_batch.take() else { return Ok(()) };
        self.pass_written = pass_written;
        self.file.set_len(length).map_err(|error| file_error(&self.path, error))
    }

    /// Writes at once, so that a run that is killed has recorded all that it was given.
    /// Returns the file's earlier length.
    fn write(&mut self, lines: &[impl serde::Serialize]) -> Result<u64> {
        let json = |line| serde_json::to_string(line).expect("a line holds only plain data") + "\n";
        let text: String = lines.iter().map(json).collect();
        let written = self.file.metadata().and_then(|before| {
            self.file.write_all(text.as_bytes()).map(|()| before.len()).inspect_err(|_| {
                // A part of a line must not stay in front of the next try.
                let _ = self.file.set_len(before.len());
            })
        });
        written.map_err(|error| file_error(&self.path, error))
    }
}

/// Ends a last line that lacks only its line end, and removes one that was cut short.
fn end_last_line(mut file: &File) -> io::Result<()> {
    let mut start = file.metadata()?.len();
    let mut line = Vec::new();
    while start > 0 {
        let mut block = vec![0; start.min(1 << 16) as usize];
        let offset = start - block.len() as u64;
        file.read_exact_at(&mut block, offset)?;
        let after_end = block.iter().rposition(|&byte| byte == b'\n').map(|end| end + 1);
        line.splice(0..0, block.split_off(after_end.unwrap_or(0)));
        start = offset + block.len() as u64;
        if after_end.is_some() {
            break;
        }
    }
    if start == 0 || serde_json::from_slice::<Line>(&line).is_ok() {
        return file.write_all(b"\n");
    }
    file.set_len(start)
}
