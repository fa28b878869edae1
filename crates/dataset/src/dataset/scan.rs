//! Passes over every sample, on all cores and in the order that is cheapest to read.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, BlockPin, Error, Name, Progress, Result, Sample, Scratch, Value, catch_panic, lock,
    machine, parallel,
};
use feedline_plan::Layout;

use super::Dataset;
use super::views::Scanner;

const BYTES_AHEAD: u64 = 64 << 20;
const MAX_BLOCKS_AHEAD: usize = 256;

impl Dataset {
    /// Calls `visit` to accumulate each block's indices into a part, and passes the parts to
    /// `merge` in a deterministic order.
    pub(super) fn fold<T: Default + Send>(
        &self,
        progress: &Progress,
        visit: impl Fn(&mut T, u64) -> Result<()> + Sync,
        merge: impl FnMut(T) + Send,
    ) -> Result<()> {
        let (blocks, indices) = self.blocks();
        let layout = Layout::new(&blocks, indices);
        let indices =
            |block| (layout.start(block)..layout.start(block + 1)).map(|at| layout.index(at));
        let max_ahead =
            if self.storage().access() == Access::Direct { 1 } else { MAX_BLOCKS_AHEAD };
        let mut loading = VecDeque::<(usize, Vec<BlockPin>)>::new();
        let mut unstarted = 0..blocks.len();
        let prefetched = std::iter::from_fn(|| {
            while loading.len() < max_ahead
                && loading.iter().map(|(at, _)| blocks[*at].bytes).sum::<u64>() < BYTES_AHEAD
                && let Some(block) = unstarted.next()
            {
                let rows: Vec<_> = indices(block).map(|at| at..at + 1).collect();
                loading.push_back((block, self.storage().pin(&rows, true)));
            }
            loading.pop_front()
        });
        let work = |(block, _pins): (usize, Vec<BlockPin>)| {
            let mut part = T::default();
            let each = |index| progress.check().and_then(|()| visit(&mut part, index));
            let visited = indices(block).try_for_each(each);
            progress.count_samples(blocks[block].rows);
            visited.map(|()| part)
        };
        let threads = machine::workers(None)?.min(blocks.len());
        let host = |work: &mut (dyn FnMut() + Send)| self.pipeline.host_thread(work);
        parallel::try_for_each_ordered(threads, &host, prefetched, work, merge)
    }

    /// The samples for which `keep` returns true. It is called once for each, now, from many
    /// threads.
    ///
    /// Random transforms before it use seed 0 and epoch 0.
    ///
    /// ```
    /// use feedline::{Array, Value};
    ///
    /// let scores = Array::from_vec(vec![0.2f32, 0.9, 0.7], &[3])?;
    /// let good = feedline::from_arrays([("score", scores.into())])?.filter(|sample| {
    ///     let score = sample.get("score").and_then(Value::as_array).and_then(Array::as_slice::<f32>);
    ///     score.is_some_and(|score| score[0] > 0.5)
    /// })?;
    /// assert_eq!(good.len(), 2);
    /// # Ok::<(), feedline::Error>(())
    /// ```
    pub fn filter(&self, keep: impl Fn(&Sample) -> bool + Send + Sync + 'static) -> Result<Self> {
        self.scanner().filter_by(|data| Ok(data.clone()), keep, &Progress::default())
    }

    /// A hash of the first `count` keys.
    fn keys_hash(&self, count: u64) -> u64 {
        let rows = (0..count).map(|index| self.source_row(index));
        rows.map(|(source, row)| source.key_hash(row)).fold(0, combine)
    }

    /// The sample's values as its source has them, before any transform.
    pub(super) fn stored(&self, index: u64) -> Result<Vec<Value>> {
        let (source, row) = self.source_row(index);
        let mut values = Vec::new();
        catch_panic(|| source.read(row, &mut values, &mut Scratch::default()))
            .map_err(|fault| self.samples().error(index, fault.in_op("read")))?;
        Ok(values)
    }

