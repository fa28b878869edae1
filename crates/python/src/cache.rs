//! The native half of a cache, and keeping Python's objects in one without pickle.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use feedline::CacheOptions;
use feedline_cache::{Objects, SharedHandle};
use feedline_core::Object;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::from_python::Stored;
use crate::plain;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct CacheArguments {
    memory: Option<u64>,
    dir: Option<PathBuf>,
    disk: Option<u64>,
    shared: Option<PathBuf>,
    shared_size: Option<u64>,
    ttl: Option<f64>,
    version: Option<String>,
    allow_random: bool,
    automatic: bool,
    entries: u64,
    most_memory: Option<u64>,
}

#[derive(Debug)]
pub struct PythonObjects;

impl Objects for PythonObjects {
    fn flatten(&self, object: &Object) -> Result<Vec<u8>, String> {
        let stored = || object.downcast_ref::<Stored>().map(|stored| &stored.0);
        let flatten = |py: Python<'_>| {
            let value = object.downcast_ref::<Py<PyAny>>().or_else(stored)?.bind(py);
            let kind = || value.get_type().name().map_or("?".into(), |name| name.to_string());
            Some(plain::flatten(value).ok_or_else(|| format!("a value of type {}", kind())))
        };
        Python::try_attach(flatten).flatten().unwrap_or_else(|| Err("an opaque object".into()))
    }

    fn revive(&self, bytes: &[u8]) -> Option<Object> {
        Python::try_attach(|py| Some(Arc::new(plain::revive(py, bytes)?.unbind()) as Object))?
    }

    fn copy(&self, object: &Object) -> Option<Object> {
        // Only a callable's result is handed out itself. Any other object is copied on its way.
        let is_result = object.is::<Py<PyAny>>();
        if is_result { self.revive(&self.flatten(object).ok()?) } else { Some(object.clone()) }
    }
}

#[pyclass(frozen, module = "feedline._native")]
pub struct Cache(pub Arc<feedline_cache::Cache>);

#[pymethods]
impl Cache {
    #[new]
    fn new(
        py: Python<'_>,
        given: CacheArguments,
        shared_handle: Option<(u32, u64)>,
    ) -> PyResult<Self> {
        let mut options = CacheOptions::default();
        (options.memory, options.dir, options.disk) = (given.memory, given.dir, given.disk);
        (options.shared, options.shared_size) = (given.shared, given.shared_size);
        (options.version, options.allow_random) = (given.version, given.allow_random);
        options.ttl =
            given.ttl.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        options.objects = Some(Arc::new(PythonObjects));
        let shared_handle = shared_handle.map(|(process, token)| SharedHandle { process, token });
        feedline_dataset::new_cache(
            &options,
            given.automatic,
            given.entries,
            given.most_memory,
            shared_handle,
        )
        .or_raise(py)
        .map(Self)
    }

    /// Has all caches validate their next hits again.
    #[staticmethod]
    fn begin_pass() {
        feedline_cache::begin_pass();
    }

    fn shared_handle(&self) -> (u32, u64) {
        (self.0.shared_handle().process, self.0.shared_handle().token)
    }

    fn stats(&self) -> String {
        serde_json::json!(self.0.stats()).to_string()
    }

    fn explain(&self) -> Vec<String> {
        feedline_report::tiers(std::slice::from_ref(&self.0), &self.0.stats())
    }

    fn take_warning(&self) -> Option<String> {
        self.0.take_warning()
    }
}
