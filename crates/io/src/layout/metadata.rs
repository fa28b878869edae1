//! A folder of images, audio or videos whose `metadata` tables list the files and their other
//! fields, as in Hugging Face's `imagefolder`. Each row of those tables is a sample.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::combine;
use feedline_core::{
    ArrayView, Error, Fault, Field, Fingerprint, Kind, Provenance, Result, Schema, Table, Value,
};
use feedline_format_core::extensions::Media;
use feedline_format_core::opening::{Opened, Opening, open_failure};
use feedline_format_core::options::ReadOptions;
use feedline_format_core::projection;
use feedline_formats::media_folder::media_field;
use feedline_formats::{Format, registry};
use feedline_store::file::guarded;
use feedline_store::sharded::{Cursor, Loaded, Shard, bytes_value};
use feedline_store::{Address, Metadata, Object, file_provenance};

use super::split_name;
use crate::detect::count_note;
use crate::sample_files::{SampleFiles, forward_to_sample_files};

pub const NAMES: [&str; 3] = ["metadata.csv", "metadata.jsonl", "metadata.parquet"];

pub fn is_metadata(path: &str) -> bool {
    NAMES.contains(&split_name(path).1)
}

/// The format of a folder's metadata files, which must all have the same.
pub fn format(metadata: &Metadata, location: &str) -> Result<Format> {
    let first = &metadata.tables[0];
    match metadata.tables.iter().find(|other| split_name(other).1 != split_name(first).1) {
        Some(other) => Err(Error::Source(format!(
            "{location} has both {first} and {other}; keep the metadata in one format"
        ))),
        None => Ok(registry::by_name(first).expect("each name is a table's")),
    }
}

/// Some consecutive rows of a metadata file, in memory.
struct Chunk {
    table: usize,
    first_row: u64,
    loaded: Loaded,
}

struct Sample {
    chunk: usize,
    row: u64,
    /// The indexes of its files, in column order.
    files: Range<usize>,
}

/// The metadata files, and the files that their rows name.
struct Index {
    tables: Vec<Box<dyn Shard>>,
    chunks: Vec<Chunk>,
    /// For each column, whether it names files.
    names_files: Vec<bool>,
    /// The columns that are fields.
    fields: Vec<usize>,
    samples: Vec<Sample>,
    files: SampleFiles,
    /// For each file, the column that names it.
    columns: Vec<u32>,
    /// For remote files, each one's version when it was listed.
    stamps: Vec<u64>,
    /// A hash of the files' sizes, for the fingerprint.
    sizes: u64,
    /// Whether a field has its file's path, rather than its bytes.
    returns_paths: bool,
}

/// The field for the files that `column` names, if it is a file name column.
fn file_field(column: &Field, base: &Field) -> Option<Field> {
    let (name, kind) = match &*column.name {
        "file_name" => (base.name.to_string(), base.kind),
        "file_names" => (format!("{}s", base.name), Kind::Object),
        name if let Some(name) = name.strip_suffix("_file_name") => (name.into(), base.kind),
        name => (name.strip_suffix("_file_names")?.into(), Kind::Object),
    };
    let is_list = kind == Kind::Object;
    let mut field = Field::new(name, kind);
    field.nullable = column.nullable;
    (column.kind == if is_list { Kind::Object } else { Kind::Text }).then_some(field)
}

/// The paths in one cell.
fn paths_in(value: &Value) -> Vec<&str> {
    match value {
        Value::Text(path) if !path.is_empty() => vec![path],
        Value::List(items) => items.iter().flat_map(paths_in).collect(),
        _ => Vec::new(),
    }
}

/// Resolves `path` for a table in `folder`. `None` if it is absolute or escapes the root.
fn from_root(folder: &str, path: &str) -> Option<String> {
    let mut parts: Vec<&str> = folder.split_terminator('/').collect();
    for part in path.split(['/', '\\']) {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop()?,
            part => parts.push(part),
        }
    }
    (!path.starts_with('/')).then(|| parts.join("/"))
}

