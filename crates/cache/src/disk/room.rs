//! Making room in a folder that is full.
//!
//! A collection never evicts its own useful entries: over shuffled epochs, each would be gone just
//! before it is wanted again. Other collections go, and segments that have become useless.

use std::collections::HashMap;
use std::io;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::About;
use super::catalogue::TOUCH_INTERVAL;
use super::folder::{Folder, Ledger, Segment, Stock};
use crate::shortcuts;

/// A span has as many lookups as this many passes over the source.
const PASSES_PER_SPAN: u64 = 3;
/// Times are only noted now and then, so a span lasts at least this long, in milliseconds.
const SHORTEST_SPAN: u64 = 4 * TOUCH_INTERVAL;

/// How far the use of a collection has come. All zeros is the initial state.
#[derive(Default)]
#[repr(C)]
pub struct Usage {
    opened: AtomicU64,
    lookups: AtomicU64,
    /// When the running span began, and the one before it.
    starts: [AtomicU64; 2],
}

/// A `Usage`, which may lie in memory that worker processes share, since they last for one pass.
pub type SharedUsage = Box<dyn Deref<Target = Usage> + Send + Sync>;

/// Tells what is in use from what is not, by this rank's own progress.
pub struct Horizon {
    span: u64,
    usage: SharedUsage,
}

impl Horizon {
    pub fn new(rows: u64, now: u64, usage: SharedUsage) -> Self {
        for time in [&usage.opened, &usage.starts[0]] {
            let _ = time.compare_exchange(0, now, Relaxed, Relaxed);
        }
        Self { span: rows.saturating_mul(PASSES_PER_SPAN), usage }
    }

    pub fn count_lookup(&self, now: u64) {
        let Usage { lookups, starts: [running, earlier], .. } = &**self.usage;
        if lookups.fetch_add(1, Relaxed) >= self.span && now > running.load(Relaxed) + SHORTEST_SPAN
        {
            lookups.store(0, Relaxed);
            earlier.store(running.swap(now, Relaxed), Relaxed);
        }
    }

    /// What was last used before this has not been wanted for a whole span.
    fn idle_since(&self) -> u64 {
        self.usage.starts[1].load(Relaxed).saturating_sub(TOUCH_INTERVAL)
    }
}

/// A collection that wants room.
pub struct Tenant<'a> {
    pub name: &'a str,
    pub about: &'a About,
    pub horizon: &'a Horizon,
    /// The bytes that can still be hit, in each of its segments that nobody is writing to.
    pub useful: HashMap<u32, u64>,
}

impl Tenant<'_> {
    /// Deletes what it may until `needed` more bytes fit `budget`. Needs the lock on sizes.
    pub fn make_room(&self, folder: &Folder, budget: u64, needed: u64) -> io::Result<Ledger> {
        let mut stocks = folder.stocks();
        let mut ledger = folder.recounted(&stocks);
        let (target, idle_since) = (budget.saturating_sub(needed), self.horizon.idle_since());
        let mut own = stocks.extract_if(.., |stock| stock.name == self.name).last();
        if let Some(own) = &mut own {
            let is_useless = |segment: &&Segment| {
                let is_mostly_dead = |&useful: &u64| useful < segment.bytes / 2;
                self.useful.get(&segment.number).is_some_and(is_mostly_dead)
                    || segment.last_used < idle_since
            };
            for segment in own.segments.iter().filter(is_useless).copied().collect::<Vec<_>>() {
                if ledger.used > target {
                    own.remove_segment(segment.number, &mut ledger)?;
                }
            }
        }
        // What has been used since this one began, such as a validation set, would only come back.
        let unused_since = self.horizon.usage.opened.load(Relaxed).max(idle_since);
        for stock in stocks.iter_mut().filter(|stock| stock.last_used <= unused_since) {
            if ledger.used > target && !self.needs(stock, budget) {
                stock.shrink(target, &mut ledger)?;
            }
        }
        // Its budget was larger in an earlier run.
        while let Some(own) =
            own.as_mut().filter(|own| own.bytes > budget && !own.segments.is_empty())
        {
            own.remove_segment(own.segments[0].number, &mut ledger)?;
        }
        Ok(ledger)
    }

    /// Its source's indexes are first asked for only after a miss has wanted room.
    fn needs(&self, stock: &Stock, budget: u64) -> bool {
        let is_own_indexes = |about: About| {
            about.steps == [shortcuts::STEP]
                && (&about.source, &about.version) == (&self.about.source, &self.about.version)
        };
        stock.bytes <= budget / 2 && stock.about().is_some_and(is_own_indexes)
    }
}
