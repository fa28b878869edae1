//! The loader's side of its actors: it turns the dispatcher's decisions into commands for the
//! caller, and feeds the replies back.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use feedline_core::{CostFeatures, SharedBytes, lock};
use feedline_dataset::pipeline::Arrival;
use feedline_engine::workers::{ClusterChannel, MAX_TICK, Shared, State};
use feedline_scheduler::dispatcher::{Dispatcher, Id};
use feedline_telemetry::{FIRST_ACTOR_TRACK, Observation, Task};

use super::autoscaler::Period;
use super::membership::{Command, Membership, Parting, Whereabouts};
use super::wire::{Reply, Request, read_reply};

/// How often the actors are checked while rows are in flight, and otherwise.
const TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_millis(50);

/// The coordinator. It may be used from any thread, and does not keep the loader open.
pub struct Dispatch {
    shared: Arc<Shared>,
    /// The time of the last tick, and the local threads' busy seconds until then.
    last_tick: Mutex<(f64, f64)>,
}

fn actors(state: &mut State) -> (&mut Membership, &mut Dispatcher<Arrival>) {
    let (pool, dispatcher) = state.remote_workers().expect("`Dispatch::of` installs the pool");
    ((pool as &mut dyn Any).downcast_mut().expect("the pool is a `Membership`"), dispatcher)
}

impl Dispatch {
    /// `None` unless the loader may have actors.
    pub fn of(shared: &Arc<Shared>) -> Option<Self> {
        let options =
            shared.channel.as_ref().filter(|_| !shared.is_inherited())?.settings().options;
        shared.state().remote.get_or_insert_with(|| Box::new(Membership::new(options)));
        let last_tick = Mutex::new((shared.clock(Instant::now()), 0.0));
        Some(Self { shared: shared.clone(), last_tick })
    }

    fn channel(&self) -> &ClusterChannel {
        self.shared.channel.as_ref().expect("`Dispatch::of` requires a channel")
    }

    /// Waits for commands. Returns `None` once the loader is closed.
    pub fn commands(&self) -> Option<Vec<Command>> {
        let channel = self.channel();
        let mut state = self.shared.state();
        while !state.stopped {
            let now = self.shared.clock(Instant::now());
            state.scheduler.assign();
            self.tick(&mut state, now);
            let is_urgent = state.scheduler.is_urgent();
            let (membership, dispatcher) = actors(&mut state);
            while let Some((id, number, samples)) = dispatcher.request(now, is_urgent) {
                let rows = samples.iter().map(|sample| (sample.index, sample.rng_root)).collect();
                let request = Request { rows, pin_policy: channel.settings().pin_policy };
                let request = postcard::to_stdvec(&request).expect("a request is plain numbers");
                membership.commands.push(Command::Ask(id, number, request));
            }
            let pause = if dispatcher.is_busy() { TICK } else { IDLE_TICK };
            let commands = std::mem::take(&mut membership.commands);
            let warnings = std::mem::take(&mut membership.reports);
            state.sleepers.coordinator = pause == IDLE_TICK;
            self.shared.wake_after_dispatch(&mut state, warnings, now);
            if !commands.is_empty() {
                return Some(commands);
            }
            let woken = channel.wanted.wait_timeout(state, pause);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }

    fn tick(&self, state: &mut State, now: f64) {
        let mut last_tick = lock(&self.last_tick);
        let (then, worked) = *last_tick;
        if now - then < 0.8 * TICK.as_secs_f64() {
            return;
        }
        *last_tick = (now, state.threads.busy_seconds);
        let situation = self.channel().situation(state);
        let seconds = (now - then).min(MAX_TICK.as_secs_f64());
        let work = state.threads.busy_seconds - worked;
        let waited = seconds * f64::from(state.sleepers.users > 0);
        let (membership, dispatcher) = actors(state);
        for id in dispatcher.share(now, situation) {
            membership.part(dispatcher, id, Parting::Lost("has stopped answering".into()), now);
        }
        let period = Period { seconds, waited, engaged: seconds * dispatcher.engaged(), work };
        membership.autoscale(dispatcher, period, situation.local_threads, now);
    }

    /// Applies `change` under the engine's lock, and wakes the threads that it may affect.
    fn change(&self, change: impl FnOnce(&mut Membership, &mut Dispatcher<Arrival>, f64)) {
        let mut state = self.shared.state();
        let now = self.shared.clock(Instant::now());
        let (membership, dispatcher) = actors(&mut state);
        change(membership, dispatcher, now);
        let warnings = std::mem::take(&mut membership.reports);
        self.shared.wake_after_dispatch(&mut state, warnings, now);
        drop(state);
        self.channel().wanted.notify_one();
    }

    /// Records that the actor is ready for requests.
    pub fn join(&self, id: Id, location: Whereabouts) {
        self.change(|actors, dispatcher, now| actors.join(dispatcher, id, location, now));
    }

    /// Records that the actor died or could not start. `why` follows its name in a sentence.
    pub fn lose(&self, id: Id, why: String) {
        self.change(|actors, dispatcher, now| actors.part(dispatcher, id, Parting::Lost(why), now));
    }

    /// Replaces all actors, because their dataset is outdated.
    pub fn renew(&self) {
        self.change(Membership::renew);
    }

    /// Records that the caller will run no more commands.
    pub fn abandon(&self, why: &str) {
        self.change(|actors, dispatcher, _| actors.abandon(dispatcher, why));
    }

    /// Accepts the actor's reply to request `number`.
    pub fn answer(&self, id: Id, number: u64, bytes: &SharedBytes) {
        let Reply { rows, mut meter, totals, warnings } = match read_reply(bytes) {
            Ok(reply) => reply,
            Err(error) => return self.lose(id, format!("sent a malformed reply ({error})")),
        };
        let len = (**bytes).as_ref().len();
        let rows: Vec<_> = rows.into_iter().map(|(time, row)| (time.as_secs_f64(), row)).collect();
        let times: Vec<f64> = rows.iter().map(|&(time, _)| time).collect();
        let work = times.iter().sum::<f64>();
        self.change(|actors, dispatcher, now| {
            let Some((indices, used)) = dispatcher.answer((id, number), rows, len, now) else {
                return;
            };
            let earlier = actors.count(id, (used, len), work, totals, now);
            for warning in warnings {
                actors.reports.push(format!("{}: {warning}", actors.name(id)));
            }
            let features = CostFeatures::default();
            let observe = |(&index, &time)| Observation { index, features, time };
            let observations = &indices.iter().zip(&times).map(observe).collect::<Vec<_>>();
            // The actor has another clock, so its work is traced as if it had just ended.
            let threads = self.channel().settings().options.threads as f64;
            let instant = |time| self.shared.origin + Duration::from_secs_f64(time);
            let started = instant(earlier.max(now - work / threads));
            let track = FIRST_ACTOR_TRACK + id;
            let rows = observations.len();
            let task =
                Task { track, started, ended: instant(now), rows, index: indices[0], observations };
            self.shared.record(&task, &mut meter);
        });
    }
}