/// `objects` are all files of the folder. A row can name only these, so nothing outside is read.
pub fn open(
    format: Format,
    objects: &[Arc<Object>],
    metadata: &Metadata,
    opening: &mut Opening<'_>,
) -> Result<Opened> {
    let listed: HashMap<&str, &Arc<Object>> =
        objects.iter().map(|object| (object.name.as_str(), object)).collect();
    let files: Vec<_> = metadata.tables.iter().map(|name| listed[name.as_str()].clone()).collect();
    let table_format = self::format(metadata, &opening.root.place())?;
    let options = ReadOptions { columns: None, ..opening.options.clone() };
    opening.origin.set_tables(files.iter().map(|file| &file.address));
    let (stored, tables) =
        opening.with_options(&options, |inner| table_format.open_files(&files, inner))?;

    let base = media_field(format.spec().media().unwrap_or(Media::Image), &opening.root);
    let file_fields: Vec<_> = stored.fields.iter().map(|it| file_field(it, &base)).collect();
    if file_fields.iter().all(Option::is_none) {
        return Err(Error::Source(format!(
            "{} has no file_name column to say which file each row describes, but only {stored}. \
             Add one; or open that table and read its files with ops.ReadFile; or open the files \
             alone with a glob for their extension",
            files[0].place()
        )));
    }
    // A file field replaces a column of the same name.
    let is_hidden = |at: &usize| {
        let name = &stored.fields[*at].name;
        file_fields[*at].is_none() && file_fields.iter().flatten().any(|file| file.name == *name)
    };
    let visible: Vec<usize> = (0..file_fields.len()).filter(|at| !is_hidden(at)).collect();
    let field = |&at: &usize| file_fields[at].clone().unwrap_or_else(|| stored.fields[at].clone());
    let mut schema = Schema::new(visible.iter().map(field).collect());
    let chosen = projection::choose(&mut schema, opening.columns())?;

    let mut index = Index {
        chunks: load(&tables, opening)?,
        tables,
        names_files: file_fields.iter().map(Option::is_some).collect(),
        fields: chosen.into_iter().map(|at| visible[at]).collect(),
        samples: Vec::new(),
        files: SampleFiles::new(opening.root.clone(), opening.replicas.clone()),
        columns: Vec::new(),
        stamps: Vec::new(),
        sizes: combine(0, 0),
        returns_paths: base.kind == Kind::Text,
    };
    index.files.is_versioned = files.iter().all(|file| file.version().is_some());
    let findings = index.add_samples(&listed, metadata, opening)?;
    for (field, &column) in schema.fields.iter_mut().zip(&index.fields) {
        field.nullable |= findings.has_empty[column];
    }
    let is_undescribed = |object: &&Arc<Object>| {
        registry::by_name(&object.name) == Some(format)
            && !findings.uses.contains_key(object.name.as_str())
            && !metadata.excluded.contains(&object.name)
    };
    let undescribed = objects.iter().filter(is_undescribed).map(|object| &object.name);
    let what = "files have no row in the metadata, and were skipped";
    opening.notes.extend(count_note(what, undescribed));
    let repeated = findings.uses.iter().filter(|(_, count)| **count > 1).map(|(name, _)| *name);
    let what = "files have several rows in the metadata, each of which is a sample";
    opening.notes.extend(count_note(what, BTreeSet::from_iter(repeated).into_iter()));
    Ok((schema, vec![Box::new(MetadataShard { index: Arc::new(index) })]))
}

/// Loads all rows of `tables`, since random access to their blocks would be slow.
fn load(tables: &[Box<dyn Shard>], opening: &Opening<'_>) -> Result<Vec<Chunk>> {
    let mut chunks = Vec::new();
    for (table, shard) in tables.iter().enumerate() {
        let mut cursor = None;
        let mut first_row = 0;
        for block in shard.blocks() {
            opening.options.progress.check()?;
            cursor = cursor.filter(|_| block.continues);
            let rows = first_row..first_row + block.rows;
            let loaded = guarded(|| shard.load(rows, &mut cursor))
                .map_err(|fault| open_failure(&shard.locate(first_row), &fault))?;
            chunks.push(Chunk { table, first_row, loaded });
            first_row += block.rows;
        }
    }
    Ok(chunks)
}

/// Totals over all rows.
struct Findings<'a> {
    /// For each file that a row names, how many samples it is the first file of.
    uses: HashMap<&'a str, u64>,
    /// For each column, whether some row names no file in it.
    has_empty: Vec<bool>,
}

impl Index {
    fn row(&self, chunk: usize, row: u64) -> Result<Vec<Value>, Fault> {
        let Chunk { table, first_row, loaded } = &self.chunks[chunk];
        let mut values = Vec::with_capacity(self.names_files.len());
        match loaded {
            Loaded::Bytes(bytes) => {
                self.tables[*table].parse(bytes, *first_row, row, &mut values)?
            }
            Loaded::Table(rows) => {
                rows.row(self.names_files.len(), (row - first_row) as usize, &mut values)?
            }
        }
        Ok(values)
    }

