//! Dealing the coming samples between a disk that is behind and the cores that could make them again.
//!
//! Each goes where it would be done sooner, so both stay busy, and what is read stays for next time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// With less than this on its way, a disk may fall idle.
const LEAST_BYTES: u64 = 2 << 20;
/// The system may drop a request, or its pages before they are seen.
const MOST_AGE: Duration = Duration::from_secs(1);
/// Many workers must not queue up to ask the same thing.
const CHECK_INTERVAL: Duration = Duration::from_micros(100);

/// The reads that have been asked for and not seen to end, oldest first.
pub struct Backlog<Read> {
    reads: VecDeque<(Read, u64, Instant)>,
    bytes: u64,
    next_check: Instant,
    /// When the cores would be through with what has been left to them.
    cores_free: Instant,
}

impl<Read> Backlog<Read> {
    pub fn new(now: Instant) -> Self {
        Self { reads: VecDeque::new(), bytes: 0, next_check: now, cores_free: now }
    }

    pub fn forget_ended(&mut self, now: Instant, has_ended: impl Fn(&Read) -> bool) {
        if now < self.next_check {
            return;
        }
        self.next_check = now + CHECK_INTERVAL;
        while let Some((_, bytes, _)) =
            self.reads.pop_front_if(|(read, _, asked)| now - *asked > MOST_AGE || has_ended(read))
        {
            self.bytes -= bytes;
        }
    }

    /// Whether the disk takes `read`. If not, the cores together will spend `work` instead.
    pub fn takes(&mut self, read: Read, bytes: u64, work: Duration, now: Instant) -> bool {
        let delay = self.reads.front().map_or(Duration::ZERO, |&(_, _, asked)| now - asked);
        let made = self.cores_free.max(now) + work;
        if self.bytes >= LEAST_BYTES && made <= now + delay {
            self.cores_free = made;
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

    /// The samples a second, and the share of them that was read. The times are in microseconds.
    fn simulate(cores: usize, [read, hit, remake]: [u64; 3]) -> (f64, f64) {
        let [read, hit, remake] = [read, hit, remake].map(Duration::from_micros);
        let start = Instant::now();
        let (mut backlog, mut disk_free) = (Backlog::new(start), start);
        let (mut workers, mut arrivals) = (vec![start; cores], vec![None; LEAD * cores]);
        for row in 0..ROWS {
            let free = workers.iter_mut().min().unwrap();
            let (now, arrival) = (*free, disk_free.max(*free) + read);
            backlog.forget_ended(now, |&arrival| arrival <= now);
            let is_read = backlog.takes(arrival, BYTES, remake / cores as u32, now);
            disk_free = if is_read { arrival } else { disk_free };
            arrivals.push(is_read.then_some(arrival));
            *free = arrivals[row].map_or(now + remake, |arrival| arrival.max(now) + hit);
        }
        let seconds = (*workers.iter().max().unwrap() - start).as_secs_f64();
        (ROWS as f64 / seconds, arrivals.iter().flatten().count() as f64 / ROWS as f64)
    }

    #[test]
    fn it_keeps_up_with_the_better_of_always_reading_and_never_reading() {
        for cores in [1, 2, 16] {
            for read in [100, 900, 3000] {
                for remake in [700, 6000, 50_000] {
                    let (rate, _) = simulate(cores, [read, 400, remake]);
                    let by_cores = |time: u64| 1e6 * cores as f64 / time as f64;
                    let best = by_cores(remake).max(by_cores(400).min(1e6 / read as f64));
                    let first_rows = (LEAD as u64 * remake) as f64 / 1e6;
                    let best = ROWS as f64 / (ROWS as f64 / best + first_rows);
                    assert!(rate > 0.9 * best, "{:?}", (cores, read, remake, rate, best));
                }
            }
        }
    }

    #[test]
    fn a_quick_disk_takes_all_and_a_slow_one_stays_busy() {
        assert_eq!(simulate(2, [100, 400, 700]).1, 1.0);
        let (rate, share) = simulate(2, [900, 400, 700]);
        assert!(share < 0.5 && rate * share * 900e-6 > 0.95, "{rate} {share}");
    }

    #[test]
    fn a_read_that_never_ends_is_forgotten() {
        let (start, work) = (Instant::now(), Duration::from_millis(1));
        let mut backlog = Backlog::new(start);
        assert!(backlog.takes((), LEAST_BYTES, work, start));
        for (later, is_taken) in [(MOST_AGE / 2, false), (2 * MOST_AGE, true)] {
            backlog.forget_ended(start + later, |()| false);
            assert_eq!(backlog.takes((), 1, work, start + later), is_taken);
        }
    }
}
