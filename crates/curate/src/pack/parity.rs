//! Reed-Solomon parity over groups of shards.
//!
//! A shard counts as its files and its index joined, padded with zeros to the group's longest.
//! Each stripe of those is coded by itself.

use std::collections::{HashMap, HashSet};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Result};
use feedline_io::packed::{FileEntry, Folder, Manifest, Names, ParityGroup, ShardEntry};
use feedline_io::{Address, Object, Upload};
use feedline_store::file::is_disk_error;
use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::home::{LocationSpec, PackedFolder};
use crate::job::{Job, Stage, unreadable};
use crate::remote::{Handler, JobInputs, TaskSpec, as_text, from_text};

const MAX_IN_GROUP: usize = 16;
const STRIPE: u64 = 1 << 20;
/// The code works on this many bytes at a time.
const WORD: u64 = 64;

/// Files as one stream. It fails at the end of one that is not as the manifest says.
pub struct Joined<'a> {
    folder: &'a Folder,
    files: std::vec::IntoIter<&'a FileEntry>,
    open: Option<(&'a FileEntry, Object, u64, Xxh3)>,
    /// What is wrong with the file, once reading has failed because of damage.
    pub damage: Option<String>,
}

impl<'a> Joined<'a> {
    pub fn new(folder: &'a Folder, files: impl IntoIterator<Item = &'a FileEntry>) -> Self {
        Self { folder, files: Vec::from_iter(files).into_iter(), open: None, damage: None }
    }

    fn damaged(&mut self, file: &FileEntry, how: &str) -> Error {
        self.damage = Some(format!("it {how}"));
        Error::BadData(format!("{} {how}", self.folder.0.join(&file.path).place()))
    }

    /// Up to `max_bytes` bytes. None are left if it is empty.
    pub fn next(&mut self, max_bytes: u64) -> Result<impl AsRef<[u8]> + use<>> {
        if self.open.is_none()
            && let Some(file) = self.files.next()
        {
            self.open = match self.folder.0.join(&file.path).object(String::new())? {
                Some(object) if object.size == file.bytes => Some((file, object, 0, Xxh3::new())),
                Some(Object { size, .. }) => {
                    let how = format!("has {size} bytes, and should have {}", file.bytes);
                    return Err(self.damaged(file, &how));
                }
                None => return Err(self.damaged(file, "is missing")),
            };
        }
        let Some((file, object, at, hasher)) = &mut self.open else {
            return Ok(Default::default());
        };
        let read = object.read(*at..file.bytes.min(*at + max_bytes));
        // A bad sector is damage too, but a store that is down says nothing about its files.
        self.damage = read.as_ref().is_err_and(is_disk_error).then(|| "it cannot be read".into());
        let bytes = read.map_err(unreadable(object))?;
        *at += bytes.len() as u64;
        hasher.update(&bytes);
        if let Some((file, .., hasher)) = self.open.take_if(|(file, _, at, _)| *at == file.bytes)
            && hasher.digest() != file.xxh3.0
        {
            return Err(self.damaged(file, "has a wrong checksum"));
        }
        Ok(bytes)
    }

    fn stripe(&mut self, len: usize, into: &mut Vec<u8>) -> Result<()> {
        into.clear();
        while into.len() < len {
            match self.next((len - into.len()) as u64)?.as_ref() {
                [] => into.resize(len, 0),
                bytes => into.extend_from_slice(bytes),
            }
        }
        Ok(())
    }
}

/// A group's shards, with what is needed to read and write them.
pub struct Group<'a> {
    pub folder: &'a Folder,
    pub drafts: &'a Address,
    pub job: &'a Job,
    pub shards: Vec<&'a ShardEntry>,
}

fn coding(error: reed_solomon_simd::Error) -> Error {
    Error::Source(format!("the parity cannot be worked out: {error}"))
}

fn total(shard: &ShardEntry) -> u64 {
    shard.all_files().map(|file| file.bytes).sum()
}

