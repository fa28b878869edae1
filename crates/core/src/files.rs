//! Files that a source's rows name.

use std::fmt;
use std::sync::Arc;

use crate::{Buffer, Fault};

/// Reads whole files by path or URL, with the folder and the credentials of a source.
pub trait Files: Send + Sync {
    /// The file at `path`. If that is relative, it starts from `root`, or else from the source.
    fn read(&self, root: Option<&str>, path: &str) -> Result<Buffer, Fault>;
}

/// A source's [`Files`], which its schema takes to the ops. It is no part of what a schema says.
#[derive(Clone, Default)]
pub struct Home(pub Option<Arc<dyn Files>>);

impl PartialEq for Home {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Home {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
