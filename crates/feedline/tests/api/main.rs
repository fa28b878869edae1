//! The public Rust API, from outside.

mod images;
mod out_of_order;
mod promises;
mod volumes;
