//! A source over in-memory columns.

use std::sync::Arc;

use feedline_core::seed::{combine, hash_bytes, scramble};
use feedline_core::{
    Array, ArrayView, Buffer, Cacheable, Capabilities, Columnar, Error, Fault, Field, Fingerprint,
    Identity, Kind, Name, Object, Result, Schema, Scratch, Source, Summary, Value, byte_len,
};

/// All rows of one field.
#[derive(derive_more::From)]
#[non_exhaustive]
pub enum Column {
    /// An array whose first dimension is the row.
    #[from]
    Array(Array),
    /// An array for each row, all of one type and rank.
    Ragged(Vec<Array>),
    /// A byte string for each row.
    Bytes(Vec<Vec<u8>>),
    /// A string for each row.
    Text(Vec<String>),
    /// An opaque value for each row.
    #[doc(hidden)]
    Objects(Vec<Object>),
    /// A column, and for each row whether its value is missing.
    #[doc(hidden)]
    WithGaps(Box<Column>, Vec<bool>),
}

impl Column {
    fn rows(&self) -> Option<usize> {
        match self {
            Column::Array(array) => array.shape().first().copied(),
            Column::Ragged(rows) => Some(rows.len()),
            Column::Bytes(rows) => Some(rows.len()),
            Column::Text(rows) => Some(rows.len()),
            Column::Objects(rows) => Some(rows.len()),
            Column::WithGaps(column, _) => column.rows(),
        }
    }

    fn field(&self, name: Name) -> Result<Field> {
        Ok(match self {
            Column::Array(array) => Field::array(name, array.dtype(), &array.shape()[1..]),
            Column::Ragged(rows) => {
                let mut fields =
                    rows.iter().map(|row| Field::array(name.clone(), row.dtype(), row.shape()));
                let first = fields.next().unwrap_or_else(|| Field::new(name.clone(), Kind::Object));
                fields.try_fold(first, |common, field| common.common_with(&field)).ok_or_else(
                    || Error::Argument(format!("the arrays of {name:?} differ in type or rank")),
                )?
            }
            Column::Bytes(_) => Field::new(name, Kind::Bytes),
            Column::Text(_) => Field::new(name, Kind::Text),
            Column::Objects(_) => Field::new(name, Kind::Object),
            Column::WithGaps(column, _) => {
                let mut field = column.field(name)?;
                field.nullable = true;
                field
            }
        })
    }

    fn bytes(&self) -> u64 {
        match self {
            Column::Array(array) => byte_len(array.dtype(), array.shape()) as u64,
            Column::WithGaps(column, _) => column.bytes(),
            _ => {
                (0..self.rows().unwrap_or(0)).filter_map(|row| self.size(row)).sum::<usize>() as u64
            }
        }
    }

    fn hash(&self, row: usize) -> u64 {
        hash_bytes(match self {
            Column::Array(array) => array.view().row(row).bytes,
            Column::Ragged(rows) => rows[row].bytes(),
            Column::Bytes(rows) => &rows[row],
            Column::Text(rows) => rows[row].as_bytes(),
            Column::Objects(_) => &[],
            Column::WithGaps(_, gaps) if gaps[row] => return 0,
            Column::WithGaps(column, _) => return column.hash(row),
        })
    }

    fn value(&self, row: usize) -> Result<Value> {
        Ok(match self {
            Column::Array(array) => Value::Array(array.row(row)?),
            Column::Ragged(rows) => Value::Array(rows[row].share()?),
            Column::Bytes(rows) => Value::Bytes(Buffer::copy_of(&rows[row])?),
            Column::Text(rows) => Value::Text(rows[row].clone()),
            Column::Objects(rows) => Value::Object(rows[row].clone()),
            Column::WithGaps(_, gaps) if gaps[row] => Value::Null,
            Column::WithGaps(column, _) => column.value(row)?,
        })
    }

