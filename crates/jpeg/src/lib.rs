//! Decodes a region of a baseline JPEG to exactly the pixels that libjpeg-turbo produces.
//!
//! Blocks outside the region are only skipped. The first decode of a file passes through all
//! blocks, which finds any damage and builds a seek index. Later decodes use it to jump to their
//! region.

#![deny(unsafe_code)]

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

/// A rectangle of an image, in pixels.
#[derive(Clone, Debug)]
pub struct Region {
    /// From the top.
    pub rows: Range<usize>,
    /// From the left.
    pub columns: Range<usize>,
}

/// What is wrong with a file's scan data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// It ends too early.
    Truncated,
    /// It has an invalid code, or restart markers out of order.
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

/// The memory that decoding needs. Each thread should keep one.
#[derive(Default)]
pub struct Decoder {
    /// Forces the portable code path, which gives the same bytes.
    pub is_portable: bool,
    scan: Scan,
    /// Each component's DC and AC tables.
    tables: [[Table; 2]; 3],
    planes: [Plane; 3],
    index: Vec<u8>,
}

impl Decoder {
    /// Decodes `region`, which must lie within the image. [`Decoder::write`] then outputs it.
    ///
    /// `index` is the seek index that an earlier call returned for this file. Without one of the
    /// right length, this returns a new one. A corrupt index may cause wrong pixels or a false
    /// report of damage, but nothing worse.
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
            #[allow(unsafe_code, reason = "it calls a function that requires AVX2")]
            // SAFETY: the CPU has AVX2 and BMI2, which is all that the function requires.
            return unsafe { self.write_with_avx2(jpeg, region, output) };
        }
        planes::write(jpeg, &self.planes, region, output, colors::portable);
    }

    /// Whether an end marker follows the pixels of the file that was last decoded.
    pub fn found_end_marker(&self) -> bool {
        self.scan.marker == Some(0xd9)
    }

    /// The memory that it keeps between calls, in bytes.
    pub fn kept_bytes(&self) -> usize {
        self.scan.bytes.capacity()
            + self.scan.ends.capacity() * size_of::<usize>()
            + self.index.capacity()
            + self.planes.iter().map(|plane| plane.pixels.capacity()).sum::<usize>()
    }

    fn run(&mut self, jpeg: &Jpeg<'_>, index: Option<&[u8]>) -> Result<(), Damage> {
        #[cfg(target_arch = "x86_64")]
        if self.uses_avx2() {
            #[allow(unsafe_code, reason = "it calls a function that requires AVX2")]
            // SAFETY: the CPU has AVX2 and BMI2, which is all that the function requires.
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
        self.walk(jpeg, index, |block, quantization| idct::avx2::transform(block, quantization))
    }

    #[target_feature(enable = "avx2,bmi2")]
    fn write_with_avx2(&self, jpeg: &Jpeg<'_>, region: &Region, output: &mut [[u8; 4]]) {
        planes::write(jpeg, &self.planes, region, output, |rows, to| {
            colors::avx2::convert(rows, to)
        });
    }
}
