//! Worker processes. The caller starts them; this is everything that happens afterwards.
//!
//! Each process has a thread in the parent, which takes work from the scheduler as any worker does
//! and passes it on over a socket. Arrays go through shared memory that only the parent allocates,
//! so a process may die at any moment without leaving a lock or a half-made batch behind.

#[allow(unsafe_code)]
mod link;
mod process_pool;
mod proxy;
mod queues;
mod remote;
#[allow(unsafe_code)]
mod serve;
mod slots;
pub(crate) mod wire;

pub use self::queues::{QueuesPosition, Turn, WorkerQueues};
pub use self::serve::{Host, Items, Parent, Payload, Service};
pub use self::slots::WorkerProcesses;
pub use self::wire::RowOrder;
