//! Text ops.

mod field;
mod loading;
mod padding;
mod tokenize;
mod whisper;
mod words;

pub use tokenize::Tokenize;
