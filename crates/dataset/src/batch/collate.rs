//! Turning a filled assembly into a batch.

use std::collections::HashMap;

use feedline_core::{
    Array, ArrayView, Buffer, DType, Fault, Name, Result, SampleError, Shape, Value, byte_len,
};

use super::assembly::position_from;
use super::{Assembly, Batch, Cells, Guess, Outcome, Values};

impl Assembly {
    /// The batch. Whether a field is stacked depends on its values alone, never on the layout.
    pub fn finish(
        self,
        fields_may_differ: bool,
        error_at: impl FnOnce(u64, Fault) -> SampleError,
    ) -> Result<Batch> {
        let Outcome { positions, indices, valid, mut cells, replaced, error } =
            self.merge_outcomes();
        if let Some(error) = error {
            return Err(error);
        }
        let columns = self.layout.columns.iter().zip(self.columns).map(|(layout, buffer)| {
            (layout.name.clone(), stack(layout.dtype, self.rows, &layout.shape, buffer))
        });
        let fields = if self.layout.certain {
            columns.map(|(name, array)| (name, Values::Stacked(array))).collect()
        } else {
            let mut columns: HashMap<Name, Array> = columns.collect();
            match common_names(&cells) {
                Ok(names) => {
                    let field = |(at, name): (usize, Name)| {
                        let values =
                            cells.iter_mut().map(|row| take_cell(row, at, &name)).collect();
                        let values = collate(values, columns.remove(&name))?;
                        Ok((name, values))
                    };
                    names.into_iter().enumerate().map(field).collect::<Result<_>>()?
                }
                Err(_) if fields_may_differ => {
                    vec![(Batch::SAMPLES.into(), whole_samples(cells, &columns)?)]
                }
                Err((row, fault)) => return Err(error_at(indices[row], fault).into()),
            }
        };
        let replaced = replaced.into_iter().map(|(_, error)| error).collect();
        Ok(Batch { fields, indices, valid, replaced, positions, guess: Guess::LikeFields })
    }
}

/// Each row as a map of its own fields.
fn whole_samples(rows: Vec<Cells>, columns: &HashMap<Name, Array>) -> Result<Values> {
    let sample = |(row, cells): (usize, Cells)| {
        let field = |(name, value): (Name, Option<Value>)| {
            let in_column = || columns[&name].view().row(row).to_array().map(Value::Array);
            Ok((name.to_string(), value.map_or_else(in_column, Ok)?))
        };
        cells.into_iter().map(field).collect::<Result<_>>().map(Value::Map)
    };
    rows.into_iter().enumerate().map(sample).collect::<Result<_>>().map(Values::List)
}

/// The array of `rows` rows of `row_shape` at the start of `buffer`.
pub(super) fn stack(dtype: DType, rows: usize, row_shape: &[usize], buffer: Buffer) -> Array {
    let shape: Shape = std::iter::once(rows).chain(row_shape.iter().copied()).collect();
    Array::from_buffer(dtype, &shape, buffer)
}

/// The array in each of `values`, if they are all arrays.
pub(super) fn views_of(values: &[Value]) -> Option<Vec<ArrayView<'_>>> {
    values.iter().map(|value| Some(value.as_array()?.view())).collect()
}

/// The first row's field names, or the first row that has others.
fn common_names(rows: &[Cells]) -> Result<Vec<Name>, (usize, Fault)> {
    let names_of = |cells: &Cells| cells.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>();
    let names = rows.first().map(names_of).unwrap_or_default();
    let differs = |cells: &Cells| {
        cells.len() != names.len()
            || (cells.iter().enumerate())
                .any(|(at, (name, _))| position_from(at, &names, |own| own == name).is_none())
    };
    match rows.iter().position(differs) {
        None => Ok(names),
        Some(row) => {
            let reason = format!(
                "it has the fields {:?}, but its batch's first sample has {names:?}; \
                 give every sample the same fields, using None for a missing value, \
                 or pass a callable as collate=",
                names_of(&rows[row])
            );
            Err((row, Fault::fatal(reason).in_op("collate")))
        }
    }
}

fn take_cell(cells: &mut Cells, likely: usize, name: &Name) -> Option<Value> {
    let at = position_from(likely, cells, |(field, _)| field == name)?;
    cells[at].1.take()
}

/// A scalar as a float64, if that is exact. Python code mixes `0` and `0.5` freely.
fn as_float(array: &ArrayView<'_>) -> Option<[u8; 8]> {
    let bytes: [u8; 8] = array.bytes.try_into().ok().filter(|_| array.shape.is_empty())?;
    match (array.dtype, i64::from_ne_bytes(bytes)) {
        (DType::F64, _) => Some(bytes),
        (DType::I64, integer) if integer.unsigned_abs() <= 1 << 53 => {
            Some((integer as f64).to_ne_bytes())
        }
        _ => None,
    }
}

/// One field's values. Each `None` is in its row of `column`.
fn collate(values: Vec<Option<Value>>, column: Option<Array>) -> Result<Values> {
    let column = match column {
        Some(column) if values.iter().all(Option::is_none) => return Ok(Values::Stacked(column)),
        other => other,
    };
    let in_column =
        |row| column.as_ref().expect("a missing value is in its column").view().row(row);
    let values: Vec<Value> = (values.into_iter().enumerate())
        .map(|(row, value)| value.map_or_else(|| in_column(row).to_array().map(Value::Array), Ok))
        .collect::<Result<_>>()?;
    // Its memory is not needed for the copy that follows.
    drop(column);
    match views_of(&values).as_deref() {
        Some(arrays @ [first, ..])
            if arrays.iter().all(|a| (a.dtype, a.shape) == (first.dtype, first.shape)) =>
        {
            let row_bytes = byte_len(first.dtype, first.shape);
            let mut buffer = Buffer::at_least(row_bytes * arrays.len())?;
            for (row, array) in arrays.iter().enumerate() {
                buffer[row * row_bytes..][..row_bytes].copy_from_slice(array.bytes);
            }
            Ok(Values::Stacked(stack(first.dtype, arrays.len(), first.shape, buffer)))
        }
        Some(arrays)
            if let Some(floats) = arrays.iter().map(as_float).collect::<Option<Vec<_>>>() =>
        {
            let buffer = Buffer::copy_of(floats.as_flattened())?;
            Ok(Values::Stacked(stack(DType::F64, floats.len(), &[], buffer)))
        }
        _ => Ok(Values::List(values)),
    }
}
