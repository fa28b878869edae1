//! `storage_options`: credentials and settings for remote stores.

use std::fmt;
use std::time::Duration;

use feedline_core::{Error, Result};

/// The options that Feedline reads itself. All others go to object_store.
const OWN: [&str; 4] = ["requests", "retry_seconds", "timeout", "profile"];
const HEADER: &str = "header.";

/// Credentials and settings for remote stores, by name. Its `Debug` form shows no value.
#[derive(Clone, Default)]
pub struct StorageOptions(Vec<(String, String)>);

impl StorageOptions {
    /// Sets an option. `header.NAME` sets an HTTP header.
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

    #[doc(hidden)]
    pub fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn for_object_store(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all().filter(|(name, _)| !OWN.contains(name) && !name.starts_with(HEADER))
    }

    /// Nothing secret, and little patience: among many servers, some are gone for good.
    pub(crate) fn for_strangers(&self) -> Self {
        let own = self.all().filter(|(name, _)| OWN[..3].contains(name));
        std::iter::once(("retry_seconds", "5")).chain(own).collect()
    }

    /// The same, giving up after `most` at the latest.
    pub(crate) fn with_patience(&self, most: Duration) -> Result<Self> {
        let mut hasty = self.clone();
        hasty.set("retry_seconds", &self.retry_timeout()?.min(most).as_secs_f64().to_string());
        Ok(hasty)
    }

    pub(crate) fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.all().filter_map(|(name, value)| Some((name.strip_prefix(HEADER)?, value)))
    }

    fn number(&self, name: &str, default: f64, least: f64) -> Result<f64> {
        let given = self.get(name).map_or(Ok(default), str::parse);
        given.ok().filter(|number| (least..1e9).contains(number)).ok_or_else(|| {
            Error::Argument(format!("storage_options: {name} must be a number of at least {least}"))
        })
    }

    /// How many requests may be under way at once, if the user has fixed that.
    pub(crate) fn requests(&self) -> Result<Option<usize>> {
        let given = self.get("requests").map(|_| self.number("requests", 1.0, 1.0));
        Ok(given.transpose()?.map(|count| count.min(1024.0) as usize))
    }

    /// How long a request is tried again while nothing comes.
    #[doc(hidden)]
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
        pairs.into_iter().for_each(|(name, value)| options.set(name.as_ref(), value.as_ref()));
        options
    }
}

impl fmt::Debug for StorageOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.all().map(|(name, _)| name)).finish()
    }
}
