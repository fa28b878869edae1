//! The coded pixels without their escapes and markers, so that reading bits needs no test for them.

use crate::{Damage, Jpeg};

#[derive(Default)]
pub struct Scan {
    pub bytes: Vec<u8>,
    /// Where each restart interval ends.
    pub ends: Vec<usize>,
}

impl Scan {
    pub fn read(&mut self, jpeg: &Jpeg<'_>) -> Result<(), Damage> {
        self.bytes.clear();
        self.ends.clear();
        let mut rest = jpeg.scan;
        loop {
            let (plain, marked) = rest.split_at(memchr::memchr(0xff, rest).unwrap_or(rest.len()));
            self.bytes.extend_from_slice(plain);
            let marker = &marked[marked.iter().take_while(|&&byte| byte == 0xff).count()..];
            match marker.first() {
                Some(0) => self.bytes.push(0xff),
                Some(&restart @ 0xd0..=0xd7) if jpeg.restart_interval > 0 => {
                    if usize::from(restart - 0xd0) != self.ends.len() % 8 {
                        return Err(Damage::Garbled);
                    }
                    self.ends.push(self.bytes.len());
                }
                Some(_) => break,
                // The zeros that an interrupted download leaves would pass as codes.
                None => return Err(Damage::Truncated),
            }
            rest = &marker[1..];
        }
        self.ends.push(self.bytes.len());
        // A block takes two bits at least. So no memory is taken on a header's word alone.
        let blocks: usize = jpeg.units().into_iter().chain(jpeg.sampling).product();
        if blocks > 4 * self.bytes.len() {
            return Err(Damage::Truncated);
        }
        // Loads reach beyond the last bit.
        self.bytes.extend_from_slice(&[0; 16]);
        Ok(())
    }
}
