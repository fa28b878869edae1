//! The immutable, lazy dataset.

mod cache;
mod classes;
mod documents;
mod file_paths;
mod finishing;
mod growth;
mod index;
mod layout;
mod lengths;
mod memory;
mod mix;
mod pages;
#[doc(hidden)]
mod portions;
mod prepared;
mod rotation;
mod scan;
mod sequences;
mod split;
mod tokens;
mod zip;

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::time::SystemTime;

use feedline_cache::Cache;
use feedline_core::seed::{Purpose, combine, derive};
use feedline_core::{
    ArrayView, Context, DType, Error, Fault, Fingerprint, Name, Op, Progress, Result, Sample,
    SampleError, Schema, Source, Step, Summary,
};

pub use self::cache::new_cache;
use self::finishing::is_for_batches;
use self::growth::Origin;
use self::index::Index;
pub(crate) use self::index::Located;
use self::memory::check_room;
pub use self::mix::{Exhausted, MixOptions};
pub use self::portions::{Portions, Storage};
pub use self::sequences::SequenceOptions;
pub use self::split::{Grouping, SplitOptions};
use crate::batch::Finishing;
use crate::pipeline::{Branch, Edit, Pipeline, Row};

const LONGEST: u64 = 1 << 62;
/// The peak memory for each index of a selection that is not in order.
const COUNTING_REPEATS_BYTES: u64 = 64;

/// Samples by index. A dataset never changes, reads nothing until asked, and is cheap to clone.
#[derive(Clone)]
pub struct Dataset {
    index: Arc<Index>,
    fingerprint: Fingerprint,
    /// How many splits it has come through. Each hashes afresh, or a part could not be split again.
    splits: u64,
    /// How to make it again, if a source of it grows.
    origin: Option<Arc<Origin>>,
    pub(crate) pipeline: Arc<Pipeline>,
    /// Those of its pipeline, and of the parts of a zip.
    caches: Vec<Arc<Cache>>,
    /// What a loader does to its batches.
    pub(crate) finishing: Arc<Finishing>,
}

impl Dataset {
    #[doc(hidden)]
    pub fn from_source(source: Arc<dyn Source>) -> Result<Self> {
        Ok(Self {
            index: within_limit(Index::source(source.rows()))?,
            fingerprint: source.fingerprint(),
            splits: source.splits(),
            origin: source.growth().map(|_| Arc::new(Origin::Source(source.clone()))),
            pipeline: Arc::new(Pipeline::compile(vec![Branch {
                source,
                edits: Vec::new(),
                auto: None,
                travels: false,
            }])?),
            caches: Vec::new(),
            finishing: Arc::default(),
        })
    }

    /// The samples of each dataset after those of the one before. Their fields must agree.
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
            odd.finishing
                .refuse("concat and mix")
                .and(parts[0].finishing.refuse("concat and mix"))?;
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

    /// The dataset with `steps` applied to every sample, in order.
    ///
    /// Ops on batches must come last. A loader applies them, and single samples are without them.
    ///
    /// Fails at once if an op's parameters are wrong or it cannot follow the steps before it.
    pub fn map(&self, steps: impl IntoIterator<Item = Step>) -> Result<Self> {
        let mut steps: Vec<Step> = steps.into_iter().collect();
        for step in &steps {
            if let Step::Op(op) = step {
                op.check()?;
            }
        }
        let for_samples = steps.iter().take_while(|step| !is_for_batches(step)).count();
        let for_batches = steps.split_off(for_samples);
        self.edited(steps.into_iter().map(Edit::Step).collect())?.with_batch_ops(for_batches)
    }

    /// The dataset with fields renamed, given as (old, new). All are renamed at the same time.
    pub fn rename(&self, names: &[(&str, &str)]) -> Result<Self> {
        let names = names.iter().map(|&(old, new)| (Name::from(old), Name::from(new))).collect();
        self.edited(vec![Edit::Rename(names)])
    }

    fn edited(&self, edits: Vec<Edit>) -> Result<Self> {
        match edits.first() {
            Some(Edit::Step(step)) => self.finishing.refuse(step.name())?,
            Some(_) => self.finishing.refuse("rename")?,
            None => {}
        }
        Self::derived(slice::from_ref(self), &Progress::default(), move |parts, _| {
            let mut branches: Vec<Branch> = parts[0].pipeline.branches().cloned().collect();
            for branch in &mut branches {
                branch.edits.extend_from_slice(&edits);
                branch.defer_reading();
            }
            Ok(Self { pipeline: Arc::new(Pipeline::compile(branches)?), ..parts[0].clone() })
        })
    }

