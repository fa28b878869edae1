//! The public Rust API, from outside.

mod cache;
mod images;
mod out_of_order;
mod preparing;
mod promises;
mod readahead;
mod sequences;
mod volumes;
