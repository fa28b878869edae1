//! A file for each sample, in a folder for each class: audio, video, or images that were listed in
//! an object store, by a glob, or while they grow.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, Array, ArrayView, Block, Fault, Field, Fingerprint, Kind, Provenance, Result, Schema,
    Value,
};
use feedline_format_core::classes::ClassFolders;
use feedline_format_core::extensions::Media;
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_store::sharded::{Cursor, Loaded, Shard, Texts, bytes_value};
use feedline_store::{Address, Object, Replicas, file_provenance};

/// The entry of audio folders in the registry.
pub const AUDIO_SPEC: FormatSpec = FormatSpec {
    names: &["audio_folder"],
    category: Category::Media(Media::Audio),
    extensions: &[],
    magic: &[],
    can_grow: false,
    opener: Opener::Shards(|objects, opening| open(Media::Audio, objects, opening)),
};

/// The entry of video folders in the registry.
pub const VIDEO_SPEC: FormatSpec = FormatSpec {
    names: &["video_folder"],
    category: Category::Media(Media::Video),
    extensions: &[],
    magic: &[],
    can_grow: false,
    opener: Opener::Shards(|objects, opening| open(Media::Video, objects, opening)),
};

struct MediaFiles {
    root: Address,
    replicas: Option<Arc<Replicas>>,
    names: Texts,
    /// The bytes before each file, and then those of all.
    starts: Vec<u64>,
    /// For remote files, each one's version as it was listed.
    stamps: Vec<u64>,
    is_versioned: bool,
    labels: Option<Array>,
    /// Whether a sample has its file's path, and not its bytes.
    gives_paths: bool,
    /// The fields: 0 for the file and 1 for the label.
    fields: Vec<usize>,
}

/// The path of `object` from `root`. Unlike its name, it keeps bytes that are not UTF-8.
pub fn path_from<'a>(root: &Address, object: &'a Object) -> &'a [u8] {
    let local = object.address.local().zip(root.local()).filter(|_| object.name.contains('\\'));
    let path = local.and_then(|(path, root)| path.strip_prefix(root).ok());
    path.map_or(object.name.as_bytes(), |path| path.as_os_str().as_bytes())
}

/// There are labels if every file lies in a class folder.
pub fn open(kind: Media, objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let mut media = MediaFiles {
        root: opening.root.clone(),
        replicas: opening.replicas.clone(),
        names: Texts::default(),
        starts: vec![0],
        stamps: objects
            .iter()
            .filter(|object| object.is_remote())
            .map(|object| combine(object.identity(), object.provenance().stamp))
            .collect(),
        is_versioned: objects
            .iter()
            .all(|object| !object.is_remote() || object.version().is_some()),
        labels: None,
        // A clip needs only a part of its file.
        gives_paths: kind == Media::Video && opening.root.local().is_some(),
        fields: Vec::new(),
    };
    for object in objects {
        media.names.push(path_from(&media.root, object));
        media.starts.push(media.starts[media.starts.len() - 1] + object.size);
    }
    let mut schema = Schema::new(vec![match kind {
        Media::Audio => Field::new("audio", Kind::Bytes),
        Media::Video => {
            Field::new("video", if media.gives_paths { Kind::Text } else { Kind::Bytes })
        }
        _ => Field::new("image", Kind::EncodedImage),
    }]);
    let names = objects.iter().map(|object| object.name.as_str());
    let folders =
        ClassFolders::new(&opening.root, &opening.folders, names.clone(), opening.options)?;
    if let Some((field, labels)) = folders.labels(names, opening.options)? {
        schema.fields.push(field);
        media.labels = Some(Array::from_vec(labels, &[objects.len()])?);
    }
    media.fields = feedline_format_core::projection::choose(&mut schema, opening.columns())?;
    Ok((schema, vec![Box::new(media)]))
}

impl MediaFiles {
    fn address(&self, row: u64) -> Address {
        self.address_in(&self.root, row)
    }

    fn reads_files(&self) -> bool {
        !self.gives_paths && self.fields.contains(&0)
    }

    fn address_in(&self, root: &Address, row: u64) -> Address {
        root.join(OsStr::from_bytes(self.key(row).unwrap_or_default()))
    }
}

impl Shard for MediaFiles {
    fn object(&self) -> Option<&Object> {
        None
    }

    fn size(&self) -> u64 {
        self.starts[self.names.len()]
    }

    fn is_remote(&self) -> bool {
        self.root.local().is_none()
    }

    fn locate(&self, row: u64) -> String {
        self.address(row).place()
    }

    /// It is that of the same folder on a local disk.
    fn fingerprint(&self) -> Fingerprint {
        let keys =
            (0..self.rows()).filter_map(|row| self.key(row)).map(hash_bytes).fold(0, combine);
        Fingerprint {
            keys,
            sizes: self.starts.windows(2).map(|pair| pair[1] - pair[0]).fold(0, combine),
            selection: 0,
        }
    }

    fn is_versioned(&self) -> bool {
        self.is_versioned
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let listed = self
            .labels
            .as_ref()
            .map_or(0, |labels| hash_bytes(labels.view().row(row as usize).bytes));
        match self.stamps.get(row as usize) {
            Some(&stamp) => Some(Provenance { id: hash_bytes(self.key(row)?), stamp, listed }),
            None => file_provenance(self.address(row).local()?, listed),
        }
    }

    fn rows(&self) -> u64 {
        self.names.len() as u64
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
        self.names.get(row as usize)
    }

    fn has_paths(&self, field: usize) -> bool {
        let is_text = |row| self.key(row).is_some_and(|name| str::from_utf8(name).is_ok());
        self.fields[field] == 0 && self.replicas.is_none() && (0..self.rows()).all(is_text)
    }

    fn read_paths(&self, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        let path = String::from_utf8_lossy(self.key(row).unwrap_or_default());
        for field in 0..self.fields.len() {
            values.push(match self.column(field) {
                Some(labels) => Value::Array(labels.row(row as usize).to_array()?),
                None => Value::Text(path.to_string()),
            });
        }
        Ok(())
    }

    fn own_file(&self, row: u64) -> Option<Address> {
        self.reads_files().then(|| self.address_in(&self.root, row))
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        if !self.reads_files() {
            return Ok(Loaded::Bytes(Bytes::new()));
        }
        let read = |_, root: &Address| self.address_in(root, rows.start).read_whole();
        let bytes = match &self.replicas {
            Some(replicas) => replicas.attempt(0, read).map(|(_, bytes)| bytes),
            None => read(0, &self.root),
        };
        bytes.map(Loaded::Bytes)
    }

    fn parse(&self, bytes: &Bytes, _: u64, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        for field in 0..self.fields.len() {
            values.push(match self.column(field) {
                Some(labels) => Value::Array(labels.row(row as usize).to_array()?),
                None if self.gives_paths => Value::Text(self.address(row).place()),
                None => bytes_value(bytes, || bytes.clone())?,
            });
        }
        Ok(())
    }

    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.labels.as_ref().filter(|_| self.fields[field] == 1).map(Array::view)
    }
}
