//! The second stage: each task sorts a part of one band, and writes the pairs that share a bucket.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ffi::OsString;
use std::path::Path;

use feedline_core::Result;
use feedline_io::{Address, Object, Stores};
use serde::{Deserialize, Serialize};

use super::method::Comparer;
use super::settings::Settings;
use super::signatures::{SLICES, SignatureIndex, Signatures};
use crate::job::{Job, Stage, own_file, unreadable};
use crate::remote::{Handler, JobInputs, TaskSpec};

/// All pairs of a bucket this small are passed on as they are.
const SMALL_BUCKET: usize = 4;
/// In a larger one, a sample is compared with at most this many others.
const MAX_COMPARED: usize = 64;
/// What a task takes for each key: the key with its number, and its pairs.
const KEY_BYTES: u64 = 32;

pub struct Matching<'a> {
    pub comparer: &'a Comparer,
    pub signatures: &'a Signatures,
    /// If it is there, only the samples before this number are matched, and only with later ones.
    pub boundary: Option<u32>,
}

/// A sample that is like none before it in its bucket.
struct Leader {
    key: u64,
    number: u32,
}

/// A sample's number and an earlier one's, as one number that sorts by the first.
fn pair(later: u32, earlier: u32) -> u64 {
    u64::from(later) << 32 | u64::from(earlier)
}

fn file_in(scratch: &Address, task: usize) -> Address {
    scratch.join(format!("{task}.pairs"))
}

/// Into how many parts a band is cut, so that the tasks at work fit `memory`.
pub fn parts(samples: u64, threads: usize, memory: u64) -> usize {
    ((samples * KEY_BYTES * threads as u64).div_ceil(memory.max(1)).next_power_of_two() as usize)
        .min(SLICES)
}

impl Matching<'_> {
    pub fn sketch(&self, number: u32) -> Result<Vec<u8>> {
        self.signatures.sketch(number).map(|stored| self.comparer.ready(stored))
    }

    fn may_lead(&self, number: u32) -> bool {
        self.boundary.is_none_or(|boundary| number < boundary)
    }

    fn may_follow(&self, number: u32) -> bool {
        self.boundary.is_none_or(|boundary| number >= boundary)
    }

    /// `bucket` is in the order of the samples. In a large one, each reads few sketches.
    fn link(&self, bucket: &[(u64, u32)], pairs: &mut Vec<u64>) -> Result<()> {
        if bucket.len() <= SMALL_BUCKET {
            for (at, &(key, number)) in
                bucket.iter().enumerate().filter(|(_, own)| self.may_follow(own.1))
            {
                let near = bucket[..at]
                    .iter()
                    .filter(|other| self.comparer.are_near(key, other.0) && self.may_lead(other.1));
                pairs.extend(near.map(|other| pair(number, other.1)));
            }
            return Ok(());
        }
        // The sketches of the latest leaders are cached, each in the slot of its place among them.
        let mut leaders = Vec::<Leader>::new();
        let mut cache = vec![None::<(u32, Vec<u8>)>; MAX_COMPARED];
        'samples: for &(key, number) in bucket {
            let latest_first = leaders.iter().enumerate().rev();
            let near = latest_first.filter(|(_, leader)| self.comparer.are_near(key, leader.key));
            let mut own = None;
            for (at, leader) in near.take(MAX_COMPARED) {
                let mut is_alike = || -> Result<bool> {
                    let own = match &own {
                        Some(own) => own,
                        None => own.insert(self.sketch(number)?),
                    };
                    let (_, theirs) = match &mut cache[at % MAX_COMPARED] {
                        Some(cached) if cached.0 == leader.number => cached,
                        slot => slot.insert((leader.number, self.sketch(leader.number)?)),
                    };
                    Ok(self.comparer.similarity(own, theirs).is_some())
                };
                // Each sample of the other dataset must lead, or what is like only it would be missed.
                if self.signatures.look_same(number, leader.number)
                    || self.may_follow(number) && is_alike()?
                {
                    pairs.extend(self.may_follow(number).then(|| pair(number, leader.number)));
                    continue 'samples;
                }
            }
            leaders.extend(self.may_lead(number).then_some(Leader { key, number }));
        }
        Ok(())
    }

    /// Does one of the tasks, and returns whether it has found any pair.
    pub fn pair(&self, job: &Job, scratch: &Address, parts: usize, task: usize) -> Result<bool> {
        let band = task / parts;
        let first = task % parts * SLICES / parts;
        let mut keys = self.signatures.keys(band, first..first + SLICES / parts)?;
        let mut pairs = Vec::new();
        keys.sort_unstable_by_key(|&(key, _)| key);
        for bucket in keys
            .chunk_by_mut(|a, b| self.comparer.share_bucket(band, a.0, b.0))
            .filter(|own| own.len() > 1)
        {
            bucket.sort_unstable_by_key(|&(_, number)| number);
            job.advance(0).and_then(|()| self.link(bucket, &mut pairs))?;
        }
        pairs.sort_unstable();
        if !pairs.is_empty() {
            let mut file = file_in(scratch, task).upload(scratch)?;
            file.add(bytemuck::cast_slice(&pairs)).and_then(|()| file.finish())?;
        }
        job.advance(1).map(|()| !pairs.is_empty())
    }

    /// Returns the files of pairs, each of which is sorted.
    pub fn run(&self, job: &Job, scratch: &Address, parts: usize) -> Result<Vec<Object>> {
        let mut remote = None;
        if let Some((executor, path)) = job.cluster.0.as_ref().zip(scratch.local()) {
            match executor.blind_to(path)? {
                Some(problem) => executor.warn(&format!(
                    "{problem}, so the hashes are matched on this machine; a scratch folder that \
                     all nodes share avoids that"
                )),
                None => {
                    remote = job.remote(|| MatchSpec {
                        settings: self.comparer.settings.clone(),
                        scratch: path.into(),
                        index: self.signatures.index.clone(),
                        boundary: self.boundary,
                        parts,
                    })?;
                }
            }
        }
        let task = |task: usize| match &remote {
            Some(remote) => remote.run(&task, 1),
            None => self.pair(job, scratch, parts, task),
        };
        let stage = Stage::new("matching", "parts", vec![1; self.comparer.bands() * parts]);
        let stage = Stage { is_remote: remote.is_some(), ..stage };
        let written = job.run(stage, None, task)?.into_iter().enumerate().filter(|&(_, any)| any);
        written.map(|(task, _)| own_file(&file_in(scratch, task))).collect()
    }
}

