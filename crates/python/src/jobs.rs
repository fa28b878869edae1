//! The jobs of `feedline._preparing`: `pack`, `reshard`, `verify`, `gc` and `dedup`.

use std::path::PathBuf;

use feedline::cli::progress::shown;
use feedline::{DedupOptions, GcOptions, PackOptions, Progress, ReshardOptions, VerifyOptions};
use pyo3::prelude::*;
use serde::Serialize;

use crate::arguments::{Arguments, read_options};
use crate::dataset::Dataset;
use crate::from_python::revealed;
use crate::tasks::cluster;
use crate::waiting::interruptibly;

/// Runs `job` with a progress bar, and returns its report as JSON.
pub fn report<T: Serialize>(
    py: Python<'_>,
    job: impl FnOnce(Progress) -> feedline::Result<T> + Send + 'static,
) -> PyResult<String> {
    interruptibly(py, |progress| {
        Ok(serde_json::json!(shown(&progress.clone(), || job(progress))?).to_string())
    })
}

#[pyfunction]
pub fn pack(
    py: Python<'_>,
    dataset: &Dataset,
    path: PathBuf,
    given: Arguments<'_>,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let cluster = cluster(py, tasks)?;
    let dataset = dataset.0.clone();
    let mut options = read_options!(given => PackOptions {
        shards, shard_size, column_groups, parity, key, key_prefix, append, max_skew, skip_bad,
    });
    options.storage = given.storage()?;
    options.format = given.parse("format")?;
    options.by = given.parse("by")?;
    options.compression = given.parse("compression")?;
    options.converter.0 = Some(revealed);
    report(py, move |progress| {
        options.progress = progress;
        options.cluster = cluster;
        feedline::pack(&dataset, path, &options)
    })
}

#[pyfunction]
pub fn reshard(
    py: Python<'_>,
    path: PathBuf,
    given: Arguments<'_>,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let cluster = cluster(py, tasks)?;
    let mut options =
        read_options!(given => ReshardOptions { shards, shard_size, max_skew, dry_run });
    options.storage = given.storage()?;
    report(py, move |progress| {
        options.progress = progress;
        options.cluster = cluster;
        feedline::reshard(path, &options)
    })
}

#[pyfunction]
pub fn verify(
    py: Python<'_>,
    path: PathBuf,
    given: Arguments<'_>,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let cluster = cluster(py, tasks)?;
    let mut options = read_options!(given => VerifyOptions { revision, repair });
    options.storage = given.storage()?;
    options.mirrors = given.mirrors()?;
    report(py, move |progress| {
        options.progress = progress;
        options.cluster = cluster;
        feedline::verify(path, &options)
    })
}

#[pyfunction]
pub fn gc(py: Python<'_>, path: PathBuf, given: Arguments<'_>) -> PyResult<String> {
    let mut options = read_options!(given => GcOptions { keep, unfinished, dry_run });
    options.storage = given.storage()?;
    report(py, move |progress| {
        options.progress = progress;
        feedline::gc(path, &options)
    })
}

#[pyfunction]
pub fn dedup(
    py: Python<'_>,
    dataset: &Dataset,
    path: PathBuf,
    given: Arguments<'_>,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let cluster = cluster(py, tasks)?;
    let dataset = dataset.0.clone();
    let mut options = read_options!(given => DedupOptions {
        field, threshold, distance, memory, scratch, skip_bad,
    });
    options.storage = given.storage()?;
    options.method = given.parse("method")?;
    let against: Option<Py<Dataset>> = given.get("against")?;
    options.against = against.map(|other| other.get().0.clone());
    options.converter.0 = Some(revealed);
    report(py, move |progress| {
        options.progress = progress;
        options.cluster = cluster;
        feedline::dedup(&dataset, path, &options)
    })
}
