//! Reed-Solomon parity over groups of shards.
//!
//! A shard counts as its files and its index joined, padded with zeros to the group's longest.
//! Each stripe of those is coded by itself.

use std::collections::{HashMap, HashSet};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Result};
use feedline_io::packed::{FileEntry, Folder, Manifest, ParityGroup, ShardEntry};
use feedline_io::{Address, Object, Upload};
use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use xxhash_rust::xxh3::Xxh3;

use super::draft::{Draft, as_text, from_text};
use super::errands::Coding;
use crate::job::{Job, Stage, unreadable};

const MAX_IN_GROUP: usize = 16;
const STRIPE: u64 = 1 << 20;
/// The code works on so many bytes at a time.
const WORD: u64 = 64;

/// Files as one stream. It fails at the end of one that is not as the manifest says.
pub struct Joined<'a> {
    folder: &'a Folder,
    files: std::vec::IntoIter<&'a FileEntry>,
    open: Option<(&'a FileEntry, Object, u64, Xxh3)>,
}

impl<'a> Joined<'a> {
    pub fn new(folder: &'a Folder, files: impl IntoIterator<Item = &'a FileEntry>) -> Self {
        Self { folder, files: Vec::from_iter(files).into_iter(), open: None }
    }

    fn damaged(&self, file: &FileEntry, how: &str) -> Error {
        Error::BadData(format!("{} {how}", self.folder.0.join(&file.path).place()))
    }

    /// Up to `most` bytes. None are left if it is empty.
    pub fn next(&mut self, most: u64) -> Result<impl AsRef<[u8]> + use<>> {
        if self.open.is_none()
            && let Some(file) = self.files.next()
        {
            self.open = match self.folder.0.join(&file.path).object(String::new())? {
                Some(object) if object.size == file.bytes => Some((file, object, 0, Xxh3::new())),
                Some(Object { size, .. }) => {
                    return Err(self.damaged(
                        file,
                        &format!("has {size} bytes, and should have {}", file.bytes),
                    ));
                }
                None => return Err(self.damaged(file, "is missing")),
            };
        }
        let Some((file, object, at, hasher)) = &mut self.open else {
            return Ok(Default::default());
        };
        let bytes = object.read(*at..file.bytes.min(*at + most)).map_err(unreadable(object))?;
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

    /// Writes its parity to `paths`, and gives its entry as text.
    pub fn cover(&self, paths: Vec<String>) -> Result<String> {
        let files = self
            .encode(&paths)?
            .into_iter()
            .zip(paths)
            .map(|(file, path)| FileEntry::finishing(path, file));
        let shards = self.shards.iter().map(|shard| shard.name.clone()).collect();
        let made = ParityGroup { shards, files: files.collect::<Result<_>>()? };
        self.job.step(made.shards.len() as u64).map(|()| as_text(&made))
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
            self.job.step(0)?;
            encoder.reset(shards.len(), files.len(), len).map_err(coding)?;
            for shard in &mut shards {
                shard.stripe(len, &mut stripe)?;
                encoder.add_original_shard(&stripe).map_err(coding)?;
            }
            let coded = encoder.encode().map_err(coding)?;
            files
                .iter_mut()
                .zip(coded.recovery_iter())
                .try_for_each(|(file, stripe)| file.add(stripe))?;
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
        let mut shards: Vec<_> = whole
            .iter()
            .map(|&at| (at, Joined::new(self.folder, self.shards[at].all_files())))
            .collect();
        let mut spares: Vec<_> =
            spare.iter().map(|&at| (at, Joined::new(self.folder, [&parity[at]]))).collect();
        // Each lost file, with its shard and where it starts in that.
        let mut outputs = Vec::new();
        for &at in &gone {
            let mut start = 0;
            for file in self.shards[at].all_files() {
                outputs.extend(
                    is_lost(file)
                        .then(|| self.upload(&file.path))
                        .transpose()?
                        .map(|to| (at, start, file, to)),
                );
                start += file.bytes;
            }
        }
        let mut decoder = ReedSolomonDecoder::new(self.shards.len(), parity.len(), WORD as usize)
            .map_err(coding)?;
        let mut stripe = Vec::new();
        let mut offset = 0;
        for len in self.stripes() {
            self.job.step(0)?;
            decoder.reset(self.shards.len(), parity.len(), len).map_err(coding)?;
            for (at, shard) in &mut shards {
                shard
                    .stripe(len, &mut stripe)
                    .and_then(|()| decoder.add_original_shard(*at, &stripe).map_err(coding))?;
            }
            for (at, spare) in &mut spares {
                spare
                    .stripe(len, &mut stripe)
                    .and_then(|()| decoder.add_recovery_shard(*at, &stripe).map_err(coding))?;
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
pub fn cover(draft: &mut Draft<'_>) -> Result<()> {
    let Manifest { shards, parity_groups, parity, .. } = &mut draft.manifest;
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
    let folder = &draft.home.folder;
    let drafts = &draft.scratch;
    let job = &draft.job;
    let names = draft.names;
    let parity = *parity;
    let run = draft.run;
    let inputs = bare.iter().map(|own| hash_bytes(own.name.as_bytes())).fold(0, combine);
    let courier =
        job.courier(|| Coding { home: draft.home.whereabouts.clone(), scratch: names.scratch() })?;
    let task = |number: usize| {
        let shards = groups[number];
        let paths = (0..parity).map(|at| names.parity(number * parity + at, run)).collect();
        match &courier {
            Some(courier) => courier.run(&(as_text(&shards), paths), shards.len() as u64),
            None => Group { folder, drafts, job, shards: shards.into() }.cover(paths),
        }
    };
    let stage = Stage::new("parity", "shards", groups.iter().map(|group| group.len() as u64));
    let stage = Stage { inputs, is_sent_out: courier.is_some(), ..stage };
    parity_groups.extend(job.run(stage, None, task)?.iter().map(|text| from_text(text)));
    Ok(())
}
