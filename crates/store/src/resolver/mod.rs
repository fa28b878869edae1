//! Reading the files that a source's rows name, within the permitted locations.

pub mod confine;
pub mod relative;

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use feedline_core::seed::combine;
use feedline_core::{
    Buffer, Error, Fault, FileAccess, FileReader, Files, OpenFile, Result, Scope, is_absolute_path,
    redact_url,
};
use feedline_sys::open_regular;

use self::confine::{Location, Prefix, RemotePath, outside_target};
use self::relative::{Bases, Lookup, table_folder};
use crate::file::read_fault;
use crate::listing::readable;
use crate::{Address, Object, Stores, file_provenance, is_url, read_at, try_lock};

/// Where a source's rows come from, which decides what their paths may point to.
#[derive(Clone)]
pub struct Origin {
    stores: Arc<Stores>,
    /// Where relative paths start. Without it, they start from the working directory.
    base: Option<Address>,
    /// The folders of the dataset.
    folders: Vec<Address>,
    /// The folders that hold its tables.
    table_folders: Arc<HashSet<String>>,
    is_remote: bool,
    /// Whether the paths are Feedline's or the user's own, and not the contents of a file.
    is_trusted: bool,
    working_folder: PathBuf,
}

impl Origin {
    /// Rows from files in `folders`, of which `base` is the common one.
    pub fn files(stores: &Arc<Stores>, base: Address, mut folders: Vec<Address>) -> Self {
        let is_remote = folders.iter().any(|folder| folder.local().is_none());
        folders.retain(|folder| !is_remote || folder.local().is_none());
        Self { base: Some(base), folders, is_remote, ..Self::database(stores) }
    }

    pub fn folder(stores: &Arc<Stores>, folder: Address) -> Self {
        Self::files(stores, folder.clone(), vec![folder])
    }

    pub fn database(stores: &Arc<Stores>) -> Self {
        Self {
            stores: stores.clone(),
            base: None,
            folders: Vec::new(),
            table_folders: Arc::default(),
            is_remote: true,
            is_trusted: false,
            working_folder: std::env::current_dir().unwrap_or_default(),
        }
    }

    /// Records whether its rows may also come from a remote mirror.
    pub fn with_remote_mirror(mut self, has_one: bool) -> Self {
        self.is_remote |= has_one;
        self
    }

    /// Records whether its paths come from listing its folder.
    pub fn listed(mut self, is_listed: bool) -> Self {
        self.is_trusted = is_listed && !self.is_remote;
        self
    }

    /// A copy whose paths are relative to another folder, and confined to it.
    pub fn moved_to(&self, folder: &Address) -> Self {
        Self { base: Some(folder.clone()), folders: vec![folder.clone()], ..self.clone() }
    }

    /// Lets relative paths start from the folders of these files too.
    pub fn set_tables<'a>(&mut self, tables: impl Iterator<Item = &'a Address>) {
        self.table_folders = Arc::new(tables.filter_map(table_folder).collect());
    }

    pub fn home(&self) -> FileAccess {
        FileAccess(Some(Arc::new(SourceFiles { origin: self.clone(), readers: Mutex::default() })))
    }

    fn absolute(&self, path: &Path) -> PathBuf {
        if is_url(path) { path.into() } else { self.working_folder.join(path) }
    }

    fn prefix(&self, path: &Path) -> Result<Prefix> {
        let text = self.absolute(path).to_string_lossy().into_owned();
        // An empty string, as from a variable that is not set, must not stand for a folder.
        let prefix = Prefix::parse(&text).filter(|_| !path.as_os_str().is_empty());
        let path = redact_url(&path.to_string_lossy());
        let problem = "is neither a folder nor the start of a URL";
        prefix.ok_or_else(|| Error::Argument(format!("allow: {path:?} {problem}")))
    }

    pub fn resolver(&self, scope: &Scope) -> Result<Resolver> {
        let root = scope.root.as_ref().map(|root| self.absolute(root.as_ref()));
        let root = root.map(|root| self.stores.address(&root)).transpose()?;
        let base = match root.as_ref().or(self.base.as_ref()) {
            Some(folder) => location(folder)?,
            None => Location::Local(self.working_folder.clone()),
        };
        let mut prefixes = Vec::new();
        if root.is_some() {
            prefixes.push(Prefix::Named(base.clone()));
        } else if self.is_trusted || scope.is_explicit && !self.is_remote {
            prefixes.push(Prefix::any_local_file());
        } else {
            for folder in &self.folders {
                prefixes.push(Prefix::Dataset(location(folder)?));
            }
        }
        let allowed = self.stores.allow.iter().map(PathBuf::as_path);
        for path in allowed.chain(scope.allow.iter().map(Path::new)) {
            prefixes.push(self.prefix(path)?);
        }
        let mut servers = Vec::new();
        for folder in root.iter().chain(&self.folders) {
            if let Location::Remote(remote) = location(folder)? {
                servers.push((remote.origin, folder.clone()));
            }
        }
        let boundary = match (&root, &self.folders[..]) {
            (Some(root), _) => format!("the root {}", root.place()),
            (None, [folder]) => format!("the dataset's folder {}", folder.place()),
            (None, _) => "the dataset".into(),
        };
        let name = (*scope != Scope::default()).then(|| {
            let paths = scope.root.iter().chain(&scope.allow).map(|path| redact_url(path));
            format!("{} {boundary} {:?}", scope.is_explicit, paths.collect::<Vec<_>>())
        });
        let mut bases = None;
        if root.is_none() && !self.table_folders.is_empty() {
            let opened = self.folders.iter().map(location).collect::<Result<Vec<_>>>()?;
            bases = Some(Bases::new(&base, &opened, self.table_folders.clone()));
        }
        Ok(Resolver { stores: self.stores.clone(), base, bases, prefixes, servers, boundary, name })
    }
}

