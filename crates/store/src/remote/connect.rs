//! Building a bucket's client from the storage options and the environment.

use std::env;
use std::sync::Arc;

use object_store::RetryConfig;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};

use super::aws_profile::Profile;
use super::client::{Connector, client_options, is_true};
use super::cloud::Cloud;
use crate::StorageOptions;

pub fn connect(root: &str, options: &StorageOptions) -> Result<Cloud, String> {
    match root.split_once("://").unwrap_or_default() {
        (_, bucket) if bucket.contains(':') => {
            Err("credentials go into storage_options, not into the URL".into())
        }
        ("s3" | "s3a", bucket) => s3(bucket, options),
        ("gs" | "gcs", bucket) => google(bucket, options),
        ("az" | "azure" | "abfs" | "abfss", _) => azure(root, options),
        _ => Err("the scheme must be s3, gs, az, abfs, http, https or file".into()),
    }
}

fn s3(bucket: &str, options: &StorageOptions) -> Result<Cloud, String> {
    let given: Vec<(Key, &str)> = options.for_object_store("S3")?;
    let is_given = |wanted: Key| given.iter().any(|(key, _)| *key == wanted);
    let mut builder = AmazonS3Builder::new().with_client_options(client_options(options, None)?);
    // A token or an endpoint of the environment must not be mixed with given ones.
    let is_overridden = |key: &Key| match key {
        Key::Token => is_given(Key::AccessKeyId),
        Key::S3Endpoint => is_given(Key::Endpoint),
        _ => false,
    };
    let variables = env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str().filter(|name| name.starts_with("AWS_"))?.to_ascii_lowercase();
        let key = name.parse::<Key>().ok().filter(|key| !is_overridden(key))?;
        Some((key, value.into_string().ok()?))
    });
    for (key, value) in variables.chain(given.iter().map(|&(key, value)| (key, value.to_owned()))) {
        builder = builder.with_config(key, value);
    }
    let named = options.get("profile").map(String::from).or_else(|| env::var("AWS_PROFILE").ok());
    let profile = Profile::new(named.clone().unwrap_or_else(|| "default".into()));
    let settings = profile.settings();
    if named.is_some() && settings.is_empty() {
        return Err(format!("there is no AWS profile {:?}", profile.name));
    }
    for (key, name) in [(Key::Region, "region"), (Key::Endpoint, "endpoint_url")] {
        if let (None, Some(value)) = (builder.get_config_value(&key), settings.get(name)) {
            builder = builder.with_config(key, value);
        }
    }
    let has = |key| builder.get_config_value(&key).is_some();
    let needs_no_profile = is_true(builder.get_config_value(&Key::SkipSignature))
        || is_given(Key::AccessKeyId)
        || has(Key::AccessKeyId) && options.get("profile").is_none();
    let profile =
        (!needs_no_profile && Profile::has_credentials(&settings)).then(|| Arc::new(profile));
    let has_role = has(Key::WebIdentityTokenFile)
        || has(Key::ContainerCredentialsRelativeUri)
        || has(Key::ContainerCredentialsFullUri);
    let lacks_credentials = !(needs_no_profile || has_role || profile.is_some());
    if lacks_credentials && is_true(env::var("AWS_EC2_METADATA_DISABLED").ok()) {
        return Err("no AWS credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID, or for \
                    public data pass storage_options={\"anon\": True}"
            .into());
    }
    let get = |key| builder.get_config_value(&key);
    let endpoint = get(Key::S3Endpoint).or(get(Key::Endpoint)).unwrap_or_default();
    if let Some(profile) = &profile {
        builder = builder.with_credentials(profile.clone());
    }
    let builder = builder.with_http_connector(Connector::Bucket).with_retry(no_retries());
    let store = builder.with_bucket_name(bucket).build().map_err(|error| error.to_string())?;
    Ok(Cloud { store: Box::new(store), endpoint, profile, lacks_credentials })
}

fn google(bucket: &str, options: &StorageOptions) -> Result<Cloud, String> {
    let mut builder =
        GoogleCloudStorageBuilder::from_env().with_client_options(client_options(options, None)?);
    for (key, value) in options.for_object_store("Google Cloud Storage")? {
        builder = builder.with_config(key, value);
    }
    let get = |key| builder.get_config_value(&key);
    let files =
        [get(GoogleConfigKey::ServiceAccount), get(GoogleConfigKey::ApplicationCredentials)];
    let inline = [get(GoogleConfigKey::ServiceAccountKey), get(GoogleConfigKey::BearerToken)];
    files.iter().flatten().try_for_each(|path| refuse_special_file(path))?;
    let lacks_credentials = !is_true(get(GoogleConfigKey::SkipSignature))
        && files.iter().chain(&inline).all(Option::is_none);
    let endpoint = get(GoogleConfigKey::BaseUrl).unwrap_or_default();
    let builder = builder.with_http_connector(Connector::Bucket).with_retry(no_retries());
    let store = builder.with_bucket_name(bucket).build().map_err(|error| error.to_string())?;
    Ok(Cloud { store: Box::new(store), endpoint, profile: None, lacks_credentials })
}

fn azure(root: &str, options: &StorageOptions) -> Result<Cloud, String> {
    let mut builder =
        MicrosoftAzureBuilder::from_env().with_client_options(client_options(options, None)?);
    for (key, value) in options.for_object_store("Azure")? {
        builder = builder.with_config(key, value);
    }
    let endpoint = [AzureConfigKey::AccountName, AzureConfigKey::Endpoint]
        .map(|key| builder.get_config_value(&key).unwrap_or_default())
        .join(" ");
    let builder = builder.with_http_connector(Connector::Bucket).with_retry(no_retries());
    let store = builder.with_url(root).build().map_err(|error| error.to_string())?;
    Ok(Cloud { store: Box::new(store), endpoint, profile: None, lacks_credentials: false })
}

/// Retries are left to `retry.rs`.
fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// object_store would block on a named pipe in place of a file of credentials.
fn refuse_special_file(path: &str) -> Result<(), String> {
    let Ok(found) = std::fs::metadata(path) else { return Ok(()) };
    feedline_sys::require_regular(found.file_type()).map_err(|error| format!("{path}: {error}"))
}
