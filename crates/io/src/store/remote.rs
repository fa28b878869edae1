//! Requests that get through: retried, resumed where they were cut, and doubled when slow.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Buffer, Error, Fault, OpenFiles, PerProcess, Progress, Reopening, Result, SharedBytes,
    descriptor_budget, redact_url,
};
use futures_util::StreamExt;
use futures_util::future;
use futures_util::stream::BoxStream;
use tokio::sync::Semaphore;

use super::cloud::Cloud;
use super::local::read_at;
use super::secrets::scrubbed;
use super::web::Web;
use super::{Counters, Keeper, Object, Stat, StorageOptions, replaced};
use crate::file::{LARGEST_RECORD, check_size, room_for};
use crate::lock;
use crate::network::block_on;

/// The root of the remote whose paths are whole URLs.
pub const ANY_SERVER: &str = "http";
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A store that has never answered is more likely misnamed than down.
const FIRST_PATIENCE: Duration = Duration::from_secs(6);
/// A request is doubled when it has taken so many times as long as nine in ten of its size.
const HEDGE_FACTOR: u32 = 3;
const LEAST_HEDGE_DELAY: Duration = Duration::from_millis(100);
const LARGEST_HEDGED: u64 = 32 << 20;
const REQUESTS_PER_HEDGE: u64 = 10;
const TIMES_KEPT: usize = 64;
const LEAST_TIMES: usize = 8;

/// Why a request failed.
pub enum Trouble {
    /// Another try may work.
    Passing(String),
    Refused(String),
    Missing,
    Changed,
    Lasting(Fault),
}

pub struct Reply {
    /// The whole object's size, if the server tells it.
    pub size: Option<u64>,
    pub tag: Option<u64>,
    pub modified: SystemTime,
    /// Where the body starts in the object. `None` if the server took no range.
    pub start: Option<u64>,
    pub body: BoxStream<'static, Result<Bytes, Trouble>>,
}

enum Backend {
    Cloud(Cloud),
    Web(Web),
}

/// A bucket, or a web server.
pub struct Remote {
    root: String,
    options: StorageOptions,
    patience: Duration,
    counters: Arc<Counters>,
    keeper: Arc<Keeper>,
    has_answered: AtomicBool,
    live: PerProcess<Result<Live>>,
    /// Local copies of objects whose server takes no ranges.
    pub(super) copies: OpenFiles,
}

struct Live {
    backend: Backend,
    /// The latest requests' times, for each power of four of their size.
    times: Mutex<[VecDeque<Duration>; 16]>,
    /// Keeps threads from copying the same object side by side.
    copying: [Mutex<()>; 32],
    /// A permit for each request that may be under way, if the user has set a limit.
    turns: Option<Semaphore>,
}

impl Trouble {
    /// What an HTTP status means. `code` is the store's own name for the error, if it gave one.
    pub fn of_status(status: u16, code: &str) -> Self {
        let answer = format!("the server answered {status} {code}").trim_end().to_owned();
        match status {
            401 | 403 => Trouble::Refused(answer),
            400 if code.contains("Token") => Trouble::Refused(answer),
            404 | 410 => Trouble::Missing,
            412 | 416 => Trouble::Changed,
            408 | 429 | 500..=599 if status != 501 => Trouble::Passing(answer),
            400 if code == "RequestTimeout" => Trouble::Passing(answer),
            _ => Trouble::Lasting(Fault::fatal(answer)),
        }
    }
}

/// A permit for each request that this process may have in flight, over all its datasets.
fn sockets() -> &'static Semaphore {
    static SOCKETS: PerProcess<Semaphore> = PerProcess::new();
    SOCKETS.get_or_make(|| Semaphore::new(descriptor_budget().min(Semaphore::MAX_PERMITS)))
}

/// A hash of an ETag. Listings and headers differ in its quotes.
pub fn tag_of(etag: &str) -> u64 {
    hash_bytes(etag.trim_start_matches("W/").trim_matches('"').as_bytes())
}

impl Remote {
    pub fn new(
        root: String,
        options: StorageOptions,
        counters: Arc<Counters>,
        keeper: Arc<Keeper>,
    ) -> Result<Self> {
        let patience = options.patience()?;
        let (has_answered, live, copies) = Default::default();
        let remote = Self { root, options, patience, counters, keeper, has_answered, live, copies };
        remote.live()?;
        Ok(remote)
    }

