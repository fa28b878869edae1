//! Hedged requests: one that takes unusually long is sent again, and the first answer wins.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use feedline_core::lock;
use futures_util::future;

use crate::Counters;

/// A request is doubled when it has taken so many times as long as nine in ten of its size.
const HEDGE_FACTOR: u32 = 3;
const LEAST_HEDGE_DELAY: Duration = Duration::from_millis(100);
const LARGEST_HEDGED: u64 = 32 << 20;
const REQUESTS_PER_HEDGE: u64 = 10;
const TIMES_KEPT: usize = 64;
const LEAST_TIMES: usize = 8;

/// Wraps the reads from one bucket or server in hedging.
pub struct Hedge {
    /// The latest requests' times, for each power of four of their size.
    times: Mutex<[VecDeque<Duration>; 16]>,
    counters: Arc<Counters>,
}

impl Hedge {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self { times: Mutex::default(), counters }
    }

    /// What `fetch` gives. If that takes unusually long for `len` bytes, a second one races it.
    pub async fn run<F: Future>(&self, len: u64, fetch: impl Fn() -> F) -> F::Output {
        let class = (len >> 14).max(1).ilog(4).min(15) as usize;
        let started = Instant::now();
        let delay = || {
            let mut times = Vec::from(lock(&self.times)[class].clone());
            let ninth_tenth = Some(times.len() * 9 / 10).filter(|_| times.len() >= LEAST_TIMES)?;
            Some(HEDGE_FACTOR * *times.select_nth_unstable(ninth_tenth).1)
        };
        let may_hedge = || {
            self.counters.hedges.load(Relaxed) * REQUESTS_PER_HEDGE
                < self.counters.requests.load(Relaxed)
        };
        let second = async {
            // What is usual may only be learnt while the first request waits.
            while !(len <= LARGEST_HEDGED
                && started.elapsed() >= LEAST_HEDGE_DELAY
                && may_hedge()
                && delay().is_some_and(|delay| started.elapsed() >= delay))
            {
                tokio::time::sleep(LEAST_HEDGE_DELAY).await;
            }
            self.counters.hedges.fetch_add(1, Relaxed);
            fetch().await
        };
        let first = pin!(fetch());
        let second = pin!(second);
        let result = future::select(first, second).await.factor_first().0;
        let times = &mut lock(&self.times)[class];
        times.truncate(TIMES_KEPT - 1);
        times.push_front(started.elapsed());
        result
    }
}
