//! The places of a loader's worker processes, and which of them the caller has to fill.

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use feedline_core::lock;
use feedline_dataset::Dataset;
use feedline_engine::workers::{
    Executor, Heartbeat, News, Placement, ProcessPool, Settings, StartProcesses,
};
use feedline_sys::Arena;
use feedline_sys::process::Process;
use feedline_telemetry::ProcessStats;

use super::{Proxy, Remote};

/// One generation of worker processes.
pub struct WorkerProcesses {
    arena: Arc<Arena>,
    state: Mutex<State>,
    changed: Condvar,
    process: u32,
}

struct State {
    /// `None` for a vacancy.
    slots: Vec<Option<ProcessSlot>>,
    deaths: u64,
    dismissed: bool,
}

struct ProcessSlot {
    id: Option<i32>,
    socket: UnixStream,
    /// Until its thread has taken it.
    arrival: Option<(UnixStream, Option<Process>)>,
}

impl WorkerProcesses {
    /// What a loader's options need in order to use worker processes.
    pub const START: StartProcesses = |workers, arena| Self::new(workers, arena);

    /// The pool that `START` has made.
    pub fn of(pool: &Arc<dyn ProcessPool>) -> Option<Arc<Self>> {
        (pool.clone() as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()
    }

    pub(crate) fn new(workers: usize, arena: Arc<Arena>) -> Arc<Self> {
        let slots = (0..workers).map(|_| None).collect();
        let state = Mutex::new(State { slots, deaths: 0, dismissed: false });
        Arc::new(Self { arena, state, changed: Condvar::new(), process: std::process::id() })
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

    /// Waits for the worker `number`, unless the fleet is dismissed first.
    /// It has no process if the worker that was to fork it died first.
    pub(super) fn wait_for(&self, number: usize) -> Option<(UnixStream, Option<Process>)> {
        let is_due = |state: &mut State| !state.dismissed && state.slots[number].is_none();
        let state = self.changed.wait_while(lock(&self.state), is_due);
        let slot = |state: &mut State| state.slots[number].as_mut()?.arrival.take();
        let (mut socket, mut process) = slot(&mut state.unwrap_or_else(PoisonError::into_inner))?;
        let mut bytes = [0; 4];
        if process.is_none() && socket.read_exact(&mut bytes).is_ok() {
            let id = i32::from_ne_bytes(bytes);
            process = Some(Process::new(id));
            lock(&self.state).slots[number].iter_mut().for_each(|slot| slot.id = Some(id));
        }
        Some((socket, process))
    }

    pub(super) fn vacate(&self, number: usize, has_died: bool) {
        let mut state = lock(&self.state);
        state.slots[number] = None;
        state.deaths += u64::from(has_died);
    }
}

impl ProcessPool for WorkerProcesses {
    fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    fn vacancies(&self) -> Vec<usize> {
        let state = lock(&self.state);
        let is_vacant = |&number: &usize| !state.dismissed && state.slots[number].is_none();
        (0..state.slots.len()).filter(is_vacant).collect()
    }

    fn successor(&self) -> Arc<dyn ProcessPool> {
        let workers = self.len();
        let deaths = lock(&self.state).deaths;
        let next = Self::new(workers, self.arena.clone());
        lock(&next.state).deaths = deaths;
        next
    }

    fn dismiss(&self) {
        if self.process != std::process::id() {
            return;
        }
        let mut state = lock(&self.state);
        state.dismissed = true;
        for slot in state.slots.iter_mut().filter_map(Option::take) {
            let _ = slot.socket.shutdown(Shutdown::Write);
        }
        self.changed.notify_all();
    }

    fn stats(&self) -> ProcessStats {
        let state = lock(&self.state);
        let pids = state.slots.iter().flatten().filter_map(|slot| Some(slot.id? as u32)).collect();
        ProcessStats { pids, deaths: state.deaths, shared_bytes: self.arena.bytes() }
    }

    fn executor(
        self: Arc<Self>,
        number: usize,
        dataset: &Dataset,
        settings: &Settings,
        heartbeat: Arc<Heartbeat>,
        tell: Box<dyn Fn(News) + Send>,
    ) -> Box<dyn Executor> {
        let proxy = Proxy::new(self, number, settings.timeout, tell);
        let collates = settings.placement == Placement::CollatingProcess;
        Box::new(Remote::new(proxy, dataset.clone(), heartbeat, collates))
    }
}
