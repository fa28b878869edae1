//! A simulated accelerator. Its step is a sleep, which leaves the cores to the loader.

use std::thread;
use std::time::{Duration, Instant};

/// A sleep usually overshoots by less than this, so the end of each step is spun out.
const SPIN: Duration = Duration::from_micros(100);

pub fn step(time: Duration) {
    let started = Instant::now();
    thread::sleep(time.saturating_sub(SPIN));
    while started.elapsed() < time {
        std::hint::spin_loop();
    }
}
