//! Which actors a loader has, which it is starting, and what each has done.

use std::collections::{BTreeMap, BTreeSet};

use feedline_cache::CacheStats;
use feedline_core::seed::{combine, hash_bytes};
use feedline_engine::workers::{Backoff, ClusterOptions, RemotePool, SLOW_START, Totals};
use feedline_scheduler::dispatcher::Id;
use feedline_telemetry::{ActorStats, RemoteStats};

use super::autoscaler::{Autoscaler, Period};

type Dispatcher = feedline_scheduler::dispatcher::Dispatcher<feedline_dataset::pipeline::Arrival>;

/// The longest backoff after failed starts, in seconds.
const MAX_PAUSE: f64 = 300.0;
/// An actor goes once it has failed on this many valid samples, if those are a good part of its
/// own.
const MAX_FALSE_FAILURES: u64 = 16;
/// If this many have gone for that and none is healthy, it is not the nodes.
const MAX_UNFIT: u32 = 3;

/// What the caller is to do.
pub enum Command {
    /// Start an actor, and then report that it has joined or is lost.
    Start(Id),
    /// End one, or stop waiting for it. With true, start no other on its node.
    End(Id, bool),
    /// Have it answer the request with this number.
    Ask(Id, u64, Vec<u8>),
}

/// Where an actor runs.
#[derive(Clone, Debug, Default)]
pub struct Whereabouts {
    pub node: String,
    pub address: String,
    pub pid: u32,
}

/// Why an actor goes.
pub enum Parting {
    Idle,
    Lost(String),
    /// Its node is at fault.
    Unfit(String),
}

#[derive(Default)]
struct Actor {
    whereabouts: Whereabouts,
    /// It tells apart the actors of one address, and is used again.
    ordinal: u64,
    joined: f64,
    /// When its latest answer came.
    answered: f64,
    samples: u64,
    work: f64,
    false_failures: u64,
    totals: Totals,
}

#[derive(Default)]
pub struct Membership {
    options: ClusterOptions,
    autoscaler: Autoscaler,
    actors: BTreeMap<Id, Actor>,
    starting: BTreeSet<Id>,
    /// When it is time to say that those are still not there.
    report_at: f64,
    latest: Id,
    /// No actor starts before this.
    paused_until: f64,
    backoff: Backoff,
    unfit: u32,
    /// The actors' work since the last tick.
    work: f64,
    of_the_gone: Totals,
    /// Those of its figures that are totals.
    counts: RemoteStats,
    pub commands: Vec<Command>,
    /// Warnings for the user.
    pub reports: Vec<String>,
}

fn sum(a: Totals, b: Totals) -> Totals {
    let cache = a.cache.into_iter().chain(b.cache).reduce(CacheStats::and);
    Totals { traffic: a.traffic.merged(b.traffic, u64::wrapping_add), cache }
}

impl Membership {
    pub fn new(options: ClusterOptions) -> Self {
        Self { options, autoscaler: Autoscaler::new(options), ..Self::default() }
    }

    pub fn name(&self, id: Id) -> String {
        match self.actors.get(&id).map(|actor| &actor.whereabouts) {
            Some(Whereabouts { node, address, .. }) => {
                format!("actor {id} on node {address} ({node:.8})")
            }
            None => format!("actor {id}"),
        }
    }

    /// Starts and ends actors. `tick` has the work of the `local` threads that take a share.
    pub fn autoscale(
        &mut self,
        dispatcher: &mut Dispatcher,
        mut tick: Period,
        local: usize,
        now: f64,
    ) {
        tick.work += std::mem::take(&mut self.work);
        let wanted = self.autoscaler.observe(tick, self.actors.len(), local);
        while self.actors.len() + self.starting.len() > wanted
            && let Some(&newest) = self.starting.last().or(self.actors.keys().next_back())
        {
            self.part(dispatcher, newest, Parting::Idle, now);
        }
        while self.actors.len() + self.starting.len() < wanted && now >= self.paused_until {
            self.latest += 1;
            self.starting.insert(self.latest);
            self.commands.push(Command::Start(self.latest));
            self.report_at = now + SLOW_START;
        }
        if now >= self.report_at && !self.starting.is_empty() {
            self.report_at = f64::INFINITY;
            self.reports.push(format!(
                "{} of its actors did not start within {SLOW_START} s; the cluster may have no room. The loader continues with {}",
                self.starting.len(),
                self.actors.len()
            ));
        }
    }

