//! A folder of images, audio or videos whose `metadata` tables name the files and hold their other
//! fields, as in Hugging Face's `imagefolder`. Each row of those tables is a sample.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, Error, Fault, Field, Fingerprint, Kind, Provenance, Result, Schema,
    Table, Value,
};
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::options::ReadOptions;
use feedline_format_core::projection;
use feedline_formats::{Format, registry};
use feedline_store::file::guarded;
use feedline_store::sharded::{Cursor, Loaded, Shard, Texts, bytes_value};
use feedline_store::{Address, Metadata, Object, Replicas, file_provenance};

use super::split_name;

pub const NAMES: [&str; 3] = ["metadata.csv", "metadata.jsonl", "metadata.parquet"];

pub fn is_metadata(path: &str) -> bool {
    NAMES.contains(&split_name(path).1)
}

/// The format that all of a folder's metadata files have.
pub fn format(metadata: &Metadata, place: &str) -> Result<Format> {
    let first = &metadata.tables[0];
    match metadata.tables.iter().find(|other| split_name(other).1 != split_name(first).1) {
        Some(other) => Err(Error::Source(format!(
            "{place} has both {first} and {other}; keep the metadata in one format"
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
    /// Its files' numbers, in the order of its columns.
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
    keys: Texts,
    /// For each file: its path from the root, its column, and the bytes of those before it.
    paths: Texts,
    columns: Vec<u32>,
    starts: Vec<u64>,
    /// For remote files, each one's version as it was listed.
    stamps: Vec<u64>,
    is_versioned: bool,
    root: Address,
    replicas: Option<Arc<Replicas>>,
    /// Whether a field has its file's path, and not its bytes.
    gives_paths: bool,
}

/// The field that the column `own` gives, if that names files.
fn file_field(own: &Field, base: &Field) -> Option<Field> {
    let (name, kind) = match &*own.name {
        "file_name" => (base.name.to_string(), base.kind),
        "file_names" => (format!("{}s", base.name), Kind::Object),
        name if let Some(name) = name.strip_suffix("_file_name") => (name.into(), base.kind),
        name => (name.strip_suffix("_file_names")?.into(), Kind::Object),
    };
    let is_list = kind == Kind::Object;
    let mut field = Field::new(name, kind);
    field.nullable = own.nullable;
    (own.kind == if is_list { Kind::Object } else { Kind::Text }).then_some(field)
}

/// The paths in one cell.
fn paths_in(value: &Value) -> Vec<&str> {
    match value {
        Value::Text(path) if !path.is_empty() => vec![path],
        Value::List(items) => items.iter().flat_map(paths_in).collect(),
        _ => Vec::new(),
    }
}

/// `path` from the root, for a table in `folder`. `None` if it is absolute, or leaves the root.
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

/// `objects` are all files of the folder. A row can name no other, so none outside it is read.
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

    // A clip needs only a part of its file.
    let gives_paths = format == Format::VideoFolder && opening.root.local().is_some();
    let base = match format {
        Format::AudioFolder => Field::new("audio", Kind::Bytes),
        Format::VideoFolder if gives_paths => Field::new("video", Kind::Text),
        Format::VideoFolder => Field::new("video", Kind::Bytes),
        _ => Field::new("image", Kind::EncodedImage),
    };
    let file_fields: Vec<_> = stored.fields.iter().map(|own| file_field(own, &base)).collect();
    if file_fields.iter().all(Option::is_none) {
        return Err(Error::Source(format!(
            "{} has no file_name column to say which file each row describes, but only {stored}. \
             Add one; or open that table and read its files with ops.ReadFile; or open the files \
             alone with a glob for their extension",
            files[0].place()
        )));
    }
    // A file's field takes the place of a column with its name.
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
        keys: Texts::default(),
        paths: Texts::default(),
        columns: Vec::new(),
        starts: vec![0],
        stamps: Vec::new(),
        is_versioned: files.iter().all(|file| file.version().is_some()),
        root: opening.root.clone(),
        replicas: opening.replicas.clone(),
        gives_paths,
    };
    let findings = index.add_samples(&listed, metadata, opening)?;
    for (field, &column) in schema.fields.iter_mut().zip(&index.fields) {
        field.nullable |= findings.has_empty[column];
    }
    let is_undescribed = |object: &&Arc<Object>| {
        registry::by_name(&object.name) == Some(format)
            && !findings.uses.contains_key(object.name.as_str())
            && !metadata.excluded.contains(&object.name)
    };
    let undescribed: Vec<_> = objects.iter().filter(is_undescribed).collect();
    opening.notes.extend(undescribed.first().map(|first| {
        format!(
            "files have no row in the metadata, and were skipped: {}, the first being {}",
            undescribed.len(),
            first.name
        )
    }));
    let repeated = findings.uses.iter().filter(|(_, count)| **count > 1).map(|(name, _)| *name);
    opening.notes.extend(repeated.clone().min().map(|first| {
        format!(
            "files have several rows in the metadata, each of which is a sample: {}, the first \
             being {first}",
            repeated.count()
        )
    }));
    Ok((schema, vec![Box::new(Described(Arc::new(index)))]))
}

/// All rows of `tables`. Samples are read in any order, which their blocks would make slow.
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
                .map_err(|fault| error(&shard.locate(first_row), &fault))?;
            chunks.push(Chunk { table, first_row, loaded });
            first_row += block.rows;
        }
    }
    Ok(chunks)
}

