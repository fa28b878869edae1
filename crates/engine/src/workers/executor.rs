//! Where a worker's samples are made: on its own thread, or in a process that it speaks for.

use std::time::Duration;

use feedline_core::{Context, Fault, Result};

use crate::batch::{Assembly, Chunk, Seat};
use crate::job::Job;
use crate::pipeline::Row;
use crate::scheduler::Attempt;
use crate::{Batch, Dataset};

/// A sample to make. Those that are wanted next, if all goes well, come after it.
pub struct Order<'a> {
    pub attempt: Attempt,
    pub job: &'a Job,
    pub positions: &'a [u64],
    pub indices: &'a [u64],
}

pub trait Executor {
    /// Whether it can start on work at once.
    fn is_ready(&self) -> bool {
        true
    }

    /// Blocks until it can.
    fn get_ready(&mut self) {}

    /// Whether these rows are better left for `finish` to make.
    fn makes_at_finish(&self, _job: &Job, _chunk: Option<&Chunk>) -> bool {
        false
    }

    /// Makes the order's first sample into `row` and `seat`, and says how long it took.
    fn make(
        &mut self,
        order: &Order<'_>,
        seat: &mut Seat<'_>,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Duration, Fault>;

    /// Turns a filled assembly into a batch.
    fn finish(
        &mut self,
        assembly: Assembly,
        attempt: Attempt,
        job: &Job,
        cx: &mut Context,
    ) -> Result<Batch>;

    /// The index and the time of each slow sample that `finish` has made.
    fn take_slow_samples(&mut self) -> Vec<(u64, Duration)> {
        Vec::new()
    }
}

/// Makes samples on the calling thread.
pub struct Local {
    pub dataset: Dataset,
    pub beacon: std::sync::Arc<super::Beacon>,
}

impl Executor for Local {
    fn make(
        &mut self,
        order: &Order<'_>,
        seat: &mut Seat<'_>,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Duration, Fault> {
        let (index, draws) = (order.indices[0], order.job.draws_at(order.positions[0]));
        let (at, started) = (self.dataset.locate(index), cx.last_lap());
        self.beacon.start(order.attempt, seat.offset, index, started);
        self.dataset.pipeline.make(at, draws, cx, row, Some(seat))?;
        Ok(cx.end_of_work() - started)
    }

    fn finish(
        &mut self,
        assembly: Assembly,
        _: Attempt,
        _: &Job,
        _: &mut Context,
    ) -> Result<Batch> {
        self.dataset.collate(assembly)
    }
}
