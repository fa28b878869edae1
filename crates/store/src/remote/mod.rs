//! Buckets and web servers. Each request is wrapped in `Retry` (`retry.rs`), and each read also in
//! `Hedge` (`hedge.rs`). A truncated response is resumed where it ended.

mod aws_profile;
mod client;
mod cloud;
mod connect;
mod list;
mod status;
mod web;
mod writes;

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Buffer, Error, Fault, Provenance, Result, SharedBytes, lock, redact_url};
use feedline_sys::{OpenFiles, PerProcess, ReopenCost};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use object_store::path::Path;

use self::cloud::{Bucket, Cloud, key};
use self::web::Web;
pub use self::writes::MultipartUpload;
use crate::file::{LARGEST_RECORD, check_size, room_for};
use crate::hedge::Hedge;
use crate::local::read_at;
use crate::network::block_on;
use crate::retry::{Credentials, RequestError, Retry};
use crate::secrets::redact_secrets;
use crate::{ByteCacheSlot, Counters, Stat, StorageOptions, replaced};

/// The root of the remote whose paths are whole URLs.
pub const ANY_SERVER: &str = "http";

pub struct Reply {
    /// The whole object's size, if the server reports it.
    pub size: Option<u64>,
    pub tag: Option<u64>,

    /// Where the body starts in the object. `None` if the server ignored the range.
    pub start: Option<u64>,
    pub body: BoxStream<'static, Result<Bytes, RequestError>>,
}

/// One version of a remote object.
pub struct RemoteVersion<'a> {
    pub key: &'a str,
    /// The size to read up to, which may be less than the object has.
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
    byte_cache: Arc<ByteCacheSlot>,
    connection: PerProcess<Result<Connection>>,
    /// Local copies of objects whose server does not support ranges.
    pub(crate) copies: OpenFiles,
}

struct Connection {
    backend: Backend,
    hedge: Hedge,
    /// Keeps threads from copying the same object at the same time.
    copying: [Mutex<()>; 32],
}

/// A hash of an ETag. Listings and headers differ in its quotes.
pub fn tag_of(etag: &str) -> u64 {
    hash_bytes(etag.trim_start_matches("W/").trim_matches('"').as_bytes())
}

fn copy_fault(error: std::io::Error) -> Fault {
    Fault::fatal(format!("cannot copy it: {error}"))
}

impl Remote {
    pub fn new(
        root: &str,
        options: StorageOptions,
        counters: &Arc<Counters>,
        byte_cache: &Arc<ByteCacheSlot>,
    ) -> Result<Self> {
        let remote = Self {
            root: root.into(),
            retry: Retry::new(&options, counters.clone())?,
            options,
            counters: counters.clone(),
            byte_cache: byte_cache.clone(),
            connection: PerProcess::new(),
            copies: OpenFiles::default(),
        };
        remote.connection()?;
        Ok(remote)
    }

    fn connection(&self) -> Result<&Connection> {
        let connect = async || match self.root.starts_with("http") {
            true => Web::new(&self.root, &self.options).map(Backend::Web),
            false => connect::connect(&self.root, &self.options).map(Backend::Cloud),
        };
        let connection = self.connection.get_or_make(|| {
            let backend = block_on(connect()).map_err(|problem| {
                let problem = redact_secrets(&problem, &self.options);
                Error::Argument(format!("cannot use {}: {problem}", redact_url(&self.root)))
            })?;
            let hedge = Hedge::new(self.counters.clone());
            Ok(Connection { backend, hedge, copying: Default::default() })
        });
        connection.as_ref().map_err(Clone::clone)
    }

    pub(crate) fn url(&self, path: &str) -> String {
        if self.root == ANY_SERVER { path.into() } else { format!("{}/{path}", self.root) }
    }

    pub fn place(&self, path: &str) -> String {
        redact_url(&self.url(path))
    }

