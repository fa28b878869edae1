//! `columns`, for the formats that have no cheaper way than to read all and leave some out.

use std::sync::Arc;

use feedline_core::{
    ArrayView, Capabilities, Columnar, Fault, Fingerprint, Result, Schema, ScratchBuffers, Source,
    Summary, Value,
};

struct Projected {
    whole: Arc<dyn Source>,
    fields: Vec<usize>,
    schema: Schema,
}

/// Reduces `schema` to `columns`, and says where each was.
pub fn choose(schema: &mut Schema, columns: Option<&[String]>) -> Result<Vec<usize>> {
    let Some(columns) = columns else { return Ok((0..schema.fields.len()).collect()) };
    let fields: Vec<usize> =
        columns.iter().map(|name| schema.require(name)).collect::<Result<_>>()?;
    schema.fields = fields.iter().map(|&at| schema.fields[at].clone()).collect();
    Ok(fields)
}

pub fn project(whole: Arc<dyn Source>, columns: Option<&[String]>) -> Result<Arc<dyn Source>> {
    let mut schema = whole.schema().clone();
    let fields = choose(&mut schema, columns)?;
    Ok(if columns.is_some() { Arc::new(Projected { whole, fields, schema }) } else { whole })
}

impl Source for Projected {
    fn rows(&self) -> u64 {
        self.whole.rows()
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn key(&self, row: u64) -> String {
        self.whole.key(row)
    }

    fn key_hash(&self, row: u64) -> u64 {
        self.whole.key_hash(row)
    }

    fn location(&self, row: u64) -> String {
        self.whole.location(row)
    }

    fn size(&self, row: u64) -> Option<u64> {
        self.whole.size(row)
    }

    fn read(
        &self,
        row: u64,
        values: &mut Vec<Value>,
        scratch: &mut ScratchBuffers,
    ) -> Result<(), Fault> {
        let mut all = Vec::new();
        self.whole.read(row, &mut all, scratch)?;
        values.extend(self.fields.iter().map(|&at| std::mem::replace(&mut all[at], Value::Null)));
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        self.whole.fingerprint()
    }

    fn summary(&self) -> &Summary {
        self.whole.summary()
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities {
            columnar: Some(self),
            files: Some(self.whole.files()),
            cacheable: self.whole.capabilities().cacheable,
            ..Capabilities::default()
        }
    }
}

impl Columnar for Projected {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.whole.columnar().column(self.fields[field])
    }
}
