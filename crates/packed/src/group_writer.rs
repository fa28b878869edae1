//! Writing one file of a shard, a block at a time.

use std::io::{self, Write};

use arrow_ipc::CompressionType;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions};
use feedline_core::{Error, Result, Value};
use feedline_store::{SpanChecksums, Upload};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression as Codec;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::codec::frames::Framer;
use crate::codec::{KEY_FIELD, arrow, tar, tfrecord};
use crate::index::FileMap;
use crate::{Column, Compression, Manifest, ShardFormat, Type};

/// A sample with its values in the order of the manifest's columns.
pub struct Row {
    pub key: String,
    pub values: Vec<Value>,
}

/// A table's writer writes a page or a buffer at once. One of this size gets a separate span, so
/// that reading a column fetches little else.
const MIN_SEPARATE_SPAN: usize = 4 << 10;
const MAX_SPAN: usize = 1 << 20;

/// A file with the checksums of its spans.
struct ChecksummedFile {
    upload: Upload,
    checksums: SpanChecksums,
    digest: crc_fast::Digest,
}

impl ChecksummedFile {
    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.digest.update(bytes);
        self.upload.add(bytes)
    }

    fn span_len(&self) -> usize {
        (self.upload.bytes() - self.checksums.start(self.checksums.ends.len())) as usize
    }

    /// Ends the current span, and returns its end.
    fn end_span(&mut self) -> u64 {
        if self.span_len() > 0 {
            self.checksums.ends.push(self.upload.bytes());
            self.checksums.sums.push(self.digest.finalize_reset() as u32);
        }
        self.upload.bytes()
    }
}

impl Write for ChecksummedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_SPAN)];
        if bytes.len().max(self.span_len()) >= MIN_SEPARATE_SPAN {
            self.end_span();
        }
        self.add(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Encoder {
    Plain(ChecksummedFile),
    Framed(ChecksummedFile, Framer),
    Parquet(Box<ArrowWriter<ChecksummedFile>>),
    Arrow(Box<FileWriter<ChecksummedFile>>),
}

/// How a tar or a TFRecord stores the group's columns.
struct Records<'a> {
    columns: Vec<(usize, &'a Column)>,
    /// Set for a tar.
    members: Option<Vec<tar::Member>>,
    scratch: Vec<u8>,
}

pub struct GroupWriter<'a> {
    records: Records<'a>,
    encoder: Encoder,
    map: FileMap,
}

/// Recovers the upload's error, which the libraries wrap.
fn library_error(error: impl std::error::Error + 'static) -> Error {
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |&entry| entry.source());
    let mut ours =
        causes.filter_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref());
    ours.next().cloned().unwrap_or_else(|| Error::Source(format!("cannot write a shard: {error}")))
}

fn parquet_settings(
    columns: &[(usize, &Column)],
    compression: Option<Compression>,
) -> WriterProperties {
    let codec = match compression {
        None => Codec::UNCOMPRESSED,
        Some(Compression::Gzip) => Codec::GZIP(Default::default()),
        Some(Compression::Zstd) => Codec::ZSTD(Default::default()),
        Some(Compression::Lz4) => Codec::LZ4_RAW,
        Some(Compression::Snappy) => Codec::SNAPPY,
    };
    let mut settings = WriterProperties::builder()
        .set_compression(codec)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_column_dictionary_enabled(KEY_FIELD.into(), false);
    for (_, column) in columns {
        if matches!(column.kind, Type::Bytes | Type::Image) {
            settings = settings.set_column_dictionary_enabled(column.name.as_str().into(), false);
        }
    }
    settings.build()
}

impl Records<'_> {
    fn write(&mut self, row: &Row, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let fields = self.columns.iter().map(|&(at, column)| (column, &row.values[at]));
        match &self.members {
            Some(members) => {
                tar::write(&row.key, members.iter().zip(fields.map(|entry| entry.1)), sink)
            }
            None => tfrecord::write(&row.key, fields, &mut self.scratch, sink),
        }
    }

    fn trailer(&self) -> &'static [u8] {
        if self.members.is_some() { &[0; 2 * tar::BLOCK] } else { &[] }
    }
}

