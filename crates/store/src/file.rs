//! Reading local files, and saying what went wrong.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

use feedline_core::units::format_bytes;
use feedline_core::{Buffer, Error, Fault, ScratchBuffers};
use feedline_sys::files::is_link_loop;
use feedline_sys::open_regular;

/// The most that a record, or a block that must be loaded whole, may take. No image within the
/// default pixel limit needs more.
pub const LARGEST_RECORD: u64 = 2_000_000_000;

/// Reads a whole file as one record.
pub fn read_record(path: &Path, scratch: &mut ScratchBuffers) -> Result<Buffer, Fault> {
    let (mut file, metadata) = open_regular(path).map_err(read_fault)?;
    let len = metadata.len();
    check_size("the file", len, LARGEST_RECORD)?;
    let mut buffer = scratch.take(len as usize)?;
    file.read_exact(&mut buffer).map_err(read_fault)?;
    Ok(buffer)
}

pub fn check_size(what: &str, len: u64, limit: u64) -> Result<(), Fault> {
    if len > limit {
        let len = format_bytes(len);
        let limit = format_bytes(limit);
        let size = if len == limit { "is".into() } else { format!("has {len},") };
        return Err(Fault::bad_data(format!("{what} {size} above the limit of {limit}")));
    }
    Ok(())
}

/// An empty vector with room for `len` bytes.
pub fn room_for(len: usize) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    let refused = |_| Fault::fatal(format!("could not allocate {}", format_bytes(len as u64)));
    bytes.try_reserve_exact(len).map_err(refused).map(|()| bytes)
}

/// A fault on its way through readers that only know `io::Error`.
#[derive(Debug)]
struct Carried(Fault);

impl std::fmt::Display for Carried {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.reason())
    }
}

impl std::error::Error for Carried {}

pub fn carry(fault: Fault) -> io::Error {
    io::Error::other(Carried(fault))
}

/// The fault for an error while reading or unpacking a file.
pub fn stream_fault(error: io::Error) -> Fault {
    match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
        (Some(Carried(fault)), _) => fault.clone(),
        (_, ErrorKind::UnexpectedEof) => Fault::bad_data("it is cut short"),
        (_, ErrorKind::OutOfMemory) => Fault::fatal("there is not enough memory to read it"),
        _ if error.raw_os_error().is_none() => Fault::bad_data(format!("it is damaged: {error}")),
        _ => read_fault(error),
    }
}

/// Trouble with one file may be replaced. Trouble with the disk or the process may not.
pub fn read_fault(error: io::Error) -> Fault {
    use ErrorKind::{
        InvalidFilename, InvalidInput, IsADirectory, NotADirectory, NotFound, PermissionDenied,
        UnexpectedEof,
    };
    match error.kind() {
        NotFound | PermissionDenied | IsADirectory | NotADirectory | UnexpectedEof
        | InvalidInput | InvalidFilename => Fault::bad_data(error.to_string()),
        _ if is_link_loop(&error) => Fault::bad_data(error.to_string()),
        _ => Fault::fatal(error.to_string()),
    }
}

/// The error for a path that could not be opened or listed.
pub fn open_error(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => {
            Error::NotFound(format!("{} does not exist; check the path", path.display()))
        }
        _ => Error::Source(format!("cannot read {}: {error}", path.display())),
    }
}

/// What `work` gives. The decoders of other libraries may panic on damaged data.
pub fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    let damaged = |_| Err(Fault::bad_data("it is damaged: its decoder panicked"));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(damaged)
}
