//! Filling a batch one column at a time, for sources that are in memory. No sample is ever built.

use feedline_core::{Context, Fault, View};
use feedline_sys::prefetch;

use super::segment::run_kernels;
use super::{Pipeline, READ};
use crate::batch::Chunk;
use crate::pipeline::Located;

/// How many rows ahead to prefetch. Shuffled rows defeat the CPU's own prefetcher.
const LOOKAHEAD: usize = 4;

impl Pipeline {
    /// Fills every column of `chunk` with the samples `rows`. `rng_root` returns each one's RNG
    /// root. The pipeline must be columnar.
    pub fn gather(
        &self,
        rows: &[Located],
        rng_root: impl Fn(usize) -> u64,
        cx: &mut Context,
        chunk: &mut Chunk,
    ) -> Result<(), Fault> {
        for field in 0..self.schema.fields.len() {
            let mut offset = 0;
            let mut timer = READ;
            for run in rows.chunk_by(|a, b| a.branch == b.branch) {
                let program = &self.programs[run[0].branch];
                let column =
                    program.branch.source.columnar().column(field).expect("the source is columnar");
                let kernels = &program.whole.head.by_field[field];
                for (number, &at) in run.iter().enumerate() {
                    if let Some(ahead) = run.get(number + LOOKAHEAD) {
                        prefetch(column.row(ahead.row as usize).bytes);
                    }
                    let input = column.row(at.row as usize);
                    let mut slot = chunk.slot(field, offset + number);
                    if kernels.is_empty() {
                        slot.copy_from(input.bytes);
                    } else {
                        program.seed(at, rng_root(offset + number), cx)?;
                        run_kernels(kernels, View::Array(input), cx, &mut slot)?;
                    }
                }
                offset += run.len();
                timer = kernels.last().map_or(READ, |fused| fused.timer);
            }
            cx.lap(timer);
        }
        Ok(())
    }
}
