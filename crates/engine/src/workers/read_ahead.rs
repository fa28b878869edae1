//! Loading the blocks and ranges that the coming steps need, and letting them go afterwards.
//!
//! It has no thread. A worker calls it before each task, and the sources load in the background.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use feedline_core::{BlockPin, lock};
use feedline_dataset::Dataset;
use feedline_plan::{Epoch, Window};
use feedline_scheduler::Job;

/// Steps are asked for together until they have about so many bytes, so that ranges can merge.
const STRETCH_BYTES: u64 = 4 << 20;
const MAX_STRETCH_ROWS: usize = 1 << 16;
/// Bounds what one worker spends on this before its own task.
const MAX_STRETCHES_AT_ONCE: usize = 8;

/// How far ahead to read.
#[derive(Clone, Copy, Debug)]
pub struct PrefetchLimits {
    /// The memory for what is loaded. What the open batches need is loaded even beyond it.
    pub budget: u64,
    pub row_bytes: u64,
    /// Whether the whole dataset is kept, so that any order is cheap.
    pub keeps_all: bool,
    /// How many steps after its own a row may still be wanted.
    pub margin: u64,
    /// Whether the rows that a cache has are left out.
    pub skips_cached: bool,
}

pub struct ReadAhead {
    prefetch_depth: PrefetchLimits,
    /// The rows of all earlier steps have been asked for.
    covered: AtomicU64,
    /// The first unfinished step at the latest call, and whether that call left room unused.
    front: AtomicU64,
    has_room: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    walks: VecDeque<Walk>,
    end: u64,
    /// Each stretch's holds, after the first step that no longer needs them.
    stretches: Vec<(u64, Vec<BlockPin>)>,
    /// How many of those share each unit.
    holders: HashMap<usize, usize>,
    bytes: u64,
    peak: u64,
}

/// What is left to ask for of one job.
struct Walk {
    job: Arc<Job>,
    first: u64,
    step: u64,
    windows: Option<VecDeque<Window>>,
}

impl ReadAhead {
    pub fn new(prefetch_depth: PrefetchLimits) -> Self {
        let (covered, front, has_room, state) = Default::default();
        Self { prefetch_depth, covered, front, has_room, state }
    }

    /// Adds the steps of `job` after all others.
    pub fn push(&self, job: Arc<Job>) {
        // One batch by itself needs only its own rows.
        let windows = job.epoch().filter(|_| job.steps > 1).and_then(|epoch| epoch.windows());
        let mut state = lock(&self.state);
        let first = state.end;
        state.end += job.steps;
        state.walks.push_back(Walk { job, first, step: 0, windows: windows.map(Into::into) });
        self.has_room.store(true, Relaxed);
    }

    /// Forgets all jobs, and lets everything go.
    pub fn clear(&self) {
        let mut state = lock(&self.state);
        *state = State { peak: state.peak, ..State::default() };
        self.covered.store(0, Relaxed);
    }

    /// The first step whose rows may not have been asked for.
    pub fn covered(&self) -> u64 {
        self.covered.load(Relaxed)
    }

    /// The budget, the bytes that are held, and the most that have been.
    pub fn bytes(&self) -> [u64; 3] {
        let state = lock(&self.state);
        [self.prefetch_depth.budget, state.bytes, state.peak]
    }

    /// Asks for the rows up to `step` of the stream, and on as far as the budget goes. Steps before
    /// `front` are finished.
    pub fn advance(&self, dataset: &Dataset, job: &Job, step: u64, front: u64) {
        let is_covered = step < self.covered();
        if is_covered && front == self.front.load(Relaxed) && !self.has_room.load(Relaxed) {
            return;
        }
        let state = if is_covered { self.state.try_lock().ok() } else { Some(lock(&self.state)) };
        let Some(mut state) = state.filter(|_| !job.is_cancelled()) else { return };
        let done: Vec<_> = state.stretches.extract_if(.., |(end, _)| *end <= front).collect();
        done.iter().flat_map(|(_, holds)| holds).for_each(|hold| state.release(hold));
        let mut spare = MAX_STRETCHES_AT_ONCE;
        while let Some(next) = state.next_step()
            && (next <= step || spare > 0)
        {
            let room = if next <= step {
                u64::MAX
            } else {
                self.prefetch_depth.budget.saturating_sub(state.bytes)
            };
            let Some((end, indices)) = state.walks[0].take(dataset, self.prefetch_depth, room)
            else {
                break;
            };
            let holds = dataset.storage().pin(&indices, self.prefetch_depth.skips_cached);
            holds.iter().for_each(|hold| state.count(hold));
            state.stretches.push((end.saturating_add(self.prefetch_depth.margin), holds));
            spare = spare.saturating_sub(1);
        }
        self.covered.store(state.next_step().unwrap_or(state.end), Relaxed);
        self.front.store(front, Relaxed);
        self.has_room.store(spare == 0, Relaxed);
        // Freeing the blocks takes a while, and need not hold up the other workers.
        drop(state);
    }
}

impl State {
    /// The first step that needs something which has not been asked for.
    fn next_step(&mut self) -> Option<u64> {
        while self.walks.pop_front_if(|walk| walk.next_step() >= walk.job.steps).is_some() {}
        self.walks.front().map(|walk| walk.first + walk.next_step())
    }

    fn count(&mut self, hold: &BlockPin) {
        let holders = self.holders.entry(Arc::as_ptr(&hold.unit).addr()).or_default();
        *holders += 1;
        self.bytes += if *holders == 1 { hold.bytes } else { 0 };
        self.peak = self.peak.max(self.bytes);
    }

    fn release(&mut self, hold: &BlockPin) {
        if let Entry::Occupied(mut holders) = self.holders.entry(Arc::as_ptr(&hold.unit).addr()) {
            *holders.get_mut() -= 1;
            if *holders.get() == 0 {
                holders.remove();
                self.bytes -= hold.bytes;
            }
        }
    }
}

impl Walk {
    fn next_step(&self) -> u64 {
        match &self.windows {
            Some(windows) => windows.front().map_or(u64::MAX, |window| window.steps.start),
            None => self.step,
        }
    }

    /// The next stretch's end in the stream and its samples, unless they need more than `room`.
    fn take(
        &mut self,
        dataset: &Dataset,
        prefetch_depth: PrefetchLimits,
        room: u64,
    ) -> Option<(u64, Vec<Range<u64>>)> {
        let job = &self.job;
        let fits = |rows: u64| rows.saturating_mul(prefetch_depth.row_bytes) <= room;
        if prefetch_depth.keeps_all && job.steps > 1 {
            (self.step, self.windows) = (job.steps, None);
            let first = job.epoch().map_or(0, Epoch::first_index);
            let all = first..first + dataset.len();
            return Some((self.first + job.steps + 1, std::iter::once(all).collect()));
        }
        if let Some((windows, epoch)) = self.windows.as_mut().zip(job.epoch()) {
            let window = windows.pop_front_if(|window| fits(window.samples))?;
            return Some((self.first + window.steps.end, epoch.indices_in(&window)));
        }
        let mut indices = Vec::new();
        while self.step < job.steps
            && fits((indices.len() + job.rows(self.step)) as u64)
            && indices.len() < MAX_STRETCH_ROWS
            && indices.len() as u64 * prefetch_depth.row_bytes
                < STRETCH_BYTES.min(prefetch_depth.budget / 8 + 1)
        {
            let rows = (0..job.rows(self.step)).map(|row| job.row(self.step, row).index);
            indices.extend(rows.map(|index| index..index + 1));
            self.step += 1;
        }
        (!indices.is_empty()).then_some((self.first + self.step, indices))
    }
}
