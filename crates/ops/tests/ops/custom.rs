//! Ops that are defined outside Feedline.

use feedline_core::seed::Rng;
use feedline_core::{Fault, Field, Result, Step, Value, ensure};
use feedline_ops::{FieldOp, RandomApply, registry};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::run::{array, op, run};

#[derive(Debug, Serialize, Deserialize)]
struct AddNoise {
    max: u32,
}

impl FieldOp for AddNoise {
    const NAME: &'static str = "AddNoise";

    fn apply(&self, value: Value, rng: &mut Rng) -> Result<Value, Fault> {
        let number = value.as_array().and_then(|array| array.as_slice::<i64>()).unwrap()[0];
        Ok(Value::scalar(number + 1 + rng.below(self.max.into()) as i64)?)
    }

    fn check(&self) -> Result<()> {
        ensure(self.max > 0, || "max must be above 0".into())
    }
}

/// Turns a number into a pair. The variants differ in what they declare.
#[derive(Debug, Serialize, Deserialize)]
struct Pair<const DESCRIBES: bool, const USES_RNG: bool>;

impl<const DESCRIBES: bool, const USES_RNG: bool> FieldOp for Pair<DESCRIBES, USES_RNG> {
    const NAME: &'static str = if USES_RNG { "Resize" } else { "Pair" };
    const RANDOM: bool = false;

    fn apply(&self, _: Value, rng: &mut Rng) -> Result<Value, Fault> {
        let second = if USES_RNG { rng.below(9) as i64 } else { 2 };
        Ok(Value::array(&[1, second], &[2])?)
    }

    fn describe(&self, field: &mut Field) -> Result<()> {
        if DESCRIBES {
            field.shape = Some(vec![Some(2)]);
        }
        Ok(())
    }
}

fn apply(step: &Step, seed: u64) -> Result<Vec<i64>, String> {
    let fields = vec![("x", Value::scalar(0i64).unwrap())];
    run(std::slice::from_ref(step), fields, seed, true).map(|sample| array(&sample, "x").1)
}

#[test]
fn a_registered_op_is_rebuilt_from_json_inside_random_apply() {
    registry::register::<AddNoise>().unwrap();
    registry::register::<AddNoise>().unwrap();
    let original = RandomApply::new([AddNoise { max: 1000 }.on("x")]);
    let rebuilt = op("RandomApply", json!(original));
    let results = |step: &Step| (0..100).map(|seed| apply(step, seed).unwrap()[0]).collect();
    let expected: Vec<i64> = results(&original.into());
    assert_eq!(results(&rebuilt), expected);
    assert!((30..70).contains(&expected.iter().filter(|&&x| x == 0).count()));

    for (params, message) in [
        (json!({"max": 0, "field": "x"}), "AddNoise: max must be above 0"),
        (json!({"max": -1, "field": "x"}), "an integer that is not negative"),
        (json!({"max": 1}), "field must be the name of a field"),
    ] {
        let error = registry::make("AddNoise", serde_json::from_value(params).unwrap());
        assert!(error.unwrap_err().to_string().contains(message), "{message}");
    }
}

#[test]
fn a_name_is_registered_once() {
    registry::register::<Pair<true, false>>().unwrap();
    assert_eq!(apply(&op("Pair", json!({"field": "x"})), 0), Ok(vec![1, 2]));
    assert!(registry::register::<Pair<false, false>>().is_err());
    assert!(registry::register::<Pair<true, true>>().is_err());
}

#[test]
fn an_op_must_do_what_it_declares() {
    let error = |step: Step| apply(&step, 0).unwrap_err();
    assert!(error(Pair::<false, false>.on("x")).contains("FieldOp::describe"));
    assert!(error(Pair::<true, true>.on("x")).contains("RANDOM must be true"));
    assert!(error(Pair::<true, false>.on("y")).contains("there is no field \"y\""));
}
