//! The native half of `feedline.Dataset`.

use std::path::PathBuf;
use std::sync::Arc;

use feedline::{
    Error, Grouping, OpenOptions, Sample, Schema, Selection, SequenceOptions, SplitOptions,
    SqlOptions, Step, Value,
};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::json;

use crate::cache::Cache;
use crate::callable::PythonCallable;
use crate::errors::OrRaise;
use crate::from_python;
use crate::sources::{OpenArguments, SqlArguments};
use crate::to_python::Output;
use crate::waiting::interruptibly;

pub fn make_op(name: &str, params: &str) -> feedline::Result<Step> {
    let params = serde_json::from_str(params)
        .map_err(|error| Error::Argument(format!("{name}: {error}")))?;
    feedline_ops::registry::make(name, params)
}

pub fn from_json<T: serde::de::DeserializeOwned>(json: &str) -> feedline::Result<T> {
    serde_json::from_str(json).map_err(|error| Error::Argument(error.to_string()))
}

#[derive(FromPyObject)]
enum GroupingArgument {
    Field(String),
    Values(Vec<String>),
}

impl From<GroupingArgument> for Grouping {
    fn from(argument: GroupingArgument) -> Self {
        match argument {
            GroupingArgument::Field(name) => Grouping::Field(name),
            GroupingArgument::Values(values) => Grouping::Values(values),
        }
    }
}

#[pyclass(frozen, module = "feedline._native")]
pub struct Dataset(pub feedline::Dataset);

