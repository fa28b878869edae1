//! Where bytes lie: local files, web servers and object stores, behind one interface.

mod aws;
mod client;
pub(crate) mod cloud;
mod confine;
mod files;
mod find;
mod lazy;
mod local;
mod mirrors;
mod options;
mod places;
mod puts;
mod reader;
mod relative;
mod remote;
mod secrets;
mod table_formats;
pub(crate) mod web;
mod write;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::SystemTime;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    ByteCache, Error, Fault, OpenFiles, PerProcess, Progress, Provenance, Result, Traffic,
    has_broken_login, has_scheme, is_malformed_url,
};

pub use self::aws::section as aws_section;
pub use self::confine::climbs_on_the_web;
pub use self::files::{Origin, Resolver, local_home};
pub use self::find::{Found, Metadata, expand, find, fixed_part, is_pattern};
pub use self::lazy::Lazy;
pub use self::local::{file_provenance, read_at, settled_stamp, stamp};
use self::mirrors::Relay;
pub use self::mirrors::{Checks, Mirror, Replicas};
pub use self::options::StorageOptions;
pub use self::places::Places;
pub use self::reader::Reader;
pub use self::relative::table_folder;
use self::remote::Remote;
pub use self::secrets::root_cause;
pub use self::table_formats::{LoggedTable, TableFormat};
pub use self::write::{Upload, write_error};
use crate::listing::{is_litter, readable};
use crate::lock;

/// The running totals of a source's [`Traffic`].
#[derive(Default)]
pub struct Counters {
    pub requests: AtomicU64,
    pub bytes: AtomicU64,
    pub retries: AtomicU64,
    pub hedges: AtomicU64,
    pub failovers: AtomicU64,
    pub loads: AtomicU64,
    pub unplanned_loads: AtomicU64,
    pub load_nanoseconds: AtomicU64,
    pub loaded_rows: AtomicU64,
    /// What the user is still to be told.
    pub notices: PerProcess<Mutex<Vec<String>>>,
}

impl Counters {
    pub fn traffic(&self) -> Traffic {
        Traffic {
            requests: self.requests.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            retries: self.retries.load(Relaxed),
            hedges: self.hedges.load(Relaxed),
            failovers: self.failovers.load(Relaxed),
            loads: self.loads.load(Relaxed),
            unplanned_loads: self.unplanned_loads.load(Relaxed),
            load_nanoseconds: self.load_nanoseconds.load(Relaxed),
            loaded_rows: self.loaded_rows.load(Relaxed),
        }
    }
}

/// The cache that a source's remote files go through.
#[derive(Default)]
pub struct Keeper(Mutex<Option<Weak<dyn ByteCache>>>);

impl Keeper {
    pub fn set(&self, cache: Option<Weak<dyn ByteCache>>) {
        if let Some(mut own) = try_lock(&self.0) {
            *own = cache;
        }
    }

    fn get(&self) -> Option<Arc<dyn ByteCache>> {
        try_lock(&self.0)?.as_ref()?.upgrade()
    }
}

/// Does not wait long for the lock, which a fork may have left taken.
fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..1000).find_map(|_| mutex.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
}

/// The stores that one source uses, each made when it is first named.
#[derive(Default)]
pub struct Stores {
    pub options: StorageOptions,
    pub counters: Arc<Counters>,
    pub keeper: Arc<Keeper>,
    /// Further folders and URL prefixes that paths in the data may point to.
    pub allow: Vec<PathBuf>,
    open_files: Arc<OpenFiles>,
    remotes: PerProcess<Mutex<HashMap<String, Arc<Remote>>>>,
}

#[derive(Clone)]
pub enum Store {
    Local(Arc<OpenFiles>),
    Remote(Arc<Remote>),
}

/// A path in a store.
#[derive(Clone)]
pub struct Address {
    store: Store,
    path: PathBuf,
}

/// One version of a file.
#[derive(Clone)]
pub struct Object {
    pub address: Address,
    /// Its path from the dataset's root.
    pub name: String,
    /// The bytes that count. A file that is being appended to may have more.
    pub size: u64,
    pub modified: SystemTime,
    stat: Stat,
    /// Whether it is no change if bytes are added.
    pub may_grow: bool,
    /// It is there if the bytes may come from other copies, or are checked.
    relay: Option<Arc<Relay>>,
}

