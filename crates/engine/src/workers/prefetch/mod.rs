//! The prefetcher, which pins the blocks of upcoming samples and releases them after use.
//!
//! It has no thread: a worker calls it before each task, and the sources load in the background.
//! It follows the plan or, when remote workers share the plan, the samples assigned to this machine.

mod partitions;
mod plan;
mod readahead;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use feedline_core::{Access, BlockPin, lock};
use feedline_dataset::Dataset;
use feedline_scheduler::Job;
use serde::{Deserialize, Serialize};

pub use self::partitions::Slots;
pub use self::plan::PrefetchLimits;
use self::plan::Walk;
pub use self::readahead::Readahead;

/// Bounds how long a worker prefetches before it starts its own task.
const MAX_SPANS_PER_CALL: usize = 8;
/// Blocks that are in a cache take no memory, but their entries do.
const MAX_RECENT_BLOCKS: usize = 1 << 16;

/// How to prefetch assigned samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PinPolicy {
    /// The memory for blocks. It is 0 if the order makes none worth keeping.
    pub budget: u64,
    /// Whether to load whole blocks even if rows can be read alone, since the rest is needed soon.
    pub takes_blocks: bool,
}

#[derive(Default)]
pub struct Prefetcher {
    /// The rows of all earlier steps have been requested.
    covered: AtomicU64,
    /// The first unfinished step at the last call, and whether that call left budget unused.
    front: AtomicU64,
    has_room: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    walks: VecDeque<Walk>,
    /// The number of steps pushed, or of samples assigned.
    end: u64,
    /// Groups of pins, each with the value of the front at which it is released.
    pinned: Vec<(u64, Vec<BlockPin>)>,
    /// How many of those pins refer to each block.
    references: HashMap<usize, usize>,
    bytes: u64,
    peak: u64,
    recent: RecentBlocks,
}

/// The most recently assigned blocks, whose other rows are likely to be assigned later.
#[derive(Default)]
struct RecentBlocks {
    /// By branch and first row: the block's pins, and the last call that needed them.
    blocks: HashMap<(usize, u64), (Vec<BlockPin>, u64)>,
    bytes: u64,
    calls: u64,
}

impl Prefetcher {
    /// Appends the steps of `job` to the plan.
    pub fn push(&self, job: Arc<Job>) {
        let mut walk = Walk::new(job);
        let mut state = lock(&self.state);
        walk.first = state.end;
        state.end += walk.job.steps;
        state.walks.push_back(walk);
        self.has_room.store(true, Relaxed);
    }

    /// Forgets all jobs and releases their pins. The recent blocks stay.
    pub fn clear(&self) {
        let mut state = lock(&self.state);
        let recent = std::mem::take(&mut state.recent);
        *state = State { peak: state.peak, recent, ..State::default() };
        self.covered.store(0, Relaxed);
    }

    pub fn clear_recent(&self) {
        lock(&self.state).recent = RecentBlocks::default();
    }

    /// The first step whose rows may not have been requested.
    pub fn covered(&self) -> u64 {
        self.covered.load(Relaxed)
    }

    /// The bytes pinned now, and their peak.
    pub fn bytes(&self) -> (u64, u64) {
        let state = lock(&self.state);
        (state.bytes, state.peak)
    }

    /// Requests the planned rows up to `step`, and further as the budget allows. Steps before
    /// `front` are finished.
    pub fn advance(
        &self,
        dataset: &Dataset,
        limits: PrefetchLimits,
        job: &Job,
        step: u64,
        front: u64,
    ) {
        let is_covered = step < self.covered();
        if is_covered && front == self.front.load(Relaxed) && !self.has_room.load(Relaxed) {
            return;
        }
        let state = if is_covered { self.state.try_lock().ok() } else { Some(lock(&self.state)) };
        let Some(mut state) = state.filter(|_| !job.is_cancelled()) else { return };
        let _released = state.release_before(front);
        let mut spare = MAX_SPANS_PER_CALL;
        while let Some(next) = state.next_step()
            && (next <= step || spare > 0)
        {
            let room = limits.budget.saturating_sub(state.bytes);
            let room = if next <= step { u64::MAX } else { room };
            let Some((end, indices)) = state.walks[0].take(dataset, limits, room) else { break };
            let pins = dataset.storage().pin(&indices, limits.skips_cached);
            state.keep_until(end.saturating_add(limits.margin), pins);
            spare = spare.saturating_sub(1);
        }
        self.covered.store(state.next_step().unwrap_or(state.end), Relaxed);
        self.front.store(front, Relaxed);
        self.has_room.store(spare == 0, Relaxed);
        // Freeing the released blocks is slow, so the lock goes first.
        drop(state);
    }

