//! The sections of a shard's index file, against which its manifest entry is checked too.

/// Its last byte is the version of the layout.
pub const MAGIC: &[u8] = b"feedline shard index \x01";
pub const HASHES: usize = 0;
pub const MEASURES: usize = 1;
pub const KEYS: usize = 2;
/// A `FileMap` follows for each column group.
pub const FIRST_MAP: usize = 3;
