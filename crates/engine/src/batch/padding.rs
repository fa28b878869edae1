//! Padding arrays of several shapes into one.

use std::collections::BTreeMap;

use feedline_core::{
    Array, ArrayView, Buffer, DType, Error, Fault, IGNORED_LABEL, Name, PER_OBJECT, Result, Schema,
    Shape, byte_len,
};
use serde::Deserialize;

use super::{Batch, Values};

const TOKENS: &str = "input_ids";
const ATTENTION: &str = "attention_mask";

/// How the arrays of a batch are padded to the largest among them.
///
/// If `input_ids` is padded and there is no `attention_mask`, one is added.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[non_exhaustive]
pub struct Pad {
    /// The fields to pad. By default every array.
    pub fields: Option<Vec<String>>,
    /// What some fields are padded with. By default 0, and -100 for `labels`.
    pub values: BTreeMap<String, f64>,
    /// The lengths that vary are rounded up to a multiple of this.
    pub multiple_of: Option<usize>,
    /// Whether padding comes first, as generating from a prompt needs.
    pub left: bool,
    /// For each of these, a field `NAME_size` has every row's length, or its shape, before padding.
    pub sizes: Vec<String>,
}

impl Pad {
    pub(crate) fn check(&self, schema: &Schema) -> Result<()> {
        if self.multiple_of.is_some_and(|step| !(1..=1 << 20).contains(&step)) {
            return Err(Error::Argument("multiple_of must be from 1 to 2^20".into()));
        }
        let mut named = self.fields.iter().flatten().chain(self.values.keys()).chain(&self.sizes);
        named.try_for_each(|name| schema.clone().require(name).map(drop))?;
        match self.sizes.iter().find(|name| schema.position(&format!("{name}_size")).is_some()) {
            Some(name) => Err(Error::Argument(format!("there is a field {name}_size already"))),
            None => Ok(()),
        }
    }

    pub(crate) fn apply(&self, batch: &mut Batch, schema: &Schema) -> Result<(), Fault> {
        let (has_boxes, has_attention) =
            (batch.get("boxes").is_some(), batch.get(ATTENTION).is_some());
        let (count, mut added) = (batch.rows(), Vec::<(Name, Array)>::new());
        for (name, values) in &mut batch.fields {
            let is_among = |names: &[String]| names.iter().any(|own| **own == **name);
            let is_padded = self.fields.as_deref().is_none_or(is_among);
            let is_named =
                is_among(&self.sizes) || is_padded && (self.fields.is_some() || &**name == TOKENS);
            let rows = match rows_of(values, count) {
                Ok(rows) if !rows[0].shape.is_empty() => rows,
                Err(Some(problem)) if is_padded => {
                    return Err(Fault::fatal(format!("{name:?} {problem}")));
                }
                _ if is_named => {
                    return Err(Fault::fatal(format!(
                        "{name:?} must be a NumPy array in every sample"
                    )));
                }
                _ => continue,
            };
            if is_among(&self.sizes) {
                added.push((format!("{name}_size").into(), sizes_of(&rows)?));
            }
            if !is_padded {
                continue;
            }
            let counts_objects = has_boxes && (&**name == "boxes" || PER_OBJECT.contains(&&**name));
            let declared = schema.position(name).and_then(|at| schema.fields[at].shape.as_deref());
            let shape = self.shape_for(&rows, declared, counts_objects);
            if &**name == TOKENS && !has_attention && shape.len() == 1 {
                added.push((ATTENTION.into(), self.attention(&rows, shape[0])?));
            }
            if rows.iter().any(|row| *row.shape != *shape) {
                *values = Values::Stacked(self.padded(name, &rows, &shape)?);
            }
        }
        batch.fields.extend(added.into_iter().map(|(name, array)| (name, Values::Stacked(array))));
        Ok(())
    }