    /// The same samples, which actors make up to their widening steps. An automatic cache comes after this.
    #[doc(hidden)]
    pub fn for_travel(&self) -> Result<Self> {
        self.check_shareable()?;
        let branches = self.pipeline.branches().map(|own| Branch { travels: true, ..own.clone() });
        Ok(Self { pipeline: Arc::new(Pipeline::compile(branches.collect())?), ..self.clone() })
    }

    /// The dataset without its last step, and that step, if it is the same op in every part.
    #[doc(hidden)]
    pub fn without_last_op(&self) -> Option<(Self, Arc<dyn Op>)> {
        let (rest, op) = self.split_off_op().filter(|_| self.finishing.is_empty())?;
        let again = |parts: &[Dataset], _: &Progress| {
            let rest = parts[0].split_off_op().map(|(rest, _)| rest);
            rest.ok_or_else(|| Error::Source("the steps no longer fit the data".into()))
        };
        Some((rest.made_from(slice::from_ref(self), Arc::new(again)), op))
    }

    fn split_off_op(&self) -> Option<(Self, Arc<dyn Op>)> {
        let mut branches: Vec<Branch> = self.pipeline.branches().cloned().collect();
        let ops = branches.iter_mut().map(|branch| match branch.edits.pop()? {
            Edit::Step(Step::Op(op)) => Some(op),
            _ => None,
        });
        let mut ops = ops.collect::<Option<Vec<_>>>()?;
        let last = ops.pop()?;
        if ops.iter().any(|op| (op.name(), op.params()) != (last.name(), last.params())) {
            return None;
        }
        let pipeline = Arc::new(Pipeline::compile(branches).ok()?);
        let mut rest = Self { pipeline, ..self.clone() };
        Arc::make_mut(&mut rest.finishing).has_device_ops |= last.widens();
        Some((rest, last))
    }

    /// The samples at `indices`, in that order. A repeated sample gets its own random draws.
    ///
    /// A selection does not grow with its source, and has the same samples of a mix in every epoch.
    pub fn select(&self, indices: impl IntoIterator<Item = u64>) -> Result<Self> {
        let indices = indices.into_iter();
        check_room("select", indices.size_hint().0 as u64, size_of::<u64>() as u64)?;
        let rows: Vec<u64> = indices.collect();
        if !rows.is_sorted_by(|a, b| a < b) {
            check_room("select", rows.len() as u64, COUNTING_REPEATS_BYTES)?;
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

    /// The indices that the latest `select` or `filter` took, unless others were joined since.
    #[doc(hidden)]
    pub fn selection(&self) -> &[u64] {
        self.index.selection()
    }

    #[doc(hidden)]
    pub fn has_callables(&self) -> bool {
        self.pipeline.first_callable().is_some()
    }

    /// The number of samples.
    pub fn len(&self) -> u64 {
        self.index.len()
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
        let mut each = self.pipeline.branches().map(|branch| {
            let fields = &branch.source.schema().fields;
            fields[classes::label_field(fields)?].classes.as_deref()
        });
        let first = each.next()??;
        each.all(|classes| classes == Some(first)).then_some(first)
    }

    /// How many samples have each value of `field`, if that is a stored column of int64 scalars.
    #[doc(hidden)]
    pub fn label_counts(&self, field: &str) -> Option<BTreeMap<i64, u64>> {
        let mut counts = BTreeMap::new();
        for index in 0..self.len() {
            let column = self.listed(index, field)?;
            let bytes = column.bytes.try_into().ok();
            let label = i64::from_ne_bytes(bytes.filter(|_| column.dtype == DType::I64)?);
            *counts.entry(label).or_default() += 1;
        }
        Some(counts)
    }

    /// The value of `field`, if that is a column which the source has in memory and no step changes.
    #[doc(hidden)]
    pub fn listed(&self, index: u64, field: &str) -> Option<ArrayView<'_>> {
        let at = self.locate(index);
        let field = self.pipeline.programs[at.branch].untouched_field(field)?;
        Some(self.pipeline.source(at).column(field)?.row(at.row as usize))
    }

    /// The sample's bytes in its source, if they are known without reading.
    #[doc(hidden)]
    pub fn stored_size(&self, index: u64) -> Option<u64> {
        let at = self.locate(index);
        self.pipeline.source(at).size(at.row)
    }

    /// What each source is.
    pub fn sources(&self) -> impl Iterator<Item = &Summary> {
        self.pipeline.branches().map(|branch| branch.source.summary())
    }

    /// About how many different samples it has, and the mean size of its sources' records.
    #[doc(hidden)]
    pub fn footprint(&self) -> (u64, f64) {
        let rows: u64 = self.pipeline.branches().map(|branch| branch.source.rows()).sum();
        let bytes: u64 = self.sources().map(|source| source.bytes).sum();
        (self.len().min(rows), bytes as f64 / rows.max(1) as f64)
    }

    /// What the sources passed over or found odd, each with its place.
    #[doc(hidden)]
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.sources().flat_map(|source| {
            let notes = source.notes.iter().chain(&source.problems);
            notes.map(|note| format!("{}: {note}", source.location))
        })
    }

