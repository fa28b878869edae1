//! Files of token ids, bare, after a header or with Megatron's index, as windows or as documents.

mod header;
mod megatron;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, DType, Error, Fault, Field, Fingerprint, IGNORED_LABEL, Kind,
    NewArray, Result, Schema, Sink, Table, Value, parallel,
};
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::options::ReadOptions;
use feedline_format_core::spec::{Category, FormatSpec, Opener};
use feedline_store::sharded::{Cursor, Loaded, Shard, cut_into_blocks};
use feedline_store::{Object, is_url};
use feedline_sys::mmap::install_handler;
use feedline_sys::vectorised;

use self::header::Header;
use crate::mapped::MappedFile;

pub const SPEC: FormatSpec = FormatSpec {
    names: &["tokens"],
    category: Category::Arrays,
    extensions: &[],
    magic: &[],
    can_grow: false,
    opener: Opener::Shards(open),
};

const MAX_WINDOW: u64 = 1 << 26;
const ID_TYPES: [DType; 6] =
    [DType::U8, DType::U16, DType::I16, DType::U32, DType::I32, DType::I64];

/// How the tokens are divided into samples.
enum Split {
    /// The window length, and whether labels are the next tokens.
    Window(u64, bool),
    /// The token offset of each document, followed by the total.
    Documents(Vec<u64>),
}

struct Tokens {
    object: Arc<Object>,
    dtype: DType,
    /// The bytes before the first token, and the number of tokens.
    offset: u64,
    count: u64,
    split: Split,
    /// The fields: 0 for the ids and 1 for the labels.
    fields: Vec<usize>,
    map: Option<MappedFile>,
}

struct TokenFile(Arc<Tokens>);

/// The .bin file for a local path that is its .idx file or their common stem.
pub fn named_by(path: &Path) -> Option<PathBuf> {
    let is_index = path.extension().is_some_and(|extension| extension == "idx");
    let stem = if is_index { path.with_extension("") } else { path.into() };
    let [tokens, index] = ["bin", "idx"].map(|extension| stem.with_added_extension(extension));
    (!is_url(path) && (stem != path || !path.exists()) && tokens.is_file() && index.is_file())
        .then_some(tokens)
}

fn open(objects: &[Arc<Object>], opening: &mut Opening<'_>) -> Result<Opened> {
    let ReadOptions { window, dtype, .. } = *opening.options;
    if window.is_some_and(|window| !(1..=MAX_WINDOW).contains(&window)) {
        return Err(Error::Argument("window must be from 1 to 2^26".into()));
    }
    if let Some(other) = dtype.filter(|dtype| !ID_TYPES.contains(dtype)) {
        return Err(Error::Argument(format!(
            "dtype must be uint16, uint32, uint8, int16, int32 or int64, not {other}"
        )));
    }
    let length = [window.map(|window| window as usize)];
    let mut schema =
        Schema::new(vec![Field::ragged("input_ids", Kind::Tokens, DType::I64, &length)]);
    schema.fields.extend(window.map(|_| Field::ragged("labels", Kind::Array, DType::I64, &length)));
    let fields = feedline_format_core::projection::choose(&mut schema, opening.columns())?;
    let files = parallel::map(objects, |object| Tokens::open(object, opening, fields.clone()));
    let shard = |(_, tokens)| Box::new(TokenFile(Arc::new(tokens))) as Box<dyn Shard>;
    let shards = opening.sound(objects, files)?.into_iter().map(shard).collect();
    if schema.position("labels").is_some() && opening.options.shift_labels.is_none() {
        return Err(Error::shift_labels_required());
    }
    Ok((schema, shards))
}

