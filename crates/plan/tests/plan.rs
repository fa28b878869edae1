//! The plan's promises: every sample once, equal steps, exact resume, a fair shuffle.

mod common;

use std::collections::{HashMap, HashSet};

use feedline_core::Fingerprint;
use feedline_plan::{Cursor, Last, Permutation, Plan, Planned, State};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::common::plan;

/// Every rank's rows for up to `steps` steps from `start`.
fn deliver(plan: &Plan, start: u64, steps: u64) -> Vec<Planned> {
    let mut rows = Vec::new();
    for rank in 0..plan.world_size {
        let epoch = Plan { rank, ..plan.clone() }.epoch(3, start);
        assert_eq!(epoch.steps(), plan.steps_from(start));
        for step in 0..epoch.steps().min(steps) {
            let batch: Vec<Planned> = epoch.batch(step, 0).collect();
            assert!((1..=plan.largest_batch()).contains(&(batch.len() as u64)));
            if plan.last != Last::Keep || step + 1 < epoch.steps() {
                assert_eq!(batch.len() as u64, plan.batch_size);
            }
            assert!(batch.iter().all(|row| row.position % plan.world_size == rank));
            rows.extend(batch);
        }
    }
    rows.sort_by_key(|row| row.position);
    rows
}

fn valid_indices(rows: &[Planned]) -> Vec<u64> {
    rows.iter().filter(|row| row.valid).map(|row| row.index).collect()
}

fn whole_order(samples: u64) -> Vec<u64> {
    valid_indices(&deliver(&plan(samples, 1, 1, Last::Keep), 0, u64::MAX))
}

fn any_last() -> impl Strategy<Value = Last> {
    prop::sample::select(vec![Last::Keep, Last::Pad, Last::Drop])
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_permutation_gives_each_item_once(len in 1u64..3000, key: u64) {
        let order = Permutation::new(len, key);
        let mut items: Vec<u64> = (0..len).map(|position| order.get(position)).collect();
        items.sort_unstable();
        prop_assert!(items.into_iter().eq(0..len));
    }

    #[test]
    fn ranks_share_one_global_order(
        samples in 1u64..300, batch in 1u64..20, world in 1u64..9, last in any_last()
    ) {
        let plan = plan(samples, batch, world, last);
        let rows = deliver(&plan, 0, u64::MAX);
        let kept = if last == Last::Drop { samples - samples % plan.stride() } else { samples };
        prop_assert_eq!(valid_indices(&rows), &whole_order(samples)[..kept as usize]);
        if last == Last::Keep {
            prop_assert!(rows.iter().filter(|row| !row.valid).count() < world as usize);
        }
    }

    #[test]
    fn resuming_with_other_ranks_and_batches_completes_the_order(
        samples in 1u64..300, batches in [1u64..20, 1u64..20], worlds in [1u64..9, 1u64..9],
        stop in 0u64..40
    ) {
        let before = plan(samples, batches[0], worlds[0], Last::Keep);
        let after = plan(samples, batches[1], worlds[1], Last::Pad);
        let stop = stop % before.steps_from(0);
        let mut cursor = Cursor::at(3, 0);
        (0..stop).for_each(|_| cursor.advance(&before));
        let saved = State::new(&before, Fingerprint::default(), &cursor, 0).to_json();
        let cursor = State::from_json(&saved)?.resume(&after, Fingerprint::default())?.cursor;
        let mut seen = valid_indices(&deliver(&before, 0, stop));
        seen.extend(valid_indices(&deliver(&after, cursor.position(), u64::MAX)));
        prop_assert_eq!(seen, whole_order(samples));
    }
}

/// Whether `counts` are as even as chance would make them, within five standard deviations.
fn looks_uniform(counts: impl Iterator<Item = u64>, cells: usize) -> bool {
    let counts: Vec<f64> = counts.map(|count| count as f64).collect();
    let expected = counts.iter().sum::<f64>() / cells as f64;
    let chi_squared: f64 = counts.iter().map(|count| (count - expected).powi(2) / expected).sum();
    let freedom = (cells - 1) as f64;
    counts.len() == cells && (chi_squared - freedom).abs() < 5.0 * (2.0 * freedom).sqrt()
}

#[test]
fn every_order_of_a_tiny_dataset_is_equally_likely() {
    let mut counts = HashMap::new();
    for key in 0..60_000 {
        let order = Permutation::new(5, key);
        *counts.entry([0, 1, 2, 3, 4].map(|position| order.get(position))).or_insert(0) += 1;
    }
    assert!(looks_uniform(counts.into_values(), 120));
}

#[test]
fn neighbours_in_the_order_are_unrelated() {
    for (len, gap) in [(1 << 20, 1), (1_281_167, 1), (1 << 20, 1024), (60_000, 8)] {
        let order = Permutation::new(len, 5);
        let bucket = |position| (order.get(position) * 16 / len) as usize;
        let mut counts = [0; 256];
        (0..len - gap).for_each(|p| counts[bucket(p) * 16 + bucket(p + gap)] += 1);
        assert!(looks_uniform(counts.into_iter(), 256), "{len} {gap}");
    }
}

#[test]
fn a_huge_plan_needs_no_memory_per_sample() {
    for samples in [1_000_000_000, 1 << 62] {
        let plan = plan(samples, 256, 8, Last::Keep);
        plan.check().unwrap();
        let epoch = plan.epoch(0, 0);
        let batch: HashSet<u64> = epoch.batch(epoch.steps() - 2, 0).map(|row| row.index).collect();
        assert_eq!(batch.len(), 256);
        assert!(batch.iter().all(|&index| index < samples));
    }
}

/// Saved states point into this order, so it may change only with the plan's version.
#[test]
fn version_1_of_the_order_is_pinned() {
    assert_eq!(whole_order(10), [4, 7, 8, 3, 5, 2, 9, 6, 1, 0]);
    let first = plan(1_000_000_000, 1, 1, Last::Keep).epoch(0, 0).batch(0, 0).next().unwrap();
    assert_eq!(first.index, 16465493);
}

#[test]
fn version_1_of_the_state_is_pinned() {
    let text = concat!(
        r#"{"version":1,"plan":{"version":1,"shuffle":"full","seed":7,"blocks":null,"#,
        r#""balance":null,"weights":null,"repeats":null,"buckets":null},"fingerprint":{"samples":10,"#,
        r#""keys":"0000000000000001","sizes":"0000000000000002","selection":"0000000000000003"},"#,
        r#""epoch":4,"position":6,"resumed":null,"out_of_order":null,"listing":null}"#
    );
    let plan = plan(10, 2, 1, Last::Keep);
    let fingerprint = Fingerprint { keys: 1, sizes: 2, selection: 3 };
    assert_eq!(State::new(&plan, fingerprint, &Cursor::at(4, 6), 0).to_json(), text);
    assert_eq!(
        State::from_json(text).unwrap().resume(&plan, fingerprint).unwrap().cursor,
        Cursor::at(4, 6)
    );
}
