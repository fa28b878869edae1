//! Which member loads which sample. This is plain state, which is given the time in seconds. Rows
//! are assigned to the queue of their slot's owner, and an actor takes its queue a request at a
//! time. A row stays here until a local thread takes it: loaded already, or still to be loaded.

mod member;
mod ring;
mod sharing;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use self::member::MAX_REQUESTS_IN_FLIGHT;
use self::member::{Flight, Member};
pub use self::sharing::Situation;
use crate::SeqNo;

/// Names an actor. No number is used twice.
pub type Id = u32;
/// The loader's own threads.
pub const LOCAL: Id = 0;

/// Rows are assigned for this many seconds of all members' work, and for at least this many
/// requests each.
const LEAD_SECONDS: f64 = 1.0;
const LEAD_REQUESTS: usize = 8;
const MAX_LEAD: usize = 1 << 17;
/// Without actors, rows take no memory until their batch has some.
const LOCAL_LEAD: usize = 4096;
/// A row that this many requests have not brought may be the cause, and is loaded here.
const MAX_TRIES: u8 = 2;

/// What it costs to have another member than its owner make a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Locality {
    /// Next to nothing.
    Free,
    /// Loading its block again.
    Blocks,
    /// A miss in a cache.
    Cached,
}

pub struct Terms {
    pub locality: Locality,
    /// How much of the dataset each slot has.
    pub weights: Vec<u32>,
    /// The local threads that take a share. With 0, they load only what no actor can.
    pub local_threads: usize,
    /// The bytes for rows that are on their way, or wait for their batch.
    pub memory: usize,
    pub batch_rows: usize,
}

/// What a row stands for.
#[derive(Clone, Copy)]
pub struct Sample {
    pub index: u64,
    pub rng_root: u64,
    pub slot: u16,
}

struct Row {
    sample: Sample,
    /// How many were assigned before it.
    number: u64,
    /// The queue that it waits in, if any.
    queue: Option<Id>,
    tries: u8,
    /// Whether its member has begun to read it ahead.
    is_announced: bool,
    /// The actor on which it failed, and how.
    failure: Option<(Id, String)>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    owner: Id,
    /// The owner by the hash alone.
    hashed: Id,
    /// The number of its latest row that was started.
    latest: Option<u64>,
    /// Whether it is too large for one member.
    is_shared: bool,
}

/// Totals since the dispatcher was created.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Rows whose actor was lost.
    pub redone: u64,
    /// Rows that were issued a second time, since their actor was late.
    pub reissued: u64,
    /// Rows that left their owner's queue.
    pub taken_over: u64,
    pub failed: u64,
}

pub struct Dispatcher<T> {
    terms: Terms,
    slots: Vec<Slot>,
    members: BTreeMap<Id, Member>,
    /// Those that wait in a queue or are on their way.
    rows: BTreeMap<SeqNo, Row>,
    /// Those of them that only a local thread may make.
    must_be_local: BTreeSet<SeqNo>,
    arrived: BTreeMap<SeqNo, T>,
    assigned: u64,
    lead: usize,
    /// What a row takes on its way, once that is known.
    row_bytes: Option<usize>,
    requests: u64,
    /// When the members were last looked at.
    looked: f64,
    pub counts: Counts,
}

impl<T> Dispatcher<T> {
    pub fn new(terms: Terms) -> Self {
        let mut dispatcher = Self {
            slots: vec![Slot::default(); terms.weights.len()],
            members: BTreeMap::from([(LOCAL, Member::new(0, terms.local_threads))]),
            rows: BTreeMap::new(),
            must_be_local: BTreeSet::new(),
            arrived: BTreeMap::new(),
            assigned: 0,
            lead: 1,
            row_bytes: None,
            requests: 0,
            looked: 0.0,
            counts: Counts::default(),
            terms,
        };
        dispatcher.resize();
        dispatcher
    }

    /// Forgets all rows. Those that had arrived are returned, since dropping them may run user code.
    pub fn clear(&mut self) -> BTreeMap<SeqNo, T> {
        self.members.values_mut().for_each(Member::forget_rows);
        self.rows.clear();
        self.must_be_local.clear();
        std::mem::take(&mut self.arrived)
    }

    /// Sets the batch size and the memory budget in its terms.
    pub fn set_room(&mut self, batch_rows: usize, memory: usize) {
        self.terms.batch_rows = batch_rows;
        self.terms.memory = memory;
        self.resize();
    }

    /// How many more rows it would take.
    pub fn room(&self) -> usize {
        self.lead.saturating_sub(self.rows.len() + self.arrived.len())
    }

    pub fn assign(&mut self, seq: SeqNo, sample: Sample) {
        let number = self.assigned;
        self.assigned += 1;
        let row = Row { sample, number, queue: None, tries: 0, is_announced: false, failure: None };
        self.rows.insert(seq, row);
        self.queue(seq, None);
    }

