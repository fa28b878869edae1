//! Filling a batch one column at a time from tables, which may have to be loaded first.

use feedline_core::{Context, Fault, Gathered, View};
use feedline_sys::prefetch;

use super::segment::run_kernels;
use super::{Pipeline, READ};
use crate::batch::{Cells, Chunk};
use crate::pipeline::Located;

/// How many rows ahead to prefetch. Each is a cache miss in a shuffle window of many megabytes.
const LOOKAHEAD: usize = 8;

impl Pipeline {
    /// Fills `chunk` with the samples `rows`, and returns each one's cells unless the layout is
    /// certain. `rng_root` returns each one's RNG root. The pipeline must be tabular.
    ///
    /// A fault only means that the rows must be loaded one by one.
    pub fn gather_tables(
        &self,
        rows: &[Located],
        rng_root: impl Fn(usize) -> u64,
        cx: &mut Context,
        chunk: &mut Chunk,
    ) -> Result<Vec<Cells>, Fault> {
        let mut found = Gathered::default();
        let mut numbers = Vec::with_capacity(rows.len());
        cx.enter(READ);
        for run in rows.chunk_by(|a, b| a.branch == b.branch) {
            numbers.clear();
            numbers.extend(run.iter().map(|at| at.row));
            self.source(run[0]).columnar().gather(&numbers, &mut found)?;
        }
        let layout = chunk.assembly().layout.clone();
        let fields = &self.schema.fields;
        let with_cells = if layout.certain { 0 } else { rows.len() };
        let mut cells: Vec<Cells> =
            (0..with_cells).map(|_| Vec::with_capacity(fields.len())).collect();
        for (field, description) in fields.iter().enumerate() {
            // A private copy keeps the workers from contending for one reference count.
            let name = std::sync::Arc::<str>::from(&*description.name);
            let column = layout.position_from(field, &description.name);
            let mut timer = READ;
            for (offset, (&at, &(table, row))) in rows.iter().zip(&found.places).enumerate() {
                if let Some(&(table, row)) = found.places.get(offset + LOOKAHEAD)
                    && let Some(all) = found.tables[table].column(field)
                {
                    prefetch(all.row(row).bytes);
                }
                let program = &self.programs[at.branch];
                let table = &found.tables[table];
                let kernels = &program.whole.head.by_field[field];
                let input = table.column(field).map(|all| all.row(row));
                let mut slot = column.map(|column| chunk.slot(column, offset));
                let is_written = match &mut slot {
                    Some(slot) if input.is_none() && kernels.is_empty() && layout.certain => {
                        table.write(field, row, slot)?
                    }
                    _ => false,
                };
                let value = match (input, slot, kernels.last()) {
                    _ if is_written => None,
                    (Some(input), Some(mut slot), None) if slot.fits(input.dtype, input.shape) => {
                        slot.copy_from(input.bytes);
                        None
                    }
                    (Some(input), Some(mut slot), Some(last)) => {
                        program.seed(at, rng_root(offset), cx)?;
                        run_kernels(kernels, View::Array(input), cx, &mut slot)?;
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
