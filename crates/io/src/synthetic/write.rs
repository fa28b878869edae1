//! Writes files of random bytes, which no store can compress or deduplicate.

use std::io::{self, Write};

use feedline_core::seed::{Rng, hash_bytes};
use feedline_core::{Buffer, DType, Progress, Result, Value};
use feedline_format_core::npy::npy_header;
use feedline_packed::{Column, Type, write_tfrecord};
use feedline_store::{Address, Object, write_error};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

const CHUNK_BYTES: u64 = 1 << 20;
/// An upper bound on the bytes that a container adds to a record.
const MAX_OVERHEAD: u64 = 1024;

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

/// A synthetic file. Its name seeds its contents.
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
        object.size.is_multiple_of(self.records) && (least..least + MAX_OVERHEAD).contains(&each)
    }

    /// Writes the file durably into `folder`, and counts its records' bytes as progress.
    pub fn write(&self, folder: &Address, progress: &Progress) -> Result<()> {
        let mut upload = folder.join(&self.name).upload(folder)?;
        let mut rng = Rng::new(hash_bytes(self.name.as_bytes()));
        match self.container {
            Container::Raw => {
                self.write_random(&mut upload, &mut rng, progress).map_err(write_error)?
            }
            Container::Npz => {
                self.write_npz(&mut upload, &mut rng, progress).map_err(write_error)?
            }
            Container::TfRecord => {
                let mut scratch = Vec::new();
                let column =
                    Column { name: "image".into(), kind: Type::Bytes, ..Column::default() };
                for record in 0..self.records {
                    let mut bytes = Buffer::zeroed(self.record_bytes as usize)?;
                    fill(&mut bytes, &mut rng);
                    let fields = [(&column, &Value::Bytes(bytes))];
                    let key = format!("{record:08}");
                    write_tfrecord(&key, fields.into_iter(), &mut scratch, &mut |it| {
                        upload.add(it)
                    })?;
                    progress.count_samples(self.record_bytes);
                }
            }
        }
        upload.finish()
    }

    fn write_random(
        &self,
        to: &mut dyn Write,
        rng: &mut Rng,
        progress: &Progress,
    ) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK_BYTES.min(self.record_bytes) as usize];
        for start in (0..self.record_bytes).step_by(CHUNK_BYTES as usize) {
            let chunk = &mut chunk[..CHUNK_BYTES.min(self.record_bytes - start) as usize];
            fill(chunk, rng);
            to.write_all(chunk)?;
            progress.count_samples(chunk.len() as u64);
        }
        Ok(())
    }

    fn write_npz(&self, to: &mut impl Write, rng: &mut Rng, progress: &Progress) -> io::Result<()> {
        let mut archive = ZipWriter::new_stream(to);
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        archive.start_file("x.npy", options)?;
        archive.write_all(&npy_header(DType::U8, &[self.record_bytes as usize]))?;
        self.write_random(&mut archive, rng, progress)?;
        archive.finish().map(drop).map_err(Into::into)
    }
}
