//! The key directory, which maps a key's hash to its sample's number with two small reads.
//!
//! After the magic bytes comes a table with the start, the end and the hash of each bucket's
//! entries, and then the entries, sorted by hash.

use bytes::Bytes;
use feedline_core::seed::hash_bytes;
use feedline_core::{Fault, Result};
use feedline_store::{Object, Upload};

/// Its last byte is the version of the layout.
const MAGIC: &[u8] = b"feedline key directory \x01";
const BUCKET: u64 = 256;
const TABLE_ROW: u64 = 32;
const ENTRY: u64 = 16;

fn buckets(samples: u64) -> u64 {
    samples.div_ceil(BUCKET).max(1)
}

fn bucket_of(hash: u64, samples: u64) -> u64 {
    ((u128::from(hash) * u128::from(buckets(samples))) >> 64) as u64
}

fn to_bytes(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    numbers.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

/// `hashes` are those of all keys, in the dataset's order.
pub fn write(hashes: impl Iterator<Item = u64>, file: &mut Upload) -> Result<()> {
    let mut entries: Vec<[u64; 2]> = hashes.zip(0..).map(Into::into).collect();
    entries.sort_unstable();
    let samples = entries.len() as u64;
    let start = |bucket| entries.partition_point(|entry| bucket_of(entry[0], samples) < bucket);
    file.add(MAGIC)?;
    for bucket in 0..buckets(samples) {
        let end = start(bucket + 1);
        let start = start(bucket);
        let hash = hash_bytes(&to_bytes(entries[start..end].concat()));
        let row = to_bytes([start as u64, end as u64, hash]);
        file.add(&row).and_then(|()| file.add(&to_bytes([hash_bytes(&row)])))?;
    }
    entries.chunks(4096).try_for_each(|chunk| file.add(&to_bytes(chunk.concat())))
}

/// The samples whose keys have `hash`.
pub fn find(directory: &Object, samples: u64, hash: u64) -> Result<Vec<u64>, Fault> {
    let row_start = |bucket| MAGIC.len() as u64 + TABLE_ROW * bucket;
    let bucket = bucket_of(hash, samples);
    let row = |bytes: Bytes| match to_words(&bytes)[..] {
        [start, end, sum, row_hash] if row_hash == hash_bytes(&bytes[..24]) => {
            Some((start, end, sum))
        }
        _ => None,
    };
    let (start, end, sum) =
        directory.read_verified(row_start(bucket)..row_start(bucket + 1), row)?;
    let at = |entry| row_start(buckets(samples)) + ENTRY * entry;
    let entries = directory.read_verified(at(start)..at(end), |bytes| {
        (hash_bytes(&bytes) == sum).then(|| to_words(&bytes))
    })?;
    Ok(entries.chunks(2).filter(|entry| entry[0] == hash).map(|entry| entry[1]).collect())
}
