//! Copying a region out of stored elements, into row-major order and native byte order.

use std::ops::Range;

use feedline_core::{Array, Buffer, DType, Fault, Shape, byte_len};
use feedline_format_core::array_header::Header;

/// The tile width for transposing, so that both the source and the destination stay in cache.
const TILE: usize = 32;

/// The distance in elements between neighbours along each axis.
fn strides(shape: &[usize], fortran_order: bool) -> Shape {
    let stride = |axis| if fortran_order { &shape[..axis] } else { &shape[axis + 1..] };
    (0..shape.len()).map(|axis| stride(axis).iter().product()).collect()
}

/// The offset of each combination of `axes`, given as range and stride; the last varies fastest.
fn offsets(axes: impl Iterator<Item = (Range<usize>, usize)>) -> Vec<usize> {
    axes.fold(vec![0], |outer, (range, stride)| {
        let mut all = Vec::with_capacity(outer.len() * range.len());
        for start in outer {
            all.extend(range.clone().map(|at| start + at * stride));
        }
        all
    })
}

/// The contiguous byte ranges of `region`, in file order.
pub fn runs(
    header: &Header,
    region: &[Range<usize>],
) -> impl Iterator<Item = Range<usize>> + use<> {
    let strides = strides(&header.shape, header.fortran_order);
    let mut axes: Vec<_> = region.iter().cloned().zip(strides).collect();
    if header.fortran_order {
        axes.reverse();
    }
    let (run, _) = axes.pop().unwrap_or((0..1, 1));
    let size = header.stored.size();
    let starts = offsets(axes.into_iter());
    starts.into_iter().map(move |at| (at + run.start) * size..(at + run.end) * size)
}

/// The values of `region`, which must not be empty.
pub fn extract(header: &Header, elements: &[u8], region: &[Range<usize>]) -> Result<Array, Fault> {
    let shape: Shape = region.iter().map(Range::len).collect();
    let mut buffer = Buffer::zeroed(byte_len(header.stored, &shape))?;
    let gather = match header.stored.size() {
        1 => gather::<1>,
        2 => gather::<2>,
        4 => gather::<4>,
        _ => gather::<8>,
    };
    gather(header, elements, region, &mut buffer);
    if let Some(scaling) = header.scaling {
        let mut values = Buffer::zeroed(byte_len(header.dtype(), &shape))?;
        scale(header.stored, &buffer, scaling, &mut values);
        buffer = values;
    }
    Ok(Array::from_buffer(header.dtype(), &shape, buffer))
}

fn gather<const N: usize>(
    header: &Header,
    input: &[u8],
    region: &[Range<usize>],
    output: &mut [u8],
) {
    let from = input.as_chunks::<N>().0;
    let to = output.as_chunks_mut::<N>().0;
    match region {
        [first, middle @ .., last] if header.fortran_order => {
            let strides = strides(&header.shape, true);
            let starts = offsets(middle.iter().cloned().zip(strides[1..].iter().copied()));
            let stride = strides[strides.len() - 1];
            let width = last.len();
            for (line, start) in starts.iter().enumerate() {
                let from = &from[start + first.start + last.start * stride..];
                let to = &mut to[line * width..];
                transpose(from, stride, to, starts.len() * width, first.len(), width);
            }
        }
        _ => {
            let mut rest = to.as_flattened_mut();
            for run in runs(header, region) {
                rest.split_off_mut(..run.len()).expect("runs add up").copy_from_slice(&input[run]);
            }
        }
    }
    if header.swapped {
        to.iter_mut().for_each(|element| element.reverse());
    }
}

fn transpose<T: Copy>(
    from: &[T],
    from_stride: usize,
    to: &mut [T],
    to_stride: usize,
    rows: usize,
    columns: usize,
) {
    for left in (0..columns).step_by(TILE) {
        let width = TILE.min(columns - left);
        for row in 0..rows {
            let column = from[left * from_stride + row..].iter().step_by(from_stride);
            let line = &mut to[row * to_stride + left..][..width];
            line.iter_mut().zip(column).for_each(|(to, from)| *to = *from);
        }
    }
}

/// In float64, as nibabel does it, and then rounded to the values' type.
fn scale(stored: DType, input: &[u8], (slope, intercept): (f64, f64), output: &mut [u8]) {
    macro_rules! scale {
        ($from:ty => $to:ty) => {
            for (to, from) in output.as_chunks_mut().0.iter_mut().zip(input.as_chunks().0) {
                *to = ((<$from>::from_ne_bytes(*from) as f64 * slope + intercept) as $to)
                    .to_ne_bytes();
            }
        };
    }
    match stored {
        DType::U8 => scale!(u8 => f32),
        DType::I8 => scale!(i8 => f32),
        DType::U16 => scale!(u16 => f32),
        DType::I16 => scale!(i16 => f32),
        DType::U32 => scale!(u32 => f32),
        DType::I32 => scale!(i32 => f32),
        DType::U64 => scale!(u64 => f32),
        DType::I64 => scale!(i64 => f32),
        DType::F32 => scale!(f32 => f32),
        DType::F64 => scale!(f64 => f64),
        other => unreachable!("NIfTI has no {other} type"),
    }
}
