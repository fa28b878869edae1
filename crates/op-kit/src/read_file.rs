//! The ReadFile op, and its fusion with decoders that need only part of a file.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use feedline_core::seed::hash_bytes;
use feedline_core::{
    Binding, Context, Error, Fault, Field, Fields, FileReader, JointKernel, Kind, Name, OpPosition,
    OpenFile, Result, Schema, Scope, Step, Value, redact_url,
};
use serde::{Deserialize, Serialize, Serializer};

use crate::define::Behaviour;
use crate::fields::check_type;
use crate::params::OneOrMany;
use crate::{define_op, impl_json_schema};

/// The default field names, for a table with several string columns.
const USUAL_NAMES: [&str; 7] =
    ["path", "file_name", "filename", "filepath", "file_path", "file", "url"];
/// The fallback names, which speech manifests use.
const AUDIO_NAMES: [&str; 5] = ["audio_filepath", "audio_path", "audio_file", "audio", "wav"];

/// A folder or a URL. It is printed and serialised without its password and its query.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct PathOrUrl(String);

impl<T: Into<String>> From<T> for PathOrUrl {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for PathOrUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&redact_url(&self.0), f)
    }
}

impl Serialize for PathOrUrl {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let redacted = redact_url(&self.0);
        // A different query may select different files, so it must be part of the cache key.
        match self.0.split_once('?').filter(|_| redacted != self.0) {
            Some((_, query)) => format!("{redacted}?{:016x}", hash_bytes(query.as_bytes())),
            None => redacted,
        }
        .serialize(to)
    }
}

impl_json_schema!(PathOrUrl, {"anyOf": [{"type": "string", "format": "path"}]});

define_op! {
    /// Replaces a path or URL by the file's bytes; for a video, each frame's.
    ///
    /// A relative path is resolved from its table's folder or from the opened folder; it is an
    /// error if both have the file. For data that was not opened from files, it is resolved from
    /// the working directory. A local table may name any local file, and a remote one only files in
    /// the dataset's folder. Anything else requires `root` or `allow`.
    ///
    /// In Python: `ops.ReadFile(field="path", root="/data/images")`
    ReadFile() {
        /// The field with the path (default: the only string, or one named like `path`).
        field: Option<String> = None,
        /// The folder or URL to resolve relative paths from instead. Paths must stay under it.
        root: Option<PathOrUrl> = None,
        /// Other folders and URL prefixes that paths may point to. `https://` allows any such URL.
        allow: Option<OneOrMany<PathOrUrl>> = None,
    }
}

struct Read {
    field: usize,
    files: Arc<dyn FileReader>,
    /// The next op, if it needs only part of the file.
    decoder: Option<Box<RangeReading>>,
}

fn guess_path_field(schema: &mut Schema) -> Result<usize> {
    let texts: Vec<usize> = (0..schema.fields.len())
        .filter(|&at| matches!(schema.fields[at].kind, Kind::Text | Kind::Frames))
        .collect();
    let named = |names: &[&str]| -> Vec<usize> {
        texts.iter().copied().filter(|&at| names.contains(&&*schema.fields[at].name)).collect()
    };
    match (&texts[..], &named(&USUAL_NAMES)[..], &named(&AUDIO_NAMES)[..]) {
        (&[only], _, _) | (_, &[only], _) | (_, [], &[only]) => Ok(only),
        _ if schema.open => schema.require("path"),
        _ => Err(Error::Argument(format!(
            "it is not clear which field of {schema} has the paths; pass field="
        ))),
    }
}

impl Behaviour for ReadFile {
    fn opens_files(&self) -> bool {
        true
    }

    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let field = match &self.field {
            Some(name) => schema.require(name)?,
            None => guess_path_field(schema)?,
        };
        let old = &schema.fields[field];
        let may_be_path = matches!(old.kind, Kind::Text | Kind::Frames | Kind::Unknown);
        check_type(may_be_path, old, "a path", "")?;
        let unable = || Error::Argument("this source cannot read files".into());
        let files = schema.home.0.clone().ok_or_else(unable)?;
        let allowed = self.allow.iter().flat_map(OneOrMany::as_slice);
        let scope = Scope {
            root: self.root.as_ref().map(|root| root.0.clone()),
            allow: allowed.map(|prefix| prefix.0.clone()).collect(),
            // `feedline check` reads frames without being asked to.
            is_explicit: old.kind != Kind::Frames,
        };
        let files = files.reader(&old.name, &scope)?;
        if old.kind != Kind::Frames {
            schema.fields[field] = Field::new(old.name.clone(), Kind::Bytes);
        }
        Ok(Binding::Joint(Box::new(Read { field, files, decoder: None })))
    }
}

impl Read {
    fn read(&self, path: Value, cx: &mut Context) -> Result<Value, Fault> {
        match path {
            Value::Text(path) if !path.is_empty() => {
                self.files.read_for_sample(&path, cx).map(Value::Bytes)
            }
            Value::List(paths) => paths
                .into_iter()
                .map(|path| self.read(path, cx))
                .collect::<Result<_, _>>()
                .map(Value::List),
            _ => Err(Fault::bad_data("it has no path")),
        }
    }
}

impl JointKernel for Read {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let contents = match (fields.take(self.field)?, &self.decoder) {
            (Value::Text(path), Some(decoder)) if !path.is_empty() => {
                let path = self.files.locate_for_sample(&path, cx)?;
                match self.files.open(&path) {
                    Some(file) => return decoder.kernel.run_on(file, fields),
                    None => Value::Bytes(self.files.read(&path)?),
                }
            }
            (path, _) => self.read(path, cx)?,
        };
        fields.put(self.field, contents);
        let Some(decoder) = &self.decoder else { return Ok(()) };
        decoder.run(fields, cx).map_err(|fault| fault.in_op(decoder.op))
    }

    fn absorb(&mut self, next: Box<dyn JointKernel>) -> Option<Box<dyn JointKernel>> {
        let reads_part = next.partial_reader().is_some_and(|(field, _)| field == self.field);
        if self.decoder.is_some() || !reads_part || !(&*next as &dyn Any).is::<RangeReading>() {
            return Some(next);
        }
        self.decoder = (next as Box<dyn Any>).downcast().ok();
        None
    }

    fn explain(&self) -> Vec<String> {
        let note = "the file is read by ranges, as far as its segment requires";
        self.decoder.iter().map(|_| note.into()).collect()
    }
}

/// A decoder that can read just the byte ranges that it needs.
pub trait RangeDecoder: JointKernel {
    /// Like [`JointKernel::run`], for a file that has been opened but not read.
    fn run_on(&self, file: Box<dyn OpenFile>, fields: &mut dyn Fields) -> Result<(), Fault>;
}

/// Wraps a [`RangeDecoder`], so that a preceding [`ReadFile`] fuses with it.
pub struct RangeReading {
    /// The name of the decoding op.
    pub op: &'static str,
    /// The position of the field with the file, and its name before decoding.
    pub field: (usize, Name),
    /// The decoder.
    pub kernel: Box<dyn RangeDecoder>,
}

impl JointKernel for RangeReading {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        self.kernel.run(fields, cx)
    }

    fn partial_reader(&self) -> Option<(usize, Step)> {
        let (field, name) = &self.field;
        Some((*field, ReadFile::new().field(name.to_string()).into()))
    }
}
