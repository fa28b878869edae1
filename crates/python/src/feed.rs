//! The engine for batches that a user's sampler or stream defines. `loader` explains its borrows.

use std::time::Instant;

use feedline_core::seed::combine;
use feedline_engine::FeedOptions;
use feedline_executors::process;
use feedline_scheduler::{Listed, RngRoot};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;

use crate::arguments::from_json;
use crate::dataset::Dataset;
use crate::errors::OrRaise;
use crate::monitor::Monitor;
use crate::process_pool::{self, WorkerProcesses};
use crate::to_python::Output;
use crate::waiting::for_batch;

#[pyclass(module = "feedline._native")]
pub struct Feed(feedline_engine::Feed);

/// Combines `words` into one seed.
#[pyfunction]
pub fn mix_seeds(words: Vec<u64>) -> u64 {
    words.into_iter().fold(0, combine)
}

/// The seeds of a sampler's rows, from `position` on. Both a row's position and its key count, since
/// a sampler may repeat a sample, and other ranks have other samples at the same position.
#[pyfunction]
pub fn row_seeds(root: u64, position: u64, keys: Vec<Option<u64>>) -> Vec<u64> {
    let seed = |(position, key): (u64, Option<u64>)| {
        key.into_iter().fold(combine(root, position), combine)
    };
    (position..).zip(keys).map(seed).collect()
}

#[pymethods]
impl Feed {
    #[new]
    fn new(py: Python<'_>, dataset: &Dataset, options: &str, monitor: &Monitor) -> PyResult<Self> {
        let mut options: FeedOptions = from_json(py, options)?;
        options.start_processes = Some(process::WorkerProcesses::START);
        feedline_engine::Feed::new(&dataset.0, &options, monitor.0.clone()).or_raise(py).map(Self)
    }

    /// With an epoch, samples are seeded as in a loader with `seed`. Otherwise `push` seeds them.
    fn begin(&mut self, py: Python<'_>, seed: u64, epoch: Option<u64>) -> PyResult<()> {
        let rng_root = epoch.map(|epoch| RngRoot::of_epoch(seed, epoch));
        self.0.begin(rng_root.unwrap_or_default()).or_raise(py)
    }

    fn push(
        &mut self,
        py: Python<'_>,
        position: u64,
        indices: Vec<u64>,
        keys: Vec<PyBackedBytes>,
        whole: bool,
        seeds: Vec<u64>,
    ) -> PyResult<()> {
        let keys = keys.iter().map(|key| key.to_vec()).collect();
        self.0.push(Listed { position, indices, keys, seeds, whole }).or_raise(py)
    }

    /// A step's number, with its fields or its exception; or `None` after `timeout`.
    ///
    /// `notify` receives any warnings, and the process pool if that has a vacant slot.
    fn next<'py>(
        this: &Bound<'py, Self>,
        output: Output<'py>,
        notify: &Bound<'py, PyAny>,
        timeout: f64,
    ) -> PyResult<Option<(u64, Bound<'py, PyAny>)>> {
        let py = this.py();
        let started = Instant::now();
        loop {
            report(this, notify)?;
            let taken = this.try_borrow_mut()?.0.take().or_raise(py)?;
            match taken.map(|(step, batch)| (step, batch.or_raise(py))) {
                Some((step, Ok(batch))) => {
                    return Ok(Some((step, output.fields(batch.fields)?.into_any())));
                }
                Some((step, Err(error))) => return Ok(Some((step, error.into_bound_py_any(py)?))),
                None if started.elapsed().as_secs_f64() >= timeout => return Ok(None),
                None => report(this, notify)?,
            }
            let waiter = this.try_borrow()?.0.waiter();
            for_batch(py, &waiter);
            py.check_signals()?;
        }
    }

    fn take_ahead<'py>(
        this: &Bound<'py, Self>,
        output: Output<'py>,
        limit: usize,
    ) -> PyResult<Vec<(u64, Bound<'py, PyDict>)>> {
        let batches = this.try_borrow_mut()?.0.take_ahead(limit);
        batches.into_iter().map(|(step, fields)| Ok((step, output.fields(fields)?))).collect()
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    fn has_loaded_all(&self) -> bool {
        self.0.has_loaded_all()
    }

    fn process_pool(&self) -> Option<WorkerProcesses> {
        process::WorkerProcesses::of(self.0.process_pool()?).map(WorkerProcesses)
    }

    fn renew_workers(&mut self) {
        self.0.renew_workers();
    }

    fn explain(&self, with_steps: bool) -> String {
        self.0.explain(with_steps)
    }

    fn close(&mut self) {
        self.0.close();
    }
}

fn report(feed: &Bound<'_, Feed>, notify: &Bound<'_, PyAny>) -> PyResult<()> {
    let warnings = feed.try_borrow_mut()?.0.take_reports();
    let pool = process_pool::if_vacant(feed.try_borrow()?.0.process_pool());
    process_pool::notify(notify, warnings, pool)
}
