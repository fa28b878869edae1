//! Labels for measurements: the pipeline's stages, and the kind of loader.

use serde::{Deserialize, Serialize};

/// What a stage does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StageKind {
    /// Reading from the source, and waiting for it.
    Read,
    /// Looking in a cache, and adding to it.
    Cache,
    /// A native op.
    Op,
    /// User code.
    Callable,
    /// Filling and finishing batches.
    Collate,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    pub timer: usize,
    pub name: String,
    pub kind: StageKind,
    /// Whether a cache would let later epochs skip this stage.
    pub is_cacheable: bool,
}

/// The kind of loader, which decides the arguments that a recommendation may name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Front {
    /// A loader with a plan.
    #[default]
    Loader,
    /// A loader whose dataset is an iterable.
    Iterable,
    /// The drop-in DataLoader, which counts its batches itself.
    DropIn,
}
