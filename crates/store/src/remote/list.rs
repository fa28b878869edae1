//! Listing a bucket.

use std::ffi::OsString;
use std::path::PathBuf;

use feedline_core::{Fault, Progress, Result};
use futures_util::{TryStreamExt, future};
use object_store::ObjectMeta;

use super::Remote;
use super::cloud::describe;
use crate::Stat;
use crate::listing::is_litter;

impl Remote {
    /// All objects below `folder`, by their relative paths.
    pub fn list(&self, folder: &str, progress: &Progress) -> Result<Vec<(PathBuf, Stat)>> {
        let mut found = Vec::<ObjectMeta>::new();
        let action = "list its files; name them, as in {000..127}.tar";
        self.request(folder, action, async |store, prefix, progressed| {
            let before = found.len();
            // A retry can only resume if the store lists in order.
            if !found.is_sorted_by_key(|object| &object.location) {
                found.clear();
            }
            let mut objects = match found.last() {
                Some(last) => store.list_with_offset(Some(prefix), &last.location),
                None => store.list(Some(prefix)),
            };
            while let Some(object) = objects.try_next().await? {
                progress.check().map_err(Fault::from)?;
                found.push(object);
                *progressed = found.len() > before;
            }
            Ok(())
        })?;
        let files = found.into_iter().filter_map(|object| {
            let relative = object.location.as_ref().strip_prefix(folder.trim_matches('/'))?;
            let path = PathBuf::from(relative.trim_start_matches('/'));
            let is_folder = object.size == 0 && path.extension().is_none();
            (!is_folder).then(|| (path, describe(&object)))
        });
        Ok(files.collect())
    }

    /// The names in `folder` that start with `start`. If the store lists in order, the others cost
    /// no requests.
    pub fn names_starting_with(&self, folder: &str, start: &str) -> Result<Vec<String>> {
        self.request(folder, "list its files", async |store, prefix, _| {
            let offset = super::cloud::key(&format!("{folder}/{start}"))?;
            let objects = store.list_with_offset(Some(prefix), &offset);
            let names =
                objects.map_ok(|object| object.location.filename().unwrap_or("").to_owned());
            let matching = names.try_take_while(|name| future::ok(name.starts_with(start)));
            Ok(matching.try_collect().await?)
        })
    }

    /// Whether `is_wanted` accepts the name of any object below `folder`.
    pub fn has_file(&self, folder: &str, is_wanted: impl Fn(&str) -> bool) -> Result<bool> {
        let accepts = |object: ObjectMeta| object.location.filename().is_some_and(&is_wanted);
        self.request(folder, "list its files", async |store, prefix, _| {
            Ok(store.list(Some(prefix)).try_any(|object| future::ready(accepts(object))).await?)
        })
    }

    /// The sorted names of the visible subfolders, including those that are only a marker object.
    pub fn subfolders(&self, folder: &str) -> Result<Vec<OsString>> {
        let listed = self.request(folder, "list its folders", async |store, prefix, _| {
            Ok(store.list_with_delimiter(Some(prefix)).await?)
        })?;
        let names = listed.common_prefixes.iter().filter_map(|prefix| prefix.filename());
        let mut names: Vec<_> = names.map(OsString::from).filter(|name| !is_litter(name)).collect();
        names.sort_unstable();
        Ok(names)
    }
}