    /// A hash of the bucket and of the server that has it.
    pub fn identity(&self) -> u64 {
        let endpoint = self.cloud("").map_or("", |cloud| &cloud.endpoint);
        combine(hash_bytes(redact_url(&self.root).as_bytes()), hash_bytes(endpoint.as_bytes()))
    }

    /// The bucket. `action` names what was requested, for the error if this is a web server.
    fn cloud(&self, action: &str) -> Result<&Cloud> {
        if let Backend::Cloud(cloud) = &self.connection()?.backend {
            return Ok(cloud);
        }
        let root = redact_url(&self.root);
        Err(Error::Argument(format!("{root} is a web server, which cannot {action}")))
    }

    pub fn can_list(&self) -> bool {
        self.cloud("").is_ok()
    }

    fn request_stat(&self, path: &str) -> Result<Result<Stat, RequestError>> {
        let backend = &self.connection()?.backend;
        Ok(block_on(self.retry.run(backend, async |_| match backend {
            Backend::Cloud(cloud) => cloud.stat(path).await,
            Backend::Web(web) => web.stat(path).await,
        })))
    }

    pub fn stat(&self, path: &str) -> Result<Option<Stat>> {
        match self.request_stat(path)? {
            Err(RequestError::Missing) => Ok(None),
            found => found.map(Some).map_err(|error| self.error(path, error)),
        }
    }

    /// Whether the object exists, and access to it is not refused.
    pub fn probe(&self, path: &str) -> Result<bool> {
        match self.request_stat(path)? {
            Ok(_) => Ok(true),
            Err(RequestError::Missing | RequestError::Refused(_)) => Ok(false),
            Err(error) => Err(self.error(path, error)),
        }
    }

    /// Sends a request about `path` to the bucket, with retries as in [`Retry::run`].
    fn request<T>(
        &self,
        path: &str,
        action: &str,
        mut send: impl AsyncFnMut(&dyn Bucket, &Path, &mut bool) -> Result<T, RequestError>,
    ) -> Result<T> {
        let store = &*self.cloud(action)?.store;
        let attempt = async |progressed: &mut bool| send(store, &key(path)?, progressed).await;
        let result = block_on(self.retry.run(&self.connection()?.backend, attempt));
        result.map_err(|error| self.error(path, error))
    }

    pub fn read(&self, object: &RemoteVersion<'_>, range: Range<u64>) -> Result<Bytes, Fault> {
        let Some(cache) = self.byte_cache.get() else { return self.read_range(object, range) };
        let mut bytes = Buffer::zeroed((range.end - range.start) as usize)?;
        let fetch =
            |range| self.read_range(object, range).map(|bytes| Arc::new(bytes) as SharedBytes);
        cache.read(object.provenance, object.size, range.start, &mut bytes, &fetch)?;
        Ok(Bytes::from_owner(bytes))
    }

    fn read_range(&self, object: &RemoteVersion<'_>, range: Range<u64>) -> Result<Bytes, Fault> {
        let connection = self.connection()?;
        let path = object.key;
        let len = range.end - range.start;
        if !object.stat.supports_ranges {
            return read_at(&*self.copy(connection, object)?, range);
        }
        let fetch = || async {
            let mut bytes = room_for(len as usize)?;
            self.fetch(&connection.backend, path, Some((range.clone(), object.stat)), &mut bytes)
                .await?;
            Ok(bytes.into())
        };
        block_on(connection.hedge.run(len, fetch)).map_err(|error| self.fault(error))
    }

    pub fn read_whole(&self, path: &str) -> Result<Bytes, Fault> {
        let connection = self.connection()?;
        let fetch = || async {
            let mut bytes = Vec::new();
            self.fetch(&connection.backend, path, None, &mut bytes).await.map(|()| bytes.into())
        };
        block_on(connection.hedge.run(0, fetch)).map_err(|error| match error {
            RequestError::Missing => Fault::bad_data("it does not exist"),
            // A failure of one server among many says nothing about the machine or the credentials.
            other if self.root == ANY_SERVER => Fault::bad_data(self.fault(other).reason()),
            other => self.fault(other),
        })
    }

