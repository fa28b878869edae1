//! Rejecting a zip of files whose names show that it would pair the wrong ones.
//!
//! Each key is reduced to an id, without what all keys of its dataset share: `7` for both
//! `img_007.jpg` and `7_mask.png`. If the sources of two datasets share most of their ids, the files
//! belong together, and every pair of samples must have the same one.

use feedline_core::seed::scramble;
use feedline_core::{Error, Result, Source};

use crate::Dataset;

/// The formats whose keys are the names of files.
const NAMED_FORMATS: [&str; 8] = [
    "image_folder",
    "audio_folder",
    "video_folder",
    "frame_folder",
    "volumes",
    "paired",
    "coco",
    "webdataset",
];
const MAX_EXTENSION: usize = 5;
/// About how many ids of a source are compared, to find whether it is related to another.
const SAMPLED_IDS: u64 = 1 << 16;
/// The minimum fraction of keys whose ids are unique.
const MIN_UNIQUE: f64 = 0.97;

/// Which part of a key its id is derived from.
#[derive(Clone, Copy)]
enum Scheme {
    Path,
    FileName,
    /// The numbers in the path, for names whose words vary.
    PathNumbers,
    /// All numbers in the file's name, for when one odd file hides what the others share.
    AllNumbers,
}

const SCHEMES: [Scheme; 4] =
    [Scheme::Path, Scheme::FileName, Scheme::PathNumbers, Scheme::AllNumbers];

/// The common prefix and suffix of some texts.
#[derive(Default)]
struct Affixes(Option<(Vec<u8>, Vec<u8>)>);

impl Affixes {
    fn see(&mut self, text: &[u8]) {
        let (prefix, suffix) = self.0.get_or_insert_with(|| (text.to_vec(), text.to_vec()));
        prefix.truncate(prefix.iter().zip(text).take_while(|(a, b)| a == b).count());
        let shared = suffix.iter().rev().zip(text.iter().rev()).take_while(|(a, b)| a == b).count();
        suffix.drain(..suffix.len() - shared);
    }

    fn are_empty(&self) -> bool {
        self.0.as_ref().is_some_and(|(prefix, suffix)| prefix.is_empty() && suffix.is_empty())
    }

    /// Their lengths, without the digits that may be a part of a longer number.
    fn lens(&self) -> (usize, usize) {
        let Some((prefix, suffix)) = &self.0 else { return (0, 0) };
        let before = prefix.iter().rev().skip_while(|byte| byte.is_ascii_digit()).count();
        (before, suffix.iter().skip_while(|byte| byte.is_ascii_digit()).count())
    }
}

