//! Finding an array in its file: plain, gzipped, or a member of an .npz archive.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Buffer, Fault};
use feedline_format_core::array_header::Header;
use feedline_format_core::{magic, npy};
use feedline_store::file::{read_fault, stream_fault};
use feedline_store::stamp;
use feedline_sys::open_regular;
use flate2::CrcReader;
use flate2::read::{DeflateDecoder, MultiGzDecoder};
use zip::ZipArchive;

use super::nifti;
use crate::npz::{self, zip_fault};

/// Deflate cannot compress better, so a header that claims more is wrong.
const MAX_DEFLATE_RATIO: u64 = 1100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    Npy,
    Npz,
    Nifti,
}

impl FileType {
    /// The type that a file name implies, and the name without its extension.
    pub fn of(name: &str) -> Option<(Self, &str)> {
        let endings = [".npy", ".npz", ".nii", ".nii.gz"];
        let kinds = [Self::Npy, Self::Npz, Self::Nifti, Self::Nifti];
        endings.into_iter().zip(kinds).find_map(|(ending, kind)| {
            let (stem, end) = name.split_at_checked(name.len().checked_sub(ending.len())?)?;
            end.eq_ignore_ascii_case(ending).then_some((kind, stem))
        })
    }
}

#[derive(Clone, Copy, Debug)]
enum StreamCodec {
    Plain,
    Gzip,
    Deflate { checksum: u32 },
}

/// One array of one version of a file.
#[derive(Debug)]
pub struct ArrayLocation {
    pub path: PathBuf,
    pub header: Header,
    /// The file's [`stamp`].
    pub stamp: u64,
    /// The file's inode number and modification time.
    pub written: (u64, Option<SystemTime>),
    packing: StreamCodec,
    /// The offset and length of the stored array, including its header.
    start: u64,
    len: u64,
}

fn open_archive(file: &File) -> Result<ZipArchive<BufReader<&File>>, Fault> {
    ZipArchive::new(BufReader::new(file)).map_err(|error| {
        let mut head = [0; magic::HEAD as usize];
        let len = file.read_at(&mut head, 0).unwrap_or(0);
        magic::other_format(&head[..len], &[magic::ZIP]).unwrap_or_else(|| zip_fault(error))
    })
}

fn arrays_in(archive: &ZipArchive<BufReader<&File>>) -> Vec<String> {
    archive.file_names().filter_map(|name| Some(name.strip_suffix(".npy")?.to_owned())).collect()
}

/// The names of the arrays in an .npz file.
pub fn members(path: &Path) -> Result<Vec<String>, Fault> {
    Ok(arrays_in(&open_archive(&open_regular(path).map_err(read_fault)?.0)?))
}

impl ArrayLocation {
    /// Reads the header. In an archive it reads `member`, or with `or_only`, the only member.
    pub fn open(path: PathBuf, member: &str, or_only: bool) -> Result<(Self, File), Fault> {
        let (file, metadata) = open_regular(&path).map_err(read_fault)?;
        let kind = FileType::of(&path.to_string_lossy()).map(|(kind, _)| kind);
        let (packing, start, len) = if kind == Some(FileType::Npz) {
            let (packing, start, len) = find_member(&file, member, or_only)?;
            (packing, start, len.min(metadata.len().saturating_sub(start)))
        } else {
            let mut magic = [0; 2];
            file.read_exact_at(&mut magic, 0).map_err(stream_fault)?;
            let packing =
                if magic == [0x1f, 0x8b] { StreamCodec::Gzip } else { StreamCodec::Plain };
            (packing, 0, metadata.len())
        };
        let read_header =
            if kind == Some(FileType::Nifti) { nifti::read_header } else { npy::read_npy_header };
        let header = read_header(&mut unpacked(&file, packing, start, len)?)?;
        let ratio = if matches!(packing, StreamCodec::Plain) { 1 } else { MAX_DEFLATE_RATIO };
        if header.end() > len.saturating_mul(ratio) {
            return Err(header.too_short(&format!("it has {len}")));
        }
        let written = (metadata.ino(), metadata.modified().ok());
        Ok((Self { path, header, stamp: stamp(&metadata), written, packing, start, len }, file))
    }

    /// The file offset of the elements, if they are uncompressed.
    pub fn plain_offset(&self) -> Option<usize> {
        matches!(self.packing, StreamCodec::Plain)
            .then_some((self.start + self.header.offset) as usize)
    }

    /// Identifies this version of this array.
    pub fn version(&self) -> u64 {
        let path = hash_bytes(self.path.as_os_str().as_encoded_bytes());
        combine(combine(self.stamp, self.start), path)
    }

    /// All elements as they are stored. The stream is read to its end, where its checksum is.
    pub fn unpack(&self) -> Result<Buffer, Fault> {
        let (file, _) = open_regular(&self.path).map_err(read_fault)?;
        let mut stream = CrcReader::new(unpacked(&file, self.packing, self.start, self.len)?);
        let mut elements = Buffer::zeroed(self.header.data_bytes())?;
        io::copy(&mut (&mut stream).take(self.header.offset), &mut io::sink())
            .and_then(|_| stream.read_exact(&mut elements))
            .map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => self.header.too_short("it unpacks to fewer"),
                _ => stream_fault(error),
            })?;
        io::copy(&mut stream, &mut io::sink()).map_err(stream_fault)?;
        match self.packing {
            StreamCodec::Deflate { checksum } if checksum != stream.crc().sum() => {
                Err(Fault::bad_data("it is damaged: its checksum is wrong"))
            }
            _ => Ok(elements),
        }
    }
}

fn find_member(file: &File, wanted: &str, or_only: bool) -> Result<(StreamCodec, u64, u64), Fault> {
    let mut archive = open_archive(file)?;
    let names = arrays_in(&archive);
    let name = match &names[..] {
        [only] if or_only => only,
        _ => wanted,
    };
    let number = archive.index_for_name(&format!("{name}.npy"));
    let number = number
        .ok_or_else(|| Fault::bad_data(format!("it has no array {wanted:?}, only {names:?}")))?;
    let member = archive.by_index_raw(number).map_err(zip_fault)?;
    let checksum = npz::deflate_checksum(&member)?;
    let packing = checksum.map_or(StreamCodec::Plain, |checksum| StreamCodec::Deflate { checksum });
    Ok((packing, member.data_start().unwrap_or(0), member.compressed_size()))
}

fn unpacked(
    mut file: &File,
    packing: StreamCodec,
    start: u64,
    len: u64,
) -> Result<Box<dyn Read + '_>, Fault> {
    file.seek(SeekFrom::Start(start)).map_err(read_fault)?;
    Ok(match packing {
        StreamCodec::Plain => Box::new(file.take(len)),
        StreamCodec::Gzip => Box::new(MultiGzDecoder::new(file)),
        StreamCodec::Deflate { .. } => Box::new(DeflateDecoder::new(file.take(len))),
    })
}
