//! A reader for gzip files with several members.
//!
//! flate2's `MultiGzDecoder` fails on the zeros with which bsdtar pads what it writes to a pipe.

use std::io::{self, BufRead, Read};

use flate2::bufread::GzDecoder;

pub struct Members<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Members<R> {
    pub fn new(stream: R) -> Self {
        Self(Some(GzDecoder::new(stream)))
    }
}

/// Skips zeros, and returns whether any data follows them.
fn skip_padding(stream: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let buffered = stream.fill_buf()?;
        let zeros = buffered.iter().take_while(|&&byte| byte == 0).count();
        if zeros == 0 {
            return Ok(!buffered.is_empty());
        }
        stream.consume(zeros);
    }
}

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(into)?;
            if count > 0 || into.is_empty() {
                return Ok(count);
            }
            let has_more = skip_padding(member.get_mut())?;
            let finished = self.0.take().filter(|_| has_more);
            self.0 = finished.map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}