    fn live(&self) -> Result<&Live> {
        let connect = || {
            let backend = block_on(async {
                match self.root.starts_with("http") {
                    true => Web::new(&self.root, &self.options).map(Backend::Web),
                    false => Cloud::new(&self.root, &self.options).map(Backend::Cloud),
                }
            });
            let backend = backend.map_err(|problem| {
                Error::Argument(format!(
                    "cannot use {}: {}",
                    redact_url(&self.root),
                    scrubbed(&problem, &self.options)
                ))
            })?;
            let turns = self.options.requests()?.map(Semaphore::new);
            Ok(Live { backend, times: Mutex::default(), copying: Default::default(), turns })
        };
        self.live.get_or_make(connect).as_ref().map_err(Clone::clone)
    }

    pub(super) fn url(&self, path: &str) -> String {
        if self.root == ANY_SERVER { path.into() } else { format!("{}/{path}", self.root) }
    }

    pub fn place(&self, path: &str) -> String {
        redact_url(&self.url(path))
    }

    /// A hash of the bucket and of the server that has it.
    pub fn identity(&self) -> u64 {
        let endpoint = match self.live().map(|live| &live.backend) {
            Ok(Backend::Cloud(cloud)) => cloud.endpoint.as_str(),
            _ => "",
        };
        combine(hash_bytes(redact_url(&self.root).as_bytes()), hash_bytes(endpoint.as_bytes()))
    }

    pub(super) fn cloud(&self, action: &str) -> Result<&Cloud> {
        match &self.live()?.backend {
            Backend::Cloud(cloud) => Ok(cloud),
            Backend::Web(_) => Err(Error::Argument(format!(
                "{} is a web server, which cannot {action}",
                redact_url(&self.root)
            ))),
        }
    }

    pub fn can_list(&self) -> bool {
        self.cloud("").is_ok()
    }

    pub fn stat(&self, path: &str) -> Result<Option<(Stat, SystemTime)>> {
        let backend = &self.live()?.backend;
        let found = block_on(self.persist(backend, async |_| match backend {
            Backend::Cloud(cloud) => cloud.stat(path).await,
            Backend::Web(web) => web.stat(path).await,
        }));
        match found {
            Err(Trouble::Missing) => Ok(None),
            found => found.map(Some).map_err(|trouble| self.error(path, trouble)),
        }
    }

    pub fn list(
        &self,
        path: &str,
        progress: &Progress,
    ) -> Result<Vec<(PathBuf, Stat, SystemTime)>> {
        let (cloud, mut found) =
            (self.cloud("list its files; name them, as in {000..127}.tar")?, Vec::new());
        let list = async |gained: &mut bool| {
            let before = found.len();
            let done = cloud.list(path, &mut found, progress).await;
            *gained = found.len() > before;
            done
        };
        block_on(self.persist(&self.live()?.backend, list))
            .map_err(|trouble| self.error(path, trouble))?;
        Ok(Cloud::below(path, found))
    }

    /// Repeats `request` about `path` until it gets through. `action` is what a web server cannot.
    pub(super) fn ask<T>(
        &self,
        path: &str,
        action: &str,
        request: impl AsyncFn(&Cloud) -> Result<T, Trouble>,
    ) -> Result<T> {
        let cloud = self.cloud(action)?;
        block_on(self.persist(&self.live()?.backend, async |_| request(cloud).await))
            .map_err(|trouble| self.error(path, trouble))
    }

    pub fn read(&self, object: &Object, range: Range<u64>) -> Result<Bytes, Fault> {
        let Some(cache) = self.keeper.get() else { return self.request(object, range) };
        let mut bytes = Buffer::zeroed((range.end - range.start) as usize)?;
        let fetch = |range| self.request(object, range).map(|bytes| Arc::new(bytes) as SharedBytes);
        cache.read(object.provenance(), object.size, range.start, &mut bytes, &fetch)?;
        Ok(Bytes::from_owner(bytes))
    }

