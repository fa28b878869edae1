//! Columns of rows that many threads write at once, with no lock.
//!
//! [`UnclaimedRows`] gives out each row once, as part of a [`ClaimedRows`], which can only access
//! its own rows. So no two mutable slices ever overlap.

use std::ops::Range;
use std::sync::Arc;

use crate::Buffer;

struct Column {
    /// Nothing borrows it until all claims are released.
    buffer: Buffer,
    start: *mut u8,
    row_bytes: usize,
}

// SAFETY: `start` points into `buffer`, which is Send, and whose bytes stay put when it is moved.
unsafe impl Send for Column {}
// SAFETY: through a shared reference, only `ClaimedRows::row_mut` accesses the bytes.
unsafe impl Sync for Column {}

struct Shared<T> {
    header: T,
    columns: Vec<Column>,
}

/// The rows that have not been claimed yet. `T` is a header that all claims share.
pub struct UnclaimedRows<T> {
    shared: Arc<Shared<T>>,
    is_claimed: Vec<bool>,
    left: usize,
}

impl<T> UnclaimedRows<T> {
    /// `rows` rows in each of `columns`, which are given as a buffer and the size of one row.
    ///
    /// Panics if a buffer is too short.
    pub fn new(rows: usize, columns: Vec<(Buffer, usize)>, header: T) -> Self {
        let column = |(mut buffer, row_bytes): (Buffer, usize)| {
            let fits = rows.checked_mul(row_bytes).is_some_and(|len| len <= buffer.len());
            assert!(fits, "a column is shorter than its rows");
            Column { start: buffer.as_mut_ptr(), buffer, row_bytes }
        };
        let shared = Shared { header, columns: columns.into_iter().map(column).collect() };
        Self { shared: Arc::new(shared), is_claimed: vec![false; rows], left: rows }
    }

    /// Claims `rows`, and returns the rest, if any. Panics if one is out of range or already claimed.
    pub fn claim(mut self, rows: Range<usize>) -> (ClaimedRows<T>, Option<Self>) {
        let is_claimed = &mut self.is_claimed[rows.clone()];
        assert!(!is_claimed.contains(&true), "a row was claimed twice");
        is_claimed.fill(true);
        self.left -= rows.len();
        (ClaimedRows { shared: self.shared.clone(), rows }, (self.left > 0).then_some(self))
    }
}

/// Exclusive access to some consecutive rows of every column.
pub struct ClaimedRows<T> {
    shared: Arc<Shared<T>>,
    rows: Range<usize>,
}

impl<T> ClaimedRows<T> {
    /// The shared header.
    #[inline]
    pub fn header(&self) -> &T {
        &self.shared.header
    }

    /// The numbers of the rows.
    #[inline]
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// The header, and the bytes of `column` in the row at `offset` within this claim.
    #[inline]
    pub fn row_mut(&mut self, column: usize, offset: usize) -> (&T, &mut [u8]) {
        assert!(offset < self.rows.len());
        let Column { start, row_bytes, .. } = self.shared.columns[column];
        let row = self.rows.start + offset;
        // SAFETY: `new` and `claim` checked that the row is inside the buffer, which `shared` keeps
        // alive. No other claim has this row, and `&mut self` allows one slice at a time.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(start.add(row * row_bytes), row_bytes) };
        (&self.shared.header, bytes)
    }

    /// The address of the row at `offset` in each column, for another process to write.
    pub fn addresses(&mut self, offset: usize) -> impl Iterator<Item = *mut u8> {
        let row = self.rows.start + offset;
        self.shared.columns.iter().map(move |own| own.start.wrapping_add(row * own.row_bytes))
    }

    /// Releases the rows. Once all are claimed, the last release returns the header and the buffers.
    pub fn release(self) -> Option<(T, Vec<Buffer>)> {
        let Shared { header, columns } = Arc::into_inner(self.shared)?;
        Some((header, columns.into_iter().map(|column| column.buffer).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(count: usize) -> UnclaimedRows<()> {
        UnclaimedRows::new(count, vec![(Buffer::zeroed(6).unwrap(), 2)], ())
    }

    #[test]
    fn each_claim_writes_its_own_rows_and_the_last_gets_the_buffers() {
        let (mut last, rest) = rows(3).claim(1..3);
        let (mut first, rest) = rest.unwrap().claim(0..1);
        assert!(rest.is_none());
        std::thread::scope(|scope| {
            scope.spawn(|| first.row_mut(0, 0).1.fill(1));
            last.row_mut(0, 1).1.fill(3);
        });
        assert!(first.release().is_none());
        assert_eq!(last.release().unwrap().1[0][..], [1, 1, 0, 0, 3, 3]);
    }

    #[test]
    fn overlaps_and_overruns_panic() {
        let misuses: [fn(); 4] = [
            || drop(rows(4)),
            || drop(rows(3).claim(2..4)),
            || drop(rows(3).claim(0..2).1.unwrap().claim(1..3)),
            || rows(3).claim(0..1).0.row_mut(0, 1).1.fill(0),
        ];
        assert!(misuses.iter().all(|misuse| std::panic::catch_unwind(misuse).is_err()));
    }
}
