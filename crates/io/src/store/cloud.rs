//! S3, Google Cloud Storage and Azure, through object_store. Retries are left to the caller.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use feedline_core::{Fault, Progress};
use futures_util::{StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderName, HeaderValue};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::client::HttpError;
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{
    ClientOptions, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig,
};
use percent_encoding::percent_decode_str;

use super::aws::{self, Profile};
use super::client::Connector;
use super::remote::{Reply, Trouble, tag_of};
use super::secrets::root_cause;
use super::{Stat, StorageOptions};

pub trait Bucket: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Bucket for T {}

pub struct Cloud {
    pub store: Box<dyn Bucket>,
    /// The server or the account, if it is not the cloud's usual one.
    pub endpoint: String,
    pub profile: Option<Arc<Profile>>,
    /// Whether credentials can only come from the machine's metadata service.
    pub lacks_credentials: bool,
}

pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// The header for a URL's user and password, if it has any.
pub fn login(url: &url::Url) -> Option<String> {
    let login = format!("{}:{}", url.username(), url.password().unwrap_or(""));
    (login != ":").then(|| {
        format!("Basic {}", BASE64_STANDARD.encode(percent_decode_str(&login).collect::<Vec<u8>>()))
    })
}

/// A large body may take any time, as long as it keeps coming.
pub fn client_options(
    options: &StorageOptions,
    login: Option<String>,
) -> Result<ClientOptions, String> {
    let (timeout, mut headers) =
        (options.timeout().map_err(|error| error.to_string())?, HeaderMap::new());
    for (name, value) in
        login.iter().map(|login| ("authorization", login.as_str())).chain(options.headers())
    {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        let (name, mut value) =
            header.ok_or_else(|| format!("the header {name:?} is not valid"))?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    let settings = ClientOptions::new().with_allow_http(true).with_default_headers(headers);
    Ok(settings.with_timeout_disabled().with_read_timeout(timeout).with_connect_timeout(timeout))
}

/// The options as object_store's keys for `store`.
pub fn keys<'a, K: std::str::FromStr>(
    options: &'a StorageOptions,
    store: &str,
) -> Result<Vec<(K, &'a str)>, String> {
    let key = |(name, value): (&str, _)| {
        Ok((name.parse().map_err(|_| format!("{name:?} is no storage option of {store}"))?, value))
    };
    options.for_object_store().map(key).collect()
}

pub fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| {
        ["true", "1", "yes", "y", "on"].contains(&&*value.to_ascii_lowercase())
    })
}

/// object_store would block on a named pipe in place of a file of credentials.
fn refuse_special_file(path: Option<String>) -> Result<(), String> {
    let Some(path) = path else { return Ok(()) };
    let Ok(found) = std::fs::metadata(&path) else { return Ok(()) };
    feedline_core::require_regular(found.file_type()).map_err(|error| format!("{path}: {error}"))
}

impl Cloud {
    pub fn new(root: &str, options: &StorageOptions) -> Result<Self, String> {
        match root.split_once("://").unwrap_or_default() {
            (_, bucket) if bucket.contains(':') => {
                Err("credentials go into storage_options, not into the URL".into())
            }
            ("s3" | "s3a", bucket) => aws::connect(bucket, options),
            ("gs" | "gcs", bucket) => Self::google(bucket, options),
            ("az" | "azure" | "abfs" | "abfss", _) => Self::azure(root, options),
            _ => Err("the scheme must be s3, gs, az, abfs, http, https or file".into()),
        }
    }

    fn google(bucket: &str, options: &StorageOptions) -> Result<Self, String> {
        let mut builder = GoogleCloudStorageBuilder::from_env()
            .with_client_options(client_options(options, None)?);
        for (key, value) in keys(options, "Google Cloud Storage")? {
            builder = builder.with_config(key, value);
        }
        for key in [GoogleConfigKey::ServiceAccount, GoogleConfigKey::ApplicationCredentials] {
            refuse_special_file(builder.get_config_value(&key))?;
        }
        let has = |key| builder.get_config_value(&key).is_some();
        let lacks_credentials = !is_true(builder.get_config_value(&GoogleConfigKey::SkipSignature))
            && ![
                GoogleConfigKey::ServiceAccount,
                GoogleConfigKey::ServiceAccountKey,
                GoogleConfigKey::ApplicationCredentials,
                GoogleConfigKey::BearerToken,
            ]
            .into_iter()
            .any(has);
        let endpoint = builder.get_config_value(&GoogleConfigKey::BaseUrl).unwrap_or_default();
        let store = builder
            .with_bucket_name(bucket)
            .with_http_connector(Connector)
            .with_retry(no_retries())
            .build()
            .map_err(|error| error.to_string())?;
        Ok(Self { store: Box::new(store), endpoint, profile: None, lacks_credentials })
    }

    fn azure(root: &str, options: &StorageOptions) -> Result<Self, String> {
        let mut builder =
            MicrosoftAzureBuilder::from_env().with_client_options(client_options(options, None)?);
        for (key, value) in keys(options, "Azure")? {
            builder = builder.with_config(key, value);
        }
        let endpoint = [AzureConfigKey::AccountName, AzureConfigKey::Endpoint]
            .map(|key| builder.get_config_value(&key).unwrap_or_default());
        let store = builder
            .with_url(root)
            .with_http_connector(Connector)
            .with_retry(no_retries())
            .build()
            .map_err(|error| error.to_string())?;
        Ok(Self {
            store: Box::new(store),
            endpoint: endpoint.join(" "),
            profile: None,
            lacks_credentials: false,
        })
    }

