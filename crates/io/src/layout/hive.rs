//! Hive partitioning: the `key=value` folders above a table's files become fields of its rows.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use delegate::delegate;
use feedline_core::{
    Access, Array, ArrayView, Block, Buffer, DType, Error, Fault, Field, Fingerprint, Kind,
    Provenance, Result, Schema, Sink, Table, Value,
};
use feedline_format_core::condition::Condition;
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::options::ReadOptions;
use feedline_format_core::scalar::Scalar;
use feedline_formats::Format;
use feedline_store::sharded::{Cursor, Loaded, Shard};
use feedline_store::{Address, Object};

use super::split_name;

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// A partition key, and its value for each file.
struct Key {
    name: String,
    values: Vec<Option<String>>,
}

/// A key's value in one file.
#[derive(Clone)]
enum Constant {
    Null,
    Text(String),
    Number(DType, Vec<u8>),
}

/// Where a field's values come from.
#[derive(Clone, Copy)]
enum Column {
    /// A field of the file, by its position there.
    Stored(usize),
    /// A partition key, by its position. It replaces any stored field of the same name.
    Key { key: usize, replaces: bool },
}

/// The keys and values in the folders of `path`.
pub fn partitions(path: &str) -> impl Iterator<Item = (String, Option<String>)> {
    let decode = |text: &str| {
        let decoded = percent_encoding::percent_decode_str(text).decode_utf8();
        decoded.map_or_else(|_| text.to_owned(), String::from)
    };
    let pairs = split_name(path).0.split('/').filter_map(|folder| folder.split_once('='));
    pairs
        .filter(|(key, _)| !key.is_empty())
        .map(move |(key, value)| (decode(key), (value != NULL).then(|| decode(value))))
}

/// The keys in order of first appearance. A file that lacks a key has `None` for it.
fn keys(objects: &[Arc<Object>]) -> Result<Vec<Key>> {
    let mut keys: Vec<Key> = Vec::new();
    for (file, object) in objects.iter().enumerate() {
        for (name, value) in partitions(&object.name) {
            let at = keys.iter().position(|key| key.name == name).unwrap_or(keys.len());
            if at == keys.len() {
                keys.push(Key { name, values: Vec::new() });
            }
            let key = &mut keys[at];
            if key.values.get(file).is_some_and(|earlier| *earlier != value) {
                return Err(Error::BadData(format!(
                    "{} lies in two partitions of {:?}; open the inner folder",
                    object.place(),
                    key.name
                )));
            }
            key.values.resize(file, None);
            key.values.push(value);
        }
    }
    keys.iter_mut().for_each(|key| key.values.resize(objects.len(), None));
    Ok(keys)
}

/// `text` as a number of `dtype`, in the machine's byte order.
fn number(text: &str, dtype: DType) -> Option<Vec<u8>> {
    fn parse<T: std::str::FromStr + bytemuck::Pod>(text: &str) -> Option<Vec<u8>> {
        text.parse::<T>().ok().map(|number| bytemuck::bytes_of(&number).to_vec())
    }
    match dtype {
        DType::Bool => text.to_lowercase().parse::<bool>().ok().map(|flag| vec![flag.into()]),
        DType::I8 => parse::<i8>(text),
        DType::I16 => parse::<i16>(text),
        DType::I32 => parse::<i32>(text),
        DType::I64 => parse::<i64>(text),
        DType::U8 => parse::<u8>(text),
        DType::U16 => parse::<u16>(text),
        DType::U32 => parse::<u32>(text),
        DType::U64 => parse::<u64>(text),
        DType::F32 => parse::<f32>(text),
        DType::F64 => parse::<f64>(text),
        _ => None,
    }
}

impl Key {
    /// The key has the type of the stored column of that name if its values fit. Otherwise it is int32
    /// or text, as in pyarrow, except that a value such as `007` stays text.
    fn field(&self, stored: Option<&Field>, location: &str) -> Result<Field> {
        let texts = || self.values.iter().flatten();
        let fits = |dtype| texts().all(|text| number(text, dtype).is_some());
        let is_integer = |text: &String| text.parse::<i32>().is_ok_and(|n| n.to_string() == *text);
        let name = self.name.as_str();
        let is_scalar = |field: &Field| field.shape.as_deref() == Some(&[]);
        let mut field = match stored {
            Some(it) if it.kind == Kind::Text || is_scalar(it) && it.dtype.is_some_and(fits) => {
                it.clone()
            }
            Some(it) if it.kind != Kind::Object && !is_scalar(it) => {
                return Err(Error::BadData(format!(
                    "{location}: {name:?} is both a partition key and a column of {}; open one \
                     partition's folder, or rename the folders",
                    it.type_name()
                )));
            }
            _ if texts().next().is_some() && texts().all(is_integer) => {
                Field::array(name, DType::I32, &[])
            }
            _ => Field::new(name, Kind::Text),
        };
        field.nullable = self.values.contains(&None);
        Ok(field)
    }

