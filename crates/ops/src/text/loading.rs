//! Tokenizers, each read once for as long as its file stays the same.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, PerProcess, Result};
use tokenizers::{Encoding, ModelWrapper, Token, Tokenizer};

use super::words::Words;

const MOST_KEPT: usize = 8;

pub struct Loaded {
    /// It neither pads nor truncates, whatever its file says.
    pub tokenizer: Tokenizer,
    /// Of the file.
    pub hash: u64,
    /// The special ids that it puts around a text's, which `None` stands for.
    pub frame: Vec<Option<u32>>,
    words: Option<Words>,
}

impl Loaded {
    /// The ids of `text`, without the frame.
    pub fn ids(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let encode = |text: &str, ids: &mut Vec<u32>| {
            self.tokenizer.encode_fast(text, false).map(|own| ids.extend_from_slice(own.get_ids()))
        };
        let mut ids = Vec::with_capacity(text.len() / 2);
        match &self.words {
            Some(words) => words.encode(text, &mut ids, encode)?,
            None => encode(text, &mut ids)?,
        }
        Ok(ids)
    }
}

type Version = (PathBuf, u64, Option<SystemTime>);
type Kept = Vec<(Version, Arc<Loaded>)>;

static KEPT: PerProcess<Mutex<Kept>> = PerProcess::new();

/// The tokenizer in the file at `path`, or in that folder's `tokenizer.json`.
pub fn load(path: &str) -> Result<Arc<Loaded>> {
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
    let mut kept = KEPT.get().lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, loaded)) = kept.iter().find(|(known, _)| *known == version) {
        return Ok(loaded.clone());
    }
    let bytes = fs::read(&path).map_err(unreadable)?;
    let loaded = parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|error| Error::Argument(format!("{} cannot be used: {error}", path.display())))?;
    kept.truncate(MOST_KEPT - 1);
    kept.insert(0, (version, Arc::new(loaded)));
    Ok(kept[0].1.clone())
}

fn parse(json: &[u8]) -> tokenizers::Result<Loaded> {
    let parsed = std::panic::catch_unwind(|| Tokenizer::from_bytes(json));
    let mut tokenizer = parsed.map_err(|_| "it is no tokenizer.json")??;
    tokenizer.with_padding(None).with_truncation(None)?;
    if matches!(tokenizer.get_model(), ModelWrapper::BPE(own) if own.dropout > Some(0.0)) {
        return Err("its BPE has dropout, whose draws no seed decides".into());
    }
    let marker = Encoding::from_tokens(vec![Token::new(u32::MAX, "text".into(), (0, 4))], 0);
    let framed = tokenizer.post_process(marker, None, true)?;
    let frame = framed.get_ids().iter().map(|&id| (id != u32::MAX).then_some(id)).collect();
    let hash = hash_bytes(json);
    Ok(Loaded { words: Words::of(&tokenizer, hash), tokenizer, hash, frame })
}