impl Group<'_> {
    fn stripes(&self) -> impl Iterator<Item = usize> + use<> {
        let len =
            self.shards.iter().map(|shard| total(shard)).max().unwrap_or(0).next_multiple_of(WORD);
        (0..len).step_by(STRIPE as usize).map(move |start| STRIPE.min(len - start) as usize)
    }

    pub fn upload(&self, path: &str) -> Result<Upload> {
        self.folder.0.join(path).upload(self.drafts)
    }

    /// Writes its parity to `paths`, and returns its entry as text.
    pub fn cover(&self, paths: Vec<String>) -> Result<String> {
        let uploads = self.encode(&paths)?.into_iter();
        let files = uploads.zip(paths).map(|(file, path)| FileEntry::finishing(path, file));
        let shards = self.shards.iter().map(|shard| shard.name.clone()).collect();
        let made = ParityGroup { shards, files: files.collect::<Result<_>>()? };
        self.job.advance(made.shards.len() as u64).map(|()| as_text(&made))
    }

    /// The parity files at `paths`, which are still to be finished.
    pub fn encode(&self, paths: &[String]) -> Result<Vec<Upload>> {
        let mut files = paths.iter().map(|path| self.upload(path)).collect::<Result<Vec<_>>>()?;
        let mut shards: Vec<_> =
            self.shards.iter().map(|shard| Joined::new(self.folder, shard.all_files())).collect();
        let mut encoder =
            ReedSolomonEncoder::new(shards.len(), files.len(), WORD as usize).map_err(coding)?;
        let mut stripe = Vec::new();
        for len in self.stripes() {
            self.job.advance(0)?;
            encoder.reset(shards.len(), files.len(), len).map_err(coding)?;
            for shard in &mut shards {
                shard.stripe(len, &mut stripe)?;
                encoder.add_original_shard(&stripe).map_err(coding)?;
            }
            let coded = encoder.encode().map_err(coding)?;
            for (file, stripe) in files.iter_mut().zip(coded.recovery_iter()) {
                file.add(stripe)?;
            }
        }
        Ok(files)
    }

    /// The shards' `lost` files, which are still to be finished. None if too many are lost.
    pub fn rebuild<'a>(
        &'a self,
        parity: &[FileEntry],
        lost: &HashSet<String>,
    ) -> Result<Vec<(&'a FileEntry, Upload)>> {
        let is_lost = |file: &FileEntry| lost.contains(&file.path);
        let (gone, whole): (Vec<usize>, Vec<usize>) =
            (0..self.shards.len()).partition(|&at| self.shards[at].all_files().any(is_lost));
        let spare: Vec<usize> =
            (0..parity.len()).filter(|&at| !is_lost(&parity[at])).take(gone.len()).collect();
        if gone.is_empty() || spare.len() < gone.len() {
            return Ok(Vec::new());
        }
        let open = |&at: &usize| (at, Joined::new(self.folder, self.shards[at].all_files()));
        let mut shards: Vec<_> = whole.iter().map(open).collect();
        let mut spares: Vec<_> =
            spare.iter().map(|&at| (at, Joined::new(self.folder, [&parity[at]]))).collect();
        // Each lost file, with its shard and where it starts in that.
        let mut outputs = Vec::new();
        for &at in &gone {
            let mut start = 0;
            for file in self.shards[at].all_files() {
                if is_lost(file) {
                    outputs.push((at, start, file, self.upload(&file.path)?));
                }
                start += file.bytes;
            }
        }
        let mut decoder = ReedSolomonDecoder::new(self.shards.len(), parity.len(), WORD as usize)
            .map_err(coding)?;
        let mut stripe = Vec::new();
        let mut offset = 0;
        for len in self.stripes() {
            self.job.advance(0)?;
            decoder.reset(self.shards.len(), parity.len(), len).map_err(coding)?;
            for (at, shard) in &mut shards {
                shard.stripe(len, &mut stripe)?;
                decoder.add_original_shard(*at, &stripe).map_err(coding)?;
            }
            for (at, spare) in &mut spares {
                spare.stripe(len, &mut stripe)?;
                decoder.add_recovery_shard(*at, &stripe).map_err(coding)?;
            }
            let decoded = decoder.decode().map_err(coding)?;
            for (at, start, file, upload) in &mut outputs {
                let within = |place: u64| place.saturating_sub(offset).min(len as u64) as usize;
                let restored = decoded.restored_original(*at).expect("it was not given");
                upload.add(&restored[within(*start)..within(*start + file.bytes)])?;
            }
            offset += len as u64;
        }
        Ok(outputs.into_iter().map(|(.., file, upload)| (file, upload)).collect())
    }
}