/// File access for an in-memory source, or one whose only paths are added by the user's code.
pub fn local_home() -> FileAccess {
    Origin { is_remote: false, is_trusted: true, ..Origin::database(&Arc::default()) }.home()
}

pub(crate) fn location(address: &Address) -> Result<Location> {
    let unusable = || Error::Argument(format!("{} is not a usable URL", address.place()));
    match address.local() {
        Some(path) => Ok(Location::Local(path.into())),
        None => address.url().as_deref().and_then(Location::parse).ok_or_else(unusable),
    }
}

/// Turns paths from the data into addresses.
pub struct Resolver {
    stores: Arc<Stores>,
    base: Location,
    /// Set if paths come from tables, and no root replaces their folders.
    bases: Option<Bases>,
    prefixes: Vec<Prefix>,
    /// The servers that the user has named as the source or the root. Only they get credentials.
    servers: Vec<(String, Address)>,
    /// The permitted location, for messages.
    boundary: String,
    name: Option<String>,
}

impl Resolver {
    /// The file that `path` names, unless that is outside the permitted locations.
    pub fn resolve(&self, path: &str) -> Result<Address, Fault> {
        match if is_absolute_path(path) { Location::parse(path) } else { self.base.join(path) } {
            Some(Location::Local(file)) => match outside_target(&file, &self.prefixes) {
                Ok(None) => Ok(self.stores.local_address(&file)?),
                Ok(Some(target)) => {
                    let folder = target.parent().unwrap_or(&target);
                    Err(self.refusal(path, &readable(&target), &readable(folder)))
                }
                Err(error) => Err(read_fault(error).about(&readable(&file))),
            },
            Some(Location::Remote(file)) if file.is_within(&self.prefixes) => self.remote(&file),
            Some(Location::Remote(file)) => {
                let url = redact_url(&file.url());
                Err(self.refusal(path, &url, &url[..url.rfind('/').map_or(0, |at| at + 1)]))
            }
            None => Err(Fault::bad_data(format!(
                "{:?} is not a usable path or URL, or has a .. that may lead outside {}",
                redact_url(path),
                self.boundary
            ))),
        }
    }

    /// Whether the absolute `path` is a file that may be read.
    fn look_up(&self, path: &str) -> Result<Lookup, Fault> {
        if path.starts_with('/') && Path::new(path).symlink_metadata().is_err() {
            return Ok(Lookup::Missing);
        }
        let address = match self.resolve(path) {
            Ok(address) if address.local().is_some() => return Ok(Lookup::Found),
            Ok(address) => address,
            Err(fault) => return Ok(Lookup::Refused(fault)),
        };
        match address.probe() {
            Ok(true) => Ok(Lookup::Found),
            Ok(false) | Err(Error::NotFound(_)) => Ok(Lookup::Missing),
            Err(error) => Err(error.into()),
        }
    }

