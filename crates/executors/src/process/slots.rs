//! The slots of a loader's worker processes, and which of them the caller must fill.

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use feedline_core::{SeekIndexes, lock};
use feedline_engine::workers::{ProcessPool, StartProcesses};
use feedline_sys::Arena;
use feedline_sys::process::Process;

/// One generation of worker processes.
pub struct WorkerProcesses {
    pub(super) arena: Arc<Arena>,
    pub(super) seek_indexes: Arc<SeekIndexes>,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
    pub(super) process: u32,
}

pub(super) struct State {
    /// `None` for a vacancy.
    pub(super) slots: Vec<Option<ProcessSlot>>,
    pub(super) deaths: u64,
    pub(super) dismissed: bool,
}

pub(super) struct ProcessSlot {
    pub(super) id: Option<i32>,
    pub(super) socket: UnixStream,
    /// Until its thread has taken it.
    arrival: Option<(UnixStream, Option<Process>)>,
}

impl WorkerProcesses {
    /// What a loader's options need in order to use worker processes.
    pub const START: StartProcesses =
        |workers, arena| Self::new(workers, arena, SeekIndexes::shared().into());

    /// The pool that `START` has created.
    pub fn of(pool: &Arc<dyn ProcessPool>) -> Option<Arc<Self>> {
        (pool.clone() as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()
    }

    pub(crate) fn new(
        workers: usize,
        arena: Arc<Arena>,
        seek_indexes: Arc<SeekIndexes>,
    ) -> Arc<Self> {
        let slots = (0..workers).map(|_| None).collect();
        let state = Mutex::new(State { slots, deaths: 0, dismissed: false });
        Arc::new(Self {
            arena,
            seek_indexes,
            state,
            changed: Condvar::new(),
            process: std::process::id(),
        })
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.state).slots.len()
    }

    /// Fills a vacancy with the process `id`, which serves the other end of `socket`.
    ///
    /// If another worker is to fork it, the id comes later, as the socket's first four bytes.
    pub fn fill(&self, number: usize, socket: UnixStream, id: Option<i32>) -> std::io::Result<()> {
        let mut state = lock(&self.state);
        if state.dismissed || state.slots[number].is_some() {
            return socket.shutdown(Shutdown::Write);
        }
        let arrival = Some((socket.try_clone()?, id.map(Process::new)));
        state.slots[number] = Some(ProcessSlot { id, socket, arrival });
        self.changed.notify_all();
        Ok(())
    }

    pub(super) fn is_dismissed(&self) -> bool {
        lock(&self.state).dismissed
    }

    /// Waits for the worker `number`, unless the pool is dismissed first. It has no process if the
    /// worker that was to fork it died first.
    pub(super) fn wait_for(&self, number: usize) -> Option<(UnixStream, Option<Process>)> {
        let is_due = |state: &mut State| !state.dismissed && state.slots[number].is_none();
        let state = self.changed.wait_while(lock(&self.state), is_due);
        let slot = |state: &mut State| state.slots[number].as_mut()?.arrival.take();
        let (mut socket, mut process) = slot(&mut state.unwrap_or_else(PoisonError::into_inner))?;
        let mut bytes = [0; 4];
        if process.is_none() && socket.read_exact(&mut bytes).is_ok() {
            let id = i32::from_ne_bytes(bytes);
            process = Some(Process::new(id));
            if let Some(slot) = &mut lock(&self.state).slots[number] {
                slot.id = Some(id);
            }
        }
        Some((socket, process))
    }

    pub(super) fn vacate(&self, number: usize, has_died: bool) {
        let mut state = lock(&self.state);
        state.slots[number] = None;
        state.deaths += u64::from(has_died);
    }
}
