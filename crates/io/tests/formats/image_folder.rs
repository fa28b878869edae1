//! Folders of images, with a subfolder for each class.

use serde_json::json;

use crate::support::*;

fn folder_of(names: &[&str]) -> Folder {
    let folder = Folder::new();
    for name in names {
        folder.write(name, JPEG);
    }
    folder
}

#[test]
fn hidden_and_system_files_are_skipped_silently() {
    let folder = folder_of(&[
        "a/1.jpg",
        "a/.hidden.jpg",
        "a/._1.jpg",
        "a/Thumbs.db",
        "a/.DS_Store",
        "a/.cache/1.jpg",
        ".ipynb_checkpoints/1.jpg",
        "__MACOSX/a/._1.jpg",
    ]);
    let data = folder.open("").unwrap();
    assert_eq!(data.keys(), ["a/1.jpg"]);
    assert_eq!(data.field("label").classes.as_deref().unwrap(), ["a"]);
    assert_eq!(data.warnings(), "");
}

#[test]
fn a_flat_folder_has_no_labels() {
    let data = folder_of(&["2.jpg", "1.jpg"]).open("").unwrap();
    assert_eq!(data.keys(), ["1.jpg", "2.jpg"]);
    assert_eq!(data.row(0), json!({"image": bytes(JPEG)}));
    assert_eq!(data.field("image").classes, None);
}

#[test]
fn classes_can_be_chosen() {
    let options = options(|it| it.classes = Some(strings(&["c", "x", "a"])));
    let data = folder_of(&["a/1.jpg", "b/1.jpg", "c/1.jpg"]).open_with("", &options).unwrap();
    assert_eq!(data.keys(), ["c/1.jpg", "a/1.jpg"]);
    assert_eq!(data.column("label"), json!([0, 2]));
    data.assert_warns("no folder, but keep their number: 1, the first being x");
}

#[test]
fn extensions_can_be_chosen() {
    let options = options(|it| it.extensions = Some(strings(&["", ".dat"])));
    let data = folder_of(&["a/1", "a/2.DAT", "a/3.jpg"]).open_with("", &options).unwrap();
    assert_eq!(data.keys(), ["a/1", "a/2.DAT"]);
}
