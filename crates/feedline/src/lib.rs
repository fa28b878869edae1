//! A training-data loader: every sample once, deterministic, resumable, and fast.
//!
//! ```no_run
//! use feedline::{Loader, LoaderOptions, recipes};
//!
//! let data = feedline::open("imagenet/train")?.map(recipes::imagenet_train(224))?;
//! let mut options = LoaderOptions::new(256);
//! options.shuffle = true.into();
//! let mut loader = Loader::new(&data, &options)?;
//! for batch in &mut loader {
//!     let batch = batch?;
//!     let pixels: &[f32] = batch.array("image").and_then(|image| image.as_slice()).unwrap();
//!     println!("{} samples, {} numbers", batch.rows(), pixels.len());
//! }
//! # Ok::<(), feedline::Error>(())
//! ```
//!
//! To read from somewhere new, implement [`Source`] and pass it to [`Dataset::from_source`]. To add a
//! native transform, implement [`ops::FieldOp`]. `examples/extension` in the repository does both.

#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod cli;
mod opening;

use std::path::Path;
use std::sync::Arc;

pub use feedline_cache::{CacheOptions, CacheStats, TierStats};
pub use feedline_core::{
    Array, Buffer, Call, Cause, DType, Element, Error, Fault, Field, Fingerprint, Kind, Name,
    Progress, ProgressStage, Result, Sample, SampleError, Schema, Scratch, Source, Step, Summary,
    Value,
};
pub use feedline_curate::{
    Damage, DedupMethod, DedupOptions, DedupReport, FieldStatistics, GcOptions, GcReport,
    PackOptions, PackReport, ReshardOptions, ReshardReport, Selection, Sizes, Skew, Statistics,
    StatisticsOptions, VerifyOptions, VerifyReport, dedup, gc, pack, reshard, statistics, verify,
};
pub use feedline_dataset::{
    Batch, Dataset, Exhausted, Grouping, MixOptions, Pad, SequenceOptions, Side, SplitOptions,
    Values,
};
pub use feedline_engine::{Batches, BlockShuffle, Buckets, Budget, Loader, LoaderOptions, Shuffle};
pub use feedline_io::packed::{Compression, Partitioning, ShardFormat};
pub use feedline_io::{
    Column, CsvHeader, CsvOptions, Format, Mirror, OpenOptions, SqlOptions, StorageOptions, Watch,
};
pub use feedline_ops::recipes;
pub use feedline_plan::{Last, SequenceMethod, State};
pub use feedline_report::{
    Bottleneck, Diagnosis, IoStats, MachineStats, MemoryStats, QueueStats, Recommendation,
    ShardStats, SlowSampleStats, SlowStats, StageStats, Stats, Straggler, TransferStats,
    TuningStats,
};
pub use feedline_scheduler::OnError;
pub use feedline_telemetry::{GpuStats, Percentiles, StageKind};

/// Native ops. Each converts into a [`Step`] with `.into()`. Implement [`FieldOp`](ops::FieldOp) to
/// add your own.
pub mod ops {
    pub use feedline_core::seed::Rng;
    pub use feedline_ops::FieldOp;
    pub use feedline_ops::public::*;
    pub use feedline_ops::registry::register;
}

/// Opens the data at `path`: a file, a folder, a glob, a brace range, or the URL of one.
pub fn open(path: impl AsRef<Path>) -> Result<Dataset> {
    open_with(path, &OpenOptions::default())
}

/// Opens the data at `path`, with `options` for its format and its storage.
///
/// ```no_run
/// let mut options = feedline::OpenOptions::default();
/// options.columns = Some(vec!["text".into()]);
/// let data = feedline::open_with("s3://bucket/train-*.parquet", &options)?;
/// # Ok::<(), feedline::Error>(())
/// ```
pub fn open_with(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Dataset> {
    open_all(&[path], options)
}

/// Opens the data at all `paths` as one dataset, in their order.
pub fn open_all(paths: &[impl AsRef<Path>], options: &OpenOptions) -> Result<Dataset> {
    let paths: Vec<_> = paths.iter().map(|path| path.as_ref().to_owned()).collect();
    let mut options = options.clone();
    options.align = Some(feedline_ops::align_annotations);
    let parts = feedline_io::open(&paths, &options)?
        .into_iter()
        .map(|part| opening::dataset(part, &options.progress));
    match &parts.collect::<Result<Vec<_>>>()?[..] {
        [only] => Ok(only.clone()),
        several => Dataset::concat(several),
    }
}

/// A consistent snapshot of the rows of `query`, from the PostgreSQL server at `url`.
///
/// ```no_run
/// let query = "SELECT id, text FROM reviews";
/// let data = feedline::from_sql("postgresql://localhost/shop", query, &Default::default())?;
/// # Ok::<(), feedline::Error>(())
/// ```
pub fn from_sql(url: &str, query: &str, options: &SqlOptions) -> Result<Dataset> {
    Dataset::from_source(feedline_io::from_sql(url, query, options)?)
}

/// A dataset of named columns of equal length.
///
/// ```
/// use feedline::Array;
///
/// let points = Array::from_vec(vec![0.0f32; 20], &[10, 2])?;
/// let data = feedline::from_arrays([("point", points.into())])?;
/// assert_eq!(data.len(), 10);
/// # Ok::<(), feedline::Error>(())
/// ```
pub fn from_arrays<'a>(columns: impl IntoIterator<Item = (&'a str, Column)>) -> Result<Dataset> {
    let columns = columns.into_iter().map(|(name, column)| (name.into(), column)).collect();
    Dataset::from_source(feedline_io::from_columns(columns)?)
}

struct Function<F> {
    name: String,
    /// Only a pure function has one.
    version: Option<String>,
    function: F,
}

impl<F: Fn(Sample, Call) -> Result<Sample, Fault> + Send + Sync> feedline_core::Callable
    for Function<F>
{
    fn name(&self) -> &str {
        &self.name
    }

    fn call(&self, sample: Sample, call: Call) -> Result<Sample, Fault> {
        (self.function)(sample, call)
    }

    fn is_random(&self) -> bool {
        self.version.is_none()
    }

    fn identity(&self) -> Option<String> {
        self.version.clone()
    }
}

/// A transform that runs `function` on each sample, on the worker threads. Reports call it `name`.
///
/// For deterministic batches, take all randomness from [`Call::seed`].
///
/// ```
/// use feedline::{Value, ops::Rng};
///
/// let coin = feedline::step_fn("coin", |mut sample, call| {
///     sample.set("heads", Value::scalar(Rng::new(call.seed).below(2) as i64)?);
///     Ok(sample)
/// });
/// ```
pub fn step_fn<F>(name: &str, function: F) -> Step
where
    F: Fn(Sample, Call) -> Result<Sample, Fault> + Send + Sync + 'static,
{
    Step::Callable(Arc::new(Function { name: name.into(), version: None, function }))
}

/// A transform whose `function` depends only on its sample, so that its results can be cached.
///
/// Caches identify it by `name` and `version`. Change one of them whenever its results change.
///
/// ```
/// let tag = feedline::pure_fn("tag", "1", |mut sample| {
///     sample.set("split", feedline::Value::Text("train".into()));
///     Ok(sample)
/// });
/// ```
pub fn pure_fn<F>(name: &str, version: &str, function: F) -> Step
where
    F: Fn(Sample) -> Result<Sample, Fault> + Send + Sync + 'static,
{
    let function = move |sample, _| function(sample);
    Step::Callable(Arc::new(Function {
        name: name.into(),
        version: Some(version.into()),
        function,
    }))
}
