//! Filling a batch a column at a time, for sources that lie in memory. No sample is ever built.

use feedline_core::{Context, Fault, View, prefetch};

use super::segment::run_lane;
use super::{Pipeline, READ};
use crate::batch::Chunk;
use crate::dataset::Located;

/// How many rows ahead to ask for memory. Shuffled rows defeat the CPU's own prefetcher.
const LOOKAHEAD: usize = 4;

impl Pipeline {
    /// Fills every column of `chunk` with the samples `rows`. `draws` gives each one's
    /// root. The pipeline must be columnar.
    pub fn gather(
        &self,
        rows: &[Located],
        draws: impl Fn(usize) -> u64,
        cx: &mut Context,
        chunk: &mut Chunk,
    ) -> Result<(), Fault> {
        for field in 0..self.schema.fields.len() {
            let mut offset = 0;
            let mut timer = READ;
            for run in rows.chunk_by(|a, b| a.branch == b.branch) {
                let program = &self.programs[run[0].branch];
                let column = program.branch.source.column(field).expect("the source is columnar");
                let lane = &program.whole.head.lanes[field];
                for (number, &at) in run.iter().enumerate() {
                    if let Some(ahead) = run.get(number + LOOKAHEAD) {
                        prefetch(column.row(ahead.row as usize).bytes);
                    }
                    let (input, mut slot) =
                        (column.row(at.row as usize), chunk.slot(field, offset + number));
                    if lane.is_empty() {
                        slot.copy_from(input.bytes);
                    } else {
                        program.seed(at, draws(offset + number), cx)?;
                        run_lane(lane, View::Array(input), cx, &mut slot)?;
                    }
                }
                offset += run.len();
                timer = lane.last().map_or(READ, |unit| unit.timer);
            }
            cx.lap(timer);
        }
        Ok(())
    }
}