/// What tells the versions of a file apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    size: u64,
    /// A hash of its ETag or its times, if the store gives any.
    tag: Option<u64>,
    /// For a local file, its number and a hash of the time of its last write.
    written: (u64, u64),
    takes_ranges: bool,
}

pub fn is_url(path: &Path) -> bool {
    path.to_str().is_some_and(has_scheme)
}

/// Refuses a mistyped URL, which would be taken for a local path and shown with its password.
pub fn refuse_malformed_url(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    // A local folder may be named like a scheme.
    let is_local =
        |above: &Path| is_malformed_url(&format!("{}/", above.to_string_lossy())) && above.exists();
    let is_malformed = is_malformed_url(&text) || !is_url(path) && text.contains("://");
    if !is_malformed || path.exists() || path.ancestors().any(is_local) {
        return Ok(());
    }
    Err(Error::Argument(format!(
        "{:?} is neither a URL nor an existing path; a URL starts with scheme://, with nothing before it",
        feedline_core::redact_url(&text)
    )))
}

impl Stores {
    pub fn new(options: StorageOptions) -> Arc<Self> {
        Arc::new(Self { options, ..Self::default() })
    }

    /// The stores of a dataset that is opened with `options`.
    pub fn of_dataset(options: &crate::OpenOptions) -> Arc<Self> {
        let allow = options.allow.clone();
        Arc::new(Self { options: options.storage.clone(), allow, ..Self::default() })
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

    fn local_address(&self, path: &Path) -> Result<Address> {
        Ok(Address { store: Store::Local(self.open_files.clone()), path: local::absolute(path)? })
    }

    /// A file on a web server that gets no credentials. All those share one client.
    fn anonymous_address(&self, url: &str) -> Result<Address> {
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

impl Address {
    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { store: self.store.clone(), path: self.path.join(name) }
    }

    /// The folder that it lies in. The top one lies in itself.
    pub fn parent(&self) -> Self {
        Self { store: self.store.clone(), path: self.path.parent().unwrap_or(&self.path).into() }
    }

    /// The same place, without any local link or `..` in its path.
    pub fn resolved(&self) -> Self {
        let path = self.local().and_then(|path| path.canonicalize().ok());
        Self { store: self.store.clone(), path: path.unwrap_or_else(|| self.path.clone()) }
    }

    /// The path, if it is a local one.
    pub fn local(&self) -> Option<&Path> {
        matches!(self.store, Store::Local(_)).then_some(&self.path)
    }

    /// The address for people, without any secret in it.
    pub fn place(&self) -> String {
        match &self.store {
            Store::Local(_) => readable(&self.path),
            Store::Remote(remote) => remote.place(self.key()),
        }
    }

    /// The whole URL with its secrets, if it is remote.
    fn url(&self) -> Option<String> {
        let Store::Remote(remote) = &self.store else { return None };
        Some(remote.url(self.key()))
    }

    fn in_same_store(&self, key: &str) -> Self {
        Self { store: self.store.clone(), path: key.into() }
    }

    fn open_files(&self) -> &OpenFiles {
        match &self.store {
            Store::Local(files) => files,
            Store::Remote(remote) => &remote.copies,
        }
    }

    pub fn can_list(&self) -> bool {
        match &self.store {
            Store::Local(_) => self.path.is_dir(),
            Store::Remote(remote) => remote.can_list(),
        }
    }

    fn key(&self) -> &str {
        self.path.to_str().unwrap_or_default()
    }

    /// The file here, or `None` if there is none or it is a folder.
    pub fn object(&self, name: String) -> Result<Option<Object>> {
        let found = match &self.store {
            Store::Local(_) => local::stat(&self.path)?,
            Store::Remote(remote) => remote.stat(self.key())?,
        };
        Ok(found.map(|(stat, modified)| Object::new(self.clone(), name, stat, modified)))
    }

    /// The files below here, down to `depth` folders, in no order. Hidden ones are left out.
    pub fn list(&self, depth: usize, progress: &Progress) -> Result<Vec<Object>> {
        self.list_with_tables(depth, progress).map(|(objects, _)| objects)
    }

    /// The same, and in a bucket the place of each table whose log lies below here.
    fn list_with_tables(
        &self,
        depth: usize,
        progress: &Progress,
    ) -> Result<(Vec<Object>, Vec<LoggedTable>)> {
        let mut tables = Vec::new();
        let found = match &self.store {
            Store::Local(_) => local::list(&self.path, depth, progress)?,
            Store::Remote(remote) => {
                let mut found = remote.list(self.key(), progress)?;
                let paths = found.iter().filter_map(|(path, ..)| path.to_str());
                let logs: BTreeSet<_> = paths.filter_map(TableFormat::of_log_file).collect();
                let place = |(folder, format)| (self.join(folder).place(), format);
                tables.extend(logs.into_iter().map(place));
                found.retain(|(path, ..)| !path.iter().any(is_litter));
                found
            }
        };
        let object = |(path, stat, time): (PathBuf, _, _)| {
            Object::new(self.join(&path), readable(&path), stat, time)
        };
        Ok((found.into_iter().map(object).collect(), tables))
    }

    /// The names of the files in this folder that start with `start`, without listing the others
    /// in a bucket. A web server gives none.
    pub fn names_starting_with(&self, start: &str) -> Result<Vec<String>> {
        match &self.store {
            Store::Local(_) => {
                let entries = self.path.read_dir().into_iter().flatten().flatten();
                let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
                Ok(names.filter(|name| name.starts_with(start)).collect())
            }
            Store::Remote(remote) if remote.can_list() => {
                remote.ask(self.key(), "list its files", async |cloud| {
                    cloud.names_starting_with(self.key(), start).await
                })
            }
            Store::Remote(_) => Ok(Vec::new()),
        }
    }

    /// Whether this folder has the log of a table. One that cannot be listed has none, since
    /// credentials may cover only a prefix.
    pub fn has_log(&self, format: TableFormat) -> bool {
        let log = self.join(format.log_folder());
        let is_log_file = |name: &str| format.is_log_file(name);
        match &self.store {
            Store::Local(_) => log.path.read_dir().is_ok_and(|entries| {
                let names =
                    entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
                // For most formats the folder's name says enough, even if it is empty.
                std::iter::once(String::new()).chain(names).any(|name| is_log_file(&name))
            }),
            Store::Remote(remote) => {
                let request =
                    async |cloud: &cloud::Cloud| cloud.has_file(log.key(), is_log_file).await;
                remote.ask(log.key(), "list its files", request).unwrap_or(false)
            }
        }
    }

    /// The names of the folders directly in this one that are not hidden, sorted by their bytes. A
    /// web server gives none.
    pub fn subfolders(&self, progress: &Progress) -> Result<Vec<std::ffi::OsString>> {
        match &self.store {
            Store::Local(_) => {
                let extensions = Vec::new();
                let lister = crate::listing::Lister { root: &self.path, extensions, progress };
                Ok(lister.list_one(Path::new(""))?.1)
            }
            Store::Remote(remote) if remote.can_list() => {
                let mut names = remote.ask(self.key(), "list its folders", async |cloud| {
                    cloud.subfolders(self.key()).await
                })?;
                names.retain(|name| !crate::listing::is_litter(name.as_ref()));
                names.sort_unstable();
                Ok(names.into_iter().map(Into::into).collect())
            }
            Store::Remote(_) => Ok(Vec::new()),
        }
    }

    /// The whole file, whatever its version. That it is missing is the sample's fault.
    pub fn read_whole(&self) -> Result<Bytes, Fault> {
        match &self.store {
            Store::Local(_) => {
                crate::file::read_record(&self.path, &mut Default::default()).map(Bytes::from_owner)
            }
            Store::Remote(remote) => remote.read_whole(self.key()),
        }
    }

    /// Writes a whole file at once, unless there is one.
    pub fn create(&self, contents: &[u8]) -> Result<()> {
        match &self.store {
            Store::Local(_) => local::create(&self.path, contents),
            Store::Remote(remote) => remote.create(self.key(), contents),
        }
    }
}

impl Object {
    fn new(address: Address, name: String, stat: Stat, modified: SystemTime) -> Self {
        Self { address, name, size: stat.size, modified, stat, may_grow: false, relay: None }
    }

    pub fn place(&self) -> String {
        self.address.place()
    }

    pub fn is_remote(&self) -> bool {
        self.address.local().is_none()
    }

    /// Whether its server can only send it whole.
    pub fn lacks_ranges(&self) -> bool {
        !self.stat.takes_ranges
    }

    /// A hash of where it is.
    pub fn identity(&self) -> u64 {
        let store =
            if let Store::Remote(remote) = &self.address.store { remote.identity() } else { 0 };
        combine(store, hash_bytes(self.address.path.as_os_str().as_encoded_bytes()))
    }

    /// A hash that changes with the contents, if the store allows for one.
    pub fn version(&self) -> Option<u64> {
        self.stat.tag.map(|tag| combine(combine(tag, self.stat.size), self.size))
    }

    /// Its version as of its opening, or only its size if the store gives none.
    pub fn provenance(&self) -> Provenance {
        Provenance { id: self.identity(), stamp: self.version().unwrap_or(self.size), listed: 0 }
    }

    /// The bytes of `range`. It fails if the file is no longer this version.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes, Fault> {
        if range.start > range.end || range.end > self.size {
            let (end, size) = (range.end, self.size);
            return Err(Fault::bad_data(format!(
                "it is cut short or damaged: it points to byte {end} of {size}"
            )));
        }
        match &self.address.store {
            _ if range.is_empty() => Ok(Bytes::new()),
            _ if let Some(relay) = &self.relay => relay.read(self, range, Ok),
            Store::Local(_) => local::read(self, range),
            Store::Remote(remote) => remote.read(self, range),
        }
    }

    /// What `parse` makes of `range`, from the first copy whose bytes it finds sound.
    pub fn read_checked<T>(
        &self,
        range: Range<u64>,
        parse: impl Fn(Bytes) -> Option<T>,
    ) -> Result<T, Fault> {
        let damaged = || Fault::bad_data(format!("{} is damaged; run feedline verify", self.name));
        let accept = |bytes| parse(bytes).ok_or_else(damaged);
        match &self.relay {
            Some(relay) => relay.read(self, range, accept),
            None => self.read(range).and_then(accept),
        }
    }

    pub fn checks(&self) -> Option<&Checks> {
        self.relay.as_ref()?.checks.as_ref()
    }

    /// The bytes of each of `ranges`. Neighbours are read together, and all at the same time.
    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>, Fault> {
        // A request costs about as much as these bytes, but what was not asked for must stay small.
        let lens = ranges.iter().map(|range| range.end.saturating_sub(range.start));
        let wanted = lens.fold(0, u64::saturating_add);
        let gap = (wanted / 10 / ranges.len().max(1) as u64).clamp(1 << 10, 1 << 20);
        let mut merged = ranges.to_vec();
        merged.sort_unstable_by_key(|range| range.start);
        merged.dedup_by(|next, last| {
            let is_near = next.start <= last.end.saturating_add(gap);
            last.end = if is_near { last.end.max(next.end) } else { last.end };
            is_near
        });
        let read = |range: &Range<u64>| self.read(range.clone());
        let parts: Vec<_> = if self.is_remote() {
            crate::parallel::map(&merged, read)
        } else {
            merged.iter().map(read).collect()
        };
        let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
        let cut = |range: &Range<u64>| {
            let at = merged.partition_point(|part| part.start <= range.start) - 1;
            parts[at].slice(
                (range.start - merged[at].start) as usize..(range.end - merged[at].start) as usize,
            )
        };
        Ok(ranges.iter().map(cut).collect())
    }

    /// The open local file, if it is still this version.
    pub fn open(&self) -> Result<Arc<std::fs::File>, Fault> {
        local::open(self)
    }
}

fn replaced() -> Fault {
    Fault::fatal("it was replaced, changed or deleted since the dataset was opened; open it again")
}
