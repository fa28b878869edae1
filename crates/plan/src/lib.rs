//! Which sample goes to which rank at which step. No I/O and no threads.

mod backlog;
mod balance;
mod blocks;
mod buckets;
mod cursor;
mod epoch;
mod goodput;
mod lanes;
mod order;
mod packing;
mod permutation;
mod plan;
mod spread;
mod state;
mod weights;

pub use backlog::Backlog;
pub use balance::{Classes, Groups};
pub use blocks::{Dealing, Layout};
pub use buckets::{LengthBuckets, Steps};
pub use cursor::Cursor;
pub use epoch::{Epoch, Planned, Window};
pub use goodput::Goodput;
pub use order::Order;
pub use packing::{PackedRows, Piece, SequenceMethod};
pub use permutation::Permutation;
pub use plan::{Last, Plan};
pub use state::{Listing, Resumed, SavedOrder, State};
pub use weights::Weights;
