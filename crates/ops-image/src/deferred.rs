//! Images whose edits are only recorded until their pixels are needed. They stand in for Pillow's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use feedline_core::{Buffer, Context, Fault};
use feedline_image_decode::{ColorMode, DecodeConfig, Decoded, Opened, read_header};
use feedline_pixels::{ColorEdit, Edit, MAX_PIXELS, Pixmap, Size, defer};

use crate::chain::edits;

const AS_PILLOW: DecodeConfig = DecodeConfig {
    mode: ColorMode::Pillow,
    apply_exif_orientation: false,
    max_pixels: MAX_PIXELS,
    background: None,
    is_always_uint8: true,
    reduces: false,
    // Pillow tolerates such damage.
    stops_early: true,
};

/// An immutable 8-bit image in grey or RGB.
pub struct DeferredImage {
    recipe: Recipe,
    /// Its height and width.
    pub size: Size,
    /// Whether an image has been rendered from it.
    is_used: AtomicBool,
    /// Those of a source in memory, or of a costly step that several images have needed.
    pixels: OnceLock<Pixmap<'static>>,
}

enum Recipe {
    Pixels,
    Jpeg { file: Arc<Buffer>, is_transposed: bool },
    Edited(Arc<DeferredImage>, Edit),
}

impl DeferredImage {
    fn new(recipe: Recipe, size: Size) -> Arc<Self> {
        Arc::new(Self { recipe, size, is_used: false.into(), pixels: OnceLock::new() })
    }

    /// An image whose pixels are known.
    pub fn of_pixels(pixels: Pixmap<'static>) -> Arc<Self> {
        let image = Self::new(Recipe::Pixels, pixels.size());
        image.pixels.get_or_init(|| pixels);
        image
    }

    /// The image in `file`, unless Pillow might raise an error for it or give other pixels.
    ///
    /// That is known for a JPEG from its markers. Other formats must be decoded at once.
    pub fn of_file(file: Buffer, cx: &mut Context) -> Option<Arc<Self>> {
        let opened = Opened::new(&file, &AS_PILLOW).ok()?;
        let size = opened.size();
        match opened.is_complete_jpeg() {
            Some(true) => {
                drop(opened);
                Some(Self::new(Recipe::Jpeg { file: file.into(), is_transposed: false }, size))
            }
            Some(false) => None,
            None => decode(opened, &[], cx).ok().map(Self::of_pixels),
        }
    }

    /// This image after `edit`.
    pub fn edited(self: &Arc<Self>, edit: Edit) -> Arc<Self> {
        let size = edit.size_after(self.size);
        Self::new(Recipe::Edited(self.clone(), edit), size)
    }

    /// Whether it is a JPEG without an orientation to apply.
    pub fn is_upright_jpeg(&self) -> bool {
        let Recipe::Jpeg { file, .. } = &self.recipe else { return false };
        read_header(file).is_some_and(|(_, orientation)| orientation.is_identity())
    }

    /// This image with rows and columns swapped, if it is a JPEG that has not been decoded.
    pub fn transposed(&self) -> Option<Arc<Self>> {
        let Recipe::Jpeg { file, is_transposed } = &self.recipe else { return None };
        let recipe = Recipe::Jpeg { file: file.clone(), is_transposed: !is_transposed };
        let size = Size { height: self.size.width, width: self.size.height };
        self.pixels.get().is_none().then(|| Self::new(recipe, size))
    }

    /// Computes the pixels. It fails for a JPEG with damaged pixel data.
    pub fn render(&self, cx: &mut Context) -> Result<Pixmap<'_>, Fault> {
        self.render_with(Vec::new(), true, cx)
    }

    /// `later` has the edits that follow, the last one first.
    fn render_with(
        &self,
        mut later: Vec<(Edit, ())>,
        may_keep: bool,
        cx: &mut Context,
    ) -> Result<Pixmap<'_>, Fault> {
        // Many crops of one image must not each decode or resize it.
        let is_costly =
            matches!(self.recipe, Recipe::Jpeg { .. } | Recipe::Edited(_, Edit::Resize(..)));
        if may_keep
            && is_costly
            && self.is_used.swap(true, Ordering::Relaxed)
            && self.pixels.get().is_none()
        {
            let pixels = self.render_with(Vec::new(), false, cx)?.into_owned(&mut cx.scratch)?;
            self.pixels.get_or_init(|| pixels);
        }
        match (self.pixels.get(), &self.recipe) {
            (Some(pixels), _) => {
                later.reverse();
                apply(pixels.borrowed(), &later, cx)
            }
            (None, Recipe::Edited(parent, edit)) => {
                // A crop commutes with the conversion to grey, and can then reach the decoder.
                let is_gray = matches!(edit, Edit::Color(ColorEdit::Gray(_)));
                let crops = later
                    .iter()
                    .rev()
                    .take_while(|(edit, _)| is_gray && matches!(edit, Edit::Crop(_)));
                later.insert(later.len() - crops.count(), (*edit, ()));
                parent.render_with(later, true, cx)
            }
            (None, Recipe::Jpeg { file, is_transposed }) => {
                let mut opened = Opened::new(file, &AS_PILLOW)?;
                opened.orientation.transposed = *is_transposed;
                later.reverse();
                decode(opened, &later, cx)
            }
            (None, Recipe::Pixels) => unreachable!("a source in memory has its pixels"),
        }
    }
}

fn decode(
    opened: Opened<'_>,
    edits: &[(Edit, ())],
    cx: &mut Context,
) -> Result<Pixmap<'static>, Fault> {
    let (Decoded::Narrow(pixmap), done, resize) = edits::decode(opened, edits, cx)? else {
        unreachable!("the decoder is told to give uint8")
    };
    let (pixmap, fused) = match resize {
        Some(resize) => resize.apply(pixmap, &mut cx.scratch)?,
        None => (pixmap, 0),
    };
    apply(pixmap, &edits[done + fused..], cx)
}

fn apply<'a>(
    mut pixmap: Pixmap<'a>,
    mut edits: &[(Edit, ())],
    cx: &mut Context,
) -> Result<Pixmap<'a>, Fault> {
    while let [(edit, ()), ..] = edits {
        let mut done = 1;
        if !defer(&mut pixmap.view, edit) {
            (pixmap, done) = edits::apply_first(pixmap, edits, &mut cx.scratch)?;
        }
        edits = &edits[done..];
    }
    Ok(pixmap)
}
