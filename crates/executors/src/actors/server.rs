//! The actor's side: threads that load the samples of each request, in the order of the requests.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use feedline_core::{Buffer, Context, Result, catch_panic, lock, machine};
use feedline_dataset::Dataset;
use feedline_dataset::batch::Pool;
use feedline_dataset::pipeline::Row;
use feedline_engine::workers::{Prefetcher, Readahead, Slots, Totals, spawn};
use feedline_sys::Recycler;
use feedline_sys::clock::cpu_seconds;

use super::wire::{Encode, Reply, Request, garbled, write_reply};
use crate::PROBE_INTERVAL;

/// The memory for replies that have been sent, and are used again.
const IDLE_BYTES: usize = 128 << 20;

/// Loads the samples of a shareable dataset. Its threads end when it is dropped.
pub struct Server {
    shop: Arc<Shop>,
    prefetcher: Prefetcher,
    slots: Slots,
    readahead: Mutex<Readahead>,
    /// The process's CPU seconds at the latest reply.
    cpu: Mutex<f64>,
}

struct Shop {
    dataset: Dataset,
    pool: Arc<Pool>,
    /// It is `None` once the server is gone.
    waiting: Mutex<Option<VecDeque<Turn>>>,
    work_available: Condvar,
}

/// One row of a request.
type Turn = (Arc<PendingRequest>, usize);

struct PendingRequest {
    rows: Vec<(u64, u64)>,
    /// The reply so far, and how many of its rows are missing.
    progress: Mutex<(Reply, usize)>,
    finished: Condvar,
}

impl Server {
    /// Starts this many `threads`.
    pub fn new(dataset: Dataset, threads: usize) -> Result<Self> {
        let pool = Pool::new(None);
        pool.set_room(IDLE_BYTES);
        pool.seek_indexes.set_room(machine::default_memory() / 2);
        let slots = Slots::of(&dataset);
        let prefetcher = Prefetcher::default();
        let waiting = Mutex::new(Some(VecDeque::new()));
        let work_available = Condvar::new();
        let shop = Arc::new(Shop { dataset, pool, waiting, work_available });
        let mut readahead = Readahead::default();
        readahead.workers = threads;
        let cpu = Mutex::new(cpu_seconds());
        let server = Self { shop, prefetcher, slots, readahead: readahead.into(), cpu };
        for number in 0..threads {
            let shop = server.shop.clone();
            spawn(format!("feedline-{number}"), move || {
                shop.dataset.pipeline.host_thread(&mut || shop.work())
            })?;
        }
        Ok(server)
    }

    /// The reply to `request`. Several threads may ask at once, and then their reads overlap.
    pub fn answer(&self, request: &[u8], encode: Encode<'_>) -> Result<Buffer> {
        let Request { rows, pin_policy } = postcard::from_bytes(request).map_err(|_| garbled())?;
        let Shop { dataset, pool, waiting, work_available } = &*self.shop;
        let indices: Vec<u64> = rows.iter().map(|&(index, _)| index).collect();
        if indices.iter().any(|&index| !dataset.rotation().has_index(index)) {
            return Err(garbled());
        }
        let _pins = self.prefetcher.pin(dataset, &self.slots, &indices, pin_policy);
        let blank = rows.iter().map(|_| (Duration::ZERO, Err(String::new()))).collect();
        let progress = Mutex::new((Reply { rows: blank, ..Reply::default() }, rows.len()));
        let order = Arc::new(PendingRequest { rows, progress, finished: Condvar::new() });
        let each = (0..indices.len()).map(|at| (order.clone(), at));
        lock(waiting).get_or_insert_default().extend(each);
        work_available.notify_all();
        // Readahead may block, and the other request must not wait for that.
        let mut readahead = *lock(&self.readahead);
        for &index in &indices {
            readahead.give_for(dataset, index);
        }
        *lock(&self.readahead) = readahead;
        let whole = order.finished.wait_while(lock(&order.progress), |(_, missing)| *missing > 0);
        let mut reply = std::mem::take(&mut whole.unwrap_or_else(PoisonError::into_inner).0);
        let mut cpu = lock(&self.cpu);
        let earlier = std::mem::replace(&mut *cpu, cpu_seconds());
        reply.meter.usage.cpu_elsewhere = *cpu - earlier;
        drop(cpu);
        reply.totals =
            Totals { traffic: dataset.storage().traffic(), cache: dataset.caching().cache_stats() };
        reply.warnings.extend(dataset.caching().take_cache_warnings());
        reply.warnings.extend(dataset.storage().take_notices());
        write_reply(reply, encode, |len| Ok(pool.clone().acquire(len)?))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        *lock(&self.shop.waiting) = None;
        self.shop.work_available.notify_all();
    }
}

impl Shop {
    fn next(&self) -> Option<Turn> {
        let is_idle =
            |waiting: &mut Option<VecDeque<_>>| waiting.as_ref().is_some_and(VecDeque::is_empty);
        let waiting = self.work_available.wait_while(lock(&self.waiting), is_idle);
        waiting.unwrap_or_else(PoisonError::into_inner).as_mut()?.pop_front()
    }

    fn work(&self) {
        let dataset = &self.dataset;
        let mut cx = Context::default();
        let mut row = Row::default();
        cx.seek_indexes = Some(self.pool.seek_indexes.clone());
        let mut next_probe = cx.last_lap();
        while let Some((order, at)) = self.next() {
            if cx.start_lap() >= next_probe {
                next_probe = cx.last_lap() + PROBE_INTERVAL;
                cx.start_probe();
            }
            let started = cx.last_lap();
            let (index, rng_root) = order.rows[at];
            let loaded = catch_panic(|| {
                dataset.pipeline.make_to_travel(dataset.locate(index), rng_root, &mut cx, &mut row)
            });
            let loaded = loaded.map_err(|fault| {
                cx.lap_running_stage();
                dataset.samples().error(index, fault).to_string()
            });
            let time = cx.end_of_work() - started;
            cx.end_probe();
            let (reply, missing) = &mut *lock(&order.progress);
            reply.rows[at] = (time, loaded);
            reply.meter.absorb(&mut cx.meter);
            *missing -= 1;
            if *missing == 0 {
                order.finished.notify_one();
            }
        }
    }
}