    /// Puts the row into the queue of `member`, or of its owner.
    fn queue(&mut self, seq: SeqNo, member: Option<Id>) {
        self.unqueue(seq);
        let Some(row) = self.rows.get_mut(&seq) else { return };
        if row.tries >= MAX_TRIES {
            self.must_be_local.insert(seq);
            return;
        }
        let id = member.unwrap_or(self.slots[usize::from(row.sample.slot)].owner);
        row.queue = Some(id);
        row.is_announced = false;
        if let Some(member) = self.members.get_mut(&id) {
            member.queue.insert(seq);
        }
    }

    fn unqueue(&mut self, seq: SeqNo) {
        let queue = self.rows.get_mut(&seq).and_then(|row| row.queue.take());
        if let Some(member) = queue.and_then(|id| self.members.get_mut(&id)) {
            member.queue.remove(&seq);
        }
        self.must_be_local.remove(&seq);
    }

    /// Takes the row out of its queue, since some member starts on it.
    fn start(&mut self, seq: SeqNo) -> &mut Row {
        self.unqueue(seq);
        let row = self.rows.get_mut(&seq).expect("queues hold only rows that are here");
        self.slots[usize::from(row.sample.slot)].latest = Some(row.number);
        row
    }

    /// The first row that no local thread has taken.
    pub fn first(&self) -> Option<SeqNo> {
        self.rows.keys().take(1).chain(self.arrived.keys().take(1)).min().copied()
    }

    pub fn first_arrived(&self) -> Option<SeqNo> {
        self.arrived.keys().next().copied()
    }

    /// Up to `max` rows in a row, from the first that has arrived on.
    pub fn take_arrived(&mut self, max: usize) -> Vec<T> {
        let first = self.first_arrived().unwrap_or(0);
        (first..first + max as u64).map_while(|seq| self.arrived.remove(&seq)).collect()
    }

    /// The next row for a local thread to load.
    pub fn first_local(&self) -> Option<SeqNo> {
        let assigned = self.members[&LOCAL].queue.first();
        self.must_be_local.first().into_iter().chain(assigned).min().copied()
    }

    /// Gives it to that thread, and returns where it has failed, if it has.
    pub fn take_local(&mut self, seq: SeqNo) -> Option<(Id, String)> {
        self.start(seq);
        self.rows.remove(&seq)?.failure
    }

    /// The local queue's next indices, once half of the `prefetch_depth` that was read ahead is used up.
    pub fn announce_local(&mut self, prefetch_depth: usize) -> Vec<u64> {
        let queue = &self.members[&LOCAL].queue;
        let is_new = |seq: &SeqNo| !self.rows[seq].is_announced;
        if !queue.first().into_iter().chain(queue.iter().nth(prefetch_depth / 2)).any(is_new) {
            return Vec::new();
        }
        let announce = |seq| {
            let row = self.rows.get_mut(seq)?;
            (!std::mem::replace(&mut row.is_announced, true)).then_some(row.sample.index)
        };
        queue.iter().take(prefetch_depth).filter_map(announce).collect()
    }

    /// Takes on an actor. The same `name` gets the same slots in every run.
    pub fn join(&mut self, id: Id, name: u64, threads: usize) {
        self.members.insert(id, Member::new(name, threads));
        self.reassign();
    }

    /// Gives the actor's rows and slots to the others. If it `is_lost`, they may have killed it.
    pub fn leave(&mut self, id: Id, is_lost: bool) {
        let Some(member) = self.members.remove(&id) else { return };
        self.reassign();
        for Flight { seqs, is_reissued, .. } in member.flights.into_values() {
            for seq in seqs.into_iter().filter(|_| !is_reissued) {
                let Some(row) = self.rows.get_mut(&seq) else { continue };
                row.tries -= u8::from(!is_lost);
                self.counts.redone += u64::from(is_lost);
                self.queue(seq, None);
            }
        }
    }

    fn reassign(&mut self) {
        let (ids, members): (Vec<Id>, Vec<_>) =
            self.members.iter().map(|(&id, member)| (id, (member.name, member.threads))).unzip();
        for (slot, owner) in self.slots.iter_mut().zip(ring::assign(&self.terms.weights, &members))
        {
            // A slot that was taken over stays where it is, unless the change concerns it.
            if slot.hashed != ids[owner] || !self.members.contains_key(&slot.owner) {
                slot.owner = ids[owner];
                slot.hashed = ids[owner];
            }
        }
        let waiting = self.rows.iter().filter(|(_, row)| row.queue.is_some());
        let waiting: Vec<SeqNo> = waiting.map(|(&seq, _)| seq).collect();
        for seq in waiting {
            self.queue(seq, None);
        }
        self.resize();
    }

    /// More may have been assigned than there is room for, before the lead was shortened.
    fn has_row_to_send(&self, member: &Member) -> bool {
        let fits = |&first| self.arrived.len() < self.lead || Some(first) < self.first_arrived();
        member.queue.first().is_some_and(fits)
    }

