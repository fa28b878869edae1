//! Hedged requests: an unusually slow read is sent again, and the first response wins.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use feedline_core::lock;
use futures_util::future;

use crate::Counters;

/// A request is hedged after this multiple of the 90th percentile of latency for its size.
const HEDGE_FACTOR: u32 = 3;
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(100);
const MAX_HEDGED_BYTES: u64 = 32 << 20;
const REQUESTS_PER_HEDGE: u64 = 10;
const MAX_LATENCIES: usize = 64;
const MIN_LATENCIES: usize = 8;

/// Wraps the reads from one bucket or server in hedging.
pub struct Hedge {
    /// The latest latencies for each size class. The classes are powers of four.
    latencies: Mutex<[VecDeque<Duration>; 16]>,
    counters: Arc<Counters>,
}

impl Hedge {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self { latencies: Mutex::default(), counters }
    }

    /// Runs `fetch`. If that takes unusually long for `len` bytes, a second call races it.
    pub async fn run<F: Future>(&self, len: u64, fetch: impl Fn() -> F) -> F::Output {
        let class = (len >> 14).max(1).ilog(4).min(15) as usize;
        let started = Instant::now();
        let delay = || {
            let mut latencies = Vec::from(lock(&self.latencies)[class].clone());
            let p90 =
                Some(latencies.len() * 9 / 10).filter(|_| latencies.len() >= MIN_LATENCIES)?;
            Some(HEDGE_FACTOR * *latencies.select_nth_unstable(p90).1)
        };
        let counters = &self.counters;
        let may_hedge =
            || counters.hedges.load(Relaxed) * REQUESTS_PER_HEDGE < counters.requests.load(Relaxed);
        let second = async {
            // The usual latency may only become known while the first request waits.
            while !(len <= MAX_HEDGED_BYTES
                && started.elapsed() >= MIN_HEDGE_DELAY
                && may_hedge()
                && delay().is_some_and(|delay| started.elapsed() >= delay))
            {
                tokio::time::sleep(MIN_HEDGE_DELAY).await;
            }
            self.counters.hedges.fetch_add(1, Relaxed);
            fetch().await
        };
        let result = future::select(pin!(fetch()), pin!(second)).await.factor_first().0;
        let latencies = &mut lock(&self.latencies)[class];
        latencies.truncate(MAX_LATENCIES - 1);
        latencies.push_front(started.elapsed());
        result
    }
}
