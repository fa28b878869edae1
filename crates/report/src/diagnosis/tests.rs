//! Diagnoses of synthetic measurements, whose correct results can be worked out on paper.

use feedline_telemetry::{ActorStats, Counters, RemoteStats, Stage};
use serde_json::json;

use super::*;

/// Ten seconds at `rate` on four cores, with a loop that could consume 1,000 samples per second.
/// Each stage has a name, a kind, CPU seconds and blocked seconds.
fn profile(rate: f64, workers: usize, stages: &[(&str, StageKind, f64, f64)]) -> Profile {
    let cost = |&(name, kind, cpu, blocked): &(&str, _, f64, f64)| {
        let is_cacheable = matches!(name, "read" | "DecodeImage");
        StageCost {
            stage: Stage { timer: 0, name: name.into(), kind, is_cacheable },
            wall: cpu + blocked,
            cpu,
            queued: 0.0,
        }
    };
    let costs: Vec<StageCost> = stages.iter().map(cost).collect();
    let samples: f64 = 10.0 * rate;
    let recent = Counters {
        seconds: 10.0,
        waited: 10.0 - samples / 1000.0,
        batches: samples / 10.0,
        samples,
        processed: samples,
        worker_seconds: 10.0 * workers as f64,
        cpu: samples * costs.iter().map(|cost| cost.cpu).sum::<f64>(),
        cpu_span: 10.0,
        cpu_processed: samples,
        ..Counters::default()
    };
    let batch_bytes = 1_000_000;
    let batch_budget = 1 << 30;
    let cache_room = 1 << 40;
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
    Profile { cores: 4, recent, costs, setup, ..Profile::default() }
}

fn check(profile: &Profile, bottleneck: Bottleneck, change: serde_json::Value, rate: f64) {
    let diagnosis = profile.diagnose().unwrap();
    assert_eq!(
        (diagnosis.bottleneck, &diagnosis.remedies[0].change),
        (bottleneck, &change),
        "{diagnosis:#?}"
    );
    assert!((diagnosis.remedies[0].samples_per_second / rate - 1.0).abs() < 0.03, "{diagnosis:#?}");
}

#[test]
fn a_loop_that_rarely_waits_is_the_bottleneck() {
    let diagnosis =
        profile(990.0, 4, &[("DecodeImage", StageKind::Op, 1e-3, 0.0)]).diagnose().unwrap();
    assert!(diagnosis.bottleneck == Bottleneck::Loop && diagnosis.remedies.is_empty());
    assert!(Profile::default().diagnose().is_none());
}

#[test]
fn slow_decoding_needs_workers_or_a_cache() {
    let stages =
        [("DecodeImage", StageKind::Op, 12e-3, 0.0), ("Normalize", StageKind::Op, 8e-3, 0.0)];
    let mut all_cores = profile(200.0, 4, &stages);
    check(&all_cores, Bottleneck::Compute, json!({"cache": "auto"}), 500.0);
    all_cores.setup.cache_room = 500_000;
    check(&all_cores, Bottleneck::Compute, json!({"cache": "auto"}), 4.0 / 14e-3);
    check(&profile(50.0, 1, &stages), Bottleneck::Compute, json!({"workers": "auto"}), 200.0);
}

#[test]
fn gil_contention_is_distinguished_from_a_sleeping_transform() {
    let mut half = profile(200.0, 2, &[("work", StageKind::Callable, 5e-3, 5e-3)]);
    half.recent.gil_tries = 100.0;
    check(&half, Bottleneck::Blocking, json!({"workers": "auto"}), 800.0);
    half.recent.gil_held = 95.0;
    half.min_call_seconds = 5e-3;
    check(&half, Bottleneck::Gil, json!({"executor": "process", "workers": 4}), 800.0);
    half.min_call_seconds = 10e-3;
    check(&half, Bottleneck::Gil, json!({"executor": "process", "workers": 8}), 800.0);
}

#[test]
fn a_loop_that_waits_for_the_gil_in_its_steps_is_not_the_bottleneck() {
    let mut serialised = profile(1000.0, 4, &[("work", StageKind::Callable, 1e-3, 3e-3)]);
    assert_eq!(serialised.diagnose().unwrap().bottleneck, Bottleneck::Gil);
    // Workers that get ahead of the loop will soon be idle.
    serialised.recent.samples /= 2.0;
    assert_eq!(serialised.diagnose().unwrap().bottleneck, Bottleneck::Loop);
}

#[test]
fn idle_workers_are_attributed_to_memory_or_to_slow_samples() {
    let mut idle = profile(400.0, 16, &[("fetch", StageKind::Callable, 1e-4, 0.01)]);
    assert_eq!(idle.diagnose().unwrap().bottleneck, Bottleneck::HandOver);
    idle.recent.stalls = 10.0;
    idle.recent.stalls_for_memory = 9.0;
    idle.setup.batch_budget = 1_000_000;
    check(&idle, Bottleneck::Memory, json!({"memory": 11_000_000}), 1000.0);
    idle.setup.batch_budget = 1 << 30;
    idle.tail = Some(Tail { median: 5e-3, max: 0.5, share: 0.01, work: 0.5 });
    check(&idle, Bottleneck::SlowSamples, json!({"in_order": false, "max_slip": 75}), 1000.0);
}

