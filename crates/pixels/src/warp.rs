//! Affine warps, with Pillow's coordinates and edge handling.

use feedline_core::{Buffer, Fault, Scratch, ensure};
use feedline_op_kit::simd::floor_to_byte;
use feedline_op_kit::vectorised;

use crate::geometry::Size;
use crate::pixmap::Pixmap;
use crate::resample::Interpolation;
use crate::write;

/// A rotation, shear, scale and translation, composed as in torchvision.
#[derive(Clone, Copy)]
pub struct AffineParams {
    /// In degrees, clockwise.
    pub angle: f64,
    /// In pixels, along x and y.
    pub shift: [f64; 2],
    /// A factor.
    pub scale: f64,
    /// In degrees, along x and y.
    pub shear: [f64; 2],
    /// The fixed point. By default the image's center.
    pub center: Option<[f64; 2]>,
}

impl AffineParams {
    /// The identity.
    pub const NONE: Self =
        Self { angle: 0.0, shift: [0.0; 2], scale: 1.0, shear: [0.0; 2], center: None };
}

/// An affine map, and how to sample it.
#[derive(Clone, Copy, Debug)]
pub struct Warp {
    /// Maps output coordinates to input coordinates. A pixel's center is at 0.5.
    matrix: [[f64; 3]; 2],
    /// The output size.
    pub size: Size,
    /// The interpolation filter.
    pub filter: Interpolation,
    /// The value outside the image, for each channel.
    pub fill: [u8; 4],
    /// The value outside a mask.
    pub mask_fill: u8,
}

impl Warp {
    /// Checks that a warp can use `filter`.
    pub fn check_filter(filter: Interpolation) -> feedline_core::Result<()> {
        use Interpolation::{Bicubic, Bilinear, Nearest};
        ensure(matches!(filter, Nearest | Bilinear | Bicubic), || {
            "interpolation must be nearest, bilinear or bicubic; the others only resize".into()
        })
    }

    /// Uses libm, since the system's functions may differ in the last bit.
    pub fn new(params: AffineParams, size: Size, filter: Interpolation, fill: [u8; 4]) -> Self {
        // Multiples of 90 degrees must come out exact.
        let snap = |value: f64| (value * 1e15).round() / 1e15;
        let sin = |x| snap(libm::sin(x));
        let cos = |x| snap(libm::cos(x));
        let angle = params.angle.to_radians();
        let [shear_x, shear_y] = params.shear.map(f64::to_radians);
        let a = cos(angle - shear_y) / cos(shear_y);
        let c = sin(angle - shear_y) / cos(shear_y);
        let b = -a * libm::tan(shear_x) - sin(angle);
        let d = -c * libm::tan(shear_x) + cos(angle);
        let center =
            params.center.unwrap_or([size.width, size.height].map(|side| side as f64 / 2.0));
        let [x, y] = [0, 1].map(|axis| -center[axis] - params.shift[axis]);
        let row = |p: f64, q: f64, origin: f64| {
            let p = p / params.scale;
            let q = q / params.scale;
            [p, q, p * x + q * y + origin]
        };
        let matrix = [row(d, -b, center[0]), row(-c, a, center[1])];
        Self { matrix, size, filter, fill, mask_fill: 0 }
    }

    /// The same rotation, with an output that is large enough for the whole image.
    pub fn expanded(mut self) -> Self {
        let [width, height] = [self.size.width, self.size.height].map(|side| side as f64);
        let corners = [[0.0, 0.0], [width, 0.0], [0.0, height], [width, height]];
        let is_axis_aligned = self.matrix[0][..2].contains(&0.0);
        let [new_width, new_height] = self.matrix.map(|[p, q, r]| {
            let positions = corners.map(|[x, y]| p * x + q * y + r);
            let low = positions.into_iter().fold(f64::MAX, f64::min);
            let high = positions.into_iter().fold(f64::MIN, f64::max);
            if is_axis_aligned { (high - low).round() } else { high.ceil() - low.floor() }
        });
        let x = (width - new_width) / 2.0;
        let y = (height - new_height) / 2.0;
        self.matrix.iter_mut().for_each(|[p, q, r]| *r += *p * x + *q * y);
        self.size = Size { height: new_height as usize, width: new_width as usize };
        self
    }

