//! The places in a branch at which samples are cached, and making a sample by way of them.

mod audit;
mod auto;
mod explain;
mod mark;
mod stop;
mod validation;

use std::ops::Range;
use std::sync::Arc;

use feedline_cache::{Claim, Hit, Lookup, Outlook};
use feedline_core::seed::{Purpose, combine, derive};
use feedline_core::{Access, Context, Fault, FilesRead, Provenance, READ, ShortcutStore, Value};
use serde::{Deserialize, Serialize};

pub use self::auto::{Auto, Candidate};
pub use self::mark::{Mark, Share, describe, least_ttl, objection, steps_of};
pub use self::stop::Stop;
use super::{Branch, Edit, Program, Row};
use crate::batch::Seat;

/// Each tier of each cache may fail once. After so many tries, none is asked.
const MOST_TRIES: usize = 8;

/// What it takes to find a row in a cache, even in a process that does not know the row.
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

/// The failure of one try, and what is to follow.
enum Setback {
    /// An entry was of no use, and is forgotten.
    LookAgain,
    /// Making all of a sample met damage that its crop may not.
    GoWithout(Fault),
    Final(Fault),
}

/// What is done at a stop that the sample is computed up to.
enum Action {
    Pass,
    Store(Claim),
    /// It is stored if computing it again gives the same.
    RepeatAndStore(Claim),
    /// The result is compared with a hit, which has this digest.
    Check(Arc<Hit>, u128),
}

impl Branch {
    fn marks(&self) -> impl Iterator<Item = &Mark> {
        self.edits
            .iter()
            .filter_map(|edit| if let Edit::Cache(mark) = edit { Some(&**mark) } else { None })
    }

    /// It is in the first of its caches that has a folder, and may leave anything there.
    pub(super) fn shortcut_store(&self) -> Option<Arc<dyn ShortcutStore>> {
        let named = self.marks().map(|mark| mark.collection.cache());
        named.chain(self.auto.iter().map(|auto| &auto.cache)).find_map(|cache| {
            let identity = self.source.identity();
            let persists = identity.is_versioned || cache.options().vouches();
            persists.then(|| cache.for_shortcuts(identity.place, self.source.rows()))?
        })
    }
}

impl Program {
    pub fn has_cache(&self) -> bool {
        self.branch.auto.is_some() || self.marks().next().is_some()
    }

    /// The caches that were asked for by name.
    pub fn marks(&self) -> impl Iterator<Item = &Mark> {
        self.branch.marks()
    }

    /// Workers would contend for its count if it were cloned for each sample.
    #[inline]
    pub(super) fn lend_shortcuts(&self, cx: &mut Context) {
        let address = |store: &Option<Arc<dyn ShortcutStore>>| {
            store.as_ref().map(|store| Arc::as_ptr(store).cast::<()>())
        };
        if address(&cx.filed_shortcuts) != address(&self.shortcuts) {
            cx.filed_shortcuts.clone_from(&self.shortcuts);
        }
    }

    /// The places at which samples are kept. If they are still to be chosen, that is done now,
    /// on the way to making `row`.
    #[inline]
    pub fn stops(&self, row: Option<u64>) -> &[Stop] {
        match &self.branch.auto {
            Some(auto) => self.stops_at(auto.choice().unwrap_or_else(|| self.choose(auto, row))),
            None => &self.stops,
        }
    }

    /// Whether there are any, or still may be.
    pub fn may_stop(&self) -> bool {
        self.branch.auto.as_ref().is_some_and(|auto| auto.recall().is_none())
            || !self.known_stops().is_empty()
    }

    /// The places, as far as they are known.
    fn known_stops(&self) -> &[Stop] {
        self.branch.auto.as_ref().map_or(&self.stops, |auto| self.stops_at(auto.recall().flatten()))
    }

    fn stops_at(&self, choice: Option<usize>) -> &[Stop] {
        let stop =
            choice.map(|at| &self.candidates[at].stop).filter(|stop| stop.mark.bytes.is_none());
        stop.map_or(&[], std::slice::from_ref)
    }

    pub fn key_of(&self, row: u64) -> Result<RowKey, Fault> {
        Ok(RowKey { provenance: self.branch.source.provenance(row), key_hash: self.key_hash(row)? })
    }

    /// Has the source's remote files go through their cache, if they have one.
    pub fn route_bytes(&self) {
        let mark = match &self.branch.auto {
            // What is read ahead of the choice may turn out to be wanted.
            Some(auto) => auto.recall().unwrap_or(Some(0)).map(|at| &*auto.marks[at].1),
            None => self.marks().next(),
        };
        let bytes = mark.and_then(|mark| mark.bytes.as_ref()).map(Arc::downgrade);
        if bytes.is_some() || self.branch.auto.is_some() {
            self.branch.source.keep_bytes_in(bytes);
        }
    }

