//! What the workers of a loader with remote actors have in addition.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use feedline_core::lock;
use feedline_dataset::Dataset;
use feedline_dataset::pipeline::Arrival;
use feedline_scheduler::cluster::{
    ClusterOptions, Dispatcher, Id, Locality, Membership, Slots, Terms,
};
use feedline_scheduler::{Limits, Offload};
use feedline_telemetry::RemoteStats;

use super::{PinPolicy, Shared, State};
use crate::workers::{Holder, Pins};

/// How a loader works with them.
#[derive(Clone, Copy, Debug)]
pub struct ClusterSettings {
    pub options: ClusterOptions,
    pub pin_policy: PinPolicy,
    /// How many rows the local threads read ahead.
    pub prefetch_depth: usize,
    /// Whether those take a share of the samples.
    pub works_here: bool,
    /// The bytes for samples between the actors and their batches.
    pub memory: usize,
}

/// What a loader with actors has beside its state.
pub struct ClusterChannel {
    settings: Mutex<ClusterSettings>,
    /// It reads ahead for the local threads.
    holder: Holder,
    /// What that has loaded of late, each with its number of rows.
    held: Mutex<VecDeque<(usize, Pins)>>,
    pub wanted: Condvar,
}

impl ClusterChannel {
    /// Also has `state` deal its rows.
    pub fn open(dataset: &Dataset, settings: ClusterSettings, state: &mut State) -> Self {
        let slots = Arc::new(Slots::of(dataset));
        let data = dataset.clone();
        let dispatcher = Dispatcher::new(Terms {
            locality: Locality::of(dataset),
            weights: slots.weights(dataset),
            local_threads: if settings.works_here { state.workers() } else { 0 },
            memory: settings.memory,
            batch_rows: state.scheduler.window().limits.rows,
        });
        let holder = Holder::new(dataset.clone(), slots.clone());
        let slot_of = Box::new(move |index| slots.slot(data.locate(index)));
        state.scheduler.offload =
            Some(Offload { dispatcher, slot_of, prefetch_depth: settings.prefetch_depth });
        state.membership = Some(Membership::new(settings.options));
        Self { settings: settings.into(), holder, held: Mutex::default(), wanted: Condvar::new() }
    }

    pub fn settings(&self) -> ClusterSettings {
        *lock(&self.settings)
    }

    /// Suits `state`, which has no work, to another batch size or order.
    pub fn adjust(&self, limits: Limits, settings: ClusterSettings, state: &mut State) {
        *lock(&self.settings) = settings;
        state.scheduler.set_batches(limits.rows, limits.memory);
        if let Some(offload) = &mut state.scheduler.offload {
            offload.prefetch_depth = settings.prefetch_depth;
            offload.dispatcher.set_room(limits.rows, settings.memory);
        }
    }

    /// A worker deals rows when it has made room for them.
    pub fn wake_if_assigned(&self, state: &mut State) {
        if state.dispatch_sleeps && state.cluster().1.is_busy() {
            state.dispatch_sleeps = false;
            self.wanted.notify_one();
        }
    }

    /// Starts to load the local threads' next samples, and lets go of those that they are past.
    pub fn read_ahead(&self, coming: &[u64]) {
        if coming.is_empty() {
            return;
        }
        let ClusterSettings { pin_policy, prefetch_depth, .. } = self.settings();
        let fresh = self.holder.pin(coming, pin_policy);
        let mut held = lock(&self.held);
        held.push_front((coming.len(), fresh));
        let mut rows = 0;
        held.retain(|(count, _)| (rows < 2 * prefetch_depth, rows += count).0);
    }

    pub fn forget(&self) {
        lock(&self.held).clear();
    }

    /// Frees all that was read ahead.
    pub fn let_go(&self) {
        self.forget();
        self.holder.clear();
    }
}

impl State {
    pub(super) fn cluster(&mut self) -> (&mut Membership, &mut Dispatcher<Arrival>) {
        let dispatcher = self.scheduler.offload.as_mut().map(|offload| &mut offload.dispatcher);
        self.membership.as_mut().zip(dispatcher).expect("only a loader with actors has a dispatch")
    }

    pub(super) fn disprove(&mut self, id: Id, error: &str, now: f64) {
        let (membership, dispatcher) = self.cluster();
        membership.disprove(dispatcher, id, error, now);
    }
}

impl Shared {
    /// What its actors have done, if it may have any.
    pub fn remote_stats(&self) -> Option<RemoteStats> {
        let channel = self.channel.as_ref()?;
        let now = self.clock(Instant::now());
        self.read(|state| {
            let stats = state
                .membership
                .as_ref()?
                .stats(&state.scheduler.offload.as_ref()?.dispatcher, now);
            Some(RemoteStats {
                local_samples: state.scheduler.counts().made,
                budget: channel.settings().memory,
                ..stats
            })
        })
    }
}
