//! TFRecord files.

use std::io::Write;

use crc_fast::CrcAlgorithm;
use feedline_core::Kind;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use serde_json::{Value as Json, json};

use crate::support::*;

fn with_checksum(data: &[u8]) -> Vec<u8> {
    let crc = crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, data) as u32;
    let masked = crc.rotate_right(15).wrapping_add(0xa282_ead8);
    [data, &masked.to_le_bytes()].concat()
}

fn framed(data: &[u8]) -> Vec<u8> {
    [with_checksum(&(data.len() as u64).to_le_bytes()), with_checksum(data)].concat()
}

fn varint(number: u64) -> Vec<u8> {
    match number {
        ..128 => vec![number as u8],
        _ => [vec![number as u8 | 128], varint(number >> 7)].concat(),
    }
}

/// A length-delimited protobuf field.
fn field(number: u8, data: &[u8]) -> Vec<u8> {
    [&[(number << 3) | 2][..], &varint(data.len() as u64), data].concat()
}

fn int_feature(number: i64) -> Vec<u8> {
    field(3, &field(1, &varint(number as u64)))
}

fn bytes_feature(data: &[u8]) -> Vec<u8> {
    field(1, &field(1, data))
}

fn map_entry(name: &str, value: &[u8]) -> Vec<u8> {
    field(1, &[field(1, name.as_bytes()), field(2, value)].concat())
}

fn example(features: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let entries: Vec<_> = features.iter().flat_map(|(name, it)| map_entry(name, it)).collect();
    field(1, &entries)
}

/// A file of four records of equal size.
fn whole() -> Vec<u8> {
    let record = |n| {
        let text = bytes_feature(format!("t{n}").as_bytes());
        framed(&example(&[("n", int_feature(n)), ("text", text)]))
    };
    (0..4).flat_map(record).collect()
}

fn expected() -> Json {
    (0..4).map(|n| json!({"n": n, "text": bytes(format!("t{n}").as_bytes())})).collect()
}

#[test]
fn the_usual_file_names_are_detected() {
    for name in ["a.tfrecord", "a.tfrec", "train-00000-of-00001", "a.tfrecord-00000-of-00001"] {
        let folder = Folder::new();
        folder.write(name, whole());
        assert_eq!(folder.open(name).unwrap().rows(), expected(), "{name}");
        folder.write("dataset_info.json", "{}");
        folder.write("label.labels.txt", "cat");
        assert_eq!(folder.open("").unwrap().rows(), expected(), "{name}");
    }
    assert_eq!(open("plain", whole()).unwrap().rows(), expected());
}

#[test]
fn zlib_is_decompressed() {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&whole()).unwrap();
    assert_eq!(open("z.tfrecord", encoder.finish().unwrap()).unwrap().rows(), expected());
}

#[test]
fn images_and_missing_features() {
    let features = [("image/encoded", bytes_feature(JPEG)), ("n", int_feature(-1))];
    let records = [framed(&example(&features)), framed(&example(&features[..1]))];
    let data = open("m.tfrecord", records.concat()).unwrap();
    assert_eq!(data.column("n"), json!([-1, null]));
    assert_eq!(data.field("image/encoded").kind, Kind::EncodedImage);
}

#[test]
fn a_record_that_is_not_an_example_is_bytes() {
    let data = open("r.tfrecord", framed(b"raw!")).unwrap();
    assert_eq!(data.rows(), json!([{"record": bytes(b"raw!")}]));
}

#[test]
fn a_feature_list_may_share_the_name_of_a_context_feature() {
    let steps = [4, 5].map(|number| field(1, &int_feature(number))).concat();
    let record = [example(&[("n", int_feature(7))]), field(2, &map_entry("n", &steps))].concat();
    let data = Folder::new().write("a.tfrecord", framed(&record)).open("").unwrap();
    assert_eq!(data.rows(), json!([{"n": 7, "feature_lists/n": [4, 5]}]));
}

#[test]
fn every_flipped_byte_and_every_cut_within_a_record_is_found() {
    let whole = whole();
    let size = whole.len() / 4;
    let problem = r"(record 1.*a\.tfrecord|a\.tfrecord.*record 1).*checksum";
    for offset in 0..size {
        let mut flipped = whole.clone();
        flipped[size + offset] ^= 1;
        let opened = open("a.tfrecord", flipped);
        if offset < 12 {
            assert_refused(opened, problem);
        } else {
            opened.unwrap().assert_bad_row(1, problem);
        }
        // A cut between two records leaves a valid file.
        let kept = if offset + 1 == size { size + 1 } else { offset + 1 };
        assert_refused(open("a.tfrecord", &whole[..kept]), r"a\.tfrecord: it is truncated");
    }
}

#[test]
fn an_absurd_length_is_refused() {
    let contents = [whole(), with_checksum(&(1u64 << 60).to_le_bytes())].concat();
    let opened = Folder::new().write("a.tfrecord", contents).open("");
    assert_refused(opened, r"record 4 has .* above the limit of 2\.0 GB");
}
