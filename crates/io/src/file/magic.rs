//! Names a file by its magic bytes, so that a sound file of another format is not called damaged.

use feedline_core::Fault;

/// The bytes that [`identify`] looks at.
pub const HEAD: u64 = 512;

/// The offset of the magic bytes, the bytes, what the file is, and what to do with it.
const FORMATS: [(usize, &[u8], &str, &str); 19] = [
    (0, GIT_LFS, "only a pointer of Git LFS", "run git lfs pull"),
    (0, b"PK\x03\x04", ZIP, "unpack it, or pass format=\"npy\" if it is an .npz file"),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7z archive", "unpack it"),
    (0, b"Rar!\x1a\x07", "a RAR archive", "unpack it"),
    (0, b"\x1f\x8b\x08", GZIP, "unpack it"),
    (0, b"\x28\xb5\x2f\xfd", ZSTD, "unpack it"),
    (0, b"PAR1", PARQUET, "pass format=\"parquet\""),
    (0, b"ARROW1", "an Arrow file", "pass format=\"arrow\""),
    (0, b"FEA1", "a Feather 1 file, which is not supported", "rewrite it with pyarrow.feather"),
    (0, b"\x93NUMPY", "a .npy file", "pass format=\"npy\""),
    (0, b"\x89HDF\r\n", "an HDF5 file, which is not supported", "read it with h5py"),
    (0, b"Obj\x01", "an Avro file, which is not supported", "convert it to Parquet"),
    (0, b"NRRD000", "a NRRD volume, which is not supported", "convert it to NIfTI with SimpleITK"),
    (0, b"MMIDIDX", "Megatron's index of a token file", "open the .bin file beside it"),
    (0, b"LITPKDS", "a packed file of Lit-GPT, which is not supported", "save its ids as .npy"),
    (0, b"GGUF", "a GGUF model", "open the dataset's files only"),
    (128, b"DICM", "a DICOM file, which is not supported", "convert it to NIfTI with dcm2niix"),
    (257, b"ustar", TAR, "unpack it, or pass format=\"webdataset\""),
    (344, b"ni1\0", "the .hdr of a NIfTI pair, which is not supported", CONVERT_PAIR),
];

pub const GIT_LFS: &[u8] = b"version https://git-lfs";
pub const GZIP: &str = "compressed with gzip as a whole";
pub const ZSTD: &str = "compressed with zstd as a whole";
pub const TAR: &str = "a tar archive";
pub const ZIP: &str = "a zip archive";
pub const PARQUET: &str = "a Parquet file";
pub const CONVERT_PAIR: &str = "convert it with nibabel.save(nibabel.load(\"x.hdr\"), \"x.nii\")";

/// What a file that starts with `head` is, and what to do with it, if it is of a known format.
pub fn identify(head: &[u8]) -> Option<(&'static str, &'static str)> {
    let has = |offset: usize, magic: &[u8]| head.get(offset..offset + magic.len()) == Some(magic);
    if let Some(&(.., what, advice)) = FORMATS.iter().find(|format| has(format.0, format.1)) {
        return Some((what, advice));
    }
    let text = head.trim_ascii_start().to_ascii_lowercase();
    match head {
        [0x80, 4 | 5, 0x95, _, _, _, _, 0, 0, 0, 0, ..] | [0x80, 2, 0x8a, 0x0a, 0x6c, 0xfc, ..] => {
            Some(("a pickle, and Feedline never unpickles data", "save its arrays with numpy.save"))
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => {
            Some(("a safetensors file, which is not supported", "save its arrays with numpy.save"))
        }
        _ if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") => {
            Some(("a web page", "download the file itself"))
        }
        _ => None,
    }
}

/// The error for a file that is of a known format, other than one of `expected`.
pub fn other_format(head: &[u8], expected: &[&str]) -> Option<Fault> {
    let (what, advice) = identify(head).filter(|(what, _)| !expected.contains(what))?;
    Some(Fault::bad_data(format!("it is {what}; {advice}")))
}
