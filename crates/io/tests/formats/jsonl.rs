//! JSON Lines and JSON documents.

use feedline_core::DType;
use serde_json::{Value as Json, json};

use crate::support::*;

/// One line, with a space after each separator.
fn one_line(document: &Json) -> String {
    format!("{document:#}").replace(",\n", ", \n").lines().map(str::trim_start).collect()
}

#[test]
fn an_array_of_objects() {
    let rows = json!([{"instruction": "a", "score": 0}, {"instruction": "c", "score": 1.0}]);
    let expected = json!([{"instruction": "a", "score": 0.0}, {"instruction": "c", "score": 1.0}]);
    assert_eq!(open("a.json", format!("{rows:#}")).unwrap().rows(), expected);
}

#[test]
fn other_shapes_are_named() {
    let row =
        |n| json!({"n": n, "text": format!("é \"{n}\" \\ ]}} ,"), "turns": [{"from": "human"}]});
    let rows: Json = (0..40).map(row).collect();
    let labels: Json = (0..99).map(|n| (format!("{n}.jpg"), "cat")).collect();
    let record = json!({"text": "a".repeat(999)});
    let records: Json = (0..1100).map(|n| (n.to_string(), record.clone())).collect();
    let cases = [
        (json!({"text": ["a", "b"], "label": [0, 1]}), "dict of columns.*pandas.read_json"),
        (json!({"columns": ["a"], "data": [[1], [2]], "name": "x"}), "dict of columns"),
        (json!({"q1": {"text": "a"}, "q2": {"text": "b"}}), "dict of records by id.*jq"),
        (labels, "maps 99 keys to values"),
        (json!({"info": {}, "images": rows, "annotations": rows}), r#"under the key "images".*jq"#),
        (
            json!({"id": 1, "messages": rows}),
            r#"under the key "messages".*\.jsonl file if it is one sample"#,
        ),
        (records, "dict of records by id"),
        (json!(["a", "b"]), "array of scalars"),
        (json!([[1, 2], [3, 4]]), "array of arrays"),
    ];
    for (document, problem) in cases {
        for text in [one_line(&document), format!("{document:#}")] {
            let text = text.replace('é', r"\u00e9");
            assert_refused(open("a.json", text), &format!(r"a\.json: .*{problem}"));
        }
    }
}

#[test]
fn invalid_json_names_its_line() {
    for (text, problem) in [
        ("[{\"a\": 1},\n{\"a\": 2}", "truncated.*line 2"),
        ("{\"data\": [{\"a\": 1},\n{\"a\"", "truncated.*line 2"),
        ("[{\"a\": 1},\n{\n\"a\": 2,\n}]", "line 4: it is not valid JSON"),
        ("[{\"a\": 1},\n{\"a\": \"x},\n{\"a\": \"y\"}]", "line 2: .*string is not closed"),
        ("[{\"a\": 1}]\n[{\"a\": 2}]\n", "more follows its JSON array, on line 2"),
        ("// note\n[{\"a\": 1}]", "line 1: .*starts with `// note`"),
        ("[{\"a\": 1}}]", "bracket closes that was not opened"),
    ] {
        assert_refused(open("a.json", text), problem);
    }
}

#[test]
fn integers_beyond_64_bits_become_their_digits() {
    let long = format!("1{}1", "0".repeat(399));
    for huge in ["18446744073709551616", "-9223372036854775809", &long] {
        let lines =
            [r#"{"x": #}"#, r#"{"x": [1, #]}"#, r#"{"x": {"a": [#, 1e+19, " #", Infinity]}}"#];
        let data = open("a.jsonl", lines.join("\n").replace('#', huge)).unwrap();
        let nested = json!({"a": [huge, 1e19, format!(" {huge}"), float(f64::INFINITY)]});
        assert_eq!(data.column("x"), json!([huge, [1, huge], nested]));
    }
}

#[test]
fn lines_of_text_and_json_in_any_encoding_with_any_line_ending() {
    let lines = ["Zoë", "", " b\x0c ", "c"];
    let objects = [
        r#"{"t": "Zoë", "ids": [1, 2], "more": {"a": [1, null]}, "any": 1, "x": -Infinity}"#,
        r#"{"t": "NaN\n", "ids": [], "more": null, "any": "one", "x": 2, "late": true}"#,
    ];
    let x = float(f64::NEG_INFINITY);
    let expected = json!([
        {"t": "Zoë", "ids": [1, 2], "more": {"a": [1, null]}, "any": 1, "x": x, "late": null},
        {"t": "NaN\n", "ids": [], "more": null, "any": "one", "x": 2.0, "late": true},
    ]);
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "cp1252"] {
        let options = options(|it| it.encoding = (encoding == "cp1252").then(|| encoding.into()));
        for end in ["\n", "\r\n", "\r"] {
            let data = open_with("a.txt", encode(&lines.join(end), encoding), &options).unwrap();
            assert_eq!(data.rows(), json!(lines.map(|line| json!({"text": line}))));

            let text = objects.map(|object| format!("{object}{end}{end}")).concat();
            let data = open_with("a.jsonl", encode(&text, encoding), &options).unwrap();
            assert_eq!(data.rows(), expected, "{encoding} {end:?}");
            assert_eq!(data.values(1).unwrap()[1].as_array().unwrap().dtype(), DType::I64);
            assert!(data.field("late").nullable);
        }
    }
}