    /// The files that a row names, each with its column. `None` if it belongs to another split.
    fn files_of<'a>(
        &self,
        (chunk, row): (usize, u64),
        listed: &HashMap<&str, &'a Arc<Object>>,
        metadata: &Metadata,
        has_empty: &mut [bool],
    ) -> Result<Option<Vec<(usize, &'a Object)>>, Fault> {
        let folder = split_name(self.tables[self.chunks[chunk].table].name()).0;
        let mut files = Vec::new();
        for (column, value) in self.row(chunk, row)?.iter().enumerate() {
            if !self.names_files[column] {
                continue;
            }
            has_empty[column] |= matches!(value, Value::Text(path) if path.is_empty());
            for path in paths_in(value) {
                let file = from_root(folder, path).and_then(|name| listed.get(name.as_str()));
                let folder = || self.files.root.join(folder).place();
                let missing = || format!("it names {path:?}, but {} has no such file", folder());
                let file = file.ok_or_else(|| Fault::bad_data(missing()))?;
                if files.is_empty() && metadata.excluded.contains(&file.name) {
                    return Ok(None);
                }
                files.push((column, &***file));
            }
        }
        Ok(Some(files))
    }

    fn add_samples<'a>(
        &mut self,
        listed: &HashMap<&str, &'a Arc<Object>>,
        metadata: &Metadata,
        opening: &mut Opening<'_>,
    ) -> Result<Findings<'a>> {
        let has_empty = vec![false; self.names_files.len()];
        let mut findings = Findings { uses: HashMap::new(), has_empty };
        for chunk in 0..self.chunks.len() {
            opening.options.progress.check()?;
            let Chunk { table, first_row, .. } = self.chunks[chunk];
            let next = self.chunks.get(chunk + 1).filter(|next| next.table == table);
            for row in first_row..next.map_or(self.tables[table].rows(), |next| next.first_row) {
                match self.files_of((chunk, row), listed, metadata, &mut findings.has_empty) {
                    Ok(Some(files)) => self.add_sample(chunk, row, &files, &mut findings.uses),
                    Ok(None) => {}
                    Err(fault) => {
                        let why = format!("{}: {}", self.tables[table].locate(row), fault.reason());
                        if !opening.is_lenient {
                            return Err(Error::BadData(format!(
                                "{why}; correct that, or leave such rows out with skip_incomplete=True"
                            )));
                        }
                        opening.problems.push(format!("left out: {why}"));
                    }
                }
            }
        }
        Ok(findings)
    }

    /// A sample's key is the path of its first file, with a number if an earlier one has that too.
    fn add_sample<'a>(
        &mut self,
        chunk: usize,
        row: u64,
        files: &[(usize, &'a Object)],
        uses: &mut HashMap<&'a str, u64>,
    ) {
        let key = match files.first() {
            Some((_, first)) => {
                let count = uses.entry(&first.name).or_default();
                *count += 1;
                if *count == 1 { first.name.clone() } else { format!("{}:{count}", first.name) }
            }
            None => format!("{}:{row}", self.tables[self.chunks[chunk].table].name()),
        };
        let mut end = self.files.bytes();
        self.files.push_sample(&key, files.iter().map(|&(_, file)| file));
        let start = self.columns.len();
        for &(column, file) in files {
            self.columns.push(column as u32);
            uses.entry(&file.name).or_default();
            self.files.paths.push(file.name.as_bytes());
            end += file.size;
            self.sizes = combine(self.sizes, end);
            if file.is_remote() {
                self.stamps.push(combine(file.identity(), file.provenance().stamp));
            }
        }
        self.samples.push(Sample { chunk, row, files: start..self.columns.len() });
    }

    fn reads_files(&self) -> bool {
        !self.returns_paths && self.fields.iter().any(|&column| self.names_files[column])
    }

    /// The contents of a file, or no bytes if no field needs them.
    fn read(&self, file: usize) -> Result<Bytes, Fault> {
        let is_needed = !self.returns_paths && self.fields.contains(&(self.columns[file] as usize));
        if is_needed { self.files.read(file) } else { Ok(Bytes::new()) }
    }

    /// The fields of the sample at `row`, with its files' `contents`, or else with their paths.
    fn values(&self, row: u64, contents: Option<&[Bytes]>) -> Result<Vec<Value>, Fault> {
        let sample = &self.samples[row as usize];
        let mut cells = self.row(sample.chunk, sample.row)?;
        let mut values = Vec::with_capacity(self.fields.len());
        for &column in &self.fields {
            let mut cell = std::mem::replace(&mut cells[column], Value::Null);
            if self.names_files[column] {
                let files = sample.files.clone().enumerate();
                let files = files.filter(|(_, file)| self.columns[*file] as usize == column);
                let mut files =
                    files.map(|(at, file)| match contents.filter(|_| !self.returns_paths) {
                        None => Ok(Value::Text(self.files.address(file).place())),
                        Some(contents) => bytes_value(&contents[at], || contents[at].clone()),
                    });
                replace_paths(&mut cell, &mut files)?;
            }
            values.push(cell);
        }
        Ok(values)
    }
}

