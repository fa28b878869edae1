//! Atomic writing of reports, traces and pages. It overwrites only files that Feedline wrote.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use feedline_core::{Error, Result};
use rustix::fs::OFlags;

// Feedline recognises its own files by these prefixes, so they must never change.
const REPORT_START: &str = "{\n  \"feedline_report\":";
pub const TRACE_START: &str = "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n";
/// The prefix of every HTML page.
pub const PAGE_START: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
"#;

/// Whether the file at `path` is empty, or is one of Feedline's reports, traces or pages.
fn is_replaceable(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    fs::File::open(path)?.take(512).read_to_end(&mut start)?;
    let start = String::from_utf8_lossy(&start);
    let magics = [REPORT_START, TRACE_START, PAGE_START];
    Ok(start.is_empty() || magics.iter().any(|magic| start.starts_with(magic)))
}

/// Creates a temporary file that can be renamed to `path`.
fn temporary_for(path: &Path) -> io::Result<tempfile::NamedTempFile> {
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
    let permissions = Permissions::from_mode(0o666);
    let file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder);
    // The full error would name the temporary file instead of the user's path.
    file.map_err(|error| error.kind().into())
}

fn unwritable(what: &str, path: &Path, error: &io::Error) -> Error {
    Error::Resources(format!("cannot write the {what} to {}: {error}", path.display()))
}

/// Fails if `path` cannot be written now. `what` names the kind of file in the error.
pub fn check_writable(what: &str, path: &Path) -> Result<()> {
    let result = if is_stream(path) { Ok(()) } else { temporary_for(path).map(drop) };
    result.map_err(|error| unwritable(what, path, &error))
}

/// Whether `path` is a device or a pipe, which must be written to instead of replaced.
fn is_stream(path: &Path) -> bool {
    let is_stream = path.starts_with("/dev/stdout") || path.starts_with("/dev/stderr");
    let is_special = |file: fs::Metadata| !file.is_dir() && (!file.is_file() || is_stream);
    path.metadata().is_ok_and(is_special)
}

/// Replaces the file at `path` atomically, or appends if it is a stream.
pub fn write(what: &str, path: &Path, text: &str) -> Result<()> {
    let replace = || {
        // Keep a symbolic link, and replace its target.
        let path = path.canonicalize().unwrap_or(path.into());
        let mut temporary = temporary_for(&path)?;
        temporary.write_all(text.as_bytes())?;
        temporary.persist(path).map(drop).map_err(|failure| failure.error)
    };
    let stream = || {
        // A non-blocking open fails for a pipe with no reader, where a plain open would hang.
        let flags = OFlags::NONBLOCK.bits().cast_signed();
        let _probe = fs::File::options().append(true).custom_flags(flags).open(path)?;
        fs::File::options().append(true).open(path)?.write_all(text.as_bytes())
    };
    if is_stream(path) { stream() } else { replace() }
        .map_err(|error| unwritable(what, path, &error))
}