fn natives(parts: &[Bound<'_, Dataset>]) -> Vec<feedline::Dataset> {
    parts.iter().map(|part| part.get().0.clone()).collect()
}

#[pymethods]
impl Dataset {
    #[staticmethod]
    fn open(py: Python<'_>, paths: Vec<PathBuf>, options: OpenArguments) -> PyResult<Self> {
        let mut options = OpenOptions::try_from(options).or_raise(py)?;
        interruptibly(py, move |progress| {
            options.progress = progress;
            feedline::open_all(&paths, &options)
        })
        .map(Self)
    }

    #[staticmethod]
    fn from_sql(
        py: Python<'_>,
        url: String,
        query: String,
        options: SqlArguments,
    ) -> PyResult<Self> {
        let mut options = SqlOptions::from(options);
        interruptibly(py, move |progress| {
            options.progress = progress;
            feedline::from_sql(&url, &query, &options)
        })
        .map(Self)
    }

    #[staticmethod]
    fn from_arrays(py: Python<'_>, arrays: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Self> {
        let columns =
            arrays.iter().map(|(name, array)| Ok((name.as_str(), from_python::column(array)?)));
        feedline::from_arrays(columns.collect::<PyResult<Vec<_>>>()?).or_raise(py).map(Self)
    }

    /// Rows that hold their own `index`, for the items of `owner`.
    #[staticmethod]
    fn from_indices(
        py: Python<'_>,
        rows: u64,
        owner: String,
        sizes: Option<PyReadonlyArray1<'_, f64>>,
    ) -> PyResult<Self> {
        let source =
            feedline_io::from_indices(rows, owner, sizes.map(|sizes| sizes.as_array().to_vec()));
        source.and_then(feedline::Dataset::from_source).or_raise(py).map(Self)
    }

    /// The files of a list of (path, label).
    #[staticmethod]
    fn from_image_files(py: Python<'_>, files: Vec<(PathBuf, i64)>) -> PyResult<Self> {
        feedline_io::from_image_files(files)
            .and_then(feedline::Dataset::from_source)
            .or_raise(py)
            .map(Self)
    }

    #[staticmethod]
    fn concat(py: Python<'_>, parts: Vec<Bound<'_, Self>>) -> PyResult<Self> {
        feedline::Dataset::concat(&natives(&parts)).or_raise(py).map(Self)
    }

    #[staticmethod]
    fn zip(py: Python<'_>, parts: Vec<Bound<'_, Self>>) -> PyResult<Self> {
        feedline::Dataset::zip(&natives(&parts)).or_raise(py).map(Self)
    }

    /// The options are JSON.
    #[staticmethod]
    fn mix(py: Python<'_>, parts: Vec<Bound<'_, Self>>, options: &str) -> PyResult<Self> {
        from_json(options)
            .and_then(|options| feedline::Dataset::mix(&natives(&parts), &options))
            .or_raise(py)
            .map(Self)
    }

    /// The samples for which `judge` gives a true `keep`.
    fn filter(&self, py: Python<'_>, judge: &Bound<'_, PyAny>) -> PyResult<Self> {
        let dataset = self.0.clone();
        let judge = Step::Callable(Arc::new(PythonCallable::new(judge)?));
        let keep = |sample: &Sample| {
            sample.get("keep").and_then(Value::as_array).is_some_and(|flag| flag.bytes() == [1])
        };
        interruptibly(py, move |progress| {
            dataset.scanner().filter_by(move |data| data.map([judge.clone()]), keep, &progress)
        })
        .map(Self)
    }

    fn statistics(
        &self,
        py: Python<'_>,
        fields: Option<Vec<String>>,
        channel_axis: Option<i8>,
        skip_bad: bool,
        tasks: Option<Py<PyAny>>,
    ) -> PyResult<String> {
        crate::statistics::of(py, self.0.clone(), fields, channel_axis, skip_bad, tasks)
    }

    fn for_actors(&self, py: Python<'_>) -> PyResult<Self> {
        self.0.for_actors().or_raise(py).map(Self)
    }

    /// Its local paths, and a hash that another machine's copy must have too.
    fn for_sharing(&self, py: Python<'_>) -> PyResult<(Vec<String>, u64)> {
        self.0
            .sharing()
            .check_shareable()
            .or_raise(py)
            .map(|()| (self.0.sharing().local_paths(), self.0.sharing().likeness()))
    }

    /// The indices that the latest `select` or `filter` took.
    fn selection<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<u64>> {
        PyArray1::from_slice(py, self.0.selection())
    }

    /// The name of each growing source's listing.
    fn listings(&self) -> Vec<String> {
        self.0.versions().listings()
    }

    fn as_listed(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Self> {
        let dataset = self.0.clone();
        interruptibly(py, move |progress| {
            Ok(dataset.versions().as_listed(&names, &progress)?.unwrap_or(dataset))
        })
        .map(Self)
    }

    /// Each step is an op's name and JSON parameters, or a callback.
    fn map(&self, py: Python<'_>, steps: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let step = |step: &Bound<'_, PyAny>| match step.extract::<(String, String)>() {
            Ok((name, params)) => make_op(&name, &params).or_raise(py),
            Err(_) => Ok(Step::Callable(Arc::new(PythonCallable::new(step)?))),
        };
        self.0.map(steps.iter().map(step).collect::<PyResult<Vec<_>>>()?).or_raise(py).map(Self)
    }

    /// Each is an op's name and JSON parameters.
    fn with_batch_ops(&self, py: Python<'_>, ops: Vec<(String, String)>) -> PyResult<Self> {
        let steps =
            ops.iter().map(|(name, params)| make_op(name, params)).collect::<Result<_, _>>();
        steps.and_then(|steps| self.0.batching().with_batch_ops(steps)).or_raise(py).map(Self)
    }

    fn padded(&self, py: Python<'_>, pad: &str) -> PyResult<Self> {
        from_json(pad).and_then(|pad| self.0.batching().padded(pad)).or_raise(py).map(Self)
    }

    fn collated_by_user(&self, py: Python<'_>) -> PyResult<Self> {
        self.0.batching().collated_by_user().or_raise(py).map(Self)
    }

    fn refuse_rotation(&self, py: Python<'_>, action: &str) -> PyResult<()> {
        self.0.rotation().refuse_rotation(action).or_raise(py)
    }

    fn has_callables(&self) -> bool {
        self.0.has_callables()
    }

    fn pack_sequences(&self, py: Python<'_>, length: u64, options: &str) -> PyResult<Self> {
        let dataset = self.0.clone();
        let mut options = from_json::<SequenceOptions>(options).or_raise(py)?;
        interruptibly(py, move |progress| {
            options.progress = progress;
            dataset.pack_sequences(length, &options)
        })
        .map(Self)
    }

    fn cached_in(&self, py: Python<'_>, cache: &Cache) -> PyResult<Self> {
        self.0.caching().cached_in(cache.0.clone()).or_raise(py).map(Self)
    }

    fn rename(&self, py: Python<'_>, names: Vec<(String, String)>) -> PyResult<Self> {
        let names: Vec<_> = names.iter().map(|(old, new)| (old.as_str(), new.as_str())).collect();
        self.0.rename(&names).or_raise(py).map(Self)
    }

    fn select(&self, py: Python<'_>, indices: PyReadonlyArray1<'_, u64>) -> PyResult<Self> {
        let dataset = self.0.clone();
        let mut rows = Vec::new();
        let count = indices.as_array().len();
        let no_room = |_| Error::Resources(format!("select has no memory for {count} indices"));
        rows.try_reserve_exact(count).map_err(no_room).or_raise(py)?;
        rows.extend(indices.as_array().iter().copied());
        interruptibly(py, move |_| dataset.select(rows)).map(Self)
    }

    fn split(
        &self,
        py: Python<'_>,
        fractions: Vec<f64>,
        seed: u64,
        stratify: Option<GroupingArgument>,
        group: Option<GroupingArgument>,
    ) -> PyResult<Vec<Self>> {
        let dataset = self.0.clone();
        let mut options = SplitOptions::default();
        (options.seed, options.stratify, options.group) =
            (seed, stratify.map(Into::into), group.map(Into::into));
        let parts = interruptibly(py, move |progress| {
            options.progress = progress;
            dataset.split(&fractions, &options)
        })?;
        Ok(parts.into_iter().map(Self).collect())
    }

    fn len(&self) -> u64 {
        self.0.len()
    }

    /// Whether a label is the next token, if its samples are packed sequences.
    fn shift_labels(&self) -> Option<bool> {
        self.0.shift_labels()
    }

    #[pyo3(signature = (index, epoch = 0))]
    fn key(&self, py: Python<'_>, index: u64, epoch: u64) -> PyResult<String> {
        py.detach(|| self.0.key_in_epoch(index, epoch)).or_raise(py)
    }

    fn find(&self, py: Python<'_>, key: String) -> PyResult<Option<u64>> {
        let dataset = self.0.clone();
        interruptibly(py, move |_| dataset.find(&key))
    }

    /// The samples that the selection at `path` keeps.
    fn select_from(
        &self,
        py: Python<'_>,
        path: PathBuf,
        storage: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let dataset = self.0.clone();
        interruptibly(py, move |_| {
            Selection::read(path, &storage.into_iter().collect())?.apply(&dataset)
        })
        .map(Self)
    }

    /// That of the only source, if it is packed.
    fn revision(&self) -> Option<u64> {
        let mut sources = self.0.sources();
        sources.next()?.revision.filter(|_| sources.next().is_none())
    }

    fn take_notices(&self) -> Vec<String> {
        self.0.storage().take_notices()
    }

    /// The sample for a seed and an epoch, or with fresh draws.
    fn sample<'py>(
        &self,
        py: Python<'py>,
        index: u64,
        rng_root: Option<(u64, u64)>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let make = move |dataset: &feedline::Dataset| match rng_root {
            Some((seed, epoch)) => dataset.sample(index, seed, epoch),
            None => dataset.at(index),
        };
        // A store that is down keeps a request waiting for minutes.
        let sample = match self.0.storage().is_remote().then(|| self.0.clone()) {
            Some(dataset) if !dataset.has_callables() => {
                interruptibly(py, move |_| make(&dataset))?
            }
            _ => py.detach(|| make(&self.0)).or_raise(py)?,
        };
        Output::numpy(py)?.sample(sample)
    }

    /// The sample under the root of some draws.
    fn draw<'py>(
        &self,
        py: Python<'py>,
        index: u64,
        rng_root: u64,
    ) -> PyResult<Bound<'py, PyDict>> {
        Output::numpy(py)?
            .sample(py.detach(|| self.0.sample_with_rng(index, rng_root)).or_raise(py)?)
    }

    /// The dataset without its last op, and that op's name and JSON parameters.
    fn without_last_op(&self) -> Option<(Self, &'static str, String)> {
        let (rest, op) = self.0.without_last_op()?;
        Some((Self(rest), op.name(), op.params().to_string()))
    }

    /// The fields as JSON. With `probe`, what a callable or a file hides is read off the first sample.
    fn schema(&self, py: Python<'_>, probe: bool) -> PyResult<String> {
        let mut schema = self.0.schema().clone();
        if probe && schema.open && !self.0.is_empty() {
            schema = Schema::of(&py.detach(|| self.0.sample(0, 0, 0)).or_raise(py)?);
        }
        if probe && schema.fields.iter().any(|field| field.depth == feedline_core::Depth::OfFile) {
            // A bad first sample is for the loader to report.
            let first = py.detach(|| self.0.sample(0, 0, 0)).map(|first| Schema::of(&first));
            let found = first.iter().flat_map(|first| &first.fields);
            for (field, found) in schema.fields.iter_mut().zip(found) {
                if field.depth == feedline_core::Depth::OfFile {
                    field.dtype = found.dtype;
                }
            }
        }
        let fields = schema.fields.iter().map(|field| {
            json!([&*field.name, field.kind, field.dtype, field.shape, field.nullable])
        });
        Ok(fields.collect::<serde_json::Value>().to_string())
    }

    fn classes(&self) -> Option<&[String]> {
        self.0.classes()
    }

    fn keeps_classes(&self, py: Python<'_>) -> PyResult<bool> {
        py.detach(|| self.0.keeps_classes()).or_raise(py)
    }

    /// What the sources passed over or found odd.
    fn notes(&self) -> Vec<String> {
        self.0.notes().collect()
    }

    /// Those of the notes that are about lost data.
    fn problems(&self) -> Vec<String> {
        self.0.sources().flat_map(|source| source.problems.iter().cloned()).collect()
    }

    fn fingerprint(&self) -> [u64; 4] {
        let fingerprint = self.0.fingerprint();
        [self.0.len(), fingerprint.keys, fingerprint.sizes, fingerprint.selection]
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