impl<'a> GroupWriter<'a> {
    pub fn new(manifest: &'a Manifest, group: usize, upload: Upload) -> Result<Self> {
        let columns: Vec<_> = manifest.columns_of(group).collect();
        let each = || columns.iter().map(|entry| entry.1);
        let mut map = FileMap::default();
        let digest = SpanChecksums::digest();
        let mut file = ChecksummedFile { upload, checksums: SpanChecksums::default(), digest };
        let encoder = match (manifest.format, manifest.compression) {
            (ShardFormat::Parquet, compression) => {
                let settings = parquet_settings(&columns, compression);
                let writer = ArrowWriter::try_new(file, arrow::schema(each()), Some(settings));
                Encoder::Parquet(Box::new(writer.map_err(library_error)?))
            }
            (ShardFormat::Arrow, compression) => {
                let codec = compression.map(|compression| match compression {
                    Compression::Lz4 => CompressionType::LZ4_FRAME,
                    _ => CompressionType::ZSTD,
                });
                let options = IpcWriteOptions::default().try_with_compression(codec);
                let options = options.map_err(library_error)?;
                let writer =
                    FileWriter::try_new_with_options(file, &arrow::schema(each()), options);
                let mut writer = writer.map_err(library_error)?;
                map.blocks.push(writer.get_mut().end_span());
                Encoder::Arrow(Box::new(writer))
            }
            (_, Some(compression)) => {
                let framer = Framer::new(compression)?;
                file.add(framer.start())?;
                map.blocks.push(file.end_span());
                map.samples.push(0);
                Encoder::Framed(file, framer)
            }
            (_, None) => Encoder::Plain(file),
        };
        let members =
            (manifest.format == ShardFormat::Tar).then(|| each().map(tar::Member::new).collect());
        Ok(Self { records: Records { columns, members, scratch: Vec::new() }, encoder, map })
    }

    pub fn write_block(&mut self, rows: &[Row]) -> Result<()> {
        let Self { records, encoder, map } = self;
        let batch = |records: &Records<'_>| {
            let values = |at: usize| rows.iter().map(|row| &row.values[at]).collect();
            let fields = records.columns.iter().map(|&(at, column)| (column, values(at)));
            arrow::batch(rows.iter().map(|row| &*row.key), fields)
        };
        match encoder {
            Encoder::Plain(file) => {
                for row in rows {
                    records.write(row, &mut |bytes| file.add(bytes))?;
                    file.end_span();
                }
            }
            Encoder::Framed(file, framer) => {
                let mut block = Vec::new();
                let before = map.samples[map.samples.len() - 1];
                for row in rows {
                    records.write(row, &mut |bytes| {
                        block.extend_from_slice(bytes);
                        Ok(())
                    })?;
                    map.samples.push(before + block.len() as u64);
                }
                file.add(&framer.compress(&block)?)?;
                map.blocks.push(file.end_span());
            }
            Encoder::Parquet(writer) => writer
                .write(&batch(records))
                .and_then(|()| writer.flush())
                .map_err(library_error)?,
            Encoder::Arrow(writer) => {
                writer.write(&batch(records)).map_err(library_error)?;
                map.blocks.push(writer.get_mut().end_span());
            }
        }
        Ok(())
    }

    /// The caller must still finish the upload.
    pub fn finish(mut self) -> Result<(Upload, FileMap)> {
        let trailer = self.records.trailer();
        let mut file = match self.encoder {
            Encoder::Plain(mut file) => file.add(trailer).map(|()| file)?,
            Encoder::Framed(mut file, mut framer) => {
                file.add(&framer.compress(trailer)?)?;
                file.add(&framer.end()).map(|()| file)?
            }
            Encoder::Parquet(writer) => writer.into_inner().map_err(library_error)?,
            Encoder::Arrow(writer) => writer.into_inner().map_err(library_error)?,
        };
        file.end_span();
        self.map.checksums = file.checksums;
        Ok((file.upload, self.map))
    }
}
