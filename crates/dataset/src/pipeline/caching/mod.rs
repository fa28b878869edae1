//! Loading a sample through the caches in its branch.

mod audit;
mod auto;
mod explain;
mod layer;
mod point;
mod validation;

use std::ops::Range;
use std::sync::Arc;

use feedline_cache::{Claim, Hit, Lookup, Residency};
use feedline_core::seed::{Purpose, combine, derive};
use feedline_core::{
    Access, Context, Fault, FilesRead, Provenance, READ, SeekIndexStore, Step, Value,
};
use serde::{Deserialize, Serialize};

pub use self::auto::{AutoCache, Candidate};
pub use self::layer::CacheLayer;
pub use self::point::{BranchShare, CachePoint, describe, min_ttl, objection, transforms_of};
use self::validation::duplicate;
use super::{Branch, Edit, Program, Row};
use crate::batch::BatchSlot;

/// Each tier of each cache may fail once. After this many attempts, the caches are bypassed.
const MAX_TRIES: usize = 8;

/// What identifies a row in a cache, even to a process that cannot read the row.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RowKey {
    provenance: Option<Provenance>,
    key_hash: u64,
}

/// Where a sample's first values come from, if no cache has it.
pub enum Input {
    Unread(u64),
    Read(Vec<Value>),
}

/// Why an attempt to load a sample through the caches failed.
#[derive(derive_more::From)]
enum Failure {
    /// An entry was unusable, and has been dropped.
    Retry,
    /// Decoding the whole sample hit damage that decoding only its crop may avoid.
    Bypass(Fault),
    #[from]
    Fatal(Fault),
}

/// What to do at a cache layer, once the sample has been computed up to it.
enum Action {
    Pass,
    Store(Claim),
    /// Store it if computing it again gives the same result.
    RepeatAndStore(Claim),
    /// Compare it with a hit, which has this digest.
    Check(Arc<Hit>, u128),
}

/// Whether `cache="auto"` would store the results of `transform`. Those of a Python dataset need a
/// version.
pub fn is_auto_cacheable(transform: &Step) -> bool {
    objection(transform).is_none()
        && !matches!(transform, Step::Callable(callable) if callable.is_source())
}

impl Branch {
    /// The bytes of one sample after the transforms that an automatic cache would store, if the
    /// schema declares them.
    pub fn declared_cached_bytes(&self) -> Option<usize> {
        let is_cached =
            |edit: &&Edit| !matches!(edit, Edit::Step(step) if !is_auto_cacheable(step));
        let edits = self.edits.iter().take_while(is_cached);
        let edits = edits.filter(|edit| edit.cache_point().is_none()).cloned().collect();
        let prefix =
            Branch { source: self.source.clone(), edits, auto: None, is_for_actors: false };
        let schema = super::Pipeline::compile(vec![prefix]).ok()?.schema;
        let bytes = |field: &feedline_core::Field| {
            field.likely_layout().map(|(dtype, shape)| feedline_core::byte_len(dtype, &shape))
        };
        schema.fields.iter().map(bytes).sum::<Option<usize>>().filter(|_| !schema.open)
    }

    /// The cache points that the user added explicitly.
    pub(crate) fn cache_points(&self) -> impl Iterator<Item = &CachePoint> {
        self.edits.iter().filter_map(|stage| stage.cache_point().map(Arc::as_ref))
    }

    /// The store of seek indexes in the first of its caches that has a folder and may persist
    /// entries.
    pub(super) fn seek_index_store(&self) -> Option<Arc<dyn SeekIndexStore>> {
        let named = self.cache_points().map(|point| point.collection.cache());
        named.chain(self.auto.iter().map(|auto| &auto.cache)).find_map(|cache| {
            let identity = self.source.identity();
            let persists = identity.is_versioned || cache.options().vouches();
            persists.then(|| cache.for_seek_indexes(identity.place, self.source.rows()))?
        })
    }
}

impl Program {
    pub(crate) fn has_cache(&self) -> bool {
        self.branch.auto.is_some() || self.branch.cache_points().next().is_some()
    }

