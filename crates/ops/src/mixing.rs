//! MixUp and CutMix, which work on whole batches.

use std::f64::consts::TAU;
use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};
use feedline_core::seed::Rng;
use feedline_core::{
    Array, BatchKernel, Binding, Buffer, Columns, DType, Error, Fault, Field, Kind, Name, Place,
    Result, Schema, Shape,
};
use half::{bf16, f16};

use crate::convert;
use crate::define::{Behaviour, Declared, define_op, ensure};
use crate::fields::find_field;
use crate::image::{Planes, Rect, Size, default_picture, may_depend_on_geometry};
use crate::simd::vectorised;

/// So many elements of two rows stay in the nearest cache.
const STRIP: usize = 2048;
/// The annotations that are looked for after a callable, where only the batch has the fields.
const ANNOTATIONS: [&str; 14] = [
    "boxes",
    "bbox",
    "bboxes",
    "gt_boxes",
    "objects",
    "keypoints",
    "landmarks",
    "points",
    "polygons",
    "mask",
    "masks",
    "seg",
    "segmentation",
    "depth",
];

define_op! {
    /// Blends each image of a batch with the one before it, and their labels alike, as torchvision does.
    ///
    /// It works on batches, after `Normalize`. Labels become float32 rows of class probabilities.
    /// Stand-ins are left out of the blend, and the repeats of a sample are kept apart.
    MixUp() {
        /// The share of an image's own pixels is drawn from Beta(alpha, alpha), once for each batch.
        alpha: f64 = 1.0,
        /// How many classes there are. By default as many as the dataset names.
        num_classes: Option<u32> = None,
        /// The field with class numbers or probabilities. By default `label`.
        label_field: Option<String> = None,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

define_op! {
    /// Pastes a rectangle of the image before it into each image of a batch, as torchvision does.
    ///
    /// It works on batches. Labels become float32 rows of class probabilities, by area. Stand-ins
    /// are left out.
    CutMix() {
        /// The share of an image's own pixels is drawn from Beta(alpha, alpha), once for each batch.
        alpha: f64 = 1.0,
        /// How many classes there are. By default as many as the dataset names.
        num_classes: Option<u32> = None,
        /// The field with class numbers or probabilities. By default `label`.
        label_field: Option<String> = None,
        /// The field to change. By default the only image.
        field: Option<String> = None,
    }
}

struct Mixer {
    name: &'static str,
    cuts: bool,
    alpha: f64,
    classes: Option<usize>,
    image: Name,
    label: Name,
    is_after_callable: bool,
}

macro_rules! mixers {
    ($($op:ident => $cuts:literal),*) => {$(
        impl Behaviour for $op {
            const RANDOM: bool = true;

            fn needs_batches(&self) -> bool {
                true
            }

            fn check(&self) -> Result<()> {
                let alpha = self.alpha;
                ensure((1e-6..=1e6).contains(&alpha), || format!("alpha must be above 0, not {alpha}"))?;
                ensure(self.num_classes != Some(0), || "num_classes must be at least 1".into())
            }

            fn bind(&self, schema: &mut Schema, _: Place) -> Result<Binding> {
                let image = default_picture(schema, self.field.as_deref())?;
                let has_classes = |field: &Field| field.classes.is_some();
                let label = find_field(schema, self.label_field.as_deref(), &["label", "cls", "labels"], has_classes)
                    .map_err(|_| Error::Argument(format!("name the labels among {schema} with label_field=")))?;
                let mixer = Mixer {
                    name: Self::NAME,
                    cuts: $cuts,
                    alpha: self.alpha,
                    classes: self.num_classes.map(|count| count as usize),
                    image: schema.fields[image].name.clone(),
                    label: schema.fields[label].name.clone(),
                    is_after_callable: schema.open,
                };
                mixer.bind(schema, image, label)
            }
        }
    )*};
}

mixers!(MixUp => false, CutMix => true);

/// Marsaglia and Tsang's method. It gives the logarithm, since a small shape gives tiny numbers.
fn log_gamma_draw(shape: f64, rng: &mut Rng) -> f64 {
    let mut log_uniform = || libm::log(1.0 - rng.uniform(0.0, 1.0));
    let boost = if shape < 1.0 { log_uniform() / shape } else { 0.0 };
    let d = if shape < 1.0 { shape + 1.0 } else { shape } - 1.0 / 3.0;
    loop {
        let normal = (-2.0 * log_uniform()).sqrt() * libm::cos(TAU * libm::exp(log_uniform()));
        let root = 1.0 + normal / (9.0 * d).sqrt();
        let cube = root * root * root;
        if cube > 0.0 && log_uniform() < 0.5 * normal * normal + d * (1.0 - cube + libm::log(cube))
        {
            return libm::log(d * cube) + boost;
        }
    }
}

fn symmetric_beta_draw(alpha: f64, rng: &mut Rng) -> f64 {
    let (own, other) = (log_gamma_draw(alpha, rng), log_gamma_draw(alpha, rng));
    1.0 / (1.0 + libm::exp(other - own))
}

/// Within `part` of each of `rows`, calls `mix` with the row and a copy of what the one before was.
#[inline(always)]
fn with_previous<T: Copy>(
    all: &mut [T],
    (len, rows): (usize, &[usize]),
    part: Range<usize>,
    previous: &mut Vec<T>,
    mix: impl Fn(&mut T, &mut T),
) {
    let Some(last) = rows.last() else { return };
    previous.clear();
    previous.extend_from_slice(&all[last * len..][part.clone()]);
    for row in rows {
        for (own, previous) in all[row * len..][part.clone()].iter_mut().zip(previous.iter_mut()) {
            mix(own, previous);
        }
    }
}

#[inline(always)]
fn blend<T: Pod>(bytes: &mut [u8], count: usize, rows: &[usize], mixed: impl Fn(T, T) -> T) {
    let (all, mut previous) = (cast_slice_mut::<_, T>(bytes), Vec::new());
    let len = all.len() / count;
    vectorised(
        #[inline(always)]
        || {
            for start in (0..len).step_by(STRIP) {
                with_previous(
                    all,
                    (len, rows),
                    start..len.min(start + STRIP),
                    &mut previous,
                    |own, previous| {
                        (*own, *previous) = (mixed(*own, *previous), *own);
                    },
                );
            }
        },
    );
}

/// Gives each of `rows` the share `own` of itself, and the rest of the one before.
fn blend_rows(
    dtype: DType,
    bytes: &mut [u8],
    count: usize,
    rows: &[usize],
    own: f64,
) -> Result<(), Fault> {
    let (a, b) = (own as f32, (1.0 - own) as f32);
    match dtype {
        _ if rows.len() < 2 || bytes.is_empty() => {}
        DType::F32 => blend(bytes, count, rows, |x: f32, y| a * x + b * y),
        DType::F64 => blend(bytes, count, rows, |x: f64, y| own * x + (1.0 - own) * y),
        DType::F16 => {
            blend(bytes, count, rows, |x: f16, y| f16::from_f32(a * x.to_f32() + b * y.to_f32()))
        }
        DType::BF16 => {
            blend(bytes, count, rows, |x: bf16, y| bf16::from_f32(a * x.to_f32() + b * y.to_f32()))
        }
        other => return Err(Fault::fatal(needs_floats(other))),
    }
    Ok(())
}

/// The valid rows, each after the one that is mixed into it. The repeats of a sample are put apart.
fn mixing_order(batch: &dyn Columns) -> Vec<usize> {
    let rows: Vec<usize> = (0..batch.valid().len()).filter(|&row| batch.valid()[row]).collect();
    let repeats = rows.chunk_by(|&a, &b| batch.indices()[a] == batch.indices()[b]);
    let mut numbered: Vec<(usize, &usize)> =
        repeats.flat_map(|own| own.iter().enumerate()).collect();
    numbered.sort_unstable();
    numbered.into_iter().map(|(_, &row)| row).collect()
}

fn leaves_behind(name: &str) -> String {
    format!(
        "it would leave the boxes and masks as they are; remove {name:?}, or rename it to \
         \"original_{name}\" if it need not fit the mixed image"
    )
}

fn needs_floats(dtype: DType) -> String {
    format!("it blends floats, not {dtype}; put Normalize before it")
}

/// The rectangle that leaves about the share `own` of an image.
fn draw_part(image: Size, own: f64, rng: &mut Rng) -> Rect {
    let [rows, columns] = [image.height, image.width].map(|side| {
        let (centre, half) =
            (rng.below(side as u64) as usize, (0.5 * (1.0 - own).sqrt() * side as f64) as usize);
        centre.saturating_sub(half)..side.min(centre + half)
    });
    Rect {
        top: rows.start,
        left: columns.start,
        size: Size { height: rows.len(), width: columns.len() },
    }
}

impl Mixer {
    fn bind(mut self, schema: &mut Schema, image: usize, label: usize) -> Result<Binding> {
        if let Some(dtype) =
            schema.fields[image].dtype.filter(|&dtype| !self.cuts && !dtype.is_float())
        {
            return Err(Error::Argument(needs_floats(dtype)));
        }
        let mut others = schema.fields.iter().filter(|field| field.name != self.image);
        if let Some(field) = others.find(|field| may_depend_on_geometry(field)) {
            return Err(Error::Argument(leaves_behind(&field.name)));
        }
        let field = &mut schema.fields[label];
        self.classes = match field.shape.as_deref() {
            Some([classes]) if field.dtype.is_some_and(DType::is_float) => {
                self.classes.or(*classes)
            }
            Some([]) | None if matches!(field.kind, Kind::Array | Kind::Unknown) => {
                let classes = self.classes.or(field.classes.as_ref().map(|names| names.len()));
                ensure(classes.is_some() || field.kind == Kind::Unknown, || {
                    "the dataset does not name its classes; pass num_classes=".into()
                })?;
                classes
            }
            _ => {
                let (name, found) = (&field.name, field.type_name());
                return Err(Error::Argument(format!(
                    "it needs a class number or float probabilities, but {name:?} is {found}"
                )));
            }
        };
        *field = Field::ragged(field.name.clone(), Kind::Array, DType::F32, &[self.classes]);
        Ok(Binding::Batch(Box::new(self)))
    }

    /// A row of float32 for each label, and its length.
    fn probabilities(&self, batch: &mut dyn Columns) -> Result<(Buffer, usize), Fault> {
        let labels = batch.take(&self.label)?;
        let classes = match *labels.shape() {
            [rows, classes]
                if labels.dtype().is_float() && self.classes.is_none_or(|own| own == classes) =>
            {
                let mut buffer = Buffer::zeroed(rows * classes * 4)?;
                convert(labels.dtype(), labels.bytes(), DType::F32, &mut buffer)?;
                return Ok((buffer, classes));
            }
            [_] => self.classes.ok_or_else(|| {
                Fault::fatal("the number of classes is not known; pass num_classes=")
            })?,
            _ => {
                return Err(Fault::fatal(format!(
                    "the labels are {}{:?}, and so neither a number nor a probability for each class",
                    labels.dtype(),
                    labels.shape()
                )));
            }
        };
        let mut numbers = vec![0.0f64; labels.shape()[0]];
        convert(labels.dtype(), labels.bytes(), DType::F64, cast_slice_mut(&mut numbers))?;
        let mut buffer = Buffer::zeroed(numbers.len() * classes * 4)?;
        let rows = cast_slice_mut::<_, f32>(&mut buffer).chunks_exact_mut(classes);
        for ((row, class), index) in rows.zip(numbers).zip(batch.indices()) {
            if !(0.0..classes as f64).contains(&class) || class.fract() != 0.0 {
                return Err(Fault::fatal(format!(
                    "the label {class} of sample {index} is not one of {classes} classes"
                )));
            }
            row[class as usize] = 1.0;
        }
        Ok((buffer, classes))
    }

    fn mix(&self, batch: &mut dyn Columns, rng: &mut Rng) -> Result<(), Fault> {
        let is_left =
            |name: &&str| self.is_after_callable && **name != *self.image && batch.has(name);
        if let Some(name) = ANNOTATIONS.into_iter().find(is_left) {
            return Err(Fault::fatal(leaves_behind(name)));
        }
        let (count, rows) = (batch.valid().len(), mixing_order(batch));
        let (mut labels, classes) = self.probabilities(batch)?;
        // After a callable, `image` was a guess.
        let image =
            if !batch.has(&self.image) && batch.has("video") { "video" } else { &self.image };
        let images = batch.take(image)?;
        let (dtype, shape, len) =
            (images.dtype(), Shape::from(images.shape()), images.bytes().len());
        let mut pixels =
            images.try_into_buffer().or_else(|shared| Buffer::copy_of(shared.bytes()))?;
        let mut own = symmetric_beta_draw(self.alpha, rng);
        if self.cuts {
            let planes = Planes::of(dtype, &shape[1..])
                .ok_or_else(|| Fault::fatal("the field holds no images"))?;
            let (part, mut previous) = (draw_part(planes.size, own, rng), Vec::new());
            own = 1.0 - part.size.pixels() as f64 / planes.size.pixels().max(1) as f64;
            for (_, run) in planes.runs(part) {
                let bytes = run.start * dtype.size()..run.end * dtype.size();
                with_previous(
                    &mut pixels[..len],
                    (len / count, &rows),
                    bytes,
                    &mut previous,
                    std::mem::swap,
                );
            }
        } else {
            blend_rows(dtype, &mut pixels[..len], count, &rows, own)?;
        }
        blend_rows(DType::F32, &mut labels, count, &rows, own)?;
        batch.put(image, Array::from_buffer(dtype, &shape, pixels));
        batch.put(&self.label, Array::from_buffer(DType::F32, &[count, classes], labels));
        Ok(())
    }
}

impl BatchKernel for Mixer {
    fn run(&self, batch: &mut dyn Columns, rng: &mut Rng) -> Result<(), Fault> {
        self.mix(batch, rng).map_err(|fault| fault.in_op(self.name))
    }

    fn skip(&self, batch: &mut dyn Columns) -> Result<(), Fault> {
        let (labels, classes) =
            self.probabilities(batch).map_err(|fault| fault.in_op(self.name))?;
        let shape = [batch.valid().len(), classes];
        batch.put(&self.label, Array::from_buffer(DType::F32, &shape, labels));
        Ok(())
    }
}
