//! For fuzzing: the parsers that are otherwise reached only by way of a server. None of this connects.

pub use feedline_sql::fuzzing::{read_sql_row, read_sql_url};
pub use feedline_store::fuzz_parsers as read_answer;

/// Reads `text` as an AWS configuration, a brace range, and a URL whose secrets are to be hidden.
pub fn read_place(text: &str) {
    feedline_store::fuzz_parsers(text);
    feedline_core::redact_url(text);
    let _ = feedline_store::expand(text, &mut Vec::new());
}