fn error(place: &str, fault: &Fault) -> Error {
    let message = format!("{place}: {}", fault.reason());
    if fault.is_bad_data() { Error::BadData(message) } else { Error::Source(message) }
}

/// What the rows say of the files as a whole.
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
                let file = file.ok_or_else(|| {
                    Fault::bad_data(format!(
                        "it names {path:?}, but {} has no such file",
                        self.root.join(folder).place()
                    ))
                })?;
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
        self.keys.push(key.as_bytes());
        let start = self.paths.len();
        for &(column, file) in files {
            self.columns.push(column as u32);
            uses.entry(&file.name).or_default();
            self.starts.push(self.starts[self.paths.len()] + file.size);
            self.paths.push(file.name.as_bytes());
            if file.is_remote() {
                self.stamps.push(combine(file.identity(), file.provenance().stamp));
                self.is_versioned &= file.version().is_some();
            }
        }
        self.samples.push(Sample { chunk, row, files: start..self.paths.len() });
    }

    fn address(&self, root: &Address, file: usize) -> Address {
        root.join(std::str::from_utf8(self.paths.get(file).unwrap_or_default()).unwrap_or_default())
    }

    fn reads_files(&self) -> bool {
        !self.gives_paths && self.fields.iter().any(|&column| self.names_files[column])
    }

    /// The contents of a file, if a field has them.
    fn read(&self, file: usize) -> Result<Bytes, Fault> {
        if self.gives_paths || !self.fields.contains(&(self.columns[file] as usize)) {
            return Ok(Bytes::new());
        }
        let read = |_, root: &Address| self.address(root, file).read_whole();
        match &self.replicas {
            Some(replicas) => replicas.attempt(0, read).map(|(_, bytes)| bytes),
            None => read(0, &self.root),
        }
    }

    /// The fields of a sample, whose files have `contents`. Without those, it has their paths.
    fn values(&self, sample: &Sample, contents: Option<&[Bytes]>) -> Result<Vec<Value>, Fault> {
        let mut cells = self.row(sample.chunk, sample.row)?;
        let mut values = Vec::with_capacity(self.fields.len());
        for &column in &self.fields {
            let mut cell = std::mem::replace(&mut cells[column], Value::Null);
            if self.names_files[column] {
                let files = sample.files.clone().enumerate();
                let own = files.filter(|(_, file)| self.columns[*file] as usize == column);
                let mut own = own.map(|(at, file)| match contents.filter(|_| !self.gives_paths) {
                    None => Ok(Value::Text(self.address(&self.root, file).place())),
                    Some(contents) => bytes_value(&contents[at], || contents[at].clone()),
                });
                replace_paths(&mut cell, &mut own)?;
            }
            values.push(cell);
        }
        Ok(values)
    }
}

