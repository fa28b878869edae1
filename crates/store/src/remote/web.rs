//! Plain web servers, through object_store's client.
//!
//! Its own HTTP store needs WebDAV and Range, and has no place for a signed URL's query.

use std::ops::Range;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use feedline_core::Fault;
use futures_util::{StreamExt, TryStreamExt};
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};
use object_store::client::{HttpClient, HttpConnector, HttpError, HttpRequestBody};
use percent_encoding::percent_decode_str;
use url::Url;

use super::client::{Connector, client_options};
use super::{ANY_SERVER, Reply, tag_of};
use crate::request_error::RequestError;
use crate::secrets::root_cause;
use crate::{Stat, StorageOptions};

pub struct Web {
    root: String,
    client: HttpClient,
}

fn passing(error: HttpError) -> RequestError {
    RequestError::Transient(root_cause(&error))
}

/// The header for a URL's user and password, if it has any.
fn login(url: &Url) -> Option<String> {
    let login = format!("{}:{}", url.username(), url.password().unwrap_or(""));
    (login != ":").then(|| {
        format!("Basic {}", BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<u8>>()))
    })
}

impl Web {
    pub fn new(root: &str, options: &StorageOptions) -> Result<Self, String> {
        let url = (root != ANY_SERVER)
            .then(|| Url::parse(root))
            .transpose()
            .map_err(|error| error.to_string())?;
        let mut settings = client_options(options, url.as_ref().and_then(login))?;
        for (name, value) in options.for_object_store() {
            let key = name
                .parse()
                .map_err(|_| format!("{name:?} is no storage option of a web server"))?;
            settings = settings.with_config(key, value);
        }
        let without_login = |mut url: Url| {
            let _ = (url.set_username(""), url.set_password(None));
            url.into()
        };
        let client = Connector::Web.connect(&settings).map_err(|error| error.to_string())?;
        Ok(Self { root: url.map(without_login).unwrap_or_default(), client })
    }

    pub async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Reply, RequestError> {
        let unusable = || RequestError::Permanent(Fault::bad_data("it is not a usable URL"));
        let url = Url::parse(&format!("{}{path}", self.root)).map_err(|_| unusable())?;
        let mut request = http::Request::get(url.as_str());
        if let Some(Range { start, end }) = range {
            request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
        }
        let request = request.body(HttpRequestBody::empty()).map_err(|_| unusable())?;
        let (head, body) = self.client.execute(request).await.map_err(passing)?.into_parts();
        let header = |name| head.headers.get(name)?.to_str().ok();
        let (start, size) = match head.status.as_u16() {
            200 => (None, header(CONTENT_LENGTH).and_then(|size| size.parse().ok())),
            206 => {
                let parts = header(CONTENT_RANGE).and_then(content_range);
                parts.ok_or_else(|| {
                    RequestError::Permanent(Fault::fatal(
                        "the server sent a part without saying which",
                    ))
                })?
            }
            status => {
                return Err(RequestError::of_status(
                    status,
                    head.status.canonical_reason().unwrap_or(""),
                ));
            }
        };
        let tag = header(ETAG).or(header(LAST_MODIFIED)).map(tag_of);
        let body = body.bytes_stream().map_err(passing).boxed();
        Ok(Reply { size, tag, modified: SystemTime::UNIX_EPOCH, start, body })
    }

    /// This asks for the first byte, since a signed URL may allow no HEAD.
    pub async fn stat(&self, path: &str) -> Result<(Stat, SystemTime), RequestError> {
        let reply = match self.get(path, Some(0..1)).await {
            Ok(reply) if reply.start.is_none() || reply.size.is_some() => reply,
            // The file is empty, or its size can only be counted.
            Ok(_) | Err(RequestError::Changed) => self.get(path, None).await?,
            Err(trouble) => return Err(trouble),
        };
        let Reply { size, tag, modified, start, body } = reply;
        let count = body.try_fold(0, async |sum, chunk| Ok(sum + chunk.len() as u64));
        let size = match (size, start) {
            (Some(size), None) => size,
            (Some(size), Some(_)) => count.await.map(|_| size)?,
            (None, _) => count.await?,
        };
        Ok((
            Stat { size, tag, written: (0, 0), takes_ranges: start.is_some() || size == 0 },
            modified,
        ))
    }
}

/// Where a part starts, and the whole's size if the server knows it.
pub fn content_range(header: &str) -> Option<(Option<u64>, Option<u64>)> {
    let (part, size) = header.strip_prefix("bytes ")?.split_once('/')?;
    Some((Some(part.split_once('-')?.0.parse().ok()?), size.parse().ok()))
}
