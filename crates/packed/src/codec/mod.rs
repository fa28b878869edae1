//! How a sample's values are encoded in each shard format.

pub mod arrow;
pub mod frames;
pub mod json;
pub mod numbers;
pub mod tar;
pub mod tfrecord;

use feedline_core::Fault;

/// The name under which a format that has no keys stores them.
pub const KEY_FIELD: &str = "__key__";

/// Checksums have been verified by then, so this requires a manifest that was edited by hand.
fn type_mismatch() -> Fault {
    Fault::bad_data("it is damaged: a value is not of the type that the manifest says")
}

fn text(bytes: &[u8]) -> Result<feedline_core::Value, Fault> {
    Ok(feedline_core::Value::Text(std::str::from_utf8(bytes).map_err(|_| type_mismatch())?.into()))
}
