//! What a worker does with the rows that it has claimed.

use std::sync::Arc;
use std::time::Duration;

use feedline_core::{COLLATE, Context, Error, Result, SampleError};

use super::watchdog::Beacon;
use crate::batch::{Chunk, Outcome, Seat};
use crate::dataset::Located;
use crate::job::Job;
use crate::pipeline::Row;
use crate::scheduler::{Attempt, Destination, Done, Observation, Task, Work};
use crate::{Dataset, OnError};

/// If this many samples in a row are bad, it is not the samples.
const MOST_STAND_INS_TRIED: usize = 100;
/// Telling the cost model of a quicker row of a chunk would cost a good part of it.
const LEAST_OBSERVED: Duration = Duration::from_micros(20);

/// What a worker keeps from one task to the next.
pub struct Workbench {
    pub cx: Context,
    pub beacon: Arc<Beacon>,
    /// The times of the latest task's samples.
    pub observations: Vec<Observation>,
    row: Row,
    located: Vec<Located>,
}

/// The row that is being made.
struct Turn<'a, 'b> {
    attempt: Attempt,
    job: &'a Job,
    timed_out: &'a [SampleError],
    is_alone: bool,
    seat: Seat<'b>,
}

impl Workbench {
    pub fn new(beacon: Arc<Beacon>) -> Self {
        let mut cx = Context::default();
        cx.stage = beacon.stage.clone();
        Self { cx, beacon, observations: Vec::new(), row: Row::default(), located: Vec::new() }
    }

    /// Does `work`. `ask` gets a seat from the scheduler.
    pub fn run(
        &mut self,
        dataset: &Dataset,
        (attempt, work): (Attempt, Work),
        ask: &mut dyn FnMut() -> Option<Chunk>,
    ) -> Done {
        let (chunk, outcome) = match work {
            Work::Make(task) => self.make(dataset, attempt, task, ask),
            Work::Place(mut chunk, mut outcome) => {
                for (offset, cells) in outcome.cells.iter_mut().enumerate() {
                    chunk.copy_in(offset, cells);
                }
                (Some(chunk), outcome)
            }
        };
        let Some(chunk) = chunk else { return Done::Loose(outcome) };
        let done = Done::seated(chunk, outcome, |index, fault| dataset.blame(index, fault));
        self.cx.lap(COLLATE);
        done
    }

    fn make(
        &mut self,
        dataset: &Dataset,
        attempt: Attempt,
        task: Task,
        ask: &mut dyn FnMut() -> Option<Chunk>,
    ) -> (Option<Chunk>, Outcome) {
        let Task { job, step, rows, destination, timed_out } = task;
        let mut outcome = Outcome::planned(rows.clone().map(|row| job.row(step, row)));
        let seat = match destination {
            Destination::Seats(chunk) => Seat::taken(chunk),
            Destination::AskLater => Seat::on_demand(ask),
            Destination::Loose => Seat::default(),
        };
        let mut turn =
            Turn { attempt, job: &job, timed_out: &timed_out, is_alone: rows.len() == 1, seat };
        // After a fault, going row by row finds the sample and applies the error policy.
        if !(dataset.pipeline.columnar && self.gather(dataset, &mut turn, &outcome.indices)) {
            for offset in 0..rows.len() {
                turn.seat.offset = offset;
                if let Err(error) = self.make_row(dataset, &mut turn, &mut outcome) {
                    outcome.split_off(offset);
                    outcome.error = Some(error);
                    break;
                }
            }
        }
        self.beacon.rest();
        (turn.seat.into_chunk(), outcome)
    }

    fn gather(&mut self, dataset: &Dataset, turn: &mut Turn<'_, '_>, indices: &[u64]) -> bool {
        self.beacon.start(turn.attempt, 0, indices[0], self.cx.last_lap());
        self.located.clear();
        self.located.extend(indices.iter().map(|&index| dataset.locate(index)));
        let (pipeline, draws) = (&dataset.pipeline, turn.job.draws);
        let gather = |chunk| pipeline.gather(&self.located, draws, &mut self.cx, chunk).is_ok();
        turn.seat.chunk().is_some_and(gather)
    }

    fn make_row(
        &mut self,
        dataset: &Dataset,
        turn: &mut Turn<'_, '_>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let offset = turn.seat.offset;
        let (position, planned) = (outcome.positions[offset], outcome.indices[offset]);
        if let Some(mut error) = self.try_sample(dataset, turn, planned)? {
            let mut stand_in = None;
            for index in turn.job.epoch.stand_ins(position).take(MOST_STAND_INS_TRIED) {
                // A bad stand-in is not counted here; it is when its own turn comes.
                if index != planned && self.try_sample(dataset, turn, index)?.is_none() {
                    stand_in = Some(index);
                    break;
                }
            }
            let Some(index) = stand_in else {
                error.reason += ". Every sample tried in its place failed too";
                return Err(error.into());
            };
            outcome.replaced.extend(outcome.valid[offset].then_some((position, error)));
            (outcome.indices[offset], outcome.valid[offset]) = (index, false);
        }
        if !turn.seat.chunk().is_some_and(|chunk| chunk.assembly().layout.certain) {
            outcome.cells.push(std::mem::take(&mut self.row.cells));
        }
        Ok(())
    }

    /// Makes the sample at `index`, or else says why another should stand in for it.
    fn try_sample(
        &mut self,
        dataset: &Dataset,
        turn: &mut Turn<'_, '_>,
        index: u64,
    ) -> Result<Option<SampleError>> {
        if turn.job.is_cancelled() {
            return Err(Error::Stopped("the batch was given up".into()));
        }
        if let Some(error) = turn.timed_out.iter().find(|error| error.index == index) {
            return Ok(Some(error.clone()));
        }
        let (pipeline, at, started) =
            (&dataset.pipeline, dataset.locate(index), self.cx.last_lap());
        let (draws, cx) = (turn.job.draws, &mut self.cx);
        self.beacon.start(turn.attempt, turn.seat.offset, index, started);
        if let Err(fault) = pipeline.make(at, draws, cx, &mut self.row, Some(&mut turn.seat)) {
            // The next sample's clock must not include this one's time.
            cx.lap_running_stage();
            let error = dataset.blame(index, fault);
            let replaceable = turn.job.on_error == OnError::Replace && error.bad_data;
            return if replaceable { Ok(Some(error)) } else { Err(error.into()) };
        }
        let time = cx.last_lap() - started;
        if turn.is_alone || time >= LEAST_OBSERVED {
            let effort = pipeline.effort(at, draws, cx);
            self.observations.push(Observation { index, effort, time: time.as_secs_f64() });
        }
        Ok(None)
    }
}
