//! MixUp and CutMix, which work on whole batches.

use std::f64::consts::TAU;
use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};
use feedline_core::{BatchKernel, Columns};
use feedline_op_kit::prelude::*;
use feedline_pixels::{Rect, Size};
use half::{bf16, f16};

use crate::field::find_pixels;
use crate::planes::Planes;
use crate::role::may_depend_on_geometry;

/// The number of elements blended at a time, so that two rows' strips stay in the L1 cache.
const STRIP: usize = 2048;
const LABEL_NAMES: [&str; 3] = ["label", "cls", "labels"];
/// The annotation names to look for after a callable, when only the batch has the fields.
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
    ($($(#[doc = $doc:literal])* $op:ident, cuts = $cuts:literal;)*) => {$(
        define_op! {
            $(#[doc = $doc])*
            $op() {
                /// An image's own weight is sampled from Beta(alpha, alpha), once per batch.
                alpha: f64 = 1.0,
                /// The number of classes (default: from the dataset).
                num_classes: Option<u32> = None,
                /// The field with class numbers or probabilities (default: `label`).
                label_field: Option<String> = None,
                /// The field to transform (default: the only image).
                field: Option<String> = None,
            }
        }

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

            fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
                let image = find_pixels(schema, self.field.as_deref())?;
                let has_classes = |field: &Field| field.classes.is_some();
                let label = find_field(schema, self.label_field.as_deref(), &LABEL_NAMES, has_classes);
                let label = label.map_err(|_| {
                    Error::Argument(format!("name the labels among {schema} with label_field="))
                })?;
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

mixers! {
    /// Blends each image and label of a batch with the previous one, as torchvision does.
    ///
    /// It works on batches, after `Normalize`. Labels become float32 class probabilities. Padding
    /// and replacement samples are not mixed, and repeats of a sample are kept apart.
    ///
    /// In Python: `ops.MixUp(alpha=0.2, num_classes=1000)`
    MixUp, cuts = false;

    /// Pastes a rectangle from the previous image into each image of a batch, as torchvision does.
    ///
    /// It works on batches. Labels become float32 class probabilities, weighted by area. Padding
    /// and replacement samples are not mixed.
    ///
    /// In Python: `ops.CutMix(num_classes=1000)`
    CutMix, cuts = true;
}

/// Samples Gamma(shape) by Marsaglia and Tsang's method. Returns the logarithm, since a small shape
/// gives tiny numbers.
fn sample_log_gamma(shape: f64, rng: &mut Rng) -> f64 {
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

fn sample_symmetric_beta(alpha: f64, rng: &mut Rng) -> f64 {
    let weight = sample_log_gamma(alpha, rng);
    let other = sample_log_gamma(alpha, rng);
    1.0 / (1.0 + libm::exp(other - weight))
}

/// For `part` of each of `rows`, calls `mix` with each element and the previous row's original.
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
        for (current, previous) in
            all[row * len..][part.clone()].iter_mut().zip(previous.iter_mut())
        {
            mix(current, previous);
        }
    }
}

#[inline(always)]
fn blend<T: Pod>(bytes: &mut [u8], count: usize, rows: &[usize], mixed: impl Fn(T, T) -> T) {
    let all = cast_slice_mut::<_, T>(bytes);
    let mut previous = Vec::new();
    let len = all.len() / count;
    vectorised!(|| {
        for start in (0..len).step_by(STRIP) {
            let strip = start..len.min(start + STRIP);
            with_previous(all, (len, rows), strip, &mut previous, |current, previous| {
                let original = *current;
                *current = mixed(original, *previous);
                *previous = original;
            });
        }
    });
}

/// Replaces each of `rows` by `weight` times itself plus `1 - weight` times the previous row.
fn blend_rows(
    dtype: DType,
    bytes: &mut [u8],
    count: usize,
    rows: &[usize],
    weight: f64,
) -> Result<(), Fault> {
    let a = weight as f32;
    let b = (1.0 - weight) as f32;
    match dtype {
        _ if rows.len() < 2 || bytes.is_empty() => {}
        DType::F32 => blend(bytes, count, rows, |x: f32, y| a * x + b * y),
        DType::F64 => blend(bytes, count, rows, |x: f64, y| weight * x + (1.0 - weight) * y),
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

/// The valid rows, each after the one that is mixed into it. Repeats of a sample are separated.
fn mixing_order(batch: &dyn Columns) -> Vec<usize> {
    let rows: Vec<usize> = (0..batch.valid().len()).filter(|&row| batch.valid()[row]).collect();
    let repeats = rows.chunk_by(|&a, &b| batch.indices()[a] == batch.indices()[b]);
    let mut numbered: Vec<(usize, &usize)> =
        repeats.flat_map(|repeats| repeats.iter().enumerate()).collect();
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

/// A random rectangle that leaves about the fraction `weight` of an image uncovered.
fn random_rect(image: Size, weight: f64, rng: &mut Rng) -> Rect {
    let [rows, columns] = [image.height, image.width].map(|side| {
        let center = rng.below(side as u64) as usize;
        let half = (0.5 * (1.0 - weight).sqrt() * side as f64) as usize;
        center.saturating_sub(half)..side.min(center + half)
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
            _ => return Err(wrong_type(field, "a class number or float probabilities", "")),
        };
        *field = Field::ragged(field.name.clone(), Kind::Array, DType::F32, &[self.classes]);
        Ok(Binding::Batch(Box::new(self)))
    }

    /// Converts the labels to rows of float32. Also returns the number of classes.
    fn probabilities(&self, batch: &mut dyn Columns) -> Result<(Buffer, usize), Fault> {
        let labels = batch.take(&self.label)?;
        let classes = match *labels.shape() {
            [rows, classes]
                if labels.dtype().is_float()
                    && self.classes.is_none_or(|expected| expected == classes) =>
            {
                let mut buffer = Buffer::zeroed(rows * classes * 4)?;
                convert(labels.dtype(), labels.bytes(), DType::F32, &mut buffer)?;
                return Ok((buffer, classes));
            }
            [_] => self.classes.ok_or_else(|| {
                Fault::fatal("the number of classes is not known; pass num_classes=")
            })?,
            _ => {
                let found = format!("the labels are {}{:?}", labels.dtype(), labels.shape());
                let reason =
                    format!("{found}, and so neither a number nor a probability for each class");
                return Err(Fault::fatal(reason));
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
        let count = batch.valid().len();
        let rows = mixing_order(batch);
        let (mut labels, classes) = self.probabilities(batch)?;
        // After a callable, `image` was a guess.
        let image =
            if !batch.has(&self.image) && batch.has("video") { "video" } else { &self.image };
        let images = batch.take(image)?;
        let dtype = images.dtype();
        let shape = Shape::from(images.shape());
        let len = images.bytes().len();
        let mut pixels =
            images.try_into_buffer().or_else(|shared| Buffer::copy_of(shared.bytes()))?;
        let mut weight = sample_symmetric_beta(self.alpha, rng);
        if self.cuts {
            let planes = Planes::of(dtype, &shape[1..])
                .ok_or_else(|| Fault::fatal("the field holds no images"))?;
            let part = random_rect(planes.size, weight, rng);
            let mut previous = Vec::new();
            weight = 1.0 - part.size.pixels() as f64 / planes.size.pixels().max(1) as f64;
            for (_, run) in planes.runs(part) {
                let bytes = run.start * dtype.size()..run.end * dtype.size();
                let all = &mut pixels[..len];
                with_previous(all, (len / count, &rows), bytes, &mut previous, std::mem::swap);
            }
        } else {
            blend_rows(dtype, &mut pixels[..len], count, &rows, weight)?;
        }
        blend_rows(DType::F32, &mut labels, count, &rows, weight)?;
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
