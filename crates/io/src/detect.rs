//! Telling a path's format.

use std::fs;
use std::path::Path;

use crate::Format;
use crate::format::{image_folder, volumes};

/// A glance must cost nothing beside the listing, even in a folder of a million files.
const MOST_FOLDERS: usize = 32;
const MOST_ENTRIES: usize = 64;
/// Images often have a few array files beside them, so volumes must far outnumber them.
const VOLUMES_PER_IMAGE: i32 = 4;

pub fn detect(path: &Path, is_folder: bool) -> Format {
    match is_folder {
        true if holds_mostly_volumes(path) => Format::Volumes,
        true => Format::ImageFolder,
        false if volumes::is_one_volume(path.as_os_str()) => Format::Volumes,
        false => Format::Idx,
    }
}

/// Judges by the first entries of a few folders, going down before it goes on.
fn holds_mostly_volumes(root: &Path) -> bool {
    let (mut folders, mut lead) = (vec![root.to_owned()], 0);
    for _ in 0..MOST_FOLDERS {
        let Some(folder) = folders.pop() else { break };
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(MOST_ENTRIES) {
            let (name, path) = (entry.file_name(), entry.path());
            if name.as_encoded_bytes().starts_with(b".") {
                continue;
            } else if volumes::is_volume(&name) {
                lead += 1;
            } else if image_folder::is_image(&path) {
                lead -= VOLUMES_PER_IMAGE;
            } else if path.is_dir() {
                folders.push(path);
            }
        }
    }
    lead > 0
}
