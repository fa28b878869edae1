//! The IDX files of MNIST.

use crate::support::*;

/// An IDX file of poorly compressible bytes.
fn idx(shape: &[u32]) -> Vec<u8> {
    let mut file = vec![0, 0, 8, shape.len() as u8];
    file.extend(shape.iter().flat_map(|size| size.to_be_bytes()));
    let count: u32 = shape.iter().product();
    file.extend((0..count).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8));
    file
}

#[test]
fn labels_can_be_named_or_absent() {
    let folder = Folder::new();
    folder.write("x", idx(&[3, 2, 2]));
    folder.write("y", idx(&[3]));
    folder.write("z", idx(&[4]));
    let labelled = |name| folder.open_with("x", &options(|it| it.labels = Some(folder.path(name))));
    let images = folder.open("x").unwrap();
    images.assert_warns("name one with labels=");
    for (data, names) in [
        (images, vec!["image"]),
        (labelled("y").unwrap(), vec!["image", "label"]),
        (folder.open("y").unwrap(), vec!["label"]),
    ] {
        assert_eq!(data.names(), names);
        assert_eq!(data.values(0).unwrap().len(), names.len());
    }
    assert_refused(labelled("z"), "z has 4 labels for 3 samples");
}

#[test]
fn a_bad_file_is_named() {
    let good = idx(&[30, 4, 4]);
    let compressed = gzip(&good);
    let cases: [(&[u8], &str); _] = [
        (&good[..good.len() - 1], "480 bytes, but the file has only 479"),
        (&[&good[..], b"x"].concat(), "480 bytes, but the file has more"),
        (&good[..9], "truncated"),
        (&compressed[..compressed.len() - 20], "truncated"),
        (&[&compressed[..compressed.len() - 8], &[0; 8]].concat(), "damaged"),
        (&[&good[..4], &[0xff; 12]].concat(), "has only 0"),
        (b"", "format cannot be told"),
    ];
    for (contents, problem) in cases {
        assert_refused(open("bad-images", contents), &format!("bad-images: .*{problem}"));
    }
}
