//! A cache of each word's ids, which is several times faster than encoding the word again.
//!
//! Text is split only where the tokenizer is known to split it too, without looking further.

use std::cell::RefCell;

use ahash::AHashMap;
use aho_corasick::AhoCorasick;
use feedline_op_kit::find_or_insert;
use smallvec::SmallVec;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    NormalizerWrapper as Normalizer, PreTokenizerWrapper as Splitter, SplitDelimiterBehavior,
    Tokenizer,
};

const MAX_WORD_BYTES: usize = 64;
/// About 10 MB per thread and tokenizer.
const MAX_CACHED_WORDS: usize = 100_000;
const MAX_TOKENIZERS: usize = 4;

/// The GPT-4 and Llama 3 regex, before and after its part for digits, in which Qwen's differs.
const PATTERN: [&str; 2] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

type WordIds = AHashMap<SmallVec<[u8; 16]>, SmallVec<[u32; 4]>>;

thread_local! {
    static WORD_IDS: RefCell<Vec<(u64, WordIds)>> = const { RefCell::new(Vec::new()) };
}

pub struct WordCache {
    /// Identifies the tokenizer.
    hash: u64,
    /// These may span a split point.
    added_tokens: AhoCorasick,
}

fn has_known_pattern(split: &Split) -> bool {
    let SplitPattern::Regex(pattern) = &split.pattern else { return false };
    let digits = pattern.strip_prefix(PATTERN[0]).and_then(|rest| rest.strip_suffix(PATTERN[1]));
    matches!(digits, Some(r"\p{N}" | r"\p{N}{1,3}"))
        && (split.behavior, split.invert) == (SplitDelimiterBehavior::Isolated, false)
}

fn is_like_gpt(splitters: &[Splitter]) -> bool {
    match splitters {
        [Splitter::Sequence(inner)] => is_like_gpt(inner.as_ref()),
        [.., Splitter::ByteLevel(bytes)] if bytes.add_prefix_space => false,
        [Splitter::ByteLevel(bytes)] | [Splitter::Digits(_), Splitter::ByteLevel(bytes)] => {
            bytes.use_regex
        }
        [Splitter::Split(split), Splitter::ByteLevel(_)] => has_known_pattern(split),
        _ => false,
    }
}

/// An apostrophe may belong to the preceding word, and a newline to the preceding punctuation.
fn is_boundary(before: u8, after: u8) -> bool {
    match after {
        b' ' => before.is_ascii_graphic(),
        b'\'' => false,
        _ => before.is_ascii_alphanumeric() && (after == b'\n' || after.is_ascii_punctuation()),
    }
}

impl WordCache {
    /// `None` unless the tokenizer splits text as those of GPT-2, Llama 3 or BERT do.
    pub fn of(tokenizer: &Tokenizer, hash: u64) -> Option<Self> {
        let normalizer = tokenizer.get_normalizer();
        let splitter = tokenizer.get_pre_tokenizer()?;
        let is_supported = match normalizer {
            None | Some(Normalizer::NFC(_)) => is_like_gpt(std::slice::from_ref(splitter)),
            Some(Normalizer::BertNormalizer(_)) => {
                matches!(splitter, Splitter::BertPreTokenizer(_))
            }
            _ => false,
        };
        let added = tokenizer.get_added_tokens_decoder();
        let can_be_found = normalizer.is_none() || added.values().all(|token| !token.normalized);
        let added_tokens = AhoCorasick::new(added.values().map(|token| &token.content)).ok()?;
        (is_supported && can_be_found).then_some(Self { hash, added_tokens })
    }

    /// Appends to `ids` what `encode` would return for all of `text`.
    pub fn encode<E>(
        &self,
        text: &str,
        ids: &mut Vec<u32>,
        encode: impl Fn(&str, &mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.added_tokens.is_match(text) {
            return encode(text, ids);
        }
        WORD_IDS.with_borrow_mut(|all| {
            let matches = |(hash, _): &(u64, WordIds)| *hash == self.hash;
            let (_, known) =
                find_or_insert(all, MAX_TOKENIZERS, matches, || (self.hash, WordIds::new()));
            let mut rest = text;
            for word in text.as_bytes().chunk_by(|&before, &after| !is_boundary(before, after)) {
                let piece = &rest[..word.len()];
                let first = ids.len();
                rest = &rest[word.len()..];
                if let Some(found) = known.get(word) {
                    ids.extend_from_slice(found);
                    continue;
                }
                encode(piece, ids)?;
                if known.len() == MAX_CACHED_WORDS {
                    known.clear();
                }
                if word.len() <= MAX_WORD_BYTES {
                    known.insert(word.into(), ids[first..].into());
                }
            }
            Ok(())
        })
    }
}
