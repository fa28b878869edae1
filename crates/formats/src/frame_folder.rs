//! Videos as folders of frames, optionally within a folder for each class.

use std::cmp::Ordering;
use std::ops::Range;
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
use feedline_store::sharded::{Cursor, Loaded, Shard, Texts};
use feedline_store::{Address, Object};

use crate::folder_labels::Labels;

pub const SPEC: FormatSpec = FormatSpec {
    names: &["frame_folder"],
    category: Category::Media(Media::Frames),
    extensions: &[],
    magic: &[],
    can_grow: false,
    opener: Opener::Shards(open),
};

struct Videos {
    root: Address,
    /// Each video's folder, from the root.
    folders: Texts,
    /// The names of all frames, and how many come before each video's.
    frames: Texts,
    firsts: Vec<usize>,
    bytes: u64,
    fingerprint: Fingerprint,
    labels: Labels,
}

fn split(object: &Object) -> (&str, &str) {
    object.name.rsplit_once('/').unwrap_or((".", &object.name))
}

/// Compares numbers by their value, so that frame 2 comes before frame 10.
fn natural_order(a: &str, b: &str) -> Ordering {
    fn words(name: &str) -> impl Iterator<Item = (usize, &[u8])> {
        name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(|word| {
            let digits = &word[word.iter().take_while(|&&digit| digit == b'0').count()..];
            if word[0].is_ascii_digit() { (digits.len(), digits) } else { (usize::MAX, word) }
        })
    }
    words(a).cmp(words(b)).then(a.cmp(b))
}

/// Samples have labels if every video's folder is in a class folder.
fn open(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let mut objects: Vec<&Object> = objects.iter().map(|object| &**object).collect();
    objects.sort_by(|a, b| {
        let (a, a_name) = split(a);
        let (b, b_name) = split(b);
        a.split('/').cmp(b.split('/')).then_with(|| natural_order(a_name, b_name))
    });
    let each_video = || objects.chunk_by(|a, b| split(a).0 == split(b).0);
    let each_frame = objects.iter().map(|frame| split(frame).0);
    let classes = ClassFolders::new(&opening.root, &opening.folders, each_frame, opening.options)?;
    let labels = classes.labels(each_video().map(|video| split(video[0]).0), opening.options)?;
    let (schema, labels) = Labels::new(Field::new("video", Kind::Frames), labels, opening)?;
    let mut folders = Texts::default();
    let mut frames = Texts::default();
    let mut firsts = vec![0];
    let mut fingerprint = Fingerprint::default();
    for video in each_video() {
        let folder = split(video[0]).0.as_bytes();
        folders.push(folder);
        for frame in video {
            frames.push(split(frame).1.as_bytes());
        }
        firsts.push(frames.len());
        let sizes = video.iter().map(|frame| frame.size).sum();
        fingerprint =
            fingerprint.then(Fingerprint { keys: hash_bytes(folder), sizes, selection: 0 });
    }
    let bytes = objects.iter().map(|frame| frame.size).sum();
    let root = opening.root.clone();
    Ok((
        schema,
        vec![Box::new(Videos { root, folders, frames, firsts, bytes, fingerprint, labels })],
    ))
}

impl Videos {
    fn folder(&self, row: u64) -> String {
        String::from_utf8_lossy(self.key(row).unwrap_or_default()).into()
    }

    fn frame_names(&self, row: u64) -> impl Iterator<Item = &[u8]> {
        (self.firsts[row as usize]..self.firsts[row as usize + 1])
            .filter_map(|at| self.frames.get(at))
    }
}

impl Shard for Videos {
    fn size(&self) -> u64 {
        self.bytes
    }

    fn is_remote(&self) -> bool {
        self.root.local().is_none()
    }

    fn locate(&self, row: u64) -> String {
        self.root.join(self.folder(row)).place()
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    /// A row has only names. A cache records the version of each frame that is read.
    fn is_versioned(&self) -> bool {
        true
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let stamp = self.frame_names(row).map(hash_bytes).fold(0, combine);
        Some(Provenance { id: hash_bytes(self.key(row)?), stamp, listed: self.labels.hash(row) })
    }

    fn rows(&self) -> u64 {
        self.folders.len() as u64
    }

    fn access(&self) -> Access {
        Access::Direct
    }

    fn blocks(&self) -> Vec<Block> {
        Block::even(self.rows(), self.bytes)
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        Some((rows.end - rows.start) * (self.bytes / self.rows()))
    }

    fn key(&self, row: u64) -> Option<&[u8]> {
        self.folders.get(row as usize)
    }

    fn load(&self, _: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        Ok(Loaded::Bytes(Bytes::new()))
    }

    fn parse(&self, _: &Bytes, _: u64, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        let folder = self.folder(row);
        let path = |name| Value::Text(format!("{folder}/{}", String::from_utf8_lossy(name)));
        self.labels
            .push_row(row, values, || Ok(Value::List(self.frame_names(row).map(path).collect())))
    }

    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.labels.column(field)
    }
}