/// Passes to `visit` each sample that has candidates, with those, both in rising order.
pub fn merge(
    files: &[Object],
    memory: u64,
    mut visit: impl FnMut(u32, &[u32]) -> Result<()>,
) -> Result<()> {
    let piece = (memory / files.len().max(1) as u64).clamp(1 << 12, 1 << 18) / 8 * 8;
    let mut readers: Vec<(u64, std::vec::IntoIter<u64>)> =
        files.iter().map(|_| Default::default()).collect();
    let mut next = |at: usize| -> Result<Option<Reverse<(u64, usize)>>> {
        let file = &files[at];
        let (offset, pairs) = &mut readers[at];
        if pairs.as_slice().is_empty() {
            let bytes =
                file.read(*offset..file.size.min(*offset + piece)).map_err(unreadable(file))?;
            *offset += bytes.len() as u64;
            *pairs = bytemuck::pod_collect_to_vec(&bytes).into_iter();
        }
        Ok(pairs.next().map(|pair| Reverse((pair, at))))
    };
    let mut heads: BinaryHeap<_> =
        (0..files.len()).filter_map(|at| next(at).transpose()).collect::<Result<_>>()?;
    let mut candidates = Vec::new();
    while let Some(Reverse((pair, at))) = heads.pop() {
        heads.extend(next(at)?);
        candidates.extend(Some(pair as u32).filter(|own| candidates.last() != Some(own)));
        if heads.peek().is_none_or(|Reverse((following, _))| following >> 32 != pair >> 32) {
            visit((pair >> 32) as u32, &candidates)?;
            candidates.clear();
        }
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub struct MatchSpec {
    settings: Settings,
    scratch: OsString,
    index: SignatureIndex,
    boundary: Option<u32>,
    parts: usize,
}

impl TaskSpec for MatchSpec {
    const NAME: &'static str = "match";
    type Task = usize;
    type Output = bool;

    fn prepare(self, inputs: &JobInputs) -> Result<Handler<Self::Task, Self::Output>> {
        let Self { settings, scratch, index, boundary, parts } = self;
        let scratch = Stores::default().address(Path::new(&scratch))?;
        let comparer = Comparer::with(settings, inputs.converter.clone());
        let signatures = Signatures::open(index, &scratch)?;
        Ok(Box::new(move |task, job| {
            let matching = Matching { comparer: &comparer, signatures: &signatures, boundary };
            matching.pair(job, &scratch, parts, task)
        }))
    }
}
