//! The native half of `feedline.Loader`.
//!
//! The loader is borrowed only while the GIL is held and never while waiting. So other threads
//! can read its state meanwhile, and a fork cannot catch it half changed.

use feedline::{LoaderOptions, State};
use feedline_engine::{Notice, Pass, Poll, Relisting};
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::actors::Dispatch;
use crate::arguments::from_json;
use crate::dataset::Dataset;
use crate::errors::OrRaise;
use crate::monitor::Monitor;
use crate::process_pool::{self, WorkerProcesses};
use crate::to_python::{BatchParts, Output};
use crate::waiting::{POLL_INTERVAL, for_batch, interruptibly};

#[pyclass(frozen, name = "Pass", module = "feedline._native")]
pub struct PassHandle(Pass);

#[pyclass(module = "feedline._native")]
pub struct Loader(feedline::Loader);

#[pymethods]
impl Loader {
    #[new]
    fn new(
        py: Python<'_>,
        dataset: &Dataset,
        options: &str,
        weights: Option<PyReadonlyArray1<'_, f64>>,
        lengths: Option<PyReadonlyArray1<'_, f64>>,
    ) -> PyResult<Self> {
        let dataset = dataset.0.clone();
        let mut options: LoaderOptions = from_json(py, options)?;
        let numbers = |array: PyReadonlyArray1<'_, f64>| array.as_array().iter().copied().collect();
        options.start_processes = Some(feedline_executors::process::WorkerProcesses::START);
        options.sample_weights = weights.map(numbers);
        if let Some(buckets) = &mut options.buckets {
            buckets.lengths = lengths.map(numbers);
        }
        if options.balance.is_none() && options.buckets.is_none() {
            return feedline::Loader::new(&dataset, &options).or_raise(py).map(Self);
        }
        interruptibly(py, move |progress| feedline::Loader::prepare(&dataset, &options, &progress))
            .map(Self)
    }

    fn begin(this: &Bound<'_, Self>) -> PyResult<PassHandle> {
        this.try_borrow_mut()?.0.leave_pass();
        let relisting = this.try_borrow()?.0.relisting_to_begin();
        relist(this, relisting)?;
        this.try_borrow_mut()?.0.begin().or_raise(this.py()).map(PassHandle)
    }

    #[staticmethod]
    fn set_job(ranks: usize, local_ranks: Option<usize>) {
        LoaderOptions::set_job(ranks, local_ranks);
    }

    #[staticmethod]
    fn local_ranks() -> usize {
        LoaderOptions::local_ranks()
    }

    fn needs_notify(&self) -> bool {
        self.0.has_notices() || self.pool_with_vacancies().is_some()
    }

    fn is_endless(&self) -> bool {
        self.0.is_endless()
    }

