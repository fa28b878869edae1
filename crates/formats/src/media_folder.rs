//! A file for each sample, in a folder for each class: audio, video, or images that were listed in
//! an object store, by a glob, or while they grow.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, Fault, Field, Fingerprint, Kind, Provenance, Result, Value,
};
use feedline_format_core::classes::ClassFolders;
use feedline_format_core::extensions::Media;
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_store::sharded::{Cursor, Loaded, Shard, Texts, bytes_value};
use feedline_store::{Address, Object, Replicas, file_provenance};

use crate::folder_labels::Labels;

pub const AUDIO_SPEC: FormatSpec = FormatSpec {
    names: &["audio_folder"],
    category: Category::Media(Media::Audio),
    extensions: &[],
    magic: &[],
    can_grow: false,
    opener: Opener::Shards(|objects, opening| open(Media::Audio, objects, opening)),
};

pub const VIDEO_SPEC: FormatSpec = FormatSpec {
    names: &["video_folder"],
    category: Category::Media(Media::Video),
    opener: Opener::Shards(|objects, opening| open(Media::Video, objects, opening)),
    ..AUDIO_SPEC
};

struct MediaFiles {
    root: Address,
    replicas: Option<Arc<Replicas>>,
    names: Texts,
    /// The total size of the files before each one, followed by that of all.
    starts: Vec<u64>,
    /// For remote files, each one's version as it was listed.
    stamps: Vec<u64>,
    is_versioned: bool,
    labels: Labels,
    /// Whether a sample has its file's path instead of its bytes.
    yields_paths: bool,
}

/// The path of `object` from `root`. Unlike its name, it keeps bytes that are not UTF-8.
pub fn path_from<'a>(root: &Address, object: &'a Object) -> &'a [u8] {
    let local = object.address.local().zip(root.local()).filter(|_| object.name.contains('\\'));
    let path = local.and_then(|(path, root)| path.strip_prefix(root).ok());
    path.map_or(object.name.as_bytes(), |path| path.as_os_str().as_bytes())
}

/// Reads the whole file at `path` below `root`, falling back on the mirrors.
pub fn read_file(root: &Address, replicas: Option<&Replicas>, path: &[u8]) -> Result<Bytes, Fault> {
    let read = |_, root: &Address| root.join(OsStr::from_bytes(path)).read_whole();
    match replicas {
        Some(replicas) => replicas.attempt(0, read).map(|(_, bytes)| bytes),
        None => read(0, root),
    }
}

/// The field for files of `kind` below `root`. It is text if it has their paths, not their bytes.
pub fn media_field(kind: Media, root: &Address) -> Field {
    match kind {
        Media::Audio => Field::new("audio", Kind::Bytes),
        // A clip needs only a part of its file.
        Media::Video if root.local().is_some() => Field::new("video", Kind::Text),
        Media::Video => Field::new("video", Kind::Bytes),
        _ => Field::new("image", Kind::EncodedImage),
    }
}

/// Samples have labels if every file is in a class folder.
pub fn open(kind: Media, objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let root = opening.root.clone();
    let field = media_field(kind, &root);
    let yields_paths = field.kind == Kind::Text;
    let names = objects.iter().map(|object| object.name.as_str());
    let classes = ClassFolders::new(&root, &opening.folders, names.clone(), opening.options)?;
    let (schema, labels) = Labels::new(field, classes.labels(names, opening.options)?, opening)?;
    let remote = || objects.iter().filter(|object| object.is_remote());
    let mut media = MediaFiles {
        root,
        replicas: opening.replicas.clone(),
        names: Texts::default(),
        starts: vec![0],
        stamps: remote().map(|file| combine(file.identity(), file.provenance().stamp)).collect(),
        is_versioned: remote().all(|file| file.version().is_some()),
        labels,
        yields_paths,
    };
    for object in objects {
        media.names.push(path_from(&media.root, object));
        media.starts.push(media.size() + object.size);
    }
    Ok((schema, vec![Box::new(media)]))
}

impl MediaFiles {
    fn address(&self, row: u64) -> Address {
        self.root.join(OsStr::from_bytes(self.key(row).unwrap_or_default()))
    }

    fn reads_files(&self) -> bool {
        !self.yields_paths && self.labels.has_media()
    }
}

impl Shard for MediaFiles {
    fn size(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    fn is_remote(&self) -> bool {
        self.root.local().is_none()
    }

    fn locate(&self, row: u64) -> String {
        self.address(row).place()
    }

    /// Equal to the fingerprint of the same folder on a local disk.
    fn fingerprint(&self) -> Fingerprint {
        let keys = (0..self.rows()).filter_map(|row| self.key(row)).map(hash_bytes);
        let sizes = self.starts.windows(2).map(|pair| pair[1] - pair[0]);
        Fingerprint { keys: keys.fold(0, combine), sizes: sizes.fold(0, combine), selection: 0 }
    }

    fn is_versioned(&self) -> bool {
        self.is_versioned
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let listed = self.labels.hash(row);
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
        self.column(field).is_none() && self.replicas.is_none() && (0..self.rows()).all(is_text)
    }

    fn read_paths(&self, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        let path = String::from_utf8_lossy(self.key(row).unwrap_or_default());
        self.labels.push_row(row, values, || Ok(Value::Text(path.to_string())))
    }

    fn own_file(&self, row: u64) -> Option<Address> {
        self.reads_files().then(|| self.address(row))
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        if !self.reads_files() {
            return Ok(Loaded::Bytes(Bytes::new()));
        }
        let path = self.key(rows.start).unwrap_or_default();
        read_file(&self.root, self.replicas.as_deref(), path).map(Loaded::Bytes)
    }

    fn parse(&self, bytes: &Bytes, _: u64, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        self.labels.push_row(row, values, || match self.yields_paths {
            true => Ok(Value::Text(self.address(row).place())),
            false => bytes_value(bytes, || bytes.clone()),
        })
    }

    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.labels.column(field)
    }
}
