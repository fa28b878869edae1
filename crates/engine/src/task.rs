//! What a worker does with the rows that it has claimed.

use std::sync::atomic::{AtomicBool, Ordering};

use feedline_core::seed::{Purpose, derive};
use feedline_core::{Context, Error, Result, SampleError};
use feedline_plan::{Epoch, Planned};

use crate::batch::{Chunk, Outcome};
use crate::dataset::Located;
use crate::pipeline::Row;
use crate::{Dataset, OnError};

/// If this many samples in a row are bad, it is not the samples.
const MOST_STAND_INS_TRIED: usize = 100;

/// One pass over an epoch, or over a part of one.
pub struct Job {
    pub epoch: Epoch,
    draws: u64,
    on_error: OnError,
    cancelled: AtomicBool,
}

impl Job {
    pub fn new(epoch: Epoch, seed: u64, on_error: OnError) -> Self {
        let draws = derive(Purpose::Draws, seed, epoch.number());
        Self { epoch, draws, on_error, cancelled: AtomicBool::new(false) }
    }

    /// Makes workers give up its rows after their current sample.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

/// What a worker keeps from one chunk to the next.
#[derive(Default)]
pub struct Workbench {
    pub cx: Context,
    row: Row,
    planned: Vec<Planned>,
    located: Vec<Located>,
}

impl Workbench {
    /// Fills the rows of `chunk`.
    pub fn fill(&mut self, dataset: &Dataset, job: &Job, chunk: &mut Chunk) -> Outcome {
        let rows = chunk.rows();
        self.planned.clear();
        self.planned.extend(job.epoch.batch(chunk.assembly().step, rows.start).take(rows.len()));
        let mut outcome = Outcome {
            indices: self.planned.iter().map(|row| row.index).collect(),
            valid: self.planned.iter().map(|row| row.valid).collect(),
            ..Outcome::default()
        };
        if dataset.pipeline.columnar {
            self.located.clear();
            self.located.extend(outcome.indices.iter().map(|&index| dataset.locate(index)));
            // After a fault, going row by row finds the sample and applies the error policy.
            if dataset.pipeline.gather(&self.located, job.draws, &mut self.cx, chunk).is_ok() {
                return outcome;
            }
        }
        let mut offsets = 0..rows.len();
        outcome.error = offsets
            .try_for_each(|offset| self.fill_row(dataset, job, chunk, offset, &mut outcome))
            .err();
        outcome
    }

    fn fill_row(
        &mut self,
        dataset: &Dataset,
        job: &Job,
        chunk: &mut Chunk,
        offset: usize,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let planned = self.planned[offset];
        let replaceable = |error: &SampleError| job.on_error == OnError::Replace && error.bad_data;
        let mut attempt = |index| {
            if job.is_cancelled() || chunk.assembly().has_failed_before(chunk.rows().start) {
                return Err(Error::Stopped("the batch was given up".into()));
            }
            let (at, slots) = (dataset.locate(index), Some(chunk.row(offset)));
            match dataset.pipeline.make(at, job.draws, &mut self.cx, &mut self.row, slots) {
                Ok(()) => Ok(None),
                Err(fault) => match dataset.blame(index, fault) {
                    error if replaceable(&error) => Ok(Some(error)),
                    error => Err(error.into()),
                },
            }
        };
        if let Some(mut error) = attempt(planned.index)? {
            let mut stand_in = None;
            for index in job.epoch.stand_ins(planned.position).take(MOST_STAND_INS_TRIED) {
                // A bad stand-in is not counted here; it is when its own turn comes.
                if index != planned.index && attempt(index)?.is_none() {
                    stand_in = Some(index);
                    break;
                }
            }
            let Some(index) = stand_in else {
                error.reason += ". Every sample tried in its place failed too";
                return Err(error.into());
            };
            (outcome.indices[offset], outcome.valid[offset]) = (index, false);
            outcome.replaced.extend(planned.valid.then_some(error));
        }
        if !chunk.assembly().layout.certain {
            outcome.cells.push(std::mem::take(&mut self.row.cells));
        }
        Ok(())
    }
}