    fn request(&self, object: &Object, range: Range<u64>) -> Result<Bytes, Fault> {
        let (live, path, len) = (self.live()?, object.address.key(), range.end - range.start);
        if object.lacks_ranges() {
            return read_at(&*self.copy(live, object)?, range);
        }
        let fetch = || async {
            let mut bytes = room_for(len as usize).map_err(Trouble::Lasting)?;
            self.fetch(&live.backend, path, Some((range.clone(), object.stat)), &mut bytes).await?;
            Ok(bytes.into())
        };
        block_on(self.hedged(live, len, fetch)).map_err(|trouble| self.fault(trouble))
    }

    pub fn read_whole(&self, path: &str) -> Result<Bytes, Fault> {
        let live = self.live()?;
        let fetch = || async {
            let mut bytes = Vec::new();
            self.fetch(&live.backend, path, None, &mut bytes).await.map(|()| bytes.into())
        };
        block_on(self.hedged(live, 0, fetch)).map_err(|trouble| match trouble {
            Trouble::Missing => Fault::bad_data("it does not exist"),
            // One server among many says nothing of the machine or of the credentials.
            other if self.root == ANY_SERVER => Fault::bad_data(self.fault(other).reason()),
            other => self.fault(other),
        })
    }

    /// A local copy of an object whose server takes no ranges.
    fn copy(&self, live: &Live, object: &Object) -> Result<Arc<std::fs::File>, Fault> {
        let id = combine(object.identity(), object.version().unwrap_or(0));
        let _turn = lock(&live.copying[id as usize % live.copying.len()]);
        self.copies.get_or_open(id, Reopening::Costly, || {
            let mut file = feedline_core::scratch_file()
                .map_err(|error| Fault::fatal(format!("cannot copy it: {error}")))?;
            let part = Some((0..object.size, object.stat));
            block_on(self.fetch(&live.backend, object.address.key(), part, &mut file))
                .map_err(|trouble| self.fault(trouble))?;
            Ok(file)
        })
    }

    /// Writes a range of a known version, or else the whole object, to `sink`.
    async fn fetch(
        &self,
        backend: &Backend,
        path: &str,
        part: Option<(Range<u64>, Stat)>,
        sink: &mut impl Write,
    ) -> Result<(), Trouble> {
        let (mut next, mut end) =
            part.as_ref().map_or((0, None), |(range, _)| (range.start, Some(range.end)));
        let mut version = part.as_ref().map(|(_, stat)| (Some(stat.size), stat.tag));
        let attempt = async |gained: &mut bool| {
            let range = end.filter(|_| part.is_some() || next > 0).map(|end| next..end);
            let Reply { size, tag, start, mut body, .. } = match backend {
                Backend::Cloud(cloud) => cloud.get(path, range).await?,
                Backend::Web(web) => web.get(path, range).await?,
            };
            let differ = |a: Option<u64>, b: Option<u64>| a.zip(b).is_some_and(|(a, b)| a != b);
            let (known_size, known_tag) = *version.get_or_insert((size, tag));
            if differ(size, known_size) || differ(tag, known_tag) {
                return Err(Trouble::Changed);
            }
            end = end.or(size);
            // A server may ignore the range, and send all.
            let mut at =
                Some(start.unwrap_or(0)).filter(|&start| start <= next).ok_or(Trouble::Changed)?;
            while let Some(chunk) = body.next().await.transpose()? {
                self.counters.bytes.fetch_add(chunk.len() as u64, Relaxed);
                let within =
                    |offset: u64| offset.saturating_sub(at).min(chunk.len() as u64) as usize;
                let wanted = &chunk[within(next)..within(end.unwrap_or(u64::MAX))];
                (at, next, *gained) = (
                    at + chunk.len() as u64,
                    next + wanted.len() as u64,
                    *gained || !wanted.is_empty(),
                );
                if part.is_none() {
                    check_size("the file", end.unwrap_or(next), LARGEST_RECORD)
                        .map_err(Trouble::Lasting)?;
                }
                let unwritable =
                    |error| Trouble::Lasting(Fault::fatal(format!("cannot copy it: {error}")));
                sink.write_all(wanted).map_err(unwritable)?;
                // Reading to the body's end keeps the connection, unless that is far off.
                if end.is_some_and(|end| at > end) {
                    break;
                }
            }
            if end.is_some_and(|end| next < end) {
                Err(Trouble::Passing("the answer was cut short".into()))
            } else {
                Ok(())
            }
        };
        self.persist(backend, attempt).await
    }

