//! Image ops: fusion changes no byte, and annotations follow their image.

use feedline_core::seed::Rng;
use feedline_core::{Buffer, Value};
use serde_json::json;

use crate::run::{array, op, run};

fn pixels(shape: &[usize]) -> Value {
    let mut rng = Rng::new(1);
    let bytes: Vec<u8> = (0..shape.iter().product()).map(|_| rng.bits() as u8).collect();
    Value::array(&bytes, shape).unwrap()
}

#[test]
fn fused_ops_give_the_bytes_of_separate_ones() {
    let jpeg = include_bytes!("../../../jpeg/tests/files/420-optimised.jpg");
    let steps = [
        op("DecodeImage", json!({})),
        op("RandomVerticalFlip", json!({})),
        op("RandomResizedCrop", json!({"size": 24})),
        op("RandomHorizontalFlip", json!({})),
        op("RandomCrop", json!({"size": 20, "padding": 4, "padding_mode": "symmetric"})),
        op("RandAugment", json!({})),
        op("Normalize", json!({"mean": 0.5, "std": 0.2})),
        op("RandomErasing", json!({})),
    ];
    for seed in 0..50 {
        let [fused, separate] = [true, false].map(|fuses| {
            let fields = vec![("image", Value::Bytes(Buffer::copy_of(jpeg).unwrap()))];
            array::<f32>(&run(&steps, fields, seed, fuses).unwrap(), "image")
        });
        assert_eq!(fused.0, [3, 20, 20]);
        assert_eq!(fused, separate, "seed {seed}");
    }
}

#[test]
fn each_padding_mode_extends_a_row() {
    for (mode, expected) in [
        ("constant", [0, 0, 1, 2, 3, 0, 0]),
        ("edge", [1, 1, 1, 2, 3, 3, 3]),
        ("reflect", [3, 2, 1, 2, 3, 2, 1]),
        ("symmetric", [2, 1, 1, 2, 3, 3, 2]),
    ] {
        let pad =
            op("RandomCrop", json!({"size": [1, 7], "padding": [2, 0], "padding_mode": mode}));
        let fields = vec![("image", Value::array(&[1u8, 2, 3], &[1, 3]).unwrap())];
        assert_eq!(array::<u8>(&run(&[pad], fields, 0, true).unwrap(), "image").1, expected);
    }
}

#[test]
fn a_mask_and_boxes_follow_their_image() {
    let steps = [op("CenterCrop", json!({"size": 6})), op("RandomHorizontalFlip", json!({"p": 1}))];
    let boxes = Value::array(&[3f32, 2.0, 5.0, 9.0], &[1, 4]).unwrap();
    let fields = vec![("image", pixels(&[8, 10])), ("mask", pixels(&[8, 10])), ("boxes", boxes)];
    let sample = run(&steps, fields, 0, true).unwrap();
    assert_eq!(array::<u8>(&sample, "mask"), array(&sample, "image"));
    assert_eq!(array::<f32>(&sample, "boxes").1, [3.0, 1.0, 5.0, 6.0]);
}

#[test]
fn listed_fields_share_their_random_parameters() {
    let crop = [op("RandomCrop", json!({"size": 3, "field": ["left", "right"]}))];
    for seed in 0..10 {
        let fields = vec![("left", pixels(&[9, 9, 3])), ("right", pixels(&[9, 9, 3]))];
        let sample = run(&crop, fields, seed, true).unwrap();
        assert_eq!(array::<u8>(&sample, "left"), array(&sample, "right"));
    }
}
