//! Finds a tokenizer's padding id.

use std::path::Path;

use feedline_sys::read_regular;
use serde_json::Value as Json;
use tokenizers::Tokenizer;

/// `save_pretrained` names the special tokens in these files, beside `tokenizer.json`.
const CONFIG_FILES: [&str; 2] = ["tokenizer_config.json", "special_tokens_map.json"];
const USUAL_PAD_TOKENS: [&str; 5] = ["[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|padding|>"];

/// The pad token's id for the tokenizer at `path`. Falls back to the end-of-text token, which is
/// what models without a pad token are padded with.
pub fn pad_id(tokenizer: &Tokenizer, path: &Path) -> Option<u32> {
    let read =
        |name: &&str| serde_json::from_slice(&read_regular(&path.with_file_name(name)).ok()?).ok();
    let configs: Vec<Json> = CONFIG_FILES.iter().filter_map(read).collect();
    let configured = |role: &str| {
        configs.iter().find_map(|config| {
            let token = config[role].as_str().or(config[role]["content"].as_str())?;
            tokenizer.token_to_id(token)
        })
    };
    let added = tokenizer.get_added_tokens_decoder();
    let usual = added.iter().filter(|(_, token)| USUAL_PAD_TOKENS.contains(&&*token.content));
    configured("pad_token")
        .or(tokenizer.get_padding().map(|padding| padding.pad_id))
        .or(usual.map(|(&id, _)| id).min())
        .or_else(|| configured("eos_token"))
}
