//! A gzip or zstd file whose blocks can be decompressed independently. Other readers see a normal
//! one.

use std::io::{Read, Write};

use feedline_core::{Fault, Result};
use feedline_format_core::compression::take_exact;
use feedline_store::file::stream_fault;
use feedline_store::write_error;
use flate2::Crc;
use flate2::bufread::DeflateDecoder;
use flate2::write::DeflateEncoder;

use crate::Compression;

const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// Deflate's last block, with nothing in it.
const LAST_BLOCK: [u8; 2] = [3, 0];

/// Python's tarfile reads only the first member of a gzip stream, so all blocks share one.
pub enum Framer {
    Gzip(Crc),
    Zstd(zstd::bulk::Compressor<'static>),
}

impl Framer {
    pub fn new(compression: Compression) -> Result<Self> {
        Ok(match compression {
            Compression::Gzip => Self::Gzip(Crc::new()),
            _ => Self::Zstd(zstd::bulk::Compressor::new(0).map_err(write_error)?),
        })
    }

    /// What comes before the first block.
    pub fn start(&self) -> &'static [u8] {
        if matches!(self, Self::Gzip(_)) { &GZIP_HEADER } else { &[] }
    }

    pub fn compress(&mut self, block: &[u8]) -> Result<Vec<u8>> {
        let compressed = match self {
            Self::Gzip(crc) => {
                crc.update(block);
                let mut encoder = DeflateEncoder::new(Vec::new(), Default::default());
                let flushed = encoder.write_all(block).and_then(|()| encoder.flush());
                flushed.map(|()| std::mem::take(encoder.get_mut()))
            }
            Self::Zstd(compressor) => compressor.compress(block),
        };
        compressed.map_err(write_error)
    }

    /// What comes after the last block.
    pub fn end(&self) -> Vec<u8> {
        match self {
            Self::Gzip(crc) => {
                [&LAST_BLOCK[..], &crc.sum().to_le_bytes(), &crc.amount().to_le_bytes()].concat()
            }
            Self::Zstd(_) => Vec::new(),
        }
    }
}

/// The `len` bytes of one block.
pub fn decompress(compression: Compression, compressed: &[u8], len: u64) -> Result<Vec<u8>, Fault> {
    match compression {
        Compression::Gzip => {
            take_exact(&mut DeflateDecoder::new(compressed.chain(&LAST_BLOCK[..])), 0, len)
        }
        _ => take_exact(&mut zstd::Decoder::with_buffer(compressed).map_err(stream_fault)?, 0, len),
    }
}
