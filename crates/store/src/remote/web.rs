//! Plain web servers, through object_store's client.
//!
//! object_store's HTTP store requires WebDAV and Range, and drops a signed URL's query.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use feedline_core::Fault;
use futures_util::{StreamExt, TryStreamExt};
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};
use object_store::client::{HttpClient, HttpConnector, HttpError, HttpRequestBody};
use percent_encoding::percent_decode_str;
use url::Url;

use super::client::{Connector, client_options};
use super::{ANY_SERVER, Reply, tag_of};
use crate::retry::RequestError;
use crate::secrets::root_cause;
use crate::{Stat, StorageOptions};

pub struct Web {
    root: String,
    client: HttpClient,
}

fn transient(error: HttpError) -> RequestError {
    RequestError::Transient(root_cause(&error))
}

/// The header for a URL's user and password, if it has any.
fn login(url: &Url) -> Option<String> {
    let login = format!("{}:{}", url.username(), url.password().unwrap_or(""));
    let decoded: Vec<u8> = percent_decode_str(&login).collect();
    (login != ":").then(|| format!("Basic {}", BASE64_STANDARD.encode(decoded)))
}

impl Web {
    pub fn new(root: &str, options: &StorageOptions) -> Result<Self, String> {
        let url = (root != ANY_SERVER).then(|| Url::parse(root)).transpose();
        let url = url.map_err(|error| error.to_string())?;
        let mut settings = client_options(options, url.as_ref().and_then(login))?;
        for (key, value) in options.for_object_store("a web server")? {
            settings = settings.with_config(key, value);
        }
        let without_login = |mut url: Url| {
            let _ = url.set_username("");
            let _ = url.set_password(None);
            url.into()
        };
        let client = Connector::Web.connect(&settings).map_err(|error| error.to_string())?;
        Ok(Self { root: url.map(without_login).unwrap_or_default(), client })
    }

    pub async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Reply, RequestError> {
        let unusable = || Fault::bad_data("it is not a usable URL");
        let url = Url::parse(&format!("{}{path}", self.root)).map_err(|_| unusable())?;
        let mut request = http::Request::get(url.as_str());
        if let Some(Range { start, end }) = range {
            request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
        }
        let request = request.body(HttpRequestBody::empty()).map_err(|_| unusable())?;
        let (head, body) = self.client.execute(request).await.map_err(transient)?.into_parts();
        let header = |name| head.headers.get(name)?.to_str().ok();
        let reason = head.status.canonical_reason().unwrap_or("");
        let no_range =
            || Fault::fatal("the server sent a partial response without a valid Content-Range");
        let (start, size) = match head.status.as_u16() {
            200 => (None, header(CONTENT_LENGTH).and_then(|size| size.parse().ok())),
            206 => header(CONTENT_RANGE).and_then(content_range).ok_or_else(no_range)?,
            status => return Err(RequestError::from_status(status, reason)),
        };
        let tag = header(ETAG).or(header(LAST_MODIFIED)).map(tag_of);
        let body = body.bytes_stream().map_err(transient).boxed();
        Ok(Reply { size, tag, start, body })
    }

    /// Requests the first byte, since a signed URL may not allow HEAD.
    pub async fn stat(&self, path: &str) -> Result<Stat, RequestError> {
        let reply = match self.get(path, Some(0..1)).await {
            Ok(reply) if reply.start.is_none() || reply.size.is_some() => reply,
            // The file is empty, or its size can only be counted.
            Ok(_) | Err(RequestError::Changed) => self.get(path, None).await?,
            Err(error) => return Err(error),
        };
        let Reply { size, tag, start, body } = reply;
        let count = body.try_fold(0, async |sum, chunk| Ok(sum + chunk.len() as u64));
        let size = match (size, start) {
            (Some(size), None) => size,
            (Some(size), Some(_)) => count.await.map(|_| size)?,
            (None, _) => count.await?,
        };
        Ok(Stat { supports_ranges: start.is_some() || size == 0, ..Stat::new(size, tag) })
    }
}

/// Parses where a partial response starts, and the total size if the server knows it.
pub fn content_range(header: &str) -> Option<(Option<u64>, Option<u64>)> {
    let (part, size) = header.strip_prefix("bytes ")?.split_once('/')?;
    Some((Some(part.split_once('-')?.0.parse().ok()?), size.parse().ok()))
}
