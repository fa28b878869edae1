//! The macro that declares an op, and the traits behind it.

use std::fmt::Display;

use feedline_core::{Binding, OpPosition, Result, Schema, ensure};

/// What an op does. `define_op!` supplies the rest of [`feedline_core::Op`].
pub trait Behaviour {
    /// Whether the op can use random numbers.
    const RANDOM: bool = false;
    /// Increase it whenever the op's output changes, or caches will keep serving old results.
    const VERSION: u32 = 1;
    /// Whether Python may give a dataset's statistics in place of its `mean` and `std`.
    const TAKES_STATISTICS: bool = false;
    /// Whether it mainly makes a sample larger, and so is best run after a transfer.
    const WIDENS: bool = false;

    /// Whether it uses random numbers with its current parameters.
    fn uses_rng(&self) -> bool {
        Self::RANDOM
    }

    /// Its version, for an op whose results depend on more than its parameters.
    fn output_version(&self) -> u32 {
        Self::VERSION
    }

    /// Whether it reads files other than the source's.
    fn opens_files(&self) -> bool {
        false
    }

    /// See [`feedline_core::Op::fuses_until`].
    fn fuses_until(&self) -> Option<&'static str> {
        None
    }

    /// Whether it works on whole batches.
    fn needs_batches(&self) -> bool {
        false
    }

    /// See [`feedline_core::Op::random_moves`].
    fn random_moves(&self, _is_gated: bool) -> Vec<(&'static str, Option<String>)> {
        Vec::new()
    }

    /// Checks the parameters alone.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Finds the op's field in `schema`, and builds its kernel.
    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding>;
}

/// What `define_op!` knows of an op's declaration.
pub trait Declared {
    /// The op's name.
    const NAME: &'static str;

    /// The optional parameters, with their defaults.
    fn defaults() -> serde_json::Map<String, serde_json::Value>;
}

/// An argument error unless `min <= value <= max`.
pub fn check_between<T: PartialOrd + Display>(name: &str, value: T, min: T, max: T) -> Result<()> {
    ensure(min <= value && value <= max, || {
        format!("{name} must be from {min} to {max}, not {value}")
    })
}

/// An argument error unless `p` is from 0 to 1.
pub fn check_probability(name: &str, p: f64) -> Result<()> {
    check_between(name, p, 0.0, 1.0)
}

/// An argument error unless `min <= low <= high <= max`.
pub fn check_range(name: &str, (low, high): (f64, f64), min: f64, max: f64) -> Result<()> {
    let problem = || format!("{name} must be (low, high) with {min} <= low <= high <= {max}");
    ensure(min <= low && low <= high && high <= max, || {
        format!("{}, not {:?}", problem(), (low, high))
    })
}

/// Declares an op: required parameters in parentheses, then optional ones with their defaults.
///
/// It generates the struct, `new` for the required parameters and a setter for each optional one.
/// Floats must be finite, so use an `Option` for an open bound.
///
/// The doc comments are written for Python users too, since they become the docstrings. They end
/// with a paragraph "In Python: `ops.Name(...)`", which the generator runs as a test.
///
/// Cache keys include the serialised parameters. So a parameter that is added to an existing op
/// needs `#[serde(skip_serializing_if = ...)]` for its default.
#[macro_export]
macro_rules! define_op {
    (
        $(#[doc = $doc:literal])*
        $name:ident($($(#[$required_doc:meta])* $required:ident: $required_type:ty),* $(,)?) {
            $(
                $(#[doc = $optional_doc:literal])* $(#[serde $serde:tt])?
                $optional:ident: $optional_type:ty = $default:expr,
            )*
        }
    ) => {
        $(#[doc = $doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$required_doc])* $required: $required_type,)*
            $($(#[doc = $optional_doc])* $(#[serde $serde])? $optional: $optional_type,)*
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

        impl $crate::Declared for $name {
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
                $crate::Behaviour::uses_rng(self)
            }

            fn version(&self) -> u32 {
                $crate::Behaviour::output_version(self)
            }

            fn reads_files(&self) -> bool {
                $crate::Behaviour::opens_files(self)
            }

            fn widens(&self) -> bool {
                <Self as $crate::Behaviour>::WIDENS
            }

            fn fuses_until(&self) -> Option<&'static str> {
                $crate::Behaviour::fuses_until(self)
            }

            fn is_for_batches(&self) -> bool {
                $crate::Behaviour::needs_batches(self)
            }

            fn random_moves(&self, is_conditional: bool) -> Vec<(&'static str, Option<String>)> {
                $crate::Behaviour::random_moves(self, is_conditional)
            }

            fn check(&self) -> feedline_core::Result<()> {
                $crate::Behaviour::check(self).map_err(|error| error.about(stringify!($name)))
            }

            fn bind(
                &self,
                schema: &mut feedline_core::Schema,
                position: feedline_core::OpPosition,
            ) -> feedline_core::Result<feedline_core::Binding> {
                $crate::Behaviour::bind(self, schema, position)
            }
        }
    };
}
