//! Parsing and formatting of byte sizes and durations.

use std::time::Duration;

use bytesize::ByteSize;

pub use crate::display::{
    distinct, format_bytes, format_duration, format_number, format_seconds, printable,
};
use crate::{Error, Result};

/// Parses sizes such as `2GB` (powers of 1000), `512 MiB` (powers of 1024) and `1.5g`.
pub fn parse_bytes(text: &str) -> Result<u64> {
    text.trim().parse().map(|ByteSize(bytes)| bytes).map_err(|_| {
        Error::Argument(format!(
            "{text:?} is not a size; write bytes, or a string such as \"2GB\" or \"512MiB\""
        ))
    })
}

const TIME_UNITS: [(&[&str], f64); 6] = [
    (&["ms"], 1e-3),
    (&["", "s", "sec", "second"], 1.0),
    (&["m", "min", "minute"], 60.0),
    (&["h", "hour"], 3600.0),
    (&["d", "day"], 86_400.0),
    (&["w", "week"], 604_800.0),
];

/// Parses durations such as `90s`, `1.5h` and `30 days`. A bare number is seconds.
///
/// `humantime` does not fit: it rejects bare numbers, and reads `1M` as a month, not a minute.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("2GB", 2_000_000_000),
            (" 1.5 kib", 1536),
            ("7", 7),
            ("7B", 7),
            ("3m", 3_000_000),
            ("8.2MB", 8_200_000),
            (".5g", 500_000_000),
        ] {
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
        assert_eq!(
            [0, 999, 1000, 38_535_168, 7_000_000_000_000].map(format_bytes),
            ["0 B", "999 B", "1.0 kB", "38.5 MB", "7.0 TB"]
        );
    }
}
