//! Worker processes. The caller starts them; this is everything that happens afterwards.
//!
//! Each process has a thread in the parent, which takes work from the scheduler as any worker does
//! and passes it on over a socket. Arrays go through shared memory that only the parent allocates,
//! so a process may die at any moment without leaving a lock or a half-made batch behind.

mod arena;
mod child;
mod fleet;
mod lanes;
mod link;
mod mapping;
mod orphan;
mod proxy;
mod remote;
mod serve;
mod wire;

pub use self::arena::Arena;
pub use self::fleet::Fleet;
pub use self::lanes::{Lanes, LanesPosition, Turn};
pub(crate) use self::link::interned;
pub use self::orphan::watch as watch_parent;
pub(crate) use self::proxy::{News, Proxy};
pub(crate) use self::remote::Remote;
pub use self::serve::{Host, Items, Parcel, Parent, Service};
pub(crate) use self::wire::{Cell, Data, Plain, Span};
pub use self::wire::{Encoded, RowOrder};
