//! Reads the options that the Python package passes, as a dict or as JSON.

use std::path::PathBuf;
use std::str::FromStr;

use feedline::{Error, Mirror, StorageOptions, Watch};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::prelude::*;

use crate::errors::OrRaise;

pub fn from_json<T: serde::de::DeserializeOwned>(py: Python<'_>, json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(|error| Error::Argument(error.to_string())).or_raise(py)
}

/// `read_options!(given => Type { a, b })` is a default `Type` with those entries of `given`.
macro_rules! read_options {
    ($given:ident => $options:ty { $($field:ident),* $(,)? }) => {{
        let mut options = <$options>::default();
        $(options.$field = $given.get(stringify!($field))?;)*
        options
    }};
}
pub(crate) use read_options;

/// A dict of options, whose types `feedline._checks` has validated.
#[derive(FromPyObject)]
pub struct Arguments<'py>(Bound<'py, PyAny>);

impl<'py> Arguments<'py> {
    pub fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<T> {
        self.0.get_item(name)?.extract().map_err(Into::into)
    }

    pub fn parse<T: FromStr<Err: Into<Error>>>(&self, name: &str) -> PyResult<Option<T>> {
        self.get::<Option<String>>(name)?.map(|text| text.parse()).transpose().or_raise(self.0.py())
    }

    pub fn storage(&self) -> PyResult<StorageOptions> {
        self.get::<Vec<(String, String)>>("storage").map(StorageOptions::from_iter)
    }

    pub fn mirrors(&self) -> PyResult<Vec<Mirror>> {
        let mirror = |(location, storage): (PathBuf, Option<Vec<(String, String)>>)| {
            let mut mirror = Mirror::from(location);
            mirror.storage = storage.map(StorageOptions::from_iter);
            mirror
        };
        Ok(self.get::<Vec<_>>("mirrors")?.into_iter().map(mirror).collect())
    }

    pub fn watch(&self) -> PyResult<Watch> {
        Ok(match self.get("watch") {
            Ok(false) => Watch::No,
            Ok(true) => Watch::Alone,
            Err(_) => Watch::Shared(self.get("watch")?),
        })
    }
}
