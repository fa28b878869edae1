//! Text ops.

mod loading;
mod tokenize;
mod words;

pub use tokenize::Tokenize;
