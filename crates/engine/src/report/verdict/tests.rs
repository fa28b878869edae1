//! Verdicts on made-up figures, whose right answers follow by hand.

use serde_json::json;

use super::*;
use crate::measure::{Stage, Tally};
use crate::{ActorStats, RemoteStats};

/// Ten seconds at `rate` on four cores, under a loop that could take 1,000 samples a second.
/// Each stage has its seconds of computing and of waiting.
fn facts(rate: f64, workers: usize, stages: &[(&str, StageKind, f64, f64)]) -> Facts {
    let cost = |&(name, kind, cpu, blocked): &(&str, _, f64, f64)| {
        let is_cacheable = matches!(name, "read" | "DecodeImage");
        StageCost {
            stage: Stage { timer: 0, name: name.into(), kind, is_cacheable },
            wall: cpu + blocked,
            cpu,
            queued: 0.0,
        }
    };
    let (costs, samples): (Vec<StageCost>, f64) = (stages.iter().map(cost).collect(), 10.0 * rate);
    let recent = Tally {
        seconds: 10.0,
        waited: 10.0 - samples / 1000.0,
        batches: samples / 10.0,
        samples,
        made: samples,
        worker_seconds: 10.0 * workers as f64,
        cpu: samples * costs.iter().map(|cost| cost.cpu).sum::<f64>(),
        cpu_span: 10.0,
        cpu_made: samples,
        ..Tally::default()
    };
    let (batch_bytes, batch_budget, cache_room) = (1_000_000, 1 << 30, 1 << 40);
    let setup = Setup {
        workers,
        in_order: true,
        rows: 10,
        batch_bytes,
        batch_budget,
        cache_room,
        page_cache: 1 << 30,
        samples: 1000,
        stored_bytes: 1000.0,
        ..Setup::default()
    };
    Facts { cores: 4, recent, costs, setup, ..Facts::default() }
}

fn check(facts: &Facts, bottleneck: Bottleneck, change: serde_json::Value, rate: f64) {
    let verdict = facts.verdict().unwrap();
    assert_eq!(
        (verdict.bottleneck, &verdict.remedies[0].change),
        (bottleneck, &change),
        "{verdict:#?}"
    );
    assert!((verdict.remedies[0].samples_per_second / rate - 1.0).abs() < 0.03, "{verdict:#?}");
}

#[test]
fn a_loop_that_hardly_waits_is_its_own_limit() {
    let verdict = facts(990.0, 4, &[("DecodeImage", StageKind::Op, 1e-3, 0.0)]).verdict().unwrap();
    assert!(verdict.bottleneck == Bottleneck::Loop && verdict.remedies.is_empty());
    assert!(Facts::default().verdict().is_none());
}

#[test]
fn decoding_is_mended_by_workers_or_a_cache_as_far_as_that_fits() {
    let stages =
        [("DecodeImage", StageKind::Op, 12e-3, 0.0), ("Normalize", StageKind::Op, 8e-3, 0.0)];
    let mut all_cores = facts(200.0, 4, &stages);
    check(&all_cores, Bottleneck::Compute, json!({"cache": "auto"}), 500.0);
    all_cores.setup.cache_room = 500_000;
    check(&all_cores, Bottleneck::Compute, json!({"cache": "auto"}), 4.0 / 14e-3);
    check(&facts(50.0, 1, &stages), Bottleneck::Compute, json!({"workers": "auto"}), 200.0);
}

#[test]
fn the_gil_is_told_from_a_step_that_sleeps_half_the_time() {
    let mut half = facts(200.0, 2, &[("work", StageKind::Callable, 5e-3, 5e-3)]);
    half.recent.gil_tries = 100.0;
    check(&half, Bottleneck::Blocking, json!({"workers": "auto"}), 800.0);
    (half.recent.gil_held, half.quickest_call) = (95.0, 5e-3);
    check(&half, Bottleneck::Gil, json!({"executor": "process", "workers": 4}), 800.0);
    half.quickest_call = 10e-3;
    check(&half, Bottleneck::Gil, json!({"executor": "process", "workers": 8}), 800.0);
}

#[test]
fn idle_workers_are_put_down_to_memory_or_to_slow_samples() {
    let mut idle = facts(400.0, 16, &[("fetch", StageKind::Callable, 1e-4, 0.01)]);
    assert_eq!(idle.verdict().unwrap().bottleneck, Bottleneck::HandOver);
    (idle.recent.stalls, idle.recent.stalls_for_memory, idle.setup.batch_budget) =
        (10.0, 9.0, 1_000_000);
    check(&idle, Bottleneck::Memory, json!({"memory": 11_000_000}), 1000.0);
    idle.setup.batch_budget = 1 << 30;
    idle.tail = Some(Tail { median: 5e-3, longest: 0.5, share: 0.01, work: 0.5 });
    check(&idle, Bottleneck::SlowSamples, json!({"in_order": false, "max_slip": 75}), 1000.0);
}

