//! Resuming runs in which samples overtook one another.

mod common;

use std::collections::BTreeMap;

use feedline_core::Fingerprint;
use feedline_core::seed::Rng;
use feedline_plan::{Backlog, Cursor, Last, Plan, State};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::common::plan;

/// One step of a rank: the rows that are due, and a random choice of those that may come early.
fn random_step(plan: &Plan, cursor: &mut Cursor, slip: u64, rng: &mut Rng) -> Vec<u64> {
    let epoch = plan.rest_of_epoch(cursor);
    let rows =
        (0..epoch.steps()).flat_map(|step| (0..epoch.rows(step)).map(move |row| (step, row)));
    let mut allowed: Vec<_> = rows
        .map(|(step, row)| (epoch.allowed_steps(step, row, slip), epoch.row(step, row).position))
        .filter(|(steps, _)| *steps.start() == 0)
        .map(|(steps, position)| (*steps.end() > 0, rng.bits(), position))
        .collect();
    allowed.sort_unstable();
    let positions: Vec<u64> = allowed[..epoch.rows(0)].iter().map(|row| row.2).collect();
    assert!(allowed[positions.len()..].iter().all(|&(may_wait, ..)| may_wait));
    assert!(cursor.advance_with(plan, &positions));
    positions
}

/// Runs every rank for up to `steps`. Returns each valid position with its step, and the states.
fn run(
    plan: &Plan,
    from: &Cursor,
    steps: u64,
    slip: u64,
    seed: u64,
) -> (Vec<(u64, u64)>, Vec<String>) {
    let mut rng = Rng::new(seed);
    let mut seen = Vec::new();
    let mut states = Vec::new();
    for rank in 0..plan.world_size {
        let plan = Plan { rank, ..plan.clone() };
        let mut cursor = from.clone();
        for _ in 0..steps.min(plan.steps_from(from.position())) {
            let step = cursor.position() / plan.stride();
            let positions = random_step(&plan, &mut cursor, slip, &mut rng);
            seen.extend(positions.into_iter().filter(|&at| at < plan.samples).map(|at| (at, step)));
        }
        cursor.end_epoch_if_done(&plan);
        states.push(State::new(&plan, Fingerprint::default(), &cursor, slip).to_json());
    }
    (seen, states)
}

fn load(plan: &Plan, states: &[String]) -> feedline_core::Result<feedline_plan::Resumed> {
    State::from_json(&format!("[{}]", states.join(",")))?.resume(plan, Fingerprint::default())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_chain_of_resumes_gives_each_sample_once(
        samples in 1u64..200, seed: u64, pad: bool,
        legs in prop::collection::vec((1u64..7, 1u64..5, 0u64..6, 0u64..5), 1..6)
    ) {
        let last = if pad { Last::Pad } else { Last::Keep };
        let mut cursor = Cursor::default();
        let mut seen = Vec::new();
        for (batch, world, steps, slip) in legs.into_iter().chain([(3, 2, u64::MAX, 2)]) {
            let plan = plan(samples, batch, world, last);
            if cursor.epoch() == 0 {
                let (rows, states) = run(&plan, &cursor, steps, slip, seed);
                seen.extend(rows.iter().map(|&(position, _)| position));
                let resumed = load(&plan, &states)?;
                prop_assert!(resumed.warning.is_none());
                cursor = resumed.cursor;
            }
        }
        seen.sort_unstable();
        prop_assert!(seen.into_iter().eq(0..samples));
    }

    #[test]
    fn the_slip_bound_holds_across_resumes(
        samples in 1u64..200, batch in 1u64..5, world in 1u64..4, steps in 1u64..4, slip in 0u64..5,
        seed: u64
    ) {
        let plan = plan(samples, batch, world, Last::Keep);
        let mut cursor = Cursor::default();
        while cursor.epoch() == 0 {
            let (rows, states) = run(&plan, &cursor, steps, slip, seed);
            for (position, step) in rows {
                prop_assert!(step.abs_diff(position / plan.stride()) <= slip);
            }
            cursor = load(&plan, &states)?.cursor;
        }
    }

    #[test]
    fn one_state_of_several_loses_nothing_and_says_what_it_repeats(
        samples in 100u64..200, steps in [0u64..5, 1u64..5], slip in 1u64..4, seed: u64
    ) {
        let plan = plan(samples, 3, 3, Last::Keep);
        let (mut rows, states) = run(&plan, &Cursor::default(), steps[0], slip, seed);
        let (more, states) = run(&plan, &load(&plan, &states)?.cursor, steps[1], slip, seed);
        let resumed = load(&plan, &states[1..2])?;
        prop_assert_eq!(&resumed.cursor, &load(&plan, &states[..1])?.cursor);
        rows.extend(more);
        rows.extend(run(&plan, &resumed.cursor, u64::MAX, slip, seed).0);
        let counts: BTreeMap<u64, u64> = rows.iter().copied().collect();
        prop_assert!(counts.into_keys().eq(0..samples));
        let repeats = rows.len() as u64 - samples;
        prop_assert_eq!(repeats, steps[1].min(slip) * plan.stride());
        let told = format!("repeats {repeats} samples");
        prop_assert!(resumed.warning.is_some_and(|warning| warning.contains(&told)));
    }
}

#[test]
fn a_batch_that_is_not_due_is_refused() {
    let plan = plan(20, 2, 2, Last::Keep);
    let mut cursor = Cursor::default();
    assert!(cursor.advance_with(&plan, &[6, 0]));
    for wrong in
        [&[0, 2][..], &[2, 6], &[2, 5], &[2, 2], &[2], &[2, 4, 8], &[2, 20], &[2, u64::MAX]]
    {
        assert!(!cursor.advance_with(&plan, wrong), "{wrong:?}");
    }
    assert_eq!(cursor.overtaken(), Backlog { position: 4, owed: vec![2], early: vec![6] });
}

#[test]
fn version_1_of_an_out_of_order_state_is_pinned() {
    let text = concat!(
        r#"{"version":1,"plan":{"version":1,"shuffle":"full","seed":7,"blocks":null,"#,
        r#""balance":null,"weights":null,"repeats":null,"buckets":null},"fingerprint":{"samples":20,"#,
        r#""keys":"0000000000000000","sizes":"0000000000000000","selection":"0000000000000000"},"#,
        r#""epoch":4,"position":4,"resumed":"{\"position\":2,\"owed\":[1],\"early\":[9]}","#,
        r#""out_of_order":"{\"world_size\":1,\"settled\":2,"#,
        r#"\"ranks\":[{\"rank\":0,\"owed\":[3],\"early\":[5]}]}","listing":null}"#
    );
    let plan = plan(20, 2, 1, Last::Keep);
    let mut cursor = Cursor::resuming(4, Backlog { position: 2, owed: vec![1], early: vec![9] });
    assert!(cursor.advance_with(&plan, &[4, 1]));
    assert_eq!(State::new(&plan, Fingerprint::default(), &cursor, 3).to_json(), text);
    let left = Backlog { position: 4, owed: vec![2, 3], early: vec![4, 9] };
    assert_eq!(load(&plan, &[text.into()]).unwrap().cursor, Cursor::resuming(4, left));

    for (good, bad) in [
        ("[3]", "[]"),
        ("[3]", "[4]"),
        ("[3]", "[0]"),
        ("[5]", "[20]"),
        ("[9]", "[1]"),
        (r#"rank\":0"#, r#"rank\":1"#),
        (r#"settled\":2"#, r#"settled\":5"#),
    ] {
        assert!(load(&plan, &[text.replace(good, bad)]).is_err(), "{bad}");
    }
}
