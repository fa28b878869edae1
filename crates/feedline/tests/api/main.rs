//! The public Rust API, from outside.

mod images;
mod promises;
