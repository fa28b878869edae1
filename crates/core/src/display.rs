//! Formatting of sizes, durations, numbers and untrusted text for messages.

use std::time::Duration;

/// `text` with the characters that a terminal would obey written as `\u001b`, which is also their
/// form in JSON. Those are the controls other than newline and tab, and the bidirectional overrides.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        let is_override = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if is_override || letter.is_control() && !matches!(letter, '\n' | '\t') {
            safe += &format!("\\u{:04x}", u32::from(letter));
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// Formats a size in powers of 1000, such as `38.5 MB`.
pub fn format_bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

/// Formats a duration in its largest whole unit, such as `3 h`.
///
/// `humantime` only prints every unit, as in `3h 5m 2s`, so it serves neither here nor below.
pub fn format_duration(time: Duration) -> String {
    let seconds = time.as_secs_f64();
    let units = [("d", 86_400.0), ("h", 3600.0), ("min", 60.0)];
    let (name, unit) = units.into_iter().find(|unit| seconds >= unit.1).unwrap_or(("s", 1.0));
    format!("{} {name}", (seconds / unit).floor())
}

/// Formats seconds with about three significant digits, such as `12.5 ms`.
pub fn format_seconds(seconds: f64) -> String {
    let (count, unit) = match seconds {
        ..1e-3 => (seconds * 1e6, "us"),
        ..1.0 => (seconds * 1e3, "ms"),
        ..600.0 => (seconds, "s"),
        ..36_000.0 => (seconds / 60.0, "min"),
        _ => (seconds / 3600.0, "h"),
    };
    format!("{} {unit}", format_number(count))
}

/// Formats a number with commas, or with three digits if it is small, such as `1,614` or `0.25`.
pub fn format_number(number: f64) -> String {
    if number < 99.95 {
        let text = format!("{number:.*}", if number < 9.995 { 2 } else { 1 });
        return text.trim_end_matches('0').trim_end_matches('.').into();
    }
    let digits = format!("{number:.0}");
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// Removes repeated groups of lines, and keeps the order of the others.
pub fn distinct(items: impl Iterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let mut seen = std::collections::HashSet::new();
    items.filter(|item| seen.insert(item.clone())).collect()
}
