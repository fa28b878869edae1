//! Buckets and web servers. Each request is wrapped in `Retry`, and each read also in `Hedge`. A
//! body that is cut short is resumed where it ended.

mod aws_profile;
mod client;
pub mod cloud;
mod connect;
mod status;
mod web;
mod writes;

use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Buffer, Error, Fault, Progress, Provenance, Result, SharedBytes, lock, redact_url,
};
use feedline_sys::{OpenFiles, PerProcess, ReopenCost};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;

use self::cloud::Cloud;
use self::web::Web;
use crate::file::{LARGEST_RECORD, check_size, room_for};
use crate::hedge::Hedge;
use crate::local::read_at;
use crate::network::block_on;
use crate::request_error::RequestError;
use crate::retry::{Credentials, Retry};
use crate::secrets::scrubbed;
use crate::{ByteCacheSlot, Counters, Stat, StorageOptions, replaced};

/// The root of the remote whose paths are whole URLs.
pub const ANY_SERVER: &str = "http";

pub struct Reply {
    /// The whole object's size, if the server tells it.
    pub size: Option<u64>,
    pub tag: Option<u64>,
    pub modified: SystemTime,
    /// Where the body starts in the object. `None` if the server took no range.
    pub start: Option<u64>,
    pub body: BoxStream<'static, Result<Bytes, RequestError>>,
}

/// One version of a remote object.
pub struct RemoteVersion<'a> {
    pub key: &'a str,
    /// The bytes that count, which may be fewer than the object has.
    pub size: u64,
    pub stat: Stat,
    pub provenance: Provenance,
}

enum Backend {
    Cloud(Cloud),
    Web(Web),
}

/// A bucket, or a web server.
pub struct Remote {
    root: String,
    options: StorageOptions,
    retry: Retry,
    counters: Arc<Counters>,
    keeper: Arc<ByteCacheSlot>,
    live: PerProcess<Result<Live>>,
    /// Local copies of objects whose server takes no ranges.
    pub(crate) copies: OpenFiles,
}

