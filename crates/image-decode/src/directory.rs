//! Reads a TIFF image file directory (IFD) in place. EXIF uses the same structure.

/// The tags of one image.
#[derive(Clone, Copy)]
pub struct Directory<'a> {
    file: &'a [u8],
    entries: &'a [u8],
    /// The bytes after the entries.
    rest: &'a [u8],
    pub is_big_endian: bool,
    /// The size of an offset or a count: 4 bytes, or 8 in a BigTIFF.
    word: usize,
}

impl<'a> Directory<'a> {
    pub fn first(file: &'a [u8]) -> Option<Self> {
        let (is_big_endian, word) = match file.first_chunk()? {
            b"II*\0" => (false, 4),
            b"MM\0*" => (true, 4),
            b"II+\0" => (false, 8),
            b"MM\0+" => (true, 8),
            _ => return None,
        };
        let empty = Self { file, entries: &[], rest: &[], is_big_endian, word };
        empty.pointed_to(file.get(word..)?)
    }

    /// The directory of the next page.
    pub fn next(self) -> Option<Self> {
        self.pointed_to(self.rest)
    }

    fn pointed_to(self, pointer: &[u8]) -> Option<Self> {
        let offset = self.size(pointer.get(..self.word)?).filter(|&offset| offset > 0)?;
        let mut rest = self.file.get(offset..)?;
        let count = self.size(rest.split_off(..if self.word == 4 { 2 } else { 8 })?)?;
        let entries =
            rest.split_off(..count.saturating_mul(self.entry_length()).min(rest.len()))?;
        Some(Self { entries, rest, ..self })
    }

    /// The values of `tag`, as they are stored.
    pub fn bytes(self, tag: u16) -> Option<&'a [u8]> {
        Some(self.entry(tag)?.1)
    }

    /// The values of `tag`, if they are integers.
    pub fn integers(self, tag: u16) -> Option<impl Iterator<Item = u64>> {
        let (kind @ (1 | 3 | 4 | 8 | 9 | 13 | 16..=18), values) = self.entry(tag)? else {
            return None;
        };
        Some(values.chunks_exact(value_size(kind)?).map(move |value| self.number(value)))
    }

    pub fn integer(self, tag: u16) -> Option<u64> {
        self.integers(tag)?.next()
    }

    /// The values of `tag` if they are rationals, and otherwise nothing.
    pub fn rationals(self, tag: u16) -> impl Iterator<Item = f64> {
        let values = self.entry(tag).filter(|(kind, _)| *kind == 5).unwrap_or_default().1;
        let part = move |bytes| self.number(bytes) as f64;
        values.as_chunks::<8>().0.iter().map(move |value| part(&value[..4]) / part(&value[4..]))
    }

    /// An entry is a tag, a type, a count, and the values or else their offset.
    fn entry(self, tag: u16) -> Option<(u64, &'a [u8])> {
        let mut entries = self.entries.chunks_exact(self.entry_length());
        let entry = entries.find(|entry| self.number(&entry[..2]) == u64::from(tag))?;
        let kind = self.number(&entry[2..4]);
        let (count, inline) = entry[4..].split_at(self.word);
        let length = self.size(count)?.checked_mul(value_size(kind)?)?;
        let values =
            if length <= self.word { inline } else { self.file.get(self.size(inline)?..)? };
        Some((kind, values.get(..length)?))
    }

    fn entry_length(self) -> usize {
        4 + 2 * self.word
    }

    fn size(self, bytes: &[u8]) -> Option<usize> {
        self.number(bytes).try_into().ok()
    }

    fn number(self, bytes: &[u8]) -> u64 {
        let append = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        if self.is_big_endian {
            bytes.iter().fold(0, append)
        } else {
            bytes.iter().rfold(0, append)
        }
    }
}

fn value_size(kind: u64) -> Option<usize> {
    match kind {
        1 | 2 | 6 | 7 => Some(1),
        3 | 8 => Some(2),
        4 | 9 | 11 | 13 => Some(4),
        5 | 10 | 12 | 16..=18 => Some(8),
        _ => None,
    }
}
