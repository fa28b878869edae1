//! The index file of a segment, which lists its records. One process appends to it, and any may
//! read it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};

use super::record::checksum;

pub const ENTRY_LEN: u64 = size_of::<IndexEntry>() as u64;
const MAGIC: &[u8] = b"feedline segment index 1\n";
const ENTRIES_PER_READ: usize = 4096;

/// Locates one record, and is appended only once that is complete. A length of 0 seals the segment.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct IndexEntry {
    pub id: u64,
    pub stamp: u64,
    pub time: u64,
    pub offset: u64,
    pub len: u64,
    checksum: u64,
}

impl IndexEntry {
    pub fn new([id, stamp, time, offset, len]: [u64; 5]) -> Self {
        let entry = Self { id, stamp, time, offset, len, checksum: 0 };
        Self { checksum: entry.sum(), ..entry }
    }

    /// The entry that marks a segment as full.
    pub fn seal() -> Self {
        Self::new([0; 5])
    }

    fn sum(&self) -> u64 {
        checksum(&bytes_of(self)[..size_of::<[u64; 5]>()]).into()
    }

    /// Appends it, overwriting any torn entry at the end.
    pub fn append_to(&self, file: &File) -> io::Result<()> {
        file.write_all_at(bytes_of(self), file.metadata()?.len() / ENTRY_LEN * ENTRY_LEN)
    }
}

fn header() -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.resize(ENTRY_LEN as usize, 0);
    bytes
}

pub fn begin(file: &File) -> io::Result<()> {
    file.write_all_at(&header(), 0)
}

/// Reads an index incrementally.
#[derive(Clone, Copy, Default)]
pub struct IndexReader {
    read: u64,
    /// Whether nothing more will be appended, because the segment is full or the file is invalid.
    pub is_sealed: bool,
}

impl IndexReader {
    /// Whether the file has a valid header, and may be appended to.
    pub fn is_open(&self) -> bool {
        self.read > 0 && !self.is_sealed
    }

    /// Appends the new entries to `entries`, and returns the number of damaged ones.
    pub fn read_new(&mut self, file: &File, entries: &mut Vec<IndexEntry>) -> u64 {
        let mut damaged = 0;
        let mut doubtful = 0;
        let mut at = self.read;
        let mut bytes = vec![0; 4 * ENTRY_LEN as usize];
        while !self.is_sealed {
            let count = file.read_at(&mut bytes, at).unwrap_or(0);
            for raw in bytes[..count].chunks_exact(ENTRY_LEN as usize) {
                let entry: IndexEntry = pod_read_unaligned(raw);
                at += ENTRY_LEN;
                if at == ENTRY_LEN {
                    if raw != header() {
                        self.is_sealed = true;
                        return 1;
                    }
                } else if entry.checksum != entry.sum() {
                    // Over a network, the last entry may not have arrived in full yet.
                    doubtful += 1;
                    continue;
                } else if entry.len == 0 {
                    self.is_sealed = true;
                } else {
                    entries.push(entry);
                }
                self.read = at;
                damaged += std::mem::take(&mut doubtful);
            }
            if count < bytes.len() {
                break;
            }
            bytes.resize(ENTRIES_PER_READ * ENTRY_LEN as usize, 0);
        }
        damaged
    }
}
