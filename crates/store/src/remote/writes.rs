//! The requests that change a bucket. Each is idempotent, so it can be retried.

use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::Result;
use object_store::multipart::PartId;
use object_store::path::Path;
use object_store::{Error, ObjectStoreExt, PutMode};

use super::Remote;
use super::cloud::{Bucket, key};
use super::status::has_status;
use crate::network::block_on;

/// The statuses with which stores refuse to create an object that exists.
const ALREADY_EXISTS: [u16; 3] = [304, 409, 412];
/// S3 accepts 10,000 parts, so a file may have 160 GB.
const PART_BYTES: usize = 16 << 20;

impl Remote {
    fn write<T>(
        &self,
        path: &str,
        mut send: impl AsyncFnMut(&dyn Bucket, &Path) -> Result<T, Error>,
    ) -> Result<T> {
        self.request(path, "be written to", async |store, key, _| Ok(send(store, key).await?))
    }

    /// Writes the object unless it exists.
    pub fn create(&self, path: &str, contents: &[u8]) -> Result<()> {
        self.write(path, async |store, key| {
            match store.put_opts(key, contents.to_vec().into(), PutMode::Create.into()).await {
                Err(error) if has_status(&error, &ALREADY_EXISTS) => Ok(()),
                done => done.map(drop),
            }
        })
    }

    pub fn put(&self, path: &str, contents: Bytes) -> Result<()> {
        self.write(path, async |store, key| store.put(key, contents.clone().into()).await).map(drop)
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        self.write(path, async |store, key| match store.delete(key).await {
            // A batch of deletions reports this within a successful response.
            Err(Error::NotFound { .. }) => Ok(()),
            Err(error) if has_status(&error, &[404]) => Ok(()),
            done => done,
        })
    }
}

/// An upload that is sent in parts once it outgrows one. Dropping it aborts it.
pub struct MultipartUpload {
    remote: Arc<Remote>,
    path: String,
    pending: Vec<u8>,
    /// The store's ID for the upload, once it has more than one part.
    id: Option<String>,
    sent: Vec<PartId>,
}

impl MultipartUpload {
    pub fn new(remote: &Arc<Remote>, path: &str) -> Self {
        Self { remote: remote.clone(), path: path.into(), pending: vec![], id: None, sent: vec![] }
    }

    /// All parts but the last are equally long, as some stores require.
    pub fn add(&mut self, mut bytes: &[u8]) -> Result<()> {
        while self.pending.len() + bytes.len() > PART_BYTES {
            let (head, rest) = bytes.split_at(PART_BYTES - self.pending.len());
            self.pending.extend_from_slice(head);
            self.send_part()?;
            bytes = rest;
        }
        self.pending.extend_from_slice(bytes);
        Ok(())
    }

    fn send_part(&mut self) -> Result<()> {
        let Self { remote, path, pending, id, sent } = self;
        let id = match id {
            Some(id) => id,
            None => {
                id.insert(remote.write(path, async |store, key| store.create_multipart(key).await)?)
            }
        };
        let bytes = Bytes::from(take(pending));
        let part = remote.write(path, async |store, key| {
            store.put_part(key, id, sent.len(), bytes.clone().into()).await
        })?;
        sent.push(part);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let Some(id) = self.id.clone() else {
            return self.remote.put(&self.path, take(&mut self.pending).into());
        };
        self.send_part()?;
        let mut attempts = 0;
        self.remote.write(&self.path, async |store, key| {
            attempts += 1;
            match store.complete_multipart(key, &id, self.sent.clone()).await {
                // An earlier attempt succeeded, and only its response was lost.
                Err(error) if has_status(&error, &[404]) && attempts > 1 => {
                    store.head(key).await.map(drop)
                }
                done => done.map(drop),
            }
        })?;
        self.id = None;
        Ok(())
    }
}

impl Drop for MultipartUpload {
    /// The abort is not retried, since the store may be what has failed.
    fn drop(&mut self) {
        if let (Some(id), Ok(cloud), Ok(key)) = (&self.id, self.remote.cloud(""), key(&self.path)) {
            let _ = block_on(cloud.store.abort_multipart(&key, id));
        }
    }
}
