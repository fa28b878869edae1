//! Files that are paired by name, as `patterns=` says.

use std::path::PathBuf;
use std::sync::Arc;

use feedline_core::{Result, Source};

use crate::OpenOptions;
use crate::store::Stores;

/// The paired files at `paths`, or `None` if another format reads them.
pub fn open(
    _stores: &Arc<Stores>,
    _paths: &[PathBuf],
    _options: &OpenOptions,
) -> Result<Option<Arc<dyn Source>>> {
    Ok(None)
}
