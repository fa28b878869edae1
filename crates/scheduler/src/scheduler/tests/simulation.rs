//! The real scheduler under a virtual clock, with workers and a user that only let time pass.

use std::sync::Arc;

use feedline_core::{Array, CostFeatures, DType, Error, Fault, Field, SampleError, Schema, Value};
use feedline_dataset::batch::{Layout, Outcome, Pool};
use feedline_plan::{Cursor, Last, Order, Plan};
use feedline_telemetry::Observation;

use super::remote::Actors;
use crate::{
    Assignment, Attempt, Destination, Done, Job, Limits, OnError, Policy, Scheduler, Task, Work,
};

/// Each sample is its own index, in this many bytes.
pub const ROW_BYTES: usize = 8;

/// What becomes of a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Takes(f64),
    FailsAfter(f64),
    TimesOutAfter(f64),
}

#[derive(Clone)]
pub struct World {
    pub plan: Plan,
    pub workers: usize,
    /// The memory budget, in batches.
    pub buffer: usize,
    pub policy: Policy,
    pub on_error: OnError,
    /// Whether the samples' layout is known beforehand.
    pub declared: bool,
    pub user_step: f64,
    /// By index. Each error happens once, so that trying again gets past it.
    pub fates: Vec<Fate>,
    /// By index; empty if unknown.
    pub sizes: Arc<Vec<u64>>,
    /// It decides the lives of actors, if there are any.
    pub actors: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Delivery {
    pub time: f64,
    pub epoch: u64,
    pub step: u64,
    pub positions: Vec<u64>,
    pub indices: Vec<u64>,
    pub valid: Vec<bool>,
}

struct Busy {
    until: f64,
    attempt: Attempt,
    work: Work,
}

pub struct Simulation {
    world: World,
    pub scheduler: Scheduler,
    pub cursor: Cursor,
    pub now: f64,
    busy: Vec<Busy>,
    actors: Option<Actors>,
    pub deliveries: Vec<Delivery>,
    pub errors: Vec<u64>,
    /// The time and the index of each sample that was started.
    pub starts: Vec<(f64, u64)>,
}

impl World {
    pub fn new(costs: Vec<f64>, batch_size: u64, workers: usize, buffer: usize) -> Self {
        let samples = costs.len() as u64;
        let mean = costs.iter().sum::<f64>() / samples as f64;
        Self {
            plan: Plan {
                samples,
                order: Order::Full,
                weights: None,
                seed: 0,
                batch_size,
                rank: 0,
                world_size: 1,
                last: Last::Keep,
            },
            workers,
            buffer,
            policy: Policy { predicts: true, ..Policy::default() },
            on_error: OnError::Raise,
            declared: false,
            user_step: 1.15 * batch_size as f64 * mean / workers as f64,
            fates: costs.into_iter().map(Fate::Takes).collect(),
            sizes: Arc::default(),
            actors: None,
        }
    }

    pub fn start(&self, cursor: Cursor) -> Simulation {
        let rows = self.plan.largest_batch() as usize;
        let limits = Limits {
            span: None,
            memory: self.buffer * rows * ROW_BYTES,
            workers: self.workers,
            rows,
            batches: None,
            overtaking: 0,
        };
        let known = Schema::new(vec![Field::array("n", DType::U64, &[])]);
        let layout = Layout::declared(&if self.declared { known } else { Schema::unknown() });
        let sizes = self.sizes.clone();
        let estimate = Box::new(move |index, _| features(&sizes, index));
        let policy =
            Policy { predicts: self.policy.predicts && self.actors.is_none(), ..self.policy };
        let mut scheduler = Scheduler::new(limits, policy, layout, Pool::new(None), estimate);
        let mut simulation = Simulation {
            world: self.clone(),
            actors: self.actors.map(|seed| Actors::for_scheduler(&mut scheduler, seed)),
            scheduler,
            cursor,
            now: 0.0,
            busy: Vec::new(),
            deliveries: Vec::new(),
            errors: Vec::new(),
            starts: Vec::new(),
        };
        simulation.restart();
        simulation
    }
}

fn features(sizes: &[u64], index: u64) -> CostFeatures {
    CostFeatures::of_size(sizes.get(index as usize).copied().unwrap_or(0))
}

fn blame(index: u64, fault: Fault) -> SampleError {
    fault.at(index, index.to_string(), "the simulation".into())
}

impl Simulation {
    /// Drops all work, as after an error. Workers stay busy with what they have.
    pub fn restart(&mut self) {
        drop(self.scheduler.clear());
        self.push(&self.cursor.clone());
        self.push(&Cursor::at(self.cursor.epoch() + 1, 0));
    }

    fn push(&mut self, cursor: &Cursor) {
        let World { plan, on_error, .. } = &self.world;
        self.scheduler.push(Job::planned(plan.rest_of_epoch(cursor), None, plan.seed, *on_error));
    }

    /// Runs the user's loop for `steps` steps, and returns the share of the time that it did not
    /// wait.
    pub fn run(&mut self, steps: u64) -> f64 {
        let started = self.now;
        for _ in 0..steps {
            self.take();
            let step_ends = self.now + self.world.user_step;
            while self.work_until(step_ends) {}
            self.now = step_ends;
        }
        steps as f64 * self.world.user_step / (self.now - started)
    }

