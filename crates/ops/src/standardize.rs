//! The Standardize op.

use feedline_op_kit::prelude::*;

const CHUNK: usize = 64;

define_op! {
    /// Standardizes a column, or a row of features, to float32: `(value - mean) / std`.
    ///
    /// It computes in float64, so large values such as timestamps keep their differences. NaN stays
    /// NaN.
    ///
    /// In Python: `ops.Standardize(38.5, 13.6, field="age")`
    Standardize(
        /// One number, or one per element of the last axis.
        mean: OneOrMany<f64>,
        /// One number, or one per element of the last axis.
        std: OneOrMany<f64>,
    ) {
        /// The field to transform (default: the only numeric one).
        field: Option<String> = None,
    }
}

impl Standardize {
    fn mismatch(&self, width: usize) -> Option<String> {
        let lens = [&self.mean, &self.std].map(|values| values.as_slice().len());
        let len = lens.into_iter().find(|&len| len != 1 && len != width)?;
        Some(format!("it has {len} means or deviations, but the last axis has {width} numbers"))
    }
}

impl Behaviour for Standardize {
    const TAKES_STATISTICS: bool = true;

    fn check(&self) -> Result<()> {
        let mean = self.mean.as_slice();
        let std = self.std.as_slice();
        ensure(!mean.is_empty() && mean.iter().all(|mean| mean.is_finite()), || {
            format!("mean must be one or more finite numbers, not {mean:?}")
        })?;
        ensure(!std.is_empty() && std.iter().all(|&std| std.is_finite() && std > 0.0), || {
            format!("std must be one or more numbers above 0, not {std:?}")
        })
    }

    fn bind(&self, schema: &mut Schema, _: OpPosition) -> Result<Binding> {
        let field = match &self.field {
            Some(name) => schema.require(name)?,
            None => only_array(schema)?,
        };
        let mut output = schema.fields[field].clone();
        ensure(output.kind != Kind::Volume, || "for a volume, use NormalizeIntensity".into())?;
        check_type(output.dtype.is_some() || output.kind == Kind::Unknown, &output, "numbers", "")?;
        let width = output.shape.as_ref().and_then(|shape| *shape.last().unwrap_or(&Some(1)));
        if let Some(problem) = width.and_then(|width| self.mismatch(width)) {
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
        let input = expect_array(input)?;
        if let Some(problem) = self.mismatch(*input.shape.last().unwrap_or(&1)) {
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