    /// A local copy of an object whose server does not support ranges.
    fn copy(
        &self,
        connection: &Connection,
        object: &RemoteVersion<'_>,
    ) -> Result<Arc<std::fs::File>, Fault> {
        let id = combine(object.provenance.id, object.provenance.stamp);
        let _guard = lock(&connection.copying[id as usize % connection.copying.len()]);
        self.copies.get_or_open(id, ReopenCost::Costly, || {
            let mut file = feedline_core::scratch_file().map_err(copy_fault)?;
            let part = Some((0..object.size, object.stat));
            block_on(self.fetch(&connection.backend, object.key, part, &mut file))
                .map_err(|error| self.fault(error))?;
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
        let mut next = part.as_ref().map_or(0, |(range, _)| range.start);
        let mut end = part.as_ref().map(|(range, _)| range.end);
        let mut version = part.as_ref().map(|(_, stat)| (Some(stat.size), stat.tag));
        let attempt = async |progressed: &mut bool| {
            let range = end.filter(|_| part.is_some() || next > 0).map(|end| next..end);
            let Reply { size, tag, start, mut body } = match backend {
                Backend::Cloud(cloud) => cloud.get(path, range).await?,
                Backend::Web(web) => web.get(path, range).await?,
            };
            let differ = |a: Option<u64>, b: Option<u64>| a.zip(b).is_some_and(|(a, b)| a != b);
            let (known_size, known_tag) = *version.get_or_insert((size, tag));
            // A server may ignore the range, and send everything.
            let mut at = start.unwrap_or(0);
            if differ(size, known_size) || differ(tag, known_tag) || at > next {
                return Err(RequestError::Changed);
            }
            end = end.or(size);
            while let Some(chunk) = body.next().await.transpose()? {
                self.counters.bytes.fetch_add(chunk.len() as u64, Relaxed);
                let within =
                    |offset: u64| offset.saturating_sub(at).min(chunk.len() as u64) as usize;
                let wanted = &chunk[within(next)..within(end.unwrap_or(u64::MAX))];
                at += chunk.len() as u64;
                next += wanted.len() as u64;
                *progressed |= !wanted.is_empty();
                if part.is_none() {
                    check_size("the file", end.unwrap_or(next), LARGEST_RECORD)?;
                }
                sink.write_all(wanted).map_err(copy_fault)?;
                // Reading to the body's end keeps the connection, unless that is far off.
                if end.is_some_and(|end| at > end) {
                    break;
                }
            }
            if end.is_some_and(|end| next < end) {
                return Err(RequestError::Transient("the response was truncated".into()));
            }
            Ok(())
        };
        self.retry.run(backend, attempt).await
    }

    fn fault(&self, error: RequestError) -> Fault {
        let redact = |text: &str| redact_secrets(text, &self.options);
        match error {
            RequestError::Transient(why) => Fault::fatal(redact(&why)),
            RequestError::Refused(why) => Fault::fatal(format!(
                "access was refused ({}); check the credentials in storage_options or the environment",
                redact(&why)
            )),
            RequestError::Missing | RequestError::Changed => replaced(),
            RequestError::Permanent(fault) if fault.is_bad_data() => fault,
            RequestError::Permanent(fault) => Fault::fatal(redact(fault.reason())),
        }
    }

    fn error(&self, path: &str, error: RequestError) -> Error {
        let url = self.place(path);
        if let RequestError::Missing = error {
            return Error::NotFound(format!("{url} does not exist; check the bucket and the path"));
        }
        Error::Source(format!("{url}: {}", self.fault(error).reason()))
    }
}

impl Credentials for Backend {
    fn refresh(&self) -> bool {
        let Backend::Cloud(Cloud { profile: Some(profile), .. }) = self else { return false };
        profile.forget();
        true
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
