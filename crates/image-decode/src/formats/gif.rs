//! The first frame of a GIF, as indices into its palette.

use feedline_core::{DType, Fault};
use feedline_pixels::Size;
use gif::{ColorOutput, DecodeOptions};

use super::damaged;
use crate::config::DecodeConfig;
use crate::raster::{Colors, Raster};

pub fn decode(file: &[u8], config: &DecodeConfig) -> Result<Raster, Fault> {
    let fault = |error| damaged("GIF", error);
    let mut options = DecodeOptions::new();
    options.set_color_output(ColorOutput::Indexed);
    let mut decoder = options.read_info(file).map_err(fault)?;
    let frame = decoder.next_frame_info().map_err(fault)?;
    let frame = frame.ok_or_else(|| damaged("GIF", "it has no frame"))?;
    let transparent = frame.transparent;
    let [top, left, height, width] =
        [frame.top, frame.left, frame.height, frame.width].map(usize::from);
    // As in Pillow, a frame that extends past the logical screen enlarges it.
    let canvas_height = (top + height).max(decoder.height().into());
    let size = Size { height: canvas_height, width: (left + width).max(decoder.width().into()) };
    config.check_size(Size { height, width })?;
    let mut raster = Raster::new(size, 1, DType::U8, config)?;
    let colors = decoder.palette().map_err(fault)?.as_chunks().0;
    let mut palette: Vec<_> = colors.iter().map(|&[r, g, b]| [r, g, b, 255]).collect();
    palette.resize(256, [0, 0, 0, 255]);
    if let Some(index) = transparent {
        palette[usize::from(index)][3] = 0;
        raster.samples.fill(index);
    }
    raster.colors = Colors::Palette(palette);
    let mut indices = vec![0; height * width];
    decoder.read_into_buffer(&mut indices).map_err(fault)?;
    let rows = raster.samples.chunks_mut(size.width).skip(top);
    for (row, indices) in rows.zip(indices.chunks(width)) {
        row[left..][..width].copy_from_slice(indices);
    }
    Ok(raster)
}
