//! TFRecord's framing: a length, its checksum, the data and its checksum.
//!
//! Detecting a compression needs it too, since a record's length may look like any magic bytes.

use crc_fast::CrcAlgorithm;
use feedline_core::Fault;

pub const HEADER: usize = 12;
pub const FOOTER: usize = 4;

pub fn tfrecord_checksum(parts: &[&[u8]]) -> [u8; 4] {
    let mut crc = crc_fast::Digest::new(CrcAlgorithm::Crc32Iscsi);
    parts.iter().for_each(|part| crc.update(part));
    (crc.finalize() as u32).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// Whether `head` starts with a length and its checksum.
pub fn is_tfrecord(head: &[u8]) -> bool {
    head.get(8..HEADER).is_some_and(|sum| sum == tfrecord_checksum(&[&head[..8]]))
}

/// The data of a whole record.
pub fn tfrecord_data(record: &[u8]) -> Result<&[u8], Fault> {
    match record.get(HEADER..).and_then(<[u8]>::split_last_chunk::<FOOTER>) {
        Some((data, sum)) if is_tfrecord(record) && *sum == tfrecord_checksum(&[data]) => Ok(data),
        _ => Err(Fault::bad_data("it is damaged: its checksum is wrong")),
    }
}
