//! Running a segment on one sample's cells, and writing the results to its batch slot.

use feedline_core::{
    Context, DType, Fault, Fields, NewArray, Sink, StoredArray, Value, View, catch_panic,
};

use super::segment::{FusedJoint, FusedKernel, KernelsByField, Segment, run_kernels};
use super::{COLLATE, READ};
use crate::batch::{BatchSlot, Cells};

impl Segment {
    /// Transforms `cells`. A value that went into `batch_slot` becomes `None`.
    pub(super) fn run(
        &self,
        cells: &mut Cells,
        cx: &mut Context,
        mut batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        let added = self.schema.fields.iter().skip(cells.len());
        cells.extend(added.map(|field| (field.name.clone(), Some(Value::Null))));
        let ends_by_field = self.by_field.iter().any(|kernels| !kernels.is_empty());
        for (number, (by_field, joint)) in self.joints.iter().enumerate() {
            run_by_field(by_field, cells, cx, None)?;
            let is_last = number + 1 == self.joints.len() && !ends_by_field;
            joint.run(cells, cx, batch_slot.as_deref_mut().filter(|_| is_last))?;
        }
        for ((_, cell), _) in
            cells.iter_mut().zip(&self.by_field).filter(|(_, kernels)| kernels.is_empty())
        {
            load(cell, cx)?;
        }
        run_by_field(&self.by_field, cells, cx, batch_slot.as_deref_mut())?;
        if batch_slot.is_some_and(|batch_slot| batch_slot.copy_in(cells)) {
            cx.lap(COLLATE);
        }
        Ok(())
    }
}

/// Reads an array that is still in its file.
#[inline]
fn load(cell: &mut Option<Value>, cx: &mut Context) -> Result<(), Fault> {
    if let Some(Value::Stored(stored)) = cell {
        cx.enter(READ);
        let array = catch_panic(|| stored.load()).map_err(|fault| fault.in_op("read"))?;
        *cell = Some(Value::Array(array));
        cx.lap(READ);
    }
    Ok(())
}

/// Reads the rows that `fused` needs of an array that is still in its file. The array must be
/// verified afterwards.
#[inline]
fn load_rows(
    cell: &mut Option<Value>,
    fused: &FusedKernel,
    cx: &mut Context,
) -> Result<Option<Box<dyn StoredArray>>, Fault> {
    let Some(Value::Stored(stored)) = cell.take_if(|value| matches!(value, Value::Stored(_)))
    else {
        return Ok(None);
    };
    cx.enter(READ);
    let all = 0..stored.shape().first().copied().unwrap_or(1);
    let rows = fused.kernel.rows_needed(stored.shape(), cx).unwrap_or(all);
    let array =
        catch_panic(|| stored.lend(rows, &mut cx.scratch)).map_err(|fault| fault.in_op("read"))?;
    *cell = Some(Value::Array(array));
    cx.lap(READ);
    Ok(Some(stored))
}

fn run_by_field(
    by_field: &KernelsByField,
    cells: &mut Cells,
    cx: &mut Context,
    mut batch_slot: Option<&mut BatchSlot<'_>>,
) -> Result<(), Fault> {
    let last_field = by_field.iter().rposition(|kernels| !kernels.is_empty());
    for (number, (kernels, (name, cell))) in by_field.iter().zip(cells).enumerate() {
        let Some(last) = kernels.last() else { continue };
        let stored = load_rows(cell, &kernels[0], cx)?;
        if matches!(cell, Some(Value::Null)) {
            return Err(Fault::bad_data(format!("the field {name:?} has no value"))
                .in_op(kernels[0].ops[0]));
        }
        let Some(input) = cell.as_ref().and_then(View::of) else { continue };
        // Taking the slot while slow work remains would delay its batch.
        let batch_slot = batch_slot
            .as_deref_mut()
            .filter(|batch_slot| batch_slot.is_taken() || last_field == Some(number));
        let mut output = SlotOrArray { batch_slot, name, array: NewArray::default() };
        cx.enter(kernels[0].first_timer);
        let result = run_kernels(kernels, input, cx, &mut output);
        stored.iter().try_for_each(|stored| stored.verify()).and(result)?;
        cx.lap(last.timer);
        let used = match std::mem::replace(cell, output.array.finish().map(Value::Array)) {
            Some(Value::Bytes(buffer)) => Some(buffer),
            Some(Value::Array(array)) if stored.is_some() => array.try_into_buffer().ok(),
            _ => None,
        };
        used.into_iter().for_each(|buffer| cx.scratch.give(buffer));
    }
    Ok(())
}

/// The batch slot if the result fits it, and a new array otherwise.
struct SlotOrArray<'a, 'b> {
    batch_slot: Option<&'a mut BatchSlot<'b>>,
    name: &'a str,
    array: NewArray,
}

impl Sink for SlotOrArray<'_, '_> {
    fn claim(&mut self, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        match self.batch_slot.as_mut().and_then(|slot| slot.memory(self.name, dtype, shape)) {
            Some(memory) => Ok(memory),
            None => self.array.claim(dtype, shape),
        }
    }
}

impl FusedJoint {
    fn run(
        &self,
        cells: &mut Cells,
        cx: &mut Context,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        let mut fields = RowFields { cells, batch_slot, arrays: Vec::new() };
        cx.enter(self.first_timer);
        catch_panic(|| self.kernel.run(&mut fields, cx))
            .map_err(|fault| fault.in_op(self.ops[0]))?;
        cx.lap(self.timer);
        for (field, array) in fields.arrays {
            fields.cells[field].1 = array.finish().map(Value::Array);
        }
        Ok(())
    }
}

struct RowFields<'a, 'b> {
    cells: &'a mut Cells,
    batch_slot: Option<&'a mut BatchSlot<'b>>,
    /// The arrays that did not fit the batch slot.
    arrays: Vec<(usize, NewArray)>,
}

impl Fields for RowFields<'_, '_> {
    fn take(&mut self, field: usize) -> Result<Value, Fault> {
        self.cells[field].1.take().ok_or_else(|| Fault::fatal("a field was taken twice"))
    }

    fn put(&mut self, field: usize, value: Value) {
        self.cells[field].1 = Some(value);
    }

    fn claim(&mut self, field: usize, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        let name = &self.cells[field].0;
        match self.batch_slot.as_mut().and_then(|slot| slot.memory(name, dtype, shape)) {
            Some(memory) => Ok(memory),
            None => self.arrays.push_mut((field, NewArray::default())).1.claim(dtype, shape),
        }
    }
}
