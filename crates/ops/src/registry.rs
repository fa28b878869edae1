//! Every op by name: the built-in ones, and those that other crates register.

use std::any::TypeId;
use std::sync::Mutex;

use feedline_core::{Error, Result, Step, ensure, lock};
use feedline_op_kit::{Entry, FieldOp, OneOrMany, make_custom};
use feedline_ops_image::public::Together;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value as Json, json};

use crate::op_list::OpList;

/// The built-in ops, by section of the reference.
const GROUPS: [(&str, &[Entry]); 5] = [
    ("Images", feedline_ops_image::OPS),
    ("Audio", feedline_ops_audio::OPS),
    ("Text", feedline_ops_text::OPS),
    ("Volumes", feedline_ops_volume::OPS),
    ("Any data", crate::OPS),
];

struct Custom {
    name: &'static str,
    type_id: TypeId,
    make: fn(Map<String, Json>) -> Result<Step>,
}

static CUSTOM: Mutex<Vec<Custom>> = Mutex::new(Vec::new());

fn builtin(name: &str) -> Option<&'static Entry> {
    GROUPS.iter().flat_map(|(_, entries)| *entries).find(|entry| entry.name == name)
}

/// Registers an op of your own for this process, so that [`make`] can rebuild it from JSON, also
/// inside `RandomApply` and `RandomChoice`.
///
/// It fails if another op has the same name. Registering one type twice does nothing.
pub fn register<T: FieldOp>() -> Result<()> {
    let mut custom = lock(&CUSTOM);
    let existing = custom.iter().find(|op| op.name == T::NAME).map(|op| op.type_id);
    if existing == Some(TypeId::of::<T>()) {
        return Ok(());
    }
    ensure(existing.is_none() && builtin(T::NAME).is_none(), || {
        format!("there is already an op called {:?}; choose another NAME", T::NAME)
    })?;
    custom.push(Custom { name: T::NAME, type_id: TypeId::of::<T>(), make: make_custom::<T> });
    Ok(())
}

/// Builds the op called `name` from its parameters. Optional ones may be left out.
pub fn make(name: &str, mut params: Map<String, Json>) -> Result<Step> {
    let Some(entry) = builtin(name) else {
        let make = lock(&CUSTOM).iter().find(|op| op.name == name).map(|op| op.make);
        let make =
            make.ok_or_else(|| Error::Argument(format!("there is no op called {name:?}")))?;
        return make(params);
    };
    if !entry.takes_field_lists || !params.get("field").is_some_and(Json::is_array) {
        return (entry.make)(params);
    }
    let names: Vec<String> = serde_json::from_value(params["field"].take())
        .map_err(|_| Error::Argument("field must list names".into()).about(name))?;
    Together::new((entry.make)(params)?, names).map(Step::from)
}

/// Describes every built-in op for the generator of the Python classes and the reference.
pub fn describe_all() -> Json {
    let groups = GROUPS.iter();
    groups.flat_map(|(group, entries)| entries.iter().map(|entry| describe(group, entry))).collect()
}

fn describe(group: &str, entry: &Entry) -> Json {
    let mut op = (entry.describe)();
    op["group"] = group.into();
    if entry.takes_field_lists {
        let field = &mut op["schema"]["properties"]["field"];
        let single = field["description"].as_str().unwrap_or_default();
        let description = format!("{single} Fields in a list share their random parameters.");
        let names = OneOrMany::<String>::json_schema(&mut SchemaGenerator::default());
        *field = json!({"anyOf": [names, {"type": "null"}], "description": description});
    }
    op
}

// It is here because it looks ops up, while the registry lists the ops that contain it.
impl<'de> Deserialize<'de> for OpList {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Spec {
            op: String,
            params: Map<String, Json>,
        }
        let specs = Vec::<Spec>::deserialize(from)
            .map_err(|_| D::Error::custom("expected a list of ops"))?;
        let steps = specs.into_iter().map(|spec| make(&spec.op, spec.params));
        steps.collect::<Result<Vec<_>>>().map(Self::from).map_err(D::Error::custom)
    }
}
