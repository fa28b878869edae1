//! What the scheduler gives a worker, and what it hears back.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::{Error, Result, SampleError};
use feedline_dataset::Batch;
use feedline_dataset::batch::{Assembly, Chunk, Outcome};
use feedline_dataset::pipeline::Arrival;

use crate::Job;
use crate::dispatcher::Id;

/// Names one piece of work. Once the scheduler has abandoned it, all that it reports is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attempt(pub(super) u64);

pub enum Work {
    Load(Task),
    /// Copy rows that were loaded before they had a batch slot.
    Place(Arc<Job>, Chunk, Outcome),
}

/// Consecutive rows of one of a job's steps.
pub struct Task {
    pub job: Arc<Job>,
    pub step: u64,
    /// The same step, counted through all jobs.
    pub stream_step: u64,
    pub rows: Range<usize>,
    pub destination: Destination,
    /// The samples that have timed out, and are not to be tried again.
    pub timed_out: Vec<SampleError>,
    pub assigned: Assignment,
}

/// How rows came to a worker of a loader that has actors.
pub enum Assignment {
    No,
    /// An actor has loaded them.
    Arrived(Vec<Arrival>),
    Here {
        /// The indices to read ahead.
        coming: Vec<u64>,
        /// The actor on which the row has failed, and how.
        failure: Option<(Id, String)>,
    },
}

pub enum Destination {
    BatchSlots(Chunk),
    /// Ask the scheduler for a batch slot at the last pass. There may be none yet.
    AskLater,
    /// Memory of the rows' own.
    Loose,
}

/// What became of some work.
pub enum Done {
    Placed {
        rows: usize,
        loose_bytes: usize,
        /// What became of the row after those.
        error: Option<Error>,
        /// The batch, if these were its last rows.
        batch: Option<Result<Batch>>,
    },
    Loose(Outcome),
}

impl Done {
    /// Hands in `outcome`, whose values are in the slots of `chunk` as far as they fit.
    /// `finish` makes the batch, if these are its last rows.
    pub fn placed(
        chunk: Chunk,
        outcome: Outcome,
        finish: impl FnOnce(Assembly) -> Result<Batch>,
    ) -> Self {
        let rows = outcome.rows();
        let loose_bytes = outcome.loose_bytes();
        let error = outcome.error.clone();
        chunk.assembly().record(chunk.rows().start, outcome);
        let batch = chunk.release().map(finish);
        Done::Placed { rows, loose_bytes, error, batch }
    }
}
