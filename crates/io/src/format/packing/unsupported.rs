//! Compressions, archives and table formats that are recognised but not read.

use feedline_core::Fault;

const SAVE_AS_CSV: &str = "save it as CSV, or convert it with pandas.read_excel";

/// Fails, with the tool that reads it, if a file that starts with `head` is one of these.
pub fn refuse(head: &[u8]) -> Result<(), Fault> {
    let compressions: [(&[&[u8]], &str, &str); 5] = [
        (&[b"\xfd7zXZ"], "xz", "xz -d"),
        (&[b"\x04\x22\x4d\x18", b"\x02\x21\x4c\x18"], "lz4", "lz4 -d"),
        (&[b"LZIP\x01"], "lzip", "lzip -d"),
        (&[b"\xff\x06\0\0sNaP"], "Snappy", "snzip -d"),
        (&[b"\x1f\x9d\x90"], "Unix compress", "uncompress"),
    ];
    let compression = match head {
        [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, 0x26, ..] => Some(("bzip2", "bzip2 -d")),
        [0x5d, 0, 0, _, _, 0xff, 0xff, 0xff, ..] => Some(("LZMA", "xz -d")),
        _ => (compressions.iter())
            .find(|(magics, ..)| magics.iter().any(|magic| head.starts_with(magic)))
            .map(|&(_, name, tool)| (name, tool)),
    };
    if let Some((name, tool)) = compression {
        return Err(Fault::bad_data(format!(
            "it is compressed with {name}, which is not supported; unpack it with {tool}, or \
             recompress it with gzip or zstd"
        )));
    }
    let has = |name: &str| memchr::memmem::find(head, name.as_bytes()).is_some();
    let (format, remedy) = match head {
        [b'P', b'K', 3, 4, ..] => {
            if has("opendocument.spreadsheet") {
                ("an OpenDocument spreadsheet (.ods)", SAVE_AS_CSV)
            } else if ["[Content_Types].xml", "_rels/.rels", "docProps/", "xl/"]
                .into_iter()
                .any(has)
            {
                ("an Office file, such as an Excel workbook (.xlsx)", SAVE_AS_CSV)
            } else {
                ("a zip archive", "unpack it with unzip")
            }
        }
        [0xd0, 0xcf, 0x11, 0xe0, 0xa1, 0xb1, ..] => {
            ("an Office file, such as an Excel workbook (.xls)", SAVE_AS_CSV)
        }
        [b'7', b'z', 0xbc, 0xaf, 0x27, 0x1c, ..] => ("a 7z archive", "unpack it with 7z x"),
        [b'R', b'a', b'r', b'!', 0x1a, 7, ..] => ("a RAR archive", "unpack it with unrar x"),
        _ if head.starts_with(b"SQLite format 3\0") => {
            ("an SQLite database", "export a table as CSV with sqlite3")
        }
        _ if head.starts_with(b"Obj\x01") && has("avro.") => {
            ("an Avro file", "convert it to Parquet, as with polars.read_avro")
        }
        _ => return Ok(()),
    };
    Err(Fault::bad_data(format!("it is {format}, which is not supported; {remedy}")))
}
