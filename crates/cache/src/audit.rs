//! The audit at the start of a pass: recomputing entries from all over a source, whatever the
//! order of the pass, before any hit is served.
//!
//! Each worker that finds a hit takes probes until none is left, and then waits for the others'.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::{Duration, Instant};

use feedline_core::Fault;
use feedline_core::seed::combine;

use crate::validation::MAX_HURRIED_REPEAT_TIME;
use crate::{Collection, Hit};

/// With so many rows from `spread_row`, every run of a tenth of the rows has one.
pub const MIN_PROBES: u64 = 16;
const MAX_PROBES: u64 = 64;
const ENTRIES_PER_PROBE: u64 = 32;
/// The most rows that are tried in search of those that have an entry.
const MAX_CANDIDATES: u64 = 1024;
/// Others' probes are awaited for this long, or for so many times a sample's cost.
const MIN_PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_FACTOR: u32 = 10;
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// 2^64 divided by the golden ratio.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The `nth` of a sequence of rows below `rows`, any start of which is spread evenly. It has no
/// fixed stride that a pattern in the data could match. `phase` rotates it.
pub fn spread_row(nth: u64, phase: u64, rows: u64) -> u64 {
    let fraction = nth.wrapping_mul(GOLDEN_STEP).wrapping_add(phase);
    ((u128::from(fraction) * u128::from(rows)) >> 64) as u64
}

/// A count that starts at 0 in every pass. The high half is the number of the pass.
#[derive(Default)]
#[repr(transparent)]
pub struct PassCount(AtomicU64);

impl PassCount {
    /// A pass that has been overtaken shares the count of the later one.
    fn count_in(word: u64, pass: u32) -> u32 {
        if (word >> 32) as u32 >= pass { word as u32 } else { 0 }
    }

    pub fn get(&self, pass: u32) -> u32 {
        Self::count_in(self.0.load(Acquire), pass)
    }

    /// Gives the count before. A pass that has been overtaken adds nothing.
    pub fn increment(&self, pass: u32) -> u32 {
        let next = |word: u64| {
            let count = Self::count_in(word, pass).saturating_add(1);
            ((word >> 32) as u32 <= pass).then_some(u64::from(pass) << 32 | u64::from(count))
        };
        let (Ok(word) | Err(word)) = self.0.fetch_update(AcqRel, Acquire, next);
        Self::count_in(word, pass)
    }
}

/// How far the audit of one collection has come. All zeros is the initial state.
#[derive(Default)]
#[repr(C)]
pub struct Audit {
    begun: PassCount,
    ended: PassCount,
    matched: PassCount,
    candidates: PassCount,
    /// Above 0 once hits may be served.
    closed: PassCount,
    /// Above 0 if it fell short, so that hits are checked as they come instead.
    fell_short: PassCount,
    hits: PassCount,
}

/// What recomputing one row has shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    /// It has no entry.
    Absent,
    /// It could not be read or computed.
    Failed,
    /// It equals its entry.
    Matched,
    /// It differs, and all entries have been discarded.
    Differed,
}

impl Audit {
    /// Whether the next hit is to be checked because the audit cannot vouch for it.
    pub fn picks_hit(&self, pass: u32, entries: u64) -> bool {
        if self.closed.get(pass) == 0 {
            return true;
        }
        let gap = (entries / MIN_PROBES).max(1);
        self.fell_short.get(pass) > 0
            && (u64::from(self.hits.increment(pass)) + u64::from(pass)).is_multiple_of(gap)
    }

    fn close(&self, pass: u32, fell_short: bool) {
        if fell_short {
            self.fell_short.increment(pass);
        }
        self.closed.increment(pass);
    }
}

impl Collection {
    pub(crate) fn pass(&self) -> u32 {
        self.board().passes.load(Relaxed) as u32
    }

    /// Whether hits have to wait for this pass's audit.
    pub fn wants_audit(&self) -> bool {
        self.validation().is_some_and(|own| own.audit.closed.get(self.pass()) == 0)
    }

    /// Takes part in the audit, for a worker that has found `hit`. It calls `probe` for some of
    /// the source's `rows`, of which at most `max_reads` may be read.
    pub fn audit(
        &self,
        hit: &Hit,
        rows: u64,
        max_reads: u64,
        mut probe: impl FnMut(u64) -> Result<Probe, Fault>,
    ) -> Result<(), Fault> {
        let Some(audit) = self.validation().map(|own| &own.audit) else { return Ok(()) };
        let (pass, started, cost) = (self.pass(), Instant::now(), hit.making().cost);
        let share = (self.label.entries / ENTRIES_PER_PROBE).clamp(MIN_PROBES, MAX_PROBES);
        let wanted = share.min(rows).min(max_reads) as u32;
        // Under a timeout, the time counts against the sample of `hit`.
        let is_hurried = self.board().is_hurried.load(Relaxed) != 0;
        if is_hurried && cost > MAX_HURRIED_REPEAT_TIME {
            audit.close(pass, true);
        }
        let patience = MIN_PATIENCE.max(cost.saturating_mul(PATIENCE_FACTOR));
        let mut waited_since = None;
        while audit.closed.get(pass) == 0 && self.pass() == pass {
            if audit.ended.get(pass) >= wanted {
                audit.close(pass, audit.matched.get(pass) < wanted);
            } else if is_hurried && started.elapsed() > MAX_HURRIED_REPEAT_TIME {
                break;
            } else if audit.begun.get(pass) < wanted && audit.begun.increment(pass) < wanted {
                let outcome = self.probe_next(audit, pass, (rows, wanted), &mut probe);
                match outcome {
                    Ok(Probe::Matched) => _ = audit.matched.increment(pass),
                    Ok(Probe::Differed) => audit.close(pass, false),
                    _ => {}
                }
                audit.ended.increment(pass);
                outcome?;
            } else if waited_since.get_or_insert_with(Instant::now).elapsed() > patience {
                // A worker has died or is stuck in its probe.
                audit.close(pass, true);
            } else {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        Ok(())
    }

    /// Probes the next row that has an entry.
    fn probe_next(
        &self,
        audit: &Audit,
        pass: u32,
        (rows, wanted): (u64, u32),
        probe: &mut impl FnMut(u64) -> Result<Probe, Fault>,
    ) -> Result<Probe, Fault> {
        let phase = combine(combine(self.cache.ticket.token, self.salt), pass.into());
        let takes_all = rows <= u64::from(wanted);
        let candidates = if takes_all { rows } else { MAX_CANDIDATES.min(rows.saturating_mul(2)) };
        while self.pass() == pass {
            let nth = u64::from(audit.candidates.increment(pass));
            if nth >= candidates {
                break;
            }
            let outcome = probe(if takes_all { nth } else { spread_row(nth, phase, rows) })?;
            if outcome != Probe::Absent {
                return Ok(outcome);
            }
        }
        Ok(Probe::Absent)
    }
}
