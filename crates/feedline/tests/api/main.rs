//! The public Rust API, from outside.

mod cache;
mod hints;
mod images;
mod out_of_order;
mod preparing;
mod promises;
mod sequences;
mod volumes;
