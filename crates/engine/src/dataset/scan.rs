//! Going through every sample once, on all cores and in the order that is cheapest to read.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Access, Block, Error, Hold, Name, Progress, Result, Sample, Spares, Value};
use feedline_plan::Layout;

use super::Dataset;
use crate::pipeline::catch_panic;
use crate::{lock, machine};

const BYTES_AHEAD: u64 = 64 << 20;
const MOST_BLOCKS_AHEAD: usize = 256;

/// The blocks that are being loaded, and have not been taken by a thread.
#[derive(Default)]
struct Queue {
    loading: VecDeque<(usize, Vec<Hold>)>,
    next: usize,
    /// The first error in the layout's order, so that it is the same in every run.
    failure: Option<(usize, Error)>,
}

struct Scan<'a> {
    dataset: &'a Dataset,
    blocks: Vec<Block>,
    layout: Layout,
    queue: Mutex<Queue>,
}

impl Scan<'_> {
    fn indices(&self, block: usize) -> impl Iterator<Item = u64> {
        (self.layout.start(block)..self.layout.start(block + 1))
            .map(|place| self.layout.index(place))
    }

    fn take(&self) -> Option<(usize, Vec<Hold>)> {
        let mut queue = lock(&self.queue);
        let bytes =
            |queue: &Queue| queue.loading.iter().map(|(at, _)| self.blocks[*at].bytes).sum::<u64>();
        let most = if self.dataset.access() == Access::Direct { 1 } else { MOST_BLOCKS_AHEAD };
        while queue.next < self.blocks.len()
            && queue.loading.len() < most
            && bytes(&queue) < BYTES_AHEAD
        {
            let block = queue.next;
            let indices: Vec<Range<u64>> = self.indices(block).map(|at| at..at + 1).collect();
            queue.loading.push_back((block, self.dataset.hold(&indices, true)));
            queue.next += 1;
        }
        if queue.failure.is_some() { None } else { queue.loading.pop_front() }
    }
}

impl Dataset {
    /// What `visit` gives for each index, with the indices that it gives anything for, in order.
    #[doc(hidden)]
    pub fn scan<T: Send>(
        &self,
        progress: &Progress,
        visit: impl Fn(u64) -> Result<Option<T>> + Sync,
    ) -> Result<Vec<(u64, T)>> {
        let mut found = Vec::new();
        let visit = |own: &mut Vec<_>, index| {
            own.extend(visit(index)?.map(|value| (index, value)));
            Ok(())
        };
        self.fold(progress, visit, |own| found.extend(own))?;
        found.sort_unstable_by_key(|&(index, _)| index);
        Ok(found)
    }

