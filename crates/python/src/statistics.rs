//! Dataset statistics, which are passed to and from Python as JSON.

use feedline::{Error, Statistics, StatisticsOptions};
use pyo3::prelude::*;
use serde_json::json;

use crate::dataset::Dataset;
use crate::errors::OrRaise;
use crate::jobs::report;
use crate::tasks::cluster;

#[pyfunction]
pub fn statistics(
    py: Python<'_>,
    dataset: &Dataset,
    fields: Option<Vec<String>>,
    channel_axis: Option<i8>,
    skip_bad: bool,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let cluster = cluster(py, tasks)?;
    let dataset = dataset.0.clone();
    report(py, move |progress| {
        let mut options = StatisticsOptions::default();
        options.fields = fields;
        options.skip_bad = skip_bad;
        options.progress = progress;
        options.channel_axis = channel_axis;
        options.cluster = cluster;
        feedline::statistics(&dataset, &options)
    })
}

/// Validates the statistics in `text`, and returns them in the current format.
#[pyfunction]
pub fn checked_statistics(py: Python<'_>, text: &str) -> PyResult<String> {
    Ok(json!(Statistics::from_json(text).or_raise(py)?).to_string())
}

/// The parameters, as JSON, that the op called `name` takes from the statistics in `text`.
#[pyfunction]
pub fn fitted_op(py: Python<'_>, name: &str, text: &str, field: Option<&str>) -> PyResult<String> {
    let fit = |statistics: Statistics| match name {
        "Normalize" => Ok(json!(statistics.normalize(field)?)),
        "Standardize" => Ok(json!(statistics.standardize(field)?)),
        _ => Err(Error::Argument(format!("{name} takes no statistics"))),
    };
    Ok(Statistics::from_json(text).and_then(fit).or_raise(py)?.to_string())
}