    fn remote(&self, file: &RemotePath) -> Result<Address, Fault> {
        let address = match self.servers.iter().find(|(origin, _)| *origin == file.origin) {
            Some((_, server)) => Ok(server.with_path(&file.key)),
            None if file.is_web() => self.stores.anonymous_address(&file.url()),
            None => self.stores.address(file.url().as_ref()),
        };
        address.map_err(|error| Fault::bad_data(error.to_string()))
    }

    fn refusal(&self, path: &str, target: &str, folder: &str) -> Fault {
        let path = redact_url(path);
        let resolved = if path == target { String::new() } else { format!(", that is {target:?}") };
        Fault::bad_data(format!(
            "the data names {path:?}{resolved}, which is outside {} or is hidden; if you trust the \
             data, pass allow=[{folder:?}] to fl.open or ReadFile (--allow on the command line)",
            self.boundary
        ))
    }
}

impl FileReader for Resolver {
    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn locate<'a>(&self, path: &'a str, table_folder: Option<&str>) -> Result<Cow<'a, str>, Fault> {
        match &self.bases {
            Some(bases) if !is_absolute_path(path) => {
                bases.locate(path, table_folder, |file| self.look_up(file))
            }
            _ => Ok(path.into()),
        }
    }

    fn read(&self, path: &str) -> Result<Buffer, Fault> {
        let address = self.resolve(path)?;
        let bytes = address.read_whole().map_err(|fault| {
            let is_missing = || matches!(address.object(String::new()), Ok(None));
            match &self.bases {
                Some(bases) if fault.is_bad_data() && !is_absolute_path(path) && is_missing() => {
                    bases.missing_from_base(path)
                }
                _ => fault.about(&address.place()),
            }
        })?;
        Ok(Buffer::sharing(Arc::new(bytes)))
    }

    fn open(&self, path: &str) -> Option<Box<dyn OpenFile>> {
        let address = self.resolve(path).ok()?;
        Some(match address.local() {
            Some(path) => {
                let (file, metadata) = open_regular(path).ok()?;
                Box::new(LocalFile { file, size: metadata.len() })
            }
            None => {
                let object = address.object(String::new()).ok()?;
                Box::new(object.filter(|object| !object.lacks_ranges())?)
            }
        })
    }

    fn stamp(&self, path: &str, asks_servers: bool) -> Option<u64> {
        let address = self.resolve(path).ok()?;
        match address.local() {
            Some(path) => file_provenance(path, 0).map(|file| combine(file.id, file.stamp)),
            None if asks_servers => {
                let file = address.object(String::new()).ok()??;
                Some(combine(file.identity(), file.version()?))
            }
            None => Some(0),
        }
    }

    fn is_remote(&self, path: &str) -> bool {
        self.resolve(path).is_ok_and(|address| address.local().is_none())
    }
}

struct LocalFile {
    file: File,
    size: u64,
}

impl OpenFile for LocalFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn is_remote(&self) -> bool {
        false
    }

    fn read(&self, range: Range<u64>) -> Result<Buffer, Fault> {
        Ok(Buffer::sharing(Arc::new(read_at(&self.file, range)?)))
    }
}

impl OpenFile for Object {
    fn size(&self) -> u64 {
        self.size
    }

    fn is_remote(&self) -> bool {
        Object::is_remote(self)
    }

    fn read(&self, range: Range<u64>) -> Result<Buffer, Fault> {
        Ok(Buffer::sharing(Arc::new(Object::read(self, range)?)))
    }
}

struct SourceFiles {
    origin: Origin,
    /// The readers created so far. A cache finds them by name, so it need not store their secrets.
    readers: Mutex<Vec<(Scope, Arc<Resolver>)>>,
}

impl Files for SourceFiles {
    fn reader(&self, _field: &str, scope: &Scope) -> Result<Arc<dyn FileReader>> {
        if let Some(readers) = try_lock(&self.readers)
            && let Some((_, reader)) = readers.iter().find(|(known, _)| known == scope)
        {
            return Ok(reader.clone());
        }
        let reader = Arc::new(self.origin.resolver(scope)?);
        if let Some(mut readers) = try_lock(&self.readers) {
            readers.push((scope.clone(), reader.clone()));
        }
        Ok(reader)
    }

    fn named(&self, name: Option<&str>) -> Option<Arc<dyn FileReader>> {
        let readers = try_lock(&self.readers)?;
        // Of two that differ only in their secrets, the later has the fresher ones.
        let (_, reader) = readers.iter().rfind(|(_, reader)| reader.name() == name)?;
        Some(reader.clone())
    }

    fn has_remote_rows(&self) -> bool {
        self.origin.is_remote
    }
}