    fn constant(&self, file: usize, field: &Field) -> Constant {
        let Some(text) = &self.values[file] else { return Constant::Null };
        let number = |dtype| Some(Constant::Number(dtype, number(text, dtype)?));
        field.dtype.and_then(number).unwrap_or_else(|| Constant::Text(text.clone()))
    }

    /// The key's type is unknown until a file is open, so its value is compared both as text and as
    /// a number. A constant of the wrong type is rejected later.
    fn may_match(&self, file: usize, condition: &Condition) -> bool {
        let mut comparisons = condition.0.iter().filter(|each| each.field == self.name);
        comparisons.all(|comparison| {
            let Some(text) = &self.values[file] else { return false };
            comparison.matches(&Scalar::Text(text.clone()))
                || Scalar::parse_number(text).is_some_and(|number| comparison.matches(&number))
        })
    }
}

/// Opens a table's files with their partition values, skipping the files that `where` rules out.
pub fn open(format: Format, objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let keys = keys(objects)?;
    if keys.is_empty() {
        return format.open_files(objects, opening);
    }
    let condition = opening.options.condition()?;
    let is_wanted = |&file: &usize| keys.iter().all(|key| key.may_match(file, &condition));
    let mut files: Vec<usize> = (0..objects.len()).filter(is_wanted).collect();
    opening.pruning.keys = keys.iter().map(|key| key.name.clone()).collect();
    opening.pruning.matches_nothing = files.is_empty();
    if files.is_empty() {
        // An empty dataset still has a schema.
        files.push(0);
    }
    let kept: Vec<Arc<Object>> = files.iter().map(|&file| objects[file].clone()).collect();

    let wanted = opening.columns();
    let key_named = |name: &str| keys.iter().position(|key| key.name == name);
    let stored_names = wanted.map(|names| {
        names.iter().filter(|name| key_named(name).is_none()).cloned().collect::<Vec<_>>()
    });
    let reads_files = stored_names.as_ref().is_none_or(|names| !names.is_empty());
    let columns = stored_names.filter(|_| reads_files);
    let has_all_columns = columns.is_none();
    let options = ReadOptions { columns, ..opening.options.clone() };
    let (stored, shards) =
        opening.with_options(&options, |inner| format.open_files(&kept, inner))?;

    let location = opening.root.place();
    let mut key_fields = Vec::new();
    for key in &keys {
        let is_used = wanted.is_none_or(|names| names.contains(&key.name))
            || condition.0.iter().any(|each| each.field == key.name);
        let column = match has_all_columns {
            true => stored.position(&key.name).map(|at| stored.fields[at].clone()),
            false if is_used => stored_field(format, &kept[0], &key.name, opening),
            false => None,
        };
        key_fields.push(key.field(column.as_ref().filter(|_| is_used), &location)?);
    }
    let on_keys = condition.0.iter().filter(|each| key_named(&each.field).is_some());
    Condition(on_keys.cloned().collect()).fitted(&Schema::new(key_fields.clone()))?;

    let mut columns = Vec::new();
    if let Some(names) = wanted {
        for name in names {
            let stored = || Column::Stored(stored.position(name).expect("it was requested"));
            columns.push(
                key_named(name).map_or_else(stored, |key| Column::Key { key, replaces: false }),
            );
        }
    } else {
        for (at, field) in stored.fields.iter().enumerate() {
            let key = key_named(&field.name);
            columns.push(key.map_or(Column::Stored(at), |key| Column::Key { key, replaces: true }));
        }
        let added = (0..keys.len()).filter(|&key| stored.position(&keys[key].name).is_none());
        columns.extend(added.map(|key| Column::Key { key, replaces: false }));
    }
    let columns: Arc<[Column]> = columns.into();
    let field = |column: &Column| match *column {
        Column::Key { key, .. } => key_fields[key].clone(),
        Column::Stored(at) => stored.fields[at].clone(),
    };
    let schema = Schema::new(columns.iter().map(field).collect());

    // The shards are in file order, but corrupt files may have been skipped.
    let mut remaining = files.into_iter();
    let partitioned = |shard: Box<dyn Shard>| -> Box<dyn Shard> {
        let file = remaining.find(|&file| objects[file].name == shard.name());
        let file = file.expect("each shard is one of the files");
        let constants =
            keys.iter().zip(&key_fields).map(|(key, it)| key.constant(file, it)).collect();
        let columns = columns.clone();
        Box::new(Partition { shard, columns, constants, reads_files, resident: OnceLock::new() })
    };
    Ok((schema, shards.into_iter().map(partitioned).collect()))
}

