//! Formats whose rows decode to Arrow arrays: Parquet, and Arrow's own files and streams.

mod columns;
mod int96;
pub mod ipc;
mod pages;
pub mod parquet;
mod types;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow_array::RecordBatch;
use feedline_core::{ArrayView, Error, Fault, Field, Result, Schema, Table, Value};

use self::columns::{Column, NamedFiles};
use super::opening::Opening;
use super::packing::Expansion;
use super::survey::{Guess, Survey, schemas_differ, settle};
use crate::file::magic;
use crate::sharded::Loaded;
use crate::store::{Object, table_folder};

/// So many rows must fit the limit on expansion together, since a batch copies each one's values.
const TYPICAL_BATCH_ROWS: u64 = 64;

/// What is known of one file before any row is read.
struct Described<'a> {
    object: &'a Object,
    schema: &'a arrow_schema::Schema,
    rows: u64,
    /// One for each column.
    nulls: Vec<Nulls>,
}

/// What a file's counts say of the nulls in a column.
#[derive(Clone, Copy)]
struct Nulls {
    /// Whether there may be any, at any depth.
    any: bool,
    /// Whether every row is null.
    all: bool,
}

impl Nulls {
    /// Of a column without rows.
    const EMPTY: Self = Self { any: false, all: true };

    fn add(&mut self, other: Self) {
        self.any |= other.any;
        self.all &= other.all;
    }
}

impl Described<'_> {
    fn columns(&self) -> impl Iterator<Item = (&arrow_schema::Field, Nulls)> {
        self.schema.fields().iter().map(|field| &**field).zip(self.nulls.iter().copied())
    }
}

fn settle_schema(files: &[Described<'_>], opening: &mut Opening<'_>) -> Result<Schema> {
    // Writers guess the type of a column that has only nulls, so it yields to any other file's.
    let has_values: HashSet<&String> = (files.iter().flat_map(Described::columns))
        .filter(|(field, nulls)| !nulls.all && !field.data_type().is_null())
        .map(|(field, _)| field.name())
        .collect();
    let mut first_types = HashMap::new();
    for (field, _) in files.iter().filter(|file| file.rows > 0).flat_map(Described::columns) {
        first_types.entry(field.name()).or_insert(field.data_type());
    }
    let is_disputed = |field: &arrow_schema::Field| {
        first_types.get(field.name()).is_some_and(|&first| first != field.data_type())
    };
    let survey = |file: &Described<'_>| {
        let features = types::features(file.schema);
        let columns = file.columns().map(|(field, nulls)| {
            let yields = nulls.all && (has_values.contains(field.name()) || is_disputed(field));
            let guess = if yields { Guess::Nothing } else { types::guess(field, &features) };
            (field.name().clone(), guess, nulls.any)
        });
        let mut survey = Survey::of_table(file.rows, columns);
        survey.promotes = true;
        survey
    };
    let surveys: Vec<Survey> = files.iter().map(survey).collect();
    let places: Vec<_> = files.iter().map(|file| file.object.place()).zip(&surveys).collect();
    let mut schema = settle(&places, opening.columns(), &mut opening.notes)?;
    check_alike(files, &schema)?;
    let mut unnamed: HashMap<_, _> =
        schema.fields.iter_mut().map(|field| (field.name.clone(), &mut field.classes)).collect();
    for file in files {
        let features = types::features(file.schema);
        for name in features.as_object().into_iter().flat_map(|features| features.keys()) {
            if let Some(classes) = types::classes(&features, name)
                && let Some(slot) = unnamed.remove(&**name)
            {
                *slot = Some(classes);
            }
        }
    }
    Ok(schema)
}

/// Refuses what would share a field and yet mean two things.
fn check_alike(files: &[Described<'_>], schema: &Schema) -> Result<()> {
    let mut first: HashMap<&str, (&Described<'_>, &arrow_schema::Field, _)> = HashMap::new();
    let wanted: HashSet<&str> = schema.fields.iter().map(|field| &*field.name).collect();
    for file in files.iter().filter(|file| file.rows > 0) {
        let (features, mut names) = (types::features(file.schema), HashSet::new());
        for (field, nulls) in file.columns() {
            if !wanted.contains(&**field.name()) {
                continue;
            }
            let (name, classes, place) =
                (field.name(), types::classes(&features, field.name()), || file.object.place());
            if !names.insert(name) {
                return Err(Error::BadData(format!(
                    "{} has two columns named {name:?}; leave it out with columns=[...]",
                    place()
                )));
            }
            if nulls.all || field.data_type().is_null() {
                continue;
            }
            let (other, its_field, its_classes) =
                first.entry(name).or_insert((file, field, classes.clone()));
            let how = if !types::are_alike(its_field.data_type(), field.data_type()) {
                format!(
                    "is {} in {}, but {} in {}",
                    its_field.data_type(),
                    other.object.place(),
                    field.data_type(),
                    place()
                )
            } else if classes.is_some() && its_classes.is_some() && classes != *its_classes {
                format!("has other classes in {} than in {}", other.object.place(), place())
            } else {
                *its_classes = its_classes.take().or(classes);
                continue;
            };
            return Err(schemas_differ(format!("{name:?} {how}")));
        }
    }
    Ok(())
}

/// The error for a file of another known format than `expected`, or else `fault`.
fn unless_other_format(object: &Object, expected: &[&str], fault: Fault) -> Fault {
    let head = object.read(0..object.size.min(magic::HEAD)).ok();
    head.and_then(|head| magic::other_format(&head, expected)).unwrap_or(fault)
}

fn damaged(error: impl std::fmt::Display) -> Fault {
    Fault::bad_data(format!("it is damaged: {error}"))
}

/// A decoded block, with a column for each field.
struct Batch(Vec<Column>);

fn loaded(
    batch: &RecordBatch,
    schema: &Schema,
    file: &Object,
    expansion: Expansion,
) -> Result<Loaded, Fault> {
    let named = Arc::new(NamedFiles {
        home: schema.home.clone(),
        table_folder: table_folder(&file.address),
    });
    let column = |field: &Field| match batch.schema_ref().column_with_name(&field.name) {
        Some((at, own)) => Column::of_field(batch.column(at), own, field, &named),
        None => Ok(Column::nulls()),
    };
    let table = Batch(schema.fields.iter().map(column).collect::<Result<_, _>>()?);
    table.check_expansion(batch.num_rows(), file.size, expansion)?;
    Ok(Loaded::Table(Arc::new(table)))
}

impl Batch {
    /// A dictionary or a view stores a value once, but each use of it in a sample is a copy.
    fn check_expansion(
        &self,
        rows: usize,
        file_size: u64,
        expansion: Expansion,
    ) -> Result<(), Fault> {
        let size = |rows: std::ops::Range<usize>| {
            let sizes = self.0.iter().map(|column| column.expanded_size(rows.clone(), false));
            sizes.fold(0, u64::saturating_add)
        };
        let total = size(0..rows);
        if expansion.check(file_size, total).is_ok() {
            return Ok(());
        }
        let batch = total / (rows as u64).div_ceil(TYPICAL_BATCH_ROWS).max(1);
        expansion
            .check(file_size, batch)
            .and_then(|()| {
                (0..rows).try_for_each(|row| expansion.check(file_size, size(row..row + 1)))
            })
            .map_err(|fault| fault.about("with a copy of each repeated value"))
    }
}

impl Table for Batch {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.0[field].dense()
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        self.0[field].value(row)
    }
}
