//! Small timers, shared by the watchdog, the autotuner and the executors. Times are in seconds.

use std::time::Duration;

/// A longer gap between two checks means that the whole job was suspended, which is no sample's fault.
pub const MAX_TICK: Duration = Duration::from_millis(500);
/// A worker that takes longer to start is reported.
pub const SLOW_START: f64 = 60.0;

/// Decides when to warn about stuck work: first at a threshold, then whenever it has run five times longer.
#[derive(Clone, Copy, Default)]
pub struct Reminder {
    warned_at: Option<f64>,
}

impl Reminder {
    pub fn is_due(&mut self, elapsed: f64, threshold: f64) -> bool {
        let is_due = elapsed > self.warned_at.map_or(threshold, |earlier| 5.0 * earlier);
        if is_due {
            self.warned_at = Some(elapsed);
        }
        is_due
    }

    pub fn has_warned(self) -> bool {
        self.warned_at.is_some()
    }
}

/// Allows something at most once in an interval.
#[derive(Default)]
pub struct Throttle {
    next: f64,
}

impl Throttle {
    pub fn is_due(&mut self, now: f64, interval: f64) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + interval;
        }
        is_due
    }
}

/// A pause that starts at one second, and doubles with each failure in a row.
#[derive(Default)]
pub struct Backoff {
    pause: f64,
}

impl Backoff {
    /// Returns how long to pause.
    pub fn fail(&mut self, max: f64) -> f64 {
        self.pause = (2.0 * self.pause).clamp(1.0, max);
        self.pause
    }

    pub fn reset(&mut self) {
        self.pause = 0.0;
    }
}
