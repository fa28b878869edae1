//! 8-bit pixels with deferred crops and flips.

use std::ops::Range;

use feedline_core::{ArrayView, Buffer, Fault, Scratch};
use feedline_sys::prefetch;

use crate::geometry::{Rect, Size};

/// How one pixel is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PixelFormat {
    /// From 1 to 4.
    pub channels: usize,
    /// Bytes from one pixel to the next: the channels, or 4 for padded RGB.
    pub step: usize,
}

impl PixelFormat {
    /// RGB with an unused fourth byte, which vector code handles faster.
    pub const PADDED_RGB: Self = Self { channels: 3, step: 4 };

    /// One byte per channel, with no padding.
    #[inline]
    pub fn packed(channels: usize) -> Self {
        Self { channels, step: channels }
    }
}

/// The visible part of a stored image, and its flips.
#[derive(Clone, Copy, Debug)]
pub struct Viewport {
    /// The part, in the stored image's coordinates.
    pub rect: Rect,
    /// Whether left and right are swapped.
    pub mirrored: bool,
    /// Whether top and bottom are swapped.
    pub upside_down: bool,
}

impl Viewport {
    /// All of an image of `size`, without flips.
    #[inline]
    pub fn whole(size: Size) -> Self {
        Self { rect: Rect::whole(size), mirrored: false, upside_down: false }
    }

    /// Narrows the view to `part`, which is relative to the current view.
    #[inline]
    pub fn crop(&mut self, part: Rect) {
        let offset = |flipped, start, len, full| if flipped { full - start - len } else { start };
        let rect = &mut self.rect;
        let size = part.size;
        rect.top += offset(self.upside_down, part.top, size.height, rect.size.height);
        rect.left += offset(self.mirrored, part.left, size.width, rect.size.width);
        rect.size = size;
    }

    /// The stored rows that are visible.
    #[inline]
    pub fn rows(&self) -> Range<usize> {
        self.rect.top..self.rect.top + self.rect.size.height
    }
}

enum Memory<'a> {
    Borrowed(&'a [u8]),
    Scratch(Buffer),
}

/// A view of tightly packed rows of pixels.
pub struct Pixmap<'a> {
    memory: Memory<'a>,
    /// The stored image's size.
    pub stored: Size,
    /// The format of the stored pixels.
    pub format: PixelFormat,
    /// The deferred crop and flips.
    pub view: Viewport,
}

impl<'a> Pixmap<'a> {
    /// Views a uint8 array of height × width, with or without channels.
    #[inline]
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

    /// Takes ownership of a scratch buffer.
    #[inline]
    pub fn own(buffer: Buffer, stored: Size, format: PixelFormat) -> Self {
        Self { memory: Memory::Scratch(buffer), stored, format, view: Viewport::whole(stored) }
    }

    /// The same view of the same pixels.
    pub fn borrowed(&self) -> Pixmap<'_> {
        Pixmap { memory: Memory::Borrowed(self.bytes()), ..*self }
    }

    /// The same view, of a copy of the pixels if they are borrowed.
    pub fn into_owned(self, scratch: &mut Scratch) -> Result<Pixmap<'static>, Fault> {
        let Self { stored, format, view, .. } = self;
        let buffer = match self.memory {
            Memory::Scratch(buffer) => buffer,
            Memory::Borrowed(bytes) => {
                let mut copy = scratch.take(bytes.len())?;
                copy.copy_from_slice(bytes);
                copy
            }
        };
        Ok(Pixmap { memory: Memory::Scratch(buffer), stored, format, view })
    }

    /// The visible size.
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

    /// Whether it owns its memory, has no pending crop, and has a format that vectorises.
    pub fn is_editable(&self) -> bool {
        matches!(self.memory, Memory::Scratch(_))
            && self.size() == self.stored
            && self.format.step != 3
    }

    /// All stored pixels. The pixmap must be editable.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Scratch(buffer) => buffer,
            Memory::Borrowed(_) => unreachable!("borrowed pixels are not editable"),
        }
    }

    /// Replaces the image by one of `size` and the same format.
    pub fn redrawn(self, buffer: Buffer, size: Size, scratch: &mut Scratch) -> Self {
        let next = Self::own(buffer, size, self.format);
        self.release(scratch);
        next
    }

    /// Replaces the pixels, and keeps the view.
    pub fn replaced(self, buffer: Buffer, format: PixelFormat, scratch: &mut Scratch) -> Self {
        let next = Self { memory: Memory::Scratch(buffer), format, ..self };
        self.release(scratch);
        next
    }

    /// The visible pixels of row `y`, in stored order: the caller applies any horizontal flip.
    #[inline]
    pub fn row(&self, y: usize) -> &[u8] {
        self.rows_from(y, 1)
    }

    /// Whether the visible rows are adjacent in memory and not flipped.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.size().width == self.stored.width && !self.view.mirrored && !self.view.upside_down
    }

    /// `count` rows starting at `y`. More than one requires a contiguous pixmap.
    #[inline]
    pub fn rows_from(&self, y: usize, count: usize) -> &[u8] {
        let Rect { top, left, size } = self.view.rect;
        let y = top + if self.view.upside_down { size.height - 1 - y } else { y };
        let step = self.format.step;
        &self.bytes()[(y * self.stored.width + left) * step..][..count * size.width * step]
    }

    /// Prefetches the visible pixels, unless this thread just wrote them or there are too many.
    pub fn prefetch(&self) {
        const MAX_BYTES: u64 = 768 << 10;
        if matches!(self.memory, Memory::Borrowed(_))
            && self.size().pixels() * self.format.step as u64 <= MAX_BYTES
        {
            (0..self.size().height).flat_map(|y| self.row(y).chunks(1024)).for_each(prefetch);
        }
    }

    /// Returns scratch memory to the pool for the next sample.
    #[inline]
    pub fn release(self, scratch: &mut Scratch) {
        if let Memory::Scratch(buffer) = self.memory {
            scratch.give(buffer);
        }
    }
}
