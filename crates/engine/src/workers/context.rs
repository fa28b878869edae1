//! What a worker does with the rows that it has claimed.

use std::sync::Arc;
use std::time::Duration;

use feedline_core::{
    COLLATE, Context, CostFeatures, Error, READ, Result, SampleError, catch_panic,
};
use feedline_dataset::Dataset;
use feedline_dataset::batch::{BatchSlot, Chunk, Outcome};
use feedline_dataset::pipeline::{Arrival, Located, Row};
use feedline_scheduler::{Assignment, Attempt, Destination, Done, Job, OnError, Task, Work};
use feedline_telemetry::{MetricsRecorder, Observation};

use super::executor::{Executor, LoadRequest, Local};
use super::prefetch::Readahead;
use super::watchdog::Heartbeat;

/// If this many samples in a row are bad, it is not the samples.
const MAX_REPLACEMENTS_TRIED: usize = 100;
/// Updating the cost model for a quicker row of a chunk would cost a good part of that row's time.
const MIN_OBSERVED: Duration = Duration::from_micros(20);

/// What a worker keeps from one task to the next.
pub struct WorkerContext {
    pub cx: Context,
    pub heartbeat: Arc<Heartbeat>,
    pub executor: Box<dyn Executor>,
    /// The times of the latest task's samples.
    pub observations: Vec<Observation>,
    /// How many samples that task loaded, and the index of the first.
    pub loaded: (usize, u64),
    /// Its number in traces.
    pub track: u32,
    pub readahead: Readahead,
    row: Row,
    located: Vec<Located>,
}

/// The row that is being loaded.
struct Turn<'a, 'b> {
    attempt: Attempt,
    job: &'a Job,
    timed_out: &'a [SampleError],
    is_alone: bool,
    batch_slot: BatchSlot<'b>,
    /// What an actor has loaded of it.
    arrival: Option<Arrival>,
}

impl WorkerContext {
    pub fn new(executor: Box<dyn Executor>, heartbeat: Arc<Heartbeat>) -> Self {
        let mut cx = Context::default();
        cx.stage = heartbeat.stage.clone();
        Self {
            cx,
            heartbeat,
            executor,
            observations: Vec::new(),
            loaded: (0, 0),
            track: 0,
            readahead: Readahead::default(),
            row: Row::default(),
            located: Vec::new(),
        }
    }

    pub fn local(dataset: &Dataset, heartbeat: Arc<Heartbeat>) -> Self {
        let executor = Local { dataset: dataset.clone(), heartbeat: heartbeat.clone() };
        Self::new(Box::new(executor), heartbeat)
    }

    /// Does `work`. `ask` gets a batch slot from the scheduler, and `recorder` receives the events.
    pub fn run(
        &mut self,
        dataset: &Dataset,
        (attempt, work): (Attempt, Work),
        ask: &mut dyn FnMut() -> Option<Chunk>,
        recorder: &MetricsRecorder,
    ) -> Done {
        let (job, (chunk, outcome)) = match work {
            Work::Load(task) => {
                let is_an_actors = matches!(task.assigned, Assignment::Arrived(_));
                let job = task.job.clone();
                let loaded = self.load(dataset, attempt, task, ask);
                let rows = if is_an_actors { 0 } else { loaded.1.rows() };
                self.loaded = (rows, loaded.1.indices.first().copied().unwrap_or(0));
                (job, loaded)
            }
            Work::Place(job, mut chunk, mut outcome) => {
                for (offset, cells) in outcome.cells.iter_mut().enumerate() {
                    chunk.copy_in(offset, cells);
                }
                (job, (Some(chunk), outcome))
            }
        };
        let Some(chunk) = chunk else { return Done::Loose(outcome) };
        // Once the chunk is released, another worker may hand its batch to the user at any moment.
        if !self.cx.meter.events.is_empty() {
            recorder.open().meter.absorb_events(&mut self.cx.meter);
        }
        let finish = |assembly| {
            job.finish(dataset, self.executor.finish(assembly, attempt, &job, &mut self.cx)?)
        };
        let done = Done::placed(chunk, outcome, finish);
        for (index, time) in self.executor.take_slow_samples() {
            let features = CostFeatures::default();
            self.observations.push(Observation { index, features, time: time.as_secs_f64() });
        }
        self.cx.lap(COLLATE);
        done
    }

    fn load(
        &mut self,
        dataset: &Dataset,
        attempt: Attempt,
        task: Task,
        ask: &mut dyn FnMut() -> Option<Chunk>,
    ) -> (Option<Chunk>, Outcome) {
        let Task { job, step, rows, destination, timed_out, assigned, .. } = task;
        let mut arrivals =
            if let Assignment::Arrived(all) = assigned { all } else { Vec::new() }.into_iter();
        let mut outcome = Outcome::planned(rows.clone().map(|row| job.row(step, row)));
        let batch_slot = match destination {
            Destination::BatchSlots(chunk) if self.executor.loads_at_finish(&job, Some(&chunk)) => {
                return (Some(chunk), outcome);
            }
            _ if self.executor.loads_at_finish(&job, None) => return (None, outcome),
            Destination::BatchSlots(chunk) => BatchSlot::taken(chunk),
            Destination::AskLater => BatchSlot::on_demand(ask),
            Destination::Loose => BatchSlot::default(),
        };
        let is_alone = rows.len() == 1;
        let timed_out = &timed_out;
        let mut turn = Turn { attempt, job: &job, timed_out, is_alone, batch_slot, arrival: None };
        // After a fault, going row by row finds the sample and applies the error policy.
        let by_column =
            dataset.pipeline.columnar || dataset.pipeline.tabular && turn.batch_slot.is_taken();
        let by_column = by_column && !dataset.pipeline.stops_anywhere();
        if !(by_column && self.gather(dataset, &mut turn, &mut outcome)) {
            for offset in 0..rows.len() {
                turn.batch_slot.offset = offset;
                turn.arrival = arrivals.next();
                self.readahead.give(dataset, &job, (step, rows.start + offset), |later| {
                    self.cx.enter(READ);
                    self.heartbeat.start(attempt, None, later, self.cx.last_lap());
                });
                if let Err(error) = self.make_row(dataset, &mut turn, &mut outcome) {
                    // A listed step's error is its batch's alone, which needs all its rows to end.
                    if job.epoch().is_some() {
                        outcome.split_off(offset);
                    }
                    outcome.error = Some(error);
                    break;
                }
            }
        }
        self.heartbeat.rest();
        (turn.batch_slot.into_chunk(), outcome)
    }

