//! The immutable, lazy [`Dataset`], with the methods that users call. The others are in [`views`].

mod batching;
mod blend;
mod cache;
mod classes;
mod documents;
mod epochs;
mod file_paths;
mod growth;
mod index;
mod lengths;
mod memory;
mod metadata;
mod mix;
mod pages;
mod prepared;
mod samples;
mod scan;
mod scan_partitions;
mod sequences;
mod sharing;
mod split;
mod storage;
mod tokens;
mod views;
mod zip;

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use feedline_cache::Cache;
use feedline_core::seed::{Purpose, combine, derive};
use feedline_core::{
    Error, Fingerprint, Name, Progress, Result, Sample, Schema, Source, Step, Summary, ensure,
};

use self::batching::is_for_batches;
pub use self::blend::{Exhausted, MixOptions};
pub use self::cache::new_cache;
use self::growth::Origin;
use self::index::Index;
use self::memory::require_memory;
pub use self::sequences::SequenceOptions;
pub use self::split::{Grouping, SplitOptions};
use crate::batch::Finishing;
use crate::pipeline::{Branch, Edit, Located, Pipeline};

const MAX_LEN: u64 = 1 << 62;
/// The peak memory for each index of a selection that is not in order.
const COUNTING_REPEATS_BYTES: u64 = 64;

/// Samples by index. A dataset never changes, reads nothing until asked, and is cheap to clone.
///
/// Methods such as [`map`](Self::map) and [`select`](Self::select) return a new dataset.
///
/// ```
/// use feedline::{Array, Dataset, Value};
///
/// let labels = Array::from_vec((0..10).collect::<Vec<i64>>(), &[10])?;
/// let data = feedline::from_arrays([("y", labels.into())])?.rename(&[("y", "label")])?;
/// let ends = Dataset::concat(&[data.select(0..2)?, data.select([9])?])?;
/// assert_eq!(ends.len(), 3);
/// assert_eq!(ends.schema().to_string(), "{label: int64}");
///
/// let last = ends.at(2)?;
/// let label = last.get("label").and_then(Value::as_array).unwrap();
/// assert_eq!(label.as_slice(), Some(&[9i64][..]));
/// # Ok::<(), feedline::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Dataset({} samples of {})", self.len(), self.schema())]
pub struct Dataset {
    index: Arc<Index>,
    fingerprint: Fingerprint,
    /// How many splits it has gone through. Each uses a new hash, or a part could not be split
    /// again.
    splits: u64,
    /// How to rebuild it, if one of its sources grows.
    origin: Option<Arc<Origin>>,
    /// Its sources and transforms, compiled.
    #[doc(hidden)]
    pub pipeline: Arc<Pipeline>,
    /// Those of its pipeline, and of the parts of a zip.
    caches: Vec<Arc<Cache>>,
    /// What a loader does to its batches.
    #[doc(hidden)]
    pub finishing: Arc<Finishing>,
}

impl Dataset {
    /// All rows of `source`, in order.
    pub fn from_source(source: Arc<dyn Source>) -> Result<Self> {
        let branch =
            Branch { source: source.clone(), edits: Vec::new(), auto: None, is_for_actors: false };
        Ok(Self {
            index: within_limit(Index::source(source.rows()))?,
            fingerprint: source.fingerprint(),
            splits: source.capabilities().keys.map_or(0, |keys| keys.splits()),
            origin: source.growth().map(|_| Arc::new(Origin::Source(source.clone()))),
            pipeline: Arc::new(Pipeline::compile(vec![branch])?),
            caches: Vec::new(),
            finishing: Arc::default(),
        })
    }

    /// The samples of all `parts`, one part after another.
    ///
    /// Fails if there are no parts, or if their fields differ in name or type.
    pub fn concat(parts: &[Dataset]) -> Result<Self> {
        Self::refuse_followed(parts, "concat")?;
        Self::derived(parts, &Progress::default(), |parts, _| Self::joined(parts))
    }