#[test]
fn reads_that_wait_are_slow_storage() {
    let mut slow = facts(
        100.0,
        4,
        &[("read", StageKind::Read, 0.0, 0.032), ("Normalize", StageKind::Op, 8e-3, 0.0)],
    );
    (slow.recent.loads, slow.recent.load_seconds) = (1000.0, 40.0);
    check(&slow, Bottleneck::Storage, json!({"cache": "auto"}), 500.0);
    slow.setup.flight =
        Some(feedline_core::Flight { limit: 4, most: 4, queued: 9, is_fixed: true });
    check(&slow, Bottleneck::Storage, json!({"storage_options": {"requests": null}}), 500.0);
    slow.setup.is_sql = true;
    assert!(slow.more_requests().unwrap().action.starts_with("pass connections=8 to from_sql"));
}

#[test]
fn a_cache_that_outgrows_the_ram_is_as_quick_as_a_disk_or_keeps_the_records() {
    let stages = [("read", StageKind::Read, 0.0, 0.07), ("DecodeImage", StageKind::Op, 10e-3, 0.0)];
    let (mut slow, change) = (facts(50.0, 4, &stages), json!({"cache": "auto"}));
    (slow.recent.loads, slow.recent.load_seconds) = (500.0, 40.0);
    (slow.setup.is_remote, slow.setup.declared_cached_bytes) = (true, Some(1_000_000));
    check(&slow, Bottleneck::Storage, change.clone(), 1000.0);
    slow.setup.declared_cached_bytes = Some(2_000_000);
    check(&slow, Bottleneck::Storage, change.clone(), 500.0);
    assert!(slow.cache().unwrap().action.ends_with("a disk of 1.0 GB/s is then the limit"));
    slow.setup.declared_cached_bytes = Some(5_000_000);
    check(&slow, Bottleneck::Storage, change, 400.0);
    assert!(slow.cache().unwrap().action.ends_with("about 1.0 MB of disk"));
}

#[test]
fn no_cache_is_advised_where_reading_it_would_spare_little() {
    let mut local = facts(500.0, 1, &[("DecodeImage", StageKind::Op, 2e-3, 0.0)]);
    (local.setup.samples, local.setup.declared_cached_bytes) = (100, Some(1_200_000));
    assert!(local.cache().is_some());
    local.setup.samples = 100_000;
    assert!(local.cache().is_none());
}

#[test]
fn waits_that_the_probes_missed_are_for_a_core_as_far_as_the_system_says_so() {
    let mut facts = facts(500.0, 2, &[("DecodeImage", StageKind::Op, 1e-3, 0.0)]);
    let probed = feedline_core::meter::Probed { wall: 0.01, cpu: 0.01, queued: 0.0 };
    facts.recent.stages = vec![(20.0, probed)];
    for (queued, blocked) in [(0.0, 3e-3), (10.0, 1e-3), (99.0, 0.0)] {
        facts.recent.queued = queued;
        let cost = &costs(&[facts.costs[0].stage.clone()], &facts.recent)[0];
        assert!((cost.cpu - 1e-3).abs() + (cost.blocked() - blocked).abs() < 1e-9, "{cost:?}");
    }
}

#[test]
fn probes_that_met_too_many_waits_yield_to_the_workers_own_clocks() {
    let mut facts = facts(500.0, 2, &[("count_up", StageKind::Callable, 2e-3, 2e-3)]);
    let probed = feedline_core::meter::Probed { wall: 0.04, cpu: 0.008, queued: 0.0 };
    facts.recent.stages = vec![(20.0, probed)];
    for (computed, cpu) in [(0.0, 0.8e-3), (10.0, 2e-3), (99.0, 4e-3)] {
        facts.recent.computed = computed;
        let cost = &costs(&[facts.costs[0].stage.clone()], &facts.recent)[0];
        assert!((cost.cpu - cpu).abs() < 1e-9, "{cost:?}");
    }
}

#[test]
fn busy_actors_are_mended_by_more_and_idle_ones_blame_the_way_here() {
    let with_actors = |rate: f64, own_cpu: f64| {
        let mut facts = facts(rate, 8, &[("DecodeImage", StageKind::Op, 0.02, 0.0)]);
        let actors = vec![ActorStats { threads: 2, ..ActorStats::default() }; 4];
        facts.setup.remote = Some(RemoteStats { actors, max: 4, ..RemoteStats::default() });
        (facts.recent.cpu_elsewhere, facts.recent.cpu) =
            (facts.recent.cpu, own_cpu * facts.recent.samples);
        facts
    };
    check(&with_actors(400.0, 1e-3), Bottleneck::Compute, json!({}), 800.0);
    assert!(with_actors(400.0, 1e-3).verdict().unwrap().remedies[0].action.contains("max=8"));
    for (own_cpu, cause) in [(0.039, "this machine's cores"), (1e-3, "time to spare")] {
        let verdict = with_actors(100.0, own_cpu).verdict().unwrap();
        assert!(verdict.bottleneck == Bottleneck::HandOver && verdict.summary.contains(cause));
    }
}