    fn gather(&mut self, dataset: &Dataset, turn: &mut Turn<'_, '_>, rows: &mut Outcome) -> bool {
        let Outcome { indices, positions, cells, .. } = rows;
        self.heartbeat.start(turn.attempt, Some(0), indices[0], self.cx.last_lap());
        self.located.clear();
        self.located.extend(indices.iter().map(|&index| dataset.locate(index)));
        let pipeline = &dataset.pipeline;
        let rng_root = |row: usize| turn.job.rng_root_at(positions[row]);
        let mut gather = |chunk: &mut Chunk| match pipeline.columnar {
            true => pipeline.gather(&self.located, rng_root, &mut self.cx, chunk),
            false => pipeline
                .gather_tables(&self.located, rng_root, &mut self.cx, chunk)
                .map(|loaded| *cells = loaded),
        };
        turn.batch_slot.chunk().is_some_and(|chunk| catch_panic(|| gather(chunk)).is_ok())
    }

    fn make_row(
        &mut self,
        dataset: &Dataset,
        turn: &mut Turn<'_, '_>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let offset = turn.batch_slot.offset;
        let position = outcome.positions[offset];
        let planned = outcome.indices[offset];
        let rest = (&outcome.positions[offset..], &outcome.indices[offset..]);
        if let Some(mut error) = self.try_sample(dataset, turn, rest)? {
            let mut replacement = None;
            let replacements =
                turn.job.epoch().into_iter().flat_map(|epoch| epoch.replacements(position));
            for index in replacements.take(MAX_REPLACEMENTS_TRIED) {
                // A bad replacement is not counted here; it is when its own turn comes.
                if index != planned
                    && self.try_sample(dataset, turn, (&[position], &[index]))?.is_none()
                {
                    replacement = Some(index);
                    break;
                }
            }
            let Some(index) = replacement else {
                error.reason += ". Every sample tried in its place failed too";
                return Err(error.into());
            };
            outcome.replaced.extend(outcome.valid[offset].then_some((position, error)));
            outcome.indices[offset] = index;
            outcome.valid[offset] = false;
        }
        if !turn.batch_slot.chunk().is_some_and(|chunk| chunk.assembly().layout.certain) {
            outcome.cells.push(std::mem::take(&mut self.row.cells));
        }
        Ok(())
    }

    /// Loads the first of `indices`, or else returns why it should be replaced.
    fn try_sample(
        &mut self,
        dataset: &Dataset,
        turn: &mut Turn<'_, '_>,
        (positions, indices): (&[u64], &[u64]),
    ) -> Result<Option<SampleError>> {
        let index = indices[0];
        if turn.job.is_cancelled() {
            return Err(Error::Stopped("the batch was cancelled".into()));
        }
        // In a mix, an index may have had another sample in the epoch that the error is from.
        let is_this = |error: &&SampleError| {
            error.index == dataset.rotation().public_index(index)
                && (!dataset.rotation().rotates()
                    || error.location == dataset.samples().location(index))
        };
        if let Some(error) = turn.timed_out.iter().find(is_this) {
            turn.arrival = None;
            return Ok(Some(error.clone()));
        }
        let order = LoadRequest { attempt: turn.attempt, job: turn.job, positions, indices };
        let cx = &mut self.cx;
        let loaded = match turn.arrival.take() {
            Some(arrival) => {
                let offset = Some(turn.batch_slot.offset);
                self.heartbeat.start(turn.attempt, offset, index, cx.last_lap());
                let arrival = (dataset.locate(index), arrival);
                let result =
                    dataset.pipeline.finish(arrival, cx, &mut self.row, &mut turn.batch_slot);
                result.map(|()| None)
            }
            None => self.executor.load(&order, &mut turn.batch_slot, cx, &mut self.row).map(Some),
        };
        let time = match loaded {
            Ok(time) => time,
            Err(fault) => {
                // The next sample's clock must not include this one's time.
                cx.lap_running_stage();
                let error = dataset.samples().error(index, fault);
                let replaceable = turn.job.on_error == OnError::Replace && error.bad_data;
                return if replaceable { Ok(Some(error)) } else { Err(error.into()) };
            }
        };
        if let Some(time) = time.filter(|&time| turn.is_alone || time >= MIN_OBSERVED) {
            let rng_root = turn.job.rng_root_at(positions[0]);
            let features = dataset.pipeline.features(dataset.locate(index), rng_root, cx);
            self.observations.push(Observation { index, features, time: time.as_secs_f64() });
        }
        Ok(None)
    }
}
