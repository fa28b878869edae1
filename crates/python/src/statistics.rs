//! Statistics, which cross as JSON.

use feedline::cli::progress::shown;
use feedline::{Dataset, Error, Statistics, StatisticsOptions};
use pyo3::prelude::*;
use serde_json::json;

use crate::errands::elsewhere;
use crate::errors::OrRaise;
use crate::waiting::interruptibly;

pub fn of(
    py: Python<'_>,
    dataset: Dataset,
    fields: Option<Vec<String>>,
    channel_axis: Option<i8>,
    skip_bad: bool,
    tasks: Option<Py<PyAny>>,
) -> PyResult<String> {
    let elsewhere = elsewhere(py, tasks)?;
    interruptibly(py, move |progress| {
        let mut options = StatisticsOptions::default();
        (options.fields, options.skip_bad, options.progress) = (fields, skip_bad, progress);
        (options.channel_axis, options.elsewhere) = (channel_axis, elsewhere);
        Ok(json!(shown(&options.progress, || feedline::statistics(&dataset, &options))?)
            .to_string())
    })
}

/// The statistics in `text`, in the present format.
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
