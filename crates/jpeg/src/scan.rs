//! The entropy-coded data without byte stuffing and markers, so that the bit reader needs no
//! checks.

use crate::headers::ScanSpec;
use crate::{Damage, Jpeg};

#[derive(Default)]
pub struct Scan {
    pub bytes: Vec<u8>,
    /// Where each restart interval ends.
    pub ends: Vec<usize>,
    /// The marker after the last interval, unless the file ends first.
    pub marker: Option<u8>,
}

/// The bytes from the first 0xff that is not followed by a stuffed zero.
pub fn from_marker(mut data: &[u8]) -> &[u8] {
    const CHUNK: usize = 128;
    let is_marker = |(&byte, &next): (&u8, &u8)| (byte == 0xff) & (next != 0);
    // Without an early exit, this loop vectorises.
    while let Some(chunk) = data.first_chunk::<{ CHUNK + 1 }>()
        && !chunk.iter().zip(&chunk[1..]).fold(false, |found, pair| found | is_marker(pair))
    {
        data = &data[CHUNK..];
    }
    &data[data.iter().zip(data.iter().skip(1)).position(is_marker).unwrap_or(data.len())..]
}

impl Scan {
    pub fn read(&mut self, jpeg: &Jpeg<'_>, spec: &ScanSpec<'_>) -> Result<(), Damage> {
        self.bytes.clear();
        self.ends.clear();
        let mcus: usize = jpeg.mcus_of(spec).into_iter().product();
        let restarts = (mcus - 1).checked_div(spec.restart_interval).unwrap_or(0);
        let mut rest = spec.data;
        loop {
            let (plain, from_marker) =
                rest.split_at(memchr::memchr(0xff, rest).unwrap_or(rest.len()));
            self.bytes.extend_from_slice(plain);
            let marker =
                &from_marker[from_marker.iter().take_while(|&&byte| byte == 0xff).count()..];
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
        // A block takes at least two bits. So a header alone cannot cause a large allocation.
        let blocks: usize = jpeg.mcus().into_iter().chain(jpeg.sampling).product();
        if !jpeg.is_progressive && blocks > 4 * self.bytes.len() {
            return Err(Damage::Truncated);
        }
        // The bit reader loads past the last bit.
        self.bytes.extend_from_slice(&[0; 16]);
        Ok(())
    }

    /// The bit at which a restart interval ends. Fails if `position` is past that.
    #[inline(always)]
    pub fn end_of(&self, interval: usize, position: usize) -> Result<usize, Damage> {
        let end = self.ends.get(interval).map(|bytes| 8 * bytes);
        end.filter(|&end| position <= end).ok_or(Damage::Truncated)
    }

    /// Checks that the last block, which ends at the bit `position`, consisted of real codes.
    ///
    /// Without an end marker, the file may have been truncated and then followed by other bytes.
    pub fn check_end(&self, position: usize) -> Result<(), Damage> {
        let length = self.ends.last().copied().unwrap_or(0);
        if self.marker.is_some() || position.div_ceil(8) == length {
            return Ok(());
        }
        // The zeros that an interrupted download leaves decode as valid codes.
        let rest = &self.bytes[(position - 1) / 8..length];
        let is_in_zeros = rest.iter().all(|&byte| byte == 0);
        // An encoder fills the last byte with ones.
        let padding = (1 << (position.wrapping_neg() % 8)) - 1;
        if is_in_zeros || rest[0] & padding != padding { Err(Damage::Truncated) } else { Ok(()) }
    }
}
