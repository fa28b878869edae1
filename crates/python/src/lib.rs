//! `feedline._native`: the engine as the Python package sees it. None of this is public API.

mod actors;
mod cache;
mod callable;
mod copying;
mod dataset;
mod errands;
mod errors;
mod feed;
mod from_python;
mod goodput;
mod isolation;
mod jobs;
mod loader;
mod monitor;
mod plain;
mod process_pool;
mod queues;
mod shutdown;
mod sources;
mod statistics;
mod to_python;
mod waiting;
mod worker;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use feedline::{Step, recipes};
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::actors::{Dispatch, Server};
    #[pymodule_export]
    use super::cache::Cache;
    #[pymodule_export]
    use super::dataset::Dataset;
    #[pymodule_export]
    use super::errands::{Helper, command_datasets};
    use super::errands::{attached, elsewhere};
    use super::errors::OrRaise;
    #[pymodule_export]
    use super::feed::{Feed, mix_seeds, row_seeds};
    #[pymodule_export]
    use super::goodput::Goodput;
    #[pymodule_export]
    use super::isolation::{forget_engine_thread, must_isolate};
    #[pymodule_export]
    use super::jobs::{dedup, gc, pack, reshard, verify};
    #[pymodule_export]
    use super::loader::Loader;
    #[pymodule_export]
    use super::monitor::Monitor;
    #[pymodule_export]
    use super::plain::{pack_plain, unpack_plain};
    #[pymodule_export]
    use super::process_pool::WorkerProcesses;
    #[pymodule_export]
    use super::queues::WorkerQueues;
    #[pymodule_export]
    use super::shutdown::{evict_threads, forget_threads};
    #[pymodule_export]
    use super::statistics::{checked_statistics, fitted_op};
    #[pymodule_export]
    use super::worker::{Parent, watch_parent};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const SAMPLES_FIELD: &str = feedline::Batch::SAMPLES;

    /// Every op's name, JSON schema and defaults.
    #[pyfunction]
    fn describe_ops() -> String {
        feedline_ops::registry::describe_all().to_string()
    }

    /// Raises if the parameters are wrong.
    #[pyfunction]
    fn check_op(py: Python<'_>, name: &str, params: &str) -> PyResult<()> {
        super::dataset::make_op(name, params).or_raise(py).map(drop)
    }

    /// Whether pixels in a field of this name are a mask.
    #[pyfunction]
    fn is_mask_name(name: &str) -> bool {
        feedline_ops::is_label_map(&feedline_core::Field::new(name, feedline_core::Kind::Image))
    }

    /// Whether such a field is wrong once the image's pixels have moved without it.
    #[pyfunction]
    fn is_annotation(name: &str, shape: Option<Vec<Option<usize>>>, is_object: bool) -> bool {
        use feedline_core::{Field, Kind};
        let mut field = Field::new(name, if is_object { Kind::Object } else { Kind::Array });
        field.shape = shape;
        feedline_ops::may_depend_on_geometry(&field)
    }

    /// The name and the JSON parameters of each op of a recipe.
    #[pyfunction]
    fn recipe(name: &str, size: u32, num_classes: Option<u32>) -> Vec<(&'static str, String)> {
        let steps = recipes::named(name, Some(size), num_classes)
            .expect("Python names only the recipes that there are");
        let spec = |step| match step {
            Step::Op(op) => (op.name(), op.params().to_string()),
            other => unreachable!("a recipe holds only ops, not {other:?}"),
        };
        steps.into_iter().map(spec).collect()
    }

    /// The frames that SampleFrames with the JSON `params` takes of `total`.
    #[pyfunction]
    fn clip_frames(py: Python<'_>, params: &str, total: u64, seed: u64) -> PyResult<Vec<u64>> {
        let op: feedline::ops::SampleFrames = super::dataset::from_json(params).or_raise(py)?;
        Ok(op.choose(total.max(1), &mut feedline_core::seed::Rng::new(seed)).0)
    }

    /// Whether some of the dataset's rows come from another machine.
    #[pyfunction]
    fn has_remote_rows(dataset: &Bound<'_, Dataset>) -> bool {
        let dataset = &dataset.get().0;
        dataset.storage().is_remote()
            || dataset.schema().home.0.iter().any(|files| files.has_remote_rows())
    }

    /// `url` without its password and its query.
    #[pyfunction]
    fn redact_url(url: &str) -> String {
        feedline_core::redact_url(url)
    }

    #[pyfunction]
    fn parse_bytes(py: Python<'_>, name: &str, text: &str) -> PyResult<u64> {
        feedline_core::units::parse_bytes(text).map_err(|error| error.about(name)).or_raise(py)
    }

    #[pyfunction]
    fn parse_duration(py: Python<'_>, name: &str, text: &str) -> PyResult<f64> {
        let time = feedline_core::units::parse_duration(text).map_err(|error| error.about(name));
        time.or_raise(py).map(|time| time.as_secs_f64())
    }

    /// `connect` is given the address of `--ray` and the command's datasets, and gives their tasks.
    #[pyfunction]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>, connect: Py<PyAny>) -> u8 {
        let connect = |address: &str, datasets: &[feedline::Dataset]| {
            let datasets: Vec<Dataset> = datasets.iter().cloned().map(Dataset).collect();
            attached(|py| elsewhere(py, Some(connect.call1(py, (address, datasets))?)))
        };
        py.detach(|| feedline::cli::run(arguments, Some(&connect)))
    }
}