/// Puts the next of `files` in the place of each of [`paths_in`].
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
    number: usize,
    contents: Vec<Bytes>,
}

impl Table for LoadedSample {
    fn column(&self, _: usize) -> Option<ArrayView<'_>> {
        None
    }

    fn value(&self, field: usize, _: usize) -> Result<Value, Fault> {
        Ok(self
            .index
            .values(&self.index.samples[self.number], Some(&self.contents))?
            .swap_remove(field))
    }

    fn row(&self, _: usize, _: usize, values: &mut Vec<Value>) -> Result<(), Fault> {
        values.extend(self.index.values(&self.index.samples[self.number], Some(&self.contents))?);
        Ok(())
    }
}

struct Described(Arc<Index>);

impl Described {
    fn sample(&self, row: u64) -> &Sample {
        &self.0.samples[row as usize]
    }

    fn table(&self, row: u64) -> &dyn Shard {
        &*self.0.tables[self.0.chunks[self.sample(row).chunk].table]
    }
}

impl Shard for Described {
    fn object(&self) -> Option<&Object> {
        None
    }

    fn size(&self) -> u64 {
        self.0.starts[self.0.paths.len()]
    }

    fn is_remote(&self) -> bool {
        self.0.root.local().is_none()
    }

    fn locate(&self, row: u64) -> String {
        match self.sample(row).files.clone().next() {
            Some(file) => self.0.address(&self.0.root, file).place(),
            None => self.table(row).locate(self.sample(row).row),
        }
    }

    fn fingerprint(&self) -> Fingerprint {
        let keys = (0..self.rows()).filter_map(|row| self.key(row)).map(hash_bytes);
        let tables = self.0.tables.iter().map(|table| table.size());
        Fingerprint {
            keys: keys.fold(0, combine),
            sizes: self.0.starts.iter().copied().chain(tables).fold(0, combine),
            selection: 0,
        }
    }

    fn is_versioned(&self) -> bool {
        self.0.is_versioned
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let sample = self.sample(row);
        let own = self.table(row).object()?.provenance();
        let mut stamp = own.stamp;
        for file in sample.files.clone() {
            let file_stamp = match self.0.stamps.get(file) {
                Some(&listed) => listed,
                None => file_provenance(self.0.address(&self.0.root, file).local()?, 0)?.stamp,
            };
            stamp = combine(stamp, file_stamp);
        }
        Some(Provenance { id: combine(own.id, sample.row), stamp, listed: 0 })
    }

    fn rows(&self) -> u64 {
        self.0.samples.len() as u64
    }

    fn access(&self) -> Access {
        if self.is_remote() { Access::Objects } else { Access::Direct }
    }

    fn blocks(&self) -> Vec<Block> {
        Block::even(self.rows(), self.size())
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        let bytes_before = |row: u64| {
            let sample = self.0.samples.get(row as usize);
            sample.map_or(self.size(), |sample| self.0.starts[sample.files.start])
        };
        Some(bytes_before(rows.end) - bytes_before(rows.start))
    }

    fn key(&self, row: u64) -> Option<&[u8]> {
        self.0.keys.get(row as usize)
    }

    fn has_paths(&self, field: usize) -> bool {
        let Index { fields, names_files, replicas, .. } = &*self.0;
        replicas.is_none() && (0..fields.len()).all(|at| names_files[fields[at]] == (at == field))
    }

    fn read_paths(&self, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        values.extend(self.0.values(self.sample(row), None)?);
        Ok(())
    }

    fn own_file(&self, row: u64) -> Option<Address> {
        let first = self.sample(row).files.clone().next().filter(|_| self.0.reads_files())?;
        Some(self.0.address(&self.0.root, first))
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        let files = self.sample(rows.start).files.clone();
        let contents = files.map(|file| self.0.read(file)).collect::<Result<_, _>>()?;
        let number = rows.start as usize;
        Ok(Loaded::Table(Arc::new(LoadedSample { index: self.0.clone(), number, contents })))
    }
}
