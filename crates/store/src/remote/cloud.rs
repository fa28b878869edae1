//! S3, Google Cloud Storage and Azure, through object_store. Retries are left to the caller.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use feedline_core::{Fault, Progress};
use futures_util::{StreamExt, TryStreamExt};
use object_store::client::HttpError;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::aws_profile::Profile;
use super::status::{StatusError, causes};
use super::{Reply, tag_of};
use crate::Stat;
use crate::request_error::RequestError;
use crate::secrets::root_cause;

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

impl Cloud {
    /// Says whether that may give other credentials next time.
    pub fn forget_credentials(&self) -> bool {
        self.profile.as_ref().inspect(|profile| profile.forget()).is_some()
    }

    pub async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Reply, RequestError> {
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        let got = self.store.get_opts(&key(path)?, options).await.map_err(trouble)?;
        let (Stat { size, tag, .. }, modified) = describe(&got.meta);
        let start = Some(got.range.start);
        Ok(Reply {
            size: Some(size),
            tag,
            modified,
            start,
            body: got.into_stream().map_err(trouble).boxed(),
        })
    }

    pub async fn stat(&self, path: &str) -> Result<(Stat, SystemTime), RequestError> {
        if path.is_empty() || path.ends_with('/') {
            return Err(RequestError::Missing);
        }
        let found = describe(&self.store.head(&key(path)?).await.map_err(trouble)?);
        // Some stores describe a folder as an empty object.
        if found.0.size == 0 { Err(RequestError::Missing) } else { Ok(found) }
    }

    /// The names in `folder` that start with `start`. Only those cost requests, if the store lists
    /// in order.
    pub async fn names_starting_with(
        &self,
        folder: &str,
        start: &str,
    ) -> Result<Vec<String>, RequestError> {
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
    ) -> Result<bool, RequestError> {
        let mut objects = self.store.list(Some(&key(folder)?));
        while let Some(object) = objects.try_next().await.map_err(trouble)? {
            if object.location.filename().is_some_and(&is_wanted) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The names of the folders directly in `folder`, also of those that are only a marker.
    pub async fn subfolders(&self, folder: &str) -> Result<Vec<String>, RequestError> {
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
    ) -> Result<(), RequestError> {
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
            progress.check().map_err(|stop| RequestError::Permanent(stop.into()))?;
            found.push(object);
        }
        Ok(())
    }

    /// The objects, by their path from `folder`.
    pub fn below(folder: &str, objects: Vec<ObjectMeta>) -> Vec<(PathBuf, Stat, SystemTime)> {
        let described = objects.into_iter().filter_map(|object| {
            let inner = object.location.as_ref().strip_prefix(folder.trim_matches('/'))?;
            let path = PathBuf::from(inner.trim_start_matches('/'));
            let (stat, modified) = describe(&object);
            let is_folder = stat.size == 0 && path.extension().is_none();
            (!is_folder).then_some((path, stat, modified))
        });
        described.collect()
    }
}

pub fn key(path: &str) -> Result<Path, RequestError> {
    Path::parse(path).map_err(|error| RequestError::Permanent(Fault::bad_data(error.to_string())))
}

fn describe(object: &ObjectMeta) -> (Stat, SystemTime) {
    let tag = object.e_tag.as_deref().map(tag_of);
    (
        Stat { size: object.size, tag, written: (0, 0), takes_ranges: true },
        object.last_modified.into(),
    )
}

/// Classifies an error of object_store.
pub fn trouble(error: Error) -> RequestError {
    match StatusError::behind(&error) {
        Some(failed) if failed.is_bare_redirect => RequestError::Permanent(Fault::fatal(
            "the bucket is in another region; name it with storage_options={\"region\": ...}",
        )),
        Some(failed) => RequestError::of_status(failed.status.as_u16(), &failed.code),
        None if causes(&error).any(|cause| cause.is::<HttpError>()) => {
            RequestError::Transient(root_cause(&error))
        }
        None if matches!(error, Error::NotFound { .. }) => RequestError::Missing,
        None => RequestError::Permanent(Fault::fatal(root_cause(&error))),
    }
}
