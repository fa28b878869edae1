//! Which sample goes to which rank at which step. No I/O, no threads, no memory per sample.

mod cursor;
mod permutation;
mod plan;
mod state;

pub use cursor::Cursor;
pub use permutation::Permutation;
pub use plan::{Epoch, Last, Plan, Planned};
pub use state::State;
