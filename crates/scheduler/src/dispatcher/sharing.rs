//! Moving work from members that fall behind to those that would idle.
//!
//! Where that costs nothing, rows move at once. Otherwise a whole slot moves for good, and only if
//! it was never read, its owner has lagged for a while, or the taker has idled for a while.

use std::collections::BTreeSet;

use feedline_core::lower_median;

use super::member::Member;
use super::{Dispatcher, Id, LOCAL, Locality};
use crate::SeqNo;

/// A request is overdue after this many times the usual, and at least this many seconds, since the
/// usual ones may have been far shorter than whole.
const TIMES_THE_USUAL: f64 = 3.0;
const MIN_OVERDUE: f64 = 1.0;
const FIRST_OVERDUE: f64 = 5.0;
/// An actor whose rows others have taken over is abandoned after this long, or this many times
/// overdue.
const MIN_HOPELESS: f64 = 60.0;
const TIMES_OVERDUE: f64 = 10.0;
/// A member that lags for this many seconds loses slots.
const MAX_LAG_SECONDS: f64 = 2.0;
/// So does any to one that has idled for this share of about this many seconds.
const IDLE_SHARE: f64 = 0.08;
const IDLE_MEMORY: f64 = 5.0;
/// It gets only a part of a request at a time, since the slots stay with it.
const STEPS_PER_REQUEST: usize = 4;
/// Threads that have no share of their own take this many rows at a time, when they must take over.
const TAKEOVER_ROWS: usize = 64;
/// This many rows at the head of a queue are looked through for slots that may move.
const MAX_SEARCHED: usize = 512;

/// How the loader is doing.
#[derive(Clone, Copy, Default)]
pub struct Situation {
    /// Whether the loop may soon have to wait.
    pub is_low: bool,
    pub has_idle_thread: bool,
    pub local_threads: usize,
    /// One local thread's seconds for a row.
    pub local_row_seconds: Option<f64>,
}

impl<T> Dispatcher<T> {
    /// Checks every member, and rebalances. Returns the actors that seem stuck for good.
    pub fn share(&mut self, now: f64, situation: Situation) -> Vec<Id> {
        let seconds = now - std::mem::replace(&mut self.looked, now);
        let local = self.member(LOCAL);
        local.threads = situation.local_threads;
        local.row_seconds = situation.local_row_seconds;
        self.resize();
        let overdue = self.judge(now);
        let has_actor = self.members.iter().any(|(&id, member)| id != LOCAL && !member.is_late);
        let ids: Vec<Id> = self.members.keys().copied().collect();
        let laggards = self.laggards();
        for &id in &ids {
            let member = &self.members[&id];
            let can_help = situation.has_idle_thread && (member.threads > 0 || !has_actor);
            let has_room =
                if id == LOCAL { can_help } else { member.has_room() && !member.is_late };
            let has_nothing = member.flights.is_empty() && !self.has_row_to_send(member);
            let is_idle = if id == LOCAL { can_help } else { has_nothing };
            let giver = has_room.then(|| self.giver_for(id, &laggards, situation.is_low)).flatten();
            let could_help = is_idle && situation.is_low && giver.is_some();
            let weight = (seconds / IDLE_MEMORY).min(0.02);
            let member = self.member(id);
            member.idle += weight * (f64::from(could_help) - member.idle);
            if !(is_idle && self.reissue_to(id, now - overdue, situation.is_low))
                && let Some(giver) = giver
            {
                self.take_over((id, is_idle), giver, now);
            }
        }
        let since = now - MIN_HOPELESS.max(TIMES_OVERDUE * overdue);
        let is_stuck = |member: &Member| {
            let is_done = |seqs: &[SeqNo]| seqs.iter().all(|own| !self.rows.contains_key(own));
            member.flights.values().any(|flight| flight.sent < since && is_done(&flight.seqs))
        };
        ids.into_iter().filter(|id| is_stuck(&self.members[id])).collect()
    }

    /// Marks the members that lag, and returns the seconds after which a request is overdue.
    fn judge(&mut self, now: f64) -> f64 {
        let working = || self.members.values().filter(|member| member.threads > 0);
        let row_seconds = lower_median(working().filter_map(|member| member.row_seconds));
        let usual = lower_median(working().filter_map(|member| member.latency));
        let overdue = usual.map_or(FIRST_OVERDUE, |usual| MIN_OVERDUE.max(TIMES_THE_USUAL * usual));
        for member in self.members.values_mut() {
            member.is_late = member.flights.values().any(|flight| now - flight.sent > overdue);
            let times = member.row_seconds.zip(row_seconds);
            let is_slow = times.is_some_and(|(own, usual)| own > TIMES_THE_USUAL * usual);
            member.lags_since =
                (member.is_late || is_slow).then(|| member.lags_since.unwrap_or(now));
        }
        overdue
    }

    fn member(&mut self, id: Id) -> &mut Member {
        self.members.get_mut(&id).expect("the id is a current member's")
    }

    fn head(&self, id: Id) -> u64 {
        self.members[&id].queue.first().map_or(self.assigned, |first| self.rows[first].number)
    }

