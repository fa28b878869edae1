//! Byte sizes, durations and text as people write and read them.

use std::time::Duration;

use crate::{Error, Result};

const PREFIXES: [&str; 5] = ["", "k", "M", "G", "T"];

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

/// Reads sizes such as `2GB` (powers of 1000), `512 MiB` (powers of 1024) and `1.5g`.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = match unit.strip_suffix('i') {
        Some(prefix) if !prefix.is_empty() => (prefix, 1024f64),
        _ => (unit, 1000.0),
    };
    let power = PREFIXES.iter().position(|known| known.eq_ignore_ascii_case(prefix));
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => {
            Ok((number * base.powi(power as i32)).round() as u64)
        }
        _ => Err(Error::Argument(format!(
            "{text:?} is not a size; write bytes, or a string such as \"2GB\" or \"512MiB\""
        ))),
    }
}

/// Writes a size in powers of 1000, such as `38.5 MB`.
pub fn format_bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog10() as usize / 3).min(PREFIXES.len() - 1);
    match power {
        0 => format!("{bytes} B"),
        _ => format!("{:.1} {}B", bytes as f64 / 1000f64.powi(power as i32), PREFIXES[power]),
    }
}

const TIME_UNITS: [(&[&str], f64); 6] = [
    (&["ms"], 1e-3),
    (&["", "s", "sec", "second"], 1.0),
    (&["m", "min", "minute"], 60.0),
    (&["h", "hour"], 3600.0),
    (&["d", "day"], 86_400.0),
    (&["w", "week"], 604_800.0),
];

/// Reads durations such as `90s`, `1.5h` and `30 days`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let singular = unit.strip_suffix('s').filter(|rest| rest.len() > 1).unwrap_or(unit);
    let factor = TIME_UNITS.iter().find(|(names, _)| names.contains(&singular));
    let seconds = number.trim().parse::<f64>().ok().zip(factor).map(|(count, unit)| count * unit.1);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        Error::Argument(format!(
            "{text:?} is not a duration; write seconds, or a string such as \"90m\", \"12h\" or \"7d\""
        ))
    })
}

/// Writes a duration in its largest whole unit, such as `3 h`.
pub fn format_duration(time: Duration) -> String {
    let seconds = time.as_secs_f64();
    let (name, unit) = [("d", 86_400.0), ("h", 3600.0), ("min", 60.0)]
        .into_iter()
        .find(|unit| seconds >= unit.1)
        .unwrap_or(("s", 1.0));
    format!("{} {name}", (seconds / unit).floor())
}

/// Writes seconds with three digits or so, such as `12.5 ms`.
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

/// Writes a number with commas, and with three digits if it is small, such as `1,614` or `0.25`.
pub fn format_number(number: f64) -> String {
    if number < 99.95 {
        let text = format!("{number:.*}", if number < 9.995 { 2 } else { 1 });
        return text.trim_end_matches('0').trim_end_matches('.').into();
    }
    let digits = format!("{number:.0}");
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in
            [("2GB", 2_000_000_000), (" 1.5 kib", 1536), ("7", 7), ("7B", 7), ("3m", 3_000_000)]
        {
            assert_eq!(parse_bytes(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "GB", "-1GB", "1,5GB", "2 gigs", "1ib", "nan"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_are_read_as_people_write_them() {
        for (text, milliseconds) in [
            ("250ms", 250),
            ("2", 2000),
            ("1.5 H", 5_400_000),
            ("2 mins", 120_000),
            ("1day", 86_400_000),
        ] {
            assert_eq!(parse_duration(text).unwrap().as_millis(), milliseconds, "{text}");
        }
        for text in ["", "h", "-1h", "1h30m", "1 month", "nan"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn numbers_and_times_are_written_for_people() {
        assert_eq!(
            [0.0, 0.25, 10.0, 99.99, 1_234_567.8].map(format_number),
            ["0", "0.25", "10", "100", "1,234,568"]
        );
        assert_eq!(
            [2e-7, 0.012_54, 3.0, 7200.0].map(format_seconds),
            ["0.2 us", "12.5 ms", "3 s", "120 min"]
        );
    }

    #[test]
    fn sizes_are_written_in_powers_of_1000() {
        assert_eq!([0, 999, 38_535_168].map(format_bytes), ["0 B", "999 B", "38.5 MB"]);
    }
}
