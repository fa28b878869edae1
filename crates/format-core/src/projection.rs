//! `columns=` for formats that cannot read selectively: reads all fields, and drops the others.

use std::sync::Arc;

use delegate::delegate;
use feedline_core::{
    ArrayView, Capabilities, Columnar, Fault, Fingerprint, Result, Schema, Scratch, Source,
    Summary, Value,
};

struct Projected {
    inner: Arc<dyn Source>,
    fields: Vec<usize>,
    schema: Schema,
}

/// Reduces `schema` to `columns`, and returns their original positions.
pub fn choose(schema: &mut Schema, columns: Option<&[String]>) -> Result<Vec<usize>> {
    let Some(columns) = columns else { return Ok((0..schema.fields.len()).collect()) };
    let fields: Vec<usize> =
        columns.iter().map(|name| schema.require(name)).collect::<Result<_>>()?;
    schema.fields = fields.iter().map(|&at| schema.fields[at].clone()).collect();
    Ok(fields)
}

pub fn project(inner: Arc<dyn Source>, columns: Option<&[String]>) -> Result<Arc<dyn Source>> {
    let mut schema = inner.schema().clone();
    let fields = choose(&mut schema, columns)?;
    Ok(if columns.is_some() { Arc::new(Projected { inner, fields, schema }) } else { inner })
}

impl Source for Projected {
    delegate! {
        to self.inner {
            fn rows(&self) -> u64;
            fn key(&self, row: u64) -> String;
            fn key_hash(&self, row: u64) -> u64;
            fn location(&self, row: u64) -> String;
            fn size(&self, row: u64) -> Option<u64>;
            fn fingerprint(&self) -> Fingerprint;
            fn summary(&self) -> &Summary;
        }
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, scratch: &mut Scratch) -> Result<(), Fault> {
        let mut all = Vec::new();
        self.inner.read(row, &mut all, scratch)?;
        values.extend(self.fields.iter().map(|&at| std::mem::replace(&mut all[at], Value::Null)));
        Ok(())
    }

    fn capabilities(&self) -> Capabilities<'_> {
        let cacheable = self.inner.capabilities().cacheable;
        let own = Capabilities::default().with_files(self.inner.files()).with_columnar(self);
        Capabilities { cacheable, ..own }
    }
}

impl Columnar for Projected {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.inner.columnar().column(self.fields[field])
    }
}
