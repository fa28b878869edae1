//! Heuristics for whether a text cell in a table's first row is data rather than a column name.

use std::path::Path;

/// A column name may contain a dot, as in `image.path`, but does not end in one of these.
const MEDIA_EXTENSIONS: [&str; 20] = [
    "jpg", "jpeg", "png", "bmp", "gif", "webp", "tif", "tiff", "dcm", "wav", "flac", "mp3", "ogg",
    "opus", "m4a", "mp4", "avi", "mkv", "webm", "npy",
];
/// The minimum length of ids such as hashes.
const MIN_ID_LEN: usize = 8;
const MIN_PROSE_WORDS: usize = 5;

/// The extensions of the file names in `cell`, which may also have a label after a space.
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

/// Why `cell` seems to be data, if it resembles the cells `below` it.
pub fn resemblance(cell: &str, below: &[&str]) -> Option<&'static str> {
    let any = |test: &dyn Fn(&str) -> bool| below.iter().any(|other| test(other));
    let majority = |test: &dyn Fn(&str) -> bool| {
        2 * below.iter().filter(|other| test(other)).count() > below.len()
    };
    let is_file = extensions(cell).any(|ours| {
        MEDIA_EXTENSIONS.contains(&&*ours)
            || majority(&|other| extensions(other).any(|theirs| theirs == ours))
    });
    let is_path =
        top_folder(cell).is_some_and(|ours| any(&|other| top_folder(other) == Some(ours)));
    let is_id = has_digit(cell) && {
        let ours = pattern(cell);
        majority(&|other| pattern(other) == ours)
            || cell.len() >= MIN_ID_LEN
                && !cell.contains(' ')
                && below.len() > 1
                && below.iter().all(|other| other.len() == cell.len())
    };
    if is_file || is_path {
        Some("which looks like a file's path")
    } else if is_id {
        Some("which has the form of the values below theirs")
    } else if below.contains(&cell) {
        Some("which recurs below theirs")
    } else if is_sentence(cell) && majority(&|other| other.ends_with(['.', '!', '?', '。']))
        || is_prose(cell) && cell.starts_with(char::is_lowercase) && majority(&is_prose)
    {
        Some("which is a sentence, as the values below it are")
    } else {
        None
    }
}
