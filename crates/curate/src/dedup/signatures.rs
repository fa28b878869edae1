//! The first stage: each task writes the signatures of its samples to a scratch file.
//!
//! A file has the sketches, each after its length. For each band it then has the offsets at which
//! the keys' first byte changes, and the keys by that byte, each with its sample's number.

use std::ops::Range;

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, Result};
use feedline_io::{Address, Object};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::method::{Comparer, Prepared};
use super::settings::Settings;
use super::text::SKETCHED;
use super::{Signature, field};
use crate::job::{Job, own_file, unreadable};
use crate::remote::{Handler, JobInputs, TaskSpec};
use crate::samples::Skipped;

/// The values of a key's first byte.
pub const SLICES: usize = 256;
const FENCES: u64 = 4 * (SLICES as u64 + 1);
const ENTRY: u64 = 12;
const MAX_SKETCH: u64 = 4 * SKETCHED as u64;

#[derive(Default, Serialize, Deserialize)]
pub struct Signed {
    /// Each sample's number, where its sketch starts, and the sketch's hash.
    starts: Vec<(u32, u32, u32)>,
    skipped: Skipped,
}

/// Samples are numbered through all datasets that were added.
#[derive(Default)]
pub struct Signatures {
    files: Vec<Object>,
    pub index: SignatureIndex,
    pub skipped: Skipped,
}

/// `Signatures` without its files, which a task runner opens itself.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SignatureIndex {
    /// The number of samples in each file.
    counts: Vec<u64>,
    /// Each sample's file, where its sketch starts, and the sketch's hash.
    places: Vec<(u32, u32, u32)>,
    bands: u64,
}

fn write_band(entries: impl Iterator<Item = (u64, u32)> + Clone, into: &mut Vec<u8>) {
    let slice = |key: u64| (key >> 56) as usize;
    let mut starts = [0u32; SLICES + 1];
    entries.clone().for_each(|(key, _)| starts[slice(key) + 1] += 1);
    (0..SLICES).for_each(|at| starts[at + 1] += starts[at]);
    into.clear();
    into.extend(starts.iter().flat_map(|start| start.to_le_bytes()));
    into.resize((FENCES + ENTRY * u64::from(starts[SLICES])) as usize, 0);
    for (key, number) in entries {
        let entry = &mut into[(FENCES + ENTRY * u64::from(starts[slice(key)])) as usize..];
        entry[..8].copy_from_slice(&key.to_le_bytes());
        entry[8..12].copy_from_slice(&number.to_le_bytes());
        starts[slice(key)] += 1;
    }
}

/// The sketch that `bytes` begin with, if it has that hash.
fn sketch_in(bytes: &[u8], hash: u32) -> Option<&[u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    rest.get(..u16::from_le_bytes(*len).into()).filter(|own| hash_bytes(own) as u32 == hash)
}

/// Where the keys of `slices` lie in a band of `count` keys.
fn span_in(fences: &[u8], slices: &Range<usize>, count: u64) -> Option<Range<u64>> {
    let at =
        |slice| fences.as_chunks().0.get(slice).copied().map(u32::from_le_bytes).map(u64::from);
    let start = at(slices.start)?;
    let end = at(slices.end)?;
    (start <= end && end <= count).then(|| FENCES + ENTRY * start..FENCES + ENTRY * end)
}

fn damaged(file: &Object) -> Error {
    Error::Source(format!("{} is damaged; delete its folder, and run again", file.place()))
}

fn file_in(scratch: &Address, number: usize) -> Address {
    scratch.join(format!("{number}.signatures"))
}

