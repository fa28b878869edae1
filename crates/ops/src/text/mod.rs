//! Text ops.

mod loading;
mod tokenize;

pub use tokenize::Tokenize;
