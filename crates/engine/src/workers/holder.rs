//! Reading ahead for one member, which knows only the samples that were dealt to it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use feedline_core::{Access, BlockPin, lock};
use feedline_dataset::Dataset;
use serde::{Deserialize, Serialize};

use feedline_scheduler::cluster::Slots;

/// Blocks that a cache has take no memory, but their entries do.
const MAX_BLOCKS: usize = 1 << 16;

/// How a member reads ahead.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PinPolicy {
    /// The memory for blocks. With 0, the order is such that none is worth holding.
    pub budget: u64,
    /// Whether a block's other rows will soon be wanted too, even where a row could be read alone.
    pub takes_blocks: bool,
}

/// What keeps some samples in memory.
pub type Pins = Vec<Arc<Vec<BlockPin>>>;

/// What keeps a block, and the call that last wanted it.
type Block = (Arc<Vec<BlockPin>>, u64);

pub struct Holder {
    dataset: Dataset,
    slots: Arc<Slots>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By branch and first row.
    blocks: HashMap<(usize, u64), Block>,
    bytes: u64,
    calls: u64,
}

fn bytes(holds: &[BlockPin]) -> u64 {
    holds.iter().map(|hold| hold.bytes).sum()
}

impl Holder {
    pub fn new(dataset: Dataset, slots: Arc<Slots>) -> Self {
        Self { dataset, slots, state: Mutex::default() }
    }

    /// Starts to load the samples at `indices`. The latest blocks outlast the result.
    pub fn pin(&self, indices: &[u64], pin_policy: PinPolicy) -> Pins {
        let dataset = &self.dataset;
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let mut held = Pins::new();
        let mut alone = Vec::new();
        state.calls += 1;
        for &index in indices {
            let at = dataset.locate(index);
            let access = dataset.pipeline.source(at).storage().access();
            if access == Access::Blocks && pin_policy.budget == 0 {
                continue;
            }
            let block = self
                .slots
                .block(at)
                .filter(|_| pin_policy.takes_blocks || access == Access::Blocks);
            let Some(rows) = block else {
                alone.push(index);
                continue;
            };
            let (holds, wanted) =
                state.blocks.entry((at.branch, rows.start)).or_insert_with(|| {
                    let mut holds = Vec::new();
                    dataset.storage().pin_rows(at.branch, vec![rows], true, &mut holds);
                    state.bytes += bytes(&holds);
                    (Arc::new(holds), 0)
                });
            if std::mem::replace(wanted, state.calls) != state.calls {
                held.push(holds.clone());
            }
        }
        state.trim(pin_policy.budget);
        drop(guard);
        held.push(Arc::new(dataset.pin_each(alone.into_iter())));
        held
    }

    pub fn clear(&self) {
        *lock(&self.state) = State::default();
    }
}

impl State {
    fn trim(&mut self, budget: u64) {
        if self.bytes <= budget && self.blocks.len() <= MAX_BLOCKS {
            return;
        }
        let mut by_age: Vec<_> = self.blocks.iter().map(|(&key, &(_, call))| (call, key)).collect();
        by_age.sort_unstable();
        for (call, key) in by_age {
            let fits = self.bytes <= budget - budget / 8 && self.blocks.len() <= MAX_BLOCKS / 2;
            if fits || call == self.calls {
                break;
            }
            self.bytes -= self.blocks.remove(&key).map_or(0, |(holds, _)| bytes(&holds));
        }
    }
}
