//! Decides which sample goes to which rank at which step, as a pure function. It has no I/O and no
//! threads.
//!
//! An epoch is one global sequence. A *position* is an offset in that sequence, and an *index*
//! identifies a sample in the dataset. Position `p` belongs to rank `p % world_size`.

#![forbid(unsafe_code)]

mod backlog;
mod balance;
mod blocks;
mod buckets;
mod cursor;
mod epoch;
mod goodput;
mod order;
mod packing;
mod partitions;
mod permutation;
mod plan;
mod prefix_sums;
mod sequence;
mod state;
mod stratified;
mod weights;

pub use backlog::Backlog;
pub use balance::{Classes, Groups};
pub use blocks::{BlockShuffleParams, Layout};
pub use buckets::{LengthBuckets, Steps};
pub use cursor::Cursor;
pub use epoch::{Epoch, Planned, ShuffleWindow};
pub use goodput::Goodput;
pub use order::Order;
pub use packing::{PackedRows, Piece, SequenceMethod};
pub use permutation::Permutation;
pub use plan::{Last, Plan};
pub use prefix_sums::prefix_sums;
pub use state::{Listing, Resumed, SavedOrder, State};
pub use weights::Weights;
