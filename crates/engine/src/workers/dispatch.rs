//! The meeting point between a loader and whoever carries its requests to actors.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use feedline_core::{Effort, SharedBytes};

use super::{Shared, State};
use crate::cluster::{
    self, Command, Dealer, FIRST_LANE, Held, Holder, Id, Locality, Parting, Period, RemoteStats,
    Reply, Request, Roster, Situation, Slots, Terms, Whereabouts,
};
use crate::measure::Task;
use crate::pipeline::Arrival;
use crate::scheduler::{Dealing, Limits, Observation};
use crate::{Dataset, lock};

/// How often the members are looked at while rows are under way, and otherwise.
const TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_millis(50);
/// A longer tick means that the whole process was stopped.
const LONGEST_TICK: f64 = 0.5;

/// What a loader with actors has beside its state.
pub struct Post {
    settings: Mutex<cluster::Settings>,
    /// It reads ahead for the local threads.
    holder: Holder,
    /// What that has loaded of late, each with its number of rows.
    held: Mutex<VecDeque<(usize, Held)>>,
    pub wanted: Condvar,
}

impl Post {
    /// Also has `state` deal its rows.
    pub fn open(dataset: &Dataset, settings: cluster::Settings, state: &mut State) -> Self {
        let (slots, data) = (Arc::new(Slots::of(dataset)), dataset.clone());
        let dealer = Dealer::new(Terms {
            locality: Locality::of(dataset),
            weights: slots.weights(dataset),
            local_threads: if settings.works_here { state.workers() } else { 0 },
            memory: settings.memory,
            batch_rows: state.scheduler.window().limits.rows,
        });
        let holder = Holder::new(dataset.clone(), slots.clone());
        let slot_of = Box::new(move |index| slots.slot(data.locate(index)));
        state.scheduler.dealing = Some(Dealing { dealer, slot_of, reach: settings.reach });
        state.roster = Some(Roster::new(settings.options));
        Self { settings: settings.into(), holder, held: Mutex::default(), wanted: Condvar::new() }
    }

    fn settings(&self) -> cluster::Settings {
        *lock(&self.settings)
    }

    /// Suits `state`, which has no work, to another batch size or order.
    pub fn adjust(&self, limits: Limits, settings: cluster::Settings, state: &mut State) {
        *lock(&self.settings) = settings;
        state.scheduler.set_batches(limits.rows, limits.memory);
        if let Some(dealing) = &mut state.scheduler.dealing {
            dealing.reach = settings.reach;
            dealing.dealer.set_room(limits.rows, settings.memory);
        }
    }

    /// A worker deals rows when it has made room for them.
    pub fn wake_if_dealt(&self, state: &mut State) {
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
        let cluster::Settings { holding, reach, .. } = self.settings();
        let (fresh, mut held) = (self.holder.hold(coming, holding), lock(&self.held));
        held.push_front((coming.len(), fresh));
        let mut rows = 0;
        held.retain(|(count, _)| (rows < 2 * reach, rows += count).0);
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
    fn cluster(&mut self) -> (&mut Roster, &mut Dealer<Arrival>) {
        let dealer = self.scheduler.dealing.as_mut().map(|dealing| &mut dealing.dealer);
        self.roster.as_mut().zip(dealer).expect("only a loader with actors has a dispatch")
    }

    pub(super) fn disprove(&mut self, id: Id, error: &str, now: f64) {
        let (roster, dealer) = self.cluster();
        roster.disprove(dealer, id, error, now);
    }
}

impl Shared {
    /// What its actors have done, if it may have any.
    pub fn remote_stats(&self) -> Option<RemoteStats> {
        let (post, now) = (self.post.as_ref()?, self.clock(Instant::now()));
        self.read(|state| {
            let stats =
                state.roster.as_ref()?.stats(&state.scheduler.dealing.as_ref()?.dealer, now);
            Some(RemoteStats {
                local_samples: state.scheduler.counts().made,
                budget: post.settings().memory,
                ..stats
            })
        })
    }
}

/// A loader's side of its actors. It may be used from any thread, and does not keep the loader open.
pub struct Dispatch {
    shared: Arc<Shared>,
    /// The time of the latest tick, and the local threads' work until then.
    latest: Mutex<(f64, f64)>,
}

impl Dispatch {
    pub(crate) fn of(shared: &Arc<Shared>) -> Option<Self> {
        let latest = Mutex::new((shared.clock(Instant::now()), 0.0));
        shared.post.as_ref().map(|_| Self { shared: shared.clone(), latest })
    }

    fn post(&self) -> &Post {
        self.shared.post.as_ref().expect("only a loader with actors has a dispatch")
    }

