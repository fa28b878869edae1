//! The statistics of every field, from one pass over all samples.
//!
//! Each task accumulates its own samples and the results are merged in the tasks' order, so the figures are
//! the same to the last bit for any number of threads.

mod accumulator;
mod moments;
mod report;
mod sizes;

use feedline_core::{Error, Field, Kind, Name, Progress, Result, Sample, Step, Value, ensure};
use feedline_dataset::Dataset;
use feedline_ops::DecodeImage;
use serde::{Deserialize, Serialize};

use self::accumulator::Accumulator;
pub use self::report::{FieldStatistics, Statistics};
pub use self::sizes::Sizes;
use crate::Cluster;
use crate::job::{Id, Job};
use crate::remote::{Handler, JobInputs, TaskSpec};
use crate::samples::{Skipped, probed_schema};

/// The options of [`statistics`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StatisticsOptions {
    /// The fields to describe. By default all.
    pub fields: Option<Vec<String>>,
    /// The channels' axis in arrays of two or more axes, 0 or -1. By default it is guessed.
    pub channel_axis: Option<i8>,
    /// Whether bad samples are counted and left out, instead of failing.
    pub skip_bad: bool,
    /// Counts the samples, and can cancel it.
    pub progress: Progress,
    #[doc(hidden)]
    pub cluster: Cluster,
}

/// What is known of some samples.
#[derive(Default, Serialize, Deserialize)]
pub struct Part {
    samples: u64,
    skipped: Skipped,
    fields: Vec<(String, Accumulator)>,
}

impl Part {
    /// `guess` is where it probably is, since most samples have their fields in one order.
    fn accumulator(&mut self, name: &str, guess: usize) -> &mut Accumulator {
        let is_it = |(own, _): &(String, Accumulator)| own == name;
        let known = self.fields.get(guess).is_some_and(is_it).then_some(guess);
        match known.or_else(|| self.fields.iter().position(is_it)) {
            Some(at) => &mut self.fields[at].1,
            None => &mut self.fields.push_mut((name.into(), Accumulator::default())).1,
        }
    }

    fn merge(&mut self, other: Self) {
        self.samples += other.samples;
        self.skipped.merge(other.skipped);
        for (at, (name, accumulator)) in other.fields.into_iter().enumerate() {
            self.accumulator(&name, at).merge(accumulator);
        }
    }
}

/// A dataset with its images decoded. Those that may be missing are decoded only where they are not.
struct Decoding {
    whole: Dataset,
    optional: Vec<(Name, Dataset)>,
}

impl Decoding {
    fn new(dataset: &Dataset, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let mut images = probed_schema(dataset)?.fields;
        images.retain(|field| field.kind == Kind::EncodedImage && is_wanted(&field.name));
        let (optional, certain): (Vec<_>, Vec<_>) = images.iter().partition(|field| field.nullable);
        let decode = |field: &Field| Step::from(DecodeImage::new().field(field.name.to_string()));
        let alone = |field: &Field| Ok((field.name.clone(), dataset.map([decode(field)])?));
        let whole = dataset.map(certain.into_iter().map(decode))?;
        Ok(Self { whole, optional: optional.into_iter().map(alone).collect::<Result<_>>()? })
    }

    fn sample(&self, index: u64) -> Result<Sample> {
        let mut sample = self.whole.sample(index, 0, 0)?;
        for (name, dataset) in &self.optional {
            if let Some(Value::Bytes(_)) = sample.get(name) {
                let decoded =
                    dataset.sample(index, 0, 0)?.into_iter().filter(|(own, _)| own == name);
                decoded.for_each(|(name, pixels)| sample.set(name, pixels));
            }
        }
        Ok(sample)
    }
}

/// What every task is to do.
#[derive(Clone, Serialize, Deserialize)]
pub struct StatisticsSpec {
    fields: Option<Vec<String>>,
    channel_axis: Option<i8>,
    skips_bad: bool,
}

impl StatisticsSpec {
    fn is_wanted(&self, name: &str) -> bool {
        self.fields.as_ref().is_none_or(|all| all.iter().any(|own| own == name))
    }

    fn accumulate(&self, job: &Job, decoding: &Decoding, indices: &[u64]) -> Result<Part> {
        let schema = decoding.whole.schema();
        let mut part = Part::default();
        for &index in indices {
            job.advance(1)?;
            let Some(sample) = part.skipped.tolerate(decoding.sample(index), self.skips_bad)?
            else {
                continue;
            };
            part.samples += 1;
            for (at, (name, value)) in
                sample.iter().filter(|(name, _)| self.is_wanted(name)).enumerate()
            {
                let field = schema.fields.get(at).filter(|field| *field.name == **name);
                let field = field.or_else(|| Some(&schema.fields[schema.position(name)?]));
                part.accumulator(name, at).add(value, field, self.channel_axis);
            }
        }
        Ok(part)
    }
}

impl TaskSpec for StatisticsSpec {
    const NAME: &'static str = "statistics";
    type Task = Vec<u64>;
    type Output = Part;

    fn prepare(self, inputs: &JobInputs) -> Result<Handler<Self::Task, Self::Output>> {
        let decoding = Decoding::new(inputs.dataset(0)?, |name| self.is_wanted(name))?;
        Ok(Box::new(move |indices, job| {
            let _pins = decoding.whole.storage().pin_each(indices.iter().copied());
            self.accumulate(job, &decoding, &indices)
        }))
    }
}

/// Reads every sample once, with the random parameters of seed 0 and epoch 0. Encoded images are decoded.
///
/// If it is interrupted, the same call resumes it.
pub fn statistics(dataset: &Dataset, options: &StatisticsOptions) -> Result<Statistics> {
    dataset.scanner().check_memory("statistics", 0)?;
    let StatisticsOptions { channel_axis, skip_bad, .. } = *options;
    let spec = StatisticsSpec { fields: options.fields.clone(), channel_axis, skips_bad: skip_bad };
    let unknown = |has: &dyn Fn(&str) -> bool| {
        let missing = options.fields.iter().flatten().find(|name| !has(name));
        let problem =
            |name| format!("statistics: there is no field {name:?} in {}", dataset.schema());
        missing.map_or(Ok(()), |name| Err(Error::Argument(problem(name))))
    };
    unknown(&|name| dataset.schema().open || dataset.schema().position(name).is_some())?;
    let decoding = Decoding::new(dataset, |name| spec.is_wanted(name))?;
    let decoded = &decoding.whole;
    let mut whole = Part::default();
    ensure(matches!(channel_axis, None | Some(0 | -1)), || "channel_axis must be 0 or -1".into())?;
    let settings = ("statistics", &options.fields, options.channel_axis, options.skip_bad);
    let id = Id::new(decoded.scanner().results_version(&options.progress)?, settings);
    let mut job = Job::in_cache(id, &options.progress)?;
    job.cluster = options.cluster.clone();
    let remote = job.remote(|| spec.clone())?;
    let task = |_, indices: &[u64]| match &remote {
        Some(remote) => remote.run(&indices.into(), indices.len() as u64),
        None => spec.accumulate(&job, &decoding, indices),
    };
    job.scan("reading", decoded, task, |part| whole.merge(part))?;
    job.finish();
    unknown(&|name| whole.samples == 0 || whole.fields.iter().any(|(own, _)| own == name))?;
    let fields =
        whole.fields.into_iter().map(|(name, accumulator)| accumulator.report(name, whole.samples));
    Ok(Statistics {
        version: report::VERSION,
        samples: whole.samples,
        skipped: whole.skipped.count,
        reasons: whole.skipped.reasons,
        fields: fields.collect(),
    })
}