pub fn members<'a>(manifest: &'a Manifest, group: &ParityGroup) -> Vec<&'a ShardEntry> {
    let by_name: HashMap<_, _> = manifest.shards.iter().map(|shard| (&shard.name, shard)).collect();
    group.shards.iter().filter_map(|name| by_name.get(name).copied()).collect()
}

/// Drops the groups that have lost a shard, and makes new ones of all shards that have none.
pub fn cover(
    manifest: &mut Manifest,
    home: &PackedFolder,
    job: &Job,
    names: Names,
    run: u64,
) -> Result<()> {
    let Manifest { shards, parity_groups, parity, .. } = manifest;
    let mut bare: HashSet<&String> = shards.iter().map(|shard| &shard.name).collect();
    parity_groups.retain(|group| {
        group.files.len() == *parity && group.shards.iter().all(|name| bare.contains(name))
    });
    parity_groups.iter().flat_map(|group| &group.shards).for_each(|name| _ = bare.remove(name));
    let bare: Vec<&ShardEntry> =
        shards.iter().filter(|shard| *parity > 0 && bare.contains(&shard.name)).collect();
    if bare.is_empty() {
        return Ok(());
    }
    let groups: Vec<_> =
        bare.chunks(bare.len().div_ceil(bare.len().div_ceil(MAX_IN_GROUP))).collect();
    let folder = &home.folder;
    let drafts = &folder.0.join(names.scratch());
    let parity = *parity;
    let inputs = bare.iter().map(|own| hash_bytes(own.name.as_bytes())).fold(0, combine);
    let remote = job.remote(|| ParitySpec { home: home.spec.clone(), scratch: names.scratch() })?;
    let task = |number: usize| {
        let shards = groups[number];
        let paths = (0..parity).map(|at| names.parity(number * parity + at, run)).collect();
        match &remote {
            Some(remote) => remote.run(&(as_text(&shards), paths), shards.len() as u64),
            None => Group { folder, drafts, job, shards: shards.into() }.cover(paths),
        }
    };
    let stage = Stage::new("parity", "shards", groups.iter().map(|group| group.len() as u64));
    let stage = Stage { inputs, is_remote: remote.is_some(), ..stage };
    parity_groups.extend(job.run(stage, None, task)?.iter().map(|text| from_text(text)));
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub struct ParitySpec {
    home: LocationSpec,
    scratch: String,
}

/// A task has a group's shards, and the paths of its parity files.
impl TaskSpec for ParitySpec {
    const NAME: &'static str = "parity";
    type Task = (String, Vec<String>);
    type Output = String;

    fn prepare(self, _: &JobInputs) -> Result<Handler<Self::Task, Self::Output>> {
        let folder = self.home.open()?.folder;
        let drafts = folder.0.join(self.scratch);
        Ok(Box::new(move |(shards, paths), job| {
            let shards: Vec<ShardEntry> = from_text(&shards);
            let shards = shards.iter().collect();
            Group { folder: &folder, drafts: &drafts, job, shards }.cover(paths)
        }))
    }
}
