//! Affine maps of an image, in Pillow's coordinates and with its treatment of the edges.

use feedline_core::{Buffer, Fault, Spares};

use super::frame::Frame;
use super::geometry::Size;
use super::resample::Interpolation;
use super::write;
use crate::simd::{floor_to_byte, vectorised};

/// A turn, a shear, a scaling and a shift, as torchvision composes them.
#[derive(Clone, Copy)]
pub struct Motion {
    /// In degrees, clockwise.
    pub angle: f64,
    pub shift: [f64; 2],
    pub scale: f64,
    /// In degrees, along x and y.
    pub shear: [f64; 2],
    /// The point that stays. By default the middle.
    pub centre: Option<[f64; 2]>,
}

impl Motion {
    pub const NONE: Self =
        Self { angle: 0.0, shift: [0.0; 2], scale: 1.0, shear: [0.0; 2], centre: None };
}

#[derive(Clone, Copy, Debug)]
pub struct Warp {
    /// Two rows that take a point of the result to the image. A pixel's centre is at 0.5.
    matrix: [[f64; 3]; 2],
    /// The result's.
    pub size: Size,
    pub filter: Interpolation,
    pub fill: [u8; 4],
    pub mask_fill: u8,
}

impl Warp {
    /// Uses libm, since the system's functions may differ in the last bit.
    pub fn new(motion: Motion, size: Size, filter: Interpolation, fill: [u8; 4]) -> Self {
        // Quarter turns must come out exact.
        let tidy = |value: f64| (value * 1e15).round() / 1e15;
        let (sin, cos) = (|x| tidy(libm::sin(x)), |x| tidy(libm::cos(x)));
        let (turn, [shear_x, shear_y]) =
            (motion.angle.to_radians(), motion.shear.map(f64::to_radians));
        let (a, c) = (cos(turn - shear_y) / cos(shear_y), sin(turn - shear_y) / cos(shear_y));
        let (b, d) = (-a * libm::tan(shear_x) - sin(turn), -c * libm::tan(shear_x) + cos(turn));
        let centre =
            motion.centre.unwrap_or([size.width, size.height].map(|side| side as f64 / 2.0));
        let [x, y] = [0, 1].map(|axis| -centre[axis] - motion.shift[axis]);
        let row = |p: f64, q: f64, own: f64| {
            let (p, q) = (p / motion.scale, q / motion.scale);
            [p, q, p * x + q * y + own]
        };
        let matrix = [row(d, -b, centre[0]), row(-c, a, centre[1])];
        Self { matrix, size, filter, fill, mask_fill: 0 }
    }

    /// The same turn, on a result that is large enough for all of the image.
    pub fn expanded(mut self) -> Self {
        let [width, height] = [self.size.width, self.size.height].map(|side| side as f64);
        let corners = [[0.0, 0.0], [width, 0.0], [0.0, height], [width, height]];
        let is_square_on = self.matrix[0][..2].contains(&0.0);
        let [new_width, new_height] = self.matrix.map(|[p, q, r]| {
            let places = corners.map(|[x, y]| p * x + q * y + r);
            let low = places.into_iter().fold(f64::MAX, f64::min);
            let high = places.into_iter().fold(f64::MIN, f64::max);
            if is_square_on { (high - low).round() } else { high.ceil() - low.floor() }
        });
        let (x, y) = ((width - new_width) / 2.0, (height - new_height) / 2.0);
        self.matrix.iter_mut().for_each(|[p, q, r]| *r += *p * x + *q * y);
        self.size = Size { height: new_height as usize, width: new_width as usize };
        self
    }

    /// Where a point of the image goes.
    pub fn forward(&self, x: f64, y: f64) -> [f64; 2] {
        let [[a, b, c], [d, e, f]] = self.matrix;
        let (x, y, determinant) = (x - c, y - f, a * e - b * d);
        [(e * x - b * y) / determinant, (a * y - d * x) / determinant]
    }

    /// Calls `sample` with the fixed-point place of each pixel that comes from within `image`.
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
        let (width, height) = (image.width as u64, image.height as u64);
        for (row, output) in (0..).zip(output.chunks_exact_mut(self.size.width)) {
            let mut x = x_first.wrapping_add(x_down.wrapping_mul(row));
            let mut y = y_first.wrapping_add(y_down.wrapping_mul(row));
            for to in output {
                let is_inside = ((x >> BITS) as u64) < width && ((y >> BITS) as u64) < height;
                *to = if is_inside { sample(x, y) } else { fill };
                (x, y) = (x.wrapping_add(x_step), y.wrapping_add(y_step));
            }
        }
    }
}

