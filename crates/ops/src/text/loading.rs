//! Tokenizers, each read once for as long as its file stays the same.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, PerProcess, Result};
use tokenizers::{ModelWrapper, Tokenizer};

const MOST_KEPT: usize = 8;

pub struct Loaded {
    /// It neither pads nor truncates, whatever its file says.
    pub tokenizer: Tokenizer,
    /// Of the file.
    pub hash: u64,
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
    let tokenizer = parse(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|error| Error::Argument(format!("{} cannot be used: {error}", path.display())))?;
    kept.truncate(MOST_KEPT - 1);
    kept.insert(0, (version, Arc::new(Loaded { tokenizer, hash: hash_bytes(&bytes) })));
    Ok(kept[0].1.clone())
}

fn parse(json: &[u8]) -> tokenizers::Result<Tokenizer> {
    let parsed = std::panic::catch_unwind(|| Tokenizer::from_bytes(json));
    let mut tokenizer = parsed.map_err(|_| "it is no tokenizer.json")??;
    tokenizer.with_padding(None).with_truncation(None)?;
    match tokenizer.get_model() {
        ModelWrapper::BPE(model) if model.dropout.is_some_and(|share| share > 0.0) => {
            Err("its BPE has dropout, whose draws no seed decides".into())
        }
        _ => Ok(tokenizer),
    }
}
