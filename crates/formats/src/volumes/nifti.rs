//! The header of a single-file NIfTI-1 or NIfTI-2 volume, in either byte order.

use std::io::Read;

use feedline_core::{DType, Fault, Shape};
use feedline_format_core::array_header::{Affine, Header, Placement, wrong_format};
use feedline_format_core::magic;
use feedline_store::file::stream_fault;

/// The field offsets of a NIfTI version. Version 2 has 64-bit numbers where 1 has shorter ones.
struct Version {
    len: usize,
    magic: (usize, &'static [u8]),
    datatype: usize,
    dim: usize,
    pixdim: usize,
    vox_offset: usize,
    /// The intercept follows.
    slope: usize,
    /// `sform_code` follows.
    qform_code: usize,
    /// Three parts of a quaternion, the qform's offset, and the sform's three rows.
    quatern: usize,
}

const ONE: Version = Version {
    len: 348,
    magic: (344, b"n+1\0"),
    datatype: 70,
    dim: 40,
    pixdim: 76,
    vox_offset: 108,
    slope: 112,
    qform_code: 252,
    quatern: 256,
};
const TWO: Version = Version {
    len: 540,
    magic: (4, b"n+2\0"),
    datatype: 12,
    dim: 16,
    pixdim: 104,
    vox_offset: 168,
    slope: 176,
    qform_code: 344,
    quatern: 352,
};

struct Numbers {
    bytes: Vec<u8>,
    swapped: bool,
    wide: bool,
}

impl Numbers {
    fn at<const N: usize>(&self, start: usize, number: usize) -> [u8; N] {
        let mut bytes = self.bytes[start..].as_chunks().0[number];
        if self.swapped {
            bytes.reverse();
        }
        bytes
    }

    fn integer(&self, start: usize, number: usize) -> i64 {
        match self.wide {
            true => i64::from_ne_bytes(self.at(start, number)),
            false => i16::from_ne_bytes(self.at(start, number)).into(),
        }
    }

    fn float(&self, start: usize, number: usize) -> f64 {
        match self.wide {
            true => f64::from_ne_bytes(self.at(start, number)),
            false => f32::from_ne_bytes(self.at(start, number)).into(),
        }
    }

    /// Whether a transform's code is set, and is one that the standard knows.
    fn is_coded(&self, start: usize, number: usize) -> bool {
        let code = match self.wide {
            true => i32::from_ne_bytes(self.at(start, number)),
            false => i16::from_ne_bytes(self.at(start, number)).into(),
        };
        (1..=5).contains(&code)
    }

