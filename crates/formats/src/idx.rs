//! IDX, the format of MNIST: two zero bytes, a type code, the number of dimensions, each
//! dimension as a big-endian u32, then the big-endian elements.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{Array, DType, Error, Result, byte_len};
use feedline_format_core::arrays::Arrays;
use feedline_format_core::compression::Compression;
use feedline_format_core::magic;
use feedline_format_core::options::ReadOptions;
use feedline_format_core::spec::{Category, FormatSpec, Magic, Opener};
use feedline_format_core::tfrecord_framing::is_tfrecord;
use feedline_store::file::open_error;
use feedline_sys::open_regular;
use flate2::bufread::MultiGzDecoder;

pub const SPEC: FormatSpec = FormatSpec {
    names: &["idx"],
    category: Category::Arrays,
    extensions: &[],
    magic: &[Magic::Heuristic(has_magic)],
    can_grow: true,
    opener: Opener::LocalPath(|path, options| Ok(Arc::new(open(path, options)?))),
};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Whether the file has IDX's magic bytes, or is named like an IDX file.
pub fn is_idx(path: &Path) -> bool {
    let has_header = || {
        let mut head = Vec::new();
        open_maybe_gzipped(path).ok()?.take(64).read_to_end(&mut head).ok()?;
        Some(has_magic(&head) && !is_tfrecord(&head))
    };
    path.file_name().is_some_and(|name| name.to_string_lossy().contains("-ubyte"))
        || has_header() == Some(true)
}

fn has_magic(head: &[u8]) -> bool {
    matches!(head, [0, 0, 8..=14, 1..=8, ..])
}

/// Reads an IDX file into memory, with its labels file if it has one.
fn open(path: &Path, options: &ReadOptions) -> Result<Arrays> {
    let data = read_array(path, options)?;
    let mut notes = Vec::new();
    let columns = if data.shape().len() == 1 && options.labels.is_none() {
        match as_labels(&data) {
            Some(labels) => vec![("label".into(), labels?.into())],
            None => vec![("data".into(), data.into())],
        }
    } else {
        let name = if data.shape().len() >= 3 { "image" } else { "data" };
        let rows = data.shape()[0];
        let mut columns = vec![(name.into(), data.into())];
        match options.labels.clone().or_else(|| labels_beside(path)) {
            Some(labels) => {
                let labels = read_labels(&labels, rows, options)?;
                columns.push(("label".into(), labels.into()));
            }
            None => notes.push("no labels file was found beside it; name one with labels=".into()),
        }
        columns
    };
    let mut arrays = Arrays::new(columns, SPEC.name(), path.display().to_string())?;
    arrays.is_from_file = true;
    arrays.summary.notes = notes;
    Ok(arrays)
}

/// `train-images-idx3-ubyte.gz` goes with `train-labels-idx1-ubyte`, gzipped or not.
fn labels_beside(images: &Path) -> Option<PathBuf> {
    let name = images.file_name()?.to_str()?;
    let (before, after) = name.strip_suffix(".gz").unwrap_or(name).rsplit_once("images")?;
    let after = after.replace("idx3", "idx1").replace("idx4", "idx1");
    ["", ".gz"]
        .into_iter()
        .map(|suffix| images.with_file_name(format!("{before}labels{after}{suffix}")))
        .find(|path| path.exists() && !path.is_dir())
}

fn read_labels(path: &Path, rows: usize, options: &ReadOptions) -> Result<Array> {
    let labels = read_array(path, options)?;
    let count = labels.shape()[0];
    if count != rows {
        let path = path.display();
        return Err(Error::Source(format!("{path} has {count} labels for {rows} samples")));
    }
    as_labels(&labels).unwrap_or(Ok(labels))
}

/// Integer labels become int64, which is what loss functions take.
fn as_labels(array: &Array) -> Option<Result<Array>> {
    fn widen<T: feedline_core::Element + Into<i64>>(array: &Array) -> Option<Vec<i64>> {
        Some(array.as_slice::<T>()?.iter().map(|&label| label.into()).collect())
    }
    let widenings = [widen::<u8>, widen::<i8>, widen::<i16>, widen::<i32>];
    let labels = widenings.iter().find_map(|widen| widen(array))?;
    Some(Array::from_vec(labels, array.shape()))
}

fn read_array(path: &Path, options: &ReadOptions) -> Result<Array> {
    let damaged = |problem: String| Error::Source(format!("{}: {problem}", path.display()));
    let unreadable =
        |error: io::Error| damaged(format!("the file is truncated or damaged ({error})"));
    let mut reader = open_maybe_gzipped(path).map_err(|error| open_error(path, error))?;
    let Some((dtype, shape)) = read_header(&mut reader).map_err(unreadable)? else {
        let mut head = Vec::new();
        let file = open_maybe_gzipped(path).map_err(|error| open_error(path, error))?;
        file.take(magic::HEAD).read_to_end(&mut head).map_err(unreadable)?;
        let other = Compression::of(&head).err().or_else(|| magic::other_format(&head, &[]));
        let reason = "this file is not an IDX dataset; for images, open their folder";
        return Err(damaged(other.as_ref().map_or(reason, |fault| fault.reason()).into()));
    };
    let len = byte_len(dtype, &shape);
    let packed = path.metadata().map_err(|error| open_error(path, error))?.len();
    // Memory grows with the data that is really there, not with what the header claims.
    let mut bytes = Vec::new();
    while bytes.len() <= len {
        options.progress.check()?;
        let expansion = options.expansion().check(packed, bytes.len() as u64);
        expansion.map_err(|fault| damaged(fault.reason().into()))?;
        if reader.by_ref().take(4 << 20).read_to_end(&mut bytes).map_err(unreadable)? == 0 {
            break;
        }
    }
    if bytes.len() != len {
        let found = if bytes.len() < len { format!("only {}", bytes.len()) } else { "more".into() };
        return Err(damaged(format!(
            "the header promises {dtype}{shape:?}, or {len} bytes, but the file has {found}"
        )));
    }
    bytes.shrink_to_fit();
    if dtype.size() == 1 {
        return Array::from_shared(dtype, &shape, Arc::new(bytes));
    }
    let mut aligned = feedline_core::Buffer::copy_of(&bytes)?;
    if cfg!(target_endian = "little") {
        aligned.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    Array::from_shared(dtype, &shape, Arc::new(aligned))
}

fn open_maybe_gzipped(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(1 << 16, open_regular(path)?.0);
    if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        return Ok(Box::new(MultiGzDecoder::new(file)));
    }
    Ok(Box::new(file))
}

/// The type and shape, or `None` if the file is not IDX.
fn read_header(reader: &mut impl Read) -> io::Result<Option<(DType, Vec<usize>)>> {
    let mut magic = Vec::new();
    reader.take(4).read_to_end(&mut magic)?;
    let [0, 0, code, dimensions @ 1..=8] = magic[..] else { return Ok(None) };
    let dtype = match code {
        0x08 => DType::U8,
        0x09 => DType::I8,
        0x0b => DType::I16,
        0x0c => DType::I32,
        0x0d => DType::F32,
        0x0e => DType::F64,
        _ => return Ok(None),
    };
    let mut shape = Vec::new();
    for _ in 0..dimensions {
        let mut dimension = [0; 4];
        reader.read_exact(&mut dimension)?;
        shape.push(u32::from_be_bytes(dimension) as usize);
    }
    Ok(Some((dtype, shape)))
}