    /// Points `cx` at this branch's store. Cloning it for each sample would make workers contend
    /// for its reference count.
    #[inline]
    pub(super) fn set_seek_index_store(&self, cx: &mut Context) {
        let address = |store: &Option<Arc<dyn SeekIndexStore>>| {
            store.as_ref().map(|store| Arc::as_ptr(store).cast::<()>())
        };
        if address(&cx.disk_seek_indexes) != address(&self.seek_indexes) {
            cx.disk_seek_indexes.clone_from(&self.seek_indexes);
        }
    }

    /// The cache layers. If they are still to be chosen, that is done now, before `row` is loaded.
    #[inline]
    pub(super) fn layers(&self, row: Option<u64>) -> &[CacheLayer] {
        match &self.branch.auto {
            Some(auto) => self.layers_at(auto.choice().unwrap_or_else(|| self.choose(auto, row))),
            None => &self.layers,
        }
    }

    /// Whether there are any layers, or may be once they are chosen.
    pub(super) fn may_use_cache(&self) -> bool {
        self.branch.auto.as_ref().is_some_and(|auto| auto.recall().is_none())
            || !self.known_layers().is_empty()
    }

    /// The layers, as far as they are known.
    fn known_layers(&self) -> &[CacheLayer] {
        let auto = self.branch.auto.as_ref();
        auto.map_or(&self.layers, |auto| self.layers_at(auto.recall().flatten()))
    }

    fn layers_at(&self, choice: Option<usize>) -> &[CacheLayer] {
        let layer =
            choice.map(|at| &self.candidates[at].layer).filter(|layer| layer.point.bytes.is_none());
        layer.map_or(&[], std::slice::from_ref)
    }

    pub(super) fn key_of(&self, row: u64) -> Result<RowKey, Fault> {
        Ok(RowKey { provenance: self.branch.source.provenance(row), key_hash: self.key_hash(row)? })
    }

    /// Routes the source's remote files through their cache, if they have one.
    pub(crate) fn route_bytes(&self) {
        let point = match &self.branch.auto {
            // What is prefetched before the choice may turn out to be worth caching.
            Some(auto) => auto.recall().unwrap_or(Some(0)).map(|at| &*auto.cache_points[at].1),
            None => self.branch.cache_points().next(),
        };
        let bytes = point.and_then(|point| point.bytes.as_ref()).map(Arc::downgrade);
        if bytes.is_some() || self.branch.auto.is_some() {
            self.branch.source.storage().cache_bytes_in(bytes);
        }
    }

    /// Whether a cache has `row`.
    pub fn is_cached(&self, row: u64) -> bool {
        let layers = self.known_layers();
        layers.iter().for_each(|layer| layer.point.collection.catch_up());
        self.is_in(layers, row)
    }

    /// Whether readahead has any effect.
    pub fn supports_readahead(&self) -> bool {
        self.branch.source.files().supports_readahead() || self.may_bypass()
    }

    /// Whether a cached sample may be recomputed, which requires that no block must be loaded for
    /// it.
    fn may_bypass(&self) -> bool {
        self.branch.auto.is_some() && self.branch.source.storage().access() == Access::Direct
    }

    /// Asks the kernel to start reading the data of `row`, and returns whether any of it is not in
    /// memory yet. `workers` is the loader's number of workers.
    pub fn read_ahead(&self, row: u64, workers: usize) -> bool {
        let layers = self.known_layers();
        let residency = match layers {
            [layer] if self.may_bypass() => {
                // Callables may hold the GIL.
                let loaders = if layer.before.callables.is_empty() { workers } else { 1 };
                let key = layer.key(self.key_without_fetch(row));
                key.map_or(Residency::Absent, |key| {
                    layer.point.collection.predict_residency(key, loaders)
                })
            }
            _ if self.is_cached(row) => Residency::Ready,
            _ => Residency::Absent,
        };
        let needs_source = matches!(residency, Residency::Absent | Residency::PassedOver);
        let is_source_cold = needs_source && self.branch.source.files().readahead(row);
        if residency == Residency::PassedOver && !is_source_cold {
            layers[0].point.collection.note_warm_source();
        }
        is_source_cold || matches!(residency, Residency::Coming | Residency::PassedOver)
    }

