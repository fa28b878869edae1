//! Retries of remote requests, with exponential backoff and jitter, and the limits on how many
//! are in flight.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use feedline_core::Result;
use feedline_sys::{PerProcess, descriptor_budget};
use futures_util::future;
use tokio::sync::Semaphore;

use crate::request_error::RequestError;
use crate::{Counters, StorageOptions};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A store that has never answered is more likely misnamed than down.
const FIRST_PATIENCE: Duration = Duration::from_secs(6);

/// What retrying needs to know about a store's credentials.
pub trait Credentials {
    /// Discards cached credentials, and returns whether the next request may get others.
    fn refresh(&self) -> bool;

    /// A sentence for the error when the store cannot be reached. It may be empty.
    fn advice(&self) -> &'static str;
}

/// Wraps the requests to one bucket or server in retries.
pub struct Retry {
    patience: Duration,
    is_timeout_explicit: bool,
    has_answered: AtomicBool,
    /// The user's limit on requests in flight.
    max_requests: Option<usize>,
    /// A permit for each of those requests.
    turns: PerProcess<Semaphore>,
    counters: Arc<Counters>,
}

/// A permit for each request that this process may have in flight, over all its datasets.
fn sockets() -> &'static Semaphore {
    static SOCKETS: PerProcess<Semaphore> = PerProcess::new();
    SOCKETS.get_or_make(|| Semaphore::new(descriptor_budget().min(Semaphore::MAX_PERMITS)))
}

impl Retry {
    pub fn new(options: &StorageOptions, counters: Arc<Counters>) -> Result<Self> {
        Ok(Self {
            patience: options.retry_timeout()?,
            is_timeout_explicit: options.get("retry_seconds").is_some(),
            has_answered: AtomicBool::new(false),
            max_requests: options.requests()?,
            turns: PerProcess::new(),
            counters,
        })
    }

    /// Repeats `attempt` until it works, or nothing has been gained for too long.
    pub async fn run<T>(
        &self,
        backend: &impl Credentials,
        mut attempt: impl AsyncFnMut(&mut bool) -> Result<T, RequestError>,
    ) -> Result<T, RequestError> {
        let mut since = Instant::now();
        let mut pause = FIRST_PAUSE;
        let mut refreshed = false;
        let turns = self.max_requests.map(|max| self.turns.get_or_make(|| Semaphore::new(max)));
        loop {
            let mut gained = false;
            let turn = future::OptionFuture::from(turns.map(Semaphore::acquire)).await;
            let socket = sockets().acquire().await;
            self.counters.requests.fetch_add(1, Relaxed);
            let result = attempt(&mut gained).await;
            drop(socket);
            drop(turn);
            if gained {
                since = Instant::now();
                pause = FIRST_PAUSE;
            }
            let has_answered = self
                .has_answered
                .fetch_or(gained || !matches!(result, Err(RequestError::Transient(_))), Relaxed);
            let patience = if has_answered || self.is_timeout_explicit {
                self.patience
            } else {
                FIRST_PATIENCE
            };
            match result {
                Err(RequestError::Refused(_)) if !refreshed && backend.refresh() => {
                    refreshed = true
                }
                Err(RequestError::Transient(_)) if gained || since.elapsed() < patience => {
                    // Requests that failed together must not come back together.
                    let share = 0.5 + (RandomState::new().hash_one(0) % 512) as f64 / 1024.0;
                    tokio::time::sleep(pause.mul_f64(share)).await;
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
                Err(RequestError::Transient(why)) => {
                    let seconds = since.elapsed().as_secs();
                    let hint = backend.advice();
                    return Err(RequestError::Transient(format!(
                        "it could not be reached for {seconds} s: {why}.{hint} \
                         storage_options={{\"retry_seconds\": ...}} sets how long to try"
                    )));
                }
                other => return other,
            }
            self.counters.retries.fetch_add(1, Relaxed);
        }
    }
}
