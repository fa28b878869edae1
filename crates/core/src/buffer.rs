//! Aligned byte buffers that can find their way back to a pool.

use std::any::Any;
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use crate::units::format_bytes;
use crate::{Error, Result, SharedBytes};

/// A cache line: enough for every element type and every vector width.
const ALIGNMENT: usize = 64;

/// Takes back buffers when their last user drops them.
pub trait Recycler: Send + Sync {
    /// Receives a dropped buffer, which no longer has a home.
    fn recycle(&self, buffer: Buffer);

    /// A buffer of `len` bytes or somewhat more, which comes back when it is dropped.
    fn lend(self: Arc<Self>, len: usize) -> Result<Buffer>;
}

/// The allocator reuses smaller buffers by itself. A larger one would fault in every page anew.
const LEAST_RECYCLED: usize = 256 << 10;

thread_local! {
    static RECYCLER: RefCell<Option<Weak<dyn Recycler>>> = const { RefCell::new(None) };
}

/// Makes [`Buffer::at_least`] draw on `recycler`, on this thread.
pub fn recycle_through(recycler: Weak<dyn Recycler>) {
    RECYCLER.set(Some(recycler));
}

/// Initialised bytes. Those that it allocates itself are aligned to 64.
pub struct Buffer {
    /// Points into what `owner` keeps alive.
    start: *mut u8,
    len: usize,
    owner: Owner,
    home: Option<Weak<dyn Recycler>>,
}

enum Owner {
    Own(Vec<u8>),
    Lender {
        _kept: Arc<dyn Any + Send + Sync>,
    },
    /// Others read the same bytes, so a write copies them first.
    Sharer {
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
        Self { start, len: 0, owner: Owner::Own(Vec::new()), home: None }
    }
}

impl Buffer {
    /// Allocates `len` zero bytes. Large buffers take physical memory only as they are written.
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut memory: Vec<u8> = len
            .checked_add(ALIGNMENT)
            .and_then(|padded| bytemuck::allocation::try_zeroed_vec(padded).ok())
            .ok_or_else(|| {
                Error::Resources(format!("could not allocate {}", format_bytes(len as u64)))
            })?;
        let start = memory.as_mut_ptr().wrapping_add(memory.as_ptr().align_offset(ALIGNMENT));
        Ok(Self { start, len, owner: Owner::Own(memory), home: None })
    }

    /// `len` bytes or more, with arbitrary contents, for a result whose size varies.
    #[doc(hidden)]
    pub fn at_least(len: usize) -> Result<Self> {
        let recycler = || RECYCLER.with_borrow(|own| own.as_ref()?.upgrade());
        match (len >= LEAST_RECYCLED).then(recycler).flatten() {
            Some(recycler) => recycler.lend(len),
            None => Self::zeroed(len),
        }
    }

    /// Memory that `lender` keeps alive, such as a part of a shared mapping.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be initialised and writable for as long as `lender` lives,
    /// and nothing else may write them while they are borrowed through this buffer.
    #[doc(hidden)]
    pub unsafe fn lent(start: *mut u8, len: usize, lender: Arc<dyn Any + Send + Sync>) -> Self {
        Self { start, len, owner: Owner::Lender { _kept: lender }, home: None }
    }

    /// The bytes of `memory`, which are not copied unless they are written to.
    #[doc(hidden)]
    pub fn sharing(memory: SharedBytes) -> Self {
        let bytes = (*memory).as_ref();
        let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len());
        Self { start, len, owner: Owner::Sharer { _kept: memory }, home: None }
    }

    /// Where the bytes begin, without borrowing them.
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

    /// The greatest length that needs no new allocation.
    #[doc(hidden)]
    pub fn capacity(&self) -> usize {
        match &self.owner {
            Owner::Own(memory) => memory.len().saturating_sub(ALIGNMENT),
            Owner::Lender { .. } | Owner::Sharer { .. } => 0,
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

    /// Makes the buffer go to `home` when it is dropped, if `home` still exists.
    #[doc(hidden)]
    pub fn set_home(&mut self, home: Weak<dyn Recycler>) {
        self.home = Some(home);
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
        if matches!(self.owner, Owner::Sharer { .. }) {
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
        if let Some(home) = self.home.take().and_then(|home| home.upgrade()) {
            home.recycle(mem::take(self));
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
pub struct Spares(Vec<Buffer>);

impl Spares {
    /// A rare huge sample must not pin its memory for the rest of the run.
    const LARGEST_KEPT: usize = 32 << 20;
    const MOST_KEPT: usize = 4;

    /// A buffer of `len` bytes with arbitrary contents, for use within one sample.
    pub fn take(&mut self, len: usize) -> Result<Buffer> {
        let mut buffer = self.0.pop().unwrap_or_default();
        buffer.reset(len)?;
        Ok(buffer)
    }

    /// Keeps `buffer` for a later `take`.
    pub fn give(&mut self, buffer: Buffer) {
        if (1..=Self::LARGEST_KEPT).contains(&buffer.capacity()) && self.0.len() < Self::MOST_KEPT {
            self.0.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_and_reused() {
        let mut spares = Spares::default();
        let first = spares.take(1000).unwrap();
        let address = first.as_ptr();
        assert_eq!(address as usize % ALIGNMENT, 0);
        spares.give(first);
        let second = spares.take(10).unwrap();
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