impl Tokens {
    fn open(
        object: &Arc<Object>,
        opening: &Opening<'_>,
        fields: Vec<usize>,
    ) -> Result<Self, Fault> {
        let ReadOptions { window, dtype, .. } = *opening.options;
        let beside = object.name.strip_suffix(".bin").map(|stem| format!("{stem}.idx"));
        let beside =
            beside.map(|name| opening.root.join(&name).object(name)).transpose()?.flatten();
        let index = beside.map(|index| index.read(0..index.size)).transpose()?;
        let index = index.filter(|bytes| bytes.starts_with(megatron::MAGIC));
        let index = index.map(|bytes| megatron::Index::parse(&bytes)).transpose()?;
        let header = if index.is_some() { None } else { Header::read(object, dtype)? };
        let stated = (index.as_ref().map(|index| (".idx file", index.dtype)))
            .or(header.as_ref().map(|header| ("header", header.dtype)));
        let dtype = match (stated, dtype) {
            (Some((source, stored)), Some(given)) if stored != given => {
                return Err(Fault::fatal(format!(
                    "its {source} says {stored}, not {given}; leave out dtype"
                )));
            }
            (Some((_, dtype)), _) | (_, Some(dtype)) => dtype,
            _ => {
                return Err(Fault::fatal(
                    "if it has token ids, pass their dtype=, such as \"uint16\", and window=",
                ));
            }
        };
        let size = object.size;
        let each = dtype.size() as u64;
        let listed = index.as_ref().map(|index| index.starts[index.starts.len() - 1] * each);
        if let Some(listed) = listed.filter(|&listed| listed != size) {
            return Err(Fault::bad_data(format!(
                "it has {size} bytes, but its .idx file lists {listed}"
            )));
        }
        if header.is_none() && (!size.is_multiple_of(each) || size == 0) {
            return Err(Fault::bad_data(format!(
                "its {size} bytes are not a whole number of {dtype} tokens; it is empty or truncated, or has another dtype"
            )));
        }
        let (offset, count) =
            header.map_or((0, size / each), |stored| (stored.offset, stored.count));
        let split = match (window, index) {
            (Some(window), _) => Split::Window(window, opening.options.shifts_labels()),
            (None, Some(index)) => Split::Documents(index.starts),
            (None, None) => {
                return Err(Fault::fatal(
                    "it has no index of documents; pass window=, the tokens of a sample",
                ));
            }
        };
        let map = MappedFile::new(object);
        Ok(Self { object: object.clone(), dtype, offset, count, split, fields, map })
    }

    /// The byte range that `rows` need.
    fn bytes_of(&self, rows: Range<u64>) -> Range<u64> {
        let (start, end) = match &self.split {
            Split::Window(len, is_shifted) => {
                (rows.start * len, rows.end * len + u64::from(*is_shifted))
            }
            Split::Documents(starts) => (starts[rows.start as usize], starts[rows.end as usize]),
        };
        let byte = |token: u64| self.offset + token.min(self.count) * self.dtype.size() as u64;
        byte(start)..byte(end)
    }

    /// Fills the start of `output` with the ids in `bytes`, and returns how many were written.
    #[inline(always)]
    fn widen(&self, bytes: &[u8], output: &mut [i64]) -> usize {
        #[inline(always)]
        fn each<const N: usize>(bytes: &[u8], output: &mut [i64], id: impl Fn([u8; N]) -> i64) {
            output.iter_mut().zip(bytes.as_chunks().0).for_each(|(to, &raw)| *to = id(raw));
        }
        match self.dtype {
            DType::U8 => each(bytes, output, |[raw]| raw.into()),
            DType::U16 => each(bytes, output, |raw| u16::from_le_bytes(raw).into()),
            DType::I16 => each(bytes, output, |raw| i16::from_le_bytes(raw).into()),
            DType::U32 => each(bytes, output, |raw| u32::from_le_bytes(raw).into()),
            DType::I32 => each(bytes, output, |raw| i32::from_le_bytes(raw).into()),
            _ => each(bytes, output, i64::from_le_bytes),
        }
        output.len().min(bytes.len() / self.dtype.size())
    }

