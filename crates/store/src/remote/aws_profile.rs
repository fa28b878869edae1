//! AWS profiles: settings and credentials, from where the AWS tools keep them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{env, fmt};

use feedline_core::lock;
use futures_util::future::BoxFuture;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;

/// Credentials are read again so long before they expire.
const MARGIN: Duration = Duration::from_secs(300);
/// Those that name no end are read again after this, since a tool may have rotated them.
const LIFETIME: Duration = Duration::from_secs(600);

pub type Section = HashMap<String, String>;

/// A profile of `~/.aws`, whose credentials are read again before they expire.
pub struct Profile {
    pub name: String,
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
    pub fn new(name: String) -> Self {
        Self { name, latest: Mutex::default() }
    }

    pub fn forget(&self) {
        *lock(&self.latest) = None;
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

    /// Whether only the AWS command line can get the credentials: by single sign-on, or a role.
    fn needs_cli(settings: &Section) -> bool {
        ["role_arn", "sso_session", "sso_start_url", "login_session"]
            .iter()
            .any(|name| settings.contains_key(*name))
    }

    pub fn has_credentials(settings: &Section) -> bool {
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
        let mut latest = lock(&self.latest);
        let now = SystemTime::now();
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
    let mut settings = Section::new();
    let mut is_inside = false;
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
