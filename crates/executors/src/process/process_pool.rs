//! The worker processes as the engine sees them.

use std::net::Shutdown;
use std::sync::Arc;

use feedline_core::{SeekIndexes, lock};
use feedline_engine::workers::{Executor, Heartbeat, ProcessPool, Shared};
use feedline_sys::Arena;
use feedline_telemetry::ProcessStats;

use super::WorkerProcesses;
use super::remote::Remote;

impl ProcessPool for WorkerProcesses {
    fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    fn seek_indexes(&self) -> &Arc<SeekIndexes> {
        &self.seek_indexes
    }

    fn vacancies(&self) -> Vec<usize> {
        let state = lock(&self.state);
        let is_vacant = |&number: &usize| !state.dismissed && state.slots[number].is_none();
        (0..state.slots.len()).filter(is_vacant).collect()
    }

    fn successor(&self) -> Arc<dyn ProcessPool> {
        let workers = self.len();
        let deaths = lock(&self.state).deaths;
        let next = Self::new(workers, self.arena.clone(), self.seek_indexes.clone());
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
        shared: Arc<Shared>,
        heartbeat: Arc<Heartbeat>,
    ) -> Box<dyn Executor> {
        Box::new(Remote::new(self, number, shared, heartbeat))
    }
}
