//! The meeting point between a loader and whoever carries its requests to actors.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use feedline_core::{CostFeatures, Meter, lock};
use feedline_dataset::pipeline::Arrival;
use feedline_scheduler::cluster::{
    Command, Dispatcher, Id, Membership, Parting, Period, Situation, Totals, Whereabouts,
};
use feedline_telemetry::{FIRST_ACTOR_TRACK, Observation, Task};

use super::{ClusterChannel, PinPolicy, Shared, State};

/// How often the members are looked at while rows are under way, and otherwise.
const TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_millis(50);
/// A longer tick means that the whole process was stopped.
const MAX_TICK: f64 = 0.5;

/// An actor's answer to one request.
#[derive(Default)]
pub struct Reply {
    /// Each sample's time, and the sample or else what went wrong.
    pub rows: Vec<(Duration, Result<Arrival, String>)>,
    pub meter: Meter,
    pub totals: Totals,
    pub warnings: Vec<String>,
}

/// A loader's side of its actors. It may be used from any thread, and does not keep the loader open.
pub struct Coordinator {
    shared: Arc<Shared>,
    /// The time of the latest tick, and the local threads' work until then.
    latest: Mutex<(f64, f64)>,
}

impl Coordinator {
    pub fn of(shared: &Arc<Shared>) -> Option<Self> {
        let latest = Mutex::new((shared.clock(Instant::now()), 0.0));
        shared.channel.as_ref().map(|_| Self { shared: shared.clone(), latest })
    }

    fn channel(&self) -> &ClusterChannel {
        self.shared.channel.as_ref().expect("only a loader with actors has a dispatch")
    }

    /// Waits until there is something to do. It gives `None` once the loader is closed.
    ///
    /// `encode` makes a request from its rows' indices and seeds.
    pub fn commands(
        &self,
        encode: impl Fn(Vec<(u64, u64)>, PinPolicy) -> Vec<u8>,
    ) -> Option<Vec<Command>> {
        let channel = self.channel();
        let mut state = self.shared.state();
        while !state.stopped {
            let now = self.shared.clock(Instant::now());
            state.scheduler.assign();
            self.tick(&mut state, now);
            let is_urgent = state.scheduler.is_urgent();
            let (membership, dispatcher) = state.cluster();
            while let Some((id, number, samples)) = dispatcher.request(now, is_urgent) {
                let rows = samples.iter().map(|sample| (sample.index, sample.rng_root)).collect();
                let request = encode(rows, channel.settings().pin_policy);
                membership.commands.push(Command::Ask(id, number, request));
            }
            let pause = if dispatcher.is_busy() { TICK } else { IDLE_TICK };
            let commands = std::mem::take(&mut membership.commands);
            state.dispatch_sleeps = pause == IDLE_TICK;
            self.wake_others(&mut state, now);
            if !commands.is_empty() {
                return Some(commands);
            }
            state =
                channel.wanted.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }

    fn tick(&self, state: &mut State, now: f64) {
        let mut latest = lock(&self.latest);
        if now - latest.0 < 0.8 * TICK.as_secs_f64() {
            return;
        }
        let (then, worked) = std::mem::replace(&mut *latest, (now, state.busy_seconds));
        let situation = Situation {
            is_low: state.scheduler.window().is_low(),
            has_idle_thread: state.idle_workers > 0,
            local_threads: if self.channel().settings().works_here { state.workers() } else { 0 },
            local_pace: state.scheduler.spread().map(|spread| spread.mean),
        };
        let seconds = (now - then).min(MAX_TICK);
        let work = state.busy_seconds - worked;
        let waited = seconds * f64::from(state.waiting_users > 0);
        let (membership, dispatcher) = state.cluster();
        for id in dispatcher.share(now, situation) {
            membership.part(dispatcher, id, Parting::Lost("has stopped answering".into()), now);
        }
        let period = Period { seconds, waited, engaged: seconds * dispatcher.engaged(), work };
        membership.autoscale(dispatcher, period, situation.local_threads, now);
    }

    fn wake_others(&self, state: &mut State, now: f64) {
        let reports = std::mem::take(&mut state.cluster().0.reports);
        if !reports.is_empty() {
            state.reports.extend(reports);
            self.shared.batch_ready.notify_all();
        }
        if state.idle_workers > 0 && state.scheduler.has_work(now) {
            self.shared.work_available.notify_one();
        }
    }

    /// Makes a change, and wakes whom it may concern.
    fn change(&self, change: impl FnOnce(&mut Membership, &mut Dispatcher<Arrival>, f64)) {
        let mut state: MutexGuard<'_, State> = self.shared.state();
        let now = self.shared.clock(Instant::now());
        let (membership, dispatcher) = state.cluster();
        change(membership, dispatcher, now);
        self.wake_others(&mut state, now);
        drop(state);
        self.channel().wanted.notify_one();
    }

    /// The actor is ready for requests.
    pub fn join(&self, id: Id, whereabouts: Whereabouts) {
        self.change(|membership, dispatcher, now| {
            membership.join(dispatcher, id, whereabouts, now)
        });
    }

    /// The actor has died, or could not start. `why` follows its name in a sentence.
    pub fn lose(&self, id: Id, why: String) {
        self.change(|membership, dispatcher, now| {
            membership.part(dispatcher, id, Parting::Lost(why), now)
        });
    }

    /// The actors have an outdated dataset.
    pub fn renew(&self) {
        self.change(Membership::renew);
    }

    /// No more commands will be carried out.
    pub fn abandon(&self, why: &str) {
        self.change(|membership, dispatcher, _| membership.abandon(dispatcher, why));
    }

    /// The actor has answered the request with this `number`, in `len` bytes.
    pub fn answer(&self, id: Id, number: u64, reply: Reply, len: usize) {
        let Reply { rows, mut meter, totals, warnings } = reply;
        let rows: Vec<_> = rows.into_iter().map(|(time, row)| (time.as_secs_f64(), row)).collect();
        let times: Vec<f64> = rows.iter().map(|&(time, _)| time).collect();
        let shared = &self.shared;
        let work = times.iter().sum::<f64>();
        self.change(|membership, dispatcher, now| {
            let Some((indices, used)) = dispatcher.answer((id, number), rows, len, now) else {
                return;
            };
            let earlier = membership.count(id, (used, len), work, totals, now);
            let name = |warning| format!("{}: {warning}", membership.name(id));
            let warnings: Vec<String> = warnings.iter().map(name).collect();
            membership.reports.extend(warnings);
            let observe =
                |(&index, &time)| Observation { index, features: CostFeatures::default(), time };
            let observations = &indices.iter().zip(&times).map(observe).collect::<Vec<_>>();
            // The actor's clock is not this one, so its work is drawn as if it had just ended.
            let started =
                earlier.max(now - work / self.channel().settings().options.threads as f64);
            let [started, ended] =
                [started, now].map(|time| shared.origin + Duration::from_secs_f64(time));
            let track = FIRST_ACTOR_TRACK + id;
            let rows = observations.len();
            let index = indices[0];
            let task = Task { track, started, ended, rows, index, observations };
            shared.record(&task, &mut meter);
        });
    }
}
