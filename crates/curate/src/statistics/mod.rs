//! The statistics of every field, from one pass over all samples.
//!
//! Each task tallies its own samples and the tallies are merged in the tasks' order, so the figures are
//! the same to the last bit for any number of threads.

mod moments;
mod report;
mod sizes;
mod tally;

use feedline_core::{Error, Field, Kind, Name, Progress, Result, Sample, Step, Value};
use feedline_dataset::Dataset;
use feedline_ops::DecodeImage;
use serde::{Deserialize, Serialize};

use self::tally::Tally;
use crate::errand::{Elsewhere, Errand, Site};
use crate::job::{Id, Job};
use crate::samples::{Skipped, probed_schema};

pub use self::report::{FieldStatistics, Statistics};
pub use self::sizes::Sizes;

/// What [`statistics`] is to do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StatisticsOptions {
    /// The fields to describe. By default all.
    pub fields: Option<Vec<String>>,
    /// The channels' axis in arrays of two or more axes, 0 or -1. By default it is guessed.
    pub channel_axis: Option<i8>,
    /// Whether bad samples are counted and left out, instead of ending the pass.
    pub skip_bad: bool,
    /// Counts the samples, and can end the pass.
    pub progress: Progress,
    #[doc(hidden)]
    pub elsewhere: Elsewhere,
}

/// What is known of some samples.
#[derive(Default, Serialize, Deserialize)]
pub struct Part {
    samples: u64,
    skipped: Skipped,
    fields: Vec<(String, Tally)>,
}

impl Part {
    /// `hint` is where it probably is, since most samples have their fields in one order.
    fn tally(&mut self, name: &str, hint: usize) -> &mut Tally {
        let is_it = |(own, _): &(String, Tally)| own == name;
        let known = self.fields.get(hint).is_some_and(is_it).then_some(hint);
        match known.or_else(|| self.fields.iter().position(is_it)) {
            Some(at) => &mut self.fields[at].1,
            None => &mut self.fields.push_mut((name.into(), Tally::default())).1,
        }
    }

    fn merge(&mut self, other: Self) {
        self.samples += other.samples;
        self.skipped.merge(other.skipped);
        for (at, (name, tally)) in other.fields.into_iter().enumerate() {
            self.tally(&name, at).merge(tally);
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
        Ok(Self {
            whole: dataset.map(certain.into_iter().map(decode))?,
            optional: optional.into_iter().map(alone).collect::<Result<_>>()?,
        })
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
pub struct Tallying {
    fields: Option<Vec<String>>,
    channel_axis: Option<i8>,
    skips_bad: bool,
}

impl Tallying {
    fn is_wanted(&self, name: &str) -> bool {
        self.fields.as_ref().is_none_or(|all| all.iter().any(|own| own == name))
    }

    fn tally(&self, job: &Job, decoding: &Decoding, indices: &[u64]) -> Result<Part> {
        let schema = decoding.whole.schema();
        let mut part = Part::default();
        for &index in indices {
            job.step(1)?;
            let Some(sample) = part.skipped.sift(decoding.sample(index), self.skips_bad)? else {
                continue;
            };
            part.samples += 1;
            for (at, (name, value)) in
                sample.iter().filter(|(name, _)| self.is_wanted(name)).enumerate()
            {
                let field = schema.fields.get(at).filter(|field| *field.name == **name);
                let field = field.or_else(|| Some(&schema.fields[schema.position(name)?]));
                part.tally(name, at).add(value, field, self.channel_axis);
            }
        }
        Ok(part)
    }
}

impl Errand for Tallying {
    const NAME: &'static str = "tally";
    type Task = Vec<u64>;
    type Output = Part;

    fn prepare(
        self,
        site: &Site,
    ) -> Result<impl Fn(Vec<u64>, &Job) -> Result<Part> + Send + Sync + 'static> {
        let decoding = Decoding::new(site.dataset(0)?, |name| self.is_wanted(name))?;
        Ok(move |indices: Vec<u64>, job: &Job| {
            let _held = decoding.whole.pin_each(indices.iter().copied());
            self.tally(job, &decoding, &indices)
        })
    }
}

/// Reads every sample once, with the draws of seed 0 and epoch 0. Encoded images are decoded.
///
/// If it is interrupted, the same call goes on where it was.
pub fn statistics(dataset: &Dataset, options: &StatisticsOptions) -> Result<Statistics> {
    dataset.check_pass("statistics", 0)?;
    let tallying = Tallying {
        fields: options.fields.clone(),
        channel_axis: options.channel_axis,
        skips_bad: options.skip_bad,
    };
    let unknown = |has: &dyn Fn(&str) -> bool| match options
        .fields
        .iter()
        .flatten()
        .find(|name| !has(name))
    {
        Some(name) => Err(Error::Argument(format!(
            "statistics: there is no field {name:?} in {}",
            dataset.schema()
        ))),
        None => Ok(()),
    };
    unknown(&|name| dataset.schema().open || dataset.schema().position(name).is_some())?;
    let decoding = Decoding::new(dataset, |name| tallying.is_wanted(name))?;
    let decoded = &decoding.whole;
    let mut whole = Part::default();
    if !matches!(options.channel_axis, None | Some(0 | -1)) {
        return Err(Error::Argument("channel_axis must be 0 or -1".into()));
    }
    let id = Id::new(
        decoded.results_version(&options.progress)?,
        ("statistics", &options.fields, options.channel_axis, options.skip_bad),
    );
    let mut job = Job::in_cache(id, &options.progress)?;
    job.elsewhere = options.elsewhere.clone();
    let courier = job.courier(|| tallying.clone())?;
    let task = |_, indices: &[u64]| match &courier {
        Some(courier) => courier.run(&indices.into(), indices.len() as u64),
        None => tallying.tally(&job, &decoding, indices),
    };
    job.scan("reading", decoded, task, |part| whole.merge(part))?;
    job.finish();
    unknown(&|name| whole.samples == 0 || whole.fields.iter().any(|(own, _)| own == name))?;
    let fields = whole.fields.into_iter().map(|(name, tally)| tally.report(name, whole.samples));
    Ok(Statistics {
        version: report::VERSION,
        samples: whole.samples,
        skipped: whole.skipped.count,
        reasons: whole.skipped.reasons,
        fields: fields.collect(),
    })
}
