//! The ReadFile op.

use std::sync::Arc;

use feedline_core::{
    Binding, Context, Error, Fault, Field, Fields, Files, JointKernel, Kind, Place, Result, Schema,
    Value,
};

use crate::define::{Behaviour, define_op, ensure};

/// Without `field`, a table with several strings may have one of these.
const USUAL_NAMES: [&str; 7] =
    ["path", "file_name", "filename", "filepath", "file_path", "file", "url"];

define_op! {
    /// Replaces a path or a URL by the bytes of its file, and so each frame of a video.
    ///
    /// A relative path starts from the folder of the table that has it, or for data that was not
    /// opened from files, from the working directory. URLs use the dataset's `storage_options`.
    ReadFile() {
        /// The field with the path. By default the only string, or the one named like `path`.
        field: Option<String> = None,
        /// The folder or URL that relative paths start from instead.
        root: Option<String> = None,
    }
}

struct Read {
    field: usize,
    root: Option<String>,
    files: Arc<dyn Files>,
}

fn likeliest(schema: &mut Schema) -> Result<usize> {
    let texts: Vec<usize> = (0..schema.fields.len())
        .filter(|&at| matches!(schema.fields[at].kind, Kind::Text | Kind::Frames))
        .collect();
    let usual = texts.iter().copied().filter(|&at| USUAL_NAMES.contains(&&*schema.fields[at].name));
    match (&texts[..], &usual.collect::<Vec<_>>()[..]) {
        (&[only], _) | (_, &[only]) => Ok(only),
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

    fn bind(&self, schema: &mut Schema, _: Place) -> Result<Binding> {
        let field = match &self.field {
            Some(name) => schema.require(name)?,
            None => likeliest(schema)?,
        };
        let old = &schema.fields[field];
        ensure(matches!(old.kind, Kind::Text | Kind::Frames | Kind::Unknown), || {
            format!("it needs a path, but {:?} is {}", old.name, old.type_name())
        })?;
        let files = schema
            .home
            .0
            .clone()
            .ok_or_else(|| Error::Argument("this source cannot read files".into()))?;
        if old.kind != Kind::Frames {
            schema.fields[field] = Field::new(old.name.clone(), Kind::Bytes);
        }
        Ok(Binding::Joint(Box::new(Read { field, root: self.root.clone(), files })))
    }
}

impl Read {
    fn read(&self, path: Value, cx: &mut Context) -> Result<Value, Fault> {
        match path {
            Value::Text(path) if !path.is_empty() => {
                if let Some(read) = &mut cx.files_read {
                    read.add(&*self.files, self.root.as_deref(), &path);
                }
                self.files.read(self.root.as_deref(), &path).map(Value::Bytes)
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
        let contents = self.read(fields.take(self.field)?, cx)?;
        fields.put(self.field, contents);
        Ok(())
    }
}
