//! `pack`, `reshard`, `verify`, `gc` and `dedup`, as `feedline._preparing` calls them.

use std::path::PathBuf;

use feedline::cli::progress::shown;
use feedline::{DedupOptions, GcOptions, PackOptions, Progress, ReshardOptions, VerifyOptions};
use pyo3::prelude::*;
use serde::Serialize;

use crate::dataset::Dataset;
use crate::errands::elsewhere;
use crate::from_python::revealed;
use crate::sources::MirrorArgument;
use crate::waiting::interruptibly;

type Pairs = Vec<(String, String)>;

/// The report of `job`, as JSON.
fn report<T: Serialize>(
    py: Python<'_>,
    job: impl FnOnce(Progress) -> feedline::Result<T> + Send + 'static,
) -> PyResult<String> {
    interruptibly(py, |progress| {
        Ok(serde_json::json!(shown(&progress.clone(), || job(progress))?).to_string())
    })
}

fn parsed<T: std::str::FromStr>(name: Option<String>) -> Result<Option<T>, T::Err> {
    name.as_deref().map(str::parse).transpose()
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct PackArguments {
    format: Option<String>,
    shards: Option<u64>,
    shard_size: Option<u64>,
    by: Option<String>,
    column_groups: Option<Vec<(String, Vec<String>)>>,
    compression: Option<String>,
    parity: Option<usize>,
    key: Option<String>,
    key_prefix: String,
    append: bool,
    max_skew: Option<f64>,
    skip_bad: bool,
    storage: Pairs,
}

#[pyfunction]
pub fn pack(
    py: Python<'_>,
    dataset: &Dataset,
    path: PathBuf,
    given: PackArguments,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let elsewhere = elsewhere(py, tasks)?;
    let dataset = dataset.0.clone();
    report(py, move |progress| {
        let mut options = PackOptions::default();
        (options.format, options.by, options.compression) =
            (parsed(given.format)?, parsed(given.by)?, parsed(given.compression)?);
        (options.shards, options.shard_size, options.parity) =
            (given.shards, given.shard_size, given.parity);
        (options.column_groups, options.key, options.key_prefix) =
            (given.column_groups, given.key, given.key_prefix);
        (options.append, options.max_skew, options.skip_bad) =
            (given.append, given.max_skew, given.skip_bad);
        (options.storage, options.progress, options.reveal.0) =
            (given.storage.into_iter().collect(), progress, Some(revealed as _));
        options.elsewhere = elsewhere;
        feedline::pack(&dataset, path, &options)
    })
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct ReshardArguments {
    shards: Option<u64>,
    shard_size: Option<u64>,
    max_skew: Option<f64>,
    dry_run: bool,
    storage: Pairs,
}

#[pyfunction]
pub fn reshard(
    py: Python<'_>,
    path: PathBuf,
    given: ReshardArguments,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let elsewhere = elsewhere(py, tasks)?;
    report(py, move |progress| {
        let mut options = ReshardOptions::default();
        (options.shards, options.shard_size, options.max_skew) =
            (given.shards, given.shard_size, given.max_skew);
        (options.dry_run, options.storage, options.progress) =
            (given.dry_run, given.storage.into_iter().collect(), progress);
        options.elsewhere = elsewhere;
        feedline::reshard(path, &options)
    })
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct VerifyArguments {
    revision: Option<u64>,
    repair: bool,
    mirrors: Vec<MirrorArgument>,
    storage: Pairs,
}

#[pyfunction]
pub fn verify(
    py: Python<'_>,
    path: PathBuf,
    given: VerifyArguments,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let elsewhere = elsewhere(py, tasks)?;
    report(py, move |progress| {
        let mut options = VerifyOptions::default();
        (options.revision, options.repair) = (given.revision, given.repair);
        options.mirrors = given.mirrors.into_iter().map(Into::into).collect();
        (options.storage, options.progress) = (given.storage.into_iter().collect(), progress);
        options.elsewhere = elsewhere;
        feedline::verify(path, &options)
    })
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct GcArguments {
    keep: u64,
    unfinished: bool,
    dry_run: bool,
    storage: Pairs,
}

#[pyfunction]
pub fn gc(py: Python<'_>, path: PathBuf, given: GcArguments) -> PyResult<String> {
    report(py, move |progress| {
        let mut options = GcOptions::default();
        (options.keep, options.unfinished, options.dry_run) =
            (Some(given.keep), given.unfinished, given.dry_run);
        (options.storage, options.progress) = (given.storage.into_iter().collect(), progress);
        feedline::gc(path, &options)
    })
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct DedupArguments {
    method: Option<String>,
    field: Option<String>,
    threshold: Option<f64>,
    distance: Option<u32>,
    against: Option<Py<Dataset>>,
    memory: Option<u64>,
    scratch: Option<PathBuf>,
    skip_bad: bool,
    storage: Pairs,
}

#[pyfunction]
pub fn dedup(
    py: Python<'_>,
    dataset: &Dataset,
    path: PathBuf,
    mut given: DedupArguments,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let elsewhere = elsewhere(py, tasks)?;
    let dataset = dataset.0.clone();
    let against = given.against.take().map(|other| other.get().0.clone());
    report(py, move |progress| {
        let mut options = DedupOptions::default();
        (options.method, options.field, options.against) =
            (parsed(given.method)?, given.field, against);
        (options.threshold, options.distance, options.skip_bad) =
            (given.threshold, given.distance, given.skip_bad);
        (options.memory, options.scratch) = (given.memory, given.scratch);
        (options.storage, options.progress, options.reveal.0) =
            (given.storage.into_iter().collect(), progress, Some(revealed as _));
        options.elsewhere = elsewhere;
        feedline::dedup(&dataset, path, &options)
    })
}
