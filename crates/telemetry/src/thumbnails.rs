//! Thumbnails of a batch's images as the model receives them, for the HTML report.

use feedline_core::{ArrayView, DType};

/// The maximum number of thumbnails kept from one batch.
pub const MAX_PICTURES: usize = 16;
const MAX_SIDE: usize = 128;
/// Anything smaller is more likely a table than an image.
const MIN_SIDE: usize = 8;

/// A thumbnail.
#[derive(Clone)]
pub struct Picture {
    /// The sample's index, if that is known.
    pub index: Option<u64>,
    pub width: usize,
    pub height: usize,
    /// Grey or RGB.
    pub pixels: Vec<u8>,
}

/// The layout of an image within an array. Strides are in elements.
struct ImageLayout {
    first: usize,
    /// Each axis is a length and a stride.
    rows: (usize, usize),
    columns: (usize, usize),
    channels: (usize, usize),
}

impl ImageLayout {
    /// Guesses the layout from `shape`. For a volume or a clip, it picks the middle slice.
    fn of(shape: &[usize]) -> Option<Self> {
        let shown = |channels: usize| if channels >= 3 { 3 } else { 1 };
        let (first, rows, columns, channels) = match *shape {
            [h, w] => (0, (h, w), (w, 1), (1, 0)),
            [h, w, c @ 1..=4] => (0, (h, w * c), (w, c), (shown(c), 1)),
            [c @ 1..=4, h, w] => (0, (h, w), (w, 1), (shown(c), h * w)),
            [frames, a, b, c] if frames > 0 && (a == 3 || c == 3) => {
                return Self::of(&[a, b, c])
                    .map(|layout| Self { first: frames / 2 * a * b * c, ..layout });
            }
            [d, h, w] | [_, d, h, w] if !shape.contains(&0) => {
                (d / 2 * h * w, (h, w), (w, 1), (1, 0))
            }
            _ => return None,
        };
        (rows.0.min(columns.0) >= MIN_SIDE).then_some(Self { first, rows, columns, channels })
    }
}

impl Picture {
    /// Creates thumbnails from an array whose first dimension is the batch.
    pub fn all_in(images: ArrayView<'_>) -> Vec<Picture> {
        let rows = 0..images.shape.first().map_or(0, |&rows| rows.min(MAX_PICTURES));
        Self::all_from(rows.map(|row| (None, Some(images.row(row)))))
    }

    /// Creates thumbnails of the `rows` that look like images. Each row comes with its sample's
    /// index.
    ///
    /// Types other than uint8 are rescaled to each channel's range over all rows, which roughly
    /// undoes normalisation.
    pub fn all_from<'a>(
        rows: impl Iterator<Item = (Option<u64>, Option<ArrayView<'a>>)>,
    ) -> Vec<Picture> {
        let mut ranges = [(f32::INFINITY, f32::NEG_INFINITY); 3];
        let shrink = |(index, image): (Option<u64>, Option<ArrayView<'_>>)| {
            let ArrayView { dtype, shape, bytes } = image?;
            let ImageLayout { first, rows, columns, channels } = ImageLayout::of(shape)?;
            let stride = rows.0.max(columns.0).div_ceil(MAX_SIDE);
            let height = rows.0.div_ceil(stride);
            let width = columns.0.div_ceil(stride);
            let mut values = Vec::with_capacity(height * width * channels.0);
            for (row, column) in
                (0..height).flat_map(|row| (0..width).map(move |column| (row, column)))
            {
                let pixel = first + stride * (row * rows.1 + column * columns.1);
                for (channel, range) in ranges[..channels.0].iter_mut().enumerate() {
                    let value =
                        dtype.read_f32(&bytes[(pixel + channel * channels.1) * dtype.size()..]);
                    *range = match dtype {
                        DType::U8 => (0.0, range.1.max(if value > 16.0 { 255.0 } else { value })),
                        _ if value.is_finite() => (range.0.min(value), range.1.max(value)),
                        _ => *range,
                    };
                    values.push(value);
                }
            }
            Some((index, width, height, values))
        };
        let shrunk: Vec<_> = rows.filter_map(shrink).collect();
        let picture = |(index, width, height, values): (_, usize, usize, Vec<f32>)| {
            let ranges = ranges[..values.len() / (width * height)].iter().cycle();
            let level = |(value, (low, high)): (&f32, &(f32, f32))| {
                (255.0 * (value - low) / (high - low) + 0.5) as u8
            };
            Picture { index, width, height, pixels: values.iter().zip(ranges).map(level).collect() }
        };
        shrunk.into_iter().map(picture).collect()
    }
}
