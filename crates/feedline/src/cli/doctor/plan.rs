//! What a machine needs to keep its accelerators fed, from the CPU time of a sample here.

use std::collections::BTreeSet;

use feedline_core::units::{format_bytes, format_number, format_seconds};
use serde::Serialize;

use crate::{Dataset, Diagnosis};

/// A loader that only just keeps up leaves the accelerator waiting after each hiccup.
const HEADROOM: f64 = 1.1;
const HOURS_A_MONTH: f64 = 730.0;

#[derive(Clone, Copy, Serialize)]
pub struct Demand {
    pub gpus: u32,
    pub samples_per_second: f64,
    /// Of one accelerator, for an hour.
    pub price: Option<f64>,
}

/// What a machine with this many cores would do.
#[derive(Serialize)]
struct Forecast {
    cores: u64,
    samples_per_second: f64,
    utilisation: f64,
    epoch_seconds: f64,
    idle_cost_per_hour: Option<f64>,
}

#[derive(Serialize)]
pub struct Plan {
    demand: Demand,
    cores_needed: u64,
    storage_bytes_per_second: u64,
    /// The rate of this store, if that is what limited the run.
    storage_limit_samples_per_second: Option<f64>,
    cache_bytes: u64,
    cores_needed_with_cache: u64,
    cache_bytes_per_second: u64,
    machine: Forecast,
    by_cores: Vec<Forecast>,
}

impl Plan {
    /// `flat_out` is the diagnosis of a run without an accelerator.
    pub fn new(demand: Demand, cores: u64, flat_out: &Diagnosis, dataset: &Dataset) -> Self {
        let samples = dataset.len();
        let (distinct, record_bytes) = dataset.storage().footprint();
        let rate = demand.samples_per_second;
        let cpu = flat_out.cpu_seconds_per_sample;
        let store = flat_out.storage_samples_per_second;
        let forecast = |cores: u64| {
            let samples_per_second = (cores as f64 / cpu).min(store.unwrap_or(rate)).min(rate);
            let utilisation = samples_per_second / rate;
            let epoch_seconds = samples as f64 / samples_per_second;
            let idle_cost_per_hour =
                demand.price.map(|price| f64::from(demand.gpus) * price * (1.0 - utilisation));
            Forecast { cores, samples_per_second, utilisation, epoch_seconds, idle_cost_per_hour }
        };
        let cores_for = |cpu: f64| (HEADROOM * rate * cpu).ceil().max(1.0) as u64;
        let doublings = std::iter::successors(Some(cores), |cores| cores.checked_mul(2))
            .take_while(|&count| count < cores_for(cpu));
        let counts: BTreeSet<u64> = doublings.chain([cores, cores_for(cpu)]).collect();
        Self {
            demand,
            cores_needed: cores_for(cpu),
            storage_bytes_per_second: (rate * record_bytes) as u64,
            storage_limit_samples_per_second: store,
            cache_bytes: (flat_out.cached_bytes_per_sample * distinct as f64) as u64,
            cores_needed_with_cache: cores_for(flat_out.cached_cpu_seconds_per_sample),
            cache_bytes_per_second: (rate * flat_out.cached_bytes_per_sample) as u64,
            machine: forecast(cores),
            by_cores: counts.into_iter().map(forecast).collect(),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let [storage, cache, cache_rate] =
            [self.storage_bytes_per_second, self.cache_bytes, self.cache_bytes_per_second]
                .map(format_bytes);
        let gpus = self.demand.gpus;
        let rate = format_number(self.demand.samples_per_second);
        let mut lines = vec![
            format!(
                "{gpus} accelerators take {rate} samples/s, which needs {} cores and {storage}/s from storage",
                self.cores_needed
            ),
            format!(
                "with a cache of {cache} that gives {cache_rate}/s, later epochs need {} cores",
                self.cores_needed_with_cache
            ),
        ];
        if let Some(rate) = self.storage_limit_samples_per_second.map(format_number) {
            lines.push(format!("this store gave only {rate} samples/s, whatever the cores"));
        }
        lines.push("with this many cores for the loader alone, and no cache:".into());
        lines.extend(self.by_cores.iter().map(|one| {
            let rate = format_number(one.samples_per_second);
            let epoch = format_seconds(one.epoch_seconds);
            let cost = one.idle_cost_per_hour.filter(|&cost| cost > 0.0).map(|cost| {
                let monthly = format_number(cost * HOURS_A_MONTH);
                format!("; idling costs {cost:.2} an hour, or {monthly} a month")
            });
            let busy = 100.0 * one.utilisation;
            let cost = cost.unwrap_or_default();
            let cores = one.cores;
            format!("{cores:>4} cores: {rate} samples/s, {busy:.0}% busy, {epoch} an epoch{cost}")
        }));
        lines
    }
}
