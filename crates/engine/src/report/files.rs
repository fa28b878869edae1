//! A loader's report and its trace as files. A reader never sees half of one.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use feedline_core::{Error, Result};
use serde_json::json;

use super::{html, page, trace};
use crate::machine;
use crate::measure::Monitor;

/// The layout of a report's JSON. A key may be added to it, but none changed.
pub const FORMAT_VERSION: u64 = 1;
/// How a report's JSON and a trace begin.
const REPORT_START: &str = "{\n  \"feedline_report\":";
const TRACE_START: &str = "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n";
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

/// Whether the file at `path` is empty, or is a report, a trace or a page of Feedline's.
fn is_replaceable(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    fs::File::open(path)?.take(512).read_to_end(&mut start)?;
    let start = String::from_utf8_lossy(&start);
    let magics = [REPORT_START, TRACE_START, html::START];
    Ok(start.is_empty() || magics.iter().any(|magic| start.starts_with(magic)))
}

fn draft_for(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    if path.is_dir()
        || path.file_name().is_none()
        || path.as_os_str().as_encoded_bytes().ends_with(b"/")
    {
        return Err(io::Error::other("it is a folder; name a file"));
    }
    if path.is_file() && !is_replaceable(path)? {
        return Err(io::Error::other(
            "a file that Feedline did not write is there; remove it, or choose another path",
        ));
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
    let draft = if is_stream(path) { Ok(()) } else { draft_for(path).map(drop) };
    draft.map_err(|error| unwritable(what, path, &error))
}

/// A device or a pipe must be written to, and not replaced.
fn is_stream(path: &Path) -> bool {
    let is_special = |file: fs::Metadata| {
        !file.is_dir()
            && (!file.is_file()
                || path.starts_with("/dev/stdout")
                || path.starts_with("/dev/stderr"))
    };
    path.metadata().is_ok_and(is_special)
}

pub fn write(what: &str, path: &Path, text: &str) -> Result<()> {
    let replace = || {
        // A link stays, and what it points to is replaced.
        let path = path.canonicalize().unwrap_or(path.into());
        let mut draft = draft_for(&path)?;
        draft.write_all(text.as_bytes())?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    let stream = || {
        // This fails at once for a pipe that nobody reads, where a plain open would wait.
        let _probe = fs::File::options().append(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        fs::File::options().append(true).open(path)?.write_all(text.as_bytes())
    };
    if is_stream(path) { stream() } else { replace() }
        .map_err(|error| unwritable(what, path, &error))
}