    /// Has `visit` gather each block's indices into a part, and `merge` take the parts in an order
    /// that depends on the dataset alone.
    pub(super) fn fold<T: Default + Send>(
        &self,
        progress: &Progress,
        visit: impl Fn(&mut T, u64) -> Result<()> + Sync,
        merge: impl FnMut(T) + Send,
    ) -> Result<()> {
        let (blocks, indices) = self.blocks();
        let layout = Layout::new(&blocks, indices);
        let scan = Scan { dataset: self, blocks, layout, queue: Mutex::default() };
        let merging = Mutex::new((0, BTreeMap::new(), merge));
        let work = || {
            while let Some((block, _held)) = scan.take() {
                let mut part = T::default();
                let each = |index| progress.check().and_then(|()| visit(&mut part, index));
                match scan.indices(block).try_for_each(each) {
                    Ok(()) => {
                        let (next, waiting, merge) = &mut *lock(&merging);
                        waiting.insert(block, part);
                        while let Some(part) = waiting.remove(next) {
                            merge(part);
                            *next += 1;
                        }
                    }
                    Err(error) => {
                        let failure = &mut lock(&scan.queue).failure;
                        let earlier = failure.take().filter(|(at, _)| *at < block);
                        *failure = earlier.or(Some((block, error)));
                    }
                }
                progress.count_samples(scan.blocks[block].rows);
            }
        };
        let hosted = || self.host_thread(&mut &work);
        let helpers = machine::workers(None)?.min(scan.blocks.len()).saturating_sub(1);
        thread::scope(|scope| {
            // If the system refuses threads, this one does all the work.
            (0..helpers).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, hosted)));
            hosted();
        });
        let failure = lock(&scan.queue).failure.take();
        failure.map_or(Ok(()), |(_, error)| Err(error))
    }

    /// The samples for which `keep` is true. It is called once for each, now, from many threads.
    ///
    /// It sees the random draws of seed 0 and epoch 0.
    pub fn filter(&self, keep: impl Fn(&Sample) -> bool + Send + Sync + 'static) -> Result<Self> {
        self.filter_by(|data| Ok(data.clone()), keep, &Progress::default())
    }

    /// The same, where `keep` sees the samples of what `view` makes of this dataset.
    #[doc(hidden)]
    pub fn filter_by(
        &self,
        view: impl Fn(&Dataset) -> Result<Dataset> + Send + Sync + 'static,
        keep: impl Fn(&Sample) -> bool + Send + Sync + 'static,
        progress: &Progress,
    ) -> Result<Self> {
        self.check_pass("filter", 32)?;
        self.refuse_rotation("filter")?;
        let judged = Arc::new(Mutex::new(Judged::default()));
        Self::derived(std::slice::from_ref(self), progress, move |parts, progress| {
            let (data, earlier) = (&parts[0], lock(&judged).valid_for(&parts[0]));
            let seen = view(&data.range(earlier.samples..data.len()))?;
            let kept =
                seen.scan(progress, |index| Ok(keep(&seen.sample(index, 0, 0)?).then_some(())))?;
            let new = kept.into_iter().map(|(index, ())| earlier.samples + index);
            let kept: Vec<u64> = earlier.kept.into_iter().chain(new).collect();
            if data.is_followed() {
                *lock(&judged) = Judged {
                    samples: data.len(),
                    keys: data.keys_hash(data.len()),
                    kept: kept.clone(),
                };
            }
            data.select(kept)
        })
    }

    /// A hash of the first `count` keys.
    fn keys_hash(&self, count: u64) -> u64 {
        let places = (0..count).map(|index| self.locate(index));
        places.map(|at| self.pipeline.source(at).key_hash(at.row)).fold(0, combine)
    }

    /// Each index, with a hash of its sample's value of the field `name`.
    pub(crate) fn field_hashes(
        &self,
        name: &str,
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<Vec<(u64, u64)>> {
        self.schema().clone().require(name)?;
        self.scan(progress, |index| match self.field_hash(index, name) {
            Err(Error::Sample(error)) if skips_bad && error.bad_data => Ok(None),
            hash => hash.map(Some),
        })
    }

    /// The sample's values as its source has them, before any step.
    pub(super) fn stored(&self, index: u64) -> Result<Vec<Value>> {
        let (at, mut values) = (self.locate(index), Vec::new());
        catch_panic(|| self.pipeline.source(at).read(at.row, &mut values, &mut Spares::default()))
            .map_err(|fault| self.blame(index, fault.in_op("read")))?;
        Ok(values)
    }

    /// A hash of each of those that is plain, with its name there.
    #[doc(hidden)]
    pub fn stored_hashes(&self, index: u64) -> Result<Vec<(Name, u64)>> {
        let fields = self.pipeline.source(self.locate(index)).schema().fields.iter();
        let hashed = fields
            .zip(self.stored(index)?)
            .filter_map(|(field, value)| Some((field.name.clone(), value_hash(&value)?)));
        Ok(hashed.collect())
    }

    /// No step runs unless one may change the field.
    fn field_hash(&self, index: u64, name: &str) -> Result<u64> {
        let at = self.locate(index);
        let (program, source) = (&self.pipeline.programs[at.branch], self.pipeline.source(at));
        let hash = match program.untouched_field(name) {
            Some(field) if let Some(column) = source.column(field) => {
                Some(hash_bytes(column.row(at.row as usize).bytes))
            }
            Some(field) => value_hash(&self.stored(index)?[field]),
            None => self.sample(index, 0, 0)?.get(name).and_then(value_hash),
        };
        hash.ok_or_else(|| {
            Error::Argument(format!("sample {index} has no number or string in {name:?}"))
        })
    }
}

/// What a filter has said of a followed dataset, whose samples keep their indices as it grows.
#[derive(Clone, Default)]
struct Judged {
    samples: u64,
    /// A hash of their keys. Another rank's listing, or a saved one, may have another order.
    keys: u64,
    kept: Vec<u64>,
}

impl Judged {
    fn valid_for(&self, data: &Dataset) -> Self {
        let holds = self.samples <= data.len() && data.keys_hash(self.samples) == self.keys;
        if holds { self.clone() } else { Self::default() }
    }
}

fn value_hash(value: &Value) -> Option<u64> {
    match value {
        Value::Array(array) => Some(hash_bytes(array.bytes())),
        Value::Bytes(bytes) => Some(hash_bytes(bytes)),
        Value::Text(text) => Some(hash_bytes(text.as_bytes())),
        Value::Null => Some(0),
        Value::List(items) => {
            items.iter().try_fold(1, |hash, item| Some(combine(hash, value_hash(item)?)))
        }
        _ => None,
    }
}
