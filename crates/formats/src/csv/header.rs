//! Signs that a cell of text in a table's first row is data, and no column's name.

use std::path::Path;

/// A column's name may have a dot, as `image.path` has, but it does not end in one of these.
const MEDIA_EXTENSIONS: [&str; 20] = [
    "jpg", "jpeg", "png", "bmp", "gif", "webp", "tif", "tiff", "dcm", "wav", "flac", "mp3", "ogg",
    "opus", "m4a", "mp4", "avi", "mkv", "webm", "npy",
];
/// Ids such as hashes have at least so many letters.
const MIN_ID_LEN: usize = 8;
const MIN_PROSE_WORDS: usize = 5;

/// The extensions of the file names in `cell`, which may also hold a label after a space.
fn extensions(cell: &str) -> impl Iterator<Item = String> {
    cell.split_whitespace()
        .filter_map(|word| Path::new(word).extension()?.to_str())
        .filter(|extension| extension.starts_with(|letter: char| letter.is_ascii_alphabetic()))
        .map(str::to_ascii_lowercase)
}

fn has_digit(cell: &str) -> bool {
    cell.contains(|letter: char| letter.is_ascii_digit())
}

/// `cell` with each run of digits as one zero: `LJ0-0` for `LJ001-0002`.
fn pattern(cell: &str) -> Vec<char> {
    let mut letters: Vec<char> =
        cell.chars().map(|letter| if letter.is_ascii_digit() { '0' } else { letter }).collect();
    letters.dedup_by(|a, b| *a == '0' && *b == '0');
    letters
}

fn top_folder(cell: &str) -> Option<&str> {
    cell.split_once(['/', '\\']).map(|(folder, _)| folder)
}

fn is_prose(cell: &str) -> bool {
    cell.split_whitespace().count() >= MIN_PROSE_WORDS
}

fn is_sentence(cell: &str) -> bool {
    cell.ends_with(['。', '!']) || cell.ends_with('.') && cell.split_whitespace().count() > 2
}

/// What `cell` has in common with the cells `below` it, if that shows that it is one of them.
pub fn resemblance(cell: &str, below: &[&str]) -> Option<&'static str> {
    let any = |holds: &dyn Fn(&str) -> bool| below.iter().any(|other| holds(other));
    let most = |holds: &dyn Fn(&str) -> bool| {
        2 * below.iter().filter(|other| holds(other)).count() > below.len()
    };
    let is_file = extensions(cell).any(|own| {
        MEDIA_EXTENSIONS.contains(&&*own) || most(&|other| extensions(other).any(|it| it == own))
    });
    let is_path = top_folder(cell).is_some_and(|own| any(&|other| top_folder(other) == Some(own)));
    let is_id = has_digit(cell) && {
        let own = pattern(cell);
        most(&|other| pattern(other) == own)
            || cell.len() >= MIN_ID_LEN
                && !cell.contains(' ')
                && below.len() > 1
                && below.iter().all(|other| other.len() == cell.len())
    };
    if is_file || is_path {
        Some("which looks like a file's path")
    } else if is_id {
        Some("which has the form of the values below it")
    } else if below.contains(&cell) {
        Some("which recurs below it")
    } else if is_sentence(cell) && most(&|other| other.ends_with(['.', '!', '?', '。']))
        || is_prose(cell) && cell.starts_with(char::is_lowercase) && most(&is_prose)
    {
        Some("which is a sentence, as the values below it are")
    } else {
        None
    }
}
