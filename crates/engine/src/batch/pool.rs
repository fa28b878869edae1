//! Batch buffers that the user has dropped, kept for the next batches.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use feedline_core::{Buffer, Recycler, Result, Shortcuts};

use crate::lock;
use crate::process::Arena;

/// Idle buffers, within the room that the memory budget leaves.
pub struct Pool {
    state: Mutex<State>,
    process: u32,
    /// They share the budget.
    pub shortcuts: Arc<Shortcuts>,
    /// Where buffers come from, if worker processes must reach them.
    arena: Option<Arc<Arena>>,
}

#[derive(Default)]
struct State {
    /// The most recently returned last, since those are likeliest to be in a CPU cache.
    idle: VecDeque<Buffer>,
    room: usize,
    counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub idle_bytes: usize,
    pub allocated: u64,
    pub reused: u64,
}

impl Pool {
    pub fn new(arena: Option<Arc<Arena>>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            process: std::process::id(),
            shortcuts: Arc::default(),
            arena,
        })
    }

    /// A buffer of `len` bytes with arbitrary contents, which comes back when it is dropped.
    pub fn take(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        self.take_within(len..=len, len)
    }

    /// The shortest idle buffer that `suits`, or else a new one of `len` bytes.
    fn take_within(self: &Arc<Self>, suits: RangeInclusive<usize>, len: usize) -> Result<Buffer> {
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
            buffer.set_home(Arc::<Self>::downgrade(self));
        }
        Ok(buffer)
    }

    /// Limits the idle bytes, and frees what is over.
    pub fn set_room(&self, room: usize) {
        let mut state = lock(&self.state);
        state.room = room;
        state.trim();
    }

    pub fn counts(&self) -> Counts {
        lock(&self.state).counts
    }
}

impl State {
    fn trim(&mut self) {
        while self.counts.idle_bytes > self.room
            && let Some(oldest) = self.idle.pop_front()
        {
            self.counts.idle_bytes -= oldest.len();
        }
    }
}

impl Recycler for Pool {
    /// The pages beyond `len` of a new buffer take no memory until a longer result needs them.
    fn lend(self: Arc<Self>, len: usize) -> Result<Buffer> {
        self.take_within(len..=len.saturating_mul(2), len.saturating_add(len / 4))
    }

    fn recycle(&self, buffer: Buffer) {
        // In a forked child, the lock may be held by a thread that no longer exists.
        if self.process == std::process::id() {
            let mut state = lock(&self.state);
            if buffer.len() <= state.room {
                state.counts.idle_bytes += buffer.len();
                state.idle.push_back(buffer);
                state.trim();
            }
        }
    }
}
