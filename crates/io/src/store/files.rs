//! The files that a source's rows name.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::seed::combine;
use feedline_core::{Buffer, Fault, Files, Home};

use super::{Address, Stores, file_provenance, is_url, shown};

struct Beside {
    stores: Arc<Stores>,
    folder: Option<Address>,
    working_folder: PathBuf,
}

/// Relative paths start from `folder`, or else from the present working directory.
pub fn home(stores: &Arc<Stores>, folder: Option<Address>) -> Home {
    let working_folder = std::env::current_dir().unwrap_or_default();
    Home(Some(Arc::new(Beside { stores: stores.clone(), folder, working_folder })))
}

impl Beside {
    fn find(&self, root: Option<&str>, path: &str) -> Result<Address, Fault> {
        let base = match root {
            Some(root) if is_url(Path::new(root)) => Some(self.stores.address(root.as_ref())?),
            Some(root) => Some(self.resolve(None, root)?),
            None => self.folder.clone(),
        };
        self.resolve(base, path).map_err(|fault| fault.about(&shown(path)))
    }

    fn resolve(&self, base: Option<Address>, path: &str) -> Result<Address, Fault> {
        match base {
            _ if is_url(path.as_ref()) || path.starts_with('/') => self
                .stores
                .address_from_data(path)
                .map_err(|error| Fault::bad_data(error.to_string())),
            Some(base) => Ok(base.join(path.trim_start_matches("./"))),
            None => Ok(self.stores.address(&self.working_folder.join(path))?),
        }
    }
}

impl Files for Beside {
    fn read(&self, root: Option<&str>, path: &str) -> Result<Buffer, Fault> {
        let address = self.find(root, path)?;
        let bytes = address.read_whole().map_err(|fault| fault.about(&address.place()))?;
        Ok(Buffer::sharing(Arc::new(bytes)))
    }

    fn stamp(&self, root: Option<&str>, path: &str, asks_servers: bool) -> Option<u64> {
        let address = self.find(root, path).ok()?;
        let (id, stamp) = match address.local() {
            Some(path) => file_provenance(path, 0).map(|file| (file.id, file.stamp))?,
            None if asks_servers => address
                .object(String::new())
                .ok()?
                .and_then(|file| Some((file.identity(), file.version()?)))?,
            None => return Some(0),
        };
        Some(combine(id, stamp))
    }

    fn is_remote(&self, root: Option<&str>, path: &str) -> bool {
        self.find(root, path).is_ok_and(|address| address.local().is_none())
    }
}

/// For a source that has no folder and no `storage_options` of its own.
pub fn local_home() -> Home {
    home(&Arc::default(), None)
}
