//! Choosing among the text formats in one folder.

use serde_json::json;

use crate::support::*;

const TABLE: &str = "word,count\none,1\ntwo,2\n";

#[test]
fn stray_text_files_do_not_outrank_a_more_specific_format() {
    let lines = "{\"word\": \"one\", \"count\": 1}\n{\"word\": \"two\", \"count\": 2}\n";
    for (name, contents) in [("words.csv", TABLE), ("words.jsonl", lines)] {
        // The text files sort first, and are the majority.
        let folder = Folder::new();
        folder.write("a.txt", "a note\n").write("b.txt", "another\n").write(name, contents);
        let data = folder.open("").unwrap();
        assert_eq!(data.column("word"), json!(["one", "two"]), "{name}");
        data.assert_warns("were skipped: 2, the first being a.txt");
    }
}

#[test]
fn a_json_sidecar_does_not_outrank_a_table() {
    let folder = Folder::new();
    folder.write("a.json", r#"{"version": 1}"#).write("b.txt", "a note\n");
    folder.write("words.csv", TABLE);
    assert_eq!(folder.open("").unwrap().column("word"), json!(["one", "two"]));
}