    /// The next request that is due: its actor, its number and its samples. If it `is_urgent`, an
    /// idle actor does not wait for a whole one.
    pub fn request(&mut self, now: f64, is_urgent: bool) -> Option<(Id, u64, Vec<Sample>)> {
        let is_due = |&(&id, member): &(&Id, &Member)| {
            let is_pressing =
                |first| is_urgent || self.rows[first].number + self.lead as u64 / 2 < self.assigned;
            id != LOCAL
                && member.has_room()
                && self.has_row_to_send(member)
                && (member.queue.len() >= member.chunk
                    || member.flights.is_empty() && member.queue.first().is_some_and(is_pressing))
        };
        let (&id, member) = self.members.iter().find(is_due)?;
        let seqs: Vec<SeqNo> = member.queue.iter().take(member.chunk).copied().collect();
        let start = |&seq| {
            let row = self.start(seq);
            row.tries += 1;
            row.sample
        };
        let samples: Vec<Sample> = seqs.iter().map(start).collect();
        self.requests += 1;
        let indices = samples.iter().map(|sample| sample.index).collect();
        let flight = Flight { seqs, indices, sent: now, is_reissued: false };
        self.members.get_mut(&id)?.flights.insert(self.requests, flight);
        Some((id, self.requests, samples))
    }

    /// Takes in the rows of a request, each with its seconds. `bytes` is the size of all.
    ///
    /// It returns their indices, and how many were still wanted.
    pub fn answer(
        &mut self,
        (id, request): (Id, u64),
        rows: Vec<(f64, Result<T, String>)>,
        bytes: usize,
        now: f64,
    ) -> Option<(Vec<u64>, usize)> {
        let member = self.members.get_mut(&id)?;
        let Flight { seqs, indices, sent, .. } = member.flights.remove(&request)?;
        member.learn(rows.iter().map(|(seconds, _)| seconds).sum(), rows.len(), now - sent);
        // The forecast rises at once, and falls slowly.
        let earlier = self.row_bytes.map_or(0, |bytes| bytes - bytes / 16);
        self.row_bytes = Some(earlier.max(bytes / rows.len().max(1)));
        let mut rows = rows.into_iter();
        let mut used = 0;
        for seq in seqs {
            let loaded = rows.next().map_or(Err("it gave no result".into()), |(_, loaded)| loaded);
            self.unqueue(seq);
            match (loaded, self.rows.get_mut(&seq)) {
                (_, None) => {}
                (Ok(loaded), Some(_)) => {
                    self.rows.remove(&seq);
                    self.arrived.insert(seq, loaded);
                    used += 1;
                }
                // A local thread meets the same error, and knows what to do about it.
                (Err(why), Some(row)) => {
                    row.tries = MAX_TRIES;
                    row.failure = Some((id, why));
                    self.counts.failed += 1;
                    self.queue(seq, None);
                }
            }
        }
        Some((indices, used))
    }

    /// Sets each member's requests, and the lead, by their speeds and within the memory.
    fn resize(&mut self) {
        let fitting = self.row_bytes.map_or(MAX_LEAD, |bytes| self.terms.memory / bytes.max(1));
        let threads = self.members.values().map(|member| member.threads).sum::<usize>().max(1);
        let mut rate = 0.0;
        let mut rows = 0;
        for member in self.members.values_mut() {
            let share = fitting.saturating_mul(member.threads) / threads;
            member.resize(self.row_bytes, share / LEAD_REQUESTS * 2);
            rate += member.rate();
            rows += member.chunk;
        }
        let wanted = ((LEAD_SECONDS * rate) as usize).max(LEAD_REQUESTS * rows);
        // Until a row has shown its size, each thread gets few.
        let wanted =
            if self.row_bytes.is_some() { wanted.max(2 * self.terms.batch_rows) } else { wanted };
        let is_alone = self.members.len() == 1;
        self.lead = if is_alone { LOCAL_LEAD } else { wanted.min(fitting).clamp(1, MAX_LEAD) };
    }

    /// The share of the dataset that `id` owns.
    pub fn share_of(&self, id: Id) -> f64 {
        let weights = || self.terms.weights.iter().copied().map(f64::from);
        let own = weights().zip(&self.slots).filter(|(_, slot)| slot.owner == id);
        own.fold(0.0, |sum, (weight, _)| sum + weight) / weights().sum::<f64>().max(1.0)
    }

    /// The share of the actors that have a request. With no actor, it is 1.
    pub fn engaged(&self) -> f64 {
        let engaged = self.members.values().filter(|member| !member.flights.is_empty()).count();
        if self.members.len() == 1 { 1.0 } else { engaged as f64 / (self.members.len() - 1) as f64 }
    }

    /// Whether any row is waiting or on its way.
    pub fn is_busy(&self) -> bool {
        !self.rows.is_empty()
    }

    /// The bytes of the rows that have arrived, and wait for their batch.
    pub fn waiting_bytes(&self) -> usize {
        self.arrived.len() * self.row_bytes.unwrap_or(0)
    }
}
