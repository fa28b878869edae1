//! Reads the samples of one folder of paired files.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use encoding_rs::Encoding;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Error, Fault, Field, Fingerprint, Kind, Provenance, Result, Schema, Source, Value,
};
use feedline_format_core::options::encoding;
use feedline_format_core::patterns::Patterns;
use feedline_format_core::projection::choose;
use feedline_formats::media_folder::path_from;
use feedline_store::listing::readable_bytes;
use feedline_store::sharded::{Cursor, Loaded, Shard};
use feedline_store::{Address, Object, file_provenance};

use super::Folder;
use super::content::Content;
use super::volumes::{LocalVolumes, read_downloads};
use crate::OpenOptions;
use crate::sample_files::{SampleFiles, forward_to_sample_files};

/// How many remote samples are tried to find one with readable volumes, which define the fields.
const MAX_PROBES: usize = 8;

/// Where a field's value comes from.
#[derive(Clone, Copy)]
enum Column {
    /// The contents of the sample's file at this index.
    File(usize, Content),
    /// The path of that file. A clip needs only a part of a local video.
    Path(usize),
    /// The value at this index among those that the volumes reader returns.
    Volume(usize),
}

pub struct Paired {
    name: String,
    /// Each sample has one path for each pattern.
    files: SampleFiles,
    patterns: Vec<String>,
    columns: Vec<Column>,
    /// The indexes of the files that `columns` depend on.
    used: Vec<usize>,
    /// The indexes of the files that are volumes, if `columns` depend on them.
    volume_files: Vec<usize>,
    local_volumes: Option<LocalVolumes>,
    /// For remote files, each sample's version when it was listed.
    stamps: Vec<u64>,
    /// A hash of the sizes of all files, for the fingerprint.
    sizes: u64,
    encoding: &'static Encoding,
}

impl Paired {
    /// Returns the fields that `columns=` selects, and the shard.
    pub(super) fn new(
        folder: &Folder,
        samples: &[(String, Vec<&Object>)],
        patterns: &Patterns,
        options: &OpenOptions,
    ) -> Result<(Vec<Field>, Self)> {
        let encoding = options.encoding.as_deref().map(encoding).transpose()?;
        let location = folder.root.place();
        let mut paired = Self {
            name: location.trim_end_matches('/').rsplit('/').next().unwrap_or_default().into(),
            files: SampleFiles::new(folder.root.clone(), folder.replicas.clone()),
            patterns: patterns.fields.clone(),
            columns: Vec::new(),
            used: Vec::new(),
            volume_files: Vec::new(),
            local_volumes: None,
            stamps: Vec::new(),
            sizes: 0,
            encoding: encoding.unwrap_or(encoding_rs::UTF_8),
        };
        for file in samples.iter().flat_map(|(_, files)| files) {
            paired.files.paths.push(path_from(&folder.root, file));
            paired.sizes = combine(paired.sizes, file.size);
        }
        let mut schema = Schema::new(paired.describe(samples, patterns, options)?);
        let chosen = choose(&mut schema, options.columns.as_deref())?;
        paired.keep(&chosen);

        for (key, files) in samples {
            let used = paired.used.iter().map(|&file| files[file]);
            paired.files.push_sample(key, used.clone());
            if paired.is_remote() {
                let stamps = used.map(|file| combine(file.identity(), file.provenance().stamp));
                paired.stamps.push(stamps.fold(0, combine));
            }
        }
        Ok((schema.fields, paired))
    }

    /// Determines all fields, and adds a column for each.
    fn describe(
        &mut self,
        samples: &[(String, Vec<&Object>)],
        patterns: &Patterns,
        options: &OpenOptions,
    ) -> Result<Vec<Field>> {
        let files_of = |file: usize| samples.iter().map(|it| it.1[file]).collect::<Vec<_>>();
        let names = patterns.fields.iter().enumerate();
        let contents = names.clone().map(|(file, name)| Content::of_all(name, &files_of(file)));
        let contents = contents.collect::<Result<Vec<_>>>()?;
        let has_volumes = contents.contains(&Content::Volume);
        let has_only_arrays = contents.iter().all(|&content| content == Content::Array);
        let mut fields = Vec::new();
        for ((file, name), content) in names.zip(contents) {
            let (column, field) = match content {
                Content::Volume | Content::Array if has_volumes => {
                    self.volume_files.push(file);
                    let column = Column::Volume(self.volume_files.len() - 1);
                    (column, Field::new(name.as_str(), Kind::Volume))
                }
                Content::Video if !self.is_remote() => {
                    (Column::Path(file), Field::new(name.as_str(), Kind::Text))
                }
                _ => {
                    let mut field = content.field(name, &files_of(file), &options.progress)?;
                    // This matches how a local folder of arrays is opened.
                    if has_only_arrays {
                        field.kind = Kind::Volume;
                    }
                    (Column::File(file, content), field)
                }
            };
            self.columns.push(column);
            fields.push(field);
        }
        if has_volumes {
            let volume_fields = self.open_volumes(samples, patterns, options)?;
            for (number, field) in volume_fields.into_iter().enumerate() {
                match self.volume_files.get(number) {
                    Some(&file) => fields[file] = field,
                    None if fields.iter().any(|known| known.name == field.name) => {}
                    None => {
                        self.columns.push(Column::Volume(number));
                        fields.push(field);
                    }
                }
            }
        }
        Ok(fields)
    }