/// Replaces each path that [`paths_in`] finds with the next of `files`.
fn replace_paths(
    cell: &mut Value,
    files: &mut impl Iterator<Item = Result<Value, Fault>>,
) -> Result<(), Fault> {
    match cell {
        Value::Text(path) if path.is_empty() => *cell = Value::Null,
        Value::Text(_) => *cell = files.next().expect("each path has its file")?,
        Value::List(items) => items.iter_mut().try_for_each(|item| replace_paths(item, files))?,
        _ => {}
    }
    Ok(())
}

/// One sample, with the contents of its files.
struct LoadedSample {
    index: Arc<Index>,
    row: u64,
    contents: Vec<Bytes>,
}

impl Table for LoadedSample {
    fn column(&self, _: usize) -> Option<ArrayView<'_>> {
        None
    }

    fn value(&self, field: usize, _: usize) -> Result<Value, Fault> {
        Ok(self.index.values(self.row, Some(&self.contents))?.swap_remove(field))
    }

    fn row(&self, _: usize, _: usize, values: &mut Vec<Value>) -> Result<(), Fault> {
        values.extend(self.index.values(self.row, Some(&self.contents))?);
        Ok(())
    }
}

struct MetadataShard {
    index: Arc<Index>,
}

impl MetadataShard {
    fn sample(&self, row: u64) -> &Sample {
        &self.index.samples[row as usize]
    }

    fn table(&self, row: u64) -> &dyn Shard {
        &*self.index.tables[self.index.chunks[self.sample(row).chunk].table]
    }

    fn first_file(&self, row: u64) -> Option<Address> {
        self.sample(row).files.clone().next().map(|file| self.index.files.address(file))
    }
}

impl Shard for MetadataShard {
    forward_to_sample_files!(index.files);

    fn locate(&self, row: u64) -> String {
        let in_table = || self.table(row).locate(self.sample(row).row);
        self.first_file(row).map_or_else(in_table, |file| file.place())
    }

    fn fingerprint(&self) -> Fingerprint {
        let tables = self.index.tables.iter().map(|table| table.size());
        let sizes = tables.fold(self.index.sizes, combine);
        Fingerprint { keys: self.index.files.keys_hash(), sizes, selection: 0 }
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let sample = self.sample(row);
        let table = self.table(row).object()?.provenance();
        let mut stamp = table.stamp;
        for file in sample.files.clone() {
            let file_stamp = match self.index.stamps.get(file) {
                Some(&listed) => listed,
                None => file_provenance(self.index.files.address(file).local()?, 0)?.stamp,
            };
            stamp = combine(stamp, file_stamp);
        }
        Some(Provenance { id: combine(table.id, sample.row), stamp, listed: 0 })
    }

    fn has_paths(&self, field: usize) -> bool {
        let Index { fields, names_files, files, .. } = &*self.index;
        let is_only = (0..fields.len()).all(|at| names_files[fields[at]] == (at == field));
        files.replicas.is_none() && is_only
    }

    fn read_paths(&self, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        values.extend(self.index.values(row, None)?);
        Ok(())
    }

    fn own_file(&self, row: u64) -> Option<Address> {
        self.index.reads_files().then(|| self.first_file(row))?
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        let row = rows.start;
        let files = self.sample(row).files.clone();
        let contents = files.map(|file| self.index.read(file)).collect::<Result<_, _>>()?;
        Ok(Loaded::Table(Arc::new(LoadedSample { index: self.index.clone(), row, contents })))
    }
}
