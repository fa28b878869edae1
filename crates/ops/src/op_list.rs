//! Ops as the parameter of another op.

use std::sync::Arc;

use feedline_core::{Op, Step};
use feedline_op_kit::impl_json_schema;
use serde::{Serialize, Serializer};
use serde_json::{Value as Json, json};

/// The ops inside `RandomApply` or `RandomChoice`. A callable among them is rejected by `map`.
#[derive(Clone, Debug)]
pub struct OpList(Vec<Step>);

impl OpList {
    pub(crate) fn ops(&self) -> impl Iterator<Item = &Arc<dyn Op>> {
        self.0.iter().filter_map(|step| if let Step::Op(op) = step { Some(op) } else { None })
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    fn specs(&self) -> Json {
        self.ops().map(|op| json!({"op": op.name(), "params": op.params()})).collect()
    }
}

impl<T: IntoIterator<Item = Step>> From<T> for OpList {
    fn from(steps: T) -> Self {
        Self(steps.into_iter().collect())
    }
}

impl PartialEq for OpList {
    fn eq(&self, other: &Self) -> bool {
        self.specs() == other.specs()
    }
}

impl Serialize for OpList {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.specs().serialize(to)
    }
}

impl_json_schema!(OpList, {"type": "array", "items": {"type": "object", "title": "Op"}});
