//! Filling a batch a column at a time from tables, which may have to be loaded first.

use feedline_core::{Context, Fault, Gathered, View, prefetch};

use super::segment::run_lane;
use super::{Pipeline, READ};
use crate::batch::{Cells, Chunk};
use crate::dataset::Located;

/// How many rows ahead to ask for memory. Each is a miss in a window of many megabytes.
const LOOKAHEAD: usize = 8;

impl Pipeline {
    /// Fills `chunk` with the samples `rows`, and gives each one's cells unless the layout is
    /// certain. `draws` gives each one's root. The pipeline must be tabular.
    ///
    /// A fault only means that the rows must be made one by one.
    pub fn gather_tables(
        &self,
        rows: &[Located],
        draws: impl Fn(usize) -> u64,
        cx: &mut Context,
        chunk: &mut Chunk,
    ) -> Result<Vec<Cells>, Fault> {
        let (mut found, mut numbers) = (Gathered::default(), Vec::with_capacity(rows.len()));
        cx.enter(READ);
        for run in rows.chunk_by(|a, b| a.branch == b.branch) {
            numbers.clear();
            numbers.extend(run.iter().map(|at| at.row));
            self.source(run[0]).gather(&numbers, &mut found)?;
        }
        let (layout, fields) = (chunk.assembly().layout.clone(), &self.schema.fields);
        let with_cells = if layout.certain { 0 } else { rows.len() };
        let mut cells: Vec<Cells> =
            (0..with_cells).map(|_| Vec::with_capacity(fields.len())).collect();
        for (field, description) in fields.iter().enumerate() {
            // A copy of its own keeps the workers from sharing one reference count.
            let (name, column) = (
                std::sync::Arc::<str>::from(&*description.name),
                layout.position_from(field, &description.name),
            );
            let mut timer = READ;
            for (offset, (&at, &(table, row))) in rows.iter().zip(&found.places).enumerate() {
                if let Some(&(table, row)) = found.places.get(offset + LOOKAHEAD) {
                    found.tables[table]
                        .column(field)
                        .iter()
                        .for_each(|all| prefetch(all.row(row).bytes));
                }
                let (program, table) = (&self.programs[at.branch], &found.tables[table]);
                let (lane, input) =
                    (&program.whole.head.lanes[field], table.column(field).map(|all| all.row(row)));
                let mut slot = column.map(|column| chunk.slot(column, offset));
                let is_written = match &mut slot {
                    Some(slot) if input.is_none() && lane.is_empty() && layout.certain => {
                        table.write(field, row, slot)?
                    }
                    _ => false,
                };
                let value = match (input, slot, lane.last()) {
                    _ if is_written => None,
                    (Some(input), Some(mut slot), None) if slot.fits(input.dtype, input.shape) => {
                        slot.copy_from(input.bytes);
                        None
                    }
                    (Some(input), Some(mut slot), Some(last)) => {
                        program.seed(at, draws(offset), cx)?;
                        run_lane(lane, View::Array(input), cx, &mut slot)?;
                        timer = last.timer;
                        None
                    }
                    (_, _, None) if !layout.certain => Some(table.value(field, row)?),
                    _ => return Err(Fault::fatal("the field does not fit its column")),
                };
                if let Some(cells) = cells.get_mut(offset) {
                    cells.push((name.clone(), value));
                }
            }
            cx.lap(timer);
        }
        found.tables.iter().try_for_each(|table| table.verify())?;
        Ok(cells)
    }
}
