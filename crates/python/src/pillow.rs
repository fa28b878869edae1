//! The images that stand in for Pillow's in a worker process. `feedline._pillow` installs them.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use feedline::{Array, Buffer, DType, Fault};
use feedline_core::{Context, Meter};
use feedline_dataset::batch::Pool;
use feedline_pixels::{
    ColorEdit, Edit, ExactWarp, Interpolation, PadRegion, PixelFormat, Pixmap, Size, lookup, write,
};
use feedline_sys::{PerProcess, Recycler};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arrays::{borrow_array, byte_array, ndarray};
use crate::errors::OrRaise;

/// A worker that loads whole batches frees all their tensors at once, and the allocator would give
/// those pages back to the system each time.
const MAX_IDLE_BYTES: usize = 256 << 20;

static TENSORS: PerProcess<Arc<Pool>> = PerProcess::new();

thread_local! {
    static CONTEXT: RefCell<Context> = RefCell::default();
}

/// Moves what this thread has measured into `meter`.
pub fn take_measurements(meter: &mut Meter) {
    CONTEXT.with_borrow_mut(|cx| meter.absorb(&mut cx.meter));
}

/// Forgets what was measured, and picks up this process's seek indexes.
#[pyfunction]
pub fn reset_measurements() {
    CONTEXT.take();
}

/// Counts something for `stats()` and `explain()`.
#[pyfunction]
pub fn count_event(name: &str) {
    CONTEXT.with_borrow_mut(|cx| cx.count(feedline_core::meter::interned(name)));
}

/// Runs `work` without the GIL, and measures it.
fn run<T: Send>(py: Python<'_>, work: impl FnOnce(&mut Context) -> T + Send) -> T {
    py.detach(|| {
        CONTEXT.with_borrow_mut(|cx| {
            let started = Instant::now();
            let result = work(cx);
            cx.meter.usage.accelerated += started.elapsed().as_secs_f64();
            result
        })
    })
}

#[pyclass(frozen, module = "feedline._native")]
pub struct DeferredImage(Arc<feedline_ops_image::DeferredImage>);

impl DeferredImage {
    fn edited(&self, edit: Edit) -> Self {
        Self(self.0.edited(edit))
    }

    /// Has `write` fill `output` from the pixels. Returns `None` if the file's are damaged.
    fn render(
        &self,
        py: Python<'_>,
        mut output: Buffer,
        write: impl FnOnce(&Pixmap<'_>, &mut [u8]) + Send,
    ) -> Option<Buffer> {
        let rendered: Result<_, Fault> = run(py, |cx| {
            let pixmap = self.0.render(cx)?;
            write(&pixmap, &mut output);
            pixmap.release(&mut cx.scratch);
            Ok(output)
        });
        rendered.ok()
    }

    fn allocate(&self, py: Python<'_>, pixel_bytes: usize) -> PyResult<Buffer> {
        let len = self.0.size.pixels() as usize * pixel_bytes;
        let pool = TENSORS.get_or_make(|| Pool::new(None));
        pool.set_room(MAX_IDLE_BYTES);
        let buffer = pool.clone().acquire(len);
        buffer.and_then(|mut buffer| buffer.reset(len).map(|()| buffer)).or_raise(py)
    }
}

#[pymethods]
impl DeferredImage {
    #[staticmethod]
    fn of_file(py: Python<'_>, file: PyBackedBytes) -> Option<Self> {
        let file = Buffer::sharing(Arc::new(file));
        run(py, |cx| feedline_ops_image::DeferredImage::of_file(file, cx)).map(Self)
    }

    /// `pixels` is in Pillow's raw mode `L` or `RGBX`.
    #[staticmethod]
    fn of_pixels(pixels: PyBackedBytes, width: usize, height: usize) -> Self {
        let is_grey = pixels.len() == width * height;
        let format = if is_grey { PixelFormat::packed(1) } else { PixelFormat::PADDED_RGB };
        let pixels = Pixmap::own(Buffer::sharing(Arc::new(pixels)), Size { height, width }, format);
        Self(feedline_ops_image::DeferredImage::of_pixels(pixels))
    }