    /// Only frozen random parameters depend on the hash, and a false miss costs no more than a
    /// read.
    fn key_without_fetch(&self, row: u64) -> RowKey {
        let source = &self.branch.source;
        let key_hash = source.key_hash_without_fetch(row).unwrap_or(0);
        RowKey { provenance: source.provenance(row), key_hash }
    }

    fn is_in(&self, layers: &[CacheLayer], row: u64) -> bool {
        let has = |key: RowKey| {
            layers
                .iter()
                .any(|layer| layer.key(key).is_some_and(|key| layer.point.collection.has(key)))
        };
        !layers.is_empty() && has(self.key_without_fetch(row))
    }

    /// Removes the cached rows from `rows`.
    pub(crate) fn drop_cached(&self, rows: &mut Vec<Range<u64>>) {
        let layers = self.known_layers();
        if !layers.is_empty() {
            layers.iter().for_each(|layer| layer.point.collection.catch_up());
            let missing = rows.drain(..).flatten().filter(|&row| !self.is_in(layers, row));
            *rows = missing.map(|row| row..row + 1).collect();
        }
    }

    /// Loads a sample from the last of `layers` that has it, and stores it in those that want it.
    pub(super) fn load_cached(
        &self,
        layers: &[CacheLayer],
        (key, mut input): (RowKey, Input),
        cx: &mut Context,
        row: &mut Row,
        mut batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        let seed = cx.sample_seed;
        let mut tries = 0;
        loop {
            let key = RowKey { provenance: key.provenance.filter(|_| tries < MAX_TRIES), ..key };
            let result =
                self.try_layers(layers, (key, &mut input), cx, row, batch_slot.as_deref_mut());
            end_cached_transforms(seed, cx);
            tries = match result {
                Ok(()) => return Ok(()),
                Err(Failure::Retry) => tries + 1,
                Err(Failure::Bypass(_))
                    if tries < MAX_TRIES && matches!(input, Input::Unread(_)) =>
                {
                    MAX_TRIES
                }
                Err(Failure::Bypass(fault) | Failure::Fatal(fault)) => return Err(fault),
            };
        }
    }

