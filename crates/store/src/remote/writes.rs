//! The requests that change a bucket. Each can be repeated, and is until it gets through.

use bytes::Bytes;
use feedline_core::Result;
use object_store::multipart::PartId;
use object_store::path::Path;
use object_store::{Error, ObjectStoreExt, PutMode};

use super::Remote;
use super::cloud::{Cloud, key, trouble};
use super::status::has_status;
use crate::network::block_on;

/// The statuses with which stores refuse to create an object that exists.
const ALREADY_EXISTS: [u16; 3] = [304, 409, 412];

impl Remote {
    fn change<T>(
        &self,
        path: &str,
        request: impl AsyncFn(&Cloud, &Path) -> Result<T, Error>,
    ) -> Result<T> {
        self.ask(path, "be written to", async |cloud| {
            request(cloud, &key(path)?).await.map_err(trouble)
        })
    }

    /// Writes the object unless there is one.
    pub fn create(&self, path: &str, contents: &[u8]) -> Result<()> {
        self.change(path, async |cloud, key| {
            match cloud.store.put_opts(key, contents.to_vec().into(), PutMode::Create.into()).await
            {
                Err(error) if has_status(&error, &ALREADY_EXISTS) => Ok(()),
                done => done.map(drop),
            }
        })
    }

    pub fn put(&self, path: &str, contents: Bytes) -> Result<()> {
        self.change(path, async |cloud, key| cloud.store.put(key, contents.clone().into()).await)
            .map(drop)
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        self.change(path, async |cloud, key| match cloud.store.delete(key).await {
            // A batch of deletions reports this within a successful response.
            Err(Error::NotFound { .. }) => Ok(()),
            Err(error) if has_status(&error, &[404]) => Ok(()),
            done => done,
        })
    }

    pub fn begin_parts(&self, path: &str) -> Result<String> {
        self.change(path, async |cloud, key| cloud.store.create_multipart(key).await)
    }

    pub fn put_part(&self, path: &str, id: &str, number: usize, part: Bytes) -> Result<PartId> {
        self.change(path, async |cloud, key| {
            cloud.store.put_part(key, &id.into(), number, part.clone().into()).await
        })
    }

    pub fn join_parts(&self, path: &str, id: &str, parts: &[PartId]) -> Result<()> {
        let tries = std::cell::Cell::new(0);
        self.change(path, async |cloud, key| {
            let is_repeat = tries.replace(tries.get() + 1) > 0;
            match cloud.store.complete_multipart(key, &id.into(), parts.to_vec()).await {
                // An earlier try got through, and only its answer was lost.
                Err(error) if has_status(&error, &[404]) && is_repeat => {
                    cloud.store.head(key).await.map(drop)
                }
                done => done.map(drop),
            }
        })
    }

    /// It is tried once, since the store may be what has failed.
    pub fn drop_parts(&self, path: &str, id: &str) {
        if let (Ok(cloud), Ok(key)) = (self.cloud(""), key(path)) {
            let _ = block_on(cloud.store.abort_multipart(&key, &id.into()));
        }
    }
}
