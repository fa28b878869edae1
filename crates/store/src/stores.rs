//! Turning paths and URLs into addresses, with one client for each bucket or server.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use feedline_core::{Error, Result, has_broken_login, lock};
use feedline_sys::{OpenFiles, PerProcess};

use crate::object::{Address, Store};
use crate::remote::{self, Remote};
use crate::{ByteCacheSlot, Counters, StorageOptions, is_url, local, refuse_malformed_url};

/// The stores that one source uses, each made when it is first named.
#[derive(Default)]
pub struct Stores {
    pub options: StorageOptions,
    pub counters: Arc<Counters>,
    pub(crate) keeper: Arc<ByteCacheSlot>,
    /// Further folders and URL prefixes that paths in the data may point to.
    pub allow: Vec<PathBuf>,
    pub(crate) open_files: Arc<OpenFiles>,
    pub(crate) remotes: PerProcess<Mutex<HashMap<String, Arc<Remote>>>>,
}

impl Stores {
    pub fn new(options: StorageOptions) -> Arc<Self> {
        Arc::new(Self { options, ..Self::default() })
    }

    /// The stores of a dataset whose paths may also point to the places in `allow`.
    pub fn allowing(options: StorageOptions, allow: Vec<PathBuf>) -> Arc<Self> {
        Arc::new(Self { options, allow, ..Self::default() })
    }

    /// The store that a path or a URL names, and the place in it. No request is made.
    pub fn address(&self, path: &Path) -> Result<Address> {
        let Some((scheme, rest)) =
            path.to_str().filter(|_| is_url(path)).and_then(|url| url.split_once("://"))
        else {
            refuse_malformed_url(path)?;
            return self.local_address(path);
        };
        if scheme == "file" {
            let path = percent_encoding::percent_decode_str(rest).decode_utf8_lossy();
            return self.address(Path::new(&*path));
        }
        if has_broken_login(rest) {
            return Err(Error::Argument(format!(
                "a {scheme} URL has a password with a /, ? or # in it; percent-encode it, or use storage_options"
            )));
        }
        // On a web server, a query may follow the host.
        let is_web = scheme.to_ascii_lowercase().starts_with("http");
        let end = rest.find(|letter| letter == '/' || is_web && letter == '?');
        let (authority, inner) = rest.split_at(end.unwrap_or(rest.len()));
        let inner = inner.strip_prefix('/').unwrap_or(inner);
        self.in_remote(format!("{}://{authority}", scheme.to_ascii_lowercase()), inner)
    }

    pub(crate) fn local_address(&self, path: &Path) -> Result<Address> {
        Ok(Address { store: Store::Local(self.open_files.clone()), path: local::absolute(path)? })
    }

    /// A file on a web server that gets no credentials. All those share one client.
    pub(crate) fn anonymous_address(&self, url: &str) -> Result<Address> {
        self.in_remote(remote::ANY_SERVER.into(), url)
    }

    fn in_remote(&self, root: String, path: &str) -> Result<Address> {
        let mut remotes = lock(self.remotes.get());
        let remote = match remotes.get(&root) {
            Some(remote) => remote.clone(),
            None => {
                let options = if root == remote::ANY_SERVER {
                    self.options.for_strangers()
                } else {
                    self.options.clone()
                };
                Arc::new(Remote::new(
                    root.clone(),
                    options,
                    self.counters.clone(),
                    self.keeper.clone(),
                )?)
            }
        };
        remotes.insert(root, remote.clone());
        Ok(Address { store: Store::Remote(remote), path: path.into() })
    }
}
