//! S3's settings and credentials, from where the AWS tools keep them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{env, fmt};

use futures_util::future::BoxFuture;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use serde::Deserialize;

use super::StorageOptions;
use super::client::Connector;
use super::cloud::{Cloud, client_options, is_true, keys, no_retries};
use crate::lock;

/// Credentials are read again so long before they expire.
const MARGIN: Duration = Duration::from_secs(300);
/// Those that name no end are read again after this, since a tool may have rotated them.
const LIFETIME: Duration = Duration::from_secs(600);

type Section = HashMap<String, String>;

pub fn connect(bucket: &str, options: &StorageOptions) -> Result<Cloud, String> {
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
    let profile = Profile {
        name: named.clone().unwrap_or_else(|| "default".into()),
        latest: Mutex::default(),
    };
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
        .with_http_connector(Connector)
        .with_retry(no_retries())
        .build()
        .map_err(|error| error.to_string())?;
    Ok(Cloud { store: Box::new(store), endpoint, profile, lacks_credentials })
}

/// A profile of `~/.aws`, whose credentials are read again before they expire.
pub struct Profile {
    name: String,
    latest: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

/// What a credential process prints.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Printed {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

impl Profile {
    pub fn forget(&self) {
        *lock(&self.latest) = None;
    }

    fn settings(&self) -> Section {
        let read = |variable: &str, name: &str| {
            let path = env::var_os(variable)
                .map(PathBuf::from)
                .or_else(|| Some(env::home_dir()?.join(".aws").join(name)));
            let bytes = path.and_then(|path| feedline_core::read_regular(&path).ok());
            bytes.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default()
        };
        let files =
            [read("AWS_CONFIG_FILE", "config"), read("AWS_SHARED_CREDENTIALS_FILE", "credentials")];
        files.iter().flat_map(|text| section(text, &self.name)).collect()
    }

    /// Whether only the AWS command line can get the credentials: by single sign-on, or a role.
    fn needs_cli(settings: &Section) -> bool {
        ["role_arn", "sso_session", "sso_start_url", "login_session"]
            .iter()
            .any(|name| settings.contains_key(*name))
    }

    fn has_credentials(settings: &Section) -> bool {
        Self::needs_cli(settings)
            || ["aws_access_key_id", "credential_process"]
                .iter()
                .any(|name| settings.contains_key(*name))
    }

    fn read(&self) -> Result<Printed, String> {
        let mut settings = self.settings();
        let (mut command, what) = if Self::needs_cli(&settings) {
            let mut command = Command::new("aws");
            command.args([
                "configure",
                "export-credentials",
                "--format",
                "process",
                "--profile",
                &self.name,
            ]);
            (command, "`aws configure export-credentials`")
        } else if let Some((access_key_id, secret_access_key)) =
            settings.remove("aws_access_key_id").zip(settings.remove("aws_secret_access_key"))
        {
            let session_token = settings.remove("aws_session_token");
            return Ok(Printed {
                access_key_id,
                secret_access_key,
                session_token,
                expiration: None,
            });
        } else {
            let mut command = Command::new("sh");
            command.args([
                "-c",
                settings.get("credential_process").ok_or("it has no complete credentials")?,
            ]);
            (command, "its credential_process")
        };
        // What the command prints may be secret, so none of it is repeated.
        let output = command
            .stdin(Stdio::null())
            .output()
            .map_err(|error| format!("{what} could not be run: {error}"))?;
        serde_json::from_slice(&output.stdout)
            .map_err(|_| format!("{what} gave no credentials ({})", output.status))
    }

    fn credential(&self) -> Result<Arc<AwsCredential>, String> {
        let (mut latest, now) = (lock(&self.latest), SystemTime::now());
        if let Some((credential, _)) = latest.as_ref().filter(|(_, until)| now < *until) {
            return Ok(credential.clone());
        }
        let Printed { access_key_id, secret_access_key, session_token, expiration } =
            self.read()?;
        let end = expiration.and_then(|time| chrono::DateTime::parse_from_rfc3339(&time).ok());
        let lasts = end.map_or(LIFETIME, |end| {
            let left = SystemTime::from(end).duration_since(now).unwrap_or_default();
            left - MARGIN.min(left / 2)
        });
        let credential = AwsCredential {
            key_id: access_key_id,
            secret_key: secret_access_key,
            token: session_token,
        };
        Ok(latest.insert((Arc::new(credential), now + lasts)).0.clone())
    }
}

impl CredentialProvider for Profile {
    type Credential = AwsCredential;

    // Requests are polled by the threads that wait for them, so blocking here holds up no other.
    fn get_credential<'a, 'b>(&'a self) -> BoxFuture<'b, object_store::Result<Arc<AwsCredential>>>
    where
        'a: 'b,
    {
        Box::pin(async {
            let failed = |problem| {
                format!("the AWS profile {:?} cannot be used: {problem}", self.name).into()
            };
            self.credential().map_err(|problem| object_store::Error::Generic {
                store: "S3",
                source: failed(problem),
            })
        })
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Profile({:?})", self.name)
    }
}

/// The settings under `[name]` or `[profile name]`. Those nested under `s3 =` count as its own.
pub fn section(text: &str, name: &str) -> Section {
    let (mut settings, mut is_inside) = (Section::new(), false);
    for line in text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with(['#', ';']))
    {
        if let Some((heading, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = heading.trim().trim_start_matches("profile ").trim() == name;
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
            settings.insert(key.trim().to_ascii_lowercase(), value.trim().to_owned());
        }
    }
    settings
}