/// Passes to `add` the file for the samples at `indices`, whose numbers start at `first`.
pub fn sign(
    job: &Job,
    (comparer, prepared): (&Comparer, &Prepared),
    first: u32,
    indices: &[u64],
    skips_bad: bool,
    mut add: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Signed> {
    let mut signed = Signed::default();
    let mut written = 0;
    let mut keys = Vec::with_capacity(indices.len() * comparer.bands());
    for &index in indices {
        job.advance(1)?;
        if let Some(Some(Signature { keys: own, sketch })) =
            signed.skipped.tolerate(comparer.sign(prepared, index), skips_bad)?
        {
            signed.starts.push((first + index as u32, written as u32, hash_bytes(&sketch) as u32));
            add(&(sketch.len() as u16).to_le_bytes()).and_then(|()| add(&sketch))?;
            written += 2 + sketch.len();
            keys.extend(own);
        }
    }
    let mut bytes = Vec::new();
    for band in 0..comparer.bands() {
        let own = keys.iter().skip(band).step_by(comparer.bands());
        write_band(own.zip(&signed.starts).map(|(&key, &(number, ..))| (key, number)), &mut bytes);
        add(&bytes)?;
    }
    Ok(signed)
}

impl Signatures {
    pub fn len(&self) -> usize {
        self.index.places.len()
    }

    /// Those that another machine has left in `scratch`.
    pub fn open(index: SignatureIndex, scratch: &Address) -> Result<Self> {
        let files = (0..index.counts.len()).map(|number| own_file(&file_in(scratch, number)));
        Ok(Self { files: files.collect::<Result<_>>()?, index, skipped: Skipped::default() })
    }

    /// Signs every sample of the source, or of the other dataset.
    pub fn add(
        &mut self,
        job: &Job,
        scratch: &Address,
        (comparer, prepared): (&Comparer, &Prepared),
        is_other: bool,
        skips_bad: bool,
    ) -> Result<()> {
        let first = self.index.places.len() as u32;
        let first_file = self.files.len();
        let dataset = &prepared.read;
        let settings = &comparer.settings;
        let remote =
            job.remote(|| SignSpec { settings: settings.clone(), is_other, first, skips_bad })?;
        let task = |task: usize, indices: &[u64]| {
            let sent =
                remote.as_ref().map(|remote| remote.run(&indices.into(), indices.len() as u64));
            let sent = sent.transpose()?;
            let mut file = file_in(scratch, first_file + task).upload(scratch)?;
            let signed = match sent {
                Some((signed, bytes)) => file.add(&bytes).map(|()| signed)?,
                None => sign(job, (comparer, prepared), first, indices, skips_bad, |bytes| {
                    file.add(bytes)
                })?,
            };
            file.finish().map(|()| signed)
        };
        let SignatureIndex { counts, places, bands } = &mut self.index;
        *bands = comparer.bands() as u64;
        places.resize(places.len() + dataset.len() as usize, (0, 0, 0));
        job.scan("hashing", dataset, task, |Signed { starts, skipped }| {
            for &(number, start, hash) in &starts {
                places[number as usize] = (counts.len() as u32, start, hash);
            }
            counts.push(starts.len() as u64);
            self.skipped.merge(skipped);
        })?;
        for number in first_file..counts.len() {
            self.files.push(own_file(&file_in(scratch, number))?);
        }
        Ok(())
    }

    /// Whether two samples have the same sketch, all but surely. Nothing is read.
    pub fn look_same(&self, a: u32, b: u32) -> bool {
        self.index.places[a as usize].2 == self.index.places[b as usize].2
    }

    pub fn sketch(&self, number: u32) -> Result<Vec<u8>> {
        let (file, start, hash) = self.index.places[number as usize];
        let file = &self.files[file as usize];
        let start = u64::from(start);
        let bytes = file
            .read(file.size.min(start)..file.size.min(start + 2 + MAX_SKETCH))
            .map_err(unreadable(file))?;
        sketch_in(&bytes, hash).map(Vec::from).ok_or_else(|| damaged(file))
    }

    /// The keys of `band` whose first byte is in `slices`, each with its sample's number.
    pub fn keys(&self, band: usize, slices: Range<usize>) -> Result<Vec<(u64, u32)>> {
        let mut ranges = Vec::new();
        for (file, count) in self.files.iter().zip(&self.index.counts) {
            let from_end = (self.index.bands - band as u64) * (FENCES + ENTRY * count);
            let start = file.size.checked_sub(from_end).ok_or_else(|| damaged(file))?;
            let fences = file.read(start..start + FENCES).map_err(unreadable(file))?;
            let span = span_in(&fences, &slices, *count).ok_or_else(|| damaged(file))?;
            ranges.push(start + span.start..start + span.end);
        }
        let mut keys = Vec::with_capacity(
            ranges.iter().map(|own| (own.end - own.start) / ENTRY).sum::<u64>() as usize,
        );
        for (file, range) in self.files.iter().zip(ranges) {
            let bytes = file.read(range).map_err(unreadable(file))?;
            for &[key @ .., a, b, c, d] in bytes.as_chunks::<{ ENTRY as usize }>().0 {
                let number = u32::from_le_bytes([a, b, c, d]);
                if number as usize >= self.index.places.len() {
                    return Err(damaged(file));
                }
                keys.push((u64::from_le_bytes(key), number));
            }
        }
        Ok(keys)
    }
}

/// The signatures come back with the result, so the task runners need not see the scratch folder.
#[derive(Serialize, Deserialize)]
pub struct SignSpec {
    settings: Settings,
    /// Whether it is for the dataset that the source is compared against.
    is_other: bool,
    /// The number of the dataset's first sample.
    first: u32,
    skips_bad: bool,
}

impl TaskSpec for SignSpec {
    const NAME: &'static str = "sign";
    type Task = Vec<u64>;
    type Output = (Signed, ByteBuf);

    fn prepare(self, inputs: &JobInputs) -> Result<Handler<Self::Task, Self::Output>> {
        let comparer = Comparer::with(self.settings, inputs.converter.clone());
        let mut dataset = inputs.dataset(0)?.clone();
        if self.is_other {
            dataset = field::align(&dataset, inputs.dataset(1)?, &comparer.settings)?;
        }
        let prepared = comparer.prepare(&dataset)?;
        Ok(Box::new(move |indices, job| {
            let _pins = prepared.read.storage().pin_each(indices.iter().copied());
            let mut file = Vec::new();
            let signed =
                sign(job, (&comparer, &prepared), self.first, &indices, self.skips_bad, |bytes| {
                    file.extend_from_slice(bytes);
                    Ok(())
                })?;
            Ok((signed, file.into()))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_sketches_and_fences_are_refused() {
        let stored = b"\x02\0abc";
        let hash = hash_bytes(b"ab") as u32;
        assert_eq!(sketch_in(stored, hash), Some(&b"ab"[..]));
        for damaged in [&stored[..1], &stored[..3], b"\x02\0ac", b"\xff\xffab"] {
            assert_eq!(sketch_in(damaged, hash), None);
        }
        let mut band = Vec::new();
        write_band([(0, 0), (u64::MAX, 1)].into_iter(), &mut band);
        assert_eq!(span_in(&band, &(1..SLICES), 2), Some(FENCES + ENTRY..FENCES + 2 * ENTRY));
        band[4] = 3;
        assert_eq!([0..1, 1..2].map(|slices| span_in(&band, &slices, 2)), [None, None]);
    }
}