    fn take(&mut self) {
        let asked = self.now;
        let batch = loop {
            assert!(self.actors.is_none() || self.now < asked + 600.0, "the dispatcher is stuck");
            let was_ready = self.scheduler.is_ready();
            let taken = self.scheduler.take(self.now).map(|(_, result)| result);
            assert_eq!(was_ready, taken.is_some());
            match taken {
                Some(Ok(batch)) => break batch,
                Some(Err(Error::Sample(error))) => {
                    self.errors.push(error.index);
                    self.world.fates[error.index as usize] = Fate::Takes(1e-3);
                    self.restart();
                }
                Some(Err(other)) => panic!("{other}"),
                None => assert!(self.work_until(f64::INFINITY), "the scheduler is stuck"),
            }
        };
        assert_eq!(batch.array("n").and_then(Array::as_slice), Some(&batch.indices[..]));
        let plan = &self.world.plan;
        let epoch = self.cursor.epoch();
        let time = self.now;
        let step = self.cursor.position() / plan.stride();
        assert!(self.cursor.advance_with(plan, &batch.positions));
        if self.cursor.end_epoch_if_done(plan) {
            self.push(&Cursor::at(epoch + 2, 0));
        }
        let positions = batch.positions;
        let indices = batch.indices;
        let valid = batch.valid;
        self.deliveries.push(Delivery { time, epoch, step, positions, indices, valid });
    }

    /// Gives free workers work, and ends the first work that ends by `limit`, if any does.
    fn work_until(&mut self, limit: f64) -> bool {
        if let Some(actors) = &mut self.actors {
            actors.act(
                &mut self.scheduler,
                &self.world.fates,
                self.busy.len() < self.world.workers,
                self.now,
            );
        }
        while self.busy.len() < self.world.workers
            && let Some((attempt, work)) = self.scheduler.claim(self.now)
        {
            let mut until = self.now;
            if let Work::Load(task @ Task { assigned: Assignment::Arrived(arrivals), .. }) = &work {
                assert!(arrivals.iter().map(|own| own.seed).eq(self.outcome_of(task).indices));
            } else if let Work::Load(task) = &work {
                for index in self.outcome_of(task).indices {
                    self.starts.push((until, index));
                    let (Fate::Takes(time) | Fate::FailsAfter(time) | Fate::TimesOutAfter(time)) =
                        self.world.fates[index as usize];
                    until += time;
                }
            }
            self.busy.push(Busy { until, attempt, work });
        }
        let first = self.busy.iter().enumerate().min_by(|a, b| a.1.until.total_cmp(&b.1.until));
        let of_actors = self.actors.as_ref().and_then(|actors| actors.next_event(&self.scheduler));
        if let Some(time) =
            of_actors.filter(|&time| time <= first.map_or(limit, |(_, busy)| busy.until.min(limit)))
        {
            self.now = self.now.max(time);
            return true;
        }
        let Some((first, _)) = first.filter(|(_, busy)| busy.until <= limit) else { return false };
        let Busy { until, attempt, work } = self.busy.remove(first);
        self.now = until;
        self.end(attempt, work);
        true
    }

    /// The task's rows, with a replacement for one that has timed out.
    fn outcome_of(&self, task: &Task) -> Outcome {
        let mut outcome =
            Outcome::planned(task.rows.clone().map(|row| task.job.row(task.step, row)));
        if !task.timed_out.is_empty() {
            let is_new = |index: &u64| task.timed_out.iter().all(|error| error.index != *index);
            let replacement =
                task.job.epoch().unwrap().replacements(outcome.positions[0]).find(is_new);
            outcome.indices[0] = replacement.unwrap();
            outcome.valid[0] = false;
        }
        outcome
    }

    fn end(&mut self, attempt: Attempt, work: Work) {
        let mut observations = Vec::new();
        let (chunk, mut outcome) = match work {
            Work::Place(_, chunk, outcome) => (Some(chunk), outcome),
            Work::Load(task) => {
                let mut outcome = self.outcome_of(&task);
                for (offset, index) in outcome.indices.clone().into_iter().enumerate() {
                    let error = || blame(index, Fault::bad_data("as planned"));
                    match self.world.fates[index as usize] {
                        Fate::Takes(time) => {
                            let value = Array::from_vec(vec![index], &[]).map(Value::Array).ok();
                            outcome.cells.push(vec![("n".into(), value)]);
                            let features = features(&self.world.sizes, index);
                            observations.push(Observation { index, features, time });
                        }
                        Fate::FailsAfter(_) => {
                            outcome.split_off(offset);
                            outcome.error = Some(error().into());
                            break;
                        }
                        Fate::TimesOutAfter(_) => {
                            self.scheduler.time_out(attempt, offset, error());
                            assert!(self.scheduler.batch_slot(attempt).is_none());
                            return;
                        }
                    }
                }
                let chunk = match task.destination {
                    Destination::BatchSlots(chunk) => Some(chunk),
                    Destination::AskLater if outcome.rows() > 0 => {
                        self.scheduler.batch_slot(attempt)
                    }
                    _ => None,
                };
                (chunk, outcome)
            }
        };
        let done = match chunk {
            Some(mut chunk) => {
                for (offset, cells) in outcome.cells.iter_mut().enumerate() {
                    chunk.copy_in(offset, cells);
                }
                Done::placed(chunk, outcome, |assembly| assembly.finish(false, blame))
            }
            None => Done::Loose(outcome),
        };
        drop(self.scheduler.finish(attempt, done, &observations, self.now));
    }
}
