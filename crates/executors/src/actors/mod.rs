//! Samples that are loaded on other machines, by actors that the caller starts and speaks to.
//!
//! The plan stays with the loader. An actor is sent indices and seeds, and answers with samples
//! that lack only their last, widening transforms. A local thread runs those into the batch.

mod autoscaler;
mod coordinator;
mod membership;
mod server;
mod wire;

pub use feedline_scheduler::dispatcher::{Id, MAX_REQUESTS_IN_FLIGHT};

pub use self::coordinator::Dispatch;
pub use self::membership::{Command, Whereabouts};
pub use self::server::Server;