    /// Says whether that may give other credentials next time.
    pub fn forget_credentials(&self) -> bool {
        self.profile.as_ref().inspect(|profile| profile.forget()).is_some()
    }

    pub async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Reply, Trouble> {
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        let got = self.store.get_opts(&key(path)?, options).await.map_err(trouble)?;
        let ((Stat { size, tag, .. }, modified), start) =
            (describe(&got.meta), Some(got.range.start));
        Ok(Reply {
            size: Some(size),
            tag,
            modified,
            start,
            body: got.into_stream().map_err(trouble).boxed(),
        })
    }

    pub async fn stat(&self, path: &str) -> Result<(Stat, SystemTime), Trouble> {
        if path.is_empty() || path.ends_with('/') {
            return Err(Trouble::Missing);
        }
        let found = describe(&self.store.head(&key(path)?).await.map_err(trouble)?);
        // Some stores describe a folder as an empty object.
        if found.0.size == 0 { Err(Trouble::Missing) } else { Ok(found) }
    }

    /// The names in `folder` that start with `start`. Only those cost requests, if the store lists
    /// in order.
    pub async fn names_starting_with(
        &self,
        folder: &str,
        start: &str,
    ) -> Result<Vec<String>, Trouble> {
        let offset = key(&format!("{folder}/{start}"))?;
        let mut objects = self.store.list_with_offset(Some(&key(folder)?), &offset);
        let mut names = Vec::new();
        while let Some(object) = objects.try_next().await.map_err(trouble)? {
            match object.location.filename().filter(|name| name.starts_with(start)) {
                Some(name) => names.push(name.to_owned()),
                None => break,
            }
        }
        Ok(names)
    }

    /// Whether `is_wanted` holds for the name of any object below `folder`.
    pub async fn has_file(
        &self,
        folder: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<bool, Trouble> {
        let mut objects = self.store.list(Some(&key(folder)?));
        while let Some(object) = objects.try_next().await.map_err(trouble)? {
            if object.location.filename().is_some_and(&is_wanted) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The names of the folders directly in `folder`, also of those that are only a marker.
    pub async fn subfolders(&self, folder: &str) -> Result<Vec<String>, Trouble> {
        let listed = self.store.list_with_delimiter(Some(&key(folder)?)).await.map_err(trouble)?;
        let names = listed.common_prefixes.iter().filter_map(|prefix| prefix.filename());
        Ok(names.map(String::from).collect())
    }

    /// Adds the objects below `path` that come after those in `found`.
    pub async fn list(
        &self,
        path: &str,
        found: &mut Vec<ObjectMeta>,
        progress: &Progress,
    ) -> Result<(), Trouble> {
        let prefix = key(path)?;
        // Only a store that lists in order can go on where it was cut off.
        if !found.is_sorted_by_key(|object| &object.location) {
            found.clear();
        }
        let mut objects = match found.last() {
            Some(last) => self.store.list_with_offset(Some(&prefix), &last.location),
            None => self.store.list(Some(&prefix)),
        };
        while let Some(object) = objects.try_next().await.map_err(trouble)? {
            progress.check().map_err(|stop| Trouble::Lasting(stop.into()))?;
            found.push(object);
        }
        Ok(())
    }

    /// The objects, by their path from `folder`.
    pub fn below(folder: &str, objects: Vec<ObjectMeta>) -> Vec<(PathBuf, Stat, SystemTime)> {
        let described = objects.into_iter().filter_map(|object| {
            let inner = object.location.as_ref().strip_prefix(folder.trim_matches('/'))?;
            let (path, (stat, modified)) =
                (PathBuf::from(inner.trim_start_matches('/')), describe(&object));
            let is_folder = stat.size == 0 && path.extension().is_none();
            (!is_folder).then_some((path, stat, modified))
        });
        described.collect()
    }
}

pub fn key(path: &str) -> Result<Path, Trouble> {
    Path::parse(path).map_err(|error| Trouble::Lasting(Fault::bad_data(error.to_string())))
}

fn describe(object: &ObjectMeta) -> (Stat, SystemTime) {
    let tag = object.e_tag.as_deref().map(tag_of);
    (
        Stat { size: object.size, tag, written: (0, 0), takes_ranges: true },
        object.last_modified.into(),
    )
}

/// object_store keeps the status to itself, except in its message. The answer's body is left out,
/// since it may repeat the credentials.
pub fn trouble(error: Error) -> Trouble {
    let text = error.to_string();
    let between = |before: &str, after: char| text.split_once(before)?.1.split(after).next();
    let mut causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |&error| error.source());
    if let Some(status) = between("status code: ", ' ').and_then(|status| status.parse().ok()) {
        Trouble::of_status(status, between("<Code>", '<').unwrap_or(""))
    } else if causes.any(|cause| cause.is::<HttpError>()) {
        Trouble::Passing(root_cause(&error))
    } else if matches!(error, Error::NotFound { .. }) {
        Trouble::Missing
    } else if text.contains("redirect without LOCATION") {
        Trouble::Lasting(Fault::fatal(
            "the bucket is in another region; name it with storage_options={\"region\": ...}",
        ))
    } else {
        Trouble::Lasting(Fault::fatal(root_cause(&error)))
    }
}
