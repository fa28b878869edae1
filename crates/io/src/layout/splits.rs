//! Detects a dataset's splits from its file names, using Hugging Face's keywords.

use std::collections::{BTreeMap, HashMap, HashSet};

use feedline_core::{Error, Result};
use feedline_format_core::extensions::is_among;

use super::{common_folder, hive, split_name};
use crate::OpenOptions;

/// Each split's canonical name, and its synonyms.
const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// Words that do not describe the content of a folder's files.
const GENERIC_WORDS: &str = "audio audios batch chunk clips data dataset files fold image images \
    img imgs part photos pictures recordings samples set shard split unknown unlabeled video videos \
    wav wavs";
/// With more table files than this per file with a keyword, the keywords are ordinary words.
const MAX_FILES_PER_KEYWORD: usize = 10;

#[derive(Default)]
pub struct Split {
    pub name: String,
    /// The keyword in its file names, which `split=` also accepts.
    pub keyword: Option<String>,
    /// Positions in the listing, in the order in which they are read.
    pub files: Vec<usize>,
    /// A declared file that does not exist.
    pub missing: Option<String>,
}

/// The split keyword in a folder or file name.
pub struct Label {
    keyword: String,
    /// Its other words, without the generic ones. Names of sibling splits agree in these.
    rest: String,
}

/// The files grouped by keyword, and whether the groups are certainly splits.
#[derive(Default)]
pub struct Detected {
    pub splits: Vec<Split>,
    pub is_certain: bool,
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    let is_separator = |ch: char| ch.is_ascii_digit() || "-._ ".contains(ch);
    name.split(is_separator).filter(|word| !word.is_empty())
}

/// The canonical name of the split that `word` denotes.
fn canonical_name(word: &str) -> Option<&'static str> {
    KEYWORDS.iter().find(|(_, synonyms)| is_among(word, synonyms)).map(|(name, _)| *name)
}

fn is_generic_word(word: &str) -> bool {
    GENERIC_WORDS.split(' ').any(|known| word.eq_ignore_ascii_case(known))
}

/// Whether a folder's name, such as `images_001` or `train_set`, cannot be that of a class.
pub fn is_generic(name: &str) -> bool {
    words(name).any(is_generic_word)
        && words(name).all(|word| is_generic_word(word) || canonical_name(word).is_some())
}

impl Label {
    pub fn of(name: &str) -> Option<Self> {
        if name.contains('=') || !words(name).any(|word| canonical_name(word).is_some()) {
            return None;
        }
        let (mut keywords, rest): (Vec<&str>, Vec<&str>) =
            words(name).partition(|word| canonical_name(word).is_some());
        // `train_val` is a split of its own, but `eval_test` is one split named twice.
        keywords.reverse();
        keywords.dedup_by_key(|word| canonical_name(word));
        keywords.reverse();
        let rest: Vec<&str> = rest.into_iter().filter(|word| !is_generic_word(word)).collect();
        Some(Self { keyword: keywords.join("_").to_lowercase(), rest: rest.join(" ") })
    }
}

/// Whether `name` consists only of a split keyword and generic words.
pub fn is_split_name(name: &str) -> bool {
    Label::of(name).is_some_and(|label| label.rest.is_empty())
}

/// Detects the splits among `names`. If `is_media`, each file is a sample whose folder may be its
/// class, so a keyword is more likely to be an ordinary word.
pub fn detect(names: &[&str], is_media: bool) -> Detected {
    if !is_media && let Some(splits) = by_shard_names(names) {
        return Detected { splits, is_certain: true };
    }
    let common = common_folder(names.iter().copied());
    let inner: Vec<&str> = names.iter().map(|name| &name[common.len()..]).collect();
    let by_folders = by_keywords(&inner, false, is_media);
    if by_folders.is_certain {
        return by_folders;
    }
    let by_files = by_keywords(&inner, true, is_media);
    if by_files.is_certain {
        return by_files;
    }
    let mut labels = common.rsplit('/').filter_map(Label::of);
    if let Some(label) = labels.find(|label| !is_media || label.rest.is_empty()) {
        let groups = BTreeMap::from([(label.keyword, (0..names.len()).collect())]);
        return Detected { splits: named(groups), is_certain: true };
    }
    let covers_all = matches!(&by_files.splits[..], [only] if only.files.len() == names.len());
    if !is_media || covers_all && by_folders.splits.is_empty() { by_files } else { by_folders }
}

