//! Padding arrays of several shapes into one.

use std::collections::BTreeMap;

use feedline_core::{
    Array, ArrayView, Buffer, DType, Error, Fault, IGNORED_LABEL, Name, PER_OBJECT, Result, Schema,
    Shape, Value, byte_len, ensure,
};
use feedline_sys::nontemporal;
use serde::Deserialize;

use super::collate::{stack, views_of};
use super::{Batch, Values};

const TOKENS: &str = "input_ids";
const ATTENTION: &str = "attention_mask";
const IMAGE_FIELDS: [&str; 10] = [
    "image",
    "video",
    "mask",
    "masks",
    "label",
    "annotation",
    "segmentation",
    "seg",
    "depth",
    "target",
];
/// The endings of the names of fields that hold positions in an image.
const COORDINATES: [&str; 7] =
    ["box", "boxes", "objects", "points", "landmarks", "polygon", "polygons"];
/// Larger arrays are written with non-temporal stores.
const MIN_NONTEMPORAL_BYTES: usize = 8 << 20;

/// How the arrays of a batch are padded to the largest among them.
///
/// If `input_ids` is padded and there is no `attention_mask` or `segment_ids`, a mask is added.
///
/// ```
/// use feedline::{Array, Column, Loader, LoaderOptions, Pad};
///
/// let rows = vec![Array::from_vec(vec![5i64], &[1])?, Array::from_vec(vec![6i64, 7], &[2])?];
/// let data = feedline::from_arrays([("input_ids", Column::Ragged(rows))])?;
/// let mut pad = Pad::default();
/// pad.values.insert("input_ids".into(), 1.0);
/// let mut options = LoaderOptions::new(2);
/// options.collate = Some(pad);
///
/// let batch = Loader::new(&data, &options)?.batch_at(0, 0)?;
/// let numbers = |name| batch.array(name).and_then(Array::as_slice::<i64>).unwrap();
/// assert_eq!(numbers("input_ids"), [5, 1, 6, 7]);
/// assert_eq!(numbers("attention_mask"), [1, 0, 1, 1]);
/// # Ok::<(), feedline::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[non_exhaustive]
pub struct Pad {
    /// The fields to pad. By default every array.
    pub fields: Option<Vec<String>>,
    /// The padding value, by field. By default it is the tokenizer's pad id for tokens, -100 for
    /// `labels`, and otherwise 0.
    pub values: BTreeMap<String, f64>,
    /// The lengths that vary are rounded up to a multiple of this.
    pub multiple_of: Option<usize>,
    /// Where the padding goes.
    pub side: Side,
    /// For each of these, a field `NAME_size` has every row's length, or its shape, before padding.
    pub sizes: Vec<String>,
}

/// The end of a row at which padding is added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    /// After the values.
    #[default]
    Right,
    /// Before them, as generating from a prompt requires.
    Left,
}

impl Pad {
    fn is_left(&self) -> bool {
        self.side == Side::Left
    }

    pub(crate) fn check(&self, schema: &Schema) -> Result<()> {
        let is_in_range = self.multiple_of.is_none_or(|multiple| (1..=1 << 20).contains(&multiple));
        ensure(is_in_range, || "multiple_of must be from 1 to 2^20".into())?;
        let mut named = self.fields.iter().flatten().chain(self.values.keys()).chain(&self.sizes);
        named.try_for_each(|name| schema.clone().require(name).map(drop))?;
        match self.sizes.iter().find(|name| schema.position(&format!("{name}_size")).is_some()) {
            Some(name) => Err(Error::Argument(format!("there is a field {name}_size already"))),
            None => Ok(()),
        }
    }

