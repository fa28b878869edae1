//! Many threads writing to the rows of one batch, with no lock and no copy.
//!
//! [`Claims`] hands out each row once, as part of a [`Chunk`], and a chunk reaches only its own
//! rows. That is what makes the one unsafe block here sound.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::{Buffer, DType, Fault, Sink, Value};

use super::assembly::{Assembly, ColumnLayout};
use super::outcome::Cells;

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
    taken: Vec<bool>,
    left: usize,
}

impl Claims {
    pub fn new(assembly: Assembly) -> Self {
        let rows = assembly.rows;
        Self { assembly: Arc::new(assembly), taken: vec![false; rows], left: rows }
    }

    /// Takes `rows`, and returns what is left, if anything is. Panics if one was taken before.
    pub fn take(mut self, rows: Range<usize>) -> (Chunk, Option<Self>) {
        let taken = &mut self.taken[rows.clone()];
        assert!(!taken.contains(&true), "a row was handed out twice");
        taken.fill(true);
        self.left -= rows.len();
        (Chunk { assembly: self.assembly.clone(), rows }, (self.left > 0).then_some(self))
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

    /// Where each column's memory for the rows from `offset` on begins, for another process to write.
    pub fn addresses(&mut self, offset: usize) -> impl Iterator<Item = *mut u8> {
        let (Assembly { layout, columns, .. }, row) = (&*self.assembly, self.rows.start + offset);
        let columns = layout.columns.iter().zip(columns);
        columns.map(move |(layout, memory)| memory.start.wrapping_add(row * layout.row_bytes))
    }

    /// The memory of the column `name` for the row at `offset`, if it has that type and shape.
    pub fn memory(
        &mut self,
        offset: usize,
        name: &str,
        dtype: DType,
        shape: &[usize],
    ) -> Option<&mut [u8]> {
        let slot = self.slot(self.assembly.layout.position(name)?, offset);
        slot.fits(dtype, shape).then_some(slot.bytes)
    }

    /// Moves the arrays that fit into the row at `offset`, and says whether any did.
    pub fn copy_in(&mut self, offset: usize, cells: &mut Cells) -> bool {
        let (mut copied, mut next) = (false, 0);
        for (name, cell) in cells {
            if let Some(Value::Array(array)) = cell
                && let Some(column) = self.assembly.layout.position_from(next, name)
            {
                let slot = self.slot(column, offset);
                next = column + 1;
                if slot.fits(array.dtype(), array.shape()) {
                    slot.bytes.copy_from_slice(array.bytes());
                    (*cell, copied) = (None, true);
                }
            }
        }
        copied
    }

    /// Gives up the rows. Whoever gives up a batch's last rows gets the batch.
    pub fn release(self) -> Option<Assembly> {
        Arc::into_inner(self.assembly)
    }
}

/// Where the sample that is being made will go. It may not be known until the sample's last pass.
#[derive(Default)]
pub struct Seat<'a> {
    chunk: Option<Chunk>,
    /// The sample's row within the chunk.
    pub offset: usize,
    ask: Option<&'a mut dyn FnMut() -> Option<Chunk>>,
}

impl<'a> Seat<'a> {
    pub fn taken(chunk: Chunk) -> Self {
        Self { chunk: Some(chunk), ..Self::default() }
    }

    /// A seat that is asked for once, when there is something to write.
    pub fn on_demand(ask: &'a mut dyn FnMut() -> Option<Chunk>) -> Self {
        Self { ask: Some(ask), ..Self::default() }
    }

    pub fn is_taken(&self) -> bool {
        self.chunk.is_some()
    }

    pub fn may_be_asked_for(&self) -> bool {
        self.ask.is_some()
    }

    pub fn chunk(&mut self) -> Option<&mut Chunk> {
        if let Some(ask) = self.ask.take() {
            self.chunk = ask();
        }
        self.chunk.as_mut()
    }

    pub fn into_chunk(self) -> Option<Chunk> {
        self.chunk
    }

    /// The memory for the field `name`, if there is a seat and it has that type and shape.
    pub fn memory(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Option<&mut [u8]> {
        let offset = self.offset;
        self.chunk()?.memory(offset, name, dtype, shape)
    }

    /// Moves the arrays that fit into the seat, and says whether any did.
    pub fn copy_in(&mut self, cells: &mut Cells) -> bool {
        let offset = self.offset;
        self.chunk().is_some_and(|chunk| chunk.copy_in(offset, cells))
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
