//! WebDataset: damaged tars, and how members are grouped into samples and fields.

use feedline_io::OpenOptions;
use serde_json::json;
use tar::{Builder, EntryType, Header};

use crate::support::*;

const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR";
const WEBP: &[u8] = b"RIFF\x20\0\0\0WEBPVP8 ";
const SPLIT_ADVICE: &str = "split_at_last_dot=True";

fn header(mut header: Header, name: &str, kind: EntryType, size: u64) -> Header {
    header.set_path(name).unwrap();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    header
}

/// A tar, padded to whole records of 10 KiB as GNU tar does.
fn tar(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(name, contents) in members {
        let header = header(Header::new_ustar(), name, EntryType::Regular, contents.len() as u64);
        builder.append(&header, contents).unwrap();
    }
    let mut file = builder.into_inner().unwrap();
    file.resize(file.len().next_multiple_of(10240), 0);
    file
}

/// A tar whose members all contain `1`. Spaces separate the names.
fn tar_of(names: &str) -> Vec<u8> {
    let members: Vec<_> = names.split_whitespace().map(|name| (name, &b"1"[..])).collect();
    tar(&members)
}

/// A tar with a member for each stem and extension.
fn tar_of_stems(stems: &str, extensions: &[&str]) -> Vec<u8> {
    let mut names = Vec::new();
    for stem in stems.split_whitespace() {
        names.extend(extensions.iter().map(|extension| format!("{stem}.{extension}")));
    }
    tar_of(&names.join(" "))
}

fn shards(tars: impl IntoIterator<Item = Vec<u8>>) -> Folder {
    let folder = Folder::new();
    for (number, contents) in tars.into_iter().enumerate() {
        folder.write(format!("{number}.tar"), contents);
    }
    folder
}

fn columns(names: &[&str]) -> OpenOptions {
    options(|it| it.columns = Some(strings(names)))
}

fn last_dot() -> OpenOptions {
    options(|it| it.split_at_last_dot = true)
}

#[test]
fn names_split_at_the_last_dot_on_request() {
    let file =
        tar(&[("v1.0.txt", b"a"), ("v1.0.cls", b"1"), ("v1.5.txt", b"b"), ("v1.5.cls", b"2")]);
    let data = open_with("a.tar", &file, &columns(&["0.txt", "0.cls", "5.txt", "5.cls"])).unwrap();
    assert_eq!(data.rows(), json!([{"0.txt": "a", "0.cls": 1, "5.txt": "b", "5.cls": 2}]));
    assert_eq!(open_with("a.tar", &file, &last_dot()).unwrap().keys(), ["v1.0", "v1.5"]);
}

#[test]
fn keys_repeated_across_shards_are_made_unique() {
    let folder = Folder::new();
    folder.write("a.tar", tar_of("0.cls"));
    folder.write("b.tar", tar_of("0.cls"));
    let data = folder.open("").unwrap();
    assert_eq!(data.keys(), ["0", "b.tar:0"]);
    data.assert_warns("shards repeat keys");
}

#[test]
fn a_tar_that_is_cut_anywhere_is_named() {
    let whole = tar(&["0.cls", "1.cls", "2.cls", "3.cls"].map(|name| (name, &b"12"[..])));
    let skipping = options(|it| it.skip_incomplete = true);
    for is_compressed in [false, true] {
        let stored = |file: &[u8]| if is_compressed { gzip(file) } else { file.to_vec() };
        for kept in [1024, 2048, 2048 + 100, 2048 + 512, 2048 + 513, 4096, 0] {
            let folder = Folder::new();
            folder.write("good.tar", stored(&whole));
            folder.write("short.tar", stored(&whole[..kept]));
            assert_refused(folder.open(""), r"short\.tar: it is truncated");
            assert_eq!(folder.open_with("", &skipping).unwrap().source.rows(), 4, "{kept}");
        }
    }
}

#[test]
fn a_damaged_tar_is_named() {
    let whole = tar(&[("a.cls", b"1"), ("b.cls", b"2")]);
    let compressed = gzip(&whole);
    let huge = header(Header::new_gnu(), "a.bin", EntryType::Regular, 1 << 40);
    let long_name = header(Header::new_gnu(), "@LongLink", EntryType::GNULongName, 1 << 32);
    let cases = [
        (
            [&whole[..1030], b"!", &whole[1031..]].concat(),
            "header at byte 1024 has a wrong checksum",
        ),
        ([&whole[..1024], &[0; 512], &whole[1536..]].concat(), "has data after the end mark"),
        (whole.repeat(2), "several tars in one file"),
        ([&huge.as_bytes()[..], &[0; 2048]].concat(), "1.1 TB, above the limit of 2.0 GB"),
        (gzip([long_name.as_bytes().to_vec(), vec![b'a'; 40 << 20]].concat()), "limit of 16 MiB"),
        ([&compressed[..compressed.len() - 6], b"broken"].concat(), "it is damaged"),
    ];
    for (contents, problem) in cases {
        let opened = Folder::new().write("a.tar", contents).open("");
        assert_refused(opened, &format!("a.tar: .*{problem}"));
    }
}

