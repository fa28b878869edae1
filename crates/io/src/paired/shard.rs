//! Reading the samples of one folder of paired files.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use encoding_rs::Encoding;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, Block, Error, Fault, Field, Fingerprint, Kind, Provenance, Result, Schema, Value,
};
use feedline_format_core::patterns::Patterns;
use feedline_format_core::projection::choose;
use feedline_formats::media_folder::path_from;
use feedline_store::listing::readable_bytes;
use feedline_store::sharded::{Cursor, Loaded, Shard, Texts};
use feedline_store::{Address, Object, Replicas, file_provenance};

use super::Folder;
use super::content::Content;
use super::volumes::{LocalVolumes, read_downloads};
use crate::OpenOptions;

/// The remote samples that are tried, to find one whose volumes tell the fields.
const MAX_PROBES: usize = 8;

/// Where a field's value comes from.
#[derive(Clone, Copy)]
enum Column {
    /// The contents of a sample's file with this number.
    File(usize, Content),
    /// The path of that file. A clip needs only a part of a local video.
    Path(usize),
    /// The value with this number that the sample's volumes give.
    Volume(usize),
}

pub struct Paired {
    name: String,
    root: Address,
    replicas: Option<Arc<Replicas>>,
    keys: Texts,
    /// Each sample's files, one for each pattern, by their paths from the root.
    files: Texts,
    patterns: Vec<String>,
    columns: Vec<Column>,
    /// The numbers of the files that `columns` depend on.
    used: Vec<usize>,
    /// The numbers of the files that are volumes, if `columns` depend on them.
    volume_files: Vec<usize>,
    local_volumes: Option<LocalVolumes>,
    /// The used bytes before each sample, and then those of all.
    starts: Vec<u64>,
    /// For remote files, the version of each sample's as they were listed.
    stamps: Vec<u64>,
    is_versioned: bool,
    fingerprint: Fingerprint,
    encoding: &'static Encoding,
}

impl Paired {
    /// The shard, and the fields that `columns=` leaves of it.
    pub(super) fn new(
        folder: &Folder,
        samples: &[(String, Vec<&Object>)],
        patterns: &Patterns,
        options: &OpenOptions,
    ) -> Result<(Vec<Field>, Self)> {
        let encoding =
            options.encoding.as_deref().map(feedline_format_core::options::encoding).transpose()?;
        let place = folder.root.place();
        let mut paired = Self {
            name: place.trim_end_matches('/').rsplit('/').next().unwrap_or_default().into(),
            root: folder.root.clone(),
            replicas: folder.replicas.clone(),
            keys: Texts::default(),
            files: Texts::default(),
            patterns: patterns.fields.clone(),
            columns: Vec::new(),
            used: Vec::new(),
            volume_files: Vec::new(),
            local_volumes: None,
            starts: vec![0],
            stamps: Vec::new(),
            is_versioned: true,
            fingerprint: Fingerprint::default(),
            encoding: encoding.unwrap_or(encoding_rs::UTF_8),
        };
        for (key, files) in samples {
            paired.keys.push(key.as_bytes());
            paired.fingerprint.keys = combine(paired.fingerprint.keys, hash_bytes(key.as_bytes()));
            for file in files {
                paired.files.push(path_from(&folder.root, file));
                paired.fingerprint.sizes = combine(paired.fingerprint.sizes, file.size);
            }
        }
        let mut schema = Schema::new(paired.describe(samples, patterns, options)?);
        let chosen = choose(&mut schema, options.columns.as_deref())?;
        paired.keep(&chosen);

        let mut bytes = 0;
        for (_, files) in samples {
            let used = paired.used.iter().map(|&file| files[file]);
            bytes += used.clone().map(|file| file.size).sum::<u64>();
            paired.starts.push(bytes);
            if folder.root.local().is_none() {
                let stamps =
                    used.clone().map(|file| combine(file.identity(), file.provenance().stamp));
                paired.stamps.push(stamps.fold(0, combine));
                paired.is_versioned &= used.clone().all(|file| file.version().is_some());
            }
        }
        Ok((schema.fields, paired))
    }

