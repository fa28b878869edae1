//! The options of `open` and `from_sql`, as `feedline._sources` passes them.

use std::path::PathBuf;

use feedline::{Error, Mirror, OpenOptions, SqlOptions, Watch};
use pyo3::prelude::*;

#[derive(FromPyObject)]
pub enum WatchArgument {
    Flag(bool),
    Place(PathBuf),
}

/// A place, and its own storage options if it has any.
#[derive(FromPyObject)]
pub struct MirrorArgument(PathBuf, Option<Vec<(String, String)>>);

impl From<MirrorArgument> for Mirror {
    fn from(MirrorArgument(place, storage): MirrorArgument) -> Self {
        let mut mirror = Mirror::from(place);
        mirror.storage = storage.map(|pairs| pairs.into_iter().collect());
        mirror
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct OpenArguments {
    format: Option<String>,
    columns: Option<Vec<String>>,
    split: Option<String>,
    config: Option<String>,
    allow: Vec<PathBuf>,
    mirrors: Vec<MirrorArgument>,
    revision: Option<u64>,
    condition: Option<String>,
    storage: Vec<(String, String)>,
    watch: WatchArgument,
    follow: bool,
    skip_incomplete: bool,
    max_expansion: Option<u64>,
    classes: Option<Vec<String>>,
    extensions: Option<Vec<String>>,
    labels: Option<PathBuf>,
    patterns: Option<Vec<(String, String)>>,
    images: Option<PathBuf>,
    masks: bool,
    window: Option<u64>,
    dtype: Option<String>,
    shift_labels: Option<bool>,
    split_at_last_dot: bool,
    encoding: Option<String>,
    /// As JSON.
    csv: String,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SqlArguments {
    key: Option<String>,
    connections: usize,
    storage: Vec<(String, String)>,
    watch: WatchArgument,
    follow: bool,
}

impl From<WatchArgument> for Watch {
    fn from(argument: WatchArgument) -> Self {
        match argument {
            WatchArgument::Flag(false) => Watch::No,
            WatchArgument::Flag(true) => Watch::Alone,
            WatchArgument::Place(place) => Watch::Shared(place),
        }
    }
}

impl TryFrom<OpenArguments> for OpenOptions {
    type Error = Error;

    fn try_from(given: OpenArguments) -> Result<Self, Error> {
        let mut options = OpenOptions::default();
        options.format = given.format.as_deref().map(str::parse).transpose()?;
        (options.columns, options.storage) = (given.columns, given.storage.into_iter().collect());
        (options.watch, options.follow) = (given.watch.into(), given.follow);
        options.split = given.split;
        options.config = given.config;
        options.allow = given.allow;
        options.mirrors = given.mirrors.into_iter().map(Into::into).collect();
        (options.revision, options.condition) = (given.revision, given.condition);
        (options.skip_incomplete, options.max_expansion) =
            (given.skip_incomplete, given.max_expansion);
        (options.classes, options.extensions) = (given.classes, given.extensions);
        (options.labels, options.patterns) = (given.labels, given.patterns);
        (options.split_at_last_dot, options.encoding) = (given.split_at_last_dot, given.encoding);
        (options.images, options.masks) = (given.images, given.masks);
        (options.window, options.shift_labels) = (given.window, given.shift_labels);
        options.dtype = given.dtype.map(|name| name.parse()).transpose()?;
        options.csv =
            serde_json::from_str(&given.csv).map_err(|error| Error::Argument(error.to_string()))?;
        Ok(options)
    }
}

impl From<SqlArguments> for SqlOptions {
    fn from(given: SqlArguments) -> Self {
        let mut options = SqlOptions::default();
        (options.key, options.connections) = (given.key, Some(given.connections));
        (options.watch, options.follow) = (given.watch.into(), given.follow);
        options.storage = given.storage.into_iter().collect();
        options
    }
}