    /// The local threads and the actor that is furthest behind, if they have more than they can take.
    fn laggards(&self) -> Vec<Id> {
        let has_backlog = |member: &Member| {
            member.queue.len() > if member.lags_since.is_some() { 0 } else { member.chunk }
        };
        let actors = self.members.iter().filter(|&(&id, _)| id != LOCAL);
        let actors = actors.filter(|&(_, own)| !own.has_room() && has_backlog(own));
        let last = actors.map(|(&id, _)| id).min_by_key(|&id| self.head(id));
        last.into_iter().chain(has_backlog(&self.members[&LOCAL]).then_some(LOCAL)).collect()
    }

    /// The one of `laggards` that `taker` should help.
    fn giver_for(&self, taker: Id, laggards: &[Id], is_low: bool) -> Option<Id> {
        let own = &self.members[&taker];
        let head = self.head(taker);
        let has_time = taker == LOCAL || own.queue.len() < own.chunk || !self.has_row_to_send(own);
        let looks_ahead =
            (has_time || self.terms.locality == Locality::Free) && own.lags_since.is_none();
        let needs_help = |&id: &Id| {
            // The local queue is always behind, since its rows wait for their batches to open.
            let is_behind = id != LOCAL && self.head(id) + self.lead as u64 / 4 < head;
            self.head(id) < head && (has_time && is_low || is_behind && looks_ahead)
        };
        laggards.iter().copied().filter(needs_help).min_by_key(|&id| self.head(id))
    }

    fn take_over(&mut self, (taker, is_idle): (Id, bool), giver: Id, now: f64) {
        let own = &self.members[&taker];
        let other = &self.members[&giver];
        let wanted = if own.threads == 0 { TAKEOVER_ROWS } else { own.chunk };
        let queue = &other.queue;
        let slot_of = |seq: &SeqNo| usize::from(self.rows[seq].sample.slot);
        let is_relief = own.lags_since.is_none()
            && other.lags_since.is_some_and(|since| now - since > MAX_LAG_SECONDS);
        let may_take_any = is_relief || is_idle && own.idle > IDLE_SHARE;
        let is_cold = |slot: usize| match (self.slots[slot].latest, self.terms.locality) {
            (Some(latest), Locality::Blocks) => latest + 2 * (self.lead as u64) < self.assigned,
            (latest, _) => latest.is_none(),
        };
        // A slow member must not get the rows that are needed soonest.
        let in_order = || -> Box<dyn Iterator<Item = &SeqNo>> {
            if own.lags_since.is_some() {
                Box::new(queue.iter().rev())
            } else {
                Box::new(queue.iter())
            }
        };
        let lends_rows = self.terms.locality == Locality::Free
            || own.threads == 0
            || other.is_late && !may_take_any;
        let may_move = |slot| {
            lends_rows || may_take_any || is_idle && is_cold(slot) || self.slots[slot].is_shared
        };
        let first = in_order().take(MAX_SEARCHED.max(wanted)).filter(|seq| may_move(slot_of(seq)));
        let mut moving: Vec<SeqNo> = first.take(wanted).copied().collect();
        let mut slots = BTreeSet::new();
        if !lends_rows && let Some(first) = moving.first().map(slot_of) {
            // A slot brings all its rows along, so few are taken.
            let rows = queue.iter().filter(|seq| slot_of(seq) == first).count();
            if 2 * rows > queue.len() && rows > 2 * wanted {
                moving.retain(|seq| slot_of(seq) == first);
                self.slots[first].is_shared = true;
            } else {
                let wanted = if is_relief { wanted } else { wanted.div_ceil(STEPS_PER_REQUEST) };
                slots.extend(moving.iter().take(wanted.div_ceil(rows)).map(slot_of));
                moving =
                    queue.iter().filter(|seq| slots.contains(&slot_of(seq))).copied().collect();
            }
        }
        for slot in slots {
            self.slots[slot].owner = taker;
        }
        self.counts.taken_over += moving.len() as u64;
        for seq in moving {
            self.queue(seq, Some(taker));
        }
    }

    /// Gives `taker` the rows of the oldest request that was sent `before`, if they will be missed.
    fn reissue_to(&mut self, taker: Id, before: f64, is_low: bool) -> bool {
        let is_missed = |seq: &SeqNo| {
            self.rows
                .get(seq)
                .is_some_and(|row| is_low || row.number + self.lead as u64 / 2 < self.assigned)
        };
        let flights = self.members.values_mut().flat_map(|member| member.flights.values_mut());
        let late = flights.filter(|flight| flight.sent < before && !flight.is_reissued);
        let Some(flight) = late
            .filter(|flight| flight.seqs.iter().any(is_missed))
            .min_by_key(|flight| flight.seqs[0])
        else {
            return false;
        };
        flight.is_reissued = true;
        for seq in flight.seqs.clone() {
            self.counts.reissued += u64::from(self.rows.contains_key(&seq));
            self.queue(seq, Some(taker));
        }
        true
    }
}
