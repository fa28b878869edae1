//! Bytes in pages that each end in a checksum, so that any small range of a large file can be checked.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use feedline_core::seed::{combine, hash_bytes};

const PAGE: usize = 1024;
const CONTENTS: usize = PAGE - 4;

fn checksum(number: u64, contents: &[u8]) -> [u8; 4] {
    (combine(hash_bytes(contents), number) as u32).to_le_bytes()
}

pub struct PageWriter<'a> {
    file: &'a mut (dyn Write + Send),
    page: Vec<u8>,
    number: u64,
}

impl<'a> PageWriter<'a> {
    pub fn new(file: &'a mut (dyn Write + Send)) -> Self {
        Self { file, page: Vec::with_capacity(PAGE), number: 0 }
    }

    pub fn add(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while let Some(fitting) = bytes.split_off(..CONTENTS - self.page.len()) {
            self.page.extend_from_slice(fitting);
            self.page.extend(checksum(self.number, &self.page));
            self.file.write_all(&self.page)?;
            self.page.clear();
            self.number += 1;
        }
        self.page.extend_from_slice(bytes);
        Ok(())
    }

    /// Fills the last page with zeros.
    pub fn finish(mut self) -> io::Result<()> {
        self.add(&[0; CONTENTS][self.page.len()..])
    }
}

/// `len` of the bytes that were added, from `start` on. Damage is `InvalidData`.
pub fn read(file: &File, start: u64, len: usize) -> io::Result<Vec<u8>> {
    let first = start / CONTENTS as u64;
    let skipped = (start % CONTENTS as u64) as usize;
    let mut bytes = vec![0; (skipped + len).div_ceil(CONTENTS) * PAGE];
    file.read_exact_at(&mut bytes, first * PAGE as u64)?;
    for at in 0..bytes.len() / PAGE {
        let (contents, sum) = bytes[at * PAGE..][..PAGE].split_at(CONTENTS);
        if sum != checksum(first + at as u64, contents) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "they are damaged"));
        }
        bytes.copy_within(at * PAGE..at * PAGE + CONTENTS, at * CONTENTS);
    }
    bytes.truncate(skipped + len);
    bytes.drain(..skipped);
    Ok(bytes)
}
