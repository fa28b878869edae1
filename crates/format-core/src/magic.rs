//! Identifies files by magic bytes, so that a valid file of another format is not called corrupt.

use feedline_core::Fault;

/// The number of bytes that [`identify`] inspects.
pub const HEAD: u64 = 512;

/// The offset of the magic bytes, the bytes, what the file is, and what to do with it.
const FORMATS: [(usize, &[u8], &str, &str); 15] = [
    (0, GIT_LFS, "only a pointer of Git LFS", "run git lfs pull"),
    (0, b"\x1f\x8b\x08", GZIP, "unpack it"),
    (0, b"\x28\xb5\x2f\xfd", ZSTD, "unpack it"),
    (0, b"PAR1", PARQUET, "pass format=\"parquet\""),
    (0, b"ARROW1", "an Arrow file", "pass format=\"arrow\""),
    (0, b"FEA1", "a Feather 1 file, which is not supported", "rewrite it with pyarrow.feather"),
    (0, b"\x93NUMPY", "a .npy file", "pass format=\"npy\""),
    (0, b"\x89HDF\r\n", "an HDF5 file, which is not supported", "read it with h5py"),
    (0, b"NRRD000", "a NRRD volume, which is not supported", "convert it to NIfTI with SimpleITK"),
    (0, b"MMIDIDX", "Megatron's index of a token file", "open the .bin file beside it"),
    (0, b"LITPKDS", "a packed file of Lit-GPT, which is not supported", "save its ids as .npy"),
    (0, b"GGUF", "a GGUF model", "open the dataset's files only"),
    (128, b"DICM", "a DICOM file, which is not supported", "convert it to NIfTI with dcm2niix"),
    (257, b"ustar", TAR, "unpack it, or pass format=\"webdataset\""),
    (344, b"ni1\0", "the .hdr of a NIfTI pair, which is not supported", CONVERT_PAIR),
];

/// Compressions, archives and databases that no format reads, each with a tool that does.
const UNSUPPORTED: [(&[u8], &str, &str); 12] = [
    (b"\xfd7zXZ", "compressed with xz, which is not supported", "unpack it with xz -d"),
    (b"\x04\x22\x4d\x18", LZ4, "unpack it with lz4 -d"),
    (b"\x02\x21\x4c\x18", LZ4, "unpack it with lz4 -d"),
    (b"LZIP\x01", "compressed with lzip, which is not supported", "unpack it with lzip -d"),
    (b"\xff\x06\0\0sNaP", "compressed with Snappy, which is not supported", "use snzip -d"),
    (b"\x1f\x9d\x90", "a .Z file, which is not supported", "unpack it with uncompress"),
    (b"PK\x03\x04", ZIP, "unpack it with unzip, or pass format=\"npy\" if it is an .npz file"),
    (b"7z\xbc\xaf\x27\x1c", "a 7z archive, which is not supported", "unpack it with 7z x"),
    (b"Rar!\x1a\x07", "a RAR archive, which is not supported", "unpack it with unrar x"),
    (b"\xd0\xcf\x11\xe0", "an Office file, such as .xls, which is not supported", SAVE_AS_CSV),
    (b"SQLite format 3\0", "an SQLite database, which is not supported", "export it as CSV"),
    (b"Obj\x01", "an Avro file, which is not supported", "convert it to Parquet"),
];
/// Member names that identify a zip archive as an Office document.
const OFFICE_MEMBERS: [&str; 5] =
    ["[Content_Types].xml", "_rels/.rels", "docProps/", "xl/", "opendocument.spreadsheet"];
const SAVE_AS_CSV: &str = "save it as CSV, or convert it with pandas.read_excel";
const LZ4: &str = "compressed with lz4, which is not supported";

pub const GIT_LFS: &[u8] = b"version https://git-lfs";
pub const GZIP: &str = "compressed with gzip as a whole";
pub const ZSTD: &str = "compressed with zstd as a whole";
pub const TAR: &str = "a tar archive";
pub const ZIP: &str = "a zip archive, which is not supported";
pub const PARQUET: &str = "a Parquet file";
pub const CONVERT_PAIR: &str = "convert it with nibabel.save(nibabel.load(\"x.hdr\"), \"x.nii\")";

fn unsupported(head: &[u8]) -> Option<(&'static str, &'static str)> {
    let has = |name: &str| memchr::memmem::find(head, name.as_bytes()).is_some();
    Some(match head {
        [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, 0x26, ..] => {
            ("compressed with bzip2, which is not supported", "unpack it with bzip2 -d")
        }
        [0x5d, 0, 0, _, _, 0xff, 0xff, 0xff, ..] => {
            ("compressed with LZMA, which is not supported", "unpack it with xz -d")
        }
        [b'P', b'K', 3, 4, ..] if OFFICE_MEMBERS.into_iter().any(has) => {
            ("an Office file, such as .xlsx or .ods, which is not supported", SAVE_AS_CSV)
        }
        _ => {
            let (_, what, advice) = UNSUPPORTED.iter().find(|entry| head.starts_with(entry.0))?;
            (*what, *advice)
        }
    })
}

/// Fails if `head` starts an unsupported compression, archive or database.
pub fn refuse_unsupported(head: &[u8]) -> Result<(), Fault> {
    unsupported(head).map(fault).map_or(Ok(()), Err)
}

fn fault((what, advice): (&str, &str)) -> Fault {
    Fault::bad_data(format!("it is {what}; {advice}"))
}

/// A description of the file that starts with `head`, and advice, if its format is known.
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
        _ => unsupported(head),
    }
}

/// The error for a file that is of a known format, other than one of `expected`.
pub fn other_format(head: &[u8], expected: &[&str]) -> Option<Fault> {
    identify(head).filter(|(what, _)| !expected.contains(what)).map(fault)
}
