//! Registry entries: how an op is rebuilt from JSON, and described to the Python generator.

use feedline_core::{Error, Op, Result, Step};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};

use crate::define::{Behaviour, Declared};

/// Lists a crate's built-in ops, one to a line, in the order of the reference.
///
/// It generates `OPS`, their registry entries, and the module `public`, which exports each op and
/// has the items that follow the list.
#[macro_export]
macro_rules! builtin_ops {
    ([$($module:ident::$op:ident $(.$option:ident())?,)*] $($export:item)*) => {
        /// The registry entries of this crate's ops.
        pub const OPS: &[$crate::Entry] = &[$($crate::Entry::of::<$module::$op>()$(.$option())?),*];

        /// The ops and their parameter types, as `feedline::ops` exports them.
        pub mod public {
            $(pub use super::$module::$op;)*
            $($export)*
        }
    };
}

/// A built-in op in the registry.
pub struct Entry {
    /// The op's name.
    pub name: &'static str,
    /// Builds and checks the op. Optional parameters may be left out.
    pub make: fn(Map<String, Json>) -> Result<Step>,
    /// The op's name, JSON schema and defaults, and whether it is random.
    pub describe: fn() -> Json,
    /// Whether it is an image op that also accepts a list as its `field`.
    pub takes_field_lists: bool,
}

impl Entry {
    /// The entry of an op that was declared with `define_op!`.
    pub const fn of<T: Op + Behaviour + Declared + DeserializeOwned + JsonSchema + 'static>() -> Self
    {
        Self {
            name: T::NAME,
            takes_field_lists: false,
            make: |given| {
                let mut params = T::defaults();
                params.extend(given);
                let op: T = parse_params(T::NAME, Json::Object(params))?;
                Op::check(&op)?;
                Ok(op.into())
            },
            describe: || {
                let settings = SchemaSettings::default().with(|s| s.inline_subschemas = true);
                json!({
                    "name": T::NAME,
                    "random": T::RANDOM,
                    "takes_statistics": T::TAKES_STATISTICS,
                    "schema": settings.into_generator().into_root_schema_for::<T>(),
                    "defaults": T::defaults(),
                })
            },
        }
    }

    /// Sets [`Self::takes_field_lists`].
    #[must_use]
    pub const fn with_field_lists(self) -> Self {
        Self { takes_field_lists: true, ..self }
    }
}

/// Deserialises the parameters of the op called `name`.
pub(crate) fn parse_params<T: DeserializeOwned>(name: &str, params: Json) -> Result<T> {
    serde_path_to_error::deserialize(params)
        .map_err(|error| Error::Argument(in_plain_words(&error)).about(name))
}

/// Python users should not have to know Rust's type names.
fn in_plain_words(error: &impl ToString) -> String {
    let words = [
        ("expected u8", "expected an integer from 0 to 255"),
        ("expected u32", "expected an integer that is not negative"),
        ("expected u64", "expected an integer that is not negative"),
        ("expected f64", "expected a finite number"),
        ("unknown variant", "unknown value"),
    ];
    words.iter().fold(error.to_string(), |message, (rust, plain)| message.replace(rust, plain))
}
