//! Text ops: tokenisation with Hugging Face's tokenizers library.

#![forbid(unsafe_code)]

mod field;
mod loading;
mod padding;
mod tokenize;
mod whisper;
mod words;

feedline_op_kit::builtin_ops! {
    [
        tokenize::Tokenize,
    ]
}
