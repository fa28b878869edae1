//! What must hold under any delays, failures and stops.

use std::sync::Arc;

use feedline_core::Fingerprint;
use feedline_core::seed::Rng;
use feedline_plan::{Cursor, Last, State};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::simulation::{Delivery, Fate, ROW_BYTES, World};
use crate::{Chunks, OnError};

/// From microseconds to seconds, so that chunks, early starts and parking all happen.
fn random_world(seed: u64, fault_rate: f64) -> World {
    let mut rng = Rng::new(seed);
    let scale = 10f64.powf(rng.uniform(-6.0, -2.0));
    let slow_share = rng.uniform(0.0, 0.3);
    let mut cost = |_| {
        if rng.chance(slow_share) { rng.uniform(0.0, 1.0) } else { scale * rng.uniform(0.5, 2.0) }
    };
    let costs: Vec<f64> = (0..1 + seed % 150).map(&mut cost).collect();
    let sizes = costs.iter().map(|cost| (cost * 1e7) as u64).collect();
    let [batch, workers, buffer] = [8, 6, 10].map(|max| 1 + rng.below(max));
    let mut world = World::new(costs, batch, workers as usize, buffer as usize);
    world.plan.seed = seed;
    world.plan.world_size = 1 + rng.below(3);
    world.plan.last = if rng.chance(0.5) { Last::Keep } else { Last::Pad };
    world.policy.slip = rng.chance(0.7).then(|| [1, 2, 3, 7, u64::MAX][rng.below(5) as usize]);
    world.policy.chunks = if rng.chance(0.5) { Chunks::ForThreads } else { Chunks::Single };
    world.policy.has_timeout = rng.chance(0.3);
    world.declared = rng.chance(0.5);
    world.user_step *= rng.uniform(0.0, 2.0);
    if rng.chance(0.5) {
        world.sizes = Arc::new(sizes);
    }
    for fate in &mut world.fates {
        if rng.chance(fault_rate) {
            let times_out = world.policy.has_timeout && rng.chance(0.5);
            *fate = if times_out { Fate::TimesOutAfter(0.3) } else { Fate::FailsAfter(scale) };
        }
    }
    world.actors = rng.chance(0.25).then_some(seed);
    world
}

fn ranks(world: &World) -> impl Iterator<Item = World> {
    (0..world.plan.world_size).map(|rank| {
        let mut own = world.clone();
        own.plan.rank = rank;
        own
    })
}

