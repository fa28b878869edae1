//! The special tokens of Whisper's labels.
//!
//! A `tokenizer.json` of Whisper begins each text with the start token, which the model prepends to
//! its labels itself. It usually lacks the language and the task, which the model was trained with.

use feedline_core::{Error, Result, ensure};
use tokenizers::Tokenizer;

use crate::loading::LoadedTokenizer;

const START: &str = "<|startoftranscript|>";
const NO_TIMESTAMPS: &str = "<|notimestamps|>";
const TASKS: [&str; 2] = ["transcribe", "translate"];
/// The English-only models keep GPT-2's id of `<|endoftext|>`, and take no language or task.
const ENGLISH_ONLY_END: u32 = 50256;

pub fn is_whisper(loaded: &LoadedTokenizer) -> bool {
    loaded.tokenizer.token_to_id(START).is_some_and(|id| loaded.template.first() == Some(&Some(id)))
}

/// The special ids around a transcript (`None`). `language` and `task` override the file's.
pub fn label_template(
    loaded: &LoadedTokenizer,
    language: Option<&str>,
    task: Option<&str>,
) -> Result<Vec<Option<u32>>> {
    let tokenizer = &loaded.tokenizer;
    let mut template = loaded.template[1..].to_vec();
    if tokenizer.token_to_id("<|endoftext|>") == Some(ENGLISH_ONLY_END) {
        ensure(language.is_none_or(|code| code == "en") && task != Some("translate"), || {
            "this is the tokenizer of an English-only Whisper; leave out language and task".into()
        })?;
        return Ok(template);
    }
    let no_timestamps = tokenizer.token_to_id(NO_TIMESTAMPS);
    let stored = template.iter().take_while(|id| id.is_some() && **id != no_timestamps).count();
    let stored: Vec<u32> = template.drain(..stored).flatten().collect();
    let tasks = TASKS.map(|name| special_id(tokenizer, name));
    let (stored_tasks, stored_languages): (Vec<u32>, Vec<u32>) =
        stored.into_iter().partition(|&id| tasks.contains(&Some(id)));
    let language = match language {
        Some(code) => special_id(tokenizer, code).filter(|_| code.len() <= 3).ok_or_else(|| {
            Error::Argument(format!("language must be a code such as \"en\", not {code:?}"))
        })?,
        None => stored_languages.first().copied().ok_or_else(|| {
            Error::Argument(
                "Whisper's labels begin with the language of the speech; pass language=, such as \
                 \"en\", or add_special_tokens=False for the bare ids"
                    .into(),
            )
        })?,
    };
    let task = match task {
        Some(name) => special_id(tokenizer, name).filter(|_| TASKS.contains(&name)),
        None => stored_tasks.first().copied().or(tasks[0]),
    };
    ensure(task.is_some(), || format!("task must be one of {TASKS:?}"))?;
    Ok([Some(language), task].into_iter().chain(template).collect())
}

fn special_id(tokenizer: &Tokenizer, name: &str) -> Option<u32> {
    tokenizer.token_to_id(&format!("<|{name}|>"))
}
