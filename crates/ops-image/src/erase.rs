//! The RandomErasing op.

use feedline_op_kit::noise;
use feedline_op_kit::prelude::*;
use feedline_pixels::{Rect, Size};

use crate::annotations::{Annotations, Selection};
use crate::field::find_pixels;
use crate::planes::Planes;

/// What `RandomErasing` writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "expected numbers or \"random\"")]
#[non_exhaustive]
pub enum ErasingValue {
    /// Noise.
    Random,
    /// One number, or one for each channel.
    #[serde(untagged)]
    Fixed(OneOrMany<f64>),
}

impl<T: Into<OneOrMany<f64>>> From<T> for ErasingValue {
    fn from(values: T) -> Self {
        Self::Fixed(values.into())
    }
}

impl_json_schema!(ErasingValue, {
    "anyOf": [{"type": "number"}, {"type": "array", "items": {"type": "number"}}, {"enum": ["random"]}]
});

define_op! {
    /// Overwrites a random rectangle, chosen as in torchvision.
    ///
    /// It usually follows `Normalize`, so that 0 is the mean color. It accepts any dtype.
    ///
    /// In Python: `ops.RandomErasing(p=0.25, value="random")`
    RandomErasing() {
        /// The probability of applying it.
        p: f64 = 0.5,
        /// The range of the rectangle's area, as a fraction of the image's.
        scale: (f64, f64) = (0.02, 0.33),
        /// The range of the rectangle's height divided by its width.
        ratio: (f64, f64) = (0.3, 3.3),
        /// One number, one per channel, or `"random"`: normal noise, or uniform for integers.
        value: ErasingValue = 0.0.into(),
        /// The field to transform (default: the only image).
        field: Option<String> = None,
    }
}

impl Behaviour for RandomErasing {
    const RANDOM: bool = true;

    fn check(&self) -> Result<()> {
        check_probability("p", self.p)?;
        check_range("scale", self.scale, 0.0, 1.0)?;
        check_range("ratio", self.ratio, 1e-6, 1e6)?;
        let is_empty =
            matches!(&self.value, ErasingValue::Fixed(values) if values.as_slice().is_empty());
        ensure(!is_empty, || "value must have at least one number".into())
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let field = find_pixels(schema, self.field.as_deref())?;
        let eraser = Eraser { op: self.clone(), position };
        let selection = Selection::single(field, self.field.as_deref());
        if !Annotations::find(schema, &[field], selection).is_empty() {
            // The preceding ops have a joint kernel, which fuses only with another joint kernel.
            return Ok(bind_all(vec![(field, eraser)]));
        }
        Ok(Binding::Field { field, output: schema.fields[field].clone(), kernel: Box::new(eraser) })
    }
}

impl RandomErasing {
    fn random_rect(&self, image: Size, rng: &mut Rng) -> Option<Rect> {
        let round = |side: f64| side.round_ties_even() as usize;
        (0..10).find_map(|_| {
            let area = image.pixels() as f64 * rng.uniform(self.scale.0, self.scale.1);
            let ratio = libm::exp(rng.uniform(libm::log(self.ratio.0), libm::log(self.ratio.1)));
            let height = round((area * ratio).sqrt());
            let width = round((area / ratio).sqrt());
            (height < image.height && width < image.width).then(|| Rect {
                top: rng.below((image.height - height + 1) as u64) as usize,
                left: rng.below((image.width - width + 1) as u64) as usize,
                size: Size { height, width },
            })
        })
    }
}

#[derive(Clone)]
pub struct Eraser {
    op: RandomErasing,
    position: OpPosition,
}

impl Eraser {
    /// Erases `pixels` in place.
    pub fn erase(
        &self,
        dtype: DType,
        shape: &[usize],
        pixels: &mut [u8],
        cx: &Context,
    ) -> Result<(), Fault> {
        let refuse = |problem: String| Fault::fatal(problem).in_op(RandomErasing::NAME);
        let planes = Planes::of(dtype, shape)
            .ok_or_else(|| refuse(format!("{shape:?} is not the shape of an image")))?;
        if let ErasingValue::Fixed(values) = &self.op.value
            && ![1, planes.channels].contains(&values.as_slice().len())
        {
            return Err(refuse(format!("value must have 1 or {} numbers", planes.channels)));
        }
        let mut rng = cx.rng(self.position);
        let part = rng.chance(self.op.p).then(|| self.op.random_rect(planes.size, &mut rng));
        let Some(part) = part.flatten() else { return Ok(()) };
        let mut row = vec![0.0f32; part.size.width * planes.depth];
        for (channel, run) in planes.runs(part) {
            match &self.op.value {
                ErasingValue::Fixed(values) => {
                    let values = values.as_slice().iter().cycle().skip(channel).take(planes.depth);
                    row.iter_mut().zip(values.cycle()).for_each(|(to, &value)| *to = value as f32);
                }
                ErasingValue::Random if !dtype.is_float() => {
                    row.fill_with(|| rng.below((dtype.white() + 1.0) as u64) as f32)
                }
                ErasingValue::Random => {
                    row.fill(0.0);
                    noise::add(&mut row, 1.0, rng.bits());
                }
            }
            let output = &mut pixels[run.start * dtype.size()..run.end * dtype.size()];
            convert(DType::F32, bytemuck::cast_slice(&row), dtype, output)?;
        }
        Ok(())
    }
}

impl Kernel for Eraser {
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let input = expect_array(input)?;
        let pixels = output.claim(input.dtype, input.shape)?;
        pixels.copy_from_slice(input.bytes);
        self.erase(input.dtype, input.shape, pixels, cx)
    }
}

/// An eraser for each of several fields.
pub struct Erasing(pub Vec<(usize, Eraser)>);

pub fn bind_all(erasers: Vec<(usize, Eraser)>) -> Binding {
    Binding::Joint(Box::new(Erasing(erasers)))
}

impl JointKernel for Erasing {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        for (field, eraser) in &self.0 {
            let image = take_loaded(fields, *field)?;
            let input =
                View::of(&image).ok_or_else(|| Fault::bad_data("the image has no value"))?;
            eraser.run(input, cx, &mut FieldSink(fields, *field))?;
        }
        Ok(())
    }
}
