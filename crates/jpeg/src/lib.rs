//! Decodes a region of a JPEG to exactly the pixels that libjpeg-turbo produces.
//!
//! Blocks outside the region are only skipped. The first decode of a baseline file passes through all
//! blocks, which finds any damage and builds a seek index. Later decodes use it to jump to their
//! region.

#![deny(unsafe_code)]

mod bits;
mod colors;
mod headers;
mod huffman;
mod idct;
mod planes;
mod progressive;
mod scan;
mod walk;

use std::fmt;
use std::ops::Range;

pub use self::colors::to_rgb;
pub use self::headers::Jpeg;
use self::headers::ScanSpec;
use self::huffman::Table;
use self::planes::Plane;
use self::progressive::Coefficients;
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

/// An instruction set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Instructions {
    /// Plain Rust.
    Portable,
    /// With BMI2.
    Avx2,
    /// With VBMI. CPUs from before that lower their clock for AVX-512.
    #[default]
    Avx512,
}

/// The memory that decoding needs. Each thread should keep one.
#[derive(Default)]
pub struct Decoder {
    /// The best instruction set that it may use. All give the same bytes.
    pub instructions: Instructions,
    /// Whether to stop after the region's last row. Damage below it then goes unnoticed, and the seek
    /// index grows as later regions reach further.
    pub stops_early: bool,
    scan: Scan,
    /// Each component's DC and AC tables.
    tables: [[Table; 2]; 3],
    planes: [Plane; 3],
    coefficients: [Coefficients; 3],
    index: Vec<u8>,
}

impl Decoder {
    /// Decodes `region`, which must lie within the image. [`Decoder::write`] then outputs it.
    ///
    /// `index` is the seek index that an earlier call returned for this file. Without one of the
    /// right length, this returns a new one, unless the file is progressive. It also returns one that has grown. A corrupt index may cause wrong pixels or a false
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
        for (number, plane) in self.planes[..jpeg.channels()].iter_mut().enumerate() {
            plane.cover(jpeg, number, region);
        }
        self.index.clear();
        self.run(jpeg, index)?;
        Ok((!self.index.is_empty()).then_some(&self.index))
    }

    /// Whether the file's scans run up to its end marker, so that libjpeg reads it without an
    /// error. That replaces damaged pixels, where [`Decoder::decode`] may still report them.
    pub fn is_complete(&mut self, jpeg: &Jpeg<'_>) -> bool {
        let mut marker_after = |spec: &ScanSpec<'_>| match spec.restart_interval {
            0 => scan::from_marker(spec.data).get(1).copied(),
            _ => self.scan.read(jpeg, spec).ok().and(self.scan.marker),
        };
        // A progressive file's other markers were checked when it was opened.
        let is_expected =
            |marker| marker == 0xd9 || jpeg.is_progressive && !matches!(marker, 0xd0..=0xd7);
        jpeg.scans.iter().all(|spec| marker_after(spec).is_some_and(is_expected))
    }

    /// Writes `region` as RGB with a fourth byte. It must lie within the one that was last decoded.
    pub fn write(&self, jpeg: &Jpeg<'_>, region: &Region, output: &mut [[u8; 4]]) {
        assert_eq!(output.len(), region.rows.len() * region.columns.len());
        #[cfg(target_arch = "x86_64")]
        if self.uses_avx2() {
            #[allow(unsafe_code, reason = "it calls a function that requires AVX2")]
            // SAFETY: the CPU has all the features that the function requires.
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
            + self.coefficients.iter().map(Coefficients::kept_bytes).sum::<usize>()
    }

    fn run(&mut self, jpeg: &Jpeg<'_>, index: Option<&[u8]>) -> Result<(), Damage> {
        #[cfg(target_arch = "x86_64")]
        if self.uses_avx2() {
            let is_wide =
                self.instructions == Instructions::Avx512 && is_x86_feature_detected!("avx512vbmi");
            let run = if is_wide { Self::run_with_avx512 } else { Self::run_with_avx2 };
            #[allow(unsafe_code, reason = "it calls a function that requires AVX2 or AVX-512")]
            // SAFETY: the CPU has all the features that the function requires.
            return unsafe { run(self, jpeg, index) };
        }
        if jpeg.is_progressive {
            return self.run_scans(jpeg, idct::portable, progressive::deposit);
        }
        self.walk(jpeg, index, idct::portable)
    }
}

#[cfg(target_arch = "x86_64")]
impl Decoder {
    fn uses_avx2(&self) -> bool {
        self.instructions >= Instructions::Avx2
            && is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("popcnt")
    }

    #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
    fn run_with_avx2(&mut self, jpeg: &Jpeg<'_>, index: Option<&[u8]>) -> Result<(), Damage> {
        // Each gets a closure of its own, since one with several callers would not be inlined.
        if !jpeg.is_progressive {
            self.walk(jpeg, index, |block, scales| idct::avx2::transform(block, scales))
        } else if is_x86_feature_detected!("vaes") {
            // AMD's CPUs from before VAES take hundreds of cycles for this instruction.
            let deposit = |bits, mask| std::arch::x86_64::_pdep_u64(bits, mask);
            self.run_scans(jpeg, |block, scales| idct::avx2::transform(block, scales), deposit)
        } else {
            let deposit = progressive::deposit;
            self.run_scans(jpeg, |block, scales| idct::avx2::transform(block, scales), deposit)
        }
    }

    #[target_feature(enable = "avx512vbmi,bmi1,bmi2,lzcnt,popcnt")]
    fn run_with_avx512(&mut self, jpeg: &Jpeg<'_>, index: Option<&[u8]>) -> Result<(), Damage> {
        if !jpeg.is_progressive {
            return self.walk(jpeg, index, |block, scales| idct::avx512::transform(block, scales));
        }
        let deposit = |bits, mask| std::arch::x86_64::_pdep_u64(bits, mask);
        self.run_scans(jpeg, |block, scales| idct::avx512::transform(block, scales), deposit)
    }

    #[target_feature(enable = "avx2,bmi2")]
    fn write_with_avx2(&self, jpeg: &Jpeg<'_>, region: &Region, output: &mut [[u8; 4]]) {
        planes::write(jpeg, &self.planes, region, output, |rows, to| {
            colors::avx2::convert(rows, to)
        });
    }
}
