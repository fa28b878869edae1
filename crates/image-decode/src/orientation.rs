//! Maps sizes, crops and pixels between the stored image and the upright one.

use feedline_pixels::write::transpose;
use feedline_pixels::{Rect, Size, Viewport};
use image::metadata::Orientation;

/// The mapping from the stored image to the upright one: a transpose, then flips.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reorientation {
    /// Whether rows and columns are swapped.
    pub transposed: bool,
    /// Whether left and right are then swapped.
    pub mirrored: bool,
    /// Whether top and bottom are then swapped.
    pub upside_down: bool,
}

impl From<Orientation> for Reorientation {
    fn from(orientation: Orientation) -> Self {
        let value = orientation.to_exif();
        Self {
            transposed: value >= 5,
            mirrored: matches!(value, 2 | 3 | 6 | 7),
            upside_down: matches!(value, 3 | 4 | 7 | 8),
        }
    }
}

impl Reorientation {
    /// Whether the stored image is already upright.
    #[inline]
    pub fn is_identity(self) -> bool {
        self == Self::default()
    }

    /// Converts a stored size to the upright size, or the reverse.
    #[inline]
    pub fn size(self, size: Size) -> Size {
        if self.transposed { Size { height: size.width, width: size.height } } else { size }
    }

    /// Where `crop` of the upright image lies in the stored image, which has the size `stored`.
    pub fn stored_rect(self, crop: Rect, stored: Size) -> Rect {
        let Self { mirrored, upside_down, .. } = self;
        let mut view = Viewport { rect: Rect::whole(self.size(stored)), mirrored, upside_down };
        view.crop(crop);
        let Rect { top, left, size } = view.rect;
        if self.transposed {
            Rect { top: left, left: top, size: self.size(size) }
        } else {
            view.rect
        }
    }

    /// The upright position of a stored pixel, as an index into an image of the size `upright`.
    #[inline(always)]
    pub fn position(self, row: usize, column: usize, upright: Size) -> usize {
        let (y, x) = if self.transposed { (column, row) } else { (row, column) };
        let y = if self.upside_down { upright.height - 1 - y } else { y };
        let x = if self.mirrored { upright.width - 1 - x } else { x };
        y * upright.width + x
    }

    /// Copies `rows`, the stored rows from `first` on, to their positions in the upright `output`.
    ///
    /// A band of [`BAND_ROWS`] stays in the CPU's cache while it is read column by column.
    pub fn copy_band(self, rows: &[&[Pixel]], first: usize, output: &mut [Pixel], upright: Size) {
        let columns = self.size(upright).width;
        if !self.transposed {
            for (y, row) in (first..).zip(rows) {
                let start = self.position(y, if self.mirrored { columns - 1 } else { 0 }, upright);
                let output = &mut output[start..][..columns];
                if self.mirrored {
                    output.iter_mut().zip(row.iter().rev()).for_each(|(to, from)| *to = *from);
                } else {
                    output.copy_from_slice(row);
                }
            }
            return;
        }
        // In the order of the output's columns.
        let mut rows = rows.to_vec();
        let mut leftmost = first;
        if self.mirrored {
            rows.reverse();
            leftmost += rows.len() - 1;
        }
        let start_of = |column| self.position(leftmost, column, upright);
        let fours: Vec<&[[Pixel; 4]]> = rows.iter().map(|row| row.as_chunks().0).collect();
        let (quads, last_rows) = fours.as_chunks::<4>();
        let blocked = columns / 4 * 4;
        // The arrays are written out because `map` is not always inlined.
        for block in 0..columns / 4 {
            let line = |n: usize| start_of(4 * block + n)..start_of(4 * block + n) + rows.len();
            let lines = output.get_disjoint_mut([line(0), line(1), line(2), line(3)]);
            let [a, b, c, d] = lines.expect("they are in different rows");
            let upper = a.as_chunks_mut().0.iter_mut().zip(b.as_chunks_mut().0);
            let lower = c.as_chunks_mut().0.iter_mut().zip(d.as_chunks_mut().0);
            for (quad, ((a, b), (c, d))) in quads.iter().zip(upper.zip(lower)) {
                [*a, *b, *c, *d] =
                    transpose([quad[0][block], quad[1][block], quad[2][block], quad[3][block]]);
            }
        }
        for column in if last_rows.is_empty() { blocked } else { 0 }..columns {
            let done = if column < blocked { 4 * quads.len() } else { 0 };
            let line = &mut output[start_of(column) + done..];
            line.iter_mut().zip(&rows[done..]).for_each(|(to, row)| *to = row[column]);
        }
    }
}

/// Copies `part` of `pixels`, whose rows have `stride` pixels, upright into `output`.
pub fn copy_upright(
    pixels: &[Pixel],
    stride: usize,
    Rect { top, left, size }: Rect,
    orientation: Reorientation,
    output: &mut [Pixel],
) {
    let rows = pixels.chunks_exact(stride).skip(top).take(size.height);
    let rows: Vec<_> = rows.map(|row| &row[left..][..size.width]).collect();
    for (number, band) in rows.chunks(BAND_ROWS).enumerate() {
        orientation.copy_band(band, number * BAND_ROWS, output, orientation.size(size));
    }
}

/// RGB with a fourth byte.
pub type Pixel = [u8; 4];

/// The number of rows to pass to [`Reorientation::copy_band`] at a time.
pub const BAND_ROWS: usize = 64;
