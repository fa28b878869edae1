//! Turning paths and URLs into addresses, with one client for each bucket or server.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use feedline_core::{Error, Result, has_broken_login, lock};
use feedline_sys::{OpenFiles, PerProcess};

use crate::object::mirrors::{FAILOVER_TIMEOUT, Mirror, Replicas};
use crate::object::{Address, Store};
use crate::remote::{self, Remote};
use crate::{ByteCacheSlot, Counters, StorageOptions, is_url, local, refuse_malformed_url};

/// The stores that one source uses, each created on first use.
#[derive(Default)]
pub struct Stores {
    pub options: StorageOptions,
    pub counters: Arc<Counters>,
    pub(crate) byte_cache: Arc<ByteCacheSlot>,
    /// Further folders and URL prefixes that paths in the data may point to.
    pub allow: Vec<PathBuf>,
    pub(crate) open_files: Arc<OpenFiles>,
    pub(crate) remotes: PerProcess<Mutex<HashMap<String, Arc<Remote>>>>,
}

impl Stores {
    pub fn new(options: StorageOptions) -> Arc<Self> {
        Arc::new(Self { options, ..Self::default() })
    }

    /// The stores of a dataset whose paths may also point to the locations in `allow`.
    pub fn allowing(options: StorageOptions, allow: Vec<PathBuf>) -> Arc<Self> {
        Arc::new(Self { options, allow, ..Self::default() })
    }

    /// The store that a path or a URL names, and the path within it. No request is made.
    pub fn address(&self, path: &Path) -> Result<Address> {
        let url = path.to_str().filter(|_| is_url(path));
        let Some((scheme, rest)) = url.and_then(|url| url.split_once("://")) else {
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
        if !remotes.contains_key(&root) {
            let options = match root == remote::ANY_SERVER {
                true => self.options.for_third_parties(),
                false => self.options.clone(),
            };
            let remote = Remote::new(&root, options, &self.counters, &self.byte_cache)?;
            remotes.insert(root.clone(), Arc::new(remote));
        }
        Ok(Address { store: Store::Remote(remotes[&root].clone()), path: path.into() })
    }
}

/// A source and its mirrors, each with the stores that reach it.
pub struct Places {
    /// The source comes first. All share their counters.
    pub all: Vec<(PathBuf, Arc<Stores>)>,
    options: StorageOptions,
}

impl Places {
    pub fn new(source: &Path, stores: &Arc<Stores>, mirrors: &[Mirror]) -> Result<Self> {
        let fail_fast = |options: &StorageOptions| -> Result<_> {
            let options = options.with_max_retry_timeout(FAILOVER_TIMEOUT)?;
            let counters = stores.counters.clone();
            let byte_cache = stores.byte_cache.clone();
            let allow = stores.allow.clone();
            Ok(Arc::new(Stores { options, counters, byte_cache, allow, ..Stores::default() }))
        };
        let primary = if mirrors.is_empty() { stores.clone() } else { fail_fast(&stores.options)? };
        let mut all = vec![(source.to_owned(), primary.clone())];
        for Mirror { place, storage } in mirrors {
            all.push((place.clone(), storage.as_ref().map_or(Ok(primary.clone()), fail_fast)?));
        }
        Ok(Self { all, options: stores.options.clone() })
    }

    pub fn stores(&self) -> &Arc<Stores> {
        &self.all[0].1
    }

    /// `roots` has the folder of the source and of each mirror.
    pub fn replicas(&self, roots: Vec<Address>) -> Result<Arc<Replicas>> {
        Ok(Replicas::new(roots, self.stores().counters.clone(), self.options.retry_timeout()?))
    }
}
