//! The formats of datasets, each opened and read as a user would.

use std::path::PathBuf;

use crc_fast::CrcAlgorithm;
use feedline::{CsvHeader, DType, Dataset, Format, Loader, LoaderOptions, OnError, OpenOptions};

use crate::scratch::{emptied, write};

const MAX_SAMPLES: u64 = 12;

fn options(format: Format) -> OpenOptions {
    let mut options = OpenOptions::default();
    options.format = Some(format);
    options
}

/// By the sample and by the batch, since tables have a path of their own for that.
fn read(data: &Dataset) -> feedline::Result<()> {
    let some = (0..data.len().min(MAX_SAMPLES)).chain(data.len().checked_sub(1));
    for index in some.clone() {
        let _ = (data.key(index), data.sample(index, 0, 0));
    }
    let mut options = LoaderOptions::new(MAX_SAMPLES / 2);
    (options.workers, options.memory) = (Some(0), Some(1 << 28));
    (options.on_error, options.prefetch_next_epoch) = (OnError::Replace, false);
    Loader::new(&data.select(some)?, &options)?.iter().try_for_each(|batch| batch.map(drop))
}

fn open_and_read(path: PathBuf, options: &OpenOptions) {
    let _ = feedline::open_with(path, options).and_then(|data| read(&data));
}

fn one_file(name: &str, bytes: &[u8], options: &OpenOptions) {
    open_and_read(write(emptied().join(name), bytes), options);
}

/// A file whose name says nothing, alone or as one that `save_to_disk`'s state may list.
fn unnamed(choice: usize, bytes: &[u8]) {
    let folder = emptied().join("data");
    let path = write(folder.join("rows"), if choice % 2 == 1 { b"{\"a\": 1}" } else { bytes });
    if choice % 2 == 1 {
        write(folder.join("state.json"), bytes);
    }
    open_and_read(if choice % 2 == 1 { folder } else { path }, &OpenOptions::default());
}

pub fn tar(choice: usize, bytes: &[u8]) {
    // A fuzzer cannot guess checksums.
    let mut bytes = bytes.to_vec();
    for header in bytes.chunks_exact_mut(512).filter(|block| block[257..262] == *b"ustar") {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    let mut options = options(Format::WebDataset);
    options.split_at_last_dot = choice % 2 == 1;
    one_file("data.tar", &bytes, &options);
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    let sum = crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, bytes) as u32;
    sum.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// A file as it is, or records between `#|` that are given sound frames.
pub fn tfrecord(choice: usize, bytes: &[u8]) {
    let mut framed = Vec::new();
    let mut rest = bytes;
    while !rest.is_empty() {
        let end = rest.windows(2).position(|two| two == b"#|").unwrap_or(rest.len());
        let len = (end as u64).to_le_bytes();
        let record = &rest[..end];
        framed
            .extend([&len[..], &masked_checksum(&len), record, &masked_checksum(record)].concat());
        rest = rest.get(end + 2..).unwrap_or_default();
    }
    let file = if choice % 2 == 1 { &framed } else { bytes };
    one_file("data.tfrecord", file, &options(Format::TfRecord));
}

pub fn tables(choice: usize, bytes: &[u8]) {
    if choice / 4 % 8 == 7 {
        return unnamed(choice, bytes);
    }
    let formats = [
        ("csv", Format::Csv),
        ("tsv", Format::Csv),
        ("jsonl", Format::Jsonl),
        ("txt", Format::Text),
    ];
    let (extension, format) = formats[choice % 4];
    let mut options = options(format);
    match choice / 4 % 8 {
        1 => options.encoding = Some("shift_jis".into()),
        2 => options.encoding = Some("utf-16".into()),
        3 => options.csv.header = Some(CsvHeader::Present(true)),
        4 => options.csv.skip_rows = Some(2),
        5 => (options.csv.delimiter, options.csv.decimal) = (Some(";".into()), Some(",".into())),
        6 => options.csv.quote = Some(String::new()),
        _ => {}
    }
    one_file(&format!("data.{extension}"), bytes, &options);
}

pub fn arrays(choice: usize, bytes: &[u8]) {
    let kinds = [
        ("data.npy", Format::Npy),
        ("data.npz", Format::Npy),
        ("data-idx3-ubyte", Format::Idx),
        ("cases/a.npy", Format::Volumes),
        ("cases/a.npz", Format::Volumes),
        ("cases/a.nii", Format::Volumes),
        ("cases/a.nii.gz", Format::Volumes),
        ("data.idx", Format::Tokens),
    ];
    let (name, format) = kinds[choice % 8];
    let folder = emptied();
    let path = write(folder.join(name), bytes);
    let mut options = options(format);
    match format {
        Format::Volumes => open_and_read(folder.join("cases"), &options),
        Format::Tokens => {
            options.window = (choice / 8 % 2 == 1).then_some(4);
            options.shift_labels = Some(true);
            options.dtype = (choice / 16 % 4 == 3).then_some(DType::U16);
            open_and_read(write(folder.join("data.bin"), &[1; 24]), &options);
        }
        _ => open_and_read(path, &options),
    }
}

pub fn coco(choice: usize, bytes: &[u8]) {
    let folder = emptied();
    let mut options = options(Format::Coco);
    write(folder.join("images/0.jpg"), b"never decoded");
    (options.images, options.masks) = (Some(folder.join("images")), !choice.is_multiple_of(4));
    open_and_read(write(folder.join("instances_val.json"), bytes), &options);
}

pub fn arrow(choice: usize, bytes: &[u8]) {
    let (name, format) =
        [("data.parquet", Format::Parquet), ("data.arrow", Format::Arrow)][choice % 2];
    one_file(name, bytes, &options(format));
}
