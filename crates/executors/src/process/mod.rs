//! Worker processes. The caller starts them; this is everything that happens afterwards.
//!
//! Each process has a thread in the parent, which takes work from the scheduler as any worker does
//! and passes it on over a socket. Arrays go through shared memory that only the parent allocates,
//! so a process may die at any moment without leaving a lock or a half-made batch behind.

mod link;
mod process_pool;
mod proxy;
mod queues;
mod remote;
mod serve;
mod wire;

pub(crate) use self::link::interned;
pub use self::process_pool::WorkerProcesses;
pub(crate) use self::proxy::Proxy;
pub use self::queues::{QueuesPosition, Turn, WorkerQueues};
pub(crate) use self::remote::Remote;
pub use self::serve::{Host, Items, Parent, Payload, Service};
pub use self::wire::RowOrder;
pub(crate) use self::wire::{Cell, Data, Plain, Span};
