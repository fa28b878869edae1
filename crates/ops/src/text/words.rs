//! Remembering the ids of words, which takes a fraction of the time of encoding them again.
//!
//! A text is cut only where its tokenizer is known to cut too, and to look no further.

use std::cell::RefCell;

use ahash::AHashMap;
use aho_corasick::AhoCorasick;
use smallvec::SmallVec;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    NormalizerWrapper as Normalizer, PreTokenizerWrapper as Splitter, SplitDelimiterBehavior,
    Tokenizer,
};

const LONGEST_KEPT: usize = 64;
/// About 10 MB for each thread and tokenizer.
const MOST_KEPT: usize = 100_000;
const MOST_TOKENIZERS: usize = 4;

/// The pattern of GPT-4 and Llama 3, around that for digits. Qwen's takes those one by one.
const PATTERN: [&str; 2] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

type Known = AHashMap<SmallVec<[u8; 16]>, SmallVec<[u32; 4]>>;

thread_local! {
    static KNOWN: RefCell<Vec<(u64, Known)>> = const { RefCell::new(Vec::new()) };
}

pub struct Words {
    /// Tells the tokenizer from others.
    hash: u64,
    /// They may span a cut.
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

/// An apostrophe may belong to the word before it, and a line's end to the signs before it.
fn is_cut(before: u8, after: u8) -> bool {
    match after {
        b' ' => before.is_ascii_graphic(),
        b'\'' => false,
        _ => before.is_ascii_alphanumeric() && (after == b'\n' || after.is_ascii_punctuation()),
    }
}

impl Words {
    /// If the tokenizer works as GPT-2's, Llama 3's or BERT's does.
    pub fn of(tokenizer: &Tokenizer, hash: u64) -> Option<Self> {
        let (normalizer, splitter) = (tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()?);
        let suits = match normalizer {
            None | Some(Normalizer::NFC(_)) => is_like_gpt(std::slice::from_ref(splitter)),
            Some(Normalizer::BertNormalizer(_)) => {
                matches!(splitter, Splitter::BertPreTokenizer(_))
            }
            _ => false,
        };
        let added = tokenizer.get_added_tokens_decoder();
        let can_be_found = normalizer.is_none() || added.values().all(|token| !token.normalized);
        let added_tokens = AhoCorasick::new(added.values().map(|token| &token.content)).ok()?;
        (suits && can_be_found).then_some(Self { hash, added_tokens })
    }

    /// Adds to `ids` what `encode` would give for all of `text`.
    pub fn encode<E>(
        &self,
        text: &str,
        ids: &mut Vec<u32>,
        encode: impl Fn(&str, &mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.added_tokens.is_match(text) {
            return encode(text, ids);
        }
        KNOWN.with_borrow_mut(|all| {
            let at = all.iter().position(|(hash, _)| *hash == self.hash).unwrap_or_else(|| {
                all.truncate(MOST_TOKENIZERS - 1);
                all.insert(0, (self.hash, Known::new()));
                0
            });
            let (known, mut rest) = (&mut all[at].1, text);
            for word in text.as_bytes().chunk_by(|&before, &after| !is_cut(before, after)) {
                let (own, first) = (&rest[..word.len()], ids.len());
                rest = &rest[word.len()..];
                if let Some(found) = known.get(word) {
                    ids.extend_from_slice(found);
                    continue;
                }
                encode(own, ids)?;
                if known.len() == MOST_KEPT {
                    known.clear();
                }
                if word.len() <= LONGEST_KEPT {
                    known.insert(word.into(), ids[first..].into());
                }
            }
            Ok(())
        })
    }
}
