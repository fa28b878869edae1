//! The trait for ops that are defined outside Feedline.

use std::fmt::Debug;
use std::sync::Arc;

use feedline_core::seed::Rng;
use feedline_core::{
    Binding, Context, Depth, Error, Fault, Field, Fields, JointKernel, Kind, Op, OpPosition,
    Result, Schema, Step, Value, ensure,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use crate::entry::parse_params;
use crate::fields::take_loaded;

/// A native op of your own that transforms one field. The implementing struct is its parameters.
///
/// Unlike a `step_fn`, it keeps the dataset's schema known, and it can be nested in `RandomApply`
/// and `RandomChoice`. It sees only its field, so it does not move an image's boxes or masks.
///
/// ```
/// # use feedline_core::{Array, Fault, Step, Value, seed::Rng};
/// # use feedline_op_kit::FieldOp;
/// #[derive(Debug, serde::Serialize, serde::Deserialize)]
/// struct RandomGain {
///     max: f64,
/// }
///
/// impl FieldOp for RandomGain {
///     const NAME: &'static str = "RandomGain";
///
///     fn apply(&self, value: Value, rng: &mut Rng) -> Result<Value, Fault> {
///         let array = value.as_array().ok_or_else(|| Fault::bad_data("it has no audio"))?;
///         let input: &[f32] = array.as_slice().ok_or_else(|| Fault::fatal("it needs float32"))?;
///         let gain = rng.uniform(1.0, self.max) as f32;
///         let output = input.iter().map(|sample| sample * gain).collect();
///         Ok(Value::Array(Array::from_vec::<f32>(output, array.shape())?))
///     }
/// }
///
/// let step: Step = RandomGain { max: 2.0 }.on("audio");
/// ```
pub trait FieldOp: Debug + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The name in reports, errors and the registry.
    const NAME: &'static str;
    /// Whether it uses the RNG. Set it to false so that its results can be cached.
    const RANDOM: bool = true;
    /// Increase it whenever the op's output changes, or caches will keep serving old results.
    const VERSION: u32 = 1;

    /// Transforms the field of one sample. The result must depend only on `self`, `value` and `rng`.
    ///
    /// Return [`Fault::bad_data`] for a bad sample, and [`Fault::fatal`] for any other error.
    fn apply(&self, value: Value, rng: &mut Rng) -> Result<Value, Fault>;

    /// Checks the parameters.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Checks the description of the input field, and changes it into that of the output.
    ///
    /// By default the op accepts any field, and must keep its type and its fixed dimensions.
    fn describe(&self, _field: &mut Field) -> Result<()> {
        Ok(())
    }

    /// The op on the field called `field`, to pass to `Dataset::map`.
    fn on(self, field: &str) -> Step {
        OnField { op: Arc::new(self), field: field.into() }.into()
    }
}

/// Rebuilds and checks a [`FieldOp`] from its JSON: its own parameters, and `field`.
pub fn make_custom<T: FieldOp>(mut params: Map<String, Json>) -> Result<Step> {
    let Some(Json::String(field)) = params.remove("field") else {
        return Err(Error::Argument("field must be the name of a field".into()).about(T::NAME));
    };
    // A unit struct deserialises only from null.
    let unit = params.is_empty().then(|| T::deserialize(Json::Null).ok()).flatten();
    let op = unit.map_or_else(|| parse_params(T::NAME, Json::Object(params)), Ok)?;
    let op = OnField { op: Arc::new(op), field };
    op.check()?;
    Ok(op.into())
}

#[derive(Debug)]
struct OnField<T> {
    op: Arc<T>,
    field: String,
}

impl<T: FieldOp> OnField<T> {
    /// The parameters without `field`, if they serialise as a struct does.
    fn own_params(&self) -> Option<Map<String, Json>> {
        match serde_json::to_value(&*self.op).ok()? {
            Json::Object(params) => Some(params),
            Json::Null => Some(Map::new()),
            _ => None,
        }
    }
}

impl<T: FieldOp> Op for OnField<T> {
    fn name(&self) -> &'static str {
        T::NAME
    }

    fn params(&self) -> Json {
        let mut params = self.own_params().unwrap_or_default();
        params.insert("field".into(), self.field.clone().into());
        params.into()
    }

    fn is_random(&self) -> bool {
        T::RANDOM
    }

    fn version(&self) -> u32 {
        T::VERSION
    }

    fn reads_files(&self) -> bool {
        false
    }

    fn is_for_batches(&self) -> bool {
        false
    }

    fn widens(&self) -> bool {
        false
    }

    fn random_moves(&self, _: bool) -> Vec<(&'static str, Option<String>)> {
        Vec::new()
    }

    fn check(&self) -> Result<()> {
        // Otherwise two different ops could have the same cache key.
        let is_struct = self.own_params().is_some_and(|params| !params.contains_key("field"));
        ensure(is_struct, || {
            "its parameters must be named, and none may be called \"field\"".into()
        })
        .and_then(|()| self.op.check())
        .map_err(|error| error.about(T::NAME))
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let field = schema.require(&self.field)?;
        self.op.describe(&mut schema.fields[field])?;
        let output = schema.fields[field].clone();
        Ok(Binding::Joint(Box::new(Kernel { op: self.op.clone(), position, field, output })))
    }
}

struct Kernel<T> {
    op: Arc<T>,
    position: OpPosition,
    field: usize,
    output: Field,
}

/// Whether `value` is what `field` describes. Later ops and the batch buffers rely on that.
fn conforms(value: &Value, field: &Field) -> bool {
    match (value, field.kind) {
        (_, Kind::Unknown | Kind::Object) => true,
        (Value::Null, _) => field.nullable,
        (Value::Bytes(_), Kind::Bytes | Kind::EncodedImage) => true,
        (Value::Text(_), Kind::Text) | (Value::List(_), Kind::Frames) => true,
        (_, Kind::Bytes | Kind::EncodedImage | Kind::Text | Kind::Frames) => false,
        (Value::Array(array), _) => {
            let dtype = field.dtype.filter(|_| field.depth != Depth::OfFile);
            let has_shape = |shape: &Vec<Option<usize>>| {
                let mut sides = shape.iter().zip(array.shape());
                shape.len() == array.shape().len()
                    && sides.all(|(expected, found)| expected.is_none_or(|len| len == *found))
            };
            dtype.is_none_or(|dtype| dtype == array.dtype())
                && field.shape.as_ref().is_none_or(has_shape)
        }
        _ => false,
    }
}

impl<T: FieldOp> JointKernel for Kernel<T> {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let mut rng = cx.rng(self.position);
        let value = self.op.apply(take_loaded(fields, self.field)?, &mut rng)?;
        if !T::RANDOM && rng.bits() != cx.rng(self.position).bits() {
            return Err(Fault::fatal("it uses the RNG, so its RANDOM must be true"));
        }
        if !conforms(&value, &self.output) {
            return Err(Fault::fatal(format!(
                "it returned {}, but {:?} is {}; state the new type in FieldOp::describe",
                Field::of("", &value).type_name(),
                self.output.name,
                self.output.type_name()
            )));
        }
        fields.put(self.field, value);
        Ok(())
    }
}
