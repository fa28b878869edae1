//! Reading local files, and saying what went wrong.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use feedline_core::units::format_bytes;
use feedline_core::{Buffer, Error, Fault, Spares};

/// No image within the default pixel limit needs more.
const LARGEST_RECORD: u64 = 2_000_000_000;

/// Reads a whole file as one record.
pub fn read_record(path: &Path, spares: &mut Spares) -> Result<Buffer, Fault> {
    let mut file = File::open(path).map_err(read_fault)?;
    let len = file.metadata().map_err(read_fault)?.len();
    if len > LARGEST_RECORD {
        let (len, limit) = (format_bytes(len), format_bytes(LARGEST_RECORD));
        return Err(Fault::bad_data(format!("the file has {len}, above the limit of {limit}")));
    }
    let mut buffer = spares.take(len as usize)?;
    file.read_exact(&mut buffer).map_err(read_fault)?;
    Ok(buffer)
}

/// Trouble with one file may be replaced. Trouble with the disk or the process may not.
pub fn read_fault(error: io::Error) -> Fault {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound, PermissionDenied, UnexpectedEof};
    match error.kind() {
        NotFound | PermissionDenied | IsADirectory | NotADirectory | UnexpectedEof => {
            Fault::bad_data(error.to_string())
        }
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
