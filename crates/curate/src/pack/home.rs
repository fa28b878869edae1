//! A packed dataset's folder as the jobs see it: which files there are its own, and whose.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use feedline_core::{Error, Fault, Progress, Result, parallel};
use feedline_dataset::Dataset;
use feedline_io::packed::{
    Folder, Index, JOBS, Manifest, Names, OWN, Packed, ShardEntry, directory, manifest_path,
};
use feedline_io::{Object, Places, Replicas, StorageOptions, Stores, Upload};
use serde::{Deserialize, Serialize};

/// The job that wrote each of `files`, or `None` for one that is not this dataset's. Until there is
/// a manifest, any folder but another dataset's may be a column group's.
pub fn writers(files: &[Object], manifest: Option<&Manifest>) -> Vec<Option<Names>> {
    let inner = format!("/{OWN}/");
    let nested: HashSet<&str> =
        files.iter().filter_map(|file| Some(file.name.split_once(&inner)?.0)).collect();
    let is_group = |folder: &str| {
        !nested.contains(folder)
            && manifest.is_none_or(|own| own.column_groups.iter().any(|group| group.name == folder))
    };
    files.iter().map(|file| Names::of(&file.name, is_group)).collect()
}

/// What another machine needs to open a [`PackedFolder`].
#[derive(Clone, Serialize, Deserialize)]
pub struct LocationSpec {
    path: OsString,
    storage: Vec<(String, String)>,
}

impl LocationSpec {
    pub fn open(&self) -> Result<PackedFolder> {
        PackedFolder::new(Path::new(&self.path), &self.storage.iter().cloned().collect())
    }
}

pub struct PackedFolder {
    pub folder: Folder,
    pub spec: LocationSpec,
    stores: Arc<Stores>,
    replicas: Arc<Replicas>,
}

impl PackedFolder {
    pub fn new(path: &Path, storage: &StorageOptions) -> Result<Self> {
        let stores = Stores::new(storage.clone());
        let folder = Folder(stores.address(path)?);
        let replicas = Places::new(path, &stores, &[])?.replicas(vec![folder.0.clone()])?;
        let spec = LocationSpec {
            path: folder.0.local().unwrap_or(path).into(),
            storage: storage.all().map(|(name, value)| (name.into(), value.into())).collect(),
        };
        Ok(Self { folder, spec, stores, replicas })
    }

    /// All files but the hidden ones.
    pub fn list(&self, progress: &Progress) -> Result<Vec<Object>> {
        match self.folder.0.local().is_some_and(|path| !path.exists()) {
            true => Ok(Vec::new()),
            false => self.folder.0.list(usize::MAX, progress),
        }
    }

    /// The samples of the shards with the rising `numbers`.
    pub fn dataset(&self, manifest: &Manifest, numbers: &[usize]) -> Result<Dataset> {
        let storage = (&self.replicas, &self.stores);
        let source = Packed::new(manifest.clone(), numbers, None, storage, Vec::new());
        Dataset::from_source(Arc::new(source?))
    }

    /// What `read` takes from the index of each of `shards`.
    pub fn indexes<'a, T: Send>(
        &self,
        shards: impl IntoIterator<Item = &'a ShardEntry>,
        read: impl Fn(Index) -> Result<T, Fault> + Sync,
    ) -> Result<Vec<T>> {
        let shards: Vec<_> = shards.into_iter().collect();
        let each = parallel::map(&shards, |shard| read(Index::new(&self.replicas, shard)));
        let failed =
            |fault: Fault| Error::BadData(format!("{}: {}", self.folder.place(), fault.reason()));
        each.into_iter().collect::<Result<_, _>>().map_err(failed)
    }

    pub fn write_key_directory(&self, manifest: &Manifest, file: &mut Upload) -> Result<()> {
        let hashes = self.indexes(&manifest.shards, |index| index.hashes())?;
        directory::write(hashes.into_iter().flatten(), file)
    }

    /// A revision after `latest` whose shards are there, though no job is or was at work on them.
    pub fn lost_revision(&self, writers: &[Option<Names>], latest: u64) -> Result<Option<u64>> {
        let later: HashSet<&Names> =
            writers.iter().flatten().filter(|names| names.revision > latest).collect();
        for names in later {
            if self.folder.is_lost(*names)? {
                return Ok(Some(names.revision));
            }
        }
        Ok(None)
    }

    /// Committing that revision again, or collecting garbage without it, would lose its shards.
    pub fn refuse_lost(&self, writers: &[Option<Names>], latest: u64) -> Result<()> {
        self.lost_revision(writers, latest)?.map_or(Ok(()), |revision| {
            Err(Error::Argument(format!(
                "{} holds other data: the shards of a revision {revision} whose manifest is missing; \
                 nothing was changed. Restore {} from a copy, as feedline verify --repair --mirror does. \
                 Without one, the shards still open by a glob; to give that revision up, move the \
                 files named *-r{revision:04}-* out of the folder and its subfolders",
                self.folder.place(),
                manifest_path(revision)
            )))
        })
    }

    /// Removes `files`, and the folders of the jobs that are `over`.
    pub fn remove(&self, files: &[&Object], over: impl Fn(Names) -> bool) -> Result<()> {
        // The jobs' folders go last, or their shards would look like those of a lost revision.
        let (scratch, data): (Vec<&Object>, Vec<_>) =
            files.iter().partition(|file| file.name.starts_with(JOBS));
        for files in [data, scratch] {
            parallel::map(&files, |file| file.address.remove())
                .into_iter()
                .collect::<Result<()>>()?;
        }
        // On a disk, a job's folder also has the hidden files that it did not finish.
        let Some(root) = self.folder.0.local() else { return Ok(()) };
        for job in root.join(JOBS).read_dir().into_iter().flatten().flatten() {
            let name = format!("{JOBS}/{}", job.file_name().to_string_lossy());
            if Names::of(&name, |_| false).is_some_and(&over) {
                self.folder.0.join(name).remove_folder()?;
            }
        }
        for name in [JOBS, &format!("{OWN}/index"), OWN] {
            let _ = std::fs::remove_dir(root.join(name));
        }
        Ok(())
    }
}
