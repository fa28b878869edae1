//! Finding the text to tokenise when no field is named.

use feedline_op_kit::prelude::*;

/// The only string field is the text if it has one of these names, whatever the other fields are.
const TEXT_NAMES: [&str; 5] = ["content", "sentence", "caption", "transcript", "transcription"];
/// A string field whose name ends in one of these words is metadata.
const METADATA_WORDS: [&str; 24] = [
    "id",
    "uid",
    "uuid",
    "guid",
    "idx",
    "index",
    "key",
    "hash",
    "url",
    "uri",
    "path",
    "file",
    "filename",
    "name",
    "source",
    "split",
    "lang",
    "language",
    "label",
    "category",
    "type",
    "date",
    "timestamp",
    "speaker",
];

/// The field called `wanted`, `text` or `txt`; or else the only string, unless it may be metadata.
pub fn find_text(schema: &mut Schema, wanted: Option<&str>) -> Result<usize> {
    let count = |kind| schema.fields.iter().filter(|field| field.kind == kind).count();
    let is_only_string = count(Kind::Text) == 1;
    // A conversation is a list of dicts, and the string beside it is its id or its first prompt.
    let has_nested = count(Kind::Object) > 0;
    let is_text = |field: &Field| {
        let is_likely = TEXT_NAMES.contains(&&*field.name) || !(has_nested || is_metadata(field));
        field.kind == Kind::Text && is_only_string && is_likely
    };
    let advice = "it takes a string, so render a conversation into one in a callable first";
    let advise =
        |error: Error| if wanted.is_none() && has_nested { error.about(advice) } else { error };
    find_field(schema, wanted, &["text", "txt"], is_text).map_err(advise)
}

fn is_metadata(field: &Field) -> bool {
    let name = field.name.trim_matches('_');
    let last_word = name.rsplit(['_', '-', '.', ' ']).next().unwrap_or(name);
    METADATA_WORDS.contains(&last_word.to_ascii_lowercase().as_str())
        || name.ends_with("Id")
        || name.ends_with("ID")
}
