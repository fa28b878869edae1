//! Checking that a volume is on its image's grid, and the axis flips and swaps that align it.

use std::ops::Range;

use feedline_core::{Array, ArrayView, Buffer, Fault, Shape};
use feedline_format_core::array_header::{Affine, Header};

/// How far the steps of two axes may differ, relative to their length. A qform's float32
/// quaternion is wrong by up to 7e-4 near a half turn.
const STEP_TOLERANCE: f64 = 1e-3;
/// How far two origins may differ, in voxels.
const ORIGIN_TOLERANCE: f64 = 0.02;
const RESAMPLE: &str = "; resample it onto that grid with nibabel.processing.resample_from_to, or \
                        if only its header is wrong, save it with the same affine";

type Vector = [f64; 3];

/// For each of the image's axes, the stored axis that runs along it, and whether it runs backwards.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reorientation([(usize, bool); 3]);

/// How two grids differ.
pub struct Mismatch {
    pub what: &'static str,
    pub volume: String,
    pub image: String,
    pub advice: &'static str,
}

fn column(affine: &Affine, at: usize) -> Vector {
    [0, 1, 2].map(|row| affine[row][at])
}

fn dot(a: Vector, b: Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn length(vector: Vector) -> f64 {
    dot(vector, vector).sqrt()
}

/// `a + times * b`.
fn add(a: Vector, times: f64, b: Vector) -> Vector {
    [0, 1, 2].map(|at| a[at] + times * b[at])
}

/// The steps along the three axes and the origin, if the file states a usable affine.
fn frame(header: &Header) -> Option<([Vector; 3], Vector)> {
    let affine = &header.placement.as_ref().filter(|it| it.is_stated)?.affine;
    let steps = [0, 1, 2].map(|axis| column(affine, axis));
    let is_usable = affine.as_flattened().iter().all(|number| number.is_finite())
        && steps.iter().all(|&step| length(step) > 0.0);
    is_usable.then(|| (steps, column(affine, 3)))
}

/// The spatial shape. A NIfTI file with fewer than three axes has 1 for the others.
fn sides(header: &Header) -> Option<[usize; 3]> {
    let padded = [0, 1, 2].map(|axis| header.shape.get(axis).copied().unwrap_or(1));
    header.grid().copied().or(header.spacing.map(|_| padded))
}

fn differing(what: &'static str, volume: Vector, image: Vector) -> Mismatch {
    let in_words = |vector: Vector| format!("at {:?}", vector.map(|number| number as f32));
    Mismatch { what, volume: in_words(volume), image: in_words(image), advice: RESAMPLE }
}

/// The reorientation that aligns `volume` with `image`, or `None` if none is needed.
pub fn align(volume: &Header, image: &Header) -> Result<Option<Reorientation>, Mismatch> {
    let Some((ours, theirs)) = sides(volume).zip(sides(image)) else { return Ok(None) };
    let shapes_differ = || Mismatch {
        what: "shapes",
        volume: format!("{:?}", &volume.shape[..]),
        image: format!("{:?}", &image.shape[..]),
        advice: "",
    };
    let is_near = |a: f64, b: f64| (a - b).abs() <= STEP_TOLERANCE * b;
    let Some(((steps, origin), (wanted, wanted_origin))) = frame(volume).zip(frame(image)) else {
        // A file without an orientation is taken as stored. Ones are the spacing of a bare header.
        let stated = |header: &Header| header.spacing.filter(|spacing| *spacing != [1.0; 3]);
        return match stated(volume).zip(stated(image)) {
            _ if ours != theirs => Err(shapes_differ()),
            Some((a, b)) if (0..3).any(|axis| ours[axis] > 1 && !is_near(a[axis], b[axis])) => {
                Err(differing("spacings", a, b))
            }
            _ => Ok(None),
        };
    };
    let change = Reorientation(wanted.map(|step| {
        let cosine = |axis: usize| dot(steps[axis], step) / length(steps[axis]);
        let closest = (0..3).max_by(|&a, &b| cosine(a).abs().total_cmp(&cosine(b).abs()));
        let axis = closest.unwrap_or_default();
        (axis, cosine(axis) < 0.0)
    }));
    let directions_differ = || Mismatch {
        what: "directions",
        volume: format!("along {:?}", steps.map(|step| step.map(|number| number as f32))),
        image: format!("along {:?}", wanted.map(|step| step.map(|number| number as f32))),
        advice: RESAMPLE,
    };
    let axes = change.0.map(|(axis, _)| axis);
    if !(0..3).all(|axis| axes.contains(&axis)) {
        return Err(directions_differ());
    }
    let rank = volume.shape.len().min(3);
    if axes.map(|axis| ours[axis]) != theirs || axes[..rank].iter().any(|&axis| axis >= rank) {
        return Err(shapes_differ());
    }
    // The position of the voxel that becomes the first.
    let mut corner = origin;
    let mut tolerance = ORIGIN_TOLERANCE * wanted.map(length).into_iter().fold(f64::MAX, f64::min);
    for ((axis, is_flipped), step) in change.0.into_iter().zip(wanted) {
        if ours[axis] == 1 {
            continue;
        }
        if !is_near(length(steps[axis]), length(step)) {
            let spacing = axes.map(|at| length(steps[at]));
            return Err(differing("spacings", spacing, wanted.map(length)));
        }
        let error = length(add(step, if is_flipped { 1.0 } else { -1.0 }, steps[axis]));
        if error > STEP_TOLERANCE * length(step) {
            return Err(directions_differ());
        }
        if is_flipped {
            corner = add(corner, ours[axis] as f64 - 1.0, steps[axis]);
            tolerance += error * ours[axis] as f64;
        }
    }
    if length(add(corner, -1.0, wanted_origin)) > tolerance {
        return Err(differing("origins", corner, wanted_origin));
    }
    Ok(Some(change).filter(|change| change.0 != [(0, false), (1, false), (2, false)]))
}

impl Reorientation {
    /// Axes beyond the three in space stay as they are.
    fn source(self, axis: usize) -> (usize, bool) {
        self.0.get(axis).copied().unwrap_or((axis, false))
    }

    /// A number that is unique to this reorientation.
    pub fn id(self) -> u64 {
        let digits = self.0.map(|(axis, is_flipped)| axis as u64 * 2 + u64::from(is_flipped));
        digits.iter().fold(0, |id, digit| id * 6 + digit)
    }

    pub fn shape(self, stored: &[usize]) -> Shape {
        (0..stored.len()).map(|axis| stored[self.source(axis).0]).collect()
    }

    /// The stored region for `part` of the reoriented volume, whose shape is `shape`.
    pub fn stored_region(self, part: &[Range<usize>], shape: &[usize]) -> Vec<Range<usize>> {
        let mut region = part.to_vec();
        for (axis, (range, len)) in part.iter().zip(shape).enumerate() {
            let (stored, is_flipped) = self.source(axis);
            region[stored] =
                if is_flipped { len - range.end..len - range.start } else { range.clone() };
        }
        region
    }

    /// A copy of `stored` with its axes flipped and swapped.
    pub fn apply(self, stored: ArrayView<'_>) -> Result<Array, Fault> {
        let shape = self.shape(stored.shape);
        let mut output = Buffer::zeroed(stored.bytes.len())?;
        // For each axis of the output, the offset in the input of each of its indices.
        let offsets = (0..shape.len()).map(|axis| {
            let (source, is_flipped) = self.source(axis);
            let stride: usize = stored.shape[source + 1..].iter().product();
            let len = shape[axis];
            (0..len).map(|at| if is_flipped { len - 1 - at } else { at } * stride).collect()
        });
        let gather = match stored.dtype.size() {
            1 => gather::<1>,
            2 => gather::<2>,
            4 => gather::<4>,
            _ => gather::<8>,
        };
        if !output.is_empty() {
            gather(stored.bytes, &offsets.collect::<Vec<_>>(), &mut output);
        }
        Ok(Array::from_buffer(stored.dtype, &shape, output))
    }
}

fn gather<const N: usize>(input: &[u8], offsets: &[Vec<usize>], output: &mut [u8]) {
    if let [last] = offsets {
        let input = input.as_chunks::<N>().0;
        let output = output.as_chunks_mut::<N>().0;
        output.iter_mut().zip(last).for_each(|(to, &from)| *to = input[from]);
        return;
    }
    let len = output.len() / offsets[0].len();
    for (part, start) in output.chunks_exact_mut(len).zip(&offsets[0]) {
        gather::<N>(&input[start * N..], &offsets[1..], part);
    }
}