    /// Maps a point of the input to the output.
    #[inline]
    pub fn forward(&self, x: f64, y: f64) -> [f64; 2] {
        let [[a, b, c], [d, e, f]] = self.matrix;
        let x = x - c;
        let y = y - f;
        let determinant = a * e - b * d;
        [(e * x - b * y) / determinant, (a * y - d * x) / determinant]
    }

    /// Calls `sample` with the fixed-point source coordinates of each pixel that is inside `image`.
    #[inline(always)]
    fn each<T: Copy, const BITS: u32>(
        &self,
        image: Size,
        fill: T,
        output: &mut [T],
        sample: impl Fn(i64, i64) -> T,
    ) {
        let fixed = |value: f64| (value * (1u64 << BITS) as f64 + 0.5).floor() as i64;
        let [[x_step, x_down, x_first], [y_step, y_down, y_first]] =
            self.matrix.map(|[p, q, r]| [fixed(p), fixed(q), fixed(r + p * 0.5 + q * 0.5)]);
        let width = image.width as u64;
        let height = image.height as u64;
        for (row, output) in (0..).zip(output.chunks_exact_mut(self.size.width)) {
            let mut x = x_first.wrapping_add(x_down.wrapping_mul(row));
            let mut y = y_first.wrapping_add(y_down.wrapping_mul(row));
            for to in output {
                let is_inside = ((x >> BITS) as u64) < width && ((y >> BITS) as u64) < height;
                *to = if is_inside { sample(x, y) } else { fill };
                x = x.wrapping_add(x_step);
                y = y.wrapping_add(y_step);
            }
        }
    }
}

/// Warps the visible pixels.
pub fn apply<'a>(
    pixmap: Pixmap<'a>,
    warp: &Warp,
    scratch: &mut Scratch,
) -> Result<Pixmap<'a>, Fault> {
    let pixmap = write::editable(write::materialize_flips(pixmap, scratch)?, scratch)?;
    let mut buffer = scratch.take(warp.size.pixels() as usize * pixmap.format.step)?;
    let run = match pixmap.format.step {
        1 => run::<1>,
        2 => run::<2>,
        _ => run::<4>,
    };
    run(pixmap.bytes(), pixmap.size(), warp, &mut buffer);
    Ok(pixmap.redrawn(buffer, warp.size, scratch))
}

/// Warps a pixmap that has one float32 per pixel and no pending crop.
pub fn apply_to_floats(
    pixmap: &Pixmap<'_>,
    warp: &Warp,
    fill: f32,
    scratch: &mut Scratch,
) -> Result<Buffer, Fault> {
    let mut buffer = scratch.take(warp.size.pixels() as usize * size_of::<f32>())?;
    let input: &[[f32; 1]] = bytemuck::cast_slice(pixmap.bytes());
    let output = bytemuck::cast_slice_mut(&mut buffer);
    let size = pixmap.size();
    if warp.filter == Interpolation::Bicubic {
        warp.each::<_, 32>(size, [fill], output, |x, y| bicubic(input, size, x, y));
    } else {
        warp.each::<_, 32>(size, [fill], output, |x, y| {
            let (columns, across) = around::<2>(x, size.width);
            let (rows, down) = around::<2>(y, size.height);
            let lerp = |[from, to]: [f32; 2], offset| from + (to - from) * fraction(offset);
            let row = |y: usize| lerp(columns.map(|x| input[y * size.width + x][0]), across);
            [lerp(rows.map(row), down)]
        });
    }
    Ok(buffer)
}