struct Live {
    backend: Backend,
    hedge: Hedge,
    /// Keeps threads from copying the same object side by side.
    copying: [Mutex<()>; 32],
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
        keeper: Arc<ByteCacheSlot>,
    ) -> Result<Self> {
        let retry = Retry::new(&options, counters.clone())?;
        let live = PerProcess::new();
        let copies = OpenFiles::default();
        let remote = Self { root, options, retry, counters, keeper, live, copies };
        remote.live()?;
        Ok(remote)
    }

    fn live(&self) -> Result<&Live> {
        let connect = || {
            let backend = block_on(async {
                match self.root.starts_with("http") {
                    true => Web::new(&self.root, &self.options).map(Backend::Web),
                    false => connect::connect(&self.root, &self.options).map(Backend::Cloud),
                }
            });
            let backend = backend.map_err(|problem| {
                Error::Argument(format!(
                    "cannot use {}: {}",
                    redact_url(&self.root),
                    scrubbed(&problem, &self.options)
                ))
            })?;
            let hedge = Hedge::new(self.counters.clone());
            Ok(Live { backend, hedge, copying: Default::default() })
        };
        self.live.get_or_make(connect).as_ref().map_err(Clone::clone)
    }

    pub(crate) fn url(&self, path: &str) -> String {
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

    pub(crate) fn cloud(&self, action: &str) -> Result<&Cloud> {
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

    fn request_stat(&self, path: &str) -> Result<Result<(Stat, SystemTime), RequestError>> {
        let backend = &self.live()?.backend;
        Ok(block_on(self.retry.run(backend, async |_| match backend {
            Backend::Cloud(cloud) => cloud.stat(path).await,
            Backend::Web(web) => web.stat(path).await,
        })))
    }

    pub fn stat(&self, path: &str) -> Result<Option<(Stat, SystemTime)>> {
        match self.request_stat(path)? {
            Err(RequestError::Missing) => Ok(None),
            found => found.map(Some).map_err(|trouble| self.error(path, trouble)),
        }
    }

    /// Whether the object exists, and access to it is not refused.
    pub fn probe(&self, path: &str) -> Result<bool> {
        match self.request_stat(path)? {
            Ok(_) => Ok(true),
            Err(RequestError::Missing | RequestError::Refused(_)) => Ok(false),
            Err(trouble) => Err(self.error(path, trouble)),
        }
    }

    pub fn list(
        &self,
        path: &str,
        progress: &Progress,
    ) -> Result<Vec<(PathBuf, Stat, SystemTime)>> {
        let cloud = self.cloud("list its files; name them, as in {000..127}.tar")?;
        let mut found = Vec::new();
        let list = async |gained: &mut bool| {
            let before = found.len();
            let done = cloud.list(path, &mut found, progress).await;
            *gained = found.len() > before;
            done
        };
        block_on(self.retry.run(&self.live()?.backend, list))
            .map_err(|trouble| self.error(path, trouble))?;
        Ok(Cloud::below(path, found))
    }

    /// Repeats `request` about `path` until it gets through. `action` is what a web server cannot.
    pub(crate) fn ask<T>(
        &self,
        path: &str,
        action: &str,
        request: impl AsyncFn(&Cloud) -> Result<T, RequestError>,
    ) -> Result<T> {
        let cloud = self.cloud(action)?;
        block_on(self.retry.run(&self.live()?.backend, async |_| request(cloud).await))
            .map_err(|trouble| self.error(path, trouble))
    }

    pub fn read(&self, object: &RemoteVersion<'_>, range: Range<u64>) -> Result<Bytes, Fault> {
        let Some(cache) = self.keeper.get() else { return self.request(object, range) };
        let mut bytes = Buffer::zeroed((range.end - range.start) as usize)?;
        let fetch = |range| self.request(object, range).map(|bytes| Arc::new(bytes) as SharedBytes);
        cache.read(object.provenance, object.size, range.start, &mut bytes, &fetch)?;
        Ok(Bytes::from_owner(bytes))
    }

    fn request(&self, object: &RemoteVersion<'_>, range: Range<u64>) -> Result<Bytes, Fault> {
        let live = self.live()?;
        let path = object.key;
        let len = range.end - range.start;
        if !object.stat.takes_ranges {
            return read_at(&*self.copy(live, object)?, range);
        }
        let fetch = || async {
            let mut bytes = room_for(len as usize).map_err(RequestError::Permanent)?;
            self.fetch(&live.backend, path, Some((range.clone(), object.stat)), &mut bytes).await?;
            Ok(bytes.into())
        };
        block_on(live.hedge.run(len, fetch)).map_err(|trouble| self.fault(trouble))
    }

    pub fn read_whole(&self, path: &str) -> Result<Bytes, Fault> {
        let live = self.live()?;
        let fetch = || async {
            let mut bytes = Vec::new();
            self.fetch(&live.backend, path, None, &mut bytes).await.map(|()| bytes.into())
        };
        block_on(live.hedge.run(0, fetch)).map_err(|trouble| match trouble {
            RequestError::Missing => Fault::bad_data("it does not exist"),
            // One server among many says nothing of the machine or of the credentials.
            other if self.root == ANY_SERVER => Fault::bad_data(self.fault(other).reason()),
            other => self.fault(other),
        })
    }

    /// A local copy of an object whose server takes no ranges.
    fn copy(&self, live: &Live, object: &RemoteVersion<'_>) -> Result<Arc<std::fs::File>, Fault> {
        let id = combine(object.provenance.id, object.provenance.stamp);
        let _turn = lock(&live.copying[id as usize % live.copying.len()]);
        self.copies.get_or_open(id, ReopenCost::Costly, || {
            let mut file = feedline_core::scratch_file()
                .map_err(|error| Fault::fatal(format!("cannot copy it: {error}")))?;
            let part = Some((0..object.size, object.stat));
            block_on(self.fetch(&live.backend, object.key, part, &mut file))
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
    ) -> Result<(), RequestError> {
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
                return Err(RequestError::Changed);
            }
            end = end.or(size);
            // A server may ignore the range, and send all.
            let mut at = Some(start.unwrap_or(0))
                .filter(|&start| start <= next)
                .ok_or(RequestError::Changed)?;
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
                        .map_err(RequestError::Permanent)?;
                }
                let unwritable = |error| {
                    RequestError::Permanent(Fault::fatal(format!("cannot copy it: {error}")))
                };
                sink.write_all(wanted).map_err(unwritable)?;
                // Reading to the body's end keeps the connection, unless that is far off.
                if end.is_some_and(|end| at > end) {
                    break;
                }
            }
            if end.is_some_and(|end| next < end) {
                Err(RequestError::Transient("the answer was cut short".into()))
            } else {
                Ok(())
            }
        };
        self.retry.run(backend, attempt).await
    }

    fn fault(&self, trouble: RequestError) -> Fault {
        match trouble {
            RequestError::Transient(why) => Fault::fatal(scrubbed(&why, &self.options)),
            RequestError::Refused(why) => Fault::fatal(format!(
                "access was refused ({}); check the credentials in storage_options or the environment",
                scrubbed(&why, &self.options)
            )),
            RequestError::Missing | RequestError::Changed => replaced(),
            RequestError::Permanent(fault) if fault.is_bad_data() => fault,
            RequestError::Permanent(fault) => Fault::fatal(scrubbed(fault.reason(), &self.options)),
        }
    }

    fn error(&self, path: &str, trouble: RequestError) -> Error {
        match trouble {
            RequestError::Missing => Error::NotFound(format!(
                "{} does not exist; check the bucket and the path",
                self.place(path)
            )),
            other => Error::Source(format!("{}: {}", self.place(path), self.fault(other).reason())),
        }
    }
}

impl Credentials for Backend {
    fn refresh(&self) -> bool {
        matches!(self, Backend::Cloud(cloud) if cloud.forget_credentials())
    }

    fn advice(&self) -> &'static str {
        match self {
            Backend::Cloud(cloud) if cloud.lacks_credentials => {
                " No credentials were found, so the machine's own were asked for; \
                 for public data pass storage_options={\"anon\": True}."
            }
            _ => "",
        }
    }
}

/// For fuzzing: parses `text` as an AWS configuration, a `Content-Range` and the body of an error.
pub fn fuzz_parsers(text: &str) {
    aws_profile::section(text, "default");
    web::content_range(text);
    status::error_code(text);
}