    pub fn join(
        &mut self,
        dispatcher: &mut Dispatcher,
        id: Id,
        whereabouts: Whereabouts,
        now: f64,
    ) {
        if !self.starting.remove(&id) {
            return;
        }
        let neighbours =
            || self.actors.values().filter(|own| own.whereabouts.address == whereabouts.address);
        let ordinal =
            (0..).find(|&ordinal| neighbours().all(|own| own.ordinal != ordinal)).unwrap_or(0);
        let name = combine(hash_bytes(whereabouts.address.as_bytes()), ordinal);
        dispatcher.join(id, name, self.options.threads);
        let actor = Actor { whereabouts, ordinal, joined: now, answered: now, ..Actor::default() };
        self.actors.insert(id, actor);
        self.counts.added += 1;
    }

    pub fn part(&mut self, dispatcher: &mut Dispatcher, id: Id, why: Parting, now: f64) {
        let name = self.name(id);
        let actor = self.actors.remove(&id);
        if actor.is_none() && !self.starting.remove(&id) {
            return;
        }
        self.commands.push(Command::End(id, matches!(why, Parting::Unfit(_))));
        dispatcher.leave(id, !matches!(why, Parting::Idle));
        if let Some(Totals { traffic, cache }) = actor.as_ref().map(|actor| actor.totals) {
            self.of_the_gone =
                sum(self.of_the_gone, Totals { traffic, cache: cache.map(CacheStats::emptied) });
        }
        let (Parting::Lost(why) | Parting::Unfit(why)) = why else {
            self.counts.released += u64::from(actor.is_some());
            return;
        };
        self.counts.lost += u64::from(actor.is_some());
        // One that never did anything may be followed by more of its kind.
        if actor.as_ref().is_none_or(|actor| actor.samples == 0) {
            self.paused_until = self.paused_until.max(now + self.backoff.fail(MAX_PAUSE));
        }
        self.reports.push(match (actor, self.actors.len()) {
            (None, _) => format!("{name} could not start: {why}"),
            (_, 0) => format!("{name} {why}. No actor is left, so the loader continues locally until another has started"),
            _ => format!("{name} {why}; others do its work again"),
        });
    }

    /// Lets all actors go. Others are started in their place.
    pub fn renew(&mut self, dispatcher: &mut Dispatcher, now: f64) {
        let all: Vec<Id> = self.actors.keys().chain(&self.starting).copied().collect();
        for id in all {
            self.part(dispatcher, id, Parting::Idle, now);
        }
    }

    /// Lets all actors go for good, since they can no longer be reached.
    pub fn abandon(&mut self, dispatcher: &mut Dispatcher, why: &str) {
        for &id in self.actors.keys() {
            dispatcher.leave(id, true);
        }
        self.counts.lost += self.actors.len() as u64;
        self.of_the_gone = self.totals();
        self.actors.clear();
        self.starting.clear();
        self.reports.push(format!("{why}. No actor is left, so the loader continues locally"));
    }

    /// Counts an answer, and returns the time of the one before it.
    pub fn count(
        &mut self,
        id: Id,
        (samples, bytes): (usize, usize),
        work: f64,
        totals: Totals,
        now: f64,
    ) -> f64 {
        self.counts.samples += samples as u64;
        self.counts.received_bytes += bytes as u64;
        self.work += work;
        let Some(actor) = self.actors.get_mut(&id) else { return now };
        actor.samples += samples as u64;
        actor.work += work;
        // Answers may overtake one another.
        let progress =
            |own: &Totals| (own.traffic.bytes, own.cache.map(|cache| cache.hits + cache.misses));
        actor.totals = std::cmp::max_by_key(actor.totals, totals, progress);
        if samples > 0 {
            self.backoff.reset();
        }
        std::mem::replace(&mut actor.answered, now)
    }
}