    /// The fields of the volumes: one for each file, and then others such as `spacing`.
    fn open_volumes(
        &mut self,
        samples: &[(String, Vec<&Object>)],
        patterns: &Patterns,
        options: &OpenOptions,
    ) -> Result<Vec<Field>> {
        let Some(root) = self.files.root.local() else {
            let mut failure = None;
            for row in 0..samples.len().min(MAX_PROBES) as u64 {
                match self.remote_volumes(row, |file| self.read(row, file)) {
                    Ok((fields, _)) => return Ok(fields),
                    Err(fault) => failure = failure.or(Some(fault)),
                }
            }
            return Err(Error::Source(failure.map_or(String::new(), |it| it.reason().into())));
        };
        let pattern = |&file: &usize| (patterns.fields[file].clone(), patterns.text(file).into());
        let globs = self.volume_files.iter().map(pattern).collect();
        let firsts = samples.iter().map(|(_, files)| files[self.volume_files[0]].name.as_str());
        let volumes = LocalVolumes::new(root, globs, firsts, &options.progress)?;
        let fields = volumes.source.schema().fields.clone();
        self.local_volumes = Some(volumes);
        Ok(fields)
    }

    /// Keeps only the `chosen` columns, so that no other file is read.
    fn keep(&mut self, chosen: &[usize]) {
        self.columns = chosen.iter().map(|&column| self.columns[column]).collect();
        if !self.columns.iter().any(|column| matches!(column, Column::Volume(_))) {
            self.volume_files.clear();
            self.local_volumes = None;
        }
        let file_of = |column: &Column| match *column {
            Column::File(file, _) | Column::Path(file) => Some(file),
            Column::Volume(_) => None,
        };
        self.used = self.columns.iter().filter_map(file_of).collect();
        self.used.extend(&self.volume_files);
    }

    /// The settings that its volumes' values depend on.
    pub fn reading(&self) -> String {
        let source = self.local_volumes.as_ref().map(|volumes| &volumes.source as &dyn Source);
        source.map(|source| source.identity().reading).unwrap_or_default()
    }

    /// The index in `files` of one of a sample's files.
    fn index(&self, row: u64, file: usize) -> usize {
        row as usize * self.patterns.len() + file
    }

    fn address(&self, row: u64, file: usize) -> Address {
        self.files.address(self.index(row, file))
    }

    fn read(&self, row: u64, file: usize) -> Result<Bytes, Fault> {
        self.files.read(self.index(row, file)).map_err(|fault| self.about(row, file, fault))
    }

    fn about(&self, row: u64, file: usize, fault: Fault) -> Fault {
        fault.about(&readable_bytes(self.files.path(self.index(row, file))))
    }

    fn remote_volumes(
        &self,
        row: u64,
        contents: impl Fn(usize) -> Result<Bytes, Fault>,
    ) -> Result<(Vec<Field>, Vec<Value>), Fault> {
        let download = |&file: &usize| {
            Ok((self.patterns[file].as_str(), self.address(row, file), contents(file)?))
        };
        read_downloads(&self.volume_files.iter().map(download).collect::<Result<Vec<_>, Fault>>()?)
    }
}

impl Shard for Paired {
    forward_to_sample_files!(files);

    fn name(&self) -> &str {
        &self.name
    }

    fn locate(&self, row: u64) -> String {
        let paths = self.used.iter().map(|&file| self.address(row, file).place());
        paths.collect::<Vec<_>>().join(" + ")
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint { keys: self.files.keys_hash(), sizes: self.sizes, selection: 0 }
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let mut whole = Provenance::default();
        for &file in &self.used {
            let address = self.address(row, file);
            let (id, stamp) = match address.local() {
                Some(path) => file_provenance(path, 0).map(|it| (it.id, it.stamp))?,
                None => (hash_bytes(address.place().as_bytes()), self.stamps[row as usize]),
            };
            whole.id = combine(whole.id, id);
            whole.stamp = combine(whole.stamp, stamp);
        }
        Some(whole)
    }

    fn own_file(&self, row: u64) -> Option<Address> {
        self.columns.iter().find_map(|column| match *column {
            Column::File(file, _) => Some(self.address(row, file)),
            _ => None,
        })
    }

    /// Joins a remote sample's used files, each prefixed by its length. `parse` reads local ones.
    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        if !self.is_remote() {
            return Ok(Loaded::Bytes(Bytes::new()));
        }
        let files = self.used.iter().map(|&file| self.read(rows.start, file));
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let len = files.iter().map(|file| size_of::<u64>() + file.len()).sum();
        let mut joined = feedline_store::file::room_for(len)?;
        for file in files {
            joined.put_u64(file.len() as u64);
            joined.put(file);
        }
        Ok(Loaded::Bytes(joined.into()))
    }

    fn parse(&self, bytes: &Bytes, _: u64, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        let mut loaded = Vec::new();
        let mut rest = bytes.clone();
        while rest.has_remaining() {
            let len = rest.get_u64() as usize;
            loaded.push(rest.split_to(len));
        }
        let contents = |file: usize| match self.used.iter().zip(&loaded).find(|it| *it.0 == file) {
            Some((_, bytes)) => Ok(bytes.clone()),
            None => self.read(row, file),
        };
        let mut volumes = match &self.local_volumes {
            Some(local) => local.read(row)?,
            None if self.volume_files.is_empty() => Vec::new(),
            None => self.remote_volumes(row, contents)?.1,
        };
        for column in &self.columns {
            values.push(match *column {
                Column::File(file, content) => content
                    .value(contents(file)?, self.encoding)
                    .map_err(|fault| self.about(row, file, fault))?,
                Column::Path(file) => Value::Text(self.address(row, file).place()),
                Column::Volume(number) => {
                    let reason = "its volumes are not NIfTI files, unlike those of other samples";
                    let value = volumes.get_mut(number).ok_or_else(|| Fault::bad_data(reason))?;
                    std::mem::replace(value, Value::Null)
                }
            });
        }
        Ok(())
    }
}