    /// Where to find the sample: its file, and its record if the file holds many.
    #[doc(hidden)]
    pub fn location(&self, index: u64) -> String {
        let at = self.locate(index);
        self.pipeline.source(at).location(at.row)
    }

    /// A name for the sample that survives moving the data: a relative path, or a row number.
    pub fn key(&self, index: u64) -> Result<String> {
        self.key_in_epoch(index, 0)
    }

    /// The key of the sample at `index` in `epoch`. Only a mix that uses part of a source has
    /// other samples in later epochs.
    pub fn key_in_epoch(&self, index: u64, epoch: u64) -> Result<String> {
        self.check_index(index)?;
        let at = self.locate(self.first_index(epoch) + index);
        self.pipeline.source(at).checked_key(at.row)
    }

    /// The same for reports, which must never wait for a server.
    pub(crate) fn key_at_hand(&self, index: u64) -> Option<String> {
        let at = self.has_index(index).then(|| self.locate(index))?;
        Some(self.pipeline.source(at).key_at_hand(at.row))
    }

    /// The index of the first sample that has `key`. A packed dataset looks it up; any other goes
    /// through its keys.
    pub fn find(&self, key: &str) -> Result<Option<u64>> {
        for (branch, source) in self.each_source().enumerate() {
            let index = source.find(key)?.and_then(|row| self.index.position(branch, row));
            if index.is_some() {
                return Ok(index);
            }
        }
        Ok(None)
    }

    /// The sample, with fresh random draws.
    pub fn at(&self, index: u64) -> Result<Sample> {
        // A forked child inherits the hasher's keys, so they are not enough.
        let seed = RandomState::new().hash_one((SystemTime::now(), std::process::id()));
        self.sample(index, seed, 0)
    }

    /// The sample exactly as a loader with `seed` gives it in `epoch`.
    pub fn sample(&self, index: u64, seed: u64, epoch: u64) -> Result<Sample> {
        self.check_index(index)?;
        self.make(self.first_index(epoch) + index, derive(Purpose::Draws, seed, epoch))
    }

    /// The sample under the root of some draws.
    #[doc(hidden)]
    pub fn draw(&self, index: u64, draws: u64) -> Result<Sample> {
        self.check_index(index)?;
        self.make(index, draws)
    }

    fn make(&self, index: u64, draws: u64) -> Result<Sample> {
        let (at, mut row) = (self.locate(index), Row::default());
        self.pipeline.programs[at.branch].route_bytes();
        self.pipeline
            .make(at, draws, &mut Context::default(), &mut row, None)
            .map_err(|fault| self.blame(index, fault))?;
        Ok(row.take_sample())
    }

    #[doc(hidden)]
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    #[inline]
    pub(crate) fn locate(&self, index: u64) -> Located {
        self.index.locate(index)
    }

    /// Says which sample `fault` happened to.
    pub(crate) fn blame(&self, index: u64, fault: Fault) -> SampleError {
        let at = self.locate(index);
        let source = self.pipeline.source(at);
        fault.at(self.public_index(index), source.key(at.row), source.location(at.row))
    }

    fn check_index(&self, index: u64) -> Result<()> {
        match self.len() {
            len if index < len => Ok(()),
            len => Err(Error::Argument(format!("index {index} is out of range for {len} samples"))),
        }
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({} samples of {})", self.len(), self.schema())
    }
}

fn within_limit(index: Index) -> Result<Arc<Index>> {
    if index.len() > LONGEST {
        return Err(Error::Argument("a dataset cannot have over 2^62 samples".into()));
    }
    Ok(Arc::new(index))
}
