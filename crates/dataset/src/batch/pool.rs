//! Batch buffers that the user has dropped, kept for the next batches.
//!
//! They do not ask for huge pages. That gains nothing once buffers are reused, and in a virtual
//! machine it can double the time to the first batch.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use feedline_core::{Buffer, Result, SeekIndexes, lock};
use feedline_sys::{AllocError, Arena, Recycler};

/// Idle buffers, within what is left of the memory budget.
pub struct Pool {
    state: Mutex<State>,
    process: u32,
    /// The seek indexes, which share that budget.
    pub seek_indexes: Arc<SeekIndexes>,
    /// Where buffers come from, if worker processes must be able to write them.
    arena: Option<Arc<Arena>>,
}

#[derive(Default)]
struct State {
    /// The most recently returned last, since those are likeliest to be in a CPU cache.
    idle: VecDeque<Buffer>,
    capacity: usize,
    counts: PoolCounts,
}

/// A pool's statistics.
#[derive(Clone, Copy, Default)]
pub struct PoolCounts {
    /// The size of its idle buffers.
    pub idle_bytes: usize,
    /// How many buffers were allocated.
    pub allocated: u64,
    /// How many were reused.
    pub reused: u64,
}

impl Pool {
    /// An empty pool. For worker processes, it has an arena to allocate from and their seek indexes.
    pub fn new(shared: Option<(Arc<Arena>, Arc<SeekIndexes>)>) -> Arc<Self> {
        let (arena, seek_indexes) = shared.unzip();
        Arc::new(Self {
            state: Mutex::default(),
            process: std::process::id(),
            seek_indexes: seek_indexes.unwrap_or_default(),
            arena,
        })
    }

    /// A buffer of `len` bytes with arbitrary contents, which returns here when it is dropped.
    pub(crate) fn take(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        Ok(self.take_within(len..=len, len)?)
    }

    /// The shortest idle buffer whose length is in `suits`, or else a new one of `len` bytes.
    fn take_within(
        self: &Arc<Self>,
        suits: RangeInclusive<usize>,
        len: usize,
    ) -> Result<Buffer, AllocError> {
        let mut state = lock(&self.state);
        let lengths = state.idle.iter().map(Buffer::len).enumerate().rev();
        let found = lengths.filter(|(_, len)| suits.contains(len)).min_by_key(|&(_, len)| len);
        let mut buffer = match found.and_then(|(at, _)| state.idle.remove(at)) {
            Some(buffer) => {
                state.counts.idle_bytes -= buffer.len();
                state.counts.reused += 1;
                buffer
            }
            None => {
                state.counts.allocated += 1;
                self.arena.as_ref().map_or_else(|| Buffer::zeroed(len), |arena| arena.take(len))?
            }
        };
        if len > 0 {
            buffer.set_pool(Arc::<Self>::downgrade(self));
        }
        Ok(buffer)
    }

    /// Limits the idle bytes, and frees any excess.
    pub fn set_room(&self, capacity: usize) {
        let mut state = lock(&self.state);
        state.capacity = capacity;
        state.trim();
    }

    /// Its statistics so far.
    pub fn counts(&self) -> PoolCounts {
        lock(&self.state).counts
    }
}

impl State {
    fn trim(&mut self) {
        while self.counts.idle_bytes > self.capacity
            && let Some(oldest) = self.idle.pop_front()
        {
            self.counts.idle_bytes -= oldest.len();
        }
    }
}

impl Recycler for Pool {
    /// The pages beyond `len` of a new buffer take no memory until a longer result needs them.
    fn acquire(self: Arc<Self>, len: usize) -> Result<Buffer, AllocError> {
        self.take_within(len..=len.saturating_mul(2), len.saturating_add(len / 4))
    }

    fn recycle(&self, buffer: Buffer) {
        // In a forked child, the lock may be held by a thread that no longer exists.
        if self.process == std::process::id() {
            let mut state = lock(&self.state);
            if buffer.len() <= state.capacity {
                state.counts.idle_bytes += buffer.len();
                state.idle.push_back(buffer);
                state.trim();
            }
        }
    }
}
