//! Decodes a region of a baseline JPEG into the very pixels that libjpeg-turbo gives.
//!
//! The blocks outside the region are only stepped over. The first decode of a file steps through all
//! of them, which finds any damage, and yields an index by which later ones jump to their region.

mod bits;
mod colors;
mod headers;
mod huffman;
mod idct;
mod planes;
mod scan;
mod walk;

use std::fmt;
use std::ops::Range;

pub use self::colors::to_rgb;
pub use self::headers::Jpeg;
use self::huffman::Table;
use self::planes::Plane;
use self::scan::Scan;
pub use self::walk::INDEX_VERSION;

/// Some pixels of an image.
#[derive(Clone, Debug)]
pub struct Region {
    /// From the top.
    pub rows: Range<usize>,
    /// From the left.
    pub columns: Range<usize>,
}

/// What is wrong with a file's pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// They end too early.
    Truncated,
    /// They have a code that means nothing, or markers out of order.
    Garbled,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Damage::Truncated => "the JPEG is truncated",
            Damage::Garbled => "the JPEG is damaged: its pixels cannot be decoded",
        })
    }
}

/// The memory that decoding needs, for one thread to use again and again.
#[derive(Default)]
pub struct Decoder {
    /// Keeps to the code for any CPU, which gives the same bytes.
    pub is_portable: bool,
    scan: Scan,
    /// Each component's, for its first coefficient and for the others.
    tables: [[Table; 2]; 3],
    planes: [Plane; 3],
    index: Vec<u8>,
}

impl Decoder {
    /// Decodes `region`, which must lie within the image, for [`Decoder::write`] to give.
    ///
    /// `index` is what an earlier call gave for this file. Without one that has the right length, it
    /// gives one. Any other bytes may give wrong pixels or a false report of damage, but no worse.
    pub fn decode(
        &mut self,
        jpeg: &Jpeg<'_>,
        region: &Region,
        index: Option<&[u8]>,
    ) -> Result<Option<&[u8]>, Damage> {
        let Region { rows, columns } = region;
        assert!(rows.end <= jpeg.height() && columns.end <= jpeg.width());
        assert!(!rows.is_empty() && !columns.is_empty());
        let index = index.filter(|index| index.len() == jpeg.index_len());
        self.scan.read(jpeg)?;
        for (number, component) in jpeg.components.iter().enumerate() {
            self.tables[number][0].fill(component.codes[0], false);
            self.tables[number][1].fill(component.codes[1], true);
            self.planes[number].cover(jpeg, number, region);
        }
        self.run(jpeg, index)?;
        Ok(index.is_none().then_some(&self.index))
    }

    /// Writes `region` as RGB with a fourth byte. It must lie within the one that was last decoded.
    pub fn write(&self, jpeg: &Jpeg<'_>, region: &Region, output: &mut [[u8; 4]]) {
        assert_eq!(output.len(), region.rows.len() * region.columns.len());
        #[cfg(target_arch = "x86_64")]
        if self.uses_avx2() {
            // SAFETY: the CPU has AVX2 and BMI2, which is all that the function asks for.
            return unsafe { self.write_with_avx2(jpeg, region, output) };
        }
        planes::write(jpeg, &self.planes, region, output, colors::portable);
    }

    /// Whether an end marker follows the pixels of the file that was last decoded.
    pub fn found_end_marker(&self) -> bool {
        self.scan.marker == Some(0xd9)
    }

    /// The bytes that it keeps between calls.
    pub fn kept_bytes(&self) -> usize {
        self.scan.bytes.capacity()
            + self.scan.ends.capacity() * size_of::<usize>()
            + self.index.capacity()
            + self.planes.iter().map(|own| own.pixels.capacity()).sum::<usize>()
    }

    fn run(&mut self, jpeg: &Jpeg<'_>, index: Option<&[u8]>) -> Result<(), Damage> {
        #[cfg(target_arch = "x86_64")]
        if self.uses_avx2() {
            // SAFETY: the CPU has AVX2 and BMI2, which is all that the function asks for.
            return unsafe { self.run_with_avx2(jpeg, index) };
        }
        self.walk(jpeg, index, idct::portable)
    }
}

#[cfg(target_arch = "x86_64")]
impl Decoder {
    fn uses_avx2(&self) -> bool {
        !self.is_portable && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2")
    }

    #[target_feature(enable = "avx2,bmi2")]
    fn run_with_avx2(&mut self, jpeg: &Jpeg<'_>, index: Option<&[u8]>) -> Result<(), Damage> {
        self.walk(jpeg, index, |block, scales| idct::avx2::transform(block, scales))
    }

    #[target_feature(enable = "avx2,bmi2")]
    fn write_with_avx2(&self, jpeg: &Jpeg<'_>, region: &Region, output: &mut [[u8; 4]]) {
        planes::write(jpeg, &self.planes, region, output, |rows, to| {
            colors::avx2::convert(rows, to)
        });
    }
}
