//! Retries of remote requests (S3, Google Cloud Storage, Azure and HTTP): which errors are retried,
//! exponential backoff with jitter, and the limits on concurrent requests.
//!
//! object_store's own retries are off: they neither resume every body nor outlast a long outage.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use feedline_core::{Fault, Result};
use feedline_sys::{PerProcess, descriptor_budget};
use futures_util::future::OptionFuture;
use tokio::sync::Semaphore;

use crate::{Counters, StorageOptions};

const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A store that has never answered is more likely misnamed than down.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(6);

/// Why a request failed.
#[derive(Debug, derive_more::From)]
pub enum RequestError {
    /// Retried until the retry timeout.
    Transient(String),
    /// Retried once, if there may be newer credentials.
    Refused(String),
    Missing,
    Changed,
    #[from]
    Permanent(Fault),
}

impl RequestError {
    /// Classifies an HTTP status. `code` is the store's name for the error, if it sent one.
    pub fn from_status(status: u16, code: &str) -> Self {
        let answer = format!("the server answered {status} {code}").trim_end().to_owned();
        match status {
            401 | 403 => Self::Refused(answer),
            400 if code.contains("Token") => Self::Refused(answer),
            404 | 410 => Self::Missing,
            412 | 416 => Self::Changed,
            408 | 429 | 500..=599 if status != 501 => Self::Transient(answer),
            400 if code == "RequestTimeout" => Self::Transient(answer),
            _ => Fault::fatal(answer).into(),
        }
    }
}

/// What retrying needs to know about a store's credentials.
pub trait Credentials {
    /// Discards cached credentials, and returns whether the next request may get others.
    fn refresh(&self) -> bool;

    /// A sentence for the error when the store cannot be reached. It may be empty.
    fn advice(&self) -> &'static str;
}

/// Wraps the requests to one bucket or server in retries.
pub struct Retry {
    timeout: Duration,
    /// Whether `timeout` applies yet: the user has set it, or the store has answered.
    timeout_applies: AtomicBool,
    /// The user's limit on concurrent requests, and a permit for each.
    max_requests: Option<usize>,
    permits: PerProcess<Semaphore>,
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
            timeout: options.retry_timeout()?,
            timeout_applies: options.get("retry_seconds").is_some().into(),
            max_requests: options.requests()?,
            permits: PerProcess::new(),
            counters,
        })
    }

    /// Repeats `attempt` until it succeeds, or has made no progress for the retry timeout. An attempt
    /// reports progress by setting its argument.
    pub async fn run<T>(
        &self,
        credentials: &impl Credentials,
        mut attempt: impl AsyncFnMut(&mut bool) -> Result<T, RequestError>,
    ) -> Result<T, RequestError> {
        use RequestError::{Refused, Transient};
        let mut since = Instant::now();
        let mut backoff = MIN_BACKOFF;
        let mut refreshed = false;
        let permits = self.max_requests.map(|max| self.permits.get_or_make(|| Semaphore::new(max)));
        loop {
            let mut progressed = false;
            let permit = OptionFuture::from(permits.map(Semaphore::acquire)).await;
            let socket = sockets().acquire().await;
            self.counters.requests.fetch_add(1, Relaxed);
            let result = attempt(&mut progressed).await;
            drop(socket);
            drop(permit);
            if progressed {
                since = Instant::now();
                backoff = MIN_BACKOFF;
            }
            let has_answered = progressed || !matches!(result, Err(Transient(_)));
            let applies = self.timeout_applies.fetch_or(has_answered, Relaxed);
            let timeout = if applies { self.timeout } else { FIRST_CONTACT_TIMEOUT };
            match result {
                Err(Refused(_)) if !refreshed && credentials.refresh() => refreshed = true,
                Err(Transient(_)) if progressed || since.elapsed() < timeout => {
                    // Requests that failed together must not come back together.
                    tokio::time::sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                    backoff = MAX_BACKOFF.min(2 * backoff);
                }
                Err(Transient(why)) => {
                    let seconds = since.elapsed().as_secs();
                    let advice = credentials.advice();
                    return Err(Transient(format!(
                        "it could not be reached for {seconds} s: {why}.{advice} \
                         storage_options={{\"retry_seconds\": ...}} sets how long to try"
                    )));
                }
                other => return other,
            }
            self.counters.retries.fetch_add(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RequestError::*;
    use super::*;
    use crate::network::block_on;

    impl Credentials for bool {
        fn refresh(&self) -> bool {
            *self
        }

        fn advice(&self) -> &'static str {
            ""
        }
    }

    /// How many attempts are made if the first three fail with `status`.
    fn attempts(status: u16, code: &str, can_refresh: bool) -> u64 {
        let counters = Arc::<Counters>::default();
        let retry = Retry::new(&StorageOptions::default(), counters.clone()).unwrap();
        let attempt = async |_: &mut bool| match counters.requests.load(Relaxed) {
            ..=3 => Err(RequestError::from_status(status, code)),
            _ => Ok(()),
        };
        let _ = block_on(retry.run(&can_refresh, attempt));
        counters.requests.load(Relaxed)
    }

    #[test]
    fn only_transient_errors_are_retried() {
        for (status, code) in [(408, ""), (429, ""), (503, "SlowDown"), (400, "RequestTimeout")] {
            assert_eq!(attempts(status, code, false), 4, "{status}");
        }
        for status in [400, 403, 404, 412, 501] {
            assert_eq!(attempts(status, "", false), 1, "{status}");
        }
        assert!(matches!(RequestError::from_status(410, ""), Missing));
        assert!(matches!(RequestError::from_status(416, ""), Changed));
    }

    #[test]
    fn a_refusal_is_retried_once_with_fresh_credentials() {
        assert_eq!(attempts(403, "", true), 2);
        assert_eq!(attempts(400, "ExpiredToken", true), 2);
    }
}