    /// Writes one field of the row that is stored in `bytes`.
    fn write_field(&self, field: usize, bytes: &[u8], output: &mut dyn Sink) -> Result<(), Fault> {
        let is_labels = self.fields[field] == 1;
        let (len, skipped) = match self.split {
            Split::Window(len, is_shifted) => (len as usize, usize::from(is_shifted && is_labels)),
            Split::Documents(_) => (bytes.len() / self.dtype.size(), 0),
        };
        let output = output.claim(DType::I64, &[len])?;
        if len > 0 {
            let output = bytemuck::cast_slice_mut(output);
            let filled = vectorised(
                #[inline(always)]
                || self.widen(&bytes[skipped * self.dtype.size()..], output),
            );
            output[filled..].fill(if is_labels { IGNORED_LABEL } else { 0 });
        }
        Ok(())
    }

    fn field(&self, field: usize, bytes: &[u8]) -> Result<Value, Fault> {
        let mut array = NewArray::default();
        self.write_field(field, bytes, &mut array)?;
        Ok(Value::Array(array.finish().expect("it has been written")))
    }

    fn mapped(&self, row: usize) -> &[u8] {
        let Range { start, end } = self.bytes_of(row as u64..row as u64 + 1);
        let map = self.map.as_ref().expect("only a mapped file is a table");
        &map.bytes()[start as usize..end as usize]
    }
}

impl Table for Tokens {
    fn column(&self, _: usize) -> Option<ArrayView<'_>> {
        None
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        self.field(field, self.mapped(row))
    }

    fn write(&self, field: usize, row: usize, output: &mut dyn Sink) -> Result<bool, Fault> {
        self.write_field(field, self.mapped(row), output).map(|()| true)
    }

    fn verify(&self) -> Result<(), Fault> {
        self.map.as_ref().map_or(Ok(()), MappedFile::verify)
    }
}

impl Shard for TokenFile {
    fn object(&self) -> Option<&Object> {
        Some(&self.0.object)
    }

    fn fingerprint(&self) -> Fingerprint {
        let window = if let Split::Window(len, _) = self.0.split { len } else { 0 };
        let keys = combine(hash_bytes(self.name().as_bytes()), self.rows());
        let sizes = self.0.count * self.0.dtype.size() as u64;
        Fingerprint { keys: combine(keys, window), sizes, selection: 0 }
    }

    fn rows(&self) -> u64 {
        match &self.0.split {
            Split::Window(len, is_shifted) => {
                self.0.count.saturating_sub(u64::from(*is_shifted)).div_ceil(*len)
            }
            Split::Documents(starts) => starts.len() as u64 - 1,
        }
    }

    fn access(&self) -> Access {
        if self.is_remote() { Access::Ranges } else { Access::Direct }
    }

    fn blocks(&self) -> Vec<Block> {
        cut_into_blocks(self.rows(), false, |row| self.0.bytes_of(row..row).start)
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        let bytes = self.0.bytes_of(rows);
        Some(bytes.end - bytes.start)
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        self.0.object.read(self.0.bytes_of(rows)).map(Loaded::Bytes)
    }

    fn parse(
        &self,
        bytes: &Bytes,
        first: u64,
        row: u64,
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        let origin = self.0.bytes_of(first..first).start;
        let Range { start, end } = self.0.bytes_of(row..row + 1);
        let bytes = &bytes[(start - origin) as usize..(end - origin) as usize];
        for field in 0..self.0.fields.len() {
            values.push(self.0.field(field, bytes)?);
        }
        Ok(())
    }

    fn is_tabular(&self) -> bool {
        self.0.map.is_some()
    }

    fn resident(&self) -> Option<Arc<dyn Table>> {
        self.0.map.as_ref()?;
        install_handler();
        Some(self.0.clone())
    }

    fn token_count(&self, row: u64) -> Option<u64> {
        let Split::Documents(starts) = &self.0.split else { return None };
        (!self.is_remote()).then(|| starts[row as usize + 1] - starts[row as usize])
    }

    fn copy_tokens(&self, row: u64, start: u64, output: &mut [i64]) -> Result<(), Fault> {
        let each = self.0.dtype.size() as u64;
        let first = self.0.bytes_of(row..row + 1).start + start * each;
        self.0.widen(&self.0.object.read(first..first + output.len() as u64 * each)?, output);
        Ok(())
    }
}
