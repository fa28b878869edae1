//! Running a segment on one sample's cells, and writing the results into its seat.

use feedline_core::{Context, DType, Fault, Fields, NewArray, Sink, StoredArray, Value, View};

use super::run::catch_panic;
use super::segment::{Joint, Lanes, Segment, Unit, run_lane};
use super::{COLLATE, READ};
use crate::batch::{Cells, Seat};

impl Segment {
    /// Transforms `cells`. A value that went into `seat` becomes `None`.
    pub(super) fn run(
        &self,
        cells: &mut Cells,
        cx: &mut Context,
        mut seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        let added = self.schema.fields.iter().skip(cells.len());
        cells.extend(added.map(|field| (field.name.clone(), Some(Value::Null))));
        let ends_in_lanes = self.lanes.iter().any(|lane| !lane.is_empty());
        for (number, (lanes, joint)) in self.stages.iter().enumerate() {
            run_lanes(lanes, cells, cx, None)?;
            let is_last = number + 1 == self.stages.len() && !ends_in_lanes;
            joint.run(cells, cx, seat.as_deref_mut().filter(|_| is_last))?;
        }
        for ((_, cell), _) in cells.iter_mut().zip(&self.lanes).filter(|(_, lane)| lane.is_empty())
        {
            load(cell, cx)?;
        }
        run_lanes(&self.lanes, cells, cx, seat.as_deref_mut())?;
        if seat.is_some_and(|seat| seat.copy_in(cells)) {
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

/// Reads the rows that `unit` needs of such an array, which must be verified afterwards.
#[inline]
fn lend(
    cell: &mut Option<Value>,
    unit: &Unit,
    cx: &mut Context,
) -> Result<Option<Box<dyn StoredArray>>, Fault> {
    let Some(Value::Stored(stored)) = cell.take_if(|value| matches!(value, Value::Stored(_)))
    else {
        return Ok(None);
    };
    cx.enter(READ);
    let rows = unit
        .kernel
        .rows_needed(stored.shape(), cx)
        .unwrap_or(0..stored.shape().first().copied().unwrap_or(1));
    let array =
        catch_panic(|| stored.lend(rows, &mut cx.spares)).map_err(|fault| fault.in_op("read"))?;
    *cell = Some(Value::Array(array));
    cx.lap(READ);
    Ok(Some(stored))
}

fn run_lanes(
    lanes: &Lanes,
    cells: &mut Cells,
    cx: &mut Context,
    mut seat: Option<&mut Seat<'_>>,
) -> Result<(), Fault> {
    let last_lane = lanes.iter().rposition(|lane| !lane.is_empty());
    for (number, (lane, (name, cell))) in lanes.iter().zip(cells).enumerate() {
        let Some(last) = lane.last() else { continue };
        let stored = lend(cell, &lane[0], cx)?;
        if matches!(cell, Some(Value::Null)) {
            return Err(
                Fault::bad_data(format!("the field {name:?} has no value")).in_op(lane[0].ops[0])
            );
        }
        let Some(input) = cell.as_ref().and_then(View::of) else { continue };
        // A seat that is taken while slow work remains would hold up its batch.
        let seat = seat.as_deref_mut().filter(|seat| seat.is_taken() || last_lane == Some(number));
        let mut output = SeatOrArray { seat, name, array: NewArray::default() };
        cx.enter(lane[0].first_timer);
        let result = run_lane(lane, input, cx, &mut output);
        stored.iter().try_for_each(|stored| stored.verify()).and(result)?;
        cx.lap(last.timer);
        let used = match std::mem::replace(cell, output.array.finish().map(Value::Array)) {
            Some(Value::Bytes(buffer)) => Some(buffer),
            Some(Value::Array(array)) if stored.is_some() => array.try_into_buffer().ok(),
            _ => None,
        };
        used.into_iter().for_each(|buffer| cx.spares.give(buffer));
    }
    Ok(())
}

/// The batch's slot if the result fits it, and an array of its own otherwise.
struct SeatOrArray<'a, 'b> {
    seat: Option<&'a mut Seat<'b>>,
    name: &'a str,
    array: NewArray,
}

impl Sink for SeatOrArray<'_, '_> {
    fn claim(&mut self, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        match self.seat.as_mut().and_then(|seat| seat.memory(self.name, dtype, shape)) {
            Some(memory) => Ok(memory),
            None => self.array.claim(dtype, shape),
        }
    }
}

impl Joint {
    fn run(
        &self,
        cells: &mut Cells,
        cx: &mut Context,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        let mut fields = RowFields { cells, seat, arrays: Vec::new() };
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
    seat: Option<&'a mut Seat<'b>>,
    /// The claims that the seat could not meet.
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
        match self.seat.as_mut().and_then(|seat| seat.memory(name, dtype, shape)) {
            Some(memory) => Ok(memory),
            None => self.arrays.push_mut((field, NewArray::default())).1.claim(dtype, shape),
        }
    }
}
