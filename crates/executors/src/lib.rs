//! Loading samples outside the engine's threads: in worker processes, and on remote actors.

// `process::link` and `process::serve` map memory that another process writes. Only their protocol
// makes that sound, so no safe function in the sys crate could.
#![deny(unsafe_code)]
#![allow(missing_docs, reason = "none of its items is public to users")]

pub mod actors;
pub mod process;

/// How often a worker measures its resource use, which takes about a thousandth of this time.
const PROBE_INTERVAL: std::time::Duration = std::time::Duration::from_millis(25);
