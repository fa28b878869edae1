//! The file beside a segment that lists its records. One process appends to it, and any may read.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};

use super::record::checksum;

pub const LINE: u64 = size_of::<Line>() as u64;
const MARK: &[u8] = b"feedline segment index 1\n";
const LINES_AT_ONCE: usize = 4096;

/// One record. It is added only once the record is whole. A length of 0 seals the segment.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Line {
    pub id: u64,
    pub stamp: u64,
    pub time: u64,
    pub offset: u64,
    pub len: u64,
    checksum: u64,
}

impl Line {
    pub fn new([id, stamp, time, offset, len]: [u64; 5]) -> Self {
        let line = Self { id, stamp, time, offset, len, checksum: 0 };
        Self { checksum: line.sum(), ..line }
    }

    fn sum(&self) -> u64 {
        checksum(&bytes_of(self)[..size_of::<[u64; 5]>()]).into()
    }

    /// It replaces any torn line at the end.
    pub fn append_to(&self, file: &File) -> io::Result<()> {
        file.write_all_at(bytes_of(self), file.metadata()?.len() / LINE * LINE)
    }
}

fn first_line() -> Vec<u8> {
    let mut line = MARK.to_vec();
    line.resize(LINE as usize, 0);
    line
}

pub fn begin(file: &File) -> io::Result<()> {
    file.write_all_at(&first_line(), 0)
}

/// How far an index has been read.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    read: u64,
    /// Whether nothing will be added: the segment is full, or the file is of no use.
    pub is_sealed: bool,
}

impl Progress {
    /// Whether the file has shown its mark, and may be added to.
    pub fn is_open(&self) -> bool {
        self.read > 0 && !self.is_sealed
    }

    /// Adds the new lines to `lines`, and counts the damaged ones.
    pub fn read_on(&mut self, file: &File, lines: &mut Vec<Line>) -> u64 {
        let (mut damaged, mut doubtful, mut at) = (0, 0, self.read);
        let mut bytes = vec![0; 4 * LINE as usize];
        while !self.is_sealed {
            let count = file.read_at(&mut bytes, at).unwrap_or(0);
            for raw in bytes[..count].chunks_exact(LINE as usize) {
                let line: Line = pod_read_unaligned(raw);
                at += LINE;
                if at == LINE && raw != first_line() {
                    self.is_sealed = true;
                    return 1;
                } else if at > LINE && line.checksum != line.sum() {
                    // A last line may still be on its way, over a network.
                    doubtful += 1;
                    continue;
                }
                (self.read, damaged) = (at, damaged + std::mem::take(&mut doubtful));
                self.is_sealed |= at > LINE && line.len == 0;
                lines.extend(Some(line).filter(|line| at > LINE && line.len > 0));
            }
            if count < bytes.len() {
                break;
            }
            bytes.resize(LINES_AT_ONCE * LINE as usize, 0);
        }
        damaged
    }
}
