//! A loader's report and its trace as files. A reader never sees half of one.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use feedline_core::{Error, Result};
use serde_json::json;

use super::{page, trace};
use crate::machine;
use crate::measure::Monitor;

/// The layout of a report's JSON. A key may be added to it, but none changed.
pub const FORMAT_VERSION: u64 = 1;
const JSON_START: &str = "<script type=\"application/json\" id=\"measurements\">";

/// The figures in a report's page, or all of `text` if it is no such page.
pub fn embedded_json(text: &str) -> &str {
    let within = || {
        Some(text.strip_prefix("<!DOCTYPE")?.split_once(JSON_START)?.1.split_once("</script>")?.0)
    };
    within().unwrap_or(text)
}

pub fn write_report(monitor: &Monitor, path: &Path) -> Result<()> {
    let (stats, options) = (monitor.stats(), &monitor.options);
    let figures = json!({
        "feedline_report": FORMAT_VERSION,
        "rank": options.rank,
        "world_size": options.world_size,
        "loader": monitor.number,
        "host": machine::host_name(),
        "stats": stats,
    });
    let text = if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
        format!("{figures:#}\n")
    } else {
        // With no `<` in it, no key can end the element.
        let figures = figures.to_string().replace('<', "\\u003c");
        format!("{}{JSON_START}{figures}</script>\n", page::render(monitor, &stats))
    };
    write("report", path, &text)
}

pub fn write_trace(monitor: &Monitor, path: &Path) -> Result<()> {
    write("trace", path, &trace::render(monitor))
}

fn draft_for(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    if path.is_dir() || path.file_name().is_none() {
        return Err(io::Error::other("it is a folder; name a file"));
    }
    let folder = std::path::absolute(path)?.parent().map(PathBuf::from).unwrap_or_default();
    fs::create_dir_all(&folder)?;
    // The error of a failed draft would name it, and not the path that the user knows.
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    draft.map_err(|error| error.kind().into())
}

fn unwritable(what: &str, path: &Path, error: &io::Error) -> Error {
    Error::Resources(format!("cannot write the {what} to {}: {error}", path.display()))
}

/// Fails if the file could not be written now.
pub fn check_writable(what: &str, path: &Path) -> Result<()> {
    if is_stream(path) {
        Ok(())
    } else {
        draft_for(path).map(drop).map_err(|error| unwritable(what, path, &error))
    }
}

/// A device, a pipe or a link must be written to, and not replaced.
fn is_stream(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| !file.is_file()) && !path.is_dir()
}

pub fn write(what: &str, path: &Path, text: &str) -> Result<()> {
    let replace = || {
        let mut draft = draft_for(path)?;
        draft.write_all(text.as_bytes())?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    if is_stream(path) { fs::write(path, text) } else { replace() }
        .map_err(|error| unwritable(what, path, &error))
}
