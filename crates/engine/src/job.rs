//! One pass over an epoch, or over a part of one.

use std::sync::atomic::{AtomicBool, Ordering};

use feedline_core::seed::{Purpose, derive};
use feedline_plan::{Epoch, Planned};

use crate::OnError;

pub struct Job {
    pub epoch: Epoch,
    /// How many of the epoch's steps are to be made.
    pub steps: u64,
    /// The root of the samples' random draws.
    pub draws: u64,
    pub on_error: OnError,
    /// The batches of an earlier run, which take the place of the planned ones.
    recorded: Option<Vec<Vec<Planned>>>,
    cancelled: AtomicBool,
}

impl Job {
    pub fn new(epoch: Epoch, seed: u64, on_error: OnError) -> Self {
        let (steps, draws) = (epoch.steps(), derive(Purpose::Draws, seed, epoch.number()));
        Self { epoch, steps, draws, on_error, recorded: None, cancelled: AtomicBool::new(false) }
    }

    /// The job with `batches` for its steps. Each must have as many rows as the planned one.
    pub fn replaying(self, batches: Vec<Vec<Planned>>) -> Self {
        Self { steps: batches.len() as u64, recorded: Some(batches), ..self }
    }

    #[inline]
    pub fn row(&self, step: u64, row: usize) -> Planned {
        match &self.recorded {
            Some(batches) => batches[step as usize][row],
            None => self.epoch.row(step, row),
        }
    }

    /// Makes workers give up its rows after their current sample.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}
