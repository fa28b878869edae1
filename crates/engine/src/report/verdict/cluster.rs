//! What limits a loader whose samples are made by actors.

use feedline_core::units::{format_number, format_seconds};
use serde_json::json;

use super::facts::StageCost;
use super::{BUSY_CORES, Bottleneck, Facts, Finding, LARGE_SHARE, named, percent};

/// Below this share of their time, workers have time to spare.
const BUSY_WORKERS: f64 = 0.6;

impl Facts {
    pub(super) fn cluster(&self) -> Option<Finding<'_>> {
        let remote = self.setup.remote.as_ref().filter(|remote| !remote.actors.is_empty())?;
        let (actors, rate) = (remote.actors.len(), self.recent.rate());
        let own_cpu = self.busy_cores() / rate;
        let mut evidence = vec![
            format!(
                "{actors} of at most {} actors are at work, and {} more are starting",
                remote.max, remote.starting
            ),
            self.use_of_machine(),
            format!("this process computes for {} a sample", format_seconds(own_cpu)),
        ];
        if self.worker_use() < BUSY_WORKERS {
            let summary = if self.busy_cores() > BUSY_CORES * self.cores as f64 {
                "taking in the actors' samples, which keeps this machine's cores busy"
            } else {
                let bytes = remote.received_bytes as f64 / remote.samples.max(1) as f64;
                evidence.push(format!(
                    "{} MB/s arrive; the network or memory= may allow no more",
                    format_number(rate * bytes / 1e6)
                ));
                "getting samples from the actors, which have time to spare"
            };
            return Some(Finding::new(Bottleneck::HandOver, summary, evidence));
        }
        let cost = self.largest(|cost| cost.wall)?;
        evidence.insert(0, self.share_of_work(cost));
        let blocked = self.sum(StageCost::blocked) / self.work();
        let (bottleneck, summary) = if self.waits_for_reads() {
            (Bottleneck::Storage, "slow storage".into())
        } else if blocked >= LARGE_SHARE {
            evidence.insert(1, format!("the workers wait for {} of their time", percent(blocked)));
            (Bottleneck::Blocking, format!("{}, which waits for something", named(cost)))
        } else {
            (Bottleneck::Compute, format!("{}, which computes", named(cost)))
        };
        // Twice the actors are as far as the present rate can be carried.
        let threads = remote.actors.iter().map(|actor| actor.threads).sum::<usize>() as f64;
        let doubled = (rate + threads * self.worker_use() / self.work()).min(self.demand());
        let more = match remote.starting {
            0 if actors < remote.max => None,
            0 => self.remedy(
                format!("pass max={} to fl.ray.Workers", 2 * actors),
                json!({}),
                doubled,
            ),
            _ => self.remedy(
                format!("give the cluster room for {} actors", 2 * actors),
                json!({}),
                doubled,
            ),
        };
        Some(Finding::new(bottleneck, summary, evidence).in_stage(cost).mended_by([more]))
    }
}
