//! Reading a record. It is checked whole when it is opened, and then read an epoch at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{Error, Fingerprint, Result};
use feedline_plan::{Backlog, Cursor, Plan, Planned};
use feedline_sys::open_regular;

use super::{Header, Line, file_error, path_of_rank};

/// Where a batch's line is, and the start of its pass.
struct Entry {
    bytes: Range<u64>,
    origin: Arc<Backlog>,
}

pub struct Replay {
    path: PathBuf,
    file: File,
    plan: Plan,
    /// The batches by epoch and global position. A pass supersedes all that its epoch had from its
    /// start on, as a resumed run supersedes the steps after its checkpoint.
    entries: BTreeMap<(u64, u64), Entry>,
    /// The largest `max_slip` of any pass.
    pub slip: u64,
}

impl Replay {
    pub fn open(path: &Path, plan: &Plan, fingerprint: Fingerprint) -> Result<Self> {
        let path = path_of_rank(path, plan)?;
        let failed = |error| file_error(&path, error);
        let (file, _) = open_regular(&path).map_err(failed)?;
        let mut reader = BufReader::new(file.try_clone().map_err(failed)?);
        let mut text = Vec::new();
        let mut offset = reader.read_until(b'\n', &mut text).map_err(failed)? as u64;
        Header::check(&text, &path, plan, fingerprint)?;
        let mut replay = Self {
            path: path.clone(),
            file,
            plan: plan.clone(),
            entries: BTreeMap::new(),
            slip: 0,
        };
        let mut cursor = None;
        for number in 2u64.. {
            text.clear();
            let bytes =
                offset..offset + reader.read_until(b'\n', &mut text).map_err(failed)? as u64;
            offset = bytes.end;
            let problem = match serde_json::from_slice(&text) {
                Ok(line) => replay.add(line, bytes, &mut cursor).err(),
                // The end, or a line that a killed run did not finish.
                Err(_) if !text.ends_with(b"\n") => break,
                Err(_) if text.trim_ascii().is_empty() => None,
                Err(_) => Some("is neither a batch nor the start of a pass"),
            };
            if let Some(problem) = problem {
                let path = path.display();
                return Err(Error::State(format!(
                    "the record {path} is damaged: line {number} {problem}"
                )));
            }
        }
        Ok(replay)
    }

    fn add(
        &mut self,
        line: Line,
        bytes: Range<u64>,
        pass: &mut Option<Cursor>,
    ) -> Result<(), &'static str> {
        match line {
            Line::Pass { from, .. } if !from.fits(self.plan.samples) => {
                Err("starts no possible pass")
            }
            Line::Pass { epoch, max_slip, from } => {
                let superseded = (epoch, from.position)..=(epoch, u64::MAX);
                self.entries.extract_if(superseded, |_, _| true).for_each(drop);
                self.slip = self.slip.max(max_slip);
                *pass = Some(Cursor::resuming(epoch, from));
                Ok(())
            }
            Line::Batch { epoch, step, indices, positions, replacements } => {
                let plan = &self.plan;
                let is_next = |cursor: &&mut Cursor| {
                    (cursor.epoch(), cursor.position() / plan.stride()) == (epoch, step)
                        && plan.steps_from(cursor.position()) > 0
                };
                let cursor =
                    pass.as_mut().filter(is_next).ok_or("does not follow the line before")?;
                let position = cursor.position();
                let origin = cursor.origin().clone();
                if indices.len() != positions.len()
                    || indices.iter().any(|&index| index >= plan.samples)
                    || replacements.iter().any(|&row| row >= indices.len())
                    || !cursor.advance_with(plan, &positions)
                {
                    return Err("has samples that this rank could not have had at that step");
                }
                self.entries.insert((epoch, position), Entry { bytes, origin });
                Ok(())
            }
        }
    }

    /// Where the record starts.
    pub fn start(&self) -> Cursor {
        let start = |(&(epoch, _), entry): (&(u64, u64), &Entry)| {
            Cursor::resuming(epoch, (*entry.origin).clone())
        };
        self.entries.first_key_value().map(start).unwrap_or_default()
    }

    /// Up to `max` batches from `position` on, as far as the record has them.
    pub fn batches(&self, epoch: u64, position: u64, max: u64) -> Result<Vec<Vec<Planned>>> {
        let entry = |step| self.entries.get(&(epoch, position + step * self.plan.stride()));
        (0..max).map_while(entry).map(|entry| self.read(entry)).collect()
    }

    /// Makes `cursor` what it was in the recorded run at the same position.
    pub fn align(&self, cursor: &mut Cursor) -> Result<()> {
        let epoch = cursor.epoch();
        let position = cursor.position();
        let entry =
            self.entries.get(&(epoch, position)).ok_or_else(|| self.lacks(epoch, position))?;
        if entry.origin != *cursor.origin() {
            let mut recorded = Cursor::resuming(epoch, (*entry.origin).clone());
            let steps = (position - recorded.position()) / self.plan.stride();
            for batch in self.batches(epoch, recorded.position(), steps)? {
                let positions: Vec<u64> = batch.iter().map(|row| row.position).collect();
                if !recorded.advance_with(&self.plan, &positions) {
                    return Err(self.changed());
                }
            }
            *cursor = recorded;
        }
        Ok(())
    }

    /// The global position of `step`, which a resume at another batch size may have shifted.
    pub fn position_of(&self, epoch: u64, step: u64) -> Result<u64> {
        let first = step * self.plan.stride();
        let stride = self.plan.stride();
        let found = self.entries.range((epoch, first)..(epoch, first + stride)).next_back();
        found.map(|(&(_, position), _)| position).ok_or_else(|| self.lacks(epoch, first))
    }

    fn lacks(&self, epoch: u64, position: u64) -> Error {
        let step = |position| position / self.plan.stride();
        let own = || self.entries.range((epoch, 0)..=(epoch, u64::MAX)).map(|(key, _)| step(key.1));
        let epochs = || self.entries.keys().map(|key| key.0);
        let steps = own().next().zip(own().next_back());
        let has = match (steps, epochs().next().zip(epochs().next_back())) {
            (Some((first, last)), _) => {
                format!("it has steps {first} to {last} of that epoch, where its latest pass ended")
            }
            (None, Some((first, last))) => {
                format!("its first epoch is {first}, and its last {last}")
            }
            (None, None) => "it has no batch at all".into(),
        };
        let path = self.path.display();
        let step = step(position);
        Error::State(format!("the record {path} does not have step {step} of epoch {epoch}; {has}"))
    }

    fn read(&self, entry: &Entry) -> Result<Vec<Planned>> {
        let mut text = vec![0; (entry.bytes.end - entry.bytes.start) as usize];
        self.file.read_exact_at(&mut text, entry.bytes.start).map_err(|_| self.changed())?;
        let Ok(Line::Batch { indices, positions, replacements, .. }) =
            serde_json::from_slice(&text)
        else {
            return Err(self.changed());
        };
        if indices.iter().any(|&index| index >= self.plan.samples) {
            return Err(self.changed());
        }
        let row = |(row, (position, index))| Planned {
            position,
            index,
            valid: !replacements.contains(&row),
        };
        Ok(positions.into_iter().zip(indices).enumerate().map(row).collect())
    }

    pub fn changed(&self) -> Error {
        Error::State(format!("the record {} has changed since it was opened", self.path.display()))
    }
}
