//! Loads tokenizers, and caches each one until its file changes.

use std::fs;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use feedline_core::seed::hash_bytes;
use feedline_core::units::format_bytes;
use feedline_core::{Buffer, Error, Fault, Result, lock};
use feedline_sys::{PerProcess, read_regular};
use tokenizers::{Encoding, ModelWrapper, Token, Tokenizer};

use crate::padding::pad_id;
use crate::words::WordCache;

const MAX_CACHED: usize = 8;
/// The maximum number of bytes passed to the tokenizers library at once.
const MAX_PIECE: usize = 8 << 20;
/// The library's peak memory per byte of text, if every byte is a word. It aborts the process if an
/// allocation fails.
const MEMORY_PER_BYTE: usize = 600;
/// Larger pieces are encoded one at a time, so that memory does not grow with the worker count.
const LARGE_PIECE: usize = 256 << 10;

static ENCODING_LARGE_PIECE: PerProcess<Mutex<()>> = PerProcess::new();

pub struct LoadedTokenizer {
    /// It neither pads nor truncates, whatever its file says.
    pub tokenizer: Tokenizer,
    /// The hash of the file.
    pub hash: u64,
    /// The special ids that surround a text. `None` stands for the text's own ids.
    pub template: Vec<Option<u32>>,
    /// The padding id, if the tokenizer's files name one.
    pub pad_id: Option<u32>,
    words: Option<WordCache>,
}

impl LoadedTokenizer {
    /// The ids of `text`, without special tokens.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>, Fault> {
        if text.len() > LARGE_PIECE {
            check_memory(text, size_of::<i64>())?;
        }
        let encode = |piece: &str, ids: &mut Vec<u32>| self.encode(piece, ids);
        let mut ids = Vec::with_capacity(text.len() / 2);
        match &self.words {
            Some(words) => words.encode(text, &mut ids, encode)?,
            None => encode(text, &mut ids)?,
        }
        Ok(ids)
    }

    fn encode(&self, piece: &str, ids: &mut Vec<u32>) -> Result<(), Fault> {
        if piece.len() > MAX_PIECE {
            return Err(Fault::bad_data(format!(
                "{} of the text would have to be tokenised in one piece, and the limit is 8 MiB; \
                 cut the text into shorter samples, or filter it out",
                format_bytes(piece.len() as u64)
            )));
        }
        let guard = (piece.len() > LARGE_PIECE).then(|| lock(ENCODING_LARGE_PIECE.get()));
        if guard.is_some() {
            check_memory(piece, MEMORY_PER_BYTE)?;
        }
        let encoded = self.tokenizer.encode_fast(piece, false);
        let encoded = encoded.map_err(|error| Fault::bad_data(error.to_string()))?;
        ids.extend_from_slice(encoded.get_ids());
        Ok(())
    }
}

/// Fails unless the process may allocate `per_byte` times the size of `text`. No page is touched.
fn check_memory(text: &str, per_byte: usize) -> Result<(), Fault> {
    let needed = text.len().saturating_mul(per_byte);
    black_box(Buffer::zeroed(needed)).map(drop).map_err(|_| {
        Fault::fatal(format!(
            "tokenising {} of text needs up to {} of memory, which this process cannot allocate; \
             cut the text into shorter samples, or raise the memory limit",
            format_bytes(text.len() as u64),
            format_bytes(needed as u64)
        ))
    })
}

type Version = (PathBuf, u64, Option<SystemTime>);
type Kept = Vec<(Version, Arc<LoadedTokenizer>)>;

static CACHE: PerProcess<Mutex<Kept>> = PerProcess::new();

/// The tokenizer in the file at `path`, or in that folder's `tokenizer.json`.
pub fn load(path: &str) -> Result<Arc<LoadedTokenizer>> {
    let path = Path::new(path);
    let path = if path.is_dir() { path.join("tokenizer.json") } else { path.to_owned() };
    let unreadable = |error| {
        Error::Argument(format!(
            "cannot read {}: {error}. It needs the path of a tokenizer.json, which \
             save_pretrained writes and hf_hub_download fetches",
            path.display()
        ))
    };
    let file = fs::metadata(&path).map_err(unreadable)?;
    let version =
        (std::path::absolute(&path).map_err(unreadable)?, file.len(), file.modified().ok());
    let mut kept = lock(CACHE.get());
    if let Some((_, loaded)) = kept.iter().find(|(known, _)| *known == version) {
        return Ok(loaded.clone());
    }
    let bytes = read_regular(&path).map_err(unreadable)?;
    let loaded = parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes), &path)
        .map_err(|error| Error::Argument(format!("{} cannot be used: {error}", path.display())))?;
    kept.truncate(MAX_CACHED - 1);
    kept.insert(0, (version, Arc::new(loaded)));
    Ok(kept[0].1.clone())
}

fn parse(json: &[u8], path: &Path) -> tokenizers::Result<LoadedTokenizer> {
    let parsed = std::panic::catch_unwind(|| Tokenizer::from_bytes(json));
    let mut tokenizer = parsed.map_err(|_| "it is not a valid tokenizer.json")??;
    let pad_id = pad_id(&tokenizer, path);
    tokenizer.with_padding(None).with_truncation(None)?;
    if matches!(tokenizer.get_model(), ModelWrapper::BPE(bpe) if bpe.dropout > Some(0.0)) {
        return Err("its BPE has dropout, which cannot be seeded".into());
    }
    let marker = Encoding::from_tokens(vec![Token::new(u32::MAX, "text".into(), (0, 4))], 0);
    let processed = tokenizer.post_process(marker, None, true)?;
    let template = processed.get_ids().iter().map(|&id| (id != u32::MAX).then_some(id)).collect();
    let hash = hash_bytes(json);
    let words = WordCache::of(&tokenizer, hash);
    Ok(LoadedTokenizer { words, tokenizer, hash, template, pad_id })
}