    /// A hash of the sample's value of the field `name`. No transform runs unless one may change
    /// it.
    fn field_hash(&self, index: u64, name: &str) -> Result<u64> {
        let at = self.locate(index);
        let program = &self.pipeline.programs[at.branch];
        let source = self.pipeline.source(at);
        let hash = match program.untouched_field(name) {
            Some(field) if let Some(column) = source.columnar().column(field) => {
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

/// A filter's results so far on a followed dataset, whose samples keep their indices as it grows.
#[derive(Clone, Default)]
struct FilterResults {
    samples: u64,
    /// A hash of their keys. Another rank's listing, or a saved one, may have another order.
    keys: u64,
    kept: Vec<u64>,
}

impl FilterResults {
    fn valid_for(&self, data: &Dataset) -> Self {
        let is_valid = self.samples <= data.len() && data.keys_hash(self.samples) == self.keys;
        if is_valid { self.clone() } else { Self::default() }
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

impl Scanner<'_> {
    /// The result of `visit` for each index at which it returns one, in order.
    pub fn scan<T: Send>(
        self,
        progress: &Progress,
        visit: impl Fn(u64) -> Result<Option<T>> + Sync,
    ) -> Result<Vec<(u64, T)>> {
        let mut found = Vec::new();
        let visit = |own: &mut Vec<_>, index| {
            own.extend(visit(index)?.map(|value| (index, value)));
            Ok(())
        };
        self.0.fold(progress, visit, |own| found.extend(own))?;
        found.sort_unstable_by_key(|&(index, _)| index);
        Ok(found)
    }

    /// Like [`Dataset::filter`], but `keep` sees the samples of the dataset that `view` derives
    /// from this one.
    pub fn filter_by(
        self,
        view: impl Fn(&Dataset) -> Result<Dataset> + Send + Sync + 'static,
        keep: impl Fn(&Sample) -> bool + Send + Sync + 'static,
        progress: &Progress,
    ) -> Result<Dataset> {
        self.check_memory("filter", 32)?;
        self.0.rotation().refuse_rotation("filter")?;
        let results = Arc::new(Mutex::new(FilterResults::default()));
        Dataset::derived(std::slice::from_ref(self.0), progress, move |parts, progress| {
            let data = &parts[0];
            let earlier = lock(&results).valid_for(&parts[0]);
            let seen = view(&data.range(earlier.samples..data.len()))?;
            let kept = seen
                .scanner()
                .scan(progress, |index| Ok(keep(&seen.sample(index, 0, 0)?).then_some(())))?;
            let new = kept.into_iter().map(|(index, ())| earlier.samples + index);
            let kept: Vec<u64> = earlier.kept.into_iter().chain(new).collect();
            if data.versions().is_followed() {
                let samples = data.len();
                *lock(&results) =
                    FilterResults { samples, keys: data.keys_hash(samples), kept: kept.clone() };
            }
            data.select(kept)
        })
    }

    /// Each index, with a hash of its sample's value of the field `name`.
    pub fn field_hashes(
        self,
        name: &str,
        skips_bad: bool,
        progress: &Progress,
    ) -> Result<Vec<(u64, u64)>> {
        self.0.schema().clone().require(name)?;
        self.scan(progress, |index| match self.0.field_hash(index, name) {
            Err(Error::Sample(error)) if skips_bad && error.bad_data => Ok(None),
            hash => hash.map(Some),
        })
    }

    /// The name and a hash of each of the sample's stored values, except maps and opaque objects.
    pub fn stored_hashes(self, index: u64) -> Result<Vec<(Name, u64)>> {
        let fields = self.0.source_row(index).0.schema().fields.iter();
        let hashed = fields
            .zip(self.0.stored(index)?)
            .filter_map(|(field, value)| Some((field.name.clone(), value_hash(&value)?)));
        Ok(hashed.collect())
    }
}
