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
    let given: Vec<(Key, &str)> = keys(options, "S3")?;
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
        Some((
            name.parse::<Key>().ok().filter(|key| !is_overridden(key))?,
            value.into_string().ok()?,
        ))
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
    let is_settled = is_true(builder.get_config_value(&Key::SkipSignature))
        || is_given(Key::AccessKeyId)
        || has(Key::AccessKeyId) && options.get("profile").is_none();
    let profile = (!is_settled && Profile::has_credentials(&settings)).then(|| Arc::new(profile));
    let has_role = [
        Key::WebIdentityTokenFile,
        Key::ContainerCredentialsRelativeUri,
        Key::ContainerCredentialsFullUri,
    ]
    .into_iter()
    .any(has);
    let lacks_credentials = !(is_settled || has_role || profile.is_some());
    if lacks_credentials && is_true(env::var("AWS_EC2_METADATA_DISABLED").ok()) {
        return Err("no AWS credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID, or for \
                    public data pass storage_options={\"anon\": True}"
            .into());
    }
    let endpoint = [Key::S3Endpoint, Key::Endpoint]
        .iter()
        .find_map(|key| builder.get_config_value(key))
        .unwrap_or_default();
    if let Some(profile) = &profile {
        builder = builder.with_credentials(profile.clone());
    }
    let store = builder
        .with_bucket_name(bucket)
        .with_http_connector(Connector::Bucket)
        .with_retry(no_retries())
        .build()
        .map_err(|error| error.to_string())?;
    Ok(Cloud { store: Box::new(store), endpoint, profile, lacks_credentials })
}

fn google(bucket: &str, options: &StorageOptions) -> Result<Cloud, String> {
    let mut builder =
        GoogleCloudStorageBuilder::from_env().with_client_options(client_options(options, None)?);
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
        .with_http_connector(Connector::Bucket)
        .with_retry(no_retries())
        .build()
        .map_err(|error| error.to_string())?;
    Ok(Cloud { store: Box::new(store), endpoint, profile: None, lacks_credentials })
}

fn azure(root: &str, options: &StorageOptions) -> Result<Cloud, String> {
    let mut builder =
        MicrosoftAzureBuilder::from_env().with_client_options(client_options(options, None)?);
    for (key, value) in keys(options, "Azure")? {
        builder = builder.with_config(key, value);
    }
    let endpoint = [AzureConfigKey::AccountName, AzureConfigKey::Endpoint]
        .map(|key| builder.get_config_value(&key).unwrap_or_default());
    let store = builder
        .with_url(root)
        .with_http_connector(Connector::Bucket)
        .with_retry(no_retries())
        .build()
        .map_err(|error| error.to_string())?;
    Ok(Cloud {
        store: Box::new(store),
        endpoint: endpoint.join(" "),
        profile: None,
        lacks_credentials: false,
    })
}

fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// The options as object_store's keys for `store`.
fn keys<'a, K: std::str::FromStr>(
    options: &'a StorageOptions,
    store: &str,
) -> Result<Vec<(K, &'a str)>, String> {
    let key = |(name, value): (&str, _)| {
        Ok((name.parse().map_err(|_| format!("{name:?} is no storage option of {store}"))?, value))
    };
    options.for_object_store().map(key).collect()
}

/// object_store would block on a named pipe in place of a file of credentials.
fn refuse_special_file(path: Option<String>) -> Result<(), String> {
    let Some(path) = path else { return Ok(()) };
    let Ok(found) = std::fs::metadata(&path) else { return Ok(()) };
    feedline_sys::require_regular(found.file_type()).map_err(|error| format!("{path}: {error}"))
}