    /// The next batch, or `None` when the pass is over. `notify` is called when there are notices, or
    /// workers to start.
    fn next<'py>(
        this: &Bound<'py, Self>,
        pass: &PassHandle,
        output: Output<'py>,
        notify: &Bound<'py, PyAny>,
    ) -> PyResult<Option<BatchParts<'py>>> {
        let py = this.py();
        loop {
            let poll = this.try_borrow_mut()?.0.poll(pass.0);
            // A batch's notices come once the caller has it, since a warning may raise.
            if !matches!(poll, Ok(Poll::Ready(_))) && this.try_borrow()?.needs_notify() {
                notify.call0()?;
            }
            match poll.or_raise(py)? {
                Poll::Ready(batch) => return output.batch(batch).map(Some),
                Poll::Pending(waiter) => for_batch(py, &waiter),
                Poll::Starved(task) => relist(this, Some(*task))?,
                Poll::Ended => return Ok(None),
            }
            py.check_signals()?;
        }
    }

    fn take_back(&mut self, py: Python<'_>, pass: &PassHandle, received: u64) -> PyResult<()> {
        self.0.take_back(pass.0, received).or_raise(py)
    }

    /// The next batch's fields, if it is finished. `next` then returns that batch without them.
    fn take_ahead<'py>(
        this: &Bound<'py, Self>,
        output: Output<'py>,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let fields = this.try_borrow_mut()?.0.take_ahead();
        fields.map(|fields| output.fields(fields)).transpose()
    }

    fn dispatch(&self) -> Option<Dispatch> {
        feedline_executors::actors::Dispatch::of(self.0.workers()).map(Dispatch)
    }

    /// The pool, if it has a vacant slot. A worker that was started before the pass would miss
    /// what the user changes until then.
    fn pool_with_vacancies(&self) -> Option<WorkerProcesses> {
        process_pool::if_vacant(self.0.process_pool().filter(|_| self.0.is_running()))
    }

    /// `notify` receives warnings, such as of replaced samples, and a process pool to fill.
    fn batch_at<'py>(
        this: &Bound<'py, Self>,
        step: u64,
        epoch: u64,
        output: Output<'py>,
        notify: &Bound<'py, PyAny>,
    ) -> PyResult<BatchParts<'py>> {
        let py = this.py();
        let lookup = this.try_borrow()?.0.look_up(step, epoch);
        let lookup = lookup.or_raise(py)?;
        loop {
            let mut messages = Vec::new();
            let batch = py.detach(|| lookup.wait(POLL_INTERVAL, &mut messages));
            let replaced = batch.iter().flatten().flat_map(|batch| &batch.replaced);
            messages.extend(replaced.map(|error| format!("replaced: {error}")));
            let pool = process_pool::if_vacant(lookup.process_pool()).filter(|_| batch.is_none());
            process_pool::notify(notify, messages, pool)?;
            if let Some(batch) = batch {
                return output.batch(batch.or_raise(py)?);
            }
            py.check_signals()?;
        }
    }

    /// Each message, and whether it is about the data rather than the use of the loader.
    fn take_notices(&mut self) -> Vec<(String, bool)> {
        let notice = |notice| match notice {
            Notice::Data(message) => (message, true),
            Notice::Usage(message) => (message, false),
        };
        self.0.take_notices().into_iter().map(notice).collect()
    }

    fn steps(&self) -> u64 {
        self.0.steps()
    }

    fn steps_left(&self, pass: &PassHandle) -> u64 {
        self.0.steps_left(pass.0)
    }

    fn rank(&self) -> u64 {
        self.0.rank()
    }

    fn world_size(&self) -> u64 {
        self.0.world_size()
    }

    fn epoch(&self) -> u64 {
        self.0.epoch()
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.0.set_epoch(epoch);
    }

    fn state(&self) -> String {
        self.0.state().to_json()
    }

    fn load_state(this: &Bound<'_, Self>, state: &str) -> PyResult<()> {
        let py = this.py();
        let state = State::from_json(state).or_raise(py)?;
        let relisting = this.try_borrow()?.0.relisting_for(&state);
        relist(this, relisting.or_raise(py)?)?;
        this.try_borrow_mut()?.0.load_relisted_state(&state).or_raise(py)
    }

    fn set_batch_size(&mut self, py: Python<'_>, batch_size: u64) -> PyResult<()> {
        self.0.set_batch_size(batch_size).or_raise(py)
    }

    fn check_batch_size(&self, py: Python<'_>, batch_size: u64) -> PyResult<()> {
        self.0.check_batch_size(batch_size).or_raise(py)
    }

    fn monitor(&self) -> Monitor {
        Monitor(self.0.monitor().clone())
    }

    fn explain(&self) -> String {
        self.0.explain()
    }

    fn close(&mut self) {
        self.0.close();
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

fn relist(loader: &Bound<'_, Loader>, task: Option<Relisting>) -> PyResult<()> {
    let Some(task) = task else { return Ok(()) };
    let found = interruptibly(loader.py(), move |progress| task.run(&progress))?;
    loader.try_borrow_mut()?.0.adopt(found).or_raise(loader.py())
}
