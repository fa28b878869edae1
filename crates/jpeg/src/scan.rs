//! The coded pixels without their escapes and markers, so that reading bits needs no test for them.

use crate::{Damage, Jpeg};

#[derive(Default)]
pub struct Scan {
    pub bytes: Vec<u8>,
    /// Where each restart interval ends.
    pub ends: Vec<usize>,
    /// The marker after the last interval, unless the file ends first.
    pub marker: Option<u8>,
}

impl Scan {
    pub fn read(&mut self, jpeg: &Jpeg<'_>) -> Result<(), Damage> {
        self.bytes.clear();
        self.ends.clear();
        let units: usize = jpeg.units().into_iter().product();
        let restarts = (units - 1).checked_div(jpeg.restart_interval).unwrap_or(0);
        let mut rest = jpeg.scan;
        loop {
            let (plain, marked) = rest.split_at(memchr::memchr(0xff, rest).unwrap_or(rest.len()));
            self.bytes.extend_from_slice(plain);
            let marker = &marked[marked.iter().take_while(|&&byte| byte == 0xff).count()..];
            match marker.first() {
                Some(0) => self.bytes.push(0xff),
                Some(&restart @ 0xd0..=0xd7) if self.ends.len() < restarts => {
                    if usize::from(restart - 0xd0) != self.ends.len() % 8 {
                        return Err(Damage::Garbled);
                    }
                    self.ends.push(self.bytes.len());
                }
                other => {
                    self.marker = other.copied();
                    break;
                }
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

    /// Checks that the last block, which ends at the bit `position`, was made of real codes.
    ///
    /// Without a marker, the file may have been cut short and then continued with other bytes.
    pub fn check_end(&self, position: usize) -> Result<(), Damage> {
        let length = self.ends.last().copied().unwrap_or(0);
        if self.marker.is_some() || position.div_ceil(8) == length {
            return Ok(());
        }
        // The zeros that an interrupted download leaves pass as codes.
        let rest = &self.bytes[(position - 1) / 8..length];
        let is_in_zeros = rest.iter().all(|&byte| byte == 0);
        // An encoder fills the last byte with ones.
        let padding = (1 << (position.wrapping_neg() % 8)) - 1;
        if is_in_zeros || rest[0] & padding != padding { Err(Damage::Truncated) } else { Ok(()) }
    }
}
