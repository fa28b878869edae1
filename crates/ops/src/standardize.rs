//! The Standardize op.

use bytemuck::cast_slice_mut;
use feedline_core::{
    Binding, Context, DType, Depth, Error, Fault, Kernel, Kind, Place, Result, Schema, Sink, View,
};

use crate::OneOrMany;
use crate::cast::convert;
use crate::define::{Behaviour, define_op, ensure};

const CHUNK: usize = 64;

define_op! {
    /// Turns a column, or a row of features, into float32: `(value - mean) / std`.
    ///
    /// It computes in float64, so large values such as timestamps keep their differences. NaN stays NaN.
    Standardize(
        /// One number, or one for each place along the last axis.
        mean: OneOrMany<f64>,
        /// One number, or one for each place along the last axis.
        std: OneOrMany<f64>,
    ) {
        /// The field to change. By default the only one with numbers.
        field: Option<String> = None,
    }
}

impl Standardize {
    fn misfit(&self, width: usize) -> Option<String> {
        let lens = [&self.mean, &self.std].map(|values| values.as_slice().len());
        let len = lens.into_iter().find(|&len| len != 1 && len != width)?;
        Some(format!("it has {len} means or deviations, but the last axis has {width} numbers"))
    }

    fn position(&self, schema: &mut Schema) -> Result<usize> {
        let mut arrays = (0..schema.fields.len()).filter(|&at| schema.fields[at].dtype.is_some());
        match (&self.field, arrays.next(), arrays.next()) {
            (Some(name), ..) => schema.require(name),
            (None, Some(only), None) => Ok(only),
            _ => Err(Error::Argument(format!("say with field= which of {schema} to change"))),
        }
    }
}

impl Behaviour for Standardize {
    const TAKES_STATISTICS: bool = true;

    fn check(&self) -> Result<()> {
        let (mean, std) = (self.mean.as_slice(), self.std.as_slice());
        ensure(!mean.is_empty() && mean.iter().all(|mean| mean.is_finite()), || {
            format!("mean must be one or more finite numbers, not {mean:?}")
        })?;
        ensure(!std.is_empty() && std.iter().all(|&std| std.is_finite() && std > 0.0), || {
            format!("std must be one or more numbers above 0, not {std:?}")
        })
    }

    fn bind(&self, schema: &mut Schema, _: Place) -> Result<Binding> {
        let field = self.position(schema)?;
        let mut output = schema.fields[field].clone();
        ensure(output.kind != Kind::Volume, || "for a volume, use NormalizeIntensity".into())?;
        ensure(output.dtype.is_some() || output.kind == Kind::Unknown, || {
            format!("it needs numbers, but {:?} is {}", output.name, output.type_name())
        })?;
        let width = output.shape.as_ref().and_then(|shape| *shape.last().unwrap_or(&Some(1)));
        if let Some(problem) = width.and_then(|width| self.misfit(width)) {
            return Err(Error::Argument(problem));
        }
        output.dtype = Some(DType::F32);
        output.depth = Depth::Converted;
        output.kind = if output.shape.is_some() { Kind::Array } else { Kind::Unknown };
        Ok(Binding::Field { field, output, kernel: Box::new(self.clone()) })
    }
}

impl Kernel for Standardize {
    fn run(&self, input: View<'_>, _: &mut Context, output: &mut dyn Sink) -> Result<(), Fault> {
        let View::Array(input) = input else { return Err(Fault::fatal("the field is no array")) };
        if let Some(problem) = self.misfit(*input.shape.last().unwrap_or(&1)) {
            return Err(Fault::bad_data(problem));
        }
        let output = output.claim(DType::F32, input.shape)?;
        if output.is_empty() {
            return Ok(());
        }
        let mut moments =
            self.mean.as_slice().iter().cycle().zip(self.std.as_slice().iter().cycle());
        let mut wide = [0f64; CHUNK];
        let chunks = input.bytes.chunks(CHUNK * input.dtype.size());
        for (from, to) in chunks.zip(cast_slice_mut::<u8, f32>(output).chunks_mut(CHUNK)) {
            convert(input.dtype, from, DType::F64, cast_slice_mut(&mut wide[..to.len()]))?;
            for ((to, value), (mean, std)) in to.iter_mut().zip(&wide).zip(&mut moments) {
                *to = ((value - mean) / std) as f32;
            }
        }
        Ok(())
    }
}
