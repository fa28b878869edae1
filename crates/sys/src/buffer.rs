//! Aligned byte buffers, which can return to a pool when they are dropped.

use std::any::Any;
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::{fmt, mem};

/// Read-only memory with any owner, such as a NumPy array.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// The system refused to allocate memory.
#[derive(Debug)]
pub enum AllocError {
    /// The memory was for this process alone.
    Private {
        /// The size that was requested.
        bytes: usize,
    },
    /// The memory was to be shared with worker processes.
    Shared(std::io::Error),
}

impl fmt::Display for AllocError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Private { bytes } => write!(f, "could not allocate {bytes} bytes"),
            Self::Shared(error) => {
                write!(f, "could not get shared memory for worker processes: {error}")
            }
        }
    }
}

impl std::error::Error for AllocError {}

pub(crate) type Result<T> = std::result::Result<T, AllocError>;

/// A cache line: enough for every element type and every vector width.
const ALIGNMENT: usize = 64;

/// Takes back buffers when their last user drops them.
pub trait Recycler: Send + Sync {
    /// Receives a dropped buffer, which no longer refers to the pool.
    fn recycle(&self, buffer: Buffer);

    /// A buffer of at least `len` bytes, which returns to the pool when it is dropped.
    fn acquire(self: Arc<Self>, len: usize) -> Result<Buffer>;
}

/// The allocator reuses smaller buffers by itself. A larger one would fault in every page anew.
const MIN_RECYCLED_BYTES: usize = 256 << 10;

thread_local! {
    static RECYCLER: RefCell<Option<Weak<dyn Recycler>>> = const { RefCell::new(None) };
}

/// Makes [`Buffer::at_least`] take its buffers from `recycler`, on this thread.
pub fn recycle_through(recycler: Weak<dyn Recycler>) {
    RECYCLER.set(Some(recycler));
}

/// A mutable slice of initialised bytes. Memory that it allocates itself is aligned to 64 bytes.
pub struct Buffer {
    /// Points into what `owner` keeps alive.
    start: *mut u8,
    len: usize,
    owner: Owner,
    pool: Option<Weak<dyn Recycler>>,
}

enum Owner {
    Own(Vec<u8>),
    Borrowed {
        _kept: Arc<dyn Any + Send + Sync>,
    },
    /// Others read the same bytes, so a write copies them first.
    Shared {
        _kept: SharedBytes,
    },
}

// SAFETY: the pointer stands for a slice that the buffer keeps alive, and is used as one.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Default for Buffer {
    fn default() -> Self {
        let start = std::ptr::without_provenance_mut(ALIGNMENT);
        Self { start, len: 0, owner: Owner::Own(Vec::new()), pool: None }
    }
}

impl Buffer {
    /// Allocates `len` zero bytes. Large buffers take physical memory only as they are written.
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut memory: Vec<u8> = len
            .checked_add(ALIGNMENT)
            .and_then(|padded| bytemuck::allocation::try_zeroed_vec(padded).ok())
            .ok_or(AllocError::Private { bytes: len })?;
        let start = memory.as_mut_ptr().wrapping_add(memory.as_ptr().align_offset(ALIGNMENT));
        Ok(Self { start, len, owner: Owner::Own(memory), pool: None })
    }

    /// `len` bytes or more, with arbitrary contents, for a result whose size varies.
    #[doc(hidden)]
    pub fn at_least(len: usize) -> Result<Self> {
        let recycler = || RECYCLER.with_borrow(|own| own.as_ref()?.upgrade());
        match (len >= MIN_RECYCLED_BYTES).then(recycler).flatten() {
            Some(recycler) => recycler.acquire(len),
            None => Self::zeroed(len),
        }
    }

    /// Memory that `backing` keeps alive, such as a part of a shared mapping.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be initialised and writable for as long as `backing` lives,
    /// and nothing else may write them while they are borrowed through this buffer.
    #[doc(hidden)]
    pub unsafe fn lent(start: *mut u8, len: usize, backing: Arc<dyn Any + Send + Sync>) -> Self {
        Self { start, len, owner: Owner::Borrowed { _kept: backing }, pool: None }
    }

    /// The bytes of `memory`, which are not copied unless they are written to.
    #[doc(hidden)]
    pub fn sharing(memory: SharedBytes) -> Self {
        let bytes = (*memory).as_ref();
        let start = bytes.as_ptr().cast_mut();
        let len = bytes.len();
        Self { start, len, owner: Owner::Shared { _kept: memory }, pool: None }
    }

    /// The address of the first byte, without borrowing the bytes.
    #[doc(hidden)]
    pub fn address(&self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Allocates a copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// The maximum length that needs no new allocation.
    #[doc(hidden)]
    pub fn capacity(&self) -> usize {
        match &self.owner {
            Owner::Own(memory) => memory.len().saturating_sub(ALIGNMENT),
            Owner::Borrowed { .. } | Owner::Shared { .. } => 0,
        }
    }

    /// Sets the length. The contents are kept only if the capacity suffices.
    #[doc(hidden)]
    pub fn reset(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            *self = Self::zeroed(len)?;
        }
        self.len = len;
        Ok(())
    }

    /// Returns the buffer to `pool` when it is dropped, if `pool` still exists.
    #[doc(hidden)]
    pub fn set_pool(&mut self, pool: Weak<dyn Recycler>) {
        self.pool = Some(pool);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: every constructor, and `reset`, leave `len` valid bytes at `start`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        if matches!(self.owner, Owner::Shared { .. }) {
            *self = Self::copy_of(self).expect("there is memory for a copy");
        }
        // SAFETY: as in `deref`, and the bytes are not shared.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.take().and_then(|pool| pool.upgrade()) {
            pool.recycle(mem::take(self));
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

/// A worker's used buffers, kept so that the next sample allocates nothing.
#[derive(Default)]
pub struct Scratch(Vec<Buffer>);

impl Scratch {
    /// A rare huge sample must not pin its memory for the rest of the run.
    const MAX_KEPT_BYTES: usize = 32 << 20;
    const MAX_KEPT: usize = 4;

    /// A buffer of `len` bytes with arbitrary contents, for use within one sample.
    pub fn take(&mut self, len: usize) -> Result<Buffer> {
        let mut buffer = self.0.pop().unwrap_or_default();
        buffer.reset(len)?;
        Ok(buffer)
    }

    /// Keeps `buffer` for a later `take`.
    pub fn give(&mut self, buffer: Buffer) {
        if (1..=Self::MAX_KEPT_BYTES).contains(&buffer.capacity()) && self.0.len() < Self::MAX_KEPT
        {
            self.0.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_and_reused() {
        let mut scratch = Scratch::default();
        let first = scratch.take(1000).unwrap();
        let address = first.as_ptr();
        assert_eq!(address as usize % ALIGNMENT, 0);
        scratch.give(first);
        let second = scratch.take(10).unwrap();
        assert_eq!((second.as_ptr(), second.len()), (address, 10));
    }

    #[test]
    fn a_write_never_reaches_shared_bytes() {
        let memory = Arc::new(vec![1, 2, 3]);
        let mut buffer = Buffer::sharing(memory.clone());
        assert_eq!(buffer.as_ptr(), memory.as_ptr());
        buffer[0] = 9;
        assert_eq!((&buffer[..], &memory[..]), (&[9, 2, 3][..], &[1, 2, 3][..]));
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(Buffer::zeroed(usize::MAX).is_err());
        assert!(Buffer::zeroed(1 << 60).is_err());
    }
}