    /// Repeats `attempt` until it works, or nothing has been gained for too long.
    async fn persist<T>(
        &self,
        backend: &Backend,
        mut attempt: impl AsyncFnMut(&mut bool) -> Result<T, Trouble>,
    ) -> Result<T, Trouble> {
        let (mut since, mut pause, mut refreshed) = (Instant::now(), FIRST_PAUSE, false);
        let turns = self.live().ok().and_then(|live| live.turns.as_ref());
        loop {
            let mut gained = false;
            let turn = future::OptionFuture::from(turns.map(|turns| turns.acquire())).await;
            let socket = sockets().acquire().await;
            self.counters.requests.fetch_add(1, Relaxed);
            let result = attempt(&mut gained).await;
            drop(socket);
            drop(turn);
            if gained {
                (since, pause) = (Instant::now(), FIRST_PAUSE);
            }
            let has_answered = self
                .has_answered
                .fetch_or(gained || !matches!(result, Err(Trouble::Passing(_))), Relaxed);
            let patience = if has_answered || self.options.get("retry_seconds").is_some() {
                self.patience
            } else {
                FIRST_PATIENCE
            };
            match (result, backend) {
                (Err(Trouble::Refused(_)), Backend::Cloud(cloud))
                    if !refreshed && cloud.forget_credentials() =>
                {
                    refreshed = true
                }
                (Err(Trouble::Passing(_)), _) if gained || since.elapsed() < patience => {
                    // Requests that failed together must not come back together.
                    let share = 0.5 + (RandomState::new().hash_one(0) % 512) as f64 / 1024.0;
                    tokio::time::sleep(pause.mul_f64(share)).await;
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
                (Err(Trouble::Passing(why)), _) => {
                    let (seconds, hint) = (since.elapsed().as_secs(), backend.hint());
                    return Err(Trouble::Passing(format!(
                        "it could not be reached for {seconds} s: {why}.{hint} \
                         storage_options={{\"retry_seconds\": ...}} sets how long to try"
                    )));
                }
                (other, _) => return other,
            }
            self.counters.retries.fetch_add(1, Relaxed);
        }
    }

    /// What `fetch` gives. If that takes unusually long for `len` bytes, a second one races it.
    async fn hedged<F: Future<Output = Result<Bytes, Trouble>>>(
        &self,
        live: &Live,
        len: u64,
        fetch: impl Fn() -> F,
    ) -> Result<Bytes, Trouble> {
        let (class, started) = ((len >> 14).max(1).ilog(4).min(15) as usize, Instant::now());
        let delay = || {
            let mut times = Vec::from(lock(&live.times)[class].clone());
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
        let (first, second) = (pin!(fetch()), pin!(second));
        let result = future::select(first, second).await.factor_first().0;
        let times = &mut lock(&live.times)[class];
        times.truncate(TIMES_KEPT - 1);
        times.push_front(started.elapsed());
        result
    }

    fn fault(&self, trouble: Trouble) -> Fault {
        match trouble {
            Trouble::Passing(why) => Fault::fatal(scrubbed(&why, &self.options)),
            Trouble::Refused(why) => Fault::fatal(format!(
                "access was refused ({}); check the credentials in storage_options or the environment",
                scrubbed(&why, &self.options)
            )),
            Trouble::Missing | Trouble::Changed => replaced(),
            Trouble::Lasting(fault) if fault.is_bad_data() => fault,
            Trouble::Lasting(fault) => Fault::fatal(scrubbed(fault.reason(), &self.options)),
        }
    }

    fn error(&self, path: &str, trouble: Trouble) -> Error {
        match trouble {
            Trouble::Missing => Error::NotFound(format!(
                "{} does not exist; check the bucket and the path",
                self.place(path)
            )),
            other => Error::Source(format!("{}: {}", self.place(path), self.fault(other).reason())),
        }
    }
}

impl Backend {
    fn hint(&self) -> &'static str {
        match self {
            Backend::Cloud(cloud) if cloud.lacks_credentials => {
                " No credentials were found, so the machine's own were asked for; \
                 for public data pass storage_options={\"anon\": True}."
            }
            _ => "",
        }
    }
}
