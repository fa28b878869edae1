//! S3, Google Cloud Storage and Azure, through object_store. Retries are left to `retry.rs`.

use std::ops::Range;
use std::sync::Arc;

use feedline_core::Fault;
use futures_util::{StreamExt, TryStreamExt};
use object_store::client::HttpError;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::aws_profile::Profile;
use super::status::{StatusError, causes};
use super::{Reply, tag_of};
use crate::Stat;
use crate::retry::RequestError;
use crate::secrets::root_cause;

pub trait Bucket: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Bucket for T {}

pub struct Cloud {
    pub store: Box<dyn Bucket>,
    /// The server or the account, if it is not the cloud's default.
    pub endpoint: String,
    pub profile: Option<Arc<Profile>>,
    /// Whether credentials can only come from the machine's metadata service.
    pub lacks_credentials: bool,
}

impl Cloud {
    pub async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Reply, RequestError> {
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        let got = self.store.get_opts(&key(path)?, options).await?;
        let Stat { size, tag, .. } = describe(&got.meta);
        let start = Some(got.range.start);
        Ok(Reply { size: Some(size), tag, start, body: got.into_stream().err_into().boxed() })
    }

    pub async fn stat(&self, path: &str) -> Result<Stat, RequestError> {
        if path.is_empty() || path.ends_with('/') {
            return Err(RequestError::Missing);
        }
        let stat = describe(&self.store.head(&key(path)?).await?);
        // Some stores describe a folder as an empty object.
        if stat.size == 0 { Err(RequestError::Missing) } else { Ok(stat) }
    }
}

pub fn key(path: &str) -> Result<Path, Fault> {
    Path::parse(path).map_err(|error| Fault::bad_data(error.to_string()))
}

pub fn describe(object: &ObjectMeta) -> Stat {
    let tag = object.e_tag.as_deref().map(tag_of);
    Stat { modified: object.last_modified.into(), ..Stat::new(object.size, tag) }
}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        const WRONG_REGION: &str =
            "the bucket is in another region; name it with storage_options={\"region\": ...}";
        let is_network_error = causes(&error).any(|cause| cause.is::<HttpError>());
        match StatusError::behind(&error) {
            Some(failed) if failed.is_bare_redirect => Fault::fatal(WRONG_REGION).into(),
            Some(failed) => Self::from_status(failed.status, &failed.code),
            None if is_network_error => Self::Transient(root_cause(&error)),
            None if matches!(error, Error::NotFound { .. }) => Self::Missing,
            None => Fault::fatal(root_cause(&error)).into(),
        }
    }
}
