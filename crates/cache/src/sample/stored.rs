//! A large array in an entry. A crop of it reads only the bytes that it needs.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::seed::combine;
use feedline_core::{Array, Buffer, DType, Fault, Fetched, Scratch, Shape, StoredArray, byte_len};

use crate::hit::Hit;

/// A longer read would leave the CPU's cache before it is checked and copied.
const MAX_SPAN: usize = 512 << 10;

#[derive(derive_more::Debug)]
#[debug("cached {dtype}{shape:?}")]
pub struct CachedArray {
    pub hit: Arc<Hit>,
    pub part: usize,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

struct InPlace(Arc<Hit>, usize);

impl AsRef<[u8]> for InPlace {
    fn as_ref(&self) -> &[u8] {
        self.0.in_place(self.1).unwrap_or_default()
    }
}

impl CachedArray {
    /// Borrows the whole array if it is in memory, and counts `bytes` of it as read.
    fn in_place(&self, bytes: usize) -> Option<Result<Array, Fault>> {
        self.hit.in_place(self.part)?;
        self.hit.count_read(bytes);
        let memory = Arc::new(InPlace(self.hit.clone(), self.part));
        Some(Array::from_shared(self.dtype, &self.shape, memory).map_err(Into::into))
    }

    /// The byte ranges that make up `region`, in ascending order. The region must not be empty.
    fn runs(&self, region: &[Range<usize>]) -> Vec<Range<usize>> {
        let mut runs = Vec::from_iter(Some(0..byte_len(self.dtype, &self.shape)));
        let last_cut = (0..region.len()).rfind(|&axis| region[axis].len() < self.shape[axis]);
        for (axis, wanted) in region.iter().enumerate().take(last_cut.map_or(0, |axis| axis + 1)) {
            let stride = byte_len(self.dtype, &self.shape[axis + 1..]);
            let at_once = if Some(axis) == last_cut { wanted.len() } else { 1 };
            let within = |run: Range<usize>| {
                wanted
                    .clone()
                    .step_by(at_once)
                    .map(move |at| run.start + at * stride..run.start + (at + at_once) * stride)
            };
            runs = runs.into_iter().flat_map(within).collect();
        }
        runs
    }
}

impl StoredArray for CachedArray {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn version(&self) -> u64 {
        combine(combine(self.hit.stamp, self.hit.creation().time), self.part as u64)
    }

    fn fetch(&self, region: &[Range<usize>]) -> Result<Fetched, Fault> {
        let shape: Shape = region.iter().map(Range::len).collect();
        let len = byte_len(self.dtype, &shape);
        if let Some(array) = self.in_place(len) {
            return Ok(Fetched { array: array?, origin: Shape::from_elem(0, region.len()) });
        }
        let mut output = Buffer::zeroed(len)?;
        let mut scratch = Buffer::default();
        let mut filled = 0;
        let runs = if len == 0 { Vec::new() } else { self.runs(region) };
        let mut rest = &runs[..];
        while let Some(first) = rest.first() {
            let mut span = self.hit.widened(self.part, first.clone());
            if span == *first {
                self.hit.read(self.part, span.start, &mut output[filled..][..span.len()])?;
                filled += span.len();
                rest = &rest[1..];
                continue;
            }
            let mut count = 0;
            for run in rest {
                let next = self.hit.widened(self.part, run.clone());
                if next.end > span.end && (next.start > span.end || span.len() >= MAX_SPAN) {
                    break;
                }
                span.end = next.end;
                count += 1;
            }
            let together = &rest[..count];
            rest = &rest[count..];
            scratch.reset(span.len())?;
            self.hit.read(self.part, span.start, &mut scratch)?;
            for run in together {
                output[filled..][..run.len()]
                    .copy_from_slice(&scratch[run.start - span.start..run.end - span.start]);
                filled += run.len();
            }
        }
        let origin = region.iter().map(|range| range.start).collect();
        Ok(Fetched { array: Array::from_buffer(self.dtype, &shape, output), origin })
    }

    fn lend(&self, rows: Range<usize>, scratch: &mut Scratch) -> Result<Array, Fault> {
        let stride = byte_len(self.dtype, self.shape.get(1..).unwrap_or_default());
        if let Some(array) = self.in_place(rows.len() * stride) {
            return array;
        }
        let wanted = self.hit.widened(self.part, rows.start * stride..rows.end * stride);
        let mut buffer = scratch.take(byte_len(self.dtype, &self.shape))?;
        self.hit.read(self.part, wanted.start, &mut buffer[wanted])?;
        Ok(Array::from_buffer(self.dtype, &self.shape, buffer))
    }

    fn verify(&self) -> Result<(), Fault> {
        // An entry in memory is pinned, and one on disk is checked as it is read.
        Ok(())
    }
}