    /// The sform, or else the qform, or else nibabel's default: centred, with the first axis flipped.
    fn placement(&self, version: &Version, shape: &[usize], spacing: [f64; 3]) -> Placement {
        let number = |at: usize| self.float(version.quatern, at);
        let mut affine: Affine = [[0.0; 4], [0.0; 4], [0.0; 4], [0.0, 0.0, 0.0, 1.0]];
        let has_qform = self.is_coded(version.qform_code, 0);
        let has_sform = self.is_coded(version.qform_code, 1);
        if has_sform {
            for (axis, row) in affine[..3].iter_mut().enumerate() {
                *row = std::array::from_fn(|column| number(6 + 4 * axis + column));
            }
        } else if has_qform {
            let epsilon = if self.wide { f64::EPSILON } else { f32::EPSILON.into() };
            let qfac = if self.float(version.pixdim, 0) == -1.0 { -1.0 } else { 1.0 };
            let [x, y, z] = spacing;
            for (axis, row) in rotation([0, 1, 2].map(number), epsilon).into_iter().enumerate() {
                affine[axis] = [row[0] * x, row[1] * y, row[2] * z * qfac, number(3 + axis)];
            }
        } else {
            for (axis, sign) in [-1.0, 1.0, 1.0].into_iter().enumerate() {
                let (len, size) = shape.get(axis).map_or((1, 1.0), |&len| (len, spacing[axis]));
                affine[axis][axis] = sign * size;
                affine[axis][3] = -(len as f64 - 1.0) / 2.0 * sign * size;
            }
        }
        Placement { affine, is_stated: has_sform || has_qform }
    }
}

/// The rotation by the unit quaternion whose last three parts are given, to within `epsilon`.
fn rotation([b, c, d]: [f64; 3], epsilon: f64) -> [[f64; 3]; 3] {
    let norm = b * b + c * c + d * d;
    let a = if 1.0 - norm < 3.0 * epsilon { 0.0 } else { (1.0 - norm).sqrt() };
    let s = 2.0 / (a * a + norm);
    [
        [1.0 - s * (c * c + d * d), s * (b * c - a * d), s * (b * d + a * c)],
        [s * (b * c + a * d), 1.0 - s * (b * b + d * d), s * (c * d - a * b)],
        [s * (b * d - a * c), s * (c * d + a * b), 1.0 - s * (b * b + c * c)],
    ]
}

pub fn read_header(file: &mut dyn Read) -> Result<Header, Fault> {
    let mut first = [0; 4];
    file.read_exact(&mut first).map_err(stream_fault)?;
    let len = u32::from_ne_bytes(first);
    let is_it = |version: &Version| [len, len.swap_bytes()].contains(&(version.len as u32));
    let version = [ONE, TWO].into_iter().find(is_it);
    let version = version.ok_or_else(|| wrong_format(first.into(), file, "a NIfTI file"))?;
    let mut bytes = vec![0; version.len];
    file.read_exact(&mut bytes[4..]).map_err(stream_fault)?;
    if !bytes[version.magic.0..].starts_with(version.magic.1) {
        return Err(Fault::bad_data(format!(
            "it is not a single-file NIfTI volume, and Analyze and .hdr/.img pairs are not supported; {}",
            magic::CONVERT_PAIR
        )));
    }
    let numbers =
        Numbers { bytes, swapped: len as usize != version.len, wide: version.len == TWO.len };
    let damaged =
        |field: &str| Fault::bad_data(format!("its NIfTI header has an impossible {field}"));

    let rank = Some(numbers.integer(version.dim, 0)).filter(|rank| (1..=7).contains(rank));
    let dim = |axis| Some(u32::try_from(numbers.integer(version.dim, axis)).ok()? as usize);
    let shape: Option<Shape> = rank.and_then(|rank| (1..=rank as usize).map(dim).collect());
    let offset = match numbers.wide {
        true => numbers.integer(version.vox_offset, 0),
        false => numbers.float(version.vox_offset, 0) as i64,
    };
    // Some writers leave it 0. Four bytes follow the header, to announce extensions.
    let offset = if offset == 0 { version.len as i64 + 4 } else { offset };
    if offset < version.len as i64 {
        return Err(damaged("vox_offset"));
    }
    let scaling = (numbers.float(version.slope, 0), numbers.float(version.slope, 1));
    let is_scaled = scaling.0.is_finite() && scaling.0 != 0.0 && scaling != (1.0, 0.0);
    if is_scaled && !scaling.1.is_finite() {
        return Err(damaged("scl_inter"));
    }
    let spacing = [1, 2, 3].map(|axis| numbers.float(version.pixdim, axis).abs());
    // A size that was left 0 counts as 1, as in nibabel.
    let spacing = spacing.map(|size| if size == 0.0 { 1.0 } else { size });
    let shape = shape.ok_or_else(|| damaged("dim"))?;
    let stored = element_type(i16::from_ne_bytes(numbers.at(version.datatype, 0)))?;
    Ok(Header {
        stored,
        swapped: numbers.swapped && stored.size() > 1,
        placement: Some(numbers.placement(&version, &shape, spacing)),
        shape,
        fortran_order: true,
        offset: offset as u64,
        scaling: is_scaled.then_some(scaling),
        spacing: Some(spacing),
    })
}

fn element_type(code: i16) -> Result<DType, Fault> {
    Ok(match code {
        2 => DType::U8,
        4 => DType::I16,
        8 => DType::I32,
        16 => DType::F32,
        64 => DType::F64,
        256 => DType::I8,
        512 => DType::U16,
        768 => DType::U32,
        1024 => DType::I64,
        1280 => DType::U64,
        _ => {
            let name = match code {
                1 => " (bits)",
                32 | 1792 | 2048 => " (complex)",
                128 | 2304 => " (RGB)",
                1536 => " (float128)",
                _ => "",
            };
            return Err(Fault::bad_data(format!(
                "its NIfTI datatype {code} is no integer or float of at most 64 bits, and is not \
                 supported{name}; convert it with nibabel"
            )));
        }
    })
}