    /// The size of a row in bytes, unless all rows have the same.
    fn size(&self, row: usize) -> Option<usize> {
        match self {
            Column::Ragged(rows) => Some(rows[row].bytes().len()),
            Column::Bytes(rows) => Some(rows[row].len()),
            Column::Text(rows) => Some(rows[row].len()),
            Column::WithGaps(column, _) => column.size(row),
            Column::Array(_) | Column::Objects(_) => None,
        }
    }
}

/// A source over named columns of equal length.
pub fn from_columns(columns: Vec<(Name, Column)>) -> Result<Arc<dyn Source>> {
    Ok(Arc::new(Arrays::new(columns, "arrays", "the arrays".into())?))
}

/// Columns in memory. A row's key is its number.
pub struct Arrays {
    rows: usize,
    columns: Vec<Column>,
    schema: Schema,
    pub summary: Summary,
    /// Whether the columns were loaded from a file, rather than passed in by the caller.
    pub is_from_file: bool,
}

impl Arrays {
    pub fn new(named: Vec<(Name, Column)>, format: &'static str, location: String) -> Result<Self> {
        let refuse = |problem: String| Err(Error::Argument(problem));
        let Some((first_name, first)) = named.first() else {
            return refuse("from_arrays needs at least one array".into());
        };
        let rows = first.rows().unwrap_or(0);
        let mut schema = Schema::default();
        schema.home = feedline_store::local_home();
        for (name, column) in &named {
            match column.rows() {
                None => return refuse(format!("{name:?} is a scalar; give it a value per sample")),
                Some(len) if len != rows => {
                    return refuse(format!(
                        "the arrays must be equally long, but {first_name:?} has {rows} rows \
                         and {name:?} has {len}"
                    ));
                }
                Some(_) if schema.position(name).is_some() => {
                    return refuse(format!("two arrays are named {name:?}"));
                }
                Some(_) => schema.fields.push(column.field(name.clone())?),
            }
        }
        let columns: Vec<Column> = named.into_iter().map(|(_, column)| column).collect();
        let summary = Summary::new(format, location, columns.iter().map(Column::bytes).sum());
        Ok(Self { rows, columns, schema, summary, is_from_file: false })
    }
}

impl Source for Arrays {
    fn rows(&self) -> u64 {
        self.rows as u64
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn key(&self, row: u64) -> String {
        row.to_string()
    }

    fn key_hash(&self, row: u64) -> u64 {
        scramble(row)
    }

    fn location(&self, row: u64) -> String {
        format!("row {row} of {}", self.summary.location)
    }

    fn size(&self, row: u64) -> Option<u64> {
        let varying = self.columns.iter().filter_map(|column| column.size(row as usize));
        varying.reduce(|a, b| a + b).map(|bytes| bytes as u64)
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        for column in &self.columns {
            values.push(column.value(row as usize)?);
        }
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        let keys = combine(0, self.rows());
        let sizes = combine(0, self.summary.bytes);
        Fingerprint { keys, sizes, selection: 0 }
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities { columnar: Some(self), cacheable: Some(self), ..Capabilities::default() }
    }
}

impl Columnar for Arrays {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        match &self.columns[field] {
            Column::Array(array) => Some(array.view()),
            _ => None,
        }
    }
}

impl Cacheable for Arrays {
    /// A loaded file is identified by hashing all its rows. The caller's arrays may be too large for
    /// that, so a few evenly spaced rows are hashed instead.
    fn identity(&self) -> Identity {
        let is_versioned = self.is_from_file;
        let rows = (0..self.rows).step_by(if is_versioned { 1 } else { self.rows / 16 + 1 });
        let hashes = rows.flat_map(|row| self.columns.iter().map(move |column| column.hash(row)));
        let reading = format!("{} {}", self.rows, hashes.fold(0, combine));
        Identity { place: self.summary.location.clone(), reading, is_versioned }
    }
}
