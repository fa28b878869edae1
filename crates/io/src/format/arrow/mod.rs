//! Formats whose rows decode to Arrow arrays: Parquet, and Arrow's own files and streams.

mod columns;
pub mod ipc;
mod pages;
pub mod parquet;
mod types;

use std::sync::Arc;

use arrow_array::RecordBatch;
use feedline_core::{ArrayView, Fault, Field, Result, Schema, Table, Value};

use self::columns::Column;
use super::opening::Opening;
use super::survey::{Survey, settle};
use crate::sharded::Loaded;
use crate::store::Object;

/// What is known of one file before any row is read.
struct Described<'a> {
    object: &'a Object,
    schema: &'a arrow_schema::Schema,
    rows: u64,
    /// For each column, whether it may have a null anywhere.
    has_nulls: Vec<bool>,
}

fn settle_schema(files: &[Described<'_>], opening: &mut Opening<'_>) -> Result<Schema> {
    let survey = |file: &Described<'_>| {
        let features = types::features(file.schema);
        let columns = file.schema.fields().iter().zip(&file.has_nulls);
        Survey::of_table(
            file.rows,
            columns.map(|(field, &nulls)| {
                (field.name().clone(), types::guess(field, &features), nulls)
            }),
        )
    };
    let surveys: Vec<Survey> = files.iter().map(survey).collect();
    let places: Vec<_> = files.iter().map(|file| file.object.place()).zip(&surveys).collect();
    let mut schema = settle(&places, opening.columns(), &mut opening.notes)?;
    let features = types::features(files[0].schema);
    schema
        .fields
        .iter_mut()
        .for_each(|field| field.classes = types::classes(&features, &field.name));
    let folders = files[0].object.name.rsplit('/').skip(1);
    let partitions = folders
        .filter_map(|folder| Some(folder.split_once('=')?.0))
        .filter(|name| schema.position(name).is_none());
    opening.notes.extend(partitions.map(|name| {
        format!("{name:?} is only in the folders' names, and is no field; the keys have it")
    }));
    Ok(schema)
}

fn damaged(error: impl std::fmt::Display) -> Fault {
    Fault::bad_data(format!("it is damaged: {error}"))
}

/// A decoded block, with a column for each field.
struct Batch(Vec<Column>);

fn loaded(batch: &RecordBatch, schema: &Schema) -> Result<Loaded, Fault> {
    let column = |field: &Field| match batch.schema_ref().column_with_name(&field.name) {
        Some((at, own)) => Column::of_field(batch.column(at), own, field, &schema.home),
        None => Ok(Column::nulls()),
    };
    Ok(Loaded::Table(Arc::new(Batch(schema.fields.iter().map(column).collect::<Result<_, _>>()?))))
}

impl Table for Batch {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.0[field].dense()
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        self.0[field].value(row)
    }
}