    /// Width and height.
    #[getter]
    fn size(&self) -> (usize, usize) {
        (self.0.size.width, self.0.size.height)
    }

    /// Pixels outside the image are black.
    fn crop(&self, left: isize, top: isize, width: usize, height: usize) -> Self {
        let region =
            PadRegion { top, left, size: Size { height, width }, border: Default::default() };
        self.edited(Edit::cut(region, self.0.size))
    }

    /// `filter` is Pillow's number, up to 4.
    fn resize(&self, width: usize, height: usize, filter: usize) -> Self {
        use Interpolation as I;
        let filter = [I::Nearest, I::Lanczos, I::Bilinear, I::Bicubic, I::Box][filter];
        self.edited(Edit::Resize(Size { height, width }, filter))
    }

    fn flip(&self, is_horizontal: bool) -> Self {
        self.edited(if is_horizontal { Edit::FlipHorizontal } else { Edit::FlipVertical })
    }

    fn transpose(&self) -> Option<Self> {
        self.0.transposed().map(Self)
    }

    fn gray(&self) -> Self {
        self.edited(Edit::Color(ColorEdit::Gray(None)))
    }

    /// Computes an affine warp at once. Returns `None` for damaged pixels, and without AVX2.
    fn warp(
        &self,
        py: Python<'_>,
        size: (usize, usize),
        matrix: [f64; 6],
        is_bicubic: bool,
        fill: [u8; 4],
    ) -> Option<Self> {
        let warp =
            ExactWarp { matrix, size: Size { height: size.1, width: size.0 }, is_bicubic, fill };
        let warped = run(py, |cx| warp.apply(self.0.render(cx)?, &mut cx.scratch));
        Some(Self(feedline_ops_image::DeferredImage::of_pixels(warped.ok()?)))
    }

    /// The pixels in raw mode `L`, `RGB` or `RGBX`, for a `step` of 1, 3 or 4.
    fn pixels<'py>(&self, py: Python<'py>, step: usize) -> PyResult<Option<Bound<'py, PyAny>>> {
        let output = self.allocate(py, step)?;
        let pixels = self.render(py, output, |pixmap, output| write::pixels(pixmap, step, output));
        pixels.map(|pixels| byte_array(py, pixels)).transpose()
    }

    /// Each channel's levels, looked up in its row of `tables`, which has 256 float32 values.
    fn look_up<'py>(
        &self,
        py: Python<'py>,
        tables: &Bound<'py, PyAny>,
        channels_last: bool,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let tables = borrow_array(tables)?.expect("the tables are a contiguous array");
        let tables = bytemuck::cast_slice(tables.bytes()).as_chunks().0;
        let mut shape = [tables.len(), self.0.size.height, self.0.size.width];
        shape.rotate_left(channels_last.into());
        let output = self.allocate(py, tables.len() * size_of::<f32>())?;
        let look_up = if channels_last { lookup::interleaved } else { lookup::planes };
        let floats = self.render(py, output, |pixmap, output| {
            look_up(pixmap, tables, bytemuck::cast_slice_mut(output))
        });
        floats.map(|floats| ndarray(py, Array::from_buffer(DType::F32, &shape, floats))).transpose()
    }
}

/// The pixels of an ordinary, upright JPEG, in RGB or BGR. `None` for any other file.
#[pyfunction]
pub fn decode_as_opencv(
    py: Python<'_>,
    file: PyBackedBytes,
    is_rgb: bool,
) -> PyResult<Option<Bound<'_, PyAny>>> {
    let Some(image) = DeferredImage::of_file(py, file).filter(|image| image.0.is_upright_jpeg())
    else {
        return Ok(None);
    };
    let shape = [image.0.size.height, image.0.size.width, 3];
    let write = if is_rgb {
        |pixmap: &Pixmap<'_>, output: &mut [u8]| write::pixels(pixmap, 3, output)
    } else {
        write::bgr
    };
    let pixels = image.render(py, image.allocate(py, 3)?, write);
    pixels.map(|pixels| ndarray(py, Array::from_buffer(DType::U8, &shape, pixels))).transpose()
}
