//! The native half of `feedline.Dataset`.

use std::path::PathBuf;
use std::sync::Arc;

use feedline::{
    Error, Grouping, OpenOptions, Progress, Sample, Schema, Selection, SequenceOptions,
    SplitOptions, SqlOptions, Step, Value,
};
use feedline_core::Depth;
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::json;

use crate::arguments::{Arguments, from_json, read_options};
use crate::cache::Cache;
use crate::callable::PythonCallable;
use crate::errors::OrRaise;
use crate::from_python;
use crate::to_python::Output;
use crate::waiting::interruptibly;

pub fn build_op(name: &str, params: &str) -> feedline::Result<Step> {
    let params = serde_json::from_str(params)
        .map_err(|error| Error::Argument(format!("{name}: {error}")))?;
    feedline_ops::registry::make(name, params)
}

/// A field's name, or a value per sample.
fn grouping(by: Option<Bound<'_, PyAny>>) -> PyResult<Option<Grouping>> {
    by.map(|by| by.extract().map(Grouping::Field).or_else(|_| by.extract().map(Grouping::Values)))
        .transpose()
}

#[pyclass(frozen, module = "feedline._native")]
pub struct Dataset(pub feedline::Dataset);

fn natives(parts: &[Bound<'_, Dataset>]) -> Vec<feedline::Dataset> {
    parts.iter().map(|part| part.get().0.clone()).collect()
}

impl Dataset {
    /// Derives a dataset by work that may be slow, which Ctrl-C interrupts.
    fn derive<F>(&self, py: Python<'_>, work: F) -> PyResult<Self>
    where
        F: FnOnce(feedline::Dataset, Progress) -> feedline::Result<feedline::Dataset>,
        F: Send + 'static,
    {
        let dataset = self.0.clone();
        interruptibly(py, move |progress| work(dataset, progress)).map(Self)
    }
}

#[pymethods]
impl Dataset {
    #[staticmethod]
    fn open(py: Python<'_>, paths: Vec<PathBuf>, given: Arguments<'_>) -> PyResult<Self> {
        let mut options = read_options!(given => OpenOptions {
            columns, split, config, allow, revision, condition, follow, skip_incomplete,
            max_expansion, classes, extensions, labels, patterns, images, masks, window,
            shift_labels, split_at_last_dot, encoding,
        });
        options.storage = given.storage()?;
        options.format = given.parse("format")?;
        options.dtype = given.parse("dtype")?;
        options.mirrors = given.mirrors()?;
        options.watch = given.watch()?;
        options.csv = from_json(py, &given.get::<String>("csv")?)?;
        interruptibly(py, move |progress| {
            options.progress = progress;
            feedline::open_all(&paths, &options).map(Self)
        })
    }

    #[staticmethod]
    fn from_sql(py: Python<'_>, url: String, sql: String, given: Arguments<'_>) -> PyResult<Self> {
        let mut options = read_options!(given => SqlOptions { key, connections, follow });
        options.storage = given.storage()?;
        options.watch = given.watch()?;
        interruptibly(py, move |progress| {
            options.progress = progress;
            feedline::from_sql(&url, &sql, &options).map(Self)
        })
    }

    #[staticmethod]
    fn from_arrays(py: Python<'_>, arrays: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Self> {
        let columns =
            arrays.iter().map(|(name, array)| Ok((name.as_str(), from_python::column(array)?)));
        feedline::from_arrays(columns.collect::<PyResult<Vec<_>>>()?).or_raise(py).map(Self)
    }

    /// A dataset whose only field is the row's `index`, for the items of the class `owner`.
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
        let source = feedline_io::from_image_files(files);
        source.and_then(feedline::Dataset::from_source).or_raise(py).map(Self)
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
        feedline::Dataset::mix(&natives(&parts), &from_json(py, options)?).or_raise(py).map(Self)
    }

    /// The samples for which `predicate` returns a true `keep`.
    fn filter(&self, py: Python<'_>, predicate: &Bound<'_, PyAny>) -> PyResult<Self> {
        let predicate = Step::Callable(Arc::new(PythonCallable::new(predicate)?));
        let keep = |sample: &Sample| {
            sample.get("keep").and_then(Value::as_array).is_some_and(|flag| flag.bytes() == [1])
        };
        self.derive(py, move |dataset, progress| {
            dataset.scanner().filter_by(move |data| data.map([predicate.clone()]), keep, &progress)
        })
    }

    fn for_actors(&self, py: Python<'_>) -> PyResult<Self> {
        self.0.sharing().for_actors().or_raise(py).map(Self)
    }

    /// Its local paths, and a hash that another machine's copy must have too.
    fn for_sharing(&self, py: Python<'_>) -> PyResult<(Vec<String>, u64)> {
        self.0.sharing().check_shareable().or_raise(py)?;
        Ok((self.0.sharing().local_paths(), self.0.sharing().consistency_hash()))
    }

    /// The indices that the latest `select` or `filter` selected.
    fn selection<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<u64>> {
        PyArray1::from_slice(py, self.0.metadata().selection())
    }

    /// The name of each growing source's listing.
    fn listings(&self) -> Vec<String> {
        self.0.versions().listings()
    }

    fn as_listed(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Self> {
        self.derive(py, move |dataset, progress| {
            Ok(dataset.versions().as_listed(&names, &progress)?.unwrap_or(dataset))
        })
    }

    /// Each transform is an op's name and JSON parameters, or a callback.
    fn map(&self, py: Python<'_>, transforms: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let convert = |transform: &Bound<'_, PyAny>| match transform.extract::<(String, String)>() {
            Ok((name, params)) => build_op(&name, &params).or_raise(py),
            Err(_) => Ok(Step::Callable(Arc::new(PythonCallable::new(transform)?))),
        };
        let transforms = transforms.iter().map(convert).collect::<PyResult<Vec<_>>>()?;
        self.0.map(transforms).or_raise(py).map(Self)
    }

    /// Each is an op's name and JSON parameters.
    fn with_batch_ops(&self, py: Python<'_>, ops: Vec<(String, String)>) -> PyResult<Self> {
        let ops = ops.iter().map(|(name, params)| build_op(name, params)).collect::<Result<_, _>>();
        ops.and_then(|ops| self.0.batching().with_batch_ops(ops)).or_raise(py).map(Self)
    }

    fn padded(&self, py: Python<'_>, pad: &str) -> PyResult<Self> {
        self.0.batching().padded(from_json(py, pad)?).or_raise(py).map(Self)
    }

    fn collated_by_user(&self, py: Python<'_>) -> PyResult<Self> {
        self.0.batching().collated_by_user().or_raise(py).map(Self)
    }

    fn refuse_rotation(&self, py: Python<'_>, action: &str) -> PyResult<()> {
        self.0.rotation().refuse_rotation(action).or_raise(py)
    }

    fn has_callables(&self) -> bool {
        self.0.pipeline.has_callables()
    }

    fn pack_sequences(&self, py: Python<'_>, length: u64, options: &str) -> PyResult<Self> {
        let mut options: SequenceOptions = from_json(py, options)?;
        self.derive(py, move |dataset, progress| {
            options.progress = progress;
            dataset.pack_sequences(length, &options)
        })
    }

    fn cached_in(&self, py: Python<'_>, cache: &Cache) -> PyResult<Self> {
        self.0.caching().cached_in(cache.0.clone()).or_raise(py).map(Self)
    }

    fn rename(&self, py: Python<'_>, names: Vec<(String, String)>) -> PyResult<Self> {
        let names: Vec<_> = names.iter().map(|(old, new)| (old.as_str(), new.as_str())).collect();
        self.0.rename(&names).or_raise(py).map(Self)
    }

    fn select(&self, py: Python<'_>, indices: PyReadonlyArray1<'_, u64>) -> PyResult<Self> {
        let mut rows = Vec::new();
        let count = indices.as_array().len();
        let no_memory = |_| Error::Resources(format!("select has no memory for {count} indices"));
        rows.try_reserve_exact(count).map_err(no_memory).or_raise(py)?;
        rows.extend(indices.as_array().iter().copied());
        self.derive(py, move |dataset, _| dataset.select(rows))
    }

    fn split(
        &self,
        py: Python<'_>,
        fractions: Vec<f64>,
        seed: u64,
        stratify: Option<Bound<'_, PyAny>>,
        group: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<Self>> {
        let dataset = self.0.clone();
        let mut options = SplitOptions::default();
        options.seed = seed;
        options.stratify = grouping(stratify)?;
        options.group = grouping(group)?;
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
        self.0.metadata().shift_labels()
    }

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
        let storage = storage.into_iter().collect();
        self.derive(py, move |dataset, _| Selection::read(path, &storage)?.apply(&dataset))
    }

    /// The revision of the only source, if that is a packed dataset.
    fn revision(&self) -> Option<u64> {
        let mut sources = self.0.sources();
        sources.next()?.revision.filter(|_| sources.next().is_none())
    }

    fn take_notices(&self) -> Vec<String> {
        self.0.storage().take_notices()
    }

    /// Loads a sample for a seed and an epoch, or else with new random parameters.
    fn sample<'py>(
        &self,
        py: Python<'py>,
        index: u64,
        seed_and_epoch: Option<(u64, u64)>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let load = move |dataset: &feedline::Dataset| match seed_and_epoch {
            Some((seed, epoch)) => dataset.sample(index, seed, epoch),
            None => dataset.at(index),
        };
        // A store that is down keeps a request waiting for minutes.
        let sample = if self.0.storage().is_remote() && !self.0.pipeline.has_callables() {
            let dataset = self.0.clone();
            interruptibly(py, move |_| load(&dataset))?
        } else {
            py.detach(|| load(&self.0)).or_raise(py)?
        };
        Output::numpy(py)?.sample(sample)
    }

    /// Loads a sample whose random parameters derive from `seed` alone.
    fn with_seed<'py>(&self, py: Python<'py>, at: u64, seed: u64) -> PyResult<Bound<'py, PyDict>> {
        Output::numpy(py)?.sample(py.detach(|| self.0.samples().load(at, seed)).or_raise(py)?)
    }

    /// The dataset without its last op, and that op's name and JSON parameters.
    fn without_last_op(&self) -> Option<(Self, &'static str, String)> {
        let (rest, op) = self.0.batching().without_last_op()?;
        Some((Self(rest), op.name(), op.params().to_string()))
    }

    /// The fields as JSON. With `probe`, unknown types are inferred from the first sample.
    fn schema(&self, py: Python<'_>, probe: bool) -> PyResult<String> {
        let mut schema = self.0.schema().clone();
        if probe && schema.open && !self.0.is_empty() {
            schema = Schema::of(&py.detach(|| self.0.sample(0, 0, 0)).or_raise(py)?);
        }
        if probe && schema.fields.iter().any(|field| field.depth == Depth::OfFile) {
            // A bad first sample is for the loader to report.
            let first = py.detach(|| self.0.sample(0, 0, 0)).map(|first| Schema::of(&first));
            let found = first.iter().flat_map(|first| &first.fields);
            for (field, found) in schema.fields.iter_mut().zip(found) {
                if field.depth == Depth::OfFile {
                    field.dtype = found.dtype;
                }
            }
        }
        let fields = schema.fields.iter().map(|field| {
            json!([&*field.name, field.kind, field.dtype, field.shape, field.nullable])
        });
        Ok(fields.collect::<serde_json::Value>().to_string())
    }

    fn has_remote_rows(&self) -> bool {
        let mut files = self.0.schema().home.0.iter();
        self.0.storage().is_remote() || files.any(|files| files.has_remote_rows())
    }

    fn classes(&self) -> Option<&[String]> {
        self.0.classes()
    }

    fn keeps_classes(&self, py: Python<'_>) -> PyResult<bool> {
        py.detach(|| self.0.metadata().keeps_classes()).or_raise(py)
    }

    /// Warnings about what the sources skipped or found unusual.
    fn notes(&self) -> Vec<String> {
        self.0.metadata().notes().collect()
    }

    /// The notes that are about lost data.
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
