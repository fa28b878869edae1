//! Which sample goes to which rank at which step. No I/O, no threads, no memory per sample.

mod backlog;
mod cursor;
mod epoch;
mod permutation;
mod plan;
mod state;

pub use backlog::Backlog;
pub use cursor::Cursor;
pub use epoch::{Epoch, Planned};
pub use permutation::Permutation;
pub use plan::{Last, Plan};
pub use state::{Resumed, State};