    /// After a callable nothing is declared, and the axes that vary must be told from the rows.
    fn shape_for(
        &self,
        rows: &[ArrayView<'_>],
        declared: Option<&[Option<usize>]>,
        counts_objects: bool,
    ) -> Shape {
        let axes = rows[0].shape.len();
        let side = |axis: usize| {
            let largest = rows.iter().map(|row| row.shape[axis]).max().unwrap_or(0);
            let may_vary = match declared.filter(|shape| shape.len() == axes) {
                _ if counts_objects && axis == 0 => false,
                Some(shape) => shape[axis].is_none(),
                None => {
                    axes == 1 || largest > 4 || rows.iter().any(|row| row.shape[axis] != largest)
                }
            };
            if may_vary { largest.next_multiple_of(self.multiple_of.unwrap_or(1)) } else { largest }
        };
        (0..axes).map(side).collect()
    }

    fn padded(&self, name: &str, rows: &[ArrayView<'_>], shape: &[usize]) -> Result<Array, Fault> {
        let dtype = rows[0].dtype;
        let value = self.values.get(name).copied().unwrap_or(if name == "labels" {
            IGNORED_LABEL as f64
        } else {
            0.0
        });
        let element = dtype.element(value).ok_or_else(|| {
            Fault::fatal(format!(
                "{name:?} is {dtype}, which cannot hold {value}; give it another in values="
            ))
        })?;
        let len = byte_len(dtype, shape);
        let mut buffer = Buffer::at_least(len.saturating_mul(rows.len()))?;
        let line = element.repeat(shape[shape.len() - 1]);
        for (row, output) in rows.iter().zip(buffer.chunks_exact_mut(len.max(1))) {
            self.place(row.bytes, row.shape, shape, &line, output);
        }
        let shape: Shape = std::iter::once(rows.len()).chain(shape.iter().copied()).collect();
        Ok(Array::from_buffer(dtype, &shape, buffer))
    }

    /// Writes `input` of the shape `own` into `output` of `shape`. `line` is padding for its last axis.
    fn place(&self, input: &[u8], own: &[usize], shape: &[usize], line: &[u8], output: &mut [u8]) {
        let used = output.len() / shape[0] * own[0];
        let (first, second) =
            output.split_at_mut(if self.left { output.len() - used } else { used });
        let (kept, padding) = if self.left { (second, first) } else { (first, second) };
        padding.chunks_mut(line.len()).for_each(|part| part.copy_from_slice(&line[..part.len()]));
        if own[1..] == shape[1..] {
            kept.copy_from_slice(input);
        } else if let Some(to) = kept.len().checked_div(own[0]).filter(|&to| to > 0) {
            let from = input.len() / own[0];
            for (at, output) in kept.chunks_exact_mut(to).enumerate() {
                self.place(&input[at * from..][..from], &own[1..], &shape[1..], line, output);
            }
        }
    }

    fn attention(&self, rows: &[ArrayView<'_>], len: usize) -> Result<Array> {
        let of_row = |row: &ArrayView<'_>| {
            let tokens = if self.left { len - row.shape[0]..len } else { 0..row.shape[0] };
            (0..len).map(move |at| i64::from(tokens.contains(&at)))
        };
        Array::from_vec(rows.iter().flat_map(of_row).collect(), &[rows.len(), len])
    }
}

/// Each row's array. It fails with a reason if they are arrays that cannot be one.
fn rows_of(values: &Values, count: usize) -> Result<Vec<ArrayView<'_>>, Option<String>> {
    let rows: Vec<ArrayView<'_>> = match values {
        Values::Stacked(array) => (0..count).map(|row| array.view().row(row)).collect(),
        Values::List(list) => list
            .iter()
            .map(|value| Some(value.as_array()?.view()))
            .collect::<Option<_>>()
            .ok_or(None)?,
    };
    let form = |row: &ArrayView<'_>| -> (DType, usize) { (row.dtype, row.shape.len()) };
    match rows.iter().find(|row| form(row) != form(&rows[0])) {
        Some(_) if rows.iter().all(|row| row.shape.is_empty()) => Err(None),
        Some(odd) => Err(Some(format!(
            "is {}{:?} in one sample and {}{:?} in another, which cannot be padded into one array",
            rows[0].dtype, rows[0].shape, odd.dtype, odd.shape
        ))),
        None => Ok(rows),
    }
}

fn sizes_of(rows: &[ArrayView<'_>]) -> Result<Array> {
    let (sizes, axes) =
        (rows.iter().flat_map(|row| row.shape).map(|&side| side as i64), rows[0].shape.len());
    Array::from_vec(sizes.collect(), &[rows.len(), axes][..1 + usize::from(axes > 1)])
}
