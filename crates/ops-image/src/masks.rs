//! Applies an image's edits to its masks, with nearest-neighbour sampling.
//!
//! All edits except warps treat rows and columns separately, so any number of them is one gather.

use feedline_core::{Array, ArrayView, Context, Fault, Shape, Sink};
use feedline_pixels::resample::nearest_indices;
use feedline_pixels::{Edit, PadRegion, Size, warp};

use crate::chain::{Chain, PlannedEdits};

/// The edits that were applied to an image.
pub struct EditHistory {
    /// The image's size before them.
    pub size: Size,
    pub edits: Vec<Edit>,
}

/// Planes of height × width, or one plane of colours.
pub struct Masks<'a> {
    pub array: ArrayView<'a>,
    /// Whether each plane is an instance mask, which is always padded with 0.
    pub has_objects: bool,
}

/// The source of a row or column: its index in the input, or else the fill value.
type Origin = Result<usize, u8>;

/// The origin of each row and column of a result.
struct Gather {
    rows: Vec<Origin>,
    columns: Vec<Origin>,
}

/// A gather, optionally followed by a warp.
type Pass = (Gather, Option<warp::Warp>);

impl Gather {
    fn whole(size: Size) -> Self {
        let unchanged = |len| (0..len).map(Ok).collect();
        Self { rows: unchanged(size.height), columns: unchanged(size.width) }
    }

    fn size(&self) -> Size {
        Size { height: self.rows.len(), width: self.columns.len() }
    }

    fn pad(&mut self, &PadRegion { top, left, size, border }: &PadRegion) {
        let cut = |origins: &[Origin], start: isize, len: usize| {
            let origin = |at| {
                border.source(at, origins.len()).map_or(Err(border.mask_fill), |at| origins[at])
            };
            (start..start + len as isize).map(origin).collect()
        };
        self.rows = cut(&self.rows, top, size.height);
        self.columns = cut(&self.columns, left, size.width);
    }

    fn resize(&mut self, size: Size) {
        let pick = |origins: &[Origin], len| {
            nearest_indices(origins.len(), len).map(|at| origins[at]).collect()
        };
        self.rows = pick(&self.rows, size.height);
        self.columns = pick(&self.columns, size.width);
    }

    fn run<const N: usize>(
        &self,
        input: &[[u8; N]],
        width: usize,
        fill: &dyn Fn(u8) -> [u8; N],
        output: &mut [[u8; N]],
    ) {
        let len = self.columns.len();
        let is_inside = self.columns.iter().all(Result::is_ok);
        for (y, origin) in self.rows.iter().enumerate() {
            if y > 0 && self.rows[y - 1] == *origin {
                output.copy_within((y - 1) * len..y * len, y * len);
                continue;
            }
            let output = &mut output[y * len..][..len];
            match origin.map(|y| &input[y * width..][..width]) {
                Err(value) => output.fill(fill(value)),
                // Most rows of an instance mask are empty.
                Ok(row)
                    if is_inside
                        && row.as_flattened().iter().fold(0, |any, byte| any | byte) == 0 =>
                {
                    output.fill([0; N]);
                }
                Ok(row) => {
                    for (to, origin) in output.iter_mut().zip(&self.columns) {
                        *to = origin.map_or_else(fill, |x| row[x]);
                    }
                }
            }
        }
    }
}

impl EditHistory {
    pub fn of(size: Size, planned: &PlannedEdits<'_>) -> Self {
        Self { size, edits: planned.iter().map(|(edit, _)| *edit).collect() }
    }

    /// The edits of `chain` for the current sample, given an image of `size` with no boxes.
    pub fn for_sample(chain: &Chain, size: Size, cx: &Context) -> Result<Self, Fault> {
        let mut planned = PlannedEdits::new();
        chain.plan_edits(size, &mut [], cx, &mut planned)?;
        Ok(Self::of(size, &planned))
    }

    /// Each edit, with the image's size before it.
    pub fn with_sizes(&self) -> impl Iterator<Item = (&Edit, Size)> {
        self.edits.iter().scan(self.size, |size, edit| {
            let after = edit.size_after(*size);
            Some((edit, std::mem::replace(size, after)))
        })
    }

