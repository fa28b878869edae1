//! How little the user waits, on the workloads of the benchmarks and with no overhead.

use std::sync::Arc;

use feedline_core::seed::Rng;
use feedline_plan::Cursor;

use super::simulation::{Fate, World};

fn lognormal(median: f64, sigma: f64, rng: &mut Rng) -> f64 {
    let radius = (-2.0 * (1.0 - rng.uniform(0.0, 1.0)).ln()).sqrt();
    median * (sigma * radius * rng.uniform(0.0, std::f64::consts::TAU).cos()).exp()
}

fn speech(rng: &mut Rng) -> World {
    let costs = (0..24 * 144).map(|_| if rng.chance(0.2) { 0.105 } else { 0.005 });
    World::new(costs.collect(), 24, 12, 24)
}

fn heavy_tail(rng: &mut Rng) -> World {
    let costs =
        (0..24 * 336).map(|_| if rng.chance(0.01) { 0.5 } else { lognormal(0.005, 0.5, rng) });
    World::new(costs.collect(), 24, 12, 24)
}

fn volumes(rng: &mut Rng) -> World {
    World::new((0..168).map(|_| lognormal(0.05, 1.0, rng)).collect(), 2, 12, 24)
}

/// The mean over ten seeds of the utilisation in `epochs` epochs, after `unmeasured` ones.
fn utilisation(
    make: fn(&mut Rng) -> World,
    change: fn(&mut World),
    unmeasured: u64,
    epochs: u64,
) -> f64 {
    let of_seed = |seed| {
        let mut world = make(&mut Rng::new(seed));
        change(&mut world);
        let mut run = world.start(Cursor::default());
        let steps = world.plan.steps_from(0);
        run.run(unmeasured * steps);
        run.run(epochs * steps)
    };
    (0..10).map(of_seed).sum::<f64>() / 10.0
}

#[test]
fn out_of_order_the_user_hardly_waits() {
    let free = |world: &mut World| world.policy.slip = Some(24);
    assert!(utilisation(speech, free, 0, 1) > 0.99);
    assert!(utilisation(heavy_tail, free, 0, 1) > 0.99);
    assert!(utilisation(volumes, free, 0, 10) > 0.975);
}

#[test]
fn in_order_the_buffer_and_learnt_costs_hide_slow_samples() {
    assert!(utilisation(speech, |_| {}, 0, 2) > 0.98);
    assert!(utilisation(heavy_tail, |_| {}, 0, 1) > 0.93);
    assert!(utilisation(volumes, |_| {}, 0, 10) > 0.94);
}

#[test]
fn learnt_costs_make_up_for_a_small_buffer() {
    assert!(utilisation(heavy_tail, |world| world.buffer = 8, 1, 1) > 0.99);
    let first_come = |world: &mut World| (world.buffer, world.policy.predicts) = (8, false);
    assert!(utilisation(heavy_tail, first_come, 1, 1) < 0.55);
}

#[test]
fn sizes_do_so_in_the_first_epoch() {
    let with_sizes = |world: &mut World| {
        let size = |fate: &Fate| if *fate == Fate::Takes(0.5) { 4_000_000 } else { 100_000 };
        world.sizes = Arc::new(world.fates.iter().map(size).collect());
        world.buffer = 8;
    };
    assert!(utilisation(heavy_tail, with_sizes, 0, 1) > 0.9);
}

#[test]
fn the_next_epoch_is_ready_when_this_one_ends() {
    let world = World::new(vec![0.01; 64], 8, 2, 4);
    let mut run = world.start(Cursor::default());
    run.run(8);
    assert!(run.run(24) > 0.9999);
}

#[test]
fn predicted_slow_samples_leave_a_worker_to_the_others() {
    // All the slow samples come first, and their sizes show it.
    let costs: Vec<f64> =
        (0..400).map(|index| if (40..52).contains(&index) { 1.0 } else { 0.002 }).collect();
    let mut world = World::new(costs.clone(), 4, 4, 8);
    world.sizes = Arc::new(costs.iter().map(|cost| (cost * 1e7) as u64).collect());
    world.plan.order = feedline_plan::Order::Kept;
    world.policy.slip = Some(1000);
    world.user_step = 0.01;
    let mut run = world.start(Cursor::default());
    run.run(90);
    let longest_gap =
        run.deliveries.windows(2).map(|pair| pair[1].time - pair[0].time).fold(0.0, f64::max);
    assert!(longest_gap < 0.05, "{longest_gap}");
}

#[test]
fn the_buffer_deepens_for_a_sample_that_holds_up_the_user() {
    let mut costs = vec![0.01; 4000];
    costs[100] = 3.0;
    costs[2000] = 3.0;
    let mut world = World::new(costs, 8, 4, 1000);
    world.plan.order = feedline_plan::Order::Kept;
    world.policy.predicts = false;
    world.user_step = 0.05;
    let mut run = world.start(Cursor::default());
    assert!(run.run(100) < 0.8);
    assert!(run.scheduler.window().depth() > 32);
    assert!(run.run(400) > 0.99);
}

#[test]
fn after_one_epoch_even_wild_costs_are_hidden() {
    assert!(utilisation(volumes, |_| {}, 1, 4) > 0.98);
    assert!(utilisation(volumes, |world| world.policy.slip = Some(24), 1, 4) > 0.99);
}

#[test]
fn slow_samples_that_start_early_do_not_come_in_lumps() {
    let costs = (0..6400).map(|index| if index % 10 == 0 { 0.02 } else { 1e-4 });
    let mut world = World::new(costs.collect(), 64, 16, 32);
    world.plan.order = feedline_plan::Order::Kept;
    world.policy.slip = Some(24);
    world.user_step = 0.03;
    let mut run = world.start(Cursor::default());
    run.run(300);
    for batch in &run.deliveries[100..] {
        let slow = batch.indices.iter().filter(|&index| index % 10 == 0).count();
        assert!(slow <= 20, "{slow} in step {} of epoch {}", batch.step, batch.epoch);
    }
}