    pub fn is_cached(&self, row: u64) -> bool {
        let stops = self.known_stops();
        stops.iter().for_each(|stop| stop.mark.collection.catch_up());
        self.is_in(stops, row)
    }

    /// Whether `hint` is of use.
    pub fn takes_hints(&self) -> bool {
        self.branch.source.takes_hints() || self.may_bypass()
    }

    /// Whether a cached sample may be made again, with no block to be loaded for it.
    fn may_bypass(&self) -> bool {
        self.branch.auto.is_some() && self.branch.source.access() == Access::Direct
    }

    /// Has the system start to read what `row` will be made from, and says whether any of it is
    /// only on a disk. There are so many `workers`.
    pub fn hint(&self, row: u64, workers: usize) -> bool {
        let stops = self.known_stops();
        let outlook = match stops {
            [stop] if self.may_bypass() => {
                // Callables may hold the GIL.
                let makers = if stop.before.hops.is_empty() { workers } else { 1 };
                let key = stop.key(self.key_at_hand(row));
                key.map_or(Outlook::Absent, |key| stop.mark.collection.foresee(key, makers))
            }
            _ if self.is_cached(row) => Outlook::Ready,
            _ => Outlook::Absent,
        };
        let needs_source = matches!(outlook, Outlook::Absent | Outlook::PassedOver);
        let is_source_cold = needs_source && self.branch.source.hint(row);
        if outlook == Outlook::PassedOver && !is_source_cold {
            stops[0].mark.collection.note_warm_source();
        }
        is_source_cold || matches!(outlook, Outlook::Coming | Outlook::PassedOver)
    }

    /// Only frozen draws depend on the hash, and a wrong miss costs no more than a read.
    fn key_at_hand(&self, row: u64) -> RowKey {
        let source = &self.branch.source;
        RowKey {
            provenance: source.provenance(row),
            key_hash: source.key_hash_at_hand(row).unwrap_or(0),
        }
    }

    fn is_in(&self, stops: &[Stop], row: u64) -> bool {
        let has = |key: RowKey| {
            stops.iter().any(|stop| stop.key(key).is_some_and(|key| stop.mark.collection.has(key)))
        };
        !stops.is_empty() && has(self.key_at_hand(row))
    }

    /// Leaves out of `rows` those that the source need not give.
    pub fn drop_cached(&self, rows: &mut Vec<Range<u64>>) {
        let stops = self.known_stops();
        if !stops.is_empty() {
            stops.iter().for_each(|stop| stop.mark.collection.catch_up());
            let missing = rows.drain(..).flatten().filter(|&row| !self.is_in(stops, row));
            *rows = missing.map(|row| row..row + 1).collect();
        }
    }

