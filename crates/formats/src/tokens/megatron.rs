//! The .idx file that Megatron writes beside its tokens.

use feedline_core::{DType, Fault};

pub const MAGIC: &[u8] = b"MMIDIDX\0\0";

pub struct Index {
    pub dtype: DType,
    /// The token offset of each document, followed by the total.
    pub starts: Vec<u64>,
}

fn take<'a, const N: usize>(rest: &mut &'a [u8], count: u64) -> Result<&'a [[u8; N]], Fault> {
    let part = (count as usize).checked_mul(N).and_then(|len| rest.split_off(..len));
    part.map(|part| part.as_chunks().0).ok_or_else(|| Fault::bad_data("its .idx file is truncated"))
}

impl Index {
    /// `bytes` must start with [`MAGIC`].
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let damaged = |problem: &str| Fault::bad_data(format!("its .idx file {problem}"));
        let rest = &mut &bytes[MAGIC.len()..];
        if u64::from_le_bytes(take(rest, 1)?[0]) != 1 {
            return Err(damaged("is not of version 1"));
        }
        let dtype = match take(rest, 1)?[0] {
            [1] => DType::U8,
            [8] => DType::U16,
            [3] => DType::I16,
            [4] => DType::I32,
            [5] => DType::I64,
            [code] => return Err(damaged(&format!("has the non-token type {code}"))),
        };
        let sequences = u64::from_le_bytes(take(rest, 1)?[0]);
        let documents = u64::from_le_bytes(take(rest, 1)?[0]);
        let lengths = take(rest, sequences)?;
        let pointers = take(rest, sequences)?;
        let mut starts = vec![0];
        for (&length, &pointer) in lengths.iter().zip(pointers) {
            let start = starts[starts.len() - 1];
            if u64::from_le_bytes(pointer) != start * dtype.size() as u64 {
                return Err(damaged("has sequences that do not follow one another"));
            }
            starts.push(start + u64::from(u32::from_le_bytes(length)));
        }
        // A document may be several sequences, such as its sentences.
        let firsts = take(rest, documents)?.iter().map(|&first| u64::from_le_bytes(first));
        let mut firsts: Vec<u64> = std::iter::once(0).chain(firsts).chain([sequences]).collect();
        firsts.dedup();
        if !firsts.is_sorted() {
            return Err(damaged("has documents out of order"));
        }
        Ok(Self { dtype, starts: firsts.into_iter().map(|first| starts[first as usize]).collect() })
    }
}
