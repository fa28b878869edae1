//! Tests whether a watched file is completely written, and whether it is still the listed file.

use std::time::Duration;

use feedline_core::Fault;
use feedline_core::seed::{combine, hash_bytes};
use feedline_format_core::compression::Compression;
use feedline_format_core::json::parse_json;
use feedline_formats::Format;
use feedline_store::Object;

/// A local file with no end marker counts as complete after this long without a write.
const IMAGE_QUIET_PERIOD: Duration = Duration::from_secs(2);
const LINE_QUIET_PERIOD: Duration = Duration::from_secs(10);
/// How far from the end a line break is searched for.
const TAIL: u64 = 64 << 10;
const DIGEST_BYTES: u64 = 4 << 10;

pub enum Readiness {
    Complete,
    /// The file is being written, and this many bytes are complete lines.
    Lines(u64),
}

/// `None` if no part of the file is ready, or it cannot be read.
pub fn readiness(object: &Object, format: Format, follows: bool) -> Option<Readiness> {
    let is_quiet_for = |time| object.modified.elapsed().is_ok_and(|idle| idle >= time);
    let head = |len| object.read(0..object.size.min(len)).ok();
    let tail = |len| object.read(object.size.saturating_sub(len)..object.size).ok();
    if object.size == 0 {
        return None;
    }
    if format == Format::ImageFolder && !object.is_remote() {
        let tail = tail(8)?;
        let has_end = tail.ends_with(b"\xff\xd9") || tail.starts_with(b"IEND");
        return (has_end || is_quiet_for(IMAGE_QUIET_PERIOD)).then_some(Readiness::Complete);
    }
    // Indexing shows whether a binary file, a compressed file or a JSON array is truncated.
    if object.is_remote()
        || !format.is_text()
        || !matches!(Compression::of(&head(8)?), Ok(Compression::None))
        || format == Format::Jsonl && head(64)?.into_iter().find(u8::is_ascii_graphic) == Some(b'[')
    {
        return Some(Readiness::Complete);
    }
    let start = object.size.saturating_sub(TAIL);
    let tail = tail(TAIL)?;
    // In UTF-16, a zero byte may follow the line feed.
    let after = |at: usize| at + 1 + usize::from(tail.get(at + 1) == Some(&0));
    let end = memchr::memrchr(b'\n', &tail).map_or(0, after);
    let is_complete = match (&tail[end..], format) {
        ([], _) => true,
        (last, Format::Jsonl) if end > 0 || start == 0 => {
            parse_json(last).is_ok_and(|it| it.is_object())
        }
        // A followed sample cannot be withdrawn if its line turns out to continue.
        _ => !follows && is_quiet_for(LINE_QUIET_PERIOD),
    };
    match is_complete {
        true => Some(Readiness::Complete),
        false => (end > 0).then_some(Readiness::Lines(start + end as u64)),
    }
}

/// A hash of both ends of the first `size` bytes. Moving or appending to the file preserves it.
pub fn digest(object: &Object, size: u64) -> Result<u64, Fault> {
    let ends = object
        .read_ranges(&[0..size.min(DIGEST_BYTES), size.saturating_sub(DIGEST_BYTES)..size])?;
    Ok(ends.iter().map(|end| hash_bytes(end)).fold(0, combine))
}
