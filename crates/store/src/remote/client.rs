//! The HTTP client of all stores.
//!
//! object_store's client follows redirects with every header but `Authorization`, and adds a
//! `Referer` with the old URL's query. This one sends no secret to another origin. It also closes
//! the idle connections of all stores when the process runs short of descriptors.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use feedline_core::lock;
use feedline_sys::{PerProcess, descriptor_budget, descriptors_are_scarce};
use http::header::{LOCATION, RANGE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientConfigKey as Key, ClientOptions};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, ClientBuilder, NoProxy, Proxy};
use url::Url;

use super::status::StatusError;
use crate::StorageOptions;

const MAX_REDIRECTS: usize = 10;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A client with its pool of connections. It is `None` after they were closed.
type Connections = Mutex<Option<HttpClient>>;

static ALL_CONNECTIONS: PerProcess<Mutex<Vec<Weak<Connections>>>> = PerProcess::new();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connector {
    /// A failed response becomes a [`StatusError`].
    Bucket,
    /// Every response is returned as it is.
    Web,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = build(options)
            .map_err(|source| object_store::Error::Generic { store: "HTTP", source })?;
        let connections = Arc::new(Mutex::new(Some(client)));
        let mut all = lock(ALL_CONNECTIONS.get());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&connections));
        Ok(HttpClient::new(Service { kind: *self, options: options.clone(), connections }))
    }
}

