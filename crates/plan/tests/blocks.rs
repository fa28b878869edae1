//! The block shuffle: every sample once, within bounded windows, with each run read in order.

mod common;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use feedline_core::Block;
use feedline_plan::{BlockShuffleParams, Last, Layout, Order, Plan, Weights};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Each run is a list of its blocks' rows.
fn layout(runs: &[Vec<u64>]) -> Arc<Layout> {
    let block = |(at, &rows): (usize, &u64)| Block { rows, bytes: 1 << 20, continues: at > 0 };
    let blocks: Vec<Block> =
        runs.iter().flat_map(|run| run.iter().enumerate().map(block)).collect();
    Arc::new(Layout::new(&blocks, None))
}

fn plan(layout: &Arc<Layout>, params: BlockShuffleParams, rank: u64, world_size: u64) -> Plan {
    let samples = layout.start(layout.blocks());
    let order = Order::Block(layout.clone(), params);
    Plan { order, rank, ..common::plan(samples, 3, world_size, Last::Pad) }
}

/// The step and the index of each valid row.
fn rows(plan: &Plan, epoch: u64, start: u64) -> Vec<(u64, u64)> {
    let epoch = plan.epoch(epoch, start);
    let of_step =
        |step| epoch.batch(step, 0).filter(|row| row.valid).map(move |row| (step, row.index));
    (0..epoch.steps()).flat_map(of_step).collect()
}

fn runs() -> impl Strategy<Value = Vec<Vec<u64>>> {
    prop::collection::vec(prop::collection::vec(1..9u64, 1..7), 1..40)
}

fn block_params() -> impl Strategy<Value = BlockShuffleParams> {
    (1..7u64, 1..30u64, any::<bool>()).prop_map(|(lanes, window, keep)| BlockShuffleParams {
        lanes,
        window,
        keep,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn each_sample_comes_once_from_a_window_that_is_open(runs in runs(), params in block_params(), world in 1..6u64, start in 0..20u64) {
        let layout = layout(&runs);
        let whole = rows(&plan(&layout, params, 0, 1), 2, 0);
        let start = start % whole.len() as u64;
        let mut rest = Vec::new();
        for rank in 0..world {
            let plan = plan(&layout, params, rank, world);
            let epoch = plan.epoch(2, start);
            let mut open = HashMap::new();
            for window in epoch.windows().unwrap() {
                open.extend(epoch.indices_in(&window).into_iter().flatten().map(|index| (index, window.steps.clone())));
            }
            for (step, index) in rows(&plan, 2, start) {
                prop_assert!(open[&index].contains(&step));
                rest.push(index);
            }
        }
        rest.extend(whole[..start as usize].iter().map(|row| row.1));
        rest.sort_unstable();
        prop_assert!(rest.into_iter().eq(0..layout.start(layout.blocks())));
    }

    #[test]
    fn windows_are_bounded_and_never_go_back_in_a_run(runs in runs(), params in block_params()) {
        let layout = layout(&runs);
        let block_of = |index| (0..layout.blocks()).rfind(|&block| layout.start(block) <= index).unwrap();
        let run_of: Vec<usize> = runs.iter().enumerate().flat_map(|(at, run)| vec![at; run.len()]).collect();
        for partition in 0..params.lanes {
            let epoch = plan(&layout, params, partition, params.lanes).epoch(0, 0);
            let mut reached = HashMap::new();
            for window in epoch.windows().unwrap() {
                let blocks: BTreeSet<usize> = epoch.indices_in(&window).into_iter().flatten().map(block_of).collect();
                prop_assert!(blocks.len() as u64 <= 2 * params.window);
                for block in blocks {
                    prop_assert!(reached.insert(run_of[block], block).is_none_or(|earlier| earlier + 1 == block));
                }
            }
        }
    }

    #[test]
    fn weights_choose_the_same_samples_under_either_shuffle(runs in runs(), params in block_params(), pattern in prop::collection::vec(0..4u8, 1..9)) {
        let mut by_block = plan(&layout(&runs), params, 0, 1);
        let weights: Vec<f64> = std::iter::once(1).chain(pattern.into_iter().cycle()).take(by_block.samples as usize).map(f64::from).collect();
        by_block.weights = Some(Arc::new(Weights::new(&weights, |place| place).unwrap()));
        let [ours, full] = [by_block.clone(), Plan { order: Order::Full, ..by_block }].map(|plan| {
            let mut indices: Vec<u64> = rows(&plan, 1, 0).into_iter().map(|row| row.1).collect();
            indices.sort_unstable();
            indices
        });
        prop_assert!(ours.iter().all(|&index| weights[index as usize] > 0.0));
        prop_assert_eq!(ours, full);
    }
}

#[test]
fn world_sizes_that_divide_the_spare_partitions_share_one_order() {
    let layout = layout(&vec![vec![10]; 1000]);
    let params = |world| layout.shuffle_params(128 << 20, None, false, world);
    assert_eq!(
        [1, 2, 4, 8].map(params),
        [BlockShuffleParams { lanes: 8, window: 16, keep: false }; 4]
    );
    assert_eq!(params(3), BlockShuffleParams { lanes: 3, window: 128, keep: false });
    assert_eq!((params(8).readers(4), params(8).readers(16), params(8).readers(3)), (1, 2, 3));
}

/// Saved states point into this order, so it may change only with the plan's version.
#[test]
fn version_1_of_the_order_is_pinned() {
    let layout = layout(&[vec![2, 2, 1], vec![3], vec![1], vec![2, 1]]);
    let order =
        rows(&plan(&layout, BlockShuffleParams { lanes: 2, window: 2, keep: false }, 0, 1), 0, 0);
    assert_eq!(
        order.into_iter().map(|row| row.1).collect::<Vec<_>>(),
        [9, 0, 10, 1, 6, 3, 5, 2, 11, 8, 7, 4]
    );
}
