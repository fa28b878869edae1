//! Ops as the parameter of another op.

use std::borrow::Cow;
use std::sync::Arc;

use feedline_core::{Op, Step};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value as Json, json};

use crate::registry;

/// The ops within another. A callable among them is refused when that is mapped.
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

impl<'de> Deserialize<'de> for OpList {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Spec {
            op: String,
            params: Map<String, Json>,
        }
        let specs = Vec::<Spec>::deserialize(from)
            .map_err(|_| D::Error::custom("expected a list of ops"))?;
        let steps = specs.into_iter().map(|spec| registry::make(&spec.op, spec.params));
        steps.collect::<Result<_, _>>().map(Self).map_err(D::Error::custom)
    }
}

impl JsonSchema for OpList {
    fn schema_name() -> Cow<'static, str> {
        "OpList".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "array", "items": {"type": "object", "title": "Op"}})
    }
}
