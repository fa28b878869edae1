//! Schemas and rows from Arrow record batches, shared by Parquet and Arrow.

mod columns;
pub mod types;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow_array::RecordBatch;
use feedline_core::{ArrayView, Error, Fault, Field, Result, Schema, Table, Value};
use feedline_format_core::compression::Expansion;
use feedline_format_core::opening::Opening;
use feedline_format_core::schema_scan::{Guess, SchemaScan, schemas_differ, settle};
use feedline_store::sharded::Loaded;
use feedline_store::{Object, table_folder};

use self::columns::{Column, NamedFiles};

/// This many rows must fit the expansion limit together, since a batch copies each row's values.
const TYPICAL_BATCH_ROWS: u64 = 64;

/// A file's metadata.
pub struct FileMetadata<'a> {
    pub object: &'a Object,
    pub schema: &'a arrow_schema::Schema,
    pub rows: u64,
    /// One for each column.
    pub nulls: Vec<Nulls>,
}

/// What a file's statistics say about the nulls in a column.
#[derive(Clone, Copy)]
pub struct Nulls {
    /// Whether there may be any, at any depth.
    pub any: bool,
    /// Whether every row is null.
    pub all: bool,
}

impl Nulls {
    /// For a column without rows.
    pub const EMPTY: Self = Self { any: false, all: true };

    pub fn add(&mut self, other: Self) {
        self.any |= other.any;
        self.all &= other.all;
    }
}

impl FileMetadata<'_> {
    fn columns(&self) -> impl Iterator<Item = (&arrow_schema::Field, Nulls)> {
        self.schema.fields().iter().map(|field| &**field).zip(self.nulls.iter().copied())
    }
}

pub fn merge_schemas(files: &[FileMetadata<'_>], opening: &mut Opening<'_>) -> Result<Schema> {
    // Writers guess the type of an all-null column, so any other file's type takes precedence.
    let has_values: HashSet<&String> = (files.iter().flat_map(FileMetadata::columns))
        .filter(|(field, nulls)| !nulls.all && !field.data_type().is_null())
        .map(|(field, _)| field.name())
        .collect();
    let mut first_types = HashMap::new();
    for (field, _) in files.iter().filter(|file| file.rows > 0).flat_map(FileMetadata::columns) {
        first_types.entry(field.name()).or_insert(field.data_type());
    }
    let is_disputed = |field: &arrow_schema::Field| {
        first_types.get(field.name()).is_some_and(|&first| first != field.data_type())
    };
    let scan = |file: &FileMetadata<'_>| {
        let features = types::features(file.schema);
        let columns = file.columns().map(|(field, nulls)| {
            let yields = nulls.all && (has_values.contains(field.name()) || is_disputed(field));
            let guess = if yields { Guess::Nothing } else { types::guess(field, &features) };
            (field.name().clone(), guess, nulls.any)
        });
        let mut scan = SchemaScan::of_table(file.rows, columns);
        scan.promotes = true;
        scan
    };
    let scans: Vec<SchemaScan> = files.iter().map(scan).collect();
    let locations: Vec<_> = files.iter().map(|file| file.object.place()).zip(&scans).collect();
    let mut schema = settle(&locations, opening.columns(), &mut opening.notes)?;
    check_compatible(files, &schema)?;
    schema.home = opening.origin.home();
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

/// Rejects columns that share a name, but differ in type or in class names.
fn check_compatible(files: &[FileMetadata<'_>], schema: &Schema) -> Result<()> {
    let mut first: HashMap<&str, (&FileMetadata<'_>, &arrow_schema::Field, _)> = HashMap::new();
    let wanted: HashSet<&str> = schema.fields.iter().map(|field| &*field.name).collect();
    for file in files.iter().filter(|file| file.rows > 0) {
        let features = types::features(file.schema);
        let mut names = HashSet::new();
        for (field, nulls) in file.columns() {
            if !wanted.contains(&**field.name()) {
                continue;
            }
            let name = field.name();
            let classes = types::classes(&features, field.name());
            let location = file.object.place();
            if !names.insert(name) {
                return Err(Error::BadData(format!(
                    "{location} has two columns named {name:?}; leave it out with columns=[...]"
                )));
            }
            if nulls.all || field.data_type().is_null() {
                continue;
            }
            let (other, its_field, its_classes) =
                first.entry(name).or_insert((file, field, classes.clone()));
            let theirs = its_field.data_type();
            let ours = field.data_type();
            let how = if !types::are_compatible(theirs, ours) {
                format!("is {theirs} in {}, but {ours} in {location}", other.object.place())
            } else if classes.is_some() && its_classes.is_some() && classes != *its_classes {
                format!("has other classes in {} than in {location}", other.object.place())
            } else {
                *its_classes = its_classes.take().or(classes);
                continue;
            };
            return Err(schemas_differ(format!("{name:?} {how}")));
        }
    }
    Ok(())
}

pub fn damaged(error: impl std::fmt::Display) -> Fault {
    Fault::bad_data(format!("it is damaged: {error}"))
}

/// A decoded block, with a column for each field.
struct Batch(Vec<Column>);

pub fn loaded(
    batch: &RecordBatch,
    schema: &Schema,
    file: &Object,
    expansion: Expansion,
) -> Result<Loaded, Fault> {
    let table_folder = table_folder(&file.address);
    let named = Arc::new(NamedFiles { home: schema.home.clone(), table_folder });
    let column = |field: &Field| match batch.schema_ref().column_with_name(&field.name) {
        Some((at, stored)) => Column::of_field(batch.column(at), stored, field, &named),
        None => Ok(Column::nulls()),
    };
    let table = Batch(schema.fields.iter().map(column).collect::<Result<_, _>>()?);
    let rows = batch.num_rows();
    table.check_expansion(rows, |size| expansion.check(file.size, size))?;
    Ok(Loaded::Table(Arc::new(table)))
}

impl Batch {
    /// A dictionary or a view stores a value once, but each use of it in a sample is a copy.
    fn check_expansion(
        &self,
        rows: usize,
        check: impl Fn(u64) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let size = |rows: std::ops::Range<usize>| {
            let sizes = self.0.iter().map(|column| column.expanded_size(rows.clone(), false));
            sizes.fold(0, u64::saturating_add)
        };
        let total = size(0..rows);
        if check(total).is_ok() {
            return Ok(());
        }
        check(total / (rows as u64).div_ceil(TYPICAL_BATCH_ROWS).max(1))
            .and_then(|()| (0..rows).try_for_each(|row| check(size(row..row + 1))))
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
