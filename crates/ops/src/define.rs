//! The macro that declares an op, and the traits behind it.

use feedline_core::{Binding, Error, Place, Result, Schema};

/// What an op does. `define_op!` supplies the rest of [`feedline_core::Op`].
pub trait Behaviour {
    /// Whether the op draws random numbers.
    const RANDOM: bool = false;
    /// Raise it with any change of the op's results, or caches will go on serving the old ones.
    const VERSION: u32 = 1;
    /// Whether it reads other files than the source's.
    const READS_FILES: bool = false;
    /// Whether Python may give a dataset's statistics in place of its `mean` and `std`.
    const TAKES_STATISTICS: bool = false;

    /// Checks the parameters alone.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Finds the op's field and makes its kernel.
    fn bind(&self, schema: &mut Schema, place: Place) -> Result<Binding>;
}

/// What `define_op!` knows of an op's declaration.
pub trait Declared {
    const NAME: &'static str;

    /// The optional parameters, with their defaults.
    fn defaults() -> serde_json::Map<String, serde_json::Value>;
}

/// An argument error unless `holds`.
pub fn ensure(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Argument(problem())) }
}

/// Declares an op: required parameters in parentheses, then optional ones with their defaults.
///
/// It gives the struct, `new` for the required parameters and a setter for each optional one.
/// The doc comments are written for Python users too, since they become the docstrings.
macro_rules! define_op {
    (
        $(#[doc = $doc:literal])*
        $name:ident($($(#[doc = $required_doc:literal])* $required:ident: $required_type:ty),* $(,)?) {
            $($(#[doc = $optional_doc:literal])* $optional:ident: $optional_type:ty = $default:expr,)*
        }
    ) => {
        $(#[doc = $doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[doc = $required_doc])* $required: $required_type,)*
            $($(#[doc = $optional_doc])* $optional: $optional_type,)*
        }

        #[allow(clippy::new_without_default, reason = "only some ops have no required parameter")]
        impl $name {
            /// The op, with the default for every optional parameter.
            pub fn new($($required: impl Into<$required_type>),*) -> Self {
                Self { $($required: $required.into(),)* $($optional: $default,)* }
            }

            $(
                $(#[doc = $optional_doc])*
                #[must_use]
                pub fn $optional(mut self, value: impl Into<$optional_type>) -> Self {
                    self.$optional = value.into();
                    self
                }
            )*
        }

        impl $crate::define::Declared for $name {
            const NAME: &'static str = stringify!($name);

            fn defaults() -> serde_json::Map<String, serde_json::Value> {
                serde_json::Map::from_iter([$({
                    let default: $optional_type = $default;
                    (stringify!($optional).to_owned(), serde_json::json!(default))
                }),*])
            }
        }

        impl feedline_core::Op for $name {
            fn name(&self) -> &'static str {
                stringify!($name)
            }

            fn params(&self) -> serde_json::Value {
                serde_json::json!(self)
            }

            fn is_random(&self) -> bool {
                <Self as $crate::define::Behaviour>::RANDOM
            }

            fn version(&self) -> u32 {
                <Self as $crate::define::Behaviour>::VERSION
            }

            fn reads_files(&self) -> bool {
                <Self as $crate::define::Behaviour>::READS_FILES
            }

            fn check(&self) -> feedline_core::Result<()> {
                $crate::define::Behaviour::check(self).map_err(|error| error.about(stringify!($name)))
            }

            fn bind(
                &self,
                schema: &mut feedline_core::Schema,
                place: feedline_core::Place,
            ) -> feedline_core::Result<feedline_core::Binding> {
                $crate::define::Behaviour::bind(self, schema, place)
            }
        }
    };
}

pub(crate) use define_op;
