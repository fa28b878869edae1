//! Buffers in shared memory. Freed ones stay warm for a while, since fresh pages cost more than a copy.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use crate::buffer::{AllocError, Buffer, Result};
use crate::lock;
use crate::shared_mapping::{Mapping, segment_at};

/// The largest page of any system, so that a block can always be released whole.
const GRAIN: usize = 64 << 10;
/// Warm blocks may take this much, and twice what is in use.
const ALWAYS_WARM: usize = 32 << 20;

/// The shared memory of one loader.
pub struct Arena {
    /// The file that the buffers are in.
    pub mapping: Mapping,
    state: Mutex<State>,
    process: u32,
}

#[derive(Default)]
struct State {
    /// The length of the file.
    end: u64,
    /// Free blocks that still have their pages, as offset and size. The latest is last.
    warm: VecDeque<(u64, usize)>,
    /// The offsets of those that do not, by size.
    cold: HashMap<usize, Vec<u64>>,
    used_bytes: usize,
    warm_bytes: usize,
    max_warm: usize,
}

/// Keeps a block out of the free lists.
struct Block {
    arena: Arc<Arena>,
    offset: u64,
    size: usize,
}

/// Sizes go in steps of an eighth, so that samples of varying size can reuse each other's blocks.
fn block_size(len: usize) -> Option<usize> {
    let step = (len.checked_next_power_of_two()? / 16).max(GRAIN);
    len.max(1).checked_next_multiple_of(step)
}

impl Arena {
    /// No more than `max_warm` bytes are kept beyond those in use.
    pub fn new(max_warm: usize) -> Result<Arc<Self>> {
        let state = Mutex::new(State { max_warm, ..State::default() });
        Ok(Arc::new(Self { mapping: Mapping::create()?, state, process: std::process::id() }))
    }

    /// What a worker needs to map the memory.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.mapping.file.as_fd()
    }

    /// A buffer of `len` bytes with arbitrary contents.
    pub fn take(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let size = block_size(len).filter(|&size| size < 1 << 44);
        let size =
            size.ok_or_else(|| AllocError::Shared(std::io::ErrorKind::OutOfMemory.into()))?;
        let block = Block { arena: self.clone(), offset: self.find(size)?, size };
        let start = self.mapping.address(block.offset, size)?;
        // SAFETY: the block is mapped, lies within the file, and is no other buffer's.
        Ok(unsafe { Buffer::lent(start, len, Arc::new(block)) })
    }

    fn find(&self, size: usize) -> Result<u64> {
        let mut state = lock(&self.state);
        let warm = state.warm.iter().rposition(|&(_, free)| free == size);
        let offset = if let Some((offset, _)) = warm.and_then(|at| state.warm.remove(at)) {
            state.warm_bytes -= size;
            offset
        } else if let Some(offset) = state.cold.get_mut(&size).and_then(Vec::pop) {
            offset
        } else {
            let mut offset = state.end;
            while offset + size as u64 > segment_at(offset).0.end {
                offset = segment_at(offset).0.end;
            }
            self.mapping.file.set_len(offset + size as u64).map_err(AllocError::Shared)?;
            state.end = offset + size as u64;
            offset
        };
        state.used_bytes += size;
        Ok(offset)
    }

    /// The bytes of the blocks that are in use or warm.
    pub fn bytes(&self) -> usize {
        let state = lock(&self.state);
        state.used_bytes + state.warm_bytes
    }

    /// Keeps nothing warm from now on.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.max_warm = 0;
        self.trim(&mut state);
    }

    fn trim(&self, state: &mut State) {
        while state.warm_bytes > state.max_warm.min(ALWAYS_WARM + 2 * state.used_bytes)
            && let Some((offset, size)) = state.warm.pop_front()
        {
            self.mapping.release(offset, size);
            state.warm_bytes -= size;
            state.cold.entry(size).or_default().push(offset);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A forked child's copy must not free what its parent still uses.
        if self.arena.process == std::process::id() {
            let mut state = lock(&self.arena.state);
            state.used_bytes -= self.size;
            state.warm_bytes += self.size;
            state.warm.push_back((self.offset, self.size));
            self.arena.trim(&mut state);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_buffers_never_overlap_and_another_mapping_sees_them() {
        let arena = Arena::new(1 << 20).unwrap();
        let mut rng = fastrand::Rng::with_seed(0);
        let other = Mapping::of(arena.mapping.file.try_clone().unwrap());
        let mut live: Vec<(Buffer, u8)> = Vec::new();
        for turn in 0..600u32 {
            let len = 1 + rng.usize(..if turn % 50 == 0 { 200 << 20 } else { 300_000 });
            let mut buffer = arena.take(len).unwrap();
            let value = (turn % 255 + 1) as u8;
            buffer[0] = value;
            buffer[len - 1] = value;
            live.push((buffer, value));
            if rng.f32() < 0.7 {
                live.swap_remove(rng.usize(..live.len()));
            }
        }
        live.sort_by_key(|(buffer, _)| buffer.address());
        assert!(live.is_sorted_by(|a, b| a.0.as_ptr_range().end <= b.0.as_ptr()));
        for (buffer, value) in &live {
            let offset = arena.mapping.offset(buffer.address()).unwrap();
            // SAFETY: the range is mapped and within the file.
            let seen =
                unsafe { *other.address(offset, buffer.len()).unwrap().add(buffer.len() - 1) };
            assert_eq!((buffer[0], seen), (*value, *value));
        }
    }

    #[test]
    fn freed_blocks_are_reused_and_at_last_released() {
        let arena = Arena::new(usize::MAX).unwrap();
        let address = arena.take(1_000_000).unwrap().address();
        assert_eq!(arena.take(1_010_000).unwrap().address(), address);
        assert!(arena.bytes() >= 1_000_000);
        arena.close();
        assert_eq!(arena.bytes(), 0);
        assert!(arena.take(usize::MAX).is_err() && arena.take(1 << 50).is_err());
    }
}
