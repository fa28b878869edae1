//! `storage_options`: credentials and settings for remote stores.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use feedline_core::{Error, Result};

/// The options that Feedline reads itself. All others go to object_store.
const FEEDLINE_OPTIONS: [&str; 4] = ["requests", "retry_seconds", "timeout", "profile"];
const HEADER: &str = "header.";

/// Credentials and settings for remote stores, by name. Its `Debug` form shows no value.
///
/// ```
/// # use feedline_store as feedline;
/// let options = feedline::StorageOptions::from_iter([("region", "eu-west-1"), ("anon", "true")]);
/// ```
#[derive(Clone, Default)]
pub struct StorageOptions(Vec<(String, String)>);

impl StorageOptions {
    /// Sets the option `name` to `value`. `header.NAME` sets an HTTP header.
    pub fn set(&mut self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase();
        // What fsspec and boto3 call them.
        let name = match name.as_str() {
            "key" => "access_key_id",
            "secret" => "secret_access_key",
            "anon" | "anonymous" => "skip_signature",
            "region_name" => "region",
            "profile_name" | "aws_profile" => "profile",
            other => other,
        };
        self.0.retain(|(known, _)| known != name);
        self.0.push((name.into(), value.into()));
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.all().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// The names and values of all options.
    pub fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The options that object_store reads, parsed as its keys for `store`.
    pub(crate) fn for_object_store<K: FromStr>(
        &self,
        store: &str,
    ) -> Result<Vec<(K, &str)>, String> {
        let is_ours = |name| FEEDLINE_OPTIONS.contains(&name) || name.starts_with(HEADER);
        let parse = |(name, value): (&str, _)| match name.parse() {
            Ok(key) => Ok((key, value)),
            Err(_) => Err(format!("{name:?} is not a storage option of {store}")),
        };
        self.all().filter(|(name, _)| !is_ours(*name)).map(parse).collect()
    }

    /// No secrets, and a short retry timeout: among many servers, some are gone for good.
    pub(crate) fn for_third_parties(&self) -> Self {
        let shared = self.all().filter(|(name, _)| FEEDLINE_OPTIONS[..3].contains(name));
        std::iter::once(("retry_seconds", "5")).chain(shared).collect()
    }

    /// A copy whose retry timeout is at most `max`.
    pub(crate) fn with_max_retry_timeout(&self, max: Duration) -> Result<Self> {
        let mut limited = self.clone();
        limited.set("retry_seconds", &self.retry_timeout()?.min(max).as_secs_f64().to_string());
        Ok(limited)
    }

    pub(crate) fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all().filter_map(|(name, value)| Some((name.strip_prefix(HEADER)?, value)))
    }

    fn number(&self, name: &str, default: f64, min: f64) -> Result<f64> {
        let given = self.get(name).map_or(Ok(default), str::parse);
        given.ok().filter(|number| (min..1e9).contains(number)).ok_or_else(|| {
            Error::Argument(format!("storage_options: {name} must be a number of at least {min}"))
        })
    }

    /// The limit on concurrent requests, if the user has set one.
    pub(crate) fn requests(&self) -> Result<Option<usize>> {
        let given = self.get("requests").map(|_| self.number("requests", 1.0, 1.0));
        Ok(given.transpose()?.map(|count| count.min(1024.0) as usize))
    }

    /// How long a request is retried without progress.
    pub fn retry_timeout(&self) -> Result<Duration> {
        self.number("retry_seconds", 120.0, 0.0).map(Duration::from_secs_f64)
    }

    /// How long a connection may be silent.
    pub(crate) fn timeout(&self) -> Result<Duration> {
        self.number("timeout", 30.0, 0.001).map(Duration::from_secs_f64)
    }
}

impl<N: AsRef<str>, V: AsRef<str>> FromIterator<(N, V)> for StorageOptions {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut options = Self::default();
        for (name, value) in pairs {
            options.set(name.as_ref(), value.as_ref());
        }
        options
    }
}

impl fmt::Debug for StorageOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.all().map(|(name, _)| name)).finish()
    }
}
