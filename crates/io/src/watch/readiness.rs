//! What a file shows of being whole, and of being the one that was listed.

use std::time::Duration;

use feedline_core::Fault;
use feedline_core::seed::{combine, hash_bytes};
use feedline_format_core::compression::Compression;
use feedline_format_core::json::parse_json;
use feedline_formats::Format;
use feedline_store::Object;

/// A local file that shows no sign of being whole counts as that after so long without a write.
const IMAGE_SETTLES: Duration = Duration::from_secs(2);
const LINE_SETTLES: Duration = Duration::from_secs(10);
/// How far back a line break is looked for.
const TAIL: u64 = 64 << 10;
const MARKED_BYTES: u64 = 4 << 10;

pub enum Readiness {
    Whole,
    /// It is being written, and so many bytes are whole lines.
    Lines(u64),
    Waits,
}

pub fn readiness(object: &Object, format: Format, follows: bool) -> Option<Readiness> {
    let has_settled = |time| object.modified.elapsed().is_ok_and(|idle| idle >= time);
    let bytes = |range| object.read(range).ok();
    let is_whole = match format {
        _ if object.size == 0 => false,
        _ if object.is_remote() => true,
        Format::ImageFolder => {
            let tail = bytes(object.size.saturating_sub(8)..object.size)?;
            tail.ends_with(b"\xff\xd9") || tail.starts_with(b"IEND") || has_settled(IMAGE_SETTLES)
        }
        // Indexing shows whether these are cut short.
        _ if !format.is_text() => true,
        _ if !matches!(Compression::of(&bytes(0..object.size.min(8))?), Ok(Compression::None)) => {
            true
        }
        // Indexing also shows whether a JSON array is closed.
        Format::Jsonl
            if bytes(0..object.size.min(64))?.iter().find(|byte| byte.is_ascii_graphic())
                == Some(&b'[') =>
        {
            true
        }
        _ => {
            let start = object.size.saturating_sub(TAIL);
            let tail = bytes(start..object.size)?;
            // In UTF-16, a zero byte may follow the line feed.
            let end = memchr::memrchr(b'\n', &tail)
                .map_or(0, |at| at + 1 + usize::from(tail.get(at + 1) == Some(&0)));
            let is_whole = match (&tail[end..], format) {
                ([], _) => true,
                (last, Format::Jsonl) if end > 0 || start == 0 => {
                    parse_json(last).is_ok_and(|json| json.is_object())
                }
                // A followed sample cannot be taken back if its line goes on.
                _ => !follows && has_settled(LINE_SETTLES),
            };
            if !is_whole && end > 0 {
                return Some(Readiness::Lines(start + end as u64));
            }
            is_whole
        }
    };
    Some(if is_whole { Readiness::Whole } else { Readiness::Waits })
}

/// A hash of the two ends of the first `size` bytes. It stays when the file is moved or added to.
pub fn mark(object: &Object, size: u64) -> Result<u64, Fault> {
    let ends = object
        .read_ranges(&[0..size.min(MARKED_BYTES), size.saturating_sub(MARKED_BYTES)..size])?;
    Ok(ends.iter().map(|end| hash_bytes(end)).fold(0, combine))
}
