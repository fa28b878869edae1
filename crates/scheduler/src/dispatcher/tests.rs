//! The dispatcher under a virtual clock, with a loop that takes each row as soon as its turn has
//! come.

use std::collections::{BTreeMap, HashMap, HashSet};

use feedline_core::seed::{Rng, combine};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const TICK: f64 = 0.005;
const SLOTS: u64 = 512;
const SAMPLES: u64 = 20_000;
const ROW_SECONDS: f64 = 0.004;

#[derive(Default)]
struct Actor {
    row_seconds: f64,
    free_at: f64,
    /// Each request's number, when it is answered, and its indices.
    requests: Vec<(u64, f64, Vec<u64>)>,
    cached: HashSet<u64>,
}

struct World {
    dispatcher: Dispatcher<u64>,
    actors: BTreeMap<Id, Actor>,
    now: f64,
    assigned: u64,
    /// The first row that the loop has not got, and the later ones that local threads have loaded.
    front: u64,
    made_here: HashMap<u64, u64>,
    local_free_at: f64,
    misses: u64,
    failing: f64,
    rng: Rng,
}

/// Each epoch has another order.
fn index(seq: u64) -> u64 {
    (seq % SAMPLES * [7919, 104_729, 15_485_863][(seq / SAMPLES % 3) as usize]) % SAMPLES
}

impl World {
    fn new(locality: Locality, local_threads: usize, speeds: &[f64]) -> Self {
        let weights = vec![1; SLOTS as usize];
        let dispatcher = Dispatcher::new(Terms {
            locality,
            weights,
            local_threads,
            memory: 1 << 30,
            batch_rows: 32,
        });
        let (actors, made_here) = Default::default();
        let [now, local_free_at, failing] = [0.0; 3];
        let mut world = Self {
            dispatcher,
            actors,
            now,
            assigned: 0,
            front: 0,
            made_here,
            local_free_at,
            misses: 0,
            failing,
            rng: Rng::new(0),
        };
        for (id, &row_seconds) in (1..).zip(speeds) {
            world.join(id, row_seconds);
        }
        world
    }

    fn join(&mut self, id: Id, row_seconds: f64) {
        self.actors.insert(id, Actor { row_seconds, ..Actor::default() });
        self.dispatcher.join(id, id.into(), 1);
    }

    fn tick(&mut self) {
        self.now += TICK;
        let dispatcher = &mut self.dispatcher;
        let now = self.now;
        for (&id, actor) in &mut self.actors {
            for (request, _, indices) in actor.requests.extract_if(.., |(_, due, _)| *due <= now) {
                let loaded = |index| {
                    if self.rng.uniform(0.0, 1.0) < self.failing {
                        Err(String::new())
                    } else {
                        Ok(index)
                    }
                };
                let rows: Vec<_> = indices
                    .into_iter()
                    .map(loaded)
                    .map(|loaded| (actor.row_seconds, loaded))
                    .collect();
                let bytes = 1000 * rows.len();
                dispatcher.answer((id, request), rows, bytes, now);
            }
        }
        while self.local_free_at <= now
            && let Some(seq) = dispatcher.first_local()
        {
            dispatcher.take_local(seq);
            assert_eq!(self.made_here.insert(seq, index(seq)), None);
            self.local_free_at = self.local_free_at.max(now - TICK) + ROW_SECONDS;
        }
        loop {
            let arrived = || {
                (dispatcher.first_arrived() == Some(self.front))
                    .then(|| dispatcher.take_arrived(1)[0])
            };
            let Some(got) = self.made_here.remove(&self.front).or_else(arrived) else { break };
            assert_eq!(got, index(self.front));
            self.front += 1;
        }
        assert!(dispatcher.first().is_none_or(|first| first >= self.front), "a row has come twice");
        for _ in 0..dispatcher.room().saturating_sub(self.made_here.len()) {
            let index = index(self.assigned);
            dispatcher.assign(
                self.assigned,
                Sample { index, rng_root: 0, slot: (combine(0, index) % SLOTS) as u16 },
            );
            self.assigned += 1;
        }
        let has_idle_thread = self.local_free_at <= now;
        let local_threads = dispatcher.terms.local_threads;
        for id in dispatcher.share(
            now,
            Situation {
                is_low: true,
                has_idle_thread,
                local_threads,
                local_row_seconds: Some(ROW_SECONDS),
            },
        ) {
            dispatcher.leave(id, true);
            self.actors.remove(&id);
        }
        while let Some((id, request, samples)) = dispatcher.request(now, true) {
            let actor = self.actors.get_mut(&id).unwrap();
            let indices: Vec<u64> = samples.iter().map(|sample| sample.index).collect();
            self.misses +=
                indices.iter().filter(|&&index| actor.cached.insert(index)).count() as u64;
            let work = actor.row_seconds * indices.len() as f64 * self.rng.uniform(0.7, 1.3);
            actor.free_at = actor.free_at.max(now + TICK) + work;
            actor.requests.push((request, actor.free_at + TICK, indices));
        }
    }