/// The column called `name` that is stored in `file`, if any.
fn stored_field(
    format: Format,
    file: &Arc<Object>,
    name: &str,
    opening: &Opening<'_>,
) -> Option<Field> {
    let options = ReadOptions { columns: Some(vec![name.into()]), ..opening.options.clone() };
    let mut probe = Opening { options: &options, ..opening.clone() };
    format.open_files(std::slice::from_ref(file), &mut probe).ok()?.0.fields.pop()
}

impl Constant {
    fn value(&self) -> Result<Value> {
        Ok(match self {
            Constant::Null => Value::Null,
            Constant::Text(text) => Value::Text(text.clone()),
            Constant::Number(dtype, bytes) => {
                Value::Array(Array::from_buffer(*dtype, &[], Buffer::copy_of(bytes)?))
            }
        })
    }

    fn repeated(&self, rows: usize) -> Option<Array> {
        let Constant::Number(dtype, bytes) = self else { return None };
        Some(Array::from_buffer(*dtype, &[rows], Buffer::copy_of(&bytes.repeat(rows)).ok()?))
    }
}

/// A file, with the partition values from its path.
struct Partition {
    shard: Box<dyn Shard>,
    columns: Arc<[Column]>,
    /// The value of each key.
    constants: Arc<[Constant]>,
    /// Whether any field is stored in the file.
    reads_files: bool,
    resident: OnceLock<Arc<dyn Table>>,
}

impl Partition {
    fn table(&self, stored: Option<Arc<dyn Table>>, rows: u64) -> Arc<dyn Table> {
        let repeated = self.columns.iter().map(|_| OnceLock::new()).collect();
        let columns = self.columns.clone();
        let constants = self.constants.clone();
        Arc::new(PartitionTable { stored, columns, constants, rows: rows as usize, repeated })
    }
}

impl Shard for Partition {
    delegate! {
        to self.shard {
            fn object(&self) -> Option<&Object>;
            fn locate(&self, row: u64) -> String;
            fn fingerprint(&self) -> Fingerprint;
            fn is_versioned(&self) -> bool;
            fn provenance(&self, row: u64) -> Option<Provenance>;
            fn rows(&self) -> u64;
            fn access(&self) -> Access;
            fn blocks(&self) -> Vec<Block>;
            fn span(&self, rows: Range<u64>) -> Option<u64>;
            fn key(&self, row: u64) -> Option<&[u8]>;
            fn own_file(&self, row: u64) -> Option<Address>;
            fn is_tabular(&self) -> bool;
        }
    }

    fn load(&self, rows: Range<u64>, cursor: &mut Cursor) -> Result<Loaded, Fault> {
        let count = rows.end - rows.start;
        if !self.reads_files {
            return Ok(Loaded::Table(self.table(None, count)));
        }
        Ok(match self.shard.load(rows, cursor)? {
            Loaded::Table(stored) => Loaded::Table(self.table(Some(stored), count)),
            bytes => bytes,
        })
    }

    fn parse(
        &self,
        bytes: &Bytes,
        first: u64,
        row: u64,
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        let start = values.len();
        self.shard.parse(bytes, first, row, values)?;
        for (at, column) in (start..).zip(self.columns.iter()) {
            match *column {
                Column::Stored(_) => {}
                Column::Key { key, replaces: true } => values[at] = self.constants[key].value()?,
                Column::Key { key, .. } => values.insert(at, self.constants[key].value()?),
            }
        }
        Ok(())
    }

    fn resident(&self) -> Option<Arc<dyn Table>> {
        let stored = self.shard.resident()?;
        Some(self.resident.get_or_init(|| self.table(Some(stored), self.rows())).clone())
    }
}

struct PartitionTable {
    /// Present if any column is stored.
    stored: Option<Arc<dyn Table>>,
    columns: Arc<[Column]>,
    constants: Arc<[Constant]>,
    rows: usize,
    /// For a numeric key, its value repeated for each row. Built when a batch first needs it.
    repeated: Vec<OnceLock<Option<Array>>>,
}

impl PartitionTable {
    fn stored(&self) -> &dyn Table {
        self.stored.as_deref().expect("a stored column has its table")
    }
}

impl Table for PartitionTable {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        match self.columns[field] {
            Column::Stored(at) => self.stored().column(at),
            Column::Key { key, .. } => {
                let repeat = || self.constants[key].repeated(self.rows);
                self.repeated[field].get_or_init(repeat).as_ref().map(Array::view)
            }
        }
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        match self.columns[field] {
            Column::Stored(at) => self.stored().value(at, row),
            Column::Key { key, .. } => Ok(self.constants[key].value()?),
        }
    }

    fn write(&self, field: usize, row: usize, output: &mut dyn Sink) -> Result<bool, Fault> {
        match self.columns[field] {
            Column::Stored(at) => self.stored().write(at, row, output),
            Column::Key { .. } => Ok(false),
        }
    }

    fn verify(&self) -> Result<(), Fault> {
        self.stored.as_ref().map_or(Ok(()), |stored| stored.verify())
    }
}
