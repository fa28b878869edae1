//! `feedline._native`: the engine as the Python package sees it. None of this is public API.

mod actors;
mod arguments;
mod arrays;
mod cache;
mod callable;
mod dataset;
mod errors;
mod feed;
mod from_python;
mod goodput;
mod isolation;
mod jobs;
mod loader;
mod monitor;
mod pillow;
mod plain;
mod process_pool;
mod queues;
mod shutdown;
mod statistics;
mod tasks;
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
    use super::dataset::Dataset;
    use super::errors::OrRaise;
    #[pymodule_export]
    use super::tasks::{TaskRunner, command_datasets};
    use super::tasks::{attached, cluster};
    #[pymodule_export]
    use super::{
        actors::{Dispatch, Server},
        cache::Cache,
        feed::{Feed, mix_seeds, row_seeds},
        goodput::Goodput,
        isolation::{forget_engine_thread, must_isolate},
        jobs::{dedup, gc, pack, reshard, verify},
        loader::Loader,
        monitor::Monitor,
        pillow::{DeferredImage, count_event, decode_as_opencv, reset_measurements},
        plain::{pack_plain, unpack_plain},
        process_pool::WorkerProcesses,
        queues::WorkerQueues,
        shutdown::{evict_threads, forget_threads},
        statistics::{checked_statistics, fitted_op, statistics},
        worker::{Parent, watch_parent},
    };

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
        super::dataset::build_op(name, params).or_raise(py).map(drop)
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
            .expect("Python names only existing recipes");
        let spec = |step| match step {
            Step::Op(op) => (op.name(), op.params().to_string()),
            other => unreachable!("a recipe has only ops, not {other:?}"),
        };
        steps.into_iter().map(spec).collect()
    }

    /// The frames that SampleFrames with the JSON `params` selects out of `total`.
    #[pyfunction]
    fn clip_frames(py: Python<'_>, params: &str, total: u64, seed: u64) -> PyResult<Vec<u64>> {
        let op: feedline::ops::SampleFrames = super::arguments::from_json(py, params)?;
        Ok(op.choose(total.max(1), &mut feedline_core::seed::Rng::new(seed)).0)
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

    /// `connect` receives the address of `--ray` and the command's datasets, and returns their tasks.
    #[pyfunction]
    fn run_command(py: Python<'_>, arguments: Vec<OsString>, connect: Py<PyAny>) -> u8 {
        let connect = |address: &str, datasets: &[feedline::Dataset]| {
            let datasets: Vec<Dataset> = datasets.iter().cloned().map(Dataset).collect();
            attached(|py| cluster(py, Some(connect.call1(py, (address, datasets))?)))
        };
        py.detach(|| feedline::cli::run(arguments, Some(&connect)))
    }
}