    /// The rate, in members of the usual speed, and the share of the rows that missed a cache.
    fn run(&mut self, rows: u64) -> (f64, f64) {
        let started = self.now;
        let first = self.front;
        let misses = self.misses;
        while self.front < first + rows {
            self.tick();
            assert!(self.now < started + 10.0 * ROW_SECONDS * rows as f64 + 60.0, "it is stuck");
        }
        (
            rows as f64 * ROW_SECONDS / (self.now - started),
            (self.misses - misses) as f64 / rows as f64,
        )
    }
}

#[test]
fn equal_members_are_all_used_and_keep_their_data() {
    for (locality, least) in [(Locality::Free, 8.7), (Locality::Cached, 7.9)] {
        let mut world = World::new(locality, 1, &[ROW_SECONDS; 8]);
        world.run(SAMPLES);
        let (rate, missed) = world.run(2 * SAMPLES);
        assert!(rate > least, "{locality:?}: {rate}");
        assert!(locality == Locality::Free || missed < 0.02, "{missed}");
        assert!((0.08..0.14).contains(&world.dispatcher.share_of(LOCAL)));
    }
}

#[test]
fn a_slow_or_stuck_actor_costs_little_more_than_its_share() {
    for locality in [Locality::Free, Locality::Cached] {
        for factor in [1.5, 10.0, 1e6] {
            let mut world = World::new(locality, 0, &[ROW_SECONDS; 8]);
            world.run(SAMPLES);
            world.actors.get_mut(&3).unwrap().row_seconds *= factor;
            let (rate, _) = world.run(2 * SAMPLES);
            assert!(rate > 6.5, "{locality:?}, {factor}: {rate}");
        }
    }
}

#[test]
fn an_actor_that_joins_takes_its_share_and_little_else_moves() {
    let mut world = World::new(Locality::Cached, 0, &[ROW_SECONDS; 7]);
    world.run(SAMPLES);
    world.join(8, ROW_SECONDS);
    let (rate, missed) = world.run(SAMPLES);
    assert!(rate > 7.0 && missed < 0.125 + 0.06, "{rate}, {missed}");
}

#[test]
fn a_stuck_actor_is_given_up_and_the_local_threads_take_over() {
    let mut world = World::new(Locality::Cached, 0, &[1e6]);
    let (rate, _) = world.run(SAMPLES);
    assert!(world.actors.is_empty() && rate > 0.5, "{rate}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 48, ..ProptestConfig::default() })]

    #[test]
    fn every_row_comes_once_whatever_happens_to_the_actors(
        locality in prop::sample::select(vec![Locality::Free, Locality::Blocks, Locality::Cached]),
        local_threads in 0usize..2,
        memory in prop::sample::select(vec![0, 20_000, 1 << 30]),
        failing in prop::sample::select(vec![0.0, 0.1]),
        events in prop::collection::vec((0u8..5, 1u32..5, 1u64..300), 1..16),
    ) {
        let mut world = World::new(locality, local_threads, &[]);
world.failing = failing;
world.dispatcher.terms.memory = memory;
        for ((event, nth, rows), id) in events.into_iter().zip(1..) {
            let chosen = world.actors.keys().cycle().nth(nth as usize).copied();
            match (event, chosen) {
                (0 | 1, _) | (_, None) => world.join(id, ROW_SECONDS * f64::from(nth * nth) / 4.0),
                (2 | 3, Some(id)) => {
                    world.actors.remove(&id);
                    world.dispatcher.leave(id, event == 2);
                }
                (_, Some(id)) => world.actors.get_mut(&id).unwrap().row_seconds = 1e6,
            }
            world.run(rows);
        }
    }
}
