//! The header of an array file, common to .npy, NIfTI and the other array formats.

use std::io::Read;

use feedline_core::{DType, Fault, Shape, byte_len};
use feedline_store::file::stream_fault;

use crate::magic;

/// The matrix from voxel indices to world coordinates, by rows.
pub type Affine = [[f64; 4]; 4];

#[derive(Clone, Debug)]
pub struct Placement {
    pub affine: Affine,
    /// Whether the file specifies it. Otherwise it is nibabel's default for the shape and spacing.
    pub is_stated: bool,
}

#[derive(Clone, Debug)]
pub struct Header {
    /// The element type in the file.
    pub stored: DType,
    /// Whether the byte order differs from this machine's.
    pub swapped: bool,
    pub shape: Shape,
    /// Whether the first axis varies fastest, rather than the last.
    pub fortran_order: bool,
    /// Where the elements start, from the start of the header.
    pub offset: u64,
    /// The slope and the intercept that turn stored numbers into values.
    pub scaling: Option<(f64, f64)>,
    /// A NIfTI file's voxel size.
    pub spacing: Option<[f64; 3]>,
    /// Where a NIfTI file's voxels lie in space.
    pub placement: Option<Placement>,
}

impl Header {
    /// The element type after scaling.
    pub fn dtype(&self) -> DType {
        match self.scaling {
            Some(_) if self.stored != DType::F64 => DType::F32,
            _ => self.stored,
        }
    }

    pub fn data_bytes(&self) -> usize {
        byte_len(self.stored, &self.shape)
    }

    /// The size of the header and the elements together.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.data_bytes() as u64)
    }

    /// The three spatial axes. They come first in NIfTI, and last in arrays for training.
    pub fn grid(&self) -> Option<&[usize; 3]> {
        if self.spacing.is_some() { self.shape.first_chunk() } else { self.shape.last_chunk() }
    }

    pub fn too_short(&self, found: &str) -> Fault {
        let dtype = self.stored;
        let shape = &self.shape[..];
        let needed = self.end();
        Fault::bad_data(format!(
            "it is shorter than its header says: {dtype}{shape:?} needs {needed} bytes, and {found}"
        ))
    }
}

/// The error for a file that is not of the `expected` format. `head` has already been read from it.
pub fn wrong_format(mut head: Vec<u8>, rest: &mut dyn Read, expected: &str) -> Fault {
    if let Err(error) = rest.take(magic::HEAD).read_to_end(&mut head) {
        return stream_fault(error);
    }
    Fault::bad_data(match magic::identify(&head) {
        Some((what, advice)) => format!("it is not {expected}, but {what}; {advice}"),
        None => format!("it is not {expected}: its first bytes are wrong"),
    })
}
