//! CPU time, and time spent waiting for a core.

use rustix::time::{ClockId, clock_gettime};

fn clock(id: ClockId) -> f64 {
    let time = clock_gettime(id);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The CPU seconds that this process has used.
pub fn cpu_seconds() -> f64 {
    clock(ClockId::ProcessCPUTime)
}

/// The CPU seconds that this thread has used.
pub fn thread_cpu_seconds() -> f64 {
    clock(ClockId::ThreadCPUTime)
}

/// The seconds that the thread at `/proc/{thread}` has been ready to run and had no core.
pub fn seconds_queued(thread: &str) -> Option<f64> {
    let counts = std::fs::read_to_string(format!("/proc/{thread}/schedstat")).ok()?;
    Some(counts.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1e9)
}