    /// Waits until there is something to do. It gives `None` once the loader is closed.
    pub fn commands(&self) -> Option<Vec<Command>> {
        let (post, mut state) = (self.post(), self.shared.state());
        while !state.stopped {
            let now = self.shared.clock(Instant::now());
            state.scheduler.deal();
            self.tick(&mut state, now);
            let is_urgent = state.scheduler.is_urgent();
            let (roster, dealer) = state.cluster();
            while let Some((id, number, samples)) = dealer.request(now, is_urgent) {
                let rows = samples.iter().map(|sample| (sample.index, sample.draws)).collect();
                let request =
                    postcard::to_stdvec(&Request { rows, holding: post.settings().holding });
                roster.commands.push(Command::Ask(
                    id,
                    number,
                    request.expect("it is plain numbers"),
                ));
            }
            let pause = if dealer.is_busy() { TICK } else { IDLE_TICK };
            let commands = std::mem::take(&mut roster.commands);
            state.dispatch_sleeps = pause == IDLE_TICK;
            self.wake_others(&mut state, now);
            if !commands.is_empty() {
                return Some(commands);
            }
            state =
                post.wanted.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner).0;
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
            local_threads: if self.post().settings().works_here { state.workers() } else { 0 },
            local_pace: state.scheduler.spread().map(|spread| spread.mean),
        };
        let (seconds, work) = ((now - then).min(LONGEST_TICK), state.busy_seconds - worked);
        let waited = seconds * f64::from(state.waiting_users > 0);
        let (roster, dealer) = state.cluster();
        for id in dealer.share(now, situation) {
            roster.part(dealer, id, Parting::Lost("has stopped answering".into()), now);
        }
        let period = Period { seconds, waited, engaged: seconds * dealer.engaged(), work };
        roster.staff(dealer, period, situation.local_threads, now);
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
    fn change(&self, change: impl FnOnce(&mut Roster, &mut Dealer<Arrival>, f64)) {
        let mut state: MutexGuard<'_, State> = self.shared.state();
        let now = self.shared.clock(Instant::now());
        let (roster, dealer) = state.cluster();
        change(roster, dealer, now);
        self.wake_others(&mut state, now);
        drop(state);
        self.post().wanted.notify_one();
    }

    /// The actor is ready for requests.
    pub fn join(&self, id: Id, whereabouts: Whereabouts) {
        self.change(|roster, dealer, now| roster.join(dealer, id, whereabouts, now));
    }

    /// The actor has died, or could not start. `why` follows its name in a sentence.
    pub fn lose(&self, id: Id, why: String) {
        self.change(|roster, dealer, now| roster.part(dealer, id, Parting::Lost(why), now));
    }

    /// The actors have an outdated dataset.
    pub fn renew(&self) {
        self.change(Roster::renew);
    }

    /// No more commands will be carried out.
    pub fn abandon(&self, why: &str) {
        self.change(|roster, dealer, _| roster.abandon(dealer, why));
    }

    /// The actor has answered the request with this `number`.
    pub fn answer(&self, id: Id, number: u64, bytes: &SharedBytes) {
        let Reply { rows, mut meter, totals, warnings } = match Reply::read(bytes) {
            Ok(reply) => reply,
            Err(error) => return self.lose(id, format!("could not be understood ({error})")),
        };
        let rows: Vec<_> = rows.into_iter().map(|(time, row)| (time.as_secs_f64(), row)).collect();
        let times: Vec<f64> = rows.iter().map(|&(time, _)| time).collect();
        let (shared, len, work) =
            (&self.shared, (**bytes).as_ref().len(), times.iter().sum::<f64>());
        self.change(|roster, dealer, now| {
            let Some((indices, used)) = dealer.answer((id, number), rows, len, now) else { return };
            let earlier = roster.count(id, (used, len), work, totals, now);
            let name = |warning| format!("{}: {warning}", roster.name(id));
            let warnings: Vec<String> = warnings.iter().map(name).collect();
            roster.reports.extend(warnings);
            let observe = |(&index, &time)| Observation { index, effort: Effort::default(), time };
            let observations = &indices.iter().zip(&times).map(observe).collect::<Vec<_>>();
            // The actor's clock is not this one, so its work is drawn as if it had just ended.
            let started = earlier.max(now - work / self.post().settings().options.threads as f64);
            let [started, ended] =
                [started, now].map(|time| shared.origin + Duration::from_secs_f64(time));
            let (lane, rows, index) = (FIRST_LANE + id, observations.len(), indices[0]);
            let task = Task { lane, started, ended, rows, index, observations };
            shared.journal.open().add_task(&shared.dataset, &task, &mut meter);
        });
    }
}
