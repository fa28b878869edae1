//! Pixels with crops and flips that are noted but not yet carried out.

use std::ops::Range;

use feedline_core::{ArrayView, Buffer, Spares, prefetch};

use super::geometry::{Rect, Size};

/// How one pixel is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PixelFormat {
    pub channels: usize,
    /// Bytes from one pixel to the next: the channels, or 4 for padded RGB.
    pub step: usize,
}

impl PixelFormat {
    /// RGB with an unused fourth byte, which vector code handles faster.
    pub const PADDED_RGB: Self = Self { channels: 3, step: 4 };

    pub fn packed(channels: usize) -> Self {
        Self { channels, step: channels }
    }
}

/// Which part of a stored image is shown, and which way round.
#[derive(Clone, Copy, Debug)]
pub struct Viewport {
    /// The part, in the stored image's coordinates.
    pub rect: Rect,
    pub mirrored: bool,
    pub upside_down: bool,
}

impl Viewport {
    pub fn whole(size: Size) -> Self {
        Self { rect: Rect::whole(size), mirrored: false, upside_down: false }
    }

    /// Narrows the view to `part` of what it shows now.
    pub fn crop(&mut self, part: Rect) {
        let offset = |flipped, start, len, full| if flipped { full - start - len } else { start };
        let (rect, size) = (&mut self.rect, part.size);
        rect.top += offset(self.upside_down, part.top, size.height, rect.size.height);
        rect.left += offset(self.mirrored, part.left, size.width, rect.size.width);
        rect.size = size;
    }

    /// The stored rows that are shown.
    pub fn rows(&self) -> Range<usize> {
        self.rect.top..self.rect.top + self.rect.size.height
    }
}

enum Memory<'a> {
    Borrowed(&'a [u8]),
    Scratch(Buffer),
}

/// A view of tightly packed rows of pixels.
pub struct Frame<'a> {
    memory: Memory<'a>,
    /// The stored image's size.
    pub stored: Size,
    pub format: PixelFormat,
    pub view: Viewport,
}

impl<'a> Frame<'a> {
    /// Views a uint8 array of height × width, with or without channels.
    pub fn borrow(array: ArrayView<'a>) -> Self {
        let stored = Size { height: array.shape[0], width: array.shape[1] };
        let format = PixelFormat::packed(array.shape.get(2).copied().unwrap_or(1));
        Self {
            memory: Memory::Borrowed(array.bytes),
            stored,
            format,
            view: Viewport::whole(stored),
        }
    }

    pub fn own(buffer: Buffer, stored: Size, format: PixelFormat) -> Self {
        Self { memory: Memory::Scratch(buffer), stored, format, view: Viewport::whole(stored) }
    }

    /// The size that is shown.
    #[inline]
    pub fn size(&self) -> Size {
        self.view.rect.size
    }

    /// All stored pixels, whatever the view.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Borrowed(bytes) => bytes,
            Memory::Scratch(buffer) => buffer,
        }
    }

    /// Whether it shows all of its own memory, which is in a format that vectorises.
    pub fn is_editable(&self) -> bool {
        matches!(self.memory, Memory::Scratch(_))
            && self.size() == self.stored
            && self.format.step != 3
    }

    /// All pixels of a frame that is editable.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Scratch(buffer) => buffer,
            Memory::Borrowed(_) => unreachable!("borrowed pixels are not editable"),
        }
    }

    /// The same view of other pixels.
    pub fn replaced(self, buffer: Buffer, format: PixelFormat, spares: &mut Spares) -> Self {
        let next = Self { memory: Memory::Scratch(buffer), format, ..self };
        self.release(spares);
        next
    }

    /// The pixels shown in row `y`, in stored order: mirroring is left to the caller.
    #[inline]
    pub fn row(&self, y: usize) -> &[u8] {
        self.rows_from(y, 1)
    }

    /// Whether the rows shown follow one another in memory, first to last and left to right.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.size().width == self.stored.width && !self.view.mirrored && !self.view.upside_down
    }

    /// `count` rows from `y` on. More than one needs a contiguous frame.
    #[inline]
    pub fn rows_from(&self, y: usize, count: usize) -> &[u8] {
        let Rect { top, left, size } = self.view.rect;
        let y = top + if self.view.upside_down { size.height - 1 - y } else { y };
        let step = self.format.step;
        &self.bytes()[(y * self.stored.width + left) * step..][..count * size.width * step]
    }

    /// Asks for the pixels that are shown, unless this thread has just made them or they are too many.
    pub fn prefetch(&self) {
        const MOST_BYTES: u64 = 768 << 10;
        if matches!(self.memory, Memory::Borrowed(_))
            && self.size().pixels() * self.format.step as u64 <= MOST_BYTES
        {
            (0..self.size().height).flat_map(|y| self.row(y).chunks(1024)).for_each(prefetch);
        }
    }

    /// Gives scratch memory back for the next sample.
    #[inline]
    pub fn release(self, spares: &mut Spares) {
        if let Memory::Scratch(buffer) = self.memory {
            spares.give(buffer);
        }
    }
}
