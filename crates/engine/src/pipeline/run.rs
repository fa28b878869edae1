//! Making one sample.

use std::panic::{AssertUnwindSafe, catch_unwind};

use feedline_core::seed::combine;
use feedline_core::{Context, Effort, Fault, Sample, Schema, Value};

use super::{Input, Pipeline, Program, READ, RowKey};
use crate::batch::{Cells, Seat};
use crate::dataset::Located;

/// The result of making a sample, and scratch space that is reused for the next.
#[derive(Default)]
pub struct Row {
    pub cells: Cells,
    /// What was read, or what a cache gave: the input of the next stretch of steps.
    pub values: Vec<Value>,
    /// After a callable, what describes them.
    pub schema: Option<Schema>,
}

impl Row {
    pub(super) fn name_values(&mut self, schema: &Schema) {
        let names = schema.fields.iter().map(|field| field.name.clone());
        self.cells.clear();
        self.cells.extend(names.zip(self.values.drain(..).map(Some)));
    }

    /// Makes the results of one stretch the input of the next.
    pub(super) fn reopen(&mut self) {
        self.values.extend(self.cells.drain(..).filter_map(|(_, value)| value));
    }

    /// The fields that did not go into a batch.
    pub fn take_sample(&mut self) -> Sample {
        self.cells.drain(..).filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Runs `work`, and turns a panic into the fault of the sample that caused it.
#[inline]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let message = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Fault::bad_data(format!("it panicked: {message}")))
    })
}

impl Program {
    #[inline]
    pub(super) fn read(&self, number: u64, cx: &mut Context, row: &mut Row) -> Result<(), Fault> {
        row.values.clear();
        self.set_table_folder(number, cx);
        cx.enter(READ);
        catch_panic(|| self.branch.source.read(number, &mut row.values, &mut cx.spares))
            .map_err(|fault| fault.in_op("read"))?;
        cx.lap(READ);
        Ok(())
    }

    /// Makes the sample `at`, as far as any journey.
    #[inline]
    pub(super) fn make(
        &self,
        at: Located,
        draws: u64,
        cx: &mut Context,
        row: &mut Row,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        self.seed(at, draws, cx)?;
        self.lend_shortcuts(cx);
        match self.stops(Some(at.row)) {
            [] => self.read(at.row, cx, row).and_then(|()| self.whole.run(row, cx, seat)),
            stops => {
                // After a cache hit the row is not read, but a later step may read its files.
                self.set_table_folder(at.row, cx);
                let input = (self.key_of(at.row)?, Input::Unread(at.row));
                self.make_by_stops(stops, input, cx, row, seat)
            }
        }
    }

    #[inline]
    pub(super) fn set_table_folder(&self, row: u64, cx: &mut Context) {
        if self.reads_files {
            cx.table_folder = self.branch.source.table_folder(row).map(Into::into);
        }
    }

    /// Sets the seed that the sample's random draws come from.
    #[inline]
    pub fn seed(&self, at: Located, draws: u64, cx: &mut Context) -> Result<(), Fault> {
        if self.random {
            cx.sample_seed = sample_seed(draws, self.key_hash(at.row)?, at);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn key_hash(&self, row: u64) -> Result<u64, Fault> {
        self.branch.source.checked_key_hash(row).map_err(|fault| fault.in_op("read"))
    }
}

#[inline]
fn sample_seed(draws: u64, key_hash: u64, at: Located) -> u64 {
    combine(combine(draws, key_hash), at.occurrence)
}

impl Pipeline {
    /// Makes the sample `at` into `row`. Fields that fit a slot of `seat` are written there.
    pub fn make(
        &self,
        at: Located,
        draws: u64,
        cx: &mut Context,
        row: &mut Row,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        let program = &self.programs[at.branch];
        if program.on_arrival.is_none() {
            return program.make(at, draws, cx, row, seat);
        }
        program.make(at, draws, cx, row, None).and_then(|()| program.arrive(row, cx, seat))
    }

    /// The first half of that: reads the values of `row`, and gives what a cache would know it by.
    pub fn read(&self, at: Located, cx: &mut Context, row: &mut Row) -> Result<RowKey, Fault> {
        let program = &self.programs[at.branch];
        let key = if program.has_cache() { program.key_of(at.row)? } else { RowKey::default() };
        program.read(at.row, cx, row).map(|()| key)
    }

    /// The second half: runs the steps of `branch` on the values of `row`, under the context's seed.
    pub fn transform(
        &self,
        (branch, key): (usize, RowKey),
        cx: &mut Context,
        row: &mut Row,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        let program = &self.programs[branch];
        program.lend_shortcuts(cx);
        match program.stops(None) {
            [] => program.whole.run(row, cx, seat),
            stops => program.make_by_stops(
                stops,
                (key, Input::Read(std::mem::take(&mut row.values))),
                cx,
                row,
                seat,
            ),
        }
    }

    /// What the size and the draws of the sample `at` say of its work. Nothing is read.
    pub fn effort(&self, at: Located, draws: u64, cx: &mut Context) -> Effort {
        let program = &self.programs[at.branch];
        if program.random {
            // The scheduler asks under its lock, so other draws must do if the key is far away.
            let key_hash = program.branch.source.key_hash_at_hand(at.row).unwrap_or(at.row);
            cx.sample_seed = sample_seed(draws, key_hash, at);
        }
        let mut effort = Effort::of_size(program.branch.source.size(at.row).unwrap_or(0));
        program.whole.head.estimate(cx, &mut effort);
        program.whole.hops.iter().for_each(|hop| hop.preview.estimate(cx, &mut effort));
        effort
    }
}
