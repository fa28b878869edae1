//! A source over image files that the caller has already listed and labelled.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::seed::{combine, hash_bytes, scramble};
use feedline_core::{
    Array, ArrayView, Cacheable, Capabilities, Columnar, DType, Fault, Field, FileBacked,
    Fingerprint, Identity, Kind, Provenance, Result, Schema, Scratch, Source, Summary, Value,
};
use feedline_store::file::read_record;
use feedline_store::file_provenance;
use feedline_store::listing::readable;
use feedline_store::sharded::Texts;
use feedline_sys::files::readahead;

struct ImageList {
    /// All paths, one after another.
    paths: Texts,
    labels: Array,
    schema: Schema,
    summary: Summary,
}

/// A source with the fields `image` and `label`. No file is accessed until it is read.
pub fn from_image_files<P: AsRef<Path>>(
    files: impl IntoIterator<Item = (P, i64)>,
) -> Result<Arc<dyn Source>> {
    let mut paths = Texts::default();
    let mut labels = Vec::new();
    for (path, label) in files {
        paths.push(path.as_ref().as_os_str().as_bytes());
        labels.push(label);
    }
    let labels = Array::from_vec(labels, &[paths.len()])?;
    let fields =
        vec![Field::new("image", Kind::EncodedImage), Field::array("label", DType::I64, &[])];
    let schema = Schema::new(fields);
    let summary = Summary::new("image_list", "a list".into(), 0);
    Ok(Arc::new(ImageList { paths, labels, schema, summary }))
}

impl ImageList {
    fn path(&self, row: u64) -> &Path {
        OsStr::from_bytes(self.paths.get(row as usize).expect("the row exists")).as_ref()
    }
}

impl Source for ImageList {
    fn rows(&self) -> u64 {
        self.paths.len() as u64
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    /// The paths have no known root, so only the row survives moving the data.
    fn key(&self, row: u64) -> String {
        row.to_string()
    }

    fn key_hash(&self, row: u64) -> u64 {
        scramble(row)
    }

    fn location(&self, row: u64) -> String {
        readable(self.path(row))
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, scratch: &mut Scratch) -> Result<(), Fault> {
        values.push(Value::Bytes(read_record(self.path(row), scratch)?));
        values.push(Value::Array(self.labels.row(row as usize)?));
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint { keys: combine(0, self.rows()), ..Fingerprint::default() }
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities::default().with_files(self).with_columnar(self).with_cacheable(self)
    }
}

impl FileBacked for ImageList {
    fn supports_readahead(&self) -> bool {
        true
    }

    fn readahead(&self, row: u64) -> bool {
        readahead(self.path(row))
    }

    fn local_file(&self, row: u64) -> Option<PathBuf> {
        Some(self.path(row).into())
    }
}

impl Columnar for ImageList {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        (field == 1).then(|| self.labels.view())
    }
}

impl Cacheable for ImageList {
    /// The identity of the image folder that would contain the first file.
    fn identity(&self) -> Identity {
        let first = (self.rows() > 0).then(|| std::path::absolute(self.path(0)).ok()).flatten();
        let location = first.as_deref().and_then(|first| first.parent()?.parent()).map(readable);
        Identity { place: location.unwrap_or_default(), reading: String::new(), is_versioned: true }
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let listed = hash_bytes(self.labels.view().row(row as usize).bytes);
        file_provenance(&std::path::absolute(self.path(row)).ok()?, listed)
    }
}
