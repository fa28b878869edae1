//! The words in folder and file names that identify inputs and targets.

use crate::extensions::is_among;

pub const INPUTS: [&str; 20] = [
    "image",
    "images",
    "img",
    "imgs",
    "jpegimages",
    "input",
    "inputs",
    "rgb",
    "sat",
    "photos",
    "frames",
    "source",
    "original",
    "originals",
    "lr",
    "lq",
    "wav",
    "wavs",
    "audio",
    "videos",
];
/// Words for targets, grouped by the field they become, in order of preference.
pub const TARGETS: [(&str, &[&str]); 6] = [
    (
        "mask",
        &["mask", "masks", "seg", "segs", "segmentation", "segmentations", "trimaps", "matte"],
    ),
    ("label", &["label", "labels"]),
    ("annotation", &["ann", "anns", "annot", "annotation", "annotations"]),
    (
        "target",
        &["target", "targets", "gt", "truth", "truths", "groundtruth", "output", "hr", "hq"],
    ),
    ("depth", &["depth", "depths"]),
    ("caption", &["caption", "captions", "transcripts"]),
];
/// Folder pairs that are often just two classes. They count only if every file has a partner.
pub const OPPOSITES: [(&str, &str); 9] = [
    ("low", "high"),
    ("noisy", "clean"),
    ("blur", "sharp"),
    ("blurry", "sharp"),
    ("blurred", "sharp"),
    ("hazy", "clear"),
    ("rain", "norain"),
    ("raw", "reference"),
    ("left", "right"),
];
const SEPARATORS: [char; 4] = ['_', '-', '.', ' '];

/// The words of a name in lower case: `JPEGImages` has `jpeg` and `images`.
pub fn words(name: &str) -> Vec<String> {
    let mut words = Vec::new();
    for run in name.split(|ch: char| !ch.is_ascii_alphabetic()).filter(|run| !run.is_empty()) {
        let is_lower = |at: usize| run.as_bytes().get(at).is_some_and(u8::is_ascii_lowercase);
        let starts_word = |&at: &usize| !is_lower(at) && (is_lower(at - 1) || is_lower(at + 1));
        let mut start = 0;
        for end in (1..run.len()).filter(starts_word).chain([run.len()]) {
            words.push(run[start..end].to_ascii_lowercase());
            start = end;
        }
    }
    words
}

/// The index in [`TARGETS`] of the group that contains `word`.
pub fn target(word: &str) -> Option<usize> {
    TARGETS.iter().position(|(_, words)| is_among(word, words))
}

pub fn split_folder(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub fn stem(path: &str) -> &str {
    let name = split_folder(path).1;
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

/// A file stem, split into its base and a leading or trailing word such as `mask`.
pub struct AffixedStem<'a> {
    prefix: &'a str,
    pub base: &'a str,
    suffix: &'a str,
}

impl<'a> AffixedStem<'a> {
    fn new(stem: &'a str, is_wanted: impl Fn(&str) -> bool) -> Option<Self> {
        let is_boundary = |ch: char| !ch.is_ascii_alphabetic();
        let last = stem.rsplit(is_boundary).next()?;
        if is_wanted(last) {
            let base = stem[..stem.len() - last.len()].trim_end_matches(SEPARATORS);
            return Some(Self { prefix: "", base, suffix: &stem[base.len()..] });
        }
        let first = stem.split(is_boundary).next().filter(|first| is_wanted(first))?;
        let base = stem[first.len()..].trim_start_matches(SEPARATORS);
        Some(Self { prefix: &stem[..stem.len() - base.len()], base, suffix: "" })
    }

    pub fn as_target(path: &'a str) -> Option<Self> {
        Self::new(stem(path), |word| target(word).is_some())
    }

    pub fn as_input(path: &'a str) -> Self {
        let bare = Self { prefix: "", base: stem(path), suffix: "" };
        Self::new(stem(path), |word| is_among(word, &INPUTS)).unwrap_or(bare)
    }

    pub fn glob(&self) -> String {
        format!("{}{}{}", self.prefix, if self.base.is_empty() { "" } else { "*" }, self.suffix)
    }
}

/// Whether a folder with this name could contain the targets of another folder's samples.
pub fn is_target_folder(name: &str) -> bool {
    let is_opposite = |word: &str| OPPOSITES.iter().any(|(_, second)| word == *second);
    words(name).iter().any(|word| target(word).is_some() || is_opposite(word))
}

/// Whether a file with this name could be the target of another sample in its folder.
pub fn is_target_file(name: &str) -> bool {
    AffixedStem::as_target(name).is_some()
}