    fn joined(parts: &[Dataset]) -> Result<Self> {
        let fingerprints = parts.iter().map(|part| part.fingerprint);
        let Some(fingerprint) = fingerprints.reduce(Fingerprint::then) else {
            return Err(Error::Argument("concat needs at least one dataset".into()));
        };
        Self::refuse_mixed_labels(parts)?;
        let indices = parts.iter().map(|part| (part.index.clone(), part.pipeline.programs.len()));
        let branches = parts.iter().flat_map(|part| part.pipeline.branches()).cloned().collect();
        let pipeline = Arc::new(Pipeline::compile(branches)?);
        let has_others = |part: &&Dataset| !part.finishing.has_ops_of(&parts[0].finishing);
        if let Some(odd) = parts.iter().find(has_others) {
            odd.finishing.refuse("concat and mix")?;
            parts[0].finishing.refuse("concat and mix")?;
        }
        let splits = parts.iter().map(|part| part.splits).max().unwrap_or(0);
        Ok(Self {
            index: within_limit(Index::concat(indices))?,
            fingerprint,
            splits,
            origin: None,
            pipeline,
            caches: Self::caches_of(parts),
            finishing: parts[0].finishing.clone(),
        })
    }

    /// The dataset with the transforms in `steps` applied to every sample, in order.
    ///
    /// Each is a native op, or a function from `step_fn` or `pure_fn`. Ops on batches must come
    /// last. Only a loader applies those, so [`at`](Self::at) and [`sample`](Self::sample) leave
    /// them out.
    ///
    /// Fails at once if an op's parameters are wrong, or if it cannot follow the transforms before
    /// it.
    ///
    /// ```
    /// use feedline::{Array, ops};
    ///
    /// let images = Array::from_vec(vec![0u8; 2 * 8 * 8 * 3], &[2, 8, 8, 3])?;
    /// let data = feedline::from_arrays([("image", images.into())])?;
    /// let cropped = data.map([ops::CenterCrop::new(4).into()])?;
    /// assert_eq!(cropped.schema().to_string(), "{image: uint8[4, 4, 3]}");
    /// # Ok::<(), feedline::Error>(())
    /// ```
    pub fn map(&self, steps: impl IntoIterator<Item = Step>) -> Result<Self> {
        let mut transforms: Vec<Step> = steps.into_iter().collect();
        for transform in &transforms {
            if let Step::Op(op) = transform {
                op.check()?;
            }
        }
        let for_samples = transforms.iter().take_while(|own| !is_for_batches(own)).count();
        let for_batches = transforms.split_off(for_samples);
        let mapped = self.with_stages(transforms.into_iter().map(Edit::Step).collect())?;
        mapped.batching().with_batch_ops(for_batches)
    }

    /// The dataset with fields renamed. `names` has (old, new) pairs, which all apply at the same
    /// time.
    pub fn rename(&self, names: &[(&str, &str)]) -> Result<Self> {
        let names = names.iter().map(|&(old, new)| (Name::from(old), Name::from(new))).collect();
        self.with_stages(vec![Edit::Rename(names)])
    }

    fn with_stages(&self, edits: Vec<Edit>) -> Result<Self> {
        match edits.first() {
            Some(Edit::Step(transform)) => self.finishing.refuse(transform.name())?,
            Some(_) => self.finishing.refuse("rename")?,
            None => {}
        }
        self.derive_with(move |data| {
            let mut branches: Vec<Branch> = data.pipeline.branches().cloned().collect();
            for branch in &mut branches {
                branch.edits.extend_from_slice(&edits);
                branch.defer_reading();
            }
            Ok(Self { pipeline: Arc::new(Pipeline::compile(branches)?), ..data.clone() })
        })
    }

    /// The samples at `indices`, in that order. A repeated sample gets its own random parameters.
    ///
    /// A selection does not grow with its source, and has the same samples of a mix in every epoch.
    /// Fails if an index is out of range.
    pub fn select(&self, indices: impl IntoIterator<Item = u64>) -> Result<Self> {
        let indices = indices.into_iter();
        require_memory("select", indices.size_hint().0 as u64, size_of::<u64>() as u64)?;
        let rows: Vec<u64> = indices.collect();
        if !rows.is_sorted_by(|a, b| a < b) {
            require_memory("select", rows.len() as u64, COUNTING_REPEATS_BYTES)?;
        }
        rows.iter().try_for_each(|&index| self.check_index(index))?;
        let start = combine(self.fingerprint.selection, self.len());
        let selection = rows.iter().fold(start, |hash, &row| combine(hash, row));
        Ok(Self {
            index: Arc::new(Index::select(self.index.clone(), rows)),
            fingerprint: Fingerprint { selection, ..self.fingerprint },
            origin: None,
            ..self.clone()
        })
    }

