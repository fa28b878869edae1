//! What each fuzzing target does with an input. Errors are fine; a panic, a hang or a wrong result is not.

mod decoders;
mod files;
mod scratch;
mod settings;
mod stored;

use std::panic;
use std::sync::{Mutex, Once};

/// The latest panic that did not come from a dependency.
static OWN_PANIC: Mutex<Option<String>> = Mutex::new(None);

/// Runs `target` on `input`, whose first byte chooses among that target's variants.
pub fn run(target: &str, input: &[u8]) {
    let Some((&choice, bytes)) = input.split_first() else { return };
    watch_panics();
    let check = match target {
        "jpeg" => decoders::jpeg,
        "media" => decoders::media,
        "tar" => files::tar,
        "tfrecord" => files::tfrecord,
        "tables" => files::tables,
        "arrays" => files::arrays,
        "coco" => files::coco,
        "arrow" => files::arrow,
        "stored" => stored::check,
        "settings" => settings::check,
        _ => panic!("there is no target {target:?}"),
    };
    check(choice.into(), bytes);
    let caught = OWN_PANIC.lock().unwrap().take();
    assert_eq!(caught, None, "a panic was caught and reported as bad data");
}

/// A dependency's panic is fine if it becomes an error. One of our own is a finding even then.
fn watch_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            if panic.location().is_none_or(|place| !place.file().contains("/registry/")) {
                *OWN_PANIC.lock().unwrap() = Some(panic.to_string());
            }
        }));
    });
}

#[test]
fn nothing_that_was_once_found_does_harm() {
    let entries = |path| std::fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("findings");
    let findings: Vec<_> = entries(folder).flat_map(entries).collect();
    assert!(!findings.is_empty());
    for path in findings {
        println!("{}", path.display());
        let target = path.parent().and_then(|folder| folder.file_name()?.to_str()).unwrap();
        run(target, &std::fs::read(&path).unwrap());
    }
    std::fs::remove_dir_all(scratch::root()).unwrap();
}
