//! Dense row-major arrays, owned or shared.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::{Buffer, DType, Element, Result, SharedBytes, ensure};

/// An array's dimensions, outermost first.
pub type Shape = SmallVec<[usize; 4]>;

/// The size in bytes of an array of this type and shape, or `usize::MAX` if that overflows.
#[inline]
pub fn byte_len(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.size(), |bytes, &dim| bytes.saturating_mul(dim))
}

enum Storage {
    Owned(Buffer),
    Shared(SharedBytes, Range<usize>),
}

/// A dense row-major array. One with no dimensions is a scalar.
///
/// ```
/// # use feedline_core as feedline;
/// use feedline::{Array, DType};
///
/// let points = Array::from_vec(vec![0.0f32, 1.0, 2.0, 3.0, 4.0, 5.0], &[3, 2])?;
/// assert_eq!((points.dtype(), points.shape()), (DType::F32, &[3, 2][..]));
/// assert_eq!(points.as_slice::<f32>().unwrap()[5], 5.0);
/// assert_eq!(points.as_slice::<i64>(), None);
/// # Ok::<(), feedline::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("{dtype}{shape:?}")]
pub struct Array {
    dtype: DType,
    shape: Shape,
    storage: Storage,
}

/// A borrowed [`Array`].
#[derive(Clone, Copy)]
pub struct ArrayView<'a> {
    /// The element type.
    pub dtype: DType,
    /// The dimensions.
    pub shape: &'a [usize],
    /// The elements. An empty slice may be unaligned, so cast them with [`ArrayView::as_slice`].
    pub bytes: &'a [u8],
}

impl Array {
    /// Wraps `values`, in row-major order, as an array of `shape`. Nothing is copied.
    ///
    /// Fails unless `shape` has exactly as many elements as `values`.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self> {
        struct Elements<T>(Vec<T>);
        impl<T: Element> AsRef<[u8]> for Elements<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        Self::from_shared(T::DTYPE, shape, Arc::new(Elements(values)))
    }

    /// Wraps memory that has another owner. It must match `shape` and be aligned for `dtype`.
    pub fn from_shared(dtype: DType, shape: &[usize], memory: SharedBytes) -> Result<Self> {
        let bytes = (*memory).as_ref();
        let len = bytes.len();
        ensure(len == byte_len(dtype, shape), || {
            format!("{len} bytes do not make a {dtype} array of shape {shape:?}")
        })?;
        let is_aligned = len == 0 || bytes.as_ptr().align_offset(dtype.size()) == 0;
        ensure(is_aligned, || format!("the memory is not aligned for {dtype}"))?;
        Ok(Self { dtype, shape: shape.into(), storage: Storage::Shared(memory, 0..len) })
    }

    /// Wraps the start of `buffer` as an array. Panics if it is too short.
    pub fn from_buffer(dtype: DType, shape: &[usize], buffer: Buffer) -> Self {
        assert!(buffer.len() >= byte_len(dtype, shape), "the buffer is shorter than its shape");
        Self { dtype, shape: shape.into(), storage: Storage::Owned(buffer) }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Owned(buffer) => &buffer[..byte_len(self.dtype, &self.shape)],
            Storage::Shared(memory, range) => &(**memory).as_ref()[range.clone()],
        }
    }

    /// The elements, or `None` if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        self.view().as_slice()
    }

    /// Borrows the array.
    #[inline]
    pub fn view(&self) -> ArrayView<'_> {
        ArrayView { dtype: self.dtype, shape: &self.shape, bytes: self.bytes() }
    }

    /// An equal array. Shared memory is not copied.
    pub fn share(&self) -> Result<Array> {
        let Storage::Shared(memory, range) = &self.storage else { return self.view().to_array() };
        let storage = Storage::Shared(memory.clone(), range.clone());
        Ok(Self { dtype: self.dtype, shape: self.shape.clone(), storage })
    }

    /// One item along the first dimension. Shared memory is not copied.
    pub fn row(&self, row: usize) -> Result<Array> {
        let view = self.view().row(row);
        let Storage::Shared(memory, range) = &self.storage else { return view.to_array() };
        let start = range.start + row * view.bytes.len();
        let storage = Storage::Shared(memory.clone(), start..start + view.bytes.len());
        Ok(Self { dtype: self.dtype, shape: view.shape.into(), storage })
    }

    /// Returns the array's buffer, or the array itself if its memory is shared.
    pub fn try_into_buffer(self) -> Result<Buffer, Self> {
        match self.storage {
            Storage::Owned(buffer) => Ok(buffer),
            Storage::Shared(..) => Err(self),
        }
    }
}

impl<'a> ArrayView<'a> {
    /// The elements, or `None` if they are not of type `T`.
    pub fn as_slice<T: Element>(&self) -> Option<&'a [T]> {
        (self.dtype == T::DTYPE)
            .then(|| if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(self.bytes) })
    }

    /// One item along the first dimension.
    #[inline]
    pub fn row(&self, row: usize) -> ArrayView<'a> {
        let shape = &self.shape[1..];
        let len = byte_len(self.dtype, shape);
        ArrayView { dtype: self.dtype, shape, bytes: &self.bytes[row * len..][..len] }
    }

    /// Copies the elements into a new array.
    pub fn to_array(&self) -> Result<Array> {
        Ok(Array::from_buffer(self.dtype, self.shape, Buffer::copy_of(self.bytes)?))
    }
}

impl PartialEq for Array {
    /// Compares bits, so a NaN equals itself.
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.bytes() == other.bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_array_of_a_wide_type_is_an_empty_slice() {
        // An empty slice of bytes need not be aligned, and a plain cast of this one would panic.
        let aligned = [0i64];
        let bytes = &bytemuck::cast_slice::<i64, u8>(&aligned)[1..1];
        let view = ArrayView { dtype: DType::I64, shape: &[0, 4], bytes };
        assert_eq!(view.as_slice::<i64>(), Some(&[][..]));
        assert_eq!(view.as_slice::<f64>(), None);
        assert_eq!(view.to_array().unwrap().as_slice::<i64>(), Some(&[][..]));
    }
}