    pub(crate) fn apply(&self, batch: &mut Batch, schema: &Schema) -> Result<(), Fault> {
        let has_boxes = batch.get("boxes").is_some();
        let has_attention = batch.get(ATTENTION).or(batch.get("segment_ids")).is_some();
        let count = batch.rows();
        let mut added = Vec::<(Name, Array)>::new();
        let tokens = batch.get(TOKENS).and_then(|tokens| rows_of(tokens, count).ok());
        let token_counts: Option<Vec<usize>> =
            tokens.map(|rows| rows.iter().flat_map(|row| row.shape).copied().collect());
        let has_sequence =
            batch.fields.iter().any(|(name, values)| is_sequence_field(name, values, has_boxes));
        if self.is_left() {
            self.check_left(batch)?;
        }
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
            let counts_objects =
                has_boxes && (is_coordinates(name) || PER_OBJECT.contains(&&**name));
            let declared = schema.position(name).and_then(|at| schema.fields[at].shape.as_deref());
            let first = rows[0].shape;
            let axes = rows[0].shape.len();
            let is_sequence = self.fields.is_some()
                || &**name == "audio"
                || token_counts
                    .as_ref()
                    .is_some_and(|counts| rows.iter().map(|row| row.shape).eq(counts.chunks(1)));
            // If the batch has a sequence, `multiple_of` is meant for that, and images of one size
            // stay as they are.
            let rounds_sides =
                !has_sequence || self.fields.is_some() || rows.iter().any(|row| row.shape != first);
            let shape =
                self.shape_for(&rows, |axis| match declared.filter(|own| own.len() == axes) {
                    _ if counts_objects && axis == 0 => false,
                    Some(declared) => declared[axis].is_none(),
                    // After a callable, the axes that may vary must be inferred from the rows and
                    // the name.
                    None if rows.iter().any(|row| row.shape[axis] != first[axis]) => true,
                    None if axes > 1 && IMAGE_FIELDS.contains(&&**name) => {
                        let end = axes - usize::from(axes > 2 && first[axes - 1] <= 4);
                        rounds_sides && axis < end && axis + 2 >= end
                    }
                    None => is_sequence && axis + 1 == axes,
                });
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

    /// Padding on the left shifts an image, so nothing may depend on where its pixels are.
    fn check_left(&self, batch: &Batch) -> Result<(), Fault> {
        let is_padded =
            |name: &str| self.fields.as_ref().is_none_or(|own| own.iter().any(|own| own == name));
        let names = || batch.fields.iter().map(|(name, _)| &**name);
        let is_plane = |name: &&str| {
            let rows = batch.get(name).and_then(|values| rows_of(values, batch.rows()).ok());
            IMAGE_FIELDS.contains(name) && rows.is_some_and(|rows| rows[0].shape.len() > 1)
        };
        let shifts_image = names().filter(is_plane).any(is_padded);
        let is_left_behind =
            |name: &&str| is_coordinates(name) || is_plane(name) && !is_padded(name);
        let boxes = names().find(|&name| name == "boxes" && self.fields.is_none());
        match boxes.or(names().find(is_left_behind).filter(|_| shifts_image)) {
            Some(name) => Err(Fault::fatal(format!(
                "side=\"left\" would move the image away from its {name}; pad on the right"
            ))),
            None => Ok(()),
        }
    }

    fn shape_for(&self, rows: &[ArrayView<'_>], is_rounded: impl Fn(usize) -> bool) -> Shape {
        let side = |axis: usize| {
            let multiple = self.multiple_of.filter(|_| is_rounded(axis)).unwrap_or(1);
            rows.iter().map(|row| row.shape[axis]).max().unwrap_or(0).next_multiple_of(multiple)
        };
        (0..rows[0].shape.len()).map(side).collect()
    }

    fn padded(&self, name: &str, rows: &[ArrayView<'_>], shape: &[usize]) -> Result<Array, Fault> {
        let dtype = rows[0].dtype;
        let default = if name == "labels" { IGNORED_LABEL as f64 } else { 0.0 };
        let value = self.values.get(name).copied().unwrap_or(default);
        let element = dtype.element(value).ok_or_else(|| {
            Fault::fatal(format!(
                "{name:?} is {dtype}, which cannot hold {value}; give it another in values="
            ))
        })?;
        let len = byte_len(dtype, shape);
        let mut buffer = Buffer::at_least(len.saturating_mul(rows.len()))?;
        let padding = element.repeat(shape[shape.len() - 1]);
        let is_large = len * rows.len() >= MIN_NONTEMPORAL_BYTES && padding.len() >= 256;
        let mut lines = Lines { left: self.is_left(), is_large, staged: padding.clone(), padding };
        for (row, output) in rows.iter().zip(buffer.chunks_exact_mut(len.max(1))) {
            lines.place(row.bytes, row.shape, shape, output);
        }
        nontemporal::finish();
        Ok(stack(dtype, rows.len(), shape, buffer))
    }

    fn attention(&self, rows: &[ArrayView<'_>], len: usize) -> Result<Array> {
        let of_row = |row: &ArrayView<'_>| {
            let tokens = if self.is_left() { len - row.shape[0]..len } else { 0..row.shape[0] };
            (0..len).map(move |at| i64::from(tokens.contains(&at)))
        };
        Array::from_vec(rows.iter().flat_map(of_row).collect(), &[rows.len(), len])
    }
}

fn is_coordinates(name: &str) -> bool {
    COORDINATES.iter().any(|ending| name.ends_with(ending)) && !name.starts_with("original_")
}

/// Whether the field has tokens or a waveform, judging by its name and its first row.
fn is_sequence_field(name: &str, values: &Values, has_boxes: bool) -> bool {
    let first = match values {
        Values::Stacked(array) => Some(array.view().row(0)),
        Values::List(list) => list.first().and_then(Value::as_array).map(Array::view),
    };
    let is_ids = first
        .is_some_and(|row| row.shape.len() == 1 && matches!(row.dtype, DType::I32 | DType::I64));
    let describes_image = has_boxes || name.ends_with("size") || name.ends_with("shape");
    name == TOKENS || name == "audio" || (is_ids && !describes_image)
}

/// Writes padded arrays, one line along the last axis at a time.
struct Lines {
    left: bool,
    is_large: bool,
    /// One whole line of padding.
    padding: Vec<u8>,
    /// A line that is built in the CPU's cache, and then copied out with non-temporal stores.
    staged: Vec<u8>,
}

impl Lines {
    /// Writes `input` of the shape `own` into `output` of `shape`.
    fn place(&mut self, input: &[u8], own: &[usize], shape: &[usize], output: &mut [u8]) {
        if let [_] = shape {
            let line = if self.is_large { &mut self.staged[..] } else { &mut *output };
            let (kept, padding) = split(line, input.len(), self.left);
            kept.copy_from_slice(input);
            padding.copy_from_slice(&self.padding[..padding.len()]);
            if self.is_large {
                nontemporal::copy(&self.staged, output);
            }
            return;
        }
        let from = input.len() / own[0].max(1);
        let to = output.len() / shape[0];
        let (kept, padding) = split(output, to * own[0], self.left);
        for line in padding.chunks_exact_mut(self.padding.len()) {
            self.place(&[], &[0], &shape[shape.len() - 1..], line);
        }
        if own[1..] == shape[1..] {
            return kept.copy_from_slice(input);
        }
        for (at, output) in kept.chunks_exact_mut(to).enumerate() {
            self.place(&input[at * from..][..from], &own[1..], &shape[1..], output);
        }
    }
}

/// Splits `output` into `used` bytes for values, and the rest for padding.
fn split(output: &mut [u8], used: usize, pads_left: bool) -> (&mut [u8], &mut [u8]) {
    let (first, second) = output.split_at_mut(if pads_left { output.len() - used } else { used });
    if pads_left { (second, first) } else { (first, second) }
}

/// Each row's array. Fails with a reason if they are arrays that cannot be padded into one, and
/// with `None` if they are not arrays.
fn rows_of(values: &Values, count: usize) -> Result<Vec<ArrayView<'_>>, Option<String>> {
    let rows: Vec<ArrayView<'_>> = match values {
        Values::Stacked(array) => (0..count).map(|row| array.view().row(row)).collect(),
        Values::List(list) => views_of(list).ok_or(None)?,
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
    let sizes = rows.iter().flat_map(|row| row.shape).map(|&side| side as i64);
    let axes = rows[0].shape.len();
    Array::from_vec(sizes.collect(), &[rows.len(), axes][..1 + usize::from(axes > 1)])
}
