//! Batch slots: many threads write the rows of one batch, with no lock and no copy.
//!
//! [`Claims`] gives out each row once, as part of a [`Chunk`], and a chunk can only access its own
//! rows. The raw memory behind that is in [`disjoint_rows`].

use std::ops::Range;

use feedline_core::{DType, Fault, Sink, Value};
use feedline_sys::nontemporal::disjoint_rows::{ClaimedRows, UnclaimedRows};

use super::assembly::{Assembly, ColumnLayout};
use super::outcome::Cells;

/// The rows of a batch that no worker has taken yet.
pub struct Claims(UnclaimedRows<Assembly>);

impl Claims {
    /// All rows of `assembly`.
    pub fn new(mut assembly: Assembly) -> Self {
        let row_bytes = assembly.layout.columns.iter().map(|column| column.row_bytes);
        let columns = std::mem::take(&mut assembly.columns).into_iter().zip(row_bytes).collect();
        Self(UnclaimedRows::new(assembly.rows, columns, assembly))
    }

    /// Takes `rows`, and returns what is left, if anything is. Panics if one was taken before.
    pub fn take(self, rows: Range<usize>) -> (Chunk, Option<Self>) {
        let (claimed, rest) = self.0.claim(rows);
        (Chunk(claimed), rest.map(Self))
    }
}

/// Consecutive rows of a batch, which only the chunk's owner may write.
pub struct Chunk(ClaimedRows<Assembly>);

impl Chunk {
    /// The batch that the rows belong to.
    pub fn assembly(&self) -> &Assembly {
        self.0.header()
    }

    /// The rows' numbers in the batch.
    pub fn rows(&self) -> Range<usize> {
        self.0.rows()
    }

    /// The memory of `column` for the chunk's row at `offset`.
    #[inline]
    pub(crate) fn slot(&mut self, column: usize, offset: usize) -> Slot<'_> {
        let (assembly, bytes) = self.0.row_mut(column, offset);
        Slot { layout: &assembly.layout.columns[column], bytes }
    }

    /// The address of the row at `offset` in each column, for another process to write.
    pub fn addresses(&mut self, offset: usize) -> impl Iterator<Item = *mut u8> {
        self.0.addresses(offset)
    }

    /// Moves the arrays that fit into the row at `offset`, and returns whether any did.
    pub fn copy_in(&mut self, offset: usize, cells: &mut Cells) -> bool {
        let mut copied = false;
        let mut next = 0;
        for (name, cell) in cells {
            if let Some(Value::Array(array)) = cell
                && let Some(column) = self.assembly().layout.position_from(next, name)
            {
                let slot = self.slot(column, offset);
                next = column + 1;
                if slot.fits(array.dtype(), array.shape()) {
                    slot.bytes.copy_from_slice(array.bytes());
                    *cell = None;
                    copied = true;
                }
            }
        }
        copied
    }

    /// Releases the rows. The caller that releases a batch's last rows gets the batch.
    pub fn release(self) -> Option<Assembly> {
        self.0.release().map(|(assembly, columns)| Assembly { columns, ..assembly })
    }
}

/// Where the sample that is being loaded will go. That may not be known until its last transform.
#[derive(Default)]
pub struct BatchSlot<'a> {
    chunk: Option<Chunk>,
    /// The sample's row within the chunk.
    pub offset: usize,
    ask: Option<&'a mut dyn FnMut() -> Option<Chunk>>,
}

impl<'a> BatchSlot<'a> {
    /// The first row of `chunk`.
    pub fn taken(chunk: Chunk) -> Self {
        Self { chunk: Some(chunk), ..Self::default() }
    }

    /// A slot that is requested with `ask`, once, when there is something to write.
    pub fn on_demand(ask: &'a mut dyn FnMut() -> Option<Chunk>) -> Self {
        Self { ask: Some(ask), ..Self::default() }
    }

    /// Whether the slot is known.
    pub fn is_taken(&self) -> bool {
        self.chunk.is_some()
    }

    /// Whether the slot has still to be requested.
    pub fn may_be_asked_for(&self) -> bool {
        self.ask.is_some()
    }

    /// The slot's chunk, which is requested now if necessary.
    pub fn chunk(&mut self) -> Option<&mut Chunk> {
        if let Some(ask) = self.ask.take() {
            self.chunk = ask();
        }
        self.chunk.as_mut()
    }

    /// The slot's chunk, if it is known.
    pub fn into_chunk(self) -> Option<Chunk> {
        self.chunk
    }

    /// The memory for the field `name`, if there is a slot and it has that type and shape.
    pub fn memory(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Option<&mut [u8]> {
        let offset = self.offset;
        let chunk = self.chunk()?;
        let slot = chunk.slot(chunk.assembly().layout.position_from(0, name)?, offset);
        slot.fits(dtype, shape).then_some(slot.bytes)
    }

    /// Moves the arrays that fit into the slot, and returns whether any did.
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