#[test]
fn reads_that_wait_are_slow_storage() {
    let mut slow = profile(
        100.0,
        4,
        &[("read", StageKind::Read, 0.0, 0.032), ("Normalize", StageKind::Op, 8e-3, 0.0)],
    );
    slow.recent.loads = 1000.0;
    slow.recent.load_seconds = 40.0;
    check(&slow, Bottleneck::Storage, json!({"cache": "auto"}), 500.0);
    slow.setup.flight =
        Some(feedline_core::LoadLimit { limit: 4, max: 4, queued: 9, is_fixed: true });
    check(&slow, Bottleneck::Storage, json!({"storage_options": {"requests": null}}), 500.0);
    slow.setup.is_sql = true;
    assert!(slow.more_requests().unwrap().action.starts_with("pass connections=8 to from_sql"));
}

#[test]
fn a_cache_that_exceeds_ram_is_disk_bound_or_stores_encoded_records() {
    let stages = [("read", StageKind::Read, 0.0, 0.07), ("DecodeImage", StageKind::Op, 10e-3, 0.0)];
    let mut slow = profile(50.0, 4, &stages);
    let change = json!({"cache": "auto"});
    slow.recent.loads = 500.0;
    slow.recent.load_seconds = 40.0;
    slow.setup.is_remote = true;
    slow.setup.declared_cached_bytes = Some(1_000_000);
    check(&slow, Bottleneck::Storage, change.clone(), 1000.0);
    slow.setup.declared_cached_bytes = Some(2_000_000);
    check(&slow, Bottleneck::Storage, change.clone(), 500.0);
    assert!(slow.cache().unwrap().action.ends_with("a disk of 1.0 GB/s is then the bottleneck"));
    slow.setup.declared_cached_bytes = Some(5_000_000);
    check(&slow, Bottleneck::Storage, change, 400.0);
    assert!(slow.cache().unwrap().action.ends_with("about 1.0 MB of disk"));
}

#[test]
fn no_cache_is_recommended_if_it_saves_little() {
    let mut local = profile(500.0, 1, &[("DecodeImage", StageKind::Op, 2e-3, 0.0)]);
    local.setup.samples = 100;
    local.setup.declared_cached_bytes = Some(1_200_000);
    assert!(local.cache().is_some());
    local.setup.samples = 100_000;
    assert!(local.cache().is_none());
}

#[test]
fn system_clocks_correct_waits_that_sampling_missed() {
    let mut profile = profile(500.0, 2, &[("DecodeImage", StageKind::Op, 1e-3, 0.0)]);
    let probed = feedline_core::meter::Probed { wall: 0.01, cpu: 0.01, queued: 0.0 };
    profile.recent.stages = vec![(20.0, probed)];
    for (queued, blocked) in [(0.0, 3e-3), (10.0, 1e-3), (99.0, 0.0)] {
        profile.recent.queued = queued;
        let cost = &costs(&[profile.costs[0].stage.clone()], &profile.recent)[0];
        assert!((cost.cpu - 1e-3).abs() + (cost.blocked() - blocked).abs() < 1e-9, "{cost:?}");
    }
}

#[test]
fn worker_clocks_correct_oversampled_waits() {
    let mut profile = profile(500.0, 2, &[("count_up", StageKind::Callable, 2e-3, 2e-3)]);
    let probed = feedline_core::meter::Probed { wall: 0.04, cpu: 0.008, queued: 0.0 };
    profile.recent.stages = vec![(20.0, probed)];
    for (computed, cpu) in [(0.0, 0.8e-3), (10.0, 2e-3), (99.0, 4e-3)] {
        profile.recent.computed = computed;
        let cost = &costs(&[profile.costs[0].stage.clone()], &profile.recent)[0];
        assert!((cost.cpu - cpu).abs() < 1e-9, "{cost:?}");
    }
}

#[test]
fn busy_actors_need_more_actors_and_idle_ones_point_to_delivery() {
    let with_actors = |rate: f64, own_cpu: f64| {
        let mut profile = profile(rate, 8, &[("DecodeImage", StageKind::Op, 0.02, 0.0)]);
        let actors = vec![ActorStats { threads: 2, ..ActorStats::default() }; 4];
        profile.setup.remote = Some(RemoteStats { actors, max: 4, ..RemoteStats::default() });
        profile.recent.cpu_elsewhere = profile.recent.cpu;
        profile.recent.cpu = own_cpu * profile.recent.samples;
        profile
    };
    check(&with_actors(400.0, 1e-3), Bottleneck::Compute, json!({}), 800.0);
    assert!(with_actors(400.0, 1e-3).diagnose().unwrap().remedies[0].action.contains("max=8"));
    for (own_cpu, cause) in [(0.039, "this machine's cores"), (1e-3, "partly idle")] {
        let diagnosis = with_actors(100.0, own_cpu).diagnose().unwrap();
        assert!(diagnosis.bottleneck == Bottleneck::HandOver && diagnosis.summary.contains(cause));
    }
}
