//! Telling URLs from local paths.

use std::path::Path;

use feedline_core::{Error, Result, has_scheme, is_malformed_url};

pub fn is_url(path: &Path) -> bool {
    path.to_str().is_some_and(has_scheme)
}

/// Refuses a mistyped URL, which would be taken for a local path and shown with its password.
pub fn refuse_malformed_url(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    // A local folder may be named like a scheme.
    let is_local =
        |above: &Path| is_malformed_url(&format!("{}/", above.to_string_lossy())) && above.exists();
    let is_malformed = is_malformed_url(&text) || !is_url(path) && text.contains("://");
    if !is_malformed || path.exists() || path.ancestors().any(is_local) {
        return Ok(());
    }
    Err(Error::Argument(format!(
        "{:?} is neither a URL nor an existing path; a URL starts with scheme://, with nothing before it",
        feedline_core::redact_url(&text)
    )))
}