    /// The samples at `indices`, which must be in range, for reading them and nothing else.
    fn range(&self, indices: Range<u64>) -> Self {
        let index = match indices.start {
            0 => self.index.clone(),
            _ => Arc::new(Index::select(self.index.clone(), indices.collect())),
        };
        Self { index, origin: None, finishing: Arc::default(), ..self.clone() }
    }

    /// The number of samples.
    pub fn len(&self) -> u64 {
        self.index.len
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The fields of every sample, as far as they are known without running a callable.
    pub fn schema(&self) -> &Schema {
        &self.pipeline.schema
    }

    /// The name of each class by its label, if the sources have classes and agree on them.
    pub fn classes(&self) -> Option<&[String]> {
        let mut each = self.each_source().map(|source| {
            let fields = &source.schema().fields;
            fields[classes::label_field(fields)?].classes.as_deref()
        });
        let first = each.next()??;
        each.all(|classes| classes == Some(first)).then_some(first)
    }

    /// A description of each of its sources.
    pub fn sources(&self) -> impl Iterator<Item = &Summary> {
        self.each_source().map(Source::summary)
    }

    /// The key of the sample at `index`: a name that survives moving the data, such as a relative
    /// path or a row number.
    pub fn key(&self, index: u64) -> Result<String> {
        self.key_in_epoch(index, 0)
    }

    /// The key of the sample at `index` in `epoch`. Only a mix that uses part of a source has
    /// other samples in later epochs.
    pub fn key_in_epoch(&self, index: u64, epoch: u64) -> Result<String> {
        self.check_index(index)?;
        let (source, row) = self.source_row(self.rotation().first_index(epoch) + index);
        source.try_key(row)
    }

    /// The index of the first sample that has `key`. A packed dataset looks it up in its index; any
    /// other scans its keys.
    pub fn find(&self, key: &str) -> Result<Option<u64>> {
        for (branch, source) in self.each_source().enumerate() {
            let index = source.find(key)?.and_then(|row| self.index.position(branch, row));
            if index.is_some() {
                return Ok(index);
            }
        }
        Ok(None)
    }

    /// Loads the sample at `index`, with fresh random parameters.
    pub fn at(&self, index: u64) -> Result<Sample> {
        // A forked child inherits the hasher's keys, so they are not enough.
        let seed = RandomState::new().hash_one((SystemTime::now(), std::process::id()));
        self.sample(index, seed, 0)
    }

    /// Loads the sample at `index` exactly as a loader with `seed` would in `epoch`.
    pub fn sample(&self, index: u64, seed: u64, epoch: u64) -> Result<Sample> {
        self.check_index(index)?;
        let rng_root = derive(Purpose::Augmentation, seed, epoch);
        self.load(self.rotation().first_index(epoch) + index, rng_root)
    }

    /// What a checkpoint recognises the dataset by.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    /// The branch and the row of the sample at `index`.
    #[inline]
    #[doc(hidden)]
    pub fn locate(&self, index: u64) -> Located {
        self.index.locate(index)
    }

    fn source_row(&self, index: u64) -> (&dyn Source, u64) {
        let at = self.locate(index);
        (self.pipeline.source(at), at.row)
    }

    /// A hash of the length and the fingerprint.
    fn rows_hash(&self) -> u64 {
        let Fingerprint { keys, sizes, selection } = self.fingerprint;
        [keys, sizes, selection].into_iter().fold(self.len(), combine)
    }

    fn check_index(&self, index: u64) -> Result<()> {
        let len = self.len();
        ensure(index < len, || format!("index {index} is out of range for {len} samples"))
    }
}

fn within_limit(index: Index) -> Result<Arc<Index>> {
    ensure(index.len <= MAX_LEN, || "a dataset cannot have over 2^62 samples".into())?;
    Ok(Arc::new(index))
}
