//! DecodeAudio on WAV and NIST SPHERE files that are built here.

use feedline_core::{Buffer, Value};
use serde_json::{Value as Json, json};

use crate::run::{array, op, run};

/// A WAV file at 8 kHz whose header states `stated` bytes of data.
fn wav(tag: u16, channels: u16, bits: u16, stated: u32, data: &[u8]) -> Vec<u8> {
    let format = [tag, channels, 8000, 0, 0, 0, channels * bits / 8, bits].map(u16::to_le_bytes);
    let head = b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0";
    [head, format.as_flattened(), b"data", &stated.to_le_bytes(), data].concat()
}

fn decode(file: &[u8], params: Json) -> Result<(Vec<usize>, Vec<f32>), String> {
    let fields = vec![("audio", Value::Bytes(Buffer::copy_of(file).unwrap()))];
    run(&[op("DecodeAudio", params)], fields, 0, true).map(|sample| array(&sample, "audio"))
}

#[test]
fn each_pcm_encoding_has_the_same_scale() {
    let floats = [-1f32, 0.5].map(f32::to_le_bytes);
    for (tag, bits, data) in [
        (1, 8, &[0, 192][..]),
        (1, 16, &[0, 128, 0, 64]),
        (1, 24, &[0, 0, 128, 0, 0, 64]),
        (1, 32, &[0, 0, 0, 128, 0, 0, 0, 64]),
        (3, 32, floats.as_flattened()),
    ] {
        let file = wav(tag, 1, bits, data.len() as u32, data);
        assert_eq!(decode(&file, json!({})), Ok((vec![2], vec![-1.0, 0.5])), "{bits} bits");
    }
}

#[test]
fn channels_are_averaged_or_come_first() {
    let file = wav(1, 2, 8, 4, &[0, 128, 192, 160]);
    assert_eq!(decode(&file, json!({})), Ok((vec![2], vec![-0.5, 0.375])));
    let planar = (vec![2, 2], vec![-1.0, 0.5, 0.0, 0.25]);
    assert_eq!(decode(&file, json!({"mono": false})), Ok(planar));
}

#[test]
fn a_segment_is_a_slice_of_the_whole() {
    let data: Vec<u8> = (0..8000u32).map(|at| (at * 7) as u8).collect();
    let file = wav(1, 1, 8, 8000, &data);
    let whole = decode(&file, json!({})).unwrap().1;
    let part = decode(&file, json!({"offset": 0.25, "duration": 0.5})).unwrap().1;
    assert_eq!(part, whole[2000..6000]);
    let error = decode(&file, json!({"offset": 0.9, "duration": 0.5})).unwrap_err();
    assert!(error.contains("beyond the end"), "{error}");
}

#[test]
fn a_streamed_wav_is_read_to_its_end_and_a_truncated_one_is_an_error() {
    for stated in [0, u32::MAX] {
        assert_eq!(decode(&wav(1, 1, 8, stated, &[0; 3]), json!({})).unwrap().0, [3]);
    }
    let file = wav(1, 1, 8, 4, &[0; 4]);
    for len in 0..file.len() {
        assert!(decode(&file[..len], json!({})).is_err(), "{len} bytes");
    }
}

#[test]
fn sphere_follows_its_stated_byte_order() {
    for (order, data) in [("01", [0, 64]), ("10", [64, 0])] {
        let header =
            format!("NIST_1A\n   1024\nsample_rate -i 8000\nsample_byte_format -s2 {order}\n");
        let file = [format!("{header:1024}").as_bytes(), &data].concat();
        assert_eq!(decode(&file, json!({})), Ok((vec![1], vec![0.5])));
    }
}
