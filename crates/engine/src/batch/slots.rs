//! Many threads writing to the rows of one batch, with no lock and no copy.
//!
//! [`Claims`] hands out each row once, as part of a [`Chunk`], and a chunk reaches only its own
//! rows. That is what makes the one unsafe block here sound.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::{ArrayView, Buffer, DType, Fault, Sink};

use super::assembly::{Assembly, ColumnLayout};

/// A buffer of equal rows that different threads may write.
pub struct SharedColumn {
    buffer: Buffer,
    start: *mut u8,
    len: usize,
}

// SAFETY: `start` points into `buffer`, which is Send, and which stays put when it is moved.
unsafe impl Send for SharedColumn {}
// SAFETY: through a shared reference, only `Chunk::slot` reaches the memory, a row at a time.
unsafe impl Sync for SharedColumn {}

impl SharedColumn {
    pub fn new(mut buffer: Buffer) -> Self {
        Self { start: buffer.as_mut_ptr(), len: buffer.len(), buffer }
    }

    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

/// The rows of a batch that no worker has taken yet.
pub struct Claims {
    assembly: Arc<Assembly>,
    next: usize,
}

impl Claims {
    pub fn new(assembly: Assembly) -> Self {
        Self { assembly: Arc::new(assembly), next: 0 }
    }

    /// Takes up to `most` rows, and returns what is left, if anything is.
    pub fn take(self, most: usize) -> (Chunk, Option<Self>) {
        let Self { assembly, next } = self;
        let end = next.saturating_add(most).min(assembly.rows);
        let rest = (end < assembly.rows).then(|| Self { assembly: assembly.clone(), next: end });
        (Chunk { assembly, rows: next..end }, rest)
    }
}

/// Consecutive rows of a batch, which only the holder may write.
pub struct Chunk {
    assembly: Arc<Assembly>,
    rows: Range<usize>,
}

impl Chunk {
    pub fn assembly(&self) -> &Assembly {
        &self.assembly
    }

    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// The memory of `column` for the chunk's row at `offset`.
    #[inline]
    pub fn slot(&mut self, column: usize, offset: usize) -> Slot<'_> {
        let (layout, memory) =
            (&self.assembly.layout.columns[column], &self.assembly.columns[column]);
        let start = (self.rows.start + offset) * layout.row_bytes;
        assert!(offset < self.rows.len() && start + layout.row_bytes <= memory.len);
        // SAFETY: the range is inside the buffer, which `assembly` keeps alive. No other chunk
        // has this row, and borrowing `self` mutably allows one slot at a time.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(memory.start.add(start), layout.row_bytes) };
        Slot { layout, bytes }
    }

    /// Every slot of the chunk's row at `offset`.
    pub fn row(&mut self, offset: usize) -> RowSlots<'_> {
        RowSlots { chunk: self, offset }
    }

    /// Gives up the rows. Whoever gives up a batch's last rows gets the batch.
    pub fn release(self) -> Option<Assembly> {
        Arc::into_inner(self.assembly)
    }
}

/// The slots of one row.
pub struct RowSlots<'a> {
    chunk: &'a mut Chunk,
    offset: usize,
}

impl RowSlots<'_> {
    pub fn named(&mut self, name: &str) -> Option<Slot<'_>> {
        let column = self.chunk.assembly.layout.position(name)?;
        Some(self.chunk.slot(column, self.offset))
    }
}

/// One field of one row.
pub struct Slot<'a> {
    layout: &'a ColumnLayout,
    bytes: &'a mut [u8],
}

impl Slot<'_> {
    #[inline]
    pub fn fits(&self, dtype: DType, shape: &[usize]) -> bool {
        self.layout.dtype == dtype && self.layout.shape.iter().eq(shape)
    }

    /// Copies `array` in if it fits, and says whether it did.
    pub fn fill(&mut self, array: ArrayView<'_>) -> bool {
        let fits = self.fits(array.dtype, array.shape);
        if fits {
            self.copy_from(array.bytes);
        }
        fits
    }

    #[inline]
    pub fn copy_from(&mut self, bytes: &[u8]) {
        self.bytes.copy_from_slice(bytes);
    }
}

impl Sink for Slot<'_> {
    #[inline]
    fn claim(&mut self, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        if !self.fits(dtype, shape) {
            return Err(Fault::fatal(format!("{dtype}{shape:?} is not what the op declared")));
        }
        Ok(self.bytes)
    }
}
