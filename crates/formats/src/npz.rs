//! The zip container of .npz files, for both array rows and volumes.

use std::io::Read;

use feedline_core::Fault;
use feedline_store::file::stream_fault;
use zip::CompressionMethod;
use zip::read::ZipFile;
use zip::result::ZipError;

/// The checksum of a deflated member, or `None` for an uncompressed one.
pub fn deflate_checksum(member: &ZipFile<'_, impl Read>) -> Result<Option<u32>, Fault> {
    match member.compression() {
        CompressionMethod::STORE if !member.encrypted() => Ok(None),
        CompressionMethod::DEFLATE if !member.encrypted() => Ok(Some(member.crc32())),
        _ => Err(Fault::bad_data(
            "it is encrypted, or packed in a way that NumPy's savez never uses, which is not \
             supported; save it again with numpy.savez_compressed",
        )),
    }
}

pub fn zip_fault(error: ZipError) -> Fault {
    match error {
        ZipError::Io(error) => stream_fault(error),
        other => Fault::bad_data(format!("it is truncated, or is not an .npz archive ({other})")),
    }
}
