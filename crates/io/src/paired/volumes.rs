//! The volumes among paired files. The volumes format reads them, so they get the same
//! orientation, checks and further fields as in a folder of only volumes.

use std::collections::HashMap;
use std::path::Path;

use bytes::Bytes;
use feedline_core::{Error, Fault, Field, Kind, Progress, Result, Source, Value};
use feedline_format_core::extensions;
use feedline_format_core::options::ReadOptions;
use feedline_format_core::patterns::Patterns;
use feedline_formats::volumes::{self, Volumes};
use feedline_store::Address;

/// A field's name, and its file's address and contents.
pub type Download<'a> = (&'a str, Address, Bytes);

pub struct LocalVolumes {
    pub source: Volumes,
    /// Each sample's row in that source.
    rows: Vec<u64>,
}

fn open(root: &Path, patterns: Vec<(String, String)>, progress: &Progress) -> Result<Volumes> {
    let options = ReadOptions {
        patterns: Some(patterns),
        skip_incomplete: true,
        progress: progress.clone(),
        ..ReadOptions::default()
    };
    volumes::open(root.into(), &options)
}

impl LocalVolumes {
    /// `firsts` has each sample's file for the first of `patterns`.
    pub fn new<'a>(
        root: &Path,
        patterns: Vec<(String, String)>,
        firsts: impl Iterator<Item = &'a str>,
        progress: &Progress,
    ) -> Result<Self> {
        let matcher = Patterns::new(&patterns)?;
        let source = open(root, patterns, progress)?;
        let by_key: HashMap<String, u64> =
            (0..source.rows()).map(|row| (source.key(row), row)).collect();
        let row = |name: &str| {
            by_key.get(&matcher.whole_key(name)).copied().ok_or_else(|| {
                Error::Source(format!("{name} must lie in {} to be read", root.display()))
            })
        };
        Ok(Self { rows: firsts.map(row).collect::<Result<_>>()?, source })
    }

    pub fn read(&self, sample: u64) -> Result<Vec<Value>, Fault> {
        let mut values = Vec::new();
        self.source.read(self.rows[sample as usize], &mut values, &mut Default::default())?;
        Ok(values)
    }
}

/// The fields and values of one sample's remote volumes, which are read through temporary files.
///
/// The fields leave types and shapes unspecified, since they may differ between samples.
pub fn read_downloads(files: &[Download<'_>]) -> Result<(Vec<Field>, Vec<Value>), Fault> {
    let unwritable = |error| Fault::fatal(format!("cannot write a temporary file: {error}"));
    let folder = tempfile::tempdir().map_err(unwritable)?;
    let mut patterns = Vec::new();
    for (number, (field, address, contents)) in files.iter().enumerate() {
        let name = match extensions::of(&address.place()).to_ascii_lowercase().as_str() {
            "gz" => format!("{number}.nii.gz"),
            extension => format!("{number}.{extension}"),
        };
        std::fs::write(folder.path().join(&name), contents).map_err(unwritable)?;
        patterns.push(((*field).to_owned(), name));
    }
    let with_real_names = |reason: &str| {
        let copies = patterns.iter().map(|(_, name)| folder.path().join(name));
        copies.zip(files).fold(reason.to_owned(), |reason, (copy, (_, address, _))| {
            reason.replace(&*copy.to_string_lossy(), &address.place())
        })
    };
    let source = open(folder.path(), patterns.clone(), &Progress::default())
        .map_err(|error| Fault::bad_data(with_real_names(&error.to_string())))?;
    let read = || {
        let mut values = Vec::new();
        source.read(0, &mut values, &mut Default::default())?;
        let loaded = |value| match value {
            Value::Stored(array) => array.load().map(Value::Array),
            other => Ok(other),
        };
        values.into_iter().map(loaded).collect::<Result<Vec<_>, Fault>>()
    };
    let values = read().map_err(|fault| match fault.is_bad_data() {
        true => Fault::bad_data(with_real_names(fault.reason())),
        false => fault,
    })?;
    let mut fields = source.schema().fields.clone();
    for field in fields.iter_mut().filter(|field| field.kind == Kind::Volume) {
        field.dtype = None;
        field.shape = None;
    }
    Ok((fields, values))
}