pub fn apply<'a>(frame: Frame<'a>, warp: &Warp, spares: &mut Spares) -> Result<Frame<'a>, Fault> {
    let frame = write::editable(write::settle_flips(frame, spares)?, spares)?;
    let mut buffer = spares.take(warp.size.pixels() as usize * frame.format.step)?;
    let run = match frame.format.step {
        1 => run::<1>,
        2 => run::<2>,
        _ => run::<4>,
    };
    run(frame.bytes(), frame.size(), warp, &mut buffer);
    let warped = Frame::own(buffer, warp.size, frame.format);
    frame.release(spares);
    Ok(warped)
}

/// Interpolates a frame whose pixels are each one float32, and which shows all of its memory.
pub fn apply_to_floats(
    frame: &Frame<'_>,
    warp: &Warp,
    fill: f32,
    spares: &mut Spares,
) -> Result<Buffer, Fault> {
    let mut buffer = spares.take(warp.size.pixels() as usize * size_of::<f32>())?;
    let input: &[[f32; 1]] = bytemuck::cast_slice(frame.bytes());
    let output = bytemuck::cast_slice_mut(&mut buffer);
    let size = frame.size();
    if warp.filter == Interpolation::Bicubic {
        warp.each::<_, 32>(size, [fill], output, |x, y| bicubic(input, size, x, y));
    } else {
        warp.each::<_, 32>(size, [fill], output, |x, y| {
            let (columns, across) = around::<2>(x, size.width);
            let (rows, down) = around::<2>(y, size.height);
            let lerp = |[from, to]: [f32; 2], share| from + (to - from) * fraction(share);
            let row = |y: usize| lerp(columns.map(|x| input[y * size.width + x][0]), across);
            [lerp(rows.map(row), down)]
        });
    }
    Ok(buffer)
}

/// The fractional part of a fixed-point place.
#[inline(always)]
fn fraction(bits: u32) -> f32 {
    (bits >> 8) as f32 / (1 << 24) as f32
}

fn run<const N: usize>(input: &[u8], size: Size, warp: &Warp, output: &mut [u8]) {
    let (input, output) = (input.as_chunks::<N>().0, output.as_chunks_mut::<N>().0);
    let fill = std::array::from_fn(|channel| warp.fill[channel]);
    match warp.filter {
        Interpolation::Nearest => nearest(input, size, warp, fill, output),
        Interpolation::Bilinear => {
            warp.each::<_, 32>(size, fill, output, |x, y| bilinear(input, size, x, y));
        }
        Interpolation::Bicubic => vectorised(
            #[inline(always)]
            || {
                warp.each::<_, 32>(
                    size,
                    fill,
                    output,
                    #[inline(always)]
                    |x, y| bicubic(input, size, x, y).map(|value| floor_to_byte(value) as u8),
                )
            },
        ),
    }
}

/// Sixteen bits are Pillow's, and give its very pixels.
pub fn nearest<T: Copy>(input: &[T], size: Size, warp: &Warp, fill: T, output: &mut [T]) {
    let sample = |x: i64, y: i64| input[(y >> 16) as usize * size.width + (x >> 16) as usize];
    warp.each::<_, 16>(size, fill, output, sample);
}

/// The `TAPS` places around a fixed-point one, and how far it lies past the middle two's first.
#[inline(always)]
fn around<const TAPS: usize>(place: i64, len: usize) -> ([usize; TAPS], u32) {
    let place = place - (1 << 31);
    let first = (place >> 32) + 1 - TAPS as i64 / 2;
    (
        std::array::from_fn(|tap| (first + tap as i64).min(len as i64 - 1).max(0) as usize),
        place as u32,
    )
}

/// Works on two channels at once, each in half of a 64-bit number.
#[inline(always)]
fn bilinear<const N: usize>(input: &[[u8; N]], size: Size, x: i64, y: i64) -> [u8; N] {
    let ((columns, across), (rows, down)) =
        (around::<2>(x, size.width), around::<2>(y, size.height));
    let (across, down) = (u64::from(across >> 20), u64::from(down >> 20));
    let [[a, b], [c, d]] = rows.map(|row| columns.map(|column| input[row * size.width + column]));
    let mixed = |first: usize| {
        let pair =
            |pixel: [u8; N]| u64::from(pixel[first]) | u64::from(pixel[(first + 1) % N]) << 32;
        let lerp = |from: u64, to: u64, share: u64| from * (4096 - share) + to * share;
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
    fn cubic<const N: usize>([a, b, c, d]: [[f32; N]; 4], share: u32) -> [f32; N] {
        let t = fraction(share);
        std::array::from_fn(|at| {
            let (a, b, c, d) = (a[at], b[at], c[at], d[at]);
            b + t * (c - a + t * (2.0 * (a - b) + c - d + t * (b - a + d - c)))
        })
    }
    let ((columns, across), (rows, down)) =
        (around::<4>(x, size.width), around::<4>(y, size.height));
    let mut across_rows = [[0.0; N]; 4];
    for (to, row) in across_rows.iter_mut().zip(rows) {
        let row = &input[row * size.width..];
        *to = cubic(columns.map(|column| row[column].map(T::into)), across);
    }
    cubic(across_rows, down)
}
