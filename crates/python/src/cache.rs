//! The native half of a cache, which stores Python objects without pickle.

use std::sync::Arc;
use std::time::Duration;

use feedline::CacheOptions;
use feedline_cache::{Objects, SharedHandle};
use feedline_core::Object;
use pyo3::prelude::*;

use crate::arguments::{Arguments, read_options};
use crate::errors::OrRaise;
use crate::plain;
use crate::to_python::Stored;

#[derive(Debug)]
pub struct PythonObjects;

impl Objects for PythonObjects {
    fn flatten(&self, object: &Object) -> Result<Vec<u8>, String> {
        let stored = || object.downcast_ref::<Stored>().map(|stored| &stored.0);
        let flatten = |py: Python<'_>| {
            let value = object.downcast_ref::<Py<PyAny>>().or_else(stored)?.bind(py);
            let kind = || value.get_type().name().map_or("?".into(), |name| name.to_string());
            Some(plain::to_bytes(value).ok_or_else(|| format!("a value of type {}", kind())))
        };
        Python::try_attach(flatten).flatten().unwrap_or_else(|| Err("an opaque object".into()))
    }

    fn revive(&self, bytes: &[u8]) -> Option<Object> {
        Python::try_attach(|py| Some(Arc::new(plain::from_bytes(py, bytes)?.unbind()) as Object))?
    }

    fn copy(&self, object: &Object) -> Option<Object> {
        // Only a callable's result is yielded as it is. Other objects are copied on conversion.
        let is_result = object.is::<Py<PyAny>>();
        if is_result { self.revive(&self.flatten(object).ok()?) } else { Some(object.clone()) }
    }
}

#[pyclass(frozen, module = "feedline._native")]
pub struct Cache(pub Arc<feedline_cache::Cache>);

#[pymethods]
impl Cache {
    #[new]
    fn new(py: Python<'_>, given: Arguments<'_>, handle: Option<(u32, u64)>) -> PyResult<Self> {
        let mut options = read_options!(given => CacheOptions {
            memory, dir, disk, shared, shared_size, version, allow_random,
        });
        let ttl: Option<f64> = given.get("ttl")?;
        options.ttl = ttl.map(|ttl| Duration::try_from_secs_f64(ttl).unwrap_or(Duration::MAX));
        options.objects = Some(Arc::new(PythonObjects));
        let handle = handle.map(|(process, token)| SharedHandle { process, token });
        let automatic = given.get("automatic")?;
        let entries = given.get("entries")?;
        let max_memory = given.get("max_memory")?;
        let cache = feedline_dataset::new_cache(&options, automatic, entries, max_memory, handle);
        cache.or_raise(py).map(Self)
    }

    /// Makes all caches revalidate their next hits.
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
