//! Wall-clock times in milliseconds since 1970, which other processes can compare with their own.

use std::time::{SystemTime, UNIX_EPOCH};

pub fn milliseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

pub fn now() -> u64 {
    milliseconds(SystemTime::now())
}
