//! Writes input files, opens them, and converts their rows to JSON for comparison.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{DType, Error, Field, Result, Scratch, Source, Value};
use feedline_io::OpenOptions;
use flate2::Compression;
use flate2::write::GzEncoder;
use regex::Regex;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

/// The start of a JPEG file. No test here decodes an image.
pub const JPEG: &[u8] = b"\xff\xd8\xff\xe0\0\x10JFIF\0\x01\x01\0\0\x01\0\x01\0\0";

/// The default options, changed by `edit`.
pub fn options(edit: impl FnOnce(&mut OpenOptions)) -> OpenOptions {
    let mut options = OpenOptions::default();
    edit(&mut options);
    options
}

pub fn strings(items: &[&str]) -> Vec<String> {
    items.iter().map(|item| item.to_string()).collect()
}

/// A temporary folder, which lives as long as any dataset opened from it.
#[derive(Clone)]
pub struct Folder(Arc<TempDir>);

impl Folder {
    pub fn new() -> Self {
        Self(Arc::new(TempDir::with_prefix("formats").unwrap()))
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name).components().collect()
    }

    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> &Self {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
        self
    }

    /// Opens `name`, or the whole folder if `name` is empty.
    pub fn open(&self, name: &str) -> Result<Data> {
        self.open_with(name, &OpenOptions::default())
    }

    pub fn open_with(&self, name: &str, options: &OpenOptions) -> Result<Data> {
        let mut parts = feedline_io::open(&[self.path(name)], options)?;
        assert_eq!(parts.len(), 1);
        Ok(Data { source: parts.remove(0).source, _folder: self.clone() })
    }
}

/// Writes one file and opens it.
pub fn open(name: &str, contents: impl AsRef<[u8]>) -> Result<Data> {
    Folder::new().write(name, contents).open(name)
}

pub fn open_with(name: &str, contents: impl AsRef<[u8]>, options: &OpenOptions) -> Result<Data> {
    Folder::new().write(name, contents).open_with(name, options)
}

/// An open dataset.
pub struct Data {
    pub source: Arc<dyn Source>,
    _folder: Folder,
}

impl Data {
    pub fn values(&self, row: u64) -> Result<Vec<Value>> {
        let source = &self.source;
        let mut values = Vec::new();
        match source.read(row, &mut values, &mut Scratch::default()) {
            Ok(()) => Ok(values),
            Err(fault) => Err(fault.at(row, source.key(row), source.location(row)).into()),
        }
    }

    pub fn row(&self, row: u64) -> Json {
        let values = self.values(row).unwrap();
        assert_eq!(values.len(), self.names().len());
        self.names().into_iter().zip(values.iter().map(to_json)).collect()
    }

    /// Every row, as an array of objects.
    pub fn rows(&self) -> Json {
        (0..self.source.rows()).map(|row| self.row(row)).collect()
    }

    pub fn column(&self, name: &str) -> Json {
        (0..self.source.rows()).map(|row| self.row(row).get(name).unwrap().clone()).collect()
    }

    pub fn keys(&self) -> Vec<String> {
        (0..self.source.rows()).map(|row| self.source.key(row)).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.source.schema().fields.iter().map(|field| field.name.to_string()).collect()
    }

    pub fn field(&self, name: &str) -> &Field {
        let schema = self.source.schema();
        &schema.fields[schema.position(name).unwrap()]
    }

    /// The notes and problems, which the Python package logs as warnings.
    pub fn warnings(&self) -> String {
        let summary = self.source.summary();
        [&summary.notes[..], &summary.problems[..]].concat().join("\n")
    }

    #[track_caller]
    pub fn assert_warns(&self, text: &str) {
        let warnings = self.warnings();
        assert!(warnings.contains(text), "{text:?} is not in {warnings:?}");
    }

    #[track_caller]
    pub fn assert_bad_row(&self, row: u64, pattern: &str) {
        assert_matches(&self.values(row).unwrap_err(), pattern);
    }
}

#[track_caller]
pub fn assert_matches(error: &Error, pattern: &str) {
    let message = error.to_string();
    assert!(Regex::new(pattern).unwrap().is_match(&message), "{pattern} does not match: {message}");
}

/// Asserts that opening failed with an error that Python raises as `SourceError`.
#[track_caller]
pub fn assert_refused(opened: Result<Data>, pattern: &str) {
    let Err(error) = opened else { panic!("it opened, but should fail with {pattern}") };
    assert!(matches!(error, Error::Source(_) | Error::BadData(_)), "{error:?}");
    assert_matches(&error, pattern);
}

/// The JSON form of a byte string.
pub fn bytes(contents: &[u8]) -> Json {
    json!({"bytes": contents})
}

/// The JSON form of a float, which may be infinite.
pub fn float(number: f64) -> Json {
    if number.is_finite() { json!(number) } else { json!({"float": number.to_string()}) }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Null => Json::Null,
        Value::Text(text) => json!(text),
        Value::Bytes(contents) => bytes(contents),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(items) => items.iter().map(|(key, item)| (key.clone(), to_json(item))).collect(),
        Value::Array(array) if !array.shape().is_empty() => {
            let rows = (0..array.shape()[0]).map(|row| Value::Array(array.row(row).unwrap()));
            rows.map(|row| to_json(&row)).collect()
        }
        Value::Array(scalar) => match scalar.dtype() {
            DType::Bool => json!(scalar.bytes()[0] != 0),
            DType::U8 => json!(scalar.bytes()[0]),
            DType::I64 => json!(scalar.as_slice::<i64>().unwrap()[0]),
            DType::F64 => float(scalar.as_slice::<f64>().unwrap()[0]),
            other => panic!("no JSON form for {other}"),
        },
        other => panic!("no JSON form for {other:?}"),
    }
}

pub fn gzip(contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(contents.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// `text` in an encoding with Python's name for it. `utf-16` and `utf-8-sig` start with a BOM.
pub fn encode(text: &str, encoding: &str) -> Vec<u8> {
    let legacy = match encoding {
        "utf-8" | "ascii" => return text.into(),
        "utf-8-sig" => return format!("\u{feff}{text}").into(),
        "utf-16" => return encode(&format!("\u{feff}{text}"), "utf-16-le"),
        "utf-16-le" => return text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        "utf-16-be" => return text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        "cp949" => encoding_rs::EUC_KR,
        label => encoding_rs::Encoding::for_label(label.as_bytes()).unwrap(),
    };
    let (encoded, _, had_errors) = legacy.encode(text);
    assert!(!had_errors);
    encoded.into()
}
