//! AWS profiles: settings and credentials, from where the AWS tools keep them.

use std::collections::HashMap;
use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use feedline_core::lock;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;

/// Credentials are refreshed this long before they expire.
const EXPIRY_MARGIN: Duration = Duration::from_secs(300);
/// Those without an expiry are refreshed after this, since a tool may have rotated them.
const LIFETIME: Duration = Duration::from_secs(600);

/// With these, only the AWS command line can get the credentials: by single sign-on, or a role.
const CLI_SETTINGS: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "login_session"];

pub type Section = HashMap<String, String>;

/// A profile of `~/.aws`, whose credentials are read again before they expire.
#[derive(derive_more::Debug)]
#[debug("Profile({name:?})")]
pub struct Profile {
    pub name: String,
    cached: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

/// Credentials, in the form in which a credential process prints them.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Credentials {
    #[serde(rename = "AccessKeyId")]
    key_id: String,
    #[serde(rename = "SecretAccessKey")]
    secret_key: String,
    #[serde(rename = "SessionToken")]
    token: Option<String>,
    expiration: Option<String>,
}

fn has_any(settings: &Section, names: &[&str]) -> bool {
    names.iter().any(|name| settings.contains_key(*name))
}

/// Runs a credential process. Its output may be secret, so none of it goes into messages.
fn run(command: &mut Command, what: &str) -> Result<Credentials, String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("{what} could not be run: {error}"))?;
    let failed = |_| format!("{what} gave no credentials ({})", output.status);
    serde_json::from_slice(&output.stdout).map_err(failed)
}

impl Profile {
    pub fn new(name: String) -> Self {
        Self { name, cached: Mutex::default() }
    }

    pub fn forget(&self) {
        *lock(&self.cached) = None;
    }

    pub fn settings(&self) -> Section {
        let read = |variable: &str, name: &str| {
            let path = env::var_os(variable)
                .map(PathBuf::from)
                .or_else(|| Some(env::home_dir()?.join(".aws").join(name)));
            let bytes = path.and_then(|path| feedline_sys::read_regular(&path).ok());
            bytes.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default()
        };
        let files =
            [read("AWS_CONFIG_FILE", "config"), read("AWS_SHARED_CREDENTIALS_FILE", "credentials")];
        files.iter().flat_map(|text| section(text, &self.name)).collect()
    }

    pub fn has_credentials(settings: &Section) -> bool {
        has_any(settings, &CLI_SETTINGS)
            || has_any(settings, &["aws_access_key_id", "credential_process"])
    }

    fn read(&self) -> Result<Credentials, String> {
        let mut settings = self.settings();
        if has_any(&settings, &CLI_SETTINGS) {
            let mut command = Command::new("aws");
            command.args(["configure", "export-credentials", "--format", "process"]);
            let name = "`aws configure export-credentials`";
            return run(command.args(["--profile", &self.name]), name);
        }
        if let Some(key_id) = settings.remove("aws_access_key_id")
            && let Some(secret_key) = settings.remove("aws_secret_access_key")
        {
            let token = settings.remove("aws_session_token");
            return Ok(Credentials { key_id, secret_key, token, expiration: None });
        }
        let process = settings.get("credential_process").ok_or("it has no complete credentials")?;
        run(Command::new("sh").args(["-c", process]), "its credential_process")
    }

    fn credential(&self) -> Result<Arc<AwsCredential>, String> {
        let mut cached = lock(&self.cached);
        let now = SystemTime::now();
        if let Some((credential, _)) = cached.as_ref().filter(|(_, until)| now < *until) {
            return Ok(credential.clone());
        }
        let Credentials { key_id, secret_key, token, expiration } = self.read()?;
        let end = expiration.and_then(|time| chrono::DateTime::parse_from_rfc3339(&time).ok());
        let lasts = end.map_or(LIFETIME, |end| {
            let left = SystemTime::from(end).duration_since(now).unwrap_or_default();
            left - EXPIRY_MARGIN.min(left / 2)
        });
        let credential = AwsCredential { key_id, secret_key, token };
        Ok(cached.insert((Arc::new(credential), now + lasts)).0.clone())
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Profile {
    type Credential = AwsCredential;

    // Requests are polled by the threads that wait for them, so blocking here delays no other.
    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.credential().map_err(|problem| {
            let reason = format!("the AWS profile {:?} cannot be used: {problem}", self.name);
            object_store::Error::Generic { store: "S3", source: reason.into() }
        })
    }
}

/// The settings under `[name]` or `[profile name]`, including those nested under `s3 =`.
pub fn section(text: &str, name: &str) -> Section {
    let mut settings = Section::new();
    let mut is_inside = false;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    for line in lines.filter(|line| !line.starts_with(['#', ';'])) {
        if let Some((heading, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = heading.trim().trim_start_matches("profile ").trim() == name;
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
            settings.insert(key.trim().to_ascii_lowercase(), value.trim().to_owned());
        }
    }
    settings
}
