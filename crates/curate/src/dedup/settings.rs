//! How samples are compared.

use std::str::FromStr;

use feedline_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// What counts as a duplicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DedupMethod {
    /// The same bytes.
    Exact,
    /// Nearly the same words.
    Text,
    /// The same picture, however it is encoded and sized.
    Image,
}

impl FromStr for DedupMethod {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        serde_json::from_value(name.into()).map_err(|_| {
            Error::Argument(format!("method must be exact, text or image, not {name:?}"))
        })
    }
}

/// How samples are compared, with every default filled in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub method: DedupMethod,
    /// `None` stands for all.
    pub field: Option<String>,
    pub is_field_given: bool,
    pub threshold: f64,
    pub distance: u32,
}