    /// Starts loading assigned samples. They stay in memory at least until the result is dropped.
    pub fn pin(
        &self,
        dataset: &Dataset,
        slots: &Slots,
        indices: &[u64],
        policy: PinPolicy,
    ) -> Vec<BlockPin> {
        let mut state = lock(&self.state);
        let RecentBlocks { blocks, bytes, calls } = &mut state.recent;
        let mut pins = Vec::new();
        let mut single_rows = Vec::new();
        *calls += 1;
        for &index in indices {
            let at = dataset.locate(index);
            let needs_block = dataset.pipeline.source(at).storage().access() == Access::Blocks;
            if needs_block && policy.budget == 0 {
                continue;
            }
            let Some(rows) = slots.block(at).filter(|_| policy.takes_blocks || needs_block) else {
                single_rows.push(index);
                continue;
            };
            let (block, last_call) = blocks.entry((at.branch, rows.start)).or_insert_with(|| {
                let mut block = Vec::new();
                dataset.storage().pin_rows(at.branch, vec![rows], true, &mut block);
                *bytes += total_bytes(&block);
                (block, 0)
            });
            if std::mem::replace(last_call, *calls) != *calls {
                pins.extend(block.iter().map(|pin| BlockPin { unit: pin.unit.clone(), ..*pin }));
            }
        }
        state.recent.evict(policy.budget);
        drop(state);
        pins.extend(dataset.storage().pin_each(single_rows.into_iter()));
        pins
    }

    /// Keeps the `pins` of `count` assigned samples until `lifetime` more have been assigned.
    pub fn keep(&self, pins: Vec<BlockPin>, count: u64, lifetime: u64) {
        let mut state = lock(&self.state);
        let assigned = state.end + count;
        state.end = assigned;
        state.keep_until(assigned + lifetime, pins);
        let _released = state.release_before(assigned);
        drop(state);
    }
}

impl State {
    /// The first step that needs rows which have not been requested.
    fn next_step(&mut self) -> Option<u64> {
        while self.walks.pop_front_if(|walk| walk.next_step() >= walk.job.steps).is_some() {}
        self.walks.front().map(|walk| walk.first + walk.next_step())
    }

    fn keep_until(&mut self, front: u64, pins: Vec<BlockPin>) {
        for pin in &pins {
            let count = self.references.entry(Arc::as_ptr(&pin.unit).addr()).or_default();
            *count += 1;
            self.bytes += if *count == 1 { pin.bytes } else { 0 };
        }
        self.peak = self.peak.max(self.bytes);
        self.pinned.push((front, pins));
    }

    /// Returns the expired pins, so that they can be dropped outside the lock.
    fn release_before(&mut self, front: u64) -> Vec<(u64, Vec<BlockPin>)> {
        let expired: Vec<_> = self.pinned.extract_if(.., |(end, _)| *end <= front).collect();
        for pin in expired.iter().flat_map(|(_, pins)| pins) {
            if let Entry::Occupied(mut count) = self.references.entry(Arc::as_ptr(&pin.unit).addr())
            {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                    self.bytes -= pin.bytes;
                }
            }
        }
        expired
    }
}

impl RecentBlocks {
    fn evict(&mut self, budget: u64) {
        if self.bytes <= budget && self.blocks.len() <= MAX_RECENT_BLOCKS {
            return;
        }
        let mut by_age: Vec<_> = self.blocks.iter().map(|(&key, &(_, call))| (call, key)).collect();
        by_age.sort_unstable();
        for (call, key) in by_age {
            let fits =
                self.bytes <= budget - budget / 8 && self.blocks.len() <= MAX_RECENT_BLOCKS / 2;
            if fits || call == self.calls {
                break;
            }
            self.bytes -= self.blocks.remove(&key).map_or(0, |(pins, _)| total_bytes(&pins));
        }
    }
}

fn total_bytes(pins: &[BlockPin]) -> u64 {
    pins.iter().map(|pin| pin.bytes).sum()
}
