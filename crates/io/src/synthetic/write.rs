//! Writing files of random bytes, which no store can compress or share.

use std::io::{self, Write};

use feedline_core::seed::{Rng, hash_bytes};
use feedline_core::{Buffer, DType, Progress, Result, Value};
use feedline_format_core::npy::npy_header;
use feedline_packed::{Column, Type, write_tfrecord};
use feedline_store::{Address, Object, write_error};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

const PIECE: u64 = 1 << 20;
/// What a container adds to a record is always less.
const MOST_OVERHEAD: u64 = 1024;

/// The format of a synthetic file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Container {
    /// An archive of one uint8 array, `x`.
    Npz,
    /// Examples with one string, `image`.
    TfRecord,
    /// Bytes without any framing.
    Raw,
}

/// A file whose contents follow from its name.
#[derive(Clone, Debug)]
pub struct MadeFile {
    /// Its path from the folder.
    pub name: String,
    /// Its format.
    pub container: Container,
    /// How many records it has.
    pub records: u64,
    /// The size of each record.
    pub record_bytes: u64,
}

fn fill(bytes: &mut [u8], rng: &mut Rng) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().for_each(|word| *word = rng.bits().to_le_bytes());
    rest.fill(rng.bits() as u8);
}

impl MadeFile {
    /// Whether `object` has a size that this file could have.
    pub fn fits(&self, object: &Object) -> bool {
        let each = object.size / self.records;
        let least = self.record_bytes + if self.container == Container::Raw { 0 } else { 16 };
        object.size.is_multiple_of(self.records) && (least..least + MOST_OVERHEAD).contains(&each)
    }

    /// Writes it into `folder` for good. Its records' bytes count as progress.
    pub fn write(&self, folder: &Address, progress: &Progress) -> Result<()> {
        let mut upload = folder.join(&self.name).upload(folder)?;
        let mut rng = Rng::new(hash_bytes(self.name.as_bytes()));
        match self.container {
            Container::Raw => {
                self.write_noise(&mut upload, &mut rng, progress).map_err(write_error)?
            }
            Container::Npz => {
                self.write_npz(&mut upload, &mut rng, progress).map_err(write_error)?
            }
            Container::TfRecord => {
                let name = "image".into();
                let kind = Type::Bytes;
                let mut scratch = Vec::new();
                let column = Column {
                    name,
                    kind,
                    nullable: false,
                    classes: None,
                    volume_channels_last: None,
                };
                for record in 0..self.records {
                    let mut bytes = Buffer::zeroed(self.record_bytes as usize)?;
                    fill(&mut bytes, &mut rng);
                    let fields = [(&column, &Value::Bytes(bytes))];
                    write_tfrecord(
                        &format!("{record:08}"),
                        fields.into_iter(),
                        &mut scratch,
                        &mut |part| upload.add(part),
                    )?;
                    progress.count_samples(self.record_bytes);
                }
            }
        }
        upload.finish()
    }

    fn write_noise(
        &self,
        to: &mut impl Write,
        rng: &mut Rng,
        progress: &Progress,
    ) -> io::Result<()> {
        let mut piece = vec![0; PIECE.min(self.record_bytes) as usize];
        for start in (0..self.record_bytes).step_by(PIECE as usize) {
            let piece = &mut piece[..PIECE.min(self.record_bytes - start) as usize];
            fill(piece, rng);
            to.write_all(piece)?;
            progress.count_samples(piece.len() as u64);
        }
        Ok(())
    }

    fn write_npz(&self, to: &mut impl Write, rng: &mut Rng, progress: &Progress) -> io::Result<()> {
        let mut archive = ZipWriter::new_stream(to);
        archive.start_file(
            "x.npy",
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored),
        )?;
        archive.write_all(&npy_header(DType::U8, &[self.record_bytes as usize]))?;
        self.write_noise(&mut archive, rng, progress)?;
        archive.finish().map(drop).map_err(Into::into)
    }
}