#[test]
fn a_photo_and_its_mask_stay_apart() {
    let first = tar(&[("a.jpg", JPEG), ("a.png", PNG)]);
    let data = shards([first.clone()]).open("").unwrap();
    assert_eq!(data.rows(), json!([{"jpg": bytes(JPEG), "png": bytes(PNG)}]));

    let second = tar(&[("b.png", PNG), ("b.webp", WEBP)]);
    let data = shards([first, second, tar(&[("c.png", PNG)])]).open("").unwrap();
    let images = [bytes(JPEG), bytes(WEBP), json!(null)];
    assert_eq!(data.rows(), json!(images.map(|image| json!({"image": image, "png": bytes(PNG)}))));

    let views =
        [("a.left.jpg", JPEG), ("a.seg.png", PNG), ("b.left.webp", WEBP), ("b.seg.png", PNG)];
    let expected = [JPEG, WEBP].map(|left| json!({"left": bytes(left), "seg.png": bytes(PNG)}));
    assert_eq!(shards([tar(&views)]).open("").unwrap().rows(), json!(expected));
}

#[test]
fn uniform_shards_keep_their_extension_and_accept_image_as_a_column() {
    let folder = shards([tar(&[("a.jpg", JPEG)])]);
    assert_eq!(folder.open("").unwrap().rows(), json!([{"jpg": bytes(JPEG)}]));
    let data = folder.open_with("", &columns(&["image"])).unwrap();
    assert_eq!(data.rows(), json!([{"image": bytes(JPEG)}]));
}

#[test]
fn dots_in_keys_require_split_at_last_dot() {
    let numbered =
        |count, stem: fn(u32) -> String| (0..count).map(stem).collect::<Vec<_>>().join(" ");
    let plain = numbered(20, |n| n.to_string());
    let cats = numbered(9, |n| format!("cat.{n}"));
    // A bar separates two shards.
    let cases: [&str; _] = [
        "img_0.05 img_0.15 img_0.25",
        "img_0.05 | img_0.15",
        &format!("{plain} | 20 photo.v2 21"),
        &format!("{plain} photo photo.v2"),
        &format!("{plain} photo photo.1"),
        "a b photo photo.final",
        "v1.0 v1.5 v2.0",
        &format!("{cats} {}", cats.replace("cat", "dog")),
        "cat.1 dog.2 cat.3",
        &numbered(5, |n| format!("{n}_jpg.rf.{:x}", n * 7919)),
        "2023.01.05 2023.01.06",
        &numbered(9, |n| format!("example.com_{n}")),
    ];
    for case in cases {
        for extensions in [&["txt", "cls"][..], &["txt"]] {
            let folder = shards(case.split('|').map(|stems| tar_of_stems(stems, extensions)));
            assert_refused(folder.open(""), SPLIT_ADVICE);
            let data = folder.open_with("", &last_dot()).unwrap();
            assert_eq!(data.keys().join(" "), case.replace(" | ", " "));
            assert_eq!(data.names(), extensions);
        }
    }
}

#[test]
fn dots_are_found_among_samples_that_differ() {
    for names in [
        "x.05.jpg x.15.png",
        "x.0.jpg x.0.txt x.1.png x.1.txt",
        "a.jpg a.txt a.cls a.b.jpg a.b.txt b.jpg b.txt",
    ] {
        assert_refused(shards([tar_of(names)]).open(""), SPLIT_ADVICE);
    }
}

#[test]
fn a_dotted_name_is_found_wherever_it_is() {
    for position in 1..24 {
        for dotted in ["s00.1", "s00.b", "x.5", "a.b.c"] {
            let mut stems: Vec<_> = (0..24).map(|n| format!("s{n:02}")).collect();
            stems[position] = dotted.into();
            stems.sort();
            let tars =
                [&stems[..8], &stems[8..]].map(|it| tar_of_stems(&it.join(" "), &["cls", "txt"]));
            assert_refused(shards(tars).open(""), SPLIT_ADVICE);
        }
    }
}

#[test]
fn columns_confirm_that_numbered_members_are_fields() {
    let folder = shards([tar_of_stems("a.0 a.1 b.0 b.1", &["cls", "txt"])]);
    assert_refused(folder.open(""), r#"split_at_last_dot=True.*columns=\["0.cls""#);
    let data = folder.open_with("", &columns(&["0.cls", "1.txt"])).unwrap();
    let row = json!({"0.cls": 1, "1.txt": "1"});
    assert_eq!(data.rows(), json!([row, row]));
}

#[test]
fn the_members_of_a_sample_must_be_adjacent() {
    let opened = shards([tar_of("a.cls b.cls a.txt b.txt")]).open("");
    assert_refused(opened, r#"sample "a" are not neighbours.*--sort=name"#);
    assert_eq!(shards([tar_of("a.cls b.cls a.cls")]).open("").unwrap().source.rows(), 3);
}

#[test]
fn a_link_is_an_error_of_its_sample() {
    for kind in [EntryType::Link, EntryType::Symlink] {
        let mut link = Header::new_ustar();
        link.set_link_name("a.txt").unwrap();
        let link = header(link, "b.txt", kind, 0);
        let mut file = tar_of("a.cls a.txt b.cls");
        file[3072..3584].copy_from_slice(link.as_bytes());
        let folder = shards([file]);
        let data = folder.open("").unwrap();
        assert_eq!(data.row(0), json!({"cls": 1, "txt": "1"}));
        data.assert_bad_row(1, r"its \.txt is a link.*--hard-dereference");
        let labels = folder.open_with("", &columns(&["cls"])).unwrap();
        assert_eq!(labels.rows(), json!([{"cls": 1}, {"cls": 1}]));
    }
}