fn valid_indices(deliveries: &[Delivery], epoch: u64) -> Vec<u64> {
    let batches = deliveries.iter().filter(|batch| batch.epoch == epoch);
    let rows = batches.flat_map(|batch| batch.indices.iter().zip(&batch.valid));
    let mut indices: Vec<u64> =
        rows.filter(|(_, valid)| **valid).map(|(&index, _)| index).collect();
    indices.sort_unstable();
    indices
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000,
        max_shrink_iters: 0, ..ProptestConfig::default()
    })]

    #[test]
    fn every_sample_comes_once_within_its_slip_and_in_equal_steps(seed: u64) {
        let world = random_world(seed, 0.03);
        let steps = world.plan.steps_from(0);
        let mut all = Vec::new();
        for rank in ranks(&world) {
            let mut run = rank.start(Cursor::default());
            run.run(3 * steps);
            prop_assert_eq!(&run.cursor, &Cursor::at(3, 0));
            for batch in &run.deliveries {
                let planned = rank.plan.epoch(batch.epoch, 0);
                let planned: Vec<u64> = planned.batch(batch.step, 0).map(|row| row.position).collect();
                prop_assert_eq!(batch.positions.len(), planned.len());
                let Some(slip) = world.policy.slip else {
                    prop_assert_eq!(&batch.positions, &planned);
                    continue;
                };
                for position in &batch.positions {
                    prop_assert!(batch.step.abs_diff(position / world.plan.stride()) <= slip);
                }
            }
            all.extend(run.deliveries);
        }
        for epoch in 0..3 {
            prop_assert!(valid_indices(&all, epoch).into_iter().eq(0..world.plan.samples));
        }
    }

    #[test]
    fn stops_and_resumes_at_other_world_sizes_lose_and_repeat_nothing(seed: u64) {
        let mut world = random_world(seed, 0.02);
        let mut rng = Rng::new(!seed);
        let mut cursor = Cursor::default();
        let mut all = Vec::new();
        while cursor.epoch() == 0 {
            let steps = (1 + rng.below(6)).min(world.plan.steps_from(cursor.position()));
            let mut states = Vec::new();
            for rank in ranks(&world) {
                let mut run = rank.start(cursor.clone());
                run.run(steps);
                let slip = world.policy.slip.unwrap_or(0);
                states.push(State::new(&rank.plan, Fingerprint::default(), &run.cursor, slip).to_json());
                all.extend(run.deliveries);
            }
world.plan.world_size = 1 + rng.below(4);
world.plan.batch_size = 1 + rng.below(6);
            world.policy.slip = rng.chance(0.8).then(|| 1 + rng.below(5));
            let state = State::from_json(&format!("[{}]", states.join(",")))?;
            cursor = state.resume(&world.plan, Fingerprint::default())?.cursor;
        }
        prop_assert!(valid_indices(&all, 0).into_iter().eq(0..world.plan.samples));
    }

    #[test]
    fn no_sample_is_started_twice_and_memory_stays_within_the_budget(seed: u64) {
        let mut world = random_world(seed, 0.0);
world.declared = true;
world.plan.world_size = 1;
world.plan.last = Last::Keep;
        let mut run = world.start(Cursor::default());
        run.run(2 * world.plan.steps_from(0));
        let budget = world.buffer * world.plan.largest_batch() as usize * ROW_BYTES;
        prop_assert!(run.scheduler.window().peak_bytes() <= budget);
        if world.actors.is_some() {
            return Ok(()); // What they lose is started again.
        }
        // Two epochs were delivered, and up to two more are in flight.
        let mut starts = vec![0; world.fates.len()];
for &(_, index) in &run.starts {
starts[index as usize] += 1;
}
        prop_assert!(starts.iter().all(|count| (2..=4).contains(count)));
        let ahead = run.starts.len() - 2 * world.fates.len();
        prop_assert!(ahead * ROW_BYTES <= budget);
    }

    #[test]
    fn in_order_errors_come_in_the_order_of_their_rows(seed: u64) {
        let mut world = random_world(seed, 0.1);
world.policy.slip = None;
world.plan.world_size = 1;
        let epoch = world.plan.epoch(0, 0);
        let steps = world.plan.steps_from(0);
        let planned = (0..steps).flat_map(|step| epoch.batch(step, 0)).filter(|row| row.valid);
        let is_bad = |index: &u64| !matches!(world.fates[*index as usize], Fate::Takes(_));
        let bad: Vec<u64> = planned.map(|row| row.index).filter(is_bad).collect();
        let mut run = world.start(Cursor::default());
        run.run(steps);
        prop_assert_eq!(run.errors, bad);
    }

    #[test]
    fn samples_that_time_out_are_replaced_and_no_others(seed: u64) {
        let mut world = random_world(seed, 0.0);
        let mut rng = Rng::new(!seed);
world.policy.has_timeout = true;
world.on_error = OnError::Replace;
        world.plan.world_size = 1;
        let stuck: Vec<u64> = (1..world.plan.samples).filter(|_| rng.chance(0.05)).collect();
for &index in &stuck {
world.fates[index as usize] = Fate::TimesOutAfter(0.5);
}
        let mut run = world.start(Cursor::default());
        run.run(world.plan.steps_from(0));
        let others = (0..world.plan.samples).filter(|index| !stuck.contains(index));
        prop_assert!(run.errors.is_empty());
        prop_assert!(valid_indices(&run.deliveries, 0).into_iter().eq(others));
    }
}

#[test]
fn a_row_whose_stand_ins_all_time_out_is_an_error() {
    let mut world = World::new(vec![1e-3; 40], 40, 1, 1);
    world.policy.has_timeout = true;
    world.on_error = OnError::Replace;
    world.fates.fill(Fate::TimesOutAfter(1.0));
    let mut run = world.start(Cursor::default());
    run.run(1);
    assert_eq!(run.errors.first(), Some(&run.starts[9].1));
}
