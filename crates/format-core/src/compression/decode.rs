//! Transcodes a text stream to UTF-8. Bytes that are invalid in its encoding are an error.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use encoding_rs::{Decoder, DecoderResult, Encoding};
use feedline_core::Fault;
use feedline_store::file::carry;

use super::{BUFFER, Stream};

pub struct Decoded {
    stream: Stream,
    decoder: Decoder,
    text: Vec<u8>,
    unread: Range<usize>,
    /// Counts of line feeds and of carriage returns so far. Either may be the line terminator.
    line_ends: [usize; 2],
    state: State,
}

#[derive(PartialEq)]
enum State {
    Reading,
    Finished,
    /// The error is returned after the valid text before it has been read.
    Malformed,
}

impl Decoded {
    pub fn new(stream: Stream, decoder: Decoder) -> Self {
        let text = vec![0; BUFFER];
        Self { stream, decoder, text, unread: 0..0, line_ends: [0; 2], state: State::Reading }
    }

    fn decode_more(&mut self) -> io::Result<()> {
        let input = self.stream.fill_buf()?;
        let is_last = input.is_empty();
        let (result, read, written) =
            self.decoder.decode_to_utf8_without_replacement(input, &mut self.text, is_last);
        self.stream.consume(read);
        self.unread = 0..written;
        for (count, end) in self.line_ends.iter_mut().zip(*b"\n\r") {
            *count += memchr::memchr_iter(end, &self.text[..written]).count();
        }
        self.state = match result {
            DecoderResult::Malformed(..) => State::Malformed,
            DecoderResult::InputEmpty if is_last => State::Finished,
            _ => State::Reading,
        };
        Ok(())
    }
}

/// The error for text that is not in `encoding`.
pub fn wrong_encoding(encoding: &'static Encoding) -> Fault {
    Fault::bad_data(format!(
        "it is not {}; if the file has another encoding, pass encoding=, such as \"cp1252\" or \
         \"shift_jis\"",
        encoding.name()
    ))
}

impl BufRead for Decoded {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && self.state == State::Reading {
            self.decode_more()?;
        }
        if self.unread.is_empty() && self.state == State::Malformed {
            let line = 1 + self.line_ends[0].max(self.line_ends[1]);
            let fault = wrong_encoding(self.decoder.encoding());
            return Err(carry(fault.about(&format!("line {line}"))));
        }
        Ok(&self.text[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl Read for Decoded {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}
