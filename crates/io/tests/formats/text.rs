//! Text files, and the encodings of every text format.

use feedline_io::OpenOptions;
use serde_json::{Value as Json, json};

use crate::support::*;

const NAMES: [&str; 4] = ["a.txt", "a.csv", "a.jsonl", "a.json"];

/// The contents of the file `name`, with a row for each of `texts`.
fn file(name: &str, texts: &[&str]) -> String {
    let objects: Vec<_> = texts.iter().map(|text| format!(r#"{{"text": "{text}"}}"#)).collect();
    match name {
        "a.txt" => texts.join("\n") + "\n",
        "a.csv" => format!("text\n{}\n", texts.join("\n")),
        "a.jsonl" => objects.join("\n") + "\n",
        _ => format!("[{}]", objects.join(",\n")),
    }
}

fn encoded_as(encoding: &str) -> OpenOptions {
    options(|it| it.encoding = Some(encoding.into()))
}

#[test]
fn another_encoding_is_refused_until_it_is_named() {
    // In Shift-JIS, the second byte of the last character is a backslash.
    let words = [
        ("shift_jis", "一覧表"),
        ("cp1252", "Zoë €"),
        ("gbk", "你好"),
        ("cp1251", "Привет"),
        ("cp949", "안녕"),
    ];
    let plain: Vec<_> = (0..9000).map(|n| format!("plain {}y", "x".repeat(n % 50))).collect();
    for (encoding, word) in words {
        let texts: Vec<_> = plain.iter().map(String::as_str).chain([word, "end"]).collect();
        for name in NAMES {
            let contents = encode(&file(name, &texts), encoding);
            let line = 9001 + u32::from(name == "a.csv");
            let problem = format!("{name}: line {line}: it is not UTF-8.*encoding=");
            assert_refused(open(name, &contents), &problem);
            let data = open_with(name, &contents, &encoded_as(encoding)).unwrap();
            assert_eq!(data.source.rows(), 9002);
            assert_eq!(data.row(9000), json!({"text": word}));
        }
    }
}

#[test]
fn a_header_in_another_encoding_is_refused() {
    let contents = [encode("größe,n\n", "cp1252"), "é,1\nü,2\n".into()].concat();
    assert_refused(open("a.csv", contents), "line 1: it is not UTF-8.*encoding=");
}

#[test]
fn a_short_table_in_another_encoding() {
    let data = open_with("a.csv", encode("名前\n猫\n", "shift_jis"), &encoded_as("shift_jis"));
    assert_eq!(data.unwrap().row(0), json!({"名前": "猫"}));
    let contents = encode("name\nZoë\n", "cp1252");
    assert_refused(open("a.csv", contents), "line 2: it is not UTF-8.*encoding=");
}

#[test]
fn one_bad_byte_spoils_one_record() {
    let data = open("a.txt", b"Zo\xc3\xab\n\xe9\n").unwrap();
    assert_eq!(data.row(0), json!({"text": "Zoë"}));
    data.assert_bad_row(1, r"line 2 of .*a\.txt.*not UTF-8");
}

#[test]
fn bytes_that_are_invalid_in_the_given_encoding_are_refused() {
    let cases: [(&str, &[u8]); _] = [
        ("shift_jis", b"\x81 "),
        ("utf-16-le", b"\x00\xd8"),
        ("utf-8", b"\xff"),
        ("ascii", b"\xe9"),
    ];
    for (encoding, invalid) in cases {
        for name in NAMES {
            let text = file(name, &["one", "two", "t#ree"]);
            let parts: Vec<_> = text.split('#').map(|part| encode(part, encoding)).collect();
            let opened = open_with(name, gzip(parts.join(invalid)), &encoded_as(encoding));
            let line = 3 + u32::from(name == "a.csv");
            assert_refused(opened, &format!("line {line}: it is not .*encoding="));
        }
    }
}

#[test]
fn utf16_requires_a_bom_or_its_name() {
    let problem = r#"line [0-9].*UTF-16 without.*encoding="utf-16-le""#;
    for texts in [["one", "two"], ["Привет", "мир"], ["上海", "上"]] {
        let expected = json!(texts.map(|text| json!({"text": text})));
        for encoding in ["utf-16-le", "utf-16-be"] {
            for name in NAMES {
                let text = file(name, &texts);
                let bare = encode(&text, encoding);
                assert_refused(open(name, &bare), problem);
                assert_eq!(open_with(name, &bare, &encoded_as(encoding)).unwrap().rows(), expected);
                let with_bom = encode(&format!("\u{feff}{text}"), encoding);
                assert_eq!(open(name, with_bom).unwrap().rows(), expected);
            }
        }
    }
}

#[test]
fn a_nul_or_a_replacement_character_is_kept() {
    let texts = ["one", "two\0", "\u{fffd}"];
    assert_eq!(open("a.txt", texts.join("\n")).unwrap().column("text"), json!(texts));
    let data = open_with("b.txt", "a\0b\n", &encoded_as("utf-8")).unwrap();
    assert_eq!(data.row(0), json!({"text": "a\0b"}));
}

#[test]
fn characters_that_span_two_reads_are_whole() {
    let rows: Json = (0..3000).map(|n| json!({"text": "猫😀".repeat(n % 97)})).collect();
    let data = open_with("a.json", encode(&rows.to_string(), "gb18030"), &encoded_as("gb18030"));
    assert_eq!(data.unwrap().rows(), rows);
}

#[test]
fn names_that_only_resemble_notes_or_drafts_are_data() {
    let names = ["license_plates.txt", "readme_data.txt", "sensor.temp.2024.txt", "x.part.1.txt"];
    let folder = Folder::new();
    for name in names.into_iter().chain(["LICENSE.txt", "y.txt.part"]) {
        folder.write(name, "line");
    }
    assert_eq!(folder.open("").unwrap().keys(), names.map(|name| format!("{name}:0")));
}