    fn try_layers(
        &self,
        layers: &[CacheLayer],
        (key, input): (RowKey, &mut Input),
        cx: &mut Context,
        row: &mut Row,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Failure> {
        let (actions, hit) = self.look_up(layers, (key, input), cx)?;
        let classify = |fault| match &hit {
            Some(hit) if hit.has_failed() => Failure::Retry,
            _ => Failure::Fatal(fault),
        };
        let is_uncached = hit.is_none() && actions.iter().all(|own| matches!(own, Action::Pass));
        let first = layers.first().filter(|_| is_uncached);
        let timer = first.and_then(|layer| layer.point.collection.time_uncached());
        let (passed, ahead) = layers.split_at(layers.len() - actions.len());
        let mut ahead: Vec<_> = ahead.iter().zip(actions.into_iter().rev()).collect();
        // A full cache is skipped at no cost, with the transforms on both sides fused.
        while ahead
            .last()
            .is_some_and(|(layer, own)| matches!(own, Action::Pass) && !layer.point.is_frozen)
        {
            ahead.pop();
        }
        let may_start_again = ahead
            .iter()
            .any(|(_, own)| matches!(own, Action::Check(..) | Action::RepeatAndStore(_)));
        let mut files = Vec::new();
        match (passed.last().zip(hit.as_ref()), input) {
            (Some((layer, hit)), input) => {
                files =
                    layer.restore(hit, &*self.branch.source, input, cx, row).map_err(classify)?;
                cx.lap(READ);
            }
            (None, Input::Unread(number)) => self.read(*number, cx, row)?,
            (None, Input::Read(values)) if may_start_again => row.values = duplicate(values)?,
            (None, Input::Read(values)) => row.values = std::mem::take(values),
        }
        let asks_servers = ahead.iter().any(|(layer, _)| layer.asks_servers());
        let seed = cx.sample_seed;
        let mut rest = passed.last().map_or(&self.whole, |layer| &layer.rest);
        self.begin_cached_transforms(key, FilesRead { asks_servers, files }, cx);
        for (layer, action) in ahead {
            let repeats = matches!(action, Action::RepeatAndStore(_));
            let snapshot = if repeats { layer.snapshot(row).map_err(classify)? } else { None };
            layer.before.run(row, cx, None).map_err(|fault| match classify(fault) {
                Failure::Fatal(fault)
                    if fault.is_bad_data() && layer.before.callables.is_empty() =>
                {
                    Failure::Bypass(fault)
                }
                other => other,
            })?;
            cx.enter(layer.timer);
            match action {
                Action::Pass => {}
                Action::Store(mut claim) | Action::RepeatAndStore(mut claim) => {
                    hit.iter().for_each(|hit| claim.expire_with(hit));
                    layer.store(claim, row, snapshot.as_ref(), cx)?;
                }
                Action::Check(found, digest) => layer.check(&found, digest, row, cx)?,
            }
            cx.lap(layer.timer);
            row.reopen();
            rest = &layer.rest;
        }
        end_cached_transforms(seed, cx);
        rest.run(row, cx, batch_slot).map_err(classify)?;
        if let Some(finish) = timer {
            finish();
        }
        Ok(())
    }

    /// Sets up `cx` for transforms whose results are cached, and so are the same in every epoch.
    fn begin_cached_transforms(&self, key: RowKey, files: FilesRead, cx: &mut Context) {
        cx.files_read = Some(files);
        cx.may_crop_later = self.may_bypass();
        cx.sample_seed = combine(combine(derive(Purpose::Augmentation, 0, 0), key.key_hash), 0);
    }

    /// The last hit that can be trusted, and an action for each later layer, in reverse order.
    fn look_up(
        &self,
        layers: &[CacheLayer],
        (key, input): (RowKey, &Input),
        cx: &mut Context,
    ) -> Result<(Vec<Action>, Option<Arc<Hit>>), Failure> {
        let mut actions = Vec::new();
        // A check is of no use if it starts from an unchecked entry of an earlier cache.
        let mut is_checking = false;
        for (at, layer) in layers.iter().enumerate().rev() {
            cx.enter(layer.timer);
            let collection = &layer.point.collection;
            let is_random = collection.is_random();
            if is_random && !collection.cache().is_automatic() {
                return Err(Failure::Fatal(layer.randomness_fault()));
            }
            let key = layer.key(key).filter(|_| !is_random);
            let lookup = key.map_or_else(|| collection.miss(None), |key| collection.look_up(key));
            cx.lap(layer.timer);
            let hit = match lookup {
                Lookup::Hit(hit) => hit,
                Lookup::Miss(claim) => {
                    actions.push(match claim {
                        Some(claim) if layer.picks_for_repeat() => Action::RepeatAndStore(claim),
                        claim => claim.map_or(Action::Pass, Action::Store),
                    });
                    continue;
                }
            };
            if !collection.label().needs_validation {
                return Ok((actions, Some(hit)));
            }
            if !is_checking && collection.wants_audit() {
                self.audit(&layers[..=at], &hit, cx)?;
                cx.lap(layer.timer);
            }
            if collection.has_discarded(&hit) {
                hit.reject();
                return Err(Failure::Retry);
            }
            if !(is_checking || collection.picks_for_check()) {
                return Ok((actions, Some(hit)));
            }
            is_checking = true;
            // An entry that is damaged, or whose files have changed, says nothing about the code.
            let restored =
                layer.restore(&hit, &*self.branch.source, input, cx, &mut Row::default());
            match restored.and_then(|_| hit.digest()) {
                Ok(digest) => actions.push(Action::Check(hit, digest)),
                Err(_) if hit.has_failed() => return Err(Failure::Retry),
                Err(fault) => return Err(Failure::Fatal(fault)),
            }
        }
        Ok((actions, None))
    }
}

/// Undoes `begin_cached_transforms`. `seed` is the sample's own.
fn end_cached_transforms(seed: u64, cx: &mut Context) {
    cx.sample_seed = seed;
    cx.files_read = None;
    cx.may_crop_later = false;
}
