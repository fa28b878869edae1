//! Writing one file of a shard, a block at a time.

use std::io::{self, Write};
use std::mem;

use arrow_ipc::CompressionType;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions};
use feedline_core::{Error, Result, Value};
use feedline_store::{Checks, Upload};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression as Codec;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::codec::frames::Framer;
use crate::codec::{KEY_FIELD, arrow, tar, tfrecord};
use crate::index::Map;
use crate::{Column, Compression, Manifest, ShardFormat, Type};

/// A sample with its values in the order of the manifest's columns.
pub struct Row {
    pub key: String,
    pub values: Vec<Value>,
}

/// A table's writer gives a page or a buffer at once. One of this size is a span of its own, so
/// that reading a column brings little else.
const LEAST_OWN_SPAN: usize = 4 << 10;
const LONGEST_SPAN: usize = 1 << 20;

/// A file with the checksums of its spans.
struct Checked {
    upload: Upload,
    checks: Checks,
    digest: crc_fast::Digest,
}

impl Checked {
    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.digest.update(bytes);
        self.upload.add(bytes)
    }

    fn span_len(&self) -> usize {
        (self.upload.bytes() - self.checks.start(self.checks.ends.len())) as usize
    }

    /// Ends the span, and says where.
    fn cut(&mut self) -> u64 {
        if self.span_len() > 0 {
            self.checks.ends.push(self.upload.bytes());
            self.checks.sums.push(self.digest.finalize_reset() as u32);
        }
        self.upload.bytes()
    }
}

impl Write for Checked {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(LONGEST_SPAN)];
        if bytes.len().max(self.span_len()) >= LEAST_OWN_SPAN {
            self.cut();
        }
        self.add(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Encoder {
    Plain(Checked),
    Framed(Checked, Framer),
    Parquet(Box<ArrowWriter<Checked>>),
    Arrow(Box<FileWriter<Checked>>),
}

/// How a tar or a TFRecord holds the group's columns.
struct Records<'a> {
    columns: Vec<(usize, &'a Column)>,
    /// They are there for a tar.
    members: Option<Vec<tar::Member>>,
    scratch: Vec<u8>,
}

pub struct GroupWriter<'a> {
    records: Records<'a>,
    encoder: Encoder,
    map: Map,
}

/// The libraries wrap what the file said.
fn failure(error: impl std::error::Error + 'static) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |&own| own.source());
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
    let settings = WriterProperties::builder()
        .set_compression(codec)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_column_dictionary_enabled(KEY_FIELD.into(), false);
    let blobs =
        columns.iter().filter(|(_, column)| matches!(column.kind, Type::Bytes | Type::Image));
    let plain = blobs.fold(settings, |settings, (_, column)| {
        settings.set_column_dictionary_enabled(column.name.as_str().into(), false)
    });
    plain.build()
}

impl Records<'_> {
    fn write(&mut self, row: &Row, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let fields = self.columns.iter().map(|&(at, column)| (column, &row.values[at]));
        match &self.members {
            Some(members) => {
                tar::write(&row.key, members.iter().zip(fields.map(|own| own.1)), sink)
            }
            None => tfrecord::write(&row.key, fields, &mut self.scratch, sink),
        }
    }

    fn end_mark(&self) -> &'static [u8] {
        if self.members.is_some() { &[0; 2 * tar::BLOCK] } else { &[] }
    }
}

impl<'a> GroupWriter<'a> {
    pub fn new(manifest: &'a Manifest, group: usize, upload: Upload) -> Result<Self> {
        let columns: Vec<_> = manifest.columns_of(group).collect();
        let each = || columns.iter().map(|own| own.1);
        let mut map = Map::default();
        let mut file = Checked { upload, checks: Checks::default(), digest: Checks::digest() };
        let encoder = match (manifest.format, manifest.compression) {
            (ShardFormat::Parquet, compression) => {
                let settings = parquet_settings(&columns, compression);
                let writer = ArrowWriter::try_new(file, arrow::schema(each()), Some(settings));
                Encoder::Parquet(Box::new(writer.map_err(failure)?))
            }
            (ShardFormat::Arrow, compression) => {
                let codec = compression.map(|compression| match compression {
                    Compression::Lz4 => CompressionType::LZ4_FRAME,
                    _ => CompressionType::ZSTD,
                });
                let writer =
                    IpcWriteOptions::default().try_with_compression(codec).and_then(|options| {
                        FileWriter::try_new_with_options(file, &arrow::schema(each()), options)
                    });
                let mut writer = writer.map_err(failure)?;
                map.blocks.push(writer.get_mut().cut());
                Encoder::Arrow(Box::new(writer))
            }
            (_, Some(compression)) => {
                let framer = Framer::new(compression)?;
                file.add(framer.start())?;
                (map.blocks, map.samples) = (vec![file.cut()], vec![0]);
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
                    file.cut();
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
                file.add(&framer.pack(&block)?)?;
                map.blocks.push(file.cut());
            }
            Encoder::Parquet(writer) => {
                writer.write(&batch(records)).and_then(|()| writer.flush()).map_err(failure)?
            }
            Encoder::Arrow(writer) => {
                writer.write(&batch(records)).map_err(failure)?;
                map.blocks.push(writer.get_mut().cut());
            }
        }
        Ok(())
    }

    /// The file is still to be put in its place.
    pub fn finish(mut self) -> Result<(Upload, Map)> {
        let end_mark = self.records.end_mark();
        let mut file = match self.encoder {
            Encoder::Plain(mut file) => file.add(end_mark).map(|()| file)?,
            Encoder::Framed(mut file, mut framer) => {
                file.add(&framer.pack(end_mark)?)?;
                file.add(&framer.end()).map(|()| file)?
            }
            Encoder::Parquet(writer) => writer.into_inner().map_err(failure)?,
            Encoder::Arrow(writer) => writer.into_inner().map_err(failure)?,
        };
        file.cut();
        self.map.checks = mem::take(&mut file.checks);
        Ok((file.upload, self.map))
    }
}
