//! The audit at the start of a pass, which recomputes entries from all over a source before any hit
//! is served. It does not depend on the order of the pass.
//!
//! Each worker that finds a hit runs probes until none is left, and then waits for the other
//! workers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use feedline_core::Fault;
use feedline_core::seed::combine;

use crate::collection::Collection;
use crate::hit::Hit;
use crate::validation_state::Audit;

/// With this many rows from `spread_row`, every contiguous tenth of the rows has one.
pub const MIN_PROBES: u64 = 16;
const MAX_PROBES: u64 = 64;
const ENTRIES_PER_PROBE: u64 = 32;
/// The maximum number of rows that are tried in search of those with an entry.
const MAX_CANDIDATES: u64 = 1024;
/// A worker waits for the others' probes for this long, or for `WAIT_FACTOR` times a sample's cost.
const MIN_WAIT: Duration = Duration::from_secs(5);
const WAIT_FACTOR: u32 = 10;
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// The time that validation may add to one sample, if samples have a timeout.
pub const MAX_TIME_UNDER_TIMEOUT: Duration = Duration::from_millis(50);
/// 2^64 divided by the golden ratio.
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// The `nth` row of a low-discrepancy sequence below `rows`. Any prefix of it is spread evenly, and
/// it has no fixed stride that a pattern in the data could match. `phase` rotates it.
pub fn spread_row(nth: u64, phase: u64, rows: u64) -> u64 {
    let fraction = nth.wrapping_mul(GOLDEN_RATIO).wrapping_add(phase);
    ((u128::from(fraction) * u128::from(rows)) >> 64) as u64
}

/// The result of recomputing one row.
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
    fn close(&self, pass: u32, incomplete: bool) {
        if incomplete {
            self.incomplete.increment(pass);
        }
        self.closed.increment(pass);
    }
}

impl Collection {
    /// Whether hits have to wait for this pass's audit.
    pub fn wants_audit(&self) -> bool {
        self.validation().is_some_and(|state| state.audit.closed.get(self.pass()) == 0)
    }

    /// Takes part in the audit, for a worker that has found `hit`. It calls `probe` for some of the
    /// source's `rows`, and reads at most `max_reads` of them.
    pub fn audit(
        &self,
        hit: &Hit,
        rows: u64,
        max_reads: u64,
        mut probe: impl FnMut(u64) -> Result<Probe, Fault>,
    ) -> Result<(), Fault> {
        let Some(audit) = self.validation().map(|state| &state.audit) else { return Ok(()) };
        let pass = self.pass();
        let started = Instant::now();
        let cost = hit.creation().cost;
        let share = (self.label.entries / ENTRIES_PER_PROBE).clamp(MIN_PROBES, MAX_PROBES);
        let wanted = share.min(rows).min(max_reads) as u32;
        // Under a timeout, the time counts against the sample of `hit`.
        let has_timeout = self.counters().has_timeout.load(Relaxed) != 0;
        if has_timeout && cost > MAX_TIME_UNDER_TIMEOUT {
            audit.close(pass, true);
        }
        let timeout = MIN_WAIT.max(cost.saturating_mul(WAIT_FACTOR));
        let mut waited_since = None;
        while audit.closed.get(pass) == 0 && self.pass() == pass {
            if audit.ended.get(pass) >= wanted {
                audit.close(pass, audit.matched.get(pass) < wanted);
            } else if has_timeout && started.elapsed() > MAX_TIME_UNDER_TIMEOUT {
                break;
            } else if audit.begun.get(pass) < wanted && audit.begun.increment(pass) < wanted {
                let outcome = self.probe_next(audit, pass, rows, wanted, &mut probe);
                match outcome {
                    Ok(Probe::Matched) => _ = audit.matched.increment(pass),
                    Ok(Probe::Differed) => audit.close(pass, false),
                    _ => {}
                }
                audit.ended.increment(pass);
                outcome?;
            } else if waited_since.get_or_insert_with(Instant::now).elapsed() > timeout {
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
        rows: u64,
        wanted: u32,
        probe: &mut impl FnMut(u64) -> Result<Probe, Fault>,
    ) -> Result<Probe, Fault> {
        let phase = combine(combine(self.cache.counters.token(), self.salt), pass.into());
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