    fn passes(&self) -> Vec<Pass> {
        let mut passes = Vec::new();
        let mut gather = Gather::whole(self.size);
        for edit in &self.edits {
            match edit {
                Edit::Crop(part) => {
                    gather.rows = gather.rows[part.top..][..part.size.height].into();
                    gather.columns = gather.columns[part.left..][..part.size.width].into();
                }
                Edit::Pad(region) => gather.pad(region),
                Edit::Resize(size, _) => gather.resize(*size),
                Edit::FlipHorizontal => gather.columns.reverse(),
                Edit::FlipVertical => gather.rows.reverse(),
                Edit::Warp(warp) => {
                    let finished = std::mem::replace(&mut gather, Gather::whole(warp.size));
                    passes.push((finished, Some(*warp)));
                }
                Edit::Color(_) | Edit::KeepBoxesIn(_) => {}
            }
        }
        passes.push((gather, None));
        passes
    }
}

/// Whether the last axis of `shape` is channels, for a mask whose size is probably `expected`.
fn has_colors(shape: &[usize], expected: Size) -> bool {
    matches!(shape, [_, _, 1..=4]) && !shape.ends_with(&[expected.height, expected.width])
}

impl<'a> Masks<'a> {
    pub fn named(name: &str, array: &'a Array) -> Self {
        Self { array: array.view(), has_objects: name == "masks" }
    }

    /// The height and width of masks of `shape`. `expected` decides which axes those are.
    pub fn size_of(shape: &[usize], expected: Size) -> Option<Size> {
        let sides =
            if has_colors(shape, expected) { shape.first_chunk() } else { shape.last_chunk() };
        sides.map(|&[height, width]| Size { height, width })
    }

    /// Writes the masks with `history` applied.
    pub fn follow(&self, history: &EditHistory, output: &mut dyn Sink) -> Result<(), Fault> {
        let ArrayView { dtype, shape, .. } = self.array;
        if Self::size_of(shape, history.size) != Some(history.size) {
            let Size { height, width } = history.size;
            return Err(Fault::bad_data(format!(
                "its shape is {shape:?}, but it must end in the image's {height} × {width}; \
                 rename it if it is not to move with the image"
            )));
        }
        let passes = history.passes();
        let size = passes[passes.len() - 1].0.size();
        let start = if has_colors(shape, history.size) { 0 } else { shape.len() - 2 };
        let mut shape = Shape::from(shape);
        shape[start..start + 2].copy_from_slice(&[size.height, size.width]);
        let run = match dtype.size() * shape[start + 2..].iter().product::<usize>() {
            1 => Self::run::<1>,
            2 => Self::run::<2>,
            3 => Self::run::<3>,
            4 => Self::run::<4>,
            6 => Self::run::<6>,
            8 => Self::run::<8>,
            12 => Self::run::<12>,
            _ => return Err(Fault::fatal("its channels are last; put them first")),
        };
        run(self, history.size, &passes, output.claim(dtype, &shape)?);
        Ok(())
    }

    fn run<const N: usize>(&self, size: Size, passes: &[Pass], output: &mut [u8]) {
        let fill = |value: u8| {
            let element =
                (value > 0 && !self.has_objects).then(|| self.array.dtype.element(value.into()));
            element
                .flatten()
                .map_or([0; N], |bytes| std::array::from_fn(|at| bytes[at % bytes.len()]))
        };
        let ((last, _), earlier) = passes.split_last().expect("the last pass is a gather");
        let planes = self.array.bytes.as_chunks::<N>().0.chunks_exact(size.pixels() as usize);
        let outputs = output.as_chunks_mut::<N>().0.chunks_exact_mut(last.size().pixels() as usize);
        let mut gathered = Vec::new();
        let mut warped = Vec::new();
        for (plane, output) in planes.zip(outputs) {
            let mut width = size.width;
            for (number, (gather, warp)) in earlier.iter().enumerate() {
                let warp = warp.as_ref().expect("only the last pass has no warp");
                gathered.resize(gather.size().pixels() as usize, [0; N]);
                gather.run(if number == 0 { plane } else { &warped }, width, &fill, &mut gathered);
                warped.resize(warp.size.pixels() as usize, [0; N]);
                warp::nearest(&gathered, gather.size(), warp, fill(warp.mask_fill), &mut warped);
                width = warp.size.width;
            }
            last.run(if earlier.is_empty() { plane } else { &warped }, width, &fill, output);
        }
    }
}
