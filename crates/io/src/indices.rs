//! A source of row numbers, for user code that loads each sample itself.

use std::sync::Arc;

use feedline_core::seed::{combine, scramble};
use feedline_core::{
    DType, Error, Fault, Field, Fingerprint, Result, Schema, Scratch, Source, Summary, Value,
};

struct Indices {
    rows: u64,
    sizes: Option<Vec<u64>>,
    schema: Schema,
    summary: Summary,
}

/// A source of `rows` rows with the field `index`. `owner` names the dataset that they index, and
/// `sizes` optionally has each row's size in any unit.
pub fn from_indices(rows: u64, owner: String, sizes: Option<Vec<f64>>) -> Result<Arc<dyn Source>> {
    let sizes = sizes.map(|sizes| as_bytes(&sizes, rows)).transpose()?;
    let mut schema = Schema::new(vec![Field::array("index", DType::I64, &[])]);
    schema.home = feedline_store::local_home();
    Ok(Arc::new(Indices { rows, sizes, schema, summary: Summary::new("python", owner, 0) }))
}

/// Only the ratios matter, so the sizes are scaled to a mean of one megabyte.
fn as_bytes(sizes: &[f64], rows: u64) -> Result<Vec<u64>> {
    if sizes.len() as u64 != rows || !sizes.iter().all(|size| size.is_finite() && *size >= 0.0) {
        return Err(Error::Argument(format!(
            "sizes must hold a number of at least 0 for each of the {rows} items"
        )));
    }
    let mean = sizes.iter().sum::<f64>() / rows as f64;
    Ok(sizes.iter().map(|size| (size / mean * 1e6) as u64).collect())
}

impl Source for Indices {
    fn rows(&self) -> u64 {
        self.rows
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
        format!("item {row} of {}", self.summary.location)
    }

    fn size(&self, row: u64) -> Option<u64> {
        Some(self.sizes.as_ref()?[row as usize])
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        values.push(Value::scalar(row as i64)?);
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint { keys: combine(0, self.rows), ..Fingerprint::default() }
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }
}