/// The fractional part of a fixed-point coordinate.
#[inline(always)]
fn fraction(bits: u32) -> f32 {
    (bits >> 8) as f32 / (1 << 24) as f32
}

fn run<const N: usize>(input: &[u8], size: Size, warp: &Warp, output: &mut [u8]) {
    let input = input.as_chunks::<N>().0;
    let output = output.as_chunks_mut::<N>().0;
    let fill = std::array::from_fn(|channel| warp.fill[channel]);
    match warp.filter {
        Interpolation::Nearest => nearest(input, size, warp, fill, output),
        Interpolation::Bilinear => {
            warp.each::<_, 32>(size, fill, output, |x, y| bilinear(input, size, x, y));
        }
        _ => vectorised!(|| {
            warp.each::<_, 32>(
                size,
                fill,
                output,
                #[inline(always)]
                |x, y| bicubic(input, size, x, y).map(|value| floor_to_byte(value) as u8),
            )
        }),
    }
}

/// Nearest-neighbour sampling. It uses 16 fractional bits, to match Pillow exactly.
pub fn nearest<T: Copy>(input: &[T], size: Size, warp: &Warp, fill: T, output: &mut [T]) {
    let sample = |x: i64, y: i64| input[(y >> 16) as usize * size.width + (x >> 16) as usize];
    warp.each::<_, 16>(size, fill, output, sample);
}

/// The `TAPS` indices around a fixed-point coordinate, and its offset from the lower middle one.
#[inline(always)]
fn around<const TAPS: usize>(position: i64, len: usize) -> ([usize; TAPS], u32) {
    let position = position - (1 << 31);
    let first = (position >> 32) + 1 - TAPS as i64 / 2;
    let taps = std::array::from_fn(|tap| (first + tap as i64).min(len as i64 - 1).max(0) as usize);
    (taps, position as u32)
}

/// Works on two channels at once, each in half of a 64-bit number.
#[inline(always)]
fn bilinear<const N: usize>(input: &[[u8; N]], size: Size, x: i64, y: i64) -> [u8; N] {
    let (columns, across) = around::<2>(x, size.width);
    let (rows, down) = around::<2>(y, size.height);
    let across = u64::from(across >> 20);
    let down = u64::from(down >> 20);
    let [[a, b], [c, d]] = rows.map(|row| columns.map(|column| input[row * size.width + column]));
    let mixed = |first: usize| {
        let pair =
            |pixel: [u8; N]| u64::from(pixel[first]) | u64::from(pixel[(first + 1) % N]) << 32;
        let lerp = |from: u64, to: u64, fraction: u64| from * (4096 - fraction) + to * fraction;
        lerp(lerp(pair(a), pair(b), across), lerp(pair(c), pair(d), across), down)
    };
    let pairs = [mixed(0), mixed(2 % N)];
    std::array::from_fn(|channel| (pairs[channel / 2] >> (24 + 32 * (channel % 2))) as u8)
}

#[inline(always)]
fn bicubic<T: Copy + Into<f32>, const N: usize>(
    input: &[[T; N]],
    size: Size,
    x: i64,
    y: i64,
) -> [f32; N] {
    #[inline(always)]
    fn cubic<const N: usize>([a, b, c, d]: [[f32; N]; 4], offset: u32) -> [f32; N] {
        let t = fraction(offset);
        std::array::from_fn(|at| {
            let a = a[at];
            let b = b[at];
            let c = c[at];
            let d = d[at];
            b + t * (c - a + t * (2.0 * (a - b) + c - d + t * (b - a + d - c)))
        })
    }
    let (columns, across) = around::<4>(x, size.width);
    let (rows, down) = around::<4>(y, size.height);
    let mut across_rows = [[0.0; N]; 4];
    for (to, row) in across_rows.iter_mut().zip(rows) {
        let row = &input[row * size.width..];
        *to = cubic(columns.map(|column| row[column].map(T::into)), across);
    }
    cubic(across_rows, down)
}
