//! Balances upcoming samples between a disk that is behind and the cores that could recompute them.
//!
//! Each sample goes where it would be ready sooner, so both stay busy. What is read stays in the
//! page cache for the next epoch.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// With fewer bytes in flight, a disk may fall idle.
const MIN_BYTES: u64 = 2 << 20;
/// The system may drop a request, or evict its pages before they are seen.
const MAX_AGE: Duration = Duration::from_secs(1);
/// Limits the polling, so that many workers do not queue up to ask the same thing.
const CHECK_INTERVAL: Duration = Duration::from_micros(100);

/// The reads that have been requested and are not known to have finished, oldest first.
pub struct ReadQueue<Read> {
    reads: VecDeque<(Read, u64, Instant)>,
    bytes: u64,
    next_check: Instant,
    /// When the cores would finish the samples that have been left to them.
    cores_free: Instant,
}

impl<Read> ReadQueue<Read> {
    pub fn new(now: Instant) -> Self {
        Self { reads: VecDeque::new(), bytes: 0, next_check: now, cores_free: now }
    }

    pub fn remove_finished(&mut self, now: Instant, has_finished: impl Fn(&Read) -> bool) {
        if now < self.next_check {
            return;
        }
        self.next_check = now + CHECK_INTERVAL;
        while let Some((_, bytes, _)) = self
            .reads
            .pop_front_if(|(read, _, requested)| now - *requested > MAX_AGE || has_finished(read))
        {
            self.bytes -= bytes;
        }
    }

    /// Queues `read` and returns true, unless the cores would be done sooner by spending `work` on
    /// it.
    pub fn try_push(&mut self, read: Read, bytes: u64, work: Duration, now: Instant) -> bool {
        let delay = self.reads.front().map_or(Duration::ZERO, |&(_, _, requested)| now - requested);
        let recomputed = self.cores_free.max(now) + work;
        if self.bytes >= MIN_BYTES && recomputed <= now + delay {
            self.cores_free = recomputed;
            return false;
        }
        self.bytes += bytes;
        self.reads.push_back((read, bytes, now));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: usize = 4000;
    const LEAD: usize = 16;
    const BYTES: u64 = 600_000;

    /// Returns the samples per second, and the fraction that was read. The times are in
    /// microseconds.
    fn simulate(cores: usize, [read, hit, recompute]: [u64; 3]) -> (f64, f64) {
        let [read, hit, recompute] = [read, hit, recompute].map(Duration::from_micros);
        let start = Instant::now();
        let mut queue = ReadQueue::new(start);
        let mut disk_free = start;
        let mut workers = vec![start; cores];
        let mut arrivals = vec![None; LEAD * cores];
        for row in 0..ROWS {
            let free = workers.iter_mut().min().unwrap();
            let now = *free;
            let arrival = disk_free.max(*free) + read;
            queue.remove_finished(now, |&arrival| arrival <= now);
            let is_read = queue.try_push(arrival, BYTES, recompute / cores as u32, now);
            disk_free = if is_read { arrival } else { disk_free };
            arrivals.push(is_read.then_some(arrival));
            *free = arrivals[row].map_or(now + recompute, |arrival| arrival.max(now) + hit);
        }
        let seconds = (*workers.iter().max().unwrap() - start).as_secs_f64();
        (ROWS as f64 / seconds, arrivals.iter().flatten().count() as f64 / ROWS as f64)
    }

    #[test]
    fn it_keeps_up_with_the_better_of_always_reading_and_never_reading() {
        for cores in [1, 2, 16] {
            for read in [100, 900, 3000] {
                for recompute in [700, 6000, 50_000] {
                    let (rate, _) = simulate(cores, [read, 400, recompute]);
                    let by_cores = |time: u64| 1e6 * cores as f64 / time as f64;
                    let best = by_cores(recompute).max(by_cores(400).min(1e6 / read as f64));
                    let first_rows = (LEAD as u64 * recompute) as f64 / 1e6;
                    let best = ROWS as f64 / (ROWS as f64 / best + first_rows);
                    assert!(rate > 0.9 * best, "{:?}", (cores, read, recompute, rate, best));
                }
            }
        }
    }

    #[test]
    fn a_fast_disk_reads_everything_and_a_slow_one_stays_busy() {
        assert_eq!(simulate(2, [100, 400, 700]).1, 1.0);
        let (rate, share) = simulate(2, [900, 400, 700]);
        assert!(share < 0.5 && rate * share * 900e-6 > 0.95, "{rate} {share}");
    }

    #[test]
    fn a_read_that_never_ends_is_forgotten() {
        let start = Instant::now();
        let work = Duration::from_millis(1);
        let mut queue = ReadQueue::new(start);
        assert!(queue.try_push((), MIN_BYTES, work, start));
        for (later, is_accepted) in [(MAX_AGE / 2, false), (2 * MAX_AGE, true)] {
            queue.remove_finished(start + later, |()| false);
            assert_eq!(queue.try_push((), 1, work, start + later), is_accepted);
        }
    }
}