/// Groups files by the first folder on their path that has a keyword, or else by their own name.
fn by_keywords(names: &[&str], reads_file_names: bool, is_media: bool) -> Detected {
    let mut groups = BTreeMap::<String, Vec<usize>>::new();
    let mut keyword_by_rest = HashMap::new();
    let mut has_siblings = false;
    let mut with_keyword = HashSet::new();
    let mut without = HashSet::new();
    for (at, name) in names.iter().enumerate() {
        let (folder, _) = split_name(name);
        let searched = if reads_file_names { name } else { folder };
        let mut end = 0;
        let label = searched.split_inclusive('/').find_map(|part| {
            end += part.len();
            Label::of(part.trim_end_matches('/'))
        });
        match label {
            Some(Label { keyword, rest }) => {
                with_keyword.insert(&name[..end]);
                has_siblings |=
                    *keyword_by_rest.entry(rest).or_insert_with(|| keyword.clone()) != keyword;
                groups.entry(keyword).or_default().push(at);
            }
            None if is_media && reads_file_names => return Detected::default(),
            None if is_media && folder.is_empty() => {}
            None => _ = without.insert(name.split('/').next()),
        }
    }
    let is_majority = with_keyword.len() >= without.len();
    let is_common = with_keyword.len() * MAX_FILES_PER_KEYWORD >= without.len();
    let is_certain = match is_media {
        true => has_siblings && is_majority,
        false => groups.len() > 1 && (is_majority || has_siblings && is_common),
    };
    Detected { splits: named(groups), is_certain }
}

/// A split gets its canonical name unless another would too, as with `dev` beside `val`.
fn named(groups: BTreeMap<String, Vec<usize>>) -> Vec<Split> {
    let usual: Vec<_> = groups.keys().map(|keyword| canonical_name(keyword)).collect();
    let split = |(keyword, files): (String, Vec<usize>)| {
        let is_unique = |name: &&str| usual.iter().filter(|it| **it == Some(*name)).count() == 1;
        let name = canonical_name(&keyword).filter(is_unique).unwrap_or(&keyword).to_owned();
        Split { name, keyword: Some(keyword), files, missing: None }
    };
    in_canonical_order(groups.into_iter().map(split).collect())
}

fn in_canonical_order(mut splits: Vec<Split>) -> Vec<Split> {
    let rank = |split: &Split| KEYWORDS.iter().position(|(name, _)| *name == split.name);
    splits.sort_by_key(|split| rank(split).unwrap_or(KEYWORDS.len()));
    splits
}

/// Groups files into splits by the name that `name_of` returns.
fn grouped(names: &[&str], name_of: impl Fn(&str) -> Option<String>) -> Vec<Split> {
    let mut groups = BTreeMap::<String, Vec<usize>>::new();
    for (at, name) in names.iter().enumerate() {
        if let Some(split) = name_of(name) {
            groups.entry(split).or_default().push(at);
        }
    }
    let split = |(name, files)| Split { name, files, ..Split::default() };
    in_canonical_order(groups.into_iter().map(split).collect())
}

/// The `train` of `train-00000-of-00003.parquet`.
fn shard_split(name: &str) -> Option<String> {
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let (before, after) = name.split_once("-of-")?;
    let (split, number) = before.rsplit_once('-')?;
    let is_name = split.chars().all(|ch| ch.is_alphanumeric() || "_.".contains(ch));
    (is_name && is_number(number) && after.get(..5).is_some_and(is_number)).then(|| split.into())
}

/// The shards that `push_to_hub` writes into `data/`, whose splits may have any name.
fn by_shard_names(names: &[&str]) -> Option<Vec<Split>> {
    let in_data = grouped(names, |name| shard_split(name.strip_prefix("data/")?));
    if in_data.len() > 1 {
        return Some(in_data);
    }
    // That folder may have been opened itself.
    let here = grouped(names, shard_split);
    let has_keyword = here.iter().any(|split| canonical_name(&split.name).is_some());
    (here.len() > 1 && has_keyword).then_some(here)
}

/// The splits of a table that is partitioned by a column named `split`.
pub fn by_partition(names: &[&str]) -> Vec<Split> {
    grouped(names, |name| hive::partitions(name).find(|(key, _)| key == "split")?.1)
}

/// The split that `options` choose. Undivided data counts as the split `train`, and returns `None`.
pub fn choose<'a>(
    splits: &'a [Split],
    options: &OpenOptions,
    location: &str,
) -> Result<Option<&'a Split>> {
    let names: Vec<&str> = splits.iter().map(|split| split.name.as_str()).collect();
    let fail = |problem: String| Error::Argument(format!("{location} has no split {problem}"));
    let chosen = match (options.split.as_deref(), splits) {
        (None | Some("train"), []) => return Ok(None),
        (Some(wanted), []) => {
            return Err(fail(format!(
                "{wanted:?}: it is not divided, so its only split is \"train\""
            )));
        }
        (None, [only]) => only,
        (None, _) => {
            return Err(Error::Source(format!(
                "{location} holds the splits {names:?}; choose one with split= (--split on the command \
                 line), or name the files to read with a glob"
            )));
        }
        (Some(wanted), _) => {
            let is_wanted = |keyword: &str| keyword.eq_ignore_ascii_case(wanted);
            let by_keyword = splits.iter().find(|it| it.keyword.as_deref().is_some_and(is_wanted));
            let by_name = splits.iter().find(|it| it.name == wanted);
            let unknown = || fail(format!("{wanted:?}; its splits are {names:?}"));
            by_name.or(by_keyword).ok_or_else(unknown)?
        }
    };
    match &chosen.missing {
        Some(file) => Err(Error::NotFound(format!(
            "{location} has no file {file:?}, which its README.md lists for the split {:?}",
            chosen.name
        ))),
        None => Ok(Some(chosen)),
    }
}