    /// Finds all fields, and sets a column for each.
    fn describe(
        &mut self,
        samples: &[(String, Vec<&Object>)],
        patterns: &Patterns,
        options: &OpenOptions,
    ) -> Result<Vec<Field>> {
        let files_of = |file: usize| samples.iter().map(|own| own.1[file]).collect::<Vec<_>>();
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
                    // So they are in a local folder.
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
            let own = self.open_volumes(samples, patterns, options)?;
            for (number, field) in own.into_iter().enumerate() {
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

    /// The fields that the volumes give: one for each file, and then others such as `spacing`.
    fn open_volumes(
        &mut self,
        samples: &[(String, Vec<&Object>)],
        patterns: &Patterns,
        options: &OpenOptions,
    ) -> Result<Vec<Field>> {
        let Some(root) = self.root.local() else {
            let mut each = (0..self.rows())
                .map(|row| self.remote_volumes(row, |file| self.read(row, file)))
                .take(MAX_PROBES)
                .peekable();
            let failure = each.peek().and_then(|first| first.as_ref().err().cloned());
            return each.find_map(Result::ok).map(|(fields, _)| fields).ok_or_else(|| {
                Error::Source(failure.map_or(String::new(), |fault| fault.reason().into()))
            });
        };
        let pattern = |&file: &usize| (patterns.fields[file].clone(), patterns.text(file).into());
        let own = self.volume_files.iter().map(pattern).collect();
        let firsts = samples.iter().map(|(_, files)| files[self.volume_files[0]].name.as_str());
        let volumes = LocalVolumes::new(root, own, firsts, &options.progress)?;
        let fields = volumes.source().schema().fields.clone();
        self.local_volumes = Some(volumes);
        Ok(fields)
    }

    /// Keeps the columns with the numbers `chosen`, so that no other file is read.
    fn keep(&mut self, chosen: &[usize]) {
        self.columns = chosen.iter().map(|&column| self.columns[column]).collect();
        if !self.columns.iter().any(|column| matches!(column, Column::Volume(_))) {
            self.volume_files.clear();
            self.local_volumes = None;
        }
        let own_file = |column: &Column| match *column {
            Column::File(file, _) | Column::Path(file) => Some(file),
            Column::Volume(_) => None,
        };
        self.used = self.columns.iter().filter_map(own_file).collect();
        self.used.extend(&self.volume_files);
    }

    /// What the values of its volumes depend on.
    pub fn reading(&self) -> String {
        self.local_volumes.as_ref().map(|own| own.source().identity().reading).unwrap_or_default()
    }

    fn path(&self, row: u64, file: usize) -> &[u8] {
        self.files.get(row as usize * self.patterns.len() + file).unwrap_or_default()
    }

    fn address(&self, row: u64, file: usize) -> Address {
        self.root.join(OsStr::from_bytes(self.path(row, file)))
    }

    fn read(&self, row: u64, file: usize) -> Result<Bytes, Fault> {
        let path = self.path(row, file);
        let read = |_, root: &Address| root.join(OsStr::from_bytes(path)).read_whole();
        let bytes = match &self.replicas {
            Some(replicas) => replicas.attempt(0, read).map(|(_, bytes)| bytes),
            None => read(0, &self.root),
        };
        bytes.map_err(|fault| fault.about(&readable_bytes(path)))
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
    fn object(&self) -> Option<&Object> {
        None
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.starts[self.keys.len()]
    }

    fn is_remote(&self) -> bool {
        self.root.local().is_none()
    }

    fn locate(&self, row: u64) -> String {
        let places = self.used.iter().map(|&file| self.address(row, file).place());
        places.collect::<Vec<_>>().join(" + ")
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn is_versioned(&self) -> bool {
        self.is_versioned
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let mut whole = Provenance::default();
        for &file in &self.used {
            let address = self.address(row, file);
            let (id, stamp) = match address.local() {
                Some(path) => file_provenance(path, 0).map(|own| (own.id, own.stamp))?,
                None => (hash_bytes(address.place().as_bytes()), self.stamps[row as usize]),
            };
            whole.id = combine(whole.id, id);
            whole.stamp = combine(whole.stamp, stamp);
        }
        Some(whole)
    }

    fn rows(&self) -> u64 {
        self.keys.len() as u64
    }

    fn access(&self) -> Access {
        if self.is_remote() { Access::Objects } else { Access::Direct }
    }

    fn blocks(&self) -> Vec<Block> {
        Block::even(self.rows(), self.size())
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        Some(self.starts[rows.end as usize] - self.starts[rows.start as usize])
    }

    fn key(&self, row: u64) -> Option<&[u8]> {
        self.keys.get(row as usize)
    }

    fn own_file(&self, row: u64) -> Option<Address> {
        self.columns.iter().find_map(|column| match *column {
            Column::File(file, _) => Some(self.address(row, file)),
            _ => None,
        })
    }

    /// The used files of a remote sample, each after its length. Local ones are read by `parse`.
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
        let contents = |file: usize| match self.used.iter().zip(&loaded).find(|own| *own.0 == file)
        {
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
                    .map_err(|fault| fault.about(&readable_bytes(self.path(row, file))))?,
                Column::Path(file) => Value::Text(self.address(row, file).place()),
                Column::Volume(number) => {
                    let value = volumes.get_mut(number).ok_or_else(|| {
                        Fault::bad_data("its volumes are no NIfTI files, as those of others are")
                    })?;
                    std::mem::replace(value, Value::Null)
                }
            });
        }
        Ok(())
    }
}
