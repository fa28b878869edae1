//! A loader's side of its actors: the engine's coordinator, speaking in encoded messages.

use std::sync::Arc;

use feedline_core::SharedBytes;
use feedline_engine::workers::{Coordinator, Shared};
use feedline_scheduler::cluster::{Command, Id};

use super::wire::{Request, read_reply};

/// It may be used from any thread, and does not keep the loader open.
pub struct Dispatch(Coordinator);

impl Dispatch {
    /// `None` unless the loader that has `workers` may have actors.
    pub fn of(workers: &Arc<Shared>) -> Option<Self> {
        Coordinator::of(workers).map(Self)
    }

    /// Waits until there is something to do. Returns `None` once the loader is closed.
    pub fn commands(&self) -> Option<Vec<Command>> {
        self.0.commands(|rows, pin_policy| {
            postcard::to_stdvec(&Request { rows, pin_policy }).expect("it is plain numbers")
        })
    }

    /// The actor has answered the request with this `number`.
    pub fn answer(&self, id: Id, number: u64, bytes: &SharedBytes) {
        match read_reply(bytes) {
            Ok(reply) => self.0.answer(id, number, reply, (**bytes).as_ref().len()),
            Err(error) => self.0.lose(id, format!("could not be understood ({error})")),
        }
    }
}

impl std::ops::Deref for Dispatch {
    type Target = Coordinator;

    fn deref(&self) -> &Coordinator {
        &self.0
    }
}