/// A key without its extension, and without the name of its shard.
fn stem(key: &str) -> &[u8] {
    let key = match key.split_once(':') {
        Some((shard, own)) if shard.contains(".t") => own,
        _ => key.strip_suffix(".gz").unwrap_or(key),
    };
    let is_extension = |end: &str| {
        end.len() <= MAX_EXTENSION
            && end.starts_with(|letter: char| letter.is_ascii_alphabetic())
            && end.bytes().all(|byte| byte.is_ascii_alphanumeric())
    };
    let split = key.rsplit_once('.').filter(|(_, end)| is_extension(end));
    split.map_or(key, |(stem, _)| stem).as_bytes()
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// A hash of the numbers in `text`, and perhaps its words. Padding, case and separators do not count.
fn hash_tokens(text: &[u8], with_words: bool) -> Option<u64> {
    const FNV_PRIME: u64 = 0x0100_0000_01b3;
    let is_letter = |byte: &u8| byte.is_ascii_alphabetic() || !byte.is_ascii();
    let runs = text
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit() && is_letter(a) == is_letter(b));
    let mut hash = None;
    for run in runs.filter(|run| run[0].is_ascii_digit() || with_words && is_letter(&run[0])) {
        let bytes = run.iter().skip_while(|&&byte| byte == b'0');
        let add = |hash: u64, byte: &u8| {
            (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(FNV_PRIME)
        };
        hash = Some(scramble(bytes.fold(hash.unwrap_or(FNV_PRIME), add)));
    }
    hash
}

fn source_rows(dataset: &Dataset) -> u64 {
    dataset.each_source().map(Source::rows).sum()
}

fn source_keys(dataset: &Dataset) -> impl Iterator<Item = String> {
    dataset.each_source().flat_map(|source| (0..source.rows()).map(|row| source.key(row)))
}

/// Whether a source has the keys of others, which may or may not be names.
fn inherits_keys(source: &dyn Source) -> bool {
    source.summary().revision.is_some() || source.summary().format == "zip"
}

fn may_have_names(dataset: &Dataset) -> bool {
    let may =
        |own: &dyn Source| inherits_keys(own) || NAMED_FORMATS.contains(&own.summary().format);
    dataset.each_source().all(may)
}

/// Whether the keys are names, and not the numbers of rows.
fn has_names(dataset: &Dataset) -> Result<bool> {
    for source in dataset.each_source().filter(|own| inherits_keys(*own) && own.rows() > 0) {
        let key = source.try_key(0)?;
        if key.contains(':') || key.parse::<u64>().is_ok_and(|row| row.to_string() == key) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A dataset whose keys are names.
struct Names<'a> {
    dataset: &'a Dataset,
    /// The bytes that all paths start and end with.
    path_affixes: (usize, usize),
    name_affixes: (usize, usize),
}

impl<'a> Names<'a> {
    fn new(dataset: &'a Dataset) -> Self {
        let mut paths = Affixes::default();
        let mut names = Affixes::default();
        for key in source_keys(dataset) {
            let path = stem(&key);
            paths.see(path);
            names.see(file_name(path));
            if paths.are_empty() && names.are_empty() {
                break;
            }
        }
        Self { dataset, path_affixes: paths.lens(), name_affixes: names.lens() }
    }

    fn id(&self, path: &[u8], scheme: Scheme) -> Option<u64> {
        let hash_inner = |text: &[u8], (before, after): (usize, usize), with_words| {
            hash_tokens(text.get(before..text.len().checked_sub(after)?)?, with_words)
        };
        match scheme {
            Scheme::Path => hash_inner(path, self.path_affixes, true),
            Scheme::FileName => hash_inner(file_name(path), self.name_affixes, true),
            Scheme::PathNumbers => hash_inner(path, self.path_affixes, false),
            Scheme::AllNumbers => hash_tokens(file_name(path), false),
        }
    }

    fn key(&self, index: u64) -> String {
        let (source, row) = self.dataset.source_row(index);
        source.key(row)
    }

    /// For each scheme, the sorted ids of its sources that are multiples of `stride`. There are
    /// none for a scheme that gives different keys the same id.
    fn sampled_ids(&self, stride: u64) -> [Vec<u64>; 4] {
        let mut each = SCHEMES.map(|_| Vec::new());
        for key in source_keys(self.dataset) {
            let path = stem(&key);
            let ids = SCHEMES.map(|scheme| self.id(path, scheme));
            for (sampled, id) in each.iter_mut().zip(ids) {
                sampled.extend(id.filter(|id| id.is_multiple_of(stride)).zip(Some(ids[0])));
            }
        }
        each.map(|mut sampled| {
            sampled.sort_unstable();
            sampled.dedup();
            let mut ids: Vec<u64> = sampled.iter().map(|&(id, _)| id).collect();
            ids.dedup();
            if ids.len() as f64 >= MIN_UNIQUE * sampled.len() as f64 { ids } else { Vec::new() }
        })
    }

    fn first_difference(&self, other: &Self, scheme: Scheme) -> Option<u64> {
        let id = |own: &Self, index| own.id(stem(&own.key(index)), scheme);
        (0..self.dataset.len()).find(|&index| id(self, index) != id(other, index))
    }

    /// The scheme under which the two share the most ids, if those are at least half of one's.
    fn relating_scheme(&self, other: &Self) -> Option<Scheme> {
        let stride = source_rows(self.dataset).min(source_rows(other.dataset)) / SAMPLED_IDS + 1;
        let ours = self.sampled_ids(stride);
        let theirs = other.sampled_ids(stride);
        let min_len = ours[0].len().min(theirs[0].len());
        let shared =
            |at: usize| ours[at].iter().filter(|id| theirs[at].binary_search(id).is_ok()).count();
        let (count, best) =
            (0..SCHEMES.len()).rev().map(|at| (shared(at), at)).max_by_key(|own| own.0)?;
        (min_len > 1 && 2 * count >= min_len).then_some(SCHEMES[best])
    }

    /// Two selections of the very same files, such as each frame and the next, are zipped on
    /// purpose.
    fn reads_the_same_as(&self, other: &Self) -> bool {
        let describe = |own: &dyn Source| {
            let fields: Vec<_> =
                own.schema().fields.iter().map(|field| field.name.clone()).collect();
            let identity = own.identity();
            (identity.place, identity.reading, own.fingerprint(), fields)
        };
        self.dataset.each_source().map(describe).eq(other.dataset.each_source().map(describe))
    }

    fn first_wrong_pair(&self, other: &Self) -> Option<u64> {
        if self.reads_the_same_as(other) {
            return None;
        }
        self.first_difference(other, Scheme::Path)?;
        self.first_difference(other, self.relating_scheme(other)?)
    }
}

/// Whether two or more of `parts` may be files, which `patterns=` could pair.
pub fn are_files(parts: &[Dataset]) -> bool {
    parts.iter().filter(|part| may_have_names(part)).count() > 1
}

/// Whether the two are different files with the same names, such as images and their masks.
pub fn belong_together(first: &Dataset, second: &Dataset) -> Result<bool> {
    if !(is_named(first)? && is_named(second)?) {
        return Ok(false);
    }
    let [first, second] = [first, second].map(Names::new);
    Ok(!first.reads_the_same_as(&second) && first.relating_scheme(&second).is_some())
}

/// Whether its samples have names. A few repeated files, such as styles or backgrounds, do not
/// count.
fn is_named(part: &Dataset) -> Result<bool> {
    Ok(may_have_names(part) && part.len() <= source_rows(part) && has_names(part)?)
}

/// Fails if the names of the samples of `parts`, which are equally long, show a wrong pair.
pub fn refuse_mismatch(parts: &[Dataset]) -> Result<()> {
    if !are_files(parts) {
        return Ok(());
    }
    let mut named = Vec::new();
    for part in parts {
        if is_named(part)? {
            named.push(Names::new(part));
        }
    }
    for (at, second) in named.iter().enumerate() {
        for first in &named[..at] {
            let Some(index) = first.first_wrong_pair(second) else { continue };
            let [first, second] = [first, second].map(|own| {
                format!("{:?} ({})", own.key(index), own.dataset.samples().location(index))
            });
            return Err(Error::Argument(format!(
                "zip would pair the wrong files: sample {index} would be {first} with {second}, \
                 though the two datasets' names belong together. {PAIR_BY_NAME}. To pair them by \
                 position anyway, wrap one dataset in fl.from_python"
            )));
        }
    }
    Ok(())
}

pub const PAIR_BY_NAME: &str = "To pair files by name, open their common folder with patterns=, \
     as in fl.open(root, patterns={\"image\": \"images/*.jpg\", \"mask\": \"masks/*_mask.png\"})";
