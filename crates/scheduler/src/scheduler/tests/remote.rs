//! Actors for the simulation. They come, die and hang at random.

use feedline_core::seed::Rng;
use feedline_dataset::pipeline::Arrival;

use super::simulation::{Fate, ROW_BYTES};
use crate::dispatcher::{Dispatcher, Id, Locality, Situation, Terms};
use crate::{Offload, Scheduler};

const SLOTS: u64 = 16;
const TICK: f64 = 0.1;

/// A request, and when it is answered. A sample's seed is its index.
struct Answer {
    due: f64,
    to: (Id, u64),
    rows: Vec<(f64, Result<Arrival, String>)>,
}

pub struct Actors {
    rng: Rng,
    living: Vec<Id>,
    latest: Id,
    answers: Vec<Answer>,
    local_threads: usize,
    next_tick: f64,
}

impl Actors {
    pub fn for_scheduler(scheduler: &mut Scheduler, seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let limits = scheduler.window().limits;
        let local_threads = if rng.chance(0.5) { limits.workers } else { 0 };
        let dispatcher = Dispatcher::new(Terms {
            locality: [Locality::Free, Locality::Blocks, Locality::Cached][rng.below(3) as usize],
            weights: vec![1; SLOTS as usize],
            local_threads,
            memory: ROW_BYTES * [0, 3, 30, 3000][rng.below(4) as usize],
            batch_rows: limits.rows,
        });
        let slot_of = Box::new(|index| (index % SLOTS) as u16);
        scheduler.offload = Some(Offload { dispatcher, slot_of, prefetch_depth: 4 });
        Self {
            rng,
            living: Vec::new(),
            latest: 0,
            answers: Vec::new(),
            local_threads,
            next_tick: 0.0,
        }
    }

    /// When they next have something to do, if any row is with the dispatcher.
    pub fn next_event(&self, scheduler: &Scheduler) -> Option<f64> {
        let due = self.answers.iter().map(|answer| answer.due);
        scheduler.offload.as_ref()?.dispatcher.is_busy().then(|| due.fold(self.next_tick, f64::min))
    }

    /// Does what a loader's dispatch does.
    pub fn act(
        &mut self,
        scheduler: &mut Scheduler,
        fates: &[Fate],
        has_idle_thread: bool,
        now: f64,
    ) {
        scheduler.assign();
        let is_low = scheduler.window().is_low();
        let is_urgent = scheduler.is_urgent();
        let dispatcher = &mut scheduler.offload.as_mut().unwrap().dispatcher;
        for Answer { to, rows, .. } in self.answers.extract_if(.., |answer| answer.due <= now) {
            let bytes = rows.len() * ROW_BYTES;
            dispatcher.answer(to, rows, bytes, now);
        }
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            if self.rng.chance([0.7, 0.2, 0.05, 0.0][self.living.len()]) {
                self.latest += 1;
                dispatcher.join(
                    *self.living.push_mut(self.latest),
                    self.rng.below(99),
                    1 + self.rng.below(2) as usize,
                );
            }
            let situation = Situation {
                is_low,
                has_idle_thread,
                local_threads: self.local_threads,
                local_row_seconds: None,
            };
            let stuck = dispatcher.share(now, situation);
            for id in self.living.extract_if(.., |id| stuck.contains(id) || self.rng.chance(0.02)) {
                dispatcher.leave(id, id % 4 > 0);
            }
        }
        while let Some((id, request, samples)) = dispatcher.request(now, is_urgent) {
            let row = |index: u64| match fates[index as usize] {
                Fate::Takes(time) => {
                    (time, Ok(Arrival { seed: index, fields: Vec::new(), described: None }))
                }
                Fate::FailsAfter(time) => (time, Err(String::new())),
                Fate::TimesOutAfter(_) => (f64::INFINITY, Err(String::new())),
            };
            let rows: Vec<_> = samples.iter().map(|sample| row(sample.index)).collect();
            let due = now + rows.iter().map(|(time, _)| time).sum::<f64>();
            self.answers.push(Answer { due, to: (id, request), rows });
        }
    }
}
