//! Loading samples outside the engine's threads: in worker processes, and on remote actors.

#![allow(missing_docs, reason = "none of its items is public to users")]

pub mod actors;
pub mod process;
