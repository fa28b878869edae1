//! The header of a NIST SPHERE file, as in TIMIT, whose files are named `.wav`.

use feedline_core::Fault;

use super::input::{Input, damaged, truncated};
use super::pcm::{Encoding, Pcm};
use super::stream::{Stream, unsupported};

/// The header's size is in the second line of eight bytes.
const SIZE_AT: u64 = 8;

pub fn open(input: &mut Input, start: u64) -> Result<Box<dyn Stream>, Fault> {
    let header_len = String::from_utf8_lossy(input.read_exact(start + SIZE_AT, 8)?).trim().parse();
    let header_len: usize = header_len.map_err(|_| damaged("its header states no size"))?;
    let header = String::from_utf8_lossy(input.read_exact(start, header_len)?).into_owned();
    // Each line has a name, a type and a value.
    let text = |name: &str| {
        let mut lines = header.lines().map(str::split_whitespace);
        lines.find_map(|mut words| words.next().filter(|word| *word == name).and(words.nth(1)))
    };
    let number = |name: &str| text(name)?.parse::<f64>().ok().map(|number| number as u64);
    let coding = text("sample_coding").unwrap_or("pcm");
    let byte_order = text("sample_byte_format").unwrap_or("01");
    let encoding = match (coding, number("sample_n_bytes").unwrap_or(2)) {
        _ if byte_order.starts_with("shortpack") => {
            return Err(unsupported("NIST SPHERE with shortpack compression"));
        }
        ("pcm", 1) => Encoding::I8,
        ("pcm", 2) => Encoding::I16,
        ("pcm", 3) => Encoding::I24,
        ("pcm", 4) => Encoding::I32,
        ("alaw", _) => Encoding::ALaw,
        ("ulaw" | "mu-law", _) => Encoding::MuLaw,
        _ => return Err(unsupported(format_args!("NIST SPHERE with the coding {coding:?}"))),
    };
    let channels = usize::from(number("channel_count").unwrap_or(1) as u16);
    let first = start + header_len as u64;
    let available = input.size - first;
    let stated = number("sample_count").filter(|&count| count > 0);
    let len =
        stated.map_or(available, |count| count.saturating_mul(encoding.block(channels).0 as u64));
    // Some corpora count the samples of all channels together.
    if len > available && len != available * channels as u64 {
        return Err(truncated());
    }
    let is_big_endian = !byte_order.starts_with('0');
    let sample_rate = number("sample_rate").unwrap_or(0) as u32;
    let data = first..first + len.min(available);
    Pcm { encoding, is_big_endian, channels, sample_rate, data }.checked()
}
