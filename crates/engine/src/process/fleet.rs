//! The places of a loader's worker processes, and which of them the caller has to fill.

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::Arena;
use super::child::Process;
use crate::{ProcessStats, lock};

/// One generation of worker processes.
pub struct Fleet {
    arena: Arc<Arena>,
    state: Mutex<State>,
    changed: Condvar,
    process: u32,
}

struct State {
    /// `None` for a vacancy.
    berths: Vec<Option<Berth>>,
    deaths: u64,
    dismissed: bool,
}

struct Berth {
    id: Option<i32>,
    socket: UnixStream,
    /// Until its thread has taken it.
    arrival: Option<(UnixStream, Option<Process>)>,
}

impl Fleet {
    pub(crate) fn new(workers: usize, arena: Arc<Arena>) -> Arc<Self> {
        let berths = (0..workers).map(|_| None).collect();
        let state = Mutex::new(State { berths, deaths: 0, dismissed: false });
        Arc::new(Self { arena, state, changed: Condvar::new(), process: std::process::id() })
    }

    /// Empty places for the next generation, over the same memory.
    pub(crate) fn successor(&self) -> Arc<Self> {
        let (workers, deaths) = (self.len(), lock(&self.state).deaths);
        let next = Self::new(workers, self.arena.clone());
        lock(&next.state).deaths = deaths;
        next
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.state).berths.len()
    }

    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    /// The numbers of the workers that have to be started.
    pub fn vacancies(&self) -> Vec<usize> {
        let state = lock(&self.state);
        let is_vacant = |&number: &usize| !state.dismissed && state.berths[number].is_none();
        (0..state.berths.len()).filter(is_vacant).collect()
    }

    /// Fills a vacancy with the process `id`, which serves the other end of `socket`.
    ///
    /// If another worker is to fork it, the id comes later, as the socket's first four bytes.
    pub fn fill(&self, number: usize, socket: UnixStream, id: Option<i32>) -> std::io::Result<()> {
        let mut state = lock(&self.state);
        if state.dismissed || state.berths[number].is_some() {
            return socket.shutdown(Shutdown::Write);
        }
        let arrival = Some((socket.try_clone()?, id.map(Process::new)));
        state.berths[number] = Some(Berth { id, socket, arrival });
        self.changed.notify_all();
        Ok(())
    }

    /// Tells every worker to exit, without waiting. None is replaced afterwards.
    pub fn dismiss(&self) {
        if self.process != std::process::id() {
            return;
        }
        let mut state = lock(&self.state);
        state.dismissed = true;
        for berth in state.berths.iter_mut().filter_map(Option::take) {
            let _ = berth.socket.shutdown(Shutdown::Write);
        }
        self.changed.notify_all();
    }

    pub(super) fn is_dismissed(&self) -> bool {
        lock(&self.state).dismissed
    }

    /// Waits for the worker `number`, unless the fleet is dismissed first.
    /// It has no process if the worker that was to fork it died first.
    pub(super) fn wait_for(&self, number: usize) -> Option<(UnixStream, Option<Process>)> {
        let is_due = |state: &mut State| !state.dismissed && state.berths[number].is_none();
        let state = self.changed.wait_while(lock(&self.state), is_due);
        let berth = |state: &mut State| state.berths[number].as_mut()?.arrival.take();
        let (mut socket, mut process) = berth(&mut state.unwrap_or_else(PoisonError::into_inner))?;
        let mut bytes = [0; 4];
        if process.is_none() && socket.read_exact(&mut bytes).is_ok() {
            let id = i32::from_ne_bytes(bytes);
            process = Some(Process::new(id));
            lock(&self.state).berths[number].iter_mut().for_each(|berth| berth.id = Some(id));
        }
        Some((socket, process))
    }

    pub(super) fn vacate(&self, number: usize, has_died: bool) {
        let mut state = lock(&self.state);
        state.berths[number] = None;
        state.deaths += u64::from(has_died);
    }

    pub(crate) fn stats(&self) -> ProcessStats {
        let state = lock(&self.state);
        let pids =
            state.berths.iter().flatten().filter_map(|berth| Some(berth.id? as u32)).collect();
        ProcessStats { pids, deaths: state.deaths, shared_bytes: self.arena.bytes() }
    }
}
