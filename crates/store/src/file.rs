//! Reading local files, size limits, and classifying I/O errors.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

use feedline_core::units::format_bytes;
use feedline_core::{Buffer, Error, Fault, Scratch};
use feedline_sys::files::is_link_loop;
use feedline_sys::open_regular;

/// The size limit of a record, or of a block that must be loaded whole. No image within the default
/// pixel limit needs more.
pub const LARGEST_RECORD: u64 = 2_000_000_000;

/// Reads a whole file as one record.
pub fn read_record(path: &Path, scratch: &mut Scratch) -> Result<Buffer, Fault> {
    let (mut file, metadata) = open_regular(path).map_err(read_fault)?;
    check_size("the file", metadata.len(), LARGEST_RECORD)?;
    let mut buffer = scratch.take(metadata.len() as usize)?;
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

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.reason())]
struct WrappedFault(Fault);

/// Wraps a fault for readers that only know `io::Error`. [`stream_fault`] unwraps it.
pub fn carry(fault: Fault) -> io::Error {
    io::Error::other(WrappedFault(fault))
}

/// The fault for an error while reading or decompressing a file.
pub fn stream_fault(error: io::Error) -> Fault {
    match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
        (Some(WrappedFault(fault)), _) => fault.clone(),
        (_, ErrorKind::UnexpectedEof) => Fault::bad_data("it is truncated"),
        (_, ErrorKind::OutOfMemory) => Fault::fatal("there is not enough memory to read it"),
        _ if error.raw_os_error().is_none() => Fault::bad_data(format!("it is damaged: {error}")),
        _ => read_fault(error),
    }
}

/// An error of one file is bad data, so its sample may be replaced. An error of the disk or the
/// process is fatal.
pub fn read_fault(error: io::Error) -> Fault {
    use ErrorKind::*;
    match error.kind() {
        NotFound | PermissionDenied | IsADirectory | NotADirectory | UnexpectedEof
        | InvalidInput | InvalidFilename => Fault::bad_data(error.to_string()),
        _ if is_link_loop(&error) => Fault::bad_data(error.to_string()),
        _ => Fault::fatal(error.to_string()).caused_by(error),
    }
}

/// Whether the disk could not read the bytes, as on a bad sector.
pub fn is_disk_error(fault: &Fault) -> bool {
    const EIO: i32 = 5;
    let error = fault.cause().and_then(|cause| cause.downcast_ref::<io::Error>());
    error.is_some_and(|error| error.raw_os_error() == Some(EIO))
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

/// Runs `work` and catches panics, which third-party decoders may raise on damaged data.
pub fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    let damaged = |_| Err(Fault::bad_data("it is damaged: its decoder panicked"));
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(damaged)
}