/// There is no total timeout: a large body may take any time, as long as it keeps arriving.
pub fn client_options(
    options: &StorageOptions,
    login: Option<String>,
) -> Result<ClientOptions, String> {
    let timeout = options.timeout().map_err(|error| error.to_string())?;
    let mut headers = HeaderMap::new();
    let login = login.as_deref().map(|login| ("authorization", login));
    for (name, value) in login.into_iter().chain(options.headers()) {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        let (name, mut value) =
            header.ok_or_else(|| format!("the header {name:?} is not valid"))?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    let settings = ClientOptions::new().with_allow_http(true).with_default_headers(headers);
    Ok(settings.with_timeout_disabled().with_read_timeout(timeout).with_connect_timeout(timeout))
}

pub fn is_true(value: Option<String>) -> bool {
    let value = value.unwrap_or_default().to_ascii_lowercase();
    ["true", "1", "yes", "y", "on"].contains(&&*value)
}

/// A client with `options`, except that it adds none of their headers and follows no redirect.
fn build(options: &ClientOptions) -> Result<HttpClient, BoxError> {
    let text = |key| options.get_config_value(&key);
    let flag = |key| is_true(text(key));
    let duration = |key| text(key).map(|text| humantime::parse_duration(&text)).transpose();
    let agent = concat!("feedline/", env!("CARGO_PKG_VERSION"));
    let mut builder = ClientBuilder::new()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(text(Key::UserAgent).unwrap_or_else(|| agent.into()))
        .https_only(!flag(Key::AllowHttp))
        .danger_accept_invalid_certs(flag(Key::AllowInvalidCertificates))
        .http2_keep_alive_interval(duration(Key::Http2KeepAliveInterval)?)
        .http2_keep_alive_while_idle(flag(Key::Http2KeepAliveWhileIdle))
        .http2_max_frame_size(text(Key::Http2MaxFrameSize).map(|n| n.parse::<u32>()).transpose()?)
        // Compression would hide the sizes of objects.
        .no_gzip()
        .no_brotli()
        .no_zstd()
        .no_deflate();
    type Setter = fn(ClientBuilder, std::time::Duration) -> ClientBuilder;
    let timeouts: [(Key, Setter); 5] = [
        (Key::Timeout, ClientBuilder::timeout),
        (Key::ConnectTimeout, ClientBuilder::connect_timeout),
        (Key::ReadTimeout, ClientBuilder::read_timeout),
        (Key::PoolIdleTimeout, ClientBuilder::pool_idle_timeout),
        (Key::Http2KeepAliveTimeout, ClientBuilder::http2_keep_alive_timeout),
    ];
    for (key, set) in timeouts {
        if let Some(time) = duration(key)? {
            builder = set(builder, time);
        }
    }
    if let Some(count) = text(Key::PoolMaxIdlePerHost) {
        builder = builder.pool_max_idle_per_host(count.parse()?);
    }
    if let Some(url) = text(Key::ProxyUrl) {
        let excluded = text(Key::ProxyExcludes).and_then(|hosts| NoProxy::from_string(&hosts));
        builder = builder.proxy(Proxy::all(url)?.no_proxy(excluded));
        if let Some(pem) = text(Key::ProxyCaCertificate) {
            builder = builder.tls_certs_merge([Certificate::from_pem(pem.as_bytes())?]);
        }
    }
    if flag(Key::NoSystemCertificates) {
        builder = builder.tls_certs_only([]);
    }
    if flag(Key::Http2Only) {
        builder = builder.http2_prior_knowledge();
    } else if flag(Key::Http1Only) {
        builder = builder.http1_only();
    }
    if flag(Key::RandomizeAddresses) {
        builder = builder.dns_resolver(Arc::new(ShuffledDns));
    }
    Ok(HttpClient::new(builder.build()?))
}

/// Spreads connections over a store's servers.
struct ShuffledDns;

impl Resolve for ShuffledDns {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let mut addresses = Vec::from_iter(tokio::net::lookup_host((name.as_str(), 0)).await?);
            fastrand::shuffle(&mut addresses);
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

/// Requests in flight keep their connections.
fn close_idle_connections_if_short_of_descriptors() {
    static REQUESTS: AtomicUsize = AtomicUsize::new(0);
    // A request opens about one connection at most, so free descriptors last until the next check.
    let is_due = REQUESTS.fetch_add(1, Relaxed).is_multiple_of(descriptor_budget().div_ceil(4));
    if is_due && descriptors_are_scarce() {
        for connections in lock(ALL_CONNECTIONS.get()).iter().filter_map(Weak::upgrade) {
            *lock(&connections) = None;
        }
    }
}

#[derive(Debug)]
struct Service {
    kind: Connector,
    options: ClientOptions,
    connections: Arc<Connections>,
}

impl Service {
    fn client(&self) -> Result<HttpClient, HttpError> {
        close_idle_connections_if_short_of_descriptors();
        let mut client = lock(&self.connections);
        if let Some(client) = &*client {
            return Ok(client.clone());
        }
        let failed = |error| HttpError::new_boxed(HttpErrorKind::Connect, error);
        Ok(client.insert(build(&self.options).map_err(failed)?).clone())
    }

    async fn follow_redirects(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let client = self.client()?;
        for (name, value) in self.options.get_default_headers().into_iter().flatten() {
            request.headers_mut().entry(name).or_insert_with(|| value.clone());
        }
        for _ in 0..MAX_REDIRECTS {
            let response = client.execute(request.clone()).await?;
            let Some((target, is_same_origin)) = redirect(&request, &response) else {
                return Ok(response);
            };
            *request.uri_mut() = target;
            if !is_same_origin {
                let range = request.headers().get(RANGE).map(|range| (RANGE, range.clone()));
                *request.headers_mut() = HeaderMap::from_iter(range);
            }
        }
        client.execute(request).await
    }
}

#[async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_for_token = request.headers().contains_key("x-aws-ec2-metadata-token-ttl-seconds");
        let response = self.follow_redirects(request).await?;
        // object_store must see this refusal itself, for its option `imdsv1_fallback`.
        let is_token_refusal = is_for_token && response.status() == StatusCode::FORBIDDEN;
        if is_token_refusal || self.kind == Connector::Web {
            return Ok(response);
        }
        StatusError::check(response).await
    }
}

/// The target to which `response` redirects `request`, and whether that has the same origin.
fn redirect(request: &HttpRequest, response: &HttpResponse) -> Option<(Uri, bool)> {
    let is_read = [Method::GET, Method::HEAD].contains(request.method());
    match response.status() {
        StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => {}
        StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND | StatusCode::SEE_OTHER if is_read => {}
        _ => return None,
    }
    let from = Url::parse(&request.uri().to_string()).ok()?;
    let location = std::str::from_utf8(response.headers().get(LOCATION)?.as_bytes()).ok()?;
    let to = from.join(location).ok().filter(|url| ["http", "https"].contains(&url.scheme()))?;
    let is_same_origin = to.origin() == from.origin();
    // A write that lost its conditions on the way could replace another writer's file.
    (is_read || is_same_origin).then_some((to.as_str().parse().ok()?, is_same_origin))
}
