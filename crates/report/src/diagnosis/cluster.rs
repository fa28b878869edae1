//! The diagnosis of a loader whose samples are loaded by Ray actors.

use feedline_core::units::{format_number, format_seconds};
use serde_json::json;

use super::profile::StageCost;
use super::{
    BUSY_CORES, BUSY_WORKERS, Bottleneck, Finding, LARGE_SHARE, Profile, percent, stage_label,
};

impl Profile {
    pub(super) fn cluster(&self) -> Option<Finding<'_>> {
        let remote = self.setup.remote.as_ref().filter(|remote| !remote.actors.is_empty())?;
        let actors = remote.actors.len();
        let rate = self.recent.rate();
        let own_cpu = self.busy_cores() / rate;
        let mut evidence = vec![
            format!(
                "{actors} of at most {} actors are running, and {} more are starting",
                remote.max, remote.starting
            ),
            self.machine_usage(),
            format!("this process uses {} of CPU time per sample", format_seconds(own_cpu)),
        ];
        if self.worker_utilisation() < BUSY_WORKERS {
            let summary = if self.busy_cores() > BUSY_CORES * self.cores as f64 {
                "receiving samples from the actors (this machine's cores are saturated)"
            } else {
                let bytes = remote.received_bytes as f64 / remote.samples.max(1) as f64;
                evidence.push(format!(
                    "the actors deliver {} MB/s; the network or memory= may be limiting that",
                    format_number(rate * bytes / 1e6)
                ));
                "receiving samples from the actors (the actors are partly idle)"
            };
            return Some(Finding::new(Bottleneck::HandOver, summary, evidence));
        }
        let cost = self.costliest(|cost| cost.wall)?;
        evidence.insert(0, self.share_of_work(cost));
        let blocked = self.sum(StageCost::blocked) / self.work();
        let (bottleneck, summary) = if self.waits_for_reads() {
            (Bottleneck::Storage, "storage (I/O-bound)".into())
        } else if blocked >= LARGE_SHARE {
            let share = percent(blocked);
            evidence.insert(1, format!("the workers are blocked for {share} of their time"));
            (Bottleneck::Blocking, format!("{} (blocked)", stage_label(cost)))
        } else {
            (Bottleneck::Compute, format!("{} (CPU-bound)", stage_label(cost)))
        };
        // Extrapolate the current throughput no further than to twice the actors.
        let threads = remote.actors.iter().map(|actor| actor.threads).sum::<usize>() as f64;
        let doubled = (rate + threads * self.worker_utilisation() / self.work()).min(self.demand());
        let action = match remote.starting {
            0 if actors < remote.max => None,
            0 => Some(format!("pass max={} to fl.ray.Workers", 2 * actors)),
            _ => Some(format!("give the cluster capacity for {} actors", 2 * actors)),
        };
        let more = action.and_then(|action| self.recommend(action, json!({}), doubled));
        Some(
            Finding::new(bottleneck, summary, evidence).in_stage(cost).with_recommendations([more]),
        )
    }
}