    /// Makes a sample from the last of `stops` that has it, and leaves it at those that want it.
    pub fn make_by_stops(
        &self,
        stops: &[Stop],
        (key, mut input): (RowKey, Input),
        cx: &mut Context,
        row: &mut Row,
        mut seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Fault> {
        let (seed, mut tries) = (cx.sample_seed, 0);
        loop {
            let key = RowKey { provenance: key.provenance.filter(|_| tries < MOST_TRIES), ..key };
            let result = self.try_stops(stops, (key, &mut input), cx, row, seat.as_deref_mut());
            (cx.sample_seed, cx.files_read, cx.may_crop_later) = (seed, None, false);
            tries = match result {
                Ok(()) => return Ok(()),
                Err(Setback::LookAgain) => tries + 1,
                Err(Setback::GoWithout(_))
                    if tries < MOST_TRIES && matches!(input, Input::Unread(_)) =>
                {
                    MOST_TRIES
                }
                Err(Setback::GoWithout(fault) | Setback::Final(fault)) => return Err(fault),
            };
        }
    }

    fn try_stops(
        &self,
        stops: &[Stop],
        (key, input): (RowKey, &mut Input),
        cx: &mut Context,
        row: &mut Row,
        seat: Option<&mut Seat<'_>>,
    ) -> Result<(), Setback> {
        let (actions, hit) = self.look_up(stops, (key, input), cx)?;
        let setback = |fault| match &hit {
            Some(hit) if hit.has_failed() => Setback::LookAgain,
            _ => Setback::Final(fault),
        };
        let goes_without = hit.is_none() && actions.iter().all(|own| matches!(own, Action::Pass));
        let timer = stops
            .first()
            .filter(|_| goes_without)
            .and_then(|stop| stop.mark.collection.time_uncached());
        let (passed, ahead) = stops.split_at(stops.len() - actions.len());
        let mut ahead: Vec<_> = ahead.iter().zip(actions.into_iter().rev()).collect();
        // A cache that is full is passed at full speed, with the steps on both sides fused.
        while ahead
            .pop_if(|(stop, own)| matches!(own, Action::Pass) && !stop.mark.is_frozen)
            .is_some()
        {}
        let may_start_again = ahead
            .iter()
            .any(|(_, own)| matches!(own, Action::Check(..) | Action::RepeatAndStore(_)));
        let mut files = Vec::new();
        match (passed.last().zip(hit.as_ref()), input) {
            (Some((stop, hit)), input) => {
                files = stop.restore(hit, &*self.branch.source, input, cx, row).map_err(setback)?;
                cx.lap(READ);
            }
            (None, Input::Unread(number)) => self.read(*number, cx, row).map_err(Setback::Final)?,
            (None, Input::Read(values)) if may_start_again => {
                row.values = validation::duplicate(values).map_err(Setback::Final)?;
            }
            (None, Input::Read(values)) => row.values = std::mem::take(values),
        }
        let asks_servers =
            ahead.iter().any(|(stop, _)| !stop.mark.collection.cache().options().vouches());
        let (seed, mut rest) =
            (cx.sample_seed, passed.last().map_or(&self.whole, |stop| &stop.rest));
        self.begin_cached_steps(key, FilesRead { asks_servers, files }, cx);
        for (stop, action) in ahead {
            let repeats = matches!(action, Action::RepeatAndStore(_));
            let snapshot = if repeats { stop.snapshot(row).map_err(setback)? } else { None };
            stop.before.run(row, cx, None).map_err(|fault| match setback(fault) {
                Setback::Final(fault) if fault.is_bad_data() && stop.before.hops.is_empty() => {
                    Setback::GoWithout(fault)
                }
                other => other,
            })?;
            cx.enter(stop.timer);
            match action {
                Action::Pass => {}
                Action::Store(mut claim) | Action::RepeatAndStore(mut claim) => {
                    hit.iter().for_each(|hit| claim.expire_with(hit));
                    stop.store(claim, row, snapshot.as_ref(), cx)?;
                }
                Action::Check(found, digest) => stop.check(&found, digest, row, cx)?,
            }
            cx.lap(stop.timer);
            row.reopen();
            rest = &stop.rest;
        }
        (cx.sample_seed, cx.files_read, cx.may_crop_later) = (seed, None, false);
        rest.run(row, cx, seat).map_err(setback)?;
        if let Some(finish) = timer {
            finish();
        }
        Ok(())
    }

    /// Sets up `cx` for steps whose results go into a cache, and so are the same in every epoch.
    fn begin_cached_steps(&self, key: RowKey, files: FilesRead, cx: &mut Context) {
        cx.files_read = Some(files);
        cx.may_crop_later = self.may_bypass();
        cx.sample_seed = combine(combine(derive(Purpose::Draws, 0, 0), key.key_hash), 0);
    }

    /// The last hit that can be trusted, and an action for each later stop, the last one first.
    fn look_up(
        &self,
        stops: &[Stop],
        (key, input): (RowKey, &Input),
        cx: &mut Context,
    ) -> Result<(Vec<Action>, Option<Arc<Hit>>), Setback> {
        let mut actions = Vec::new();
        // A check is of no use if it starts from an unchecked entry of an earlier cache.
        let mut is_checking = false;
        for (at, stop) in stops.iter().enumerate().rev() {
            cx.enter(stop.timer);
            let collection = &stop.mark.collection;
            let is_random = collection.is_random();
            if is_random && !collection.cache().is_automatic() {
                return Err(Setback::Final(stop.randomness_fault()));
            }
            let key = stop.key(key).filter(|_| !is_random);
            let lookup = key.map_or_else(|| collection.miss(None), |key| collection.look_up(key));
            cx.lap(stop.timer);
            let hit = match lookup {
                Lookup::Hit(hit) => hit,
                Lookup::Miss(claim) => {
                    actions.push(match claim {
                        Some(claim) if stop.picks_for_repeat() => Action::RepeatAndStore(claim),
                        claim => claim.map_or(Action::Pass, Action::Store),
                    });
                    continue;
                }
            };
            if !collection.label().needs_validation {
                return Ok((actions, Some(hit)));
            }
            if !is_checking && collection.wants_audit() {
                self.audit(&stops[..=at], &hit, cx).map_err(Setback::Final)?;
                cx.lap(stop.timer);
            }
            if collection.has_discarded(&hit) {
                hit.reject();
                return Err(Setback::LookAgain);
            }
            if !(is_checking || collection.picks_for_check()) {
                return Ok((actions, Some(hit)));
            }
            is_checking = true;
            // An entry that is damaged, or whose files have changed, says nothing about the code.
            let restored = stop.restore(&hit, &*self.branch.source, input, cx, &mut Row::default());
            match restored.and_then(|_| hit.digest()) {
                Ok(digest) => actions.push(Action::Check(hit, digest)),
                Err(_) if hit.has_failed() => return Err(Setback::LookAgain),
                Err(fault) => return Err(Setback::Final(fault)),
            }
        }
        Ok((actions, None))
    }
}