impl RemotePool for Membership {
    /// The threads of all actors.
    fn threads(&self) -> usize {
        self.actors.len() * self.options.threads
    }

    /// A sample that failed on the actor with `error` has loaded successfully here.
    fn disprove(&mut self, dispatcher: &mut Dispatcher, id: Id, error: &str, now: f64) {
        let name = self.name(id);
        let Some(actor) = self.actors.get_mut(&id) else { return };
        actor.false_failures += 1;
        if actor.false_failures == 1 {
            self.reports
                .push(format!("{name} failed on a sample that could be loaded here: {error}"));
        } else if actor.false_failures >= MAX_FALSE_FAILURES.max(actor.samples / 4) {
            let why = format!(
                "has failed on {} samples that could be loaded here, so its node is no longer used",
                actor.false_failures
            );
            self.part(dispatcher, id, Parting::Unfit(why), now);
            let is_sound = |actor: &Actor| actor.samples > 0 && actor.false_failures == 0;
            self.unfit = if self.actors.values().any(is_sound) { 0 } else { self.unfit + 1 };
            if self.unfit == MAX_UNFIT {
                self.paused_until = f64::INFINITY;
                self.reports.push(format!(
                    "samples fail on every actor, so no more are started. The latest error: {error}"
                ));
            }
        }
    }

    fn totals(&self) -> Totals {
        self.actors.values().fold(self.of_the_gone, |all, actor| sum(all, actor.totals))
    }

    fn stats(&self, dispatcher: &Dispatcher, now: f64) -> RemoteStats {
        let threads = self.options.threads;
        let describe = |(&number, actor): (&Id, &Actor)| {
            let Whereabouts { node, address, pid } = actor.whereabouts.clone();
            let cache = actor.totals.cache.filter(|cache| cache.hits + cache.misses > 0);
            ActorStats {
                number,
                node,
                address,
                pid,
                threads,
                share: dispatcher.share_of(number),
                samples: actor.samples,
                seconds_per_sample: actor.work / actor.samples.max(1) as f64,
                busy: (actor.work / threads as f64 / (now - actor.joined).max(1e-9)).min(1.0),
                fetched_bytes: actor.totals.traffic.bytes,
                cache_hit_rate: cache
                    .map(|cache| cache.hits as f64 / (cache.hits + cache.misses) as f64),
            }
        };
        RemoteStats {
            actors: self.actors.iter().map(describe).collect(),
            starting: self.starting.len(),
            fetched_bytes: self.totals().traffic.bytes,
            ..self.counts.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use feedline_scheduler::dispatcher::{Locality, Terms};

    use super::*;

    #[test]
    fn no_more_actors_start_once_good_samples_have_failed_on_every_one() {
        let options = ClusterOptions {
            min_workers: 1,
            max_workers: 1,
            threads: 1,
            idle_seconds: 1.0,
            max_bytes: 1,
        };
        let terms = Terms {
            locality: Locality::Free,
            weights: vec![1],
            local_threads: 0,
            memory: 1,
            batch_rows: 1,
        };
        let mut membership = Membership::new(options);
        let mut dispatcher = Dispatcher::new(terms);
        for hour in 0..10 {
            let now = 3600.0 * f64::from(hour);
            membership.autoscale(&mut dispatcher, Period::default(), 0, now);
            let id = membership.latest;
            let node = hour.to_string();
            membership.join(
                &mut dispatcher,
                id,
                Whereabouts { address: node.clone(), node, pid: 1 },
                now,
            );
            for _ in 0..MAX_FALSE_FAILURES {
                membership.disprove(&mut dispatcher, id, "no codec", now);
            }
        }
        assert_eq!(membership.latest, MAX_UNFIT);
        let warning = membership.reports.last().unwrap();
        assert!(warning.ends_with("no more are started. The latest error: no codec"));
    }
}
