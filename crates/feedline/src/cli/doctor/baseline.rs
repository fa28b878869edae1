//! A run's throughput, and whether it has fallen since an earlier run by more than the noise.

use std::path::Path;

use feedline_core::units::format_number;
use serde::{Deserialize, Serialize};

use super::{FORMAT_VERSION, Report};
use crate::{Error, Result};

const SLICES: usize = 15;
/// The share of a run in which the tuner and the caches may still settle.
const WARM_UP: f64 = 0.15;
/// Two runs of one pipeline may differ by this much, however steady each is.
const MIN_TOLERANCE: f64 = 0.1;
/// Blocks from a store come in bursts, so slices differ far more than whole runs do.
const MAX_TOLERANCE: f64 = 0.15;
const STANDARD_ERRORS: f64 = 3.0;

#[derive(Serialize, Deserialize)]
pub struct Throughput {
    pub samples_per_second: f64,
    /// The upper quartile of the rates over slices of the run. Other programs only ever slow a
    /// slice down, so it varies less than the mean.
    undisturbed: f64,
    /// Its standard error, as a share of it.
    noise: f64,
}

impl Throughput {
    /// `batches` has at least three, each with its time and its samples.
    pub fn of(batches: &[(f64, usize)]) -> Self {
        let end = batches[batches.len() - 1].0;
        let last = batches.len() - 1;
        // The first batch after a moment is the head of any burst, so slices hold whole bursts.
        let moment =
            |at: usize| end * (WARM_UP + (1.0 - WARM_UP) * at as f64 / (SLICES + 1) as f64);
        let mut cuts: Vec<usize> = (0..=SLICES)
            .map(|at| batches.partition_point(|&(time, _)| time < moment(at)))
            .collect();
        cuts.dedup();
        if cuts.len() < 2 {
            cuts = vec![0, last];
        }
        let rate = |part: &[(f64, usize)]| {
            part[1..].iter().map(|&(_, rows)| rows).sum::<usize>() as f64
                / (part[part.len() - 1].0 - part[0].0).max(1e-9)
        };
        let mut rates: Vec<f64> =
            cuts.windows(2).map(|cut| rate(&batches[cut[0]..=cut[1]])).collect();
        let warm = &batches[cuts[0]..=cuts[cuts.len() - 1]];
        let slices = rates.len();
        rates.sort_by(f64::total_cmp);
        let median = rates[slices / 2];
        let undisturbed = rates[slices * 3 / 4];
        // For a normal distribution the quartile is 0.67 deviations out, and its error 1.36 of them.
        let noise = (1.0 - median / undisturbed) / 0.67 * 1.36 / (slices as f64).sqrt();
        Self { samples_per_second: rate(warm), undisturbed, noise }
    }
}

#[derive(Deserialize)]
pub struct Baseline {
    samples: u64,
    batch_size: u64,
    cores: usize,
    ops: Vec<String>,
    throughput: Throughput,
}

/// Which figure of two runs is compared.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rate {
    Undisturbed,
    /// For a run that waits for a store: it has lucky slices, and a busy core hardly slows it.
    Mean,
}

#[derive(Serialize)]
pub struct Comparison {
    rate: Rate,
    earlier_samples_per_second: f64,
    /// Both as shares of that.
    change: f64,
    tolerance: f64,
    pub has_regressed: bool,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        let refused = |why: &str| {
            Error::Argument(format!("cannot use {} as a baseline: {why}", path.display()))
        };
        let text = feedline_sys::read_regular(path).map_err(|error| refused(&error.to_string()))?;
        let json: serde_json::Value =
            serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
                .unwrap_or_default();
        if json["feedline_doctor"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
            return Err(refused("it is from a newer Feedline; upgrade to read it"));
        }
        let is_valid = |Self { throughput: own, .. }: &Self| {
            own.samples_per_second > 0.0 && own.undisturbed > 0.0 && own.noise >= 0.0
        };
        serde_json::from_value(json)
            .ok()
            .filter(is_valid)
            .ok_or_else(|| refused("it is not what `feedline doctor --json` prints"))
    }

    /// What makes the two runs hard to compare.
    pub fn differences(&self, now: &Report) -> Vec<String> {
        let pairs = [
            ("samples", self.samples, now.samples),
            ("samples a batch", self.batch_size, now.batch_size),
            ("cores", self.cores as u64, now.cores as u64),
        ];
        let differing = pairs.into_iter().filter(|(_, then, now)| then != now);
        let describe =
            |(what, then, now)| format!("the baseline had {then} {what}, and this run has {now}");
        let ops = (self.ops != now.ops).then(|| "the baseline had other ops than this run".into());
        differing.map(describe).chain(ops).collect()
    }

    pub fn compare(&self, now: &Throughput, compared: Rate) -> Comparison {
        let rate = |run: &Throughput| match compared {
            Rate::Undisturbed => run.undisturbed,
            Rate::Mean => run.samples_per_second,
        };
        let then = &self.throughput;
        let change = rate(now) / rate(then) - 1.0;
        let tolerance =
            (STANDARD_ERRORS * then.noise.hypot(now.noise)).clamp(MIN_TOLERANCE, MAX_TOLERANCE);
        Comparison {
            rate: compared,
            earlier_samples_per_second: rate(then),
            change,
            tolerance,
            has_regressed: change < -tolerance,
        }
    }
}

impl Comparison {
    pub fn line(&self) -> String {
        let outcome =
            if self.has_regressed { "the throughput has regressed" } else { "no regression" };
        let change = 100.0 * self.change;
        let earlier = format_number(self.earlier_samples_per_second);
        let tolerance = 100.0 * self.tolerance;
        let rate = match self.rate {
            Rate::Undisturbed => "undisturbed",
            Rate::Mean => "mean",
        };
        format!(
            "{outcome}: the {rate} rate is {change:+.1}% from the baseline's {earlier} samples/s; noise may make {tolerance:.0}%"
        )
    }
}

#[cfg(test)]
mod tests {
    use feedline_core::seed::Rng;

    use super::*;

    /// Batches that take `each` seconds give or take a tenth, on a machine that is busy now and then.
    fn run(each: f64, seed: u64) -> Throughput {
        let mut rng = Rng::new(seed);
        let mut now = 0.0;
        let busy_from = rng.below(170);
        let batches = (0..200).map(|step| {
            now += each
                * rng.uniform(0.9, 1.1)
                * if (busy_from..busy_from + 30).contains(&step) { 2.0 } else { 1.0 };
            (now, 64)
        });
        Throughput::of(&batches.collect::<Vec<_>>())
    }

    fn baseline(throughput: Throughput) -> Baseline {
        Baseline { samples: 1, batch_size: 64, cores: 1, ops: Vec::new(), throughput }
    }

    /// A link brings a batch in `each` seconds, and they are yielded in bursts of any size.
    fn run_in_bursts(each: f64, seed: u64) -> Throughput {
        let mut rng = Rng::new(seed);
        let mut now = 0.0_f64;
        let batches = (1..100).map(|step| {
            now = now.max(each * (f64::from(step) + rng.uniform(0.0, 4.0))) + 1e-4;
            (now, 64)
        });
        Throughput::of(&batches.collect::<Vec<_>>())
    }

    #[test]
    fn a_narrower_link_is_a_regression_and_lucky_bursts_are_none() {
        for seed in 0..100 {
            let before = baseline(run_in_bursts(0.064, seed));
            let compare = |run| before.compare(&run, Rate::Mean);
            assert!(compare(run_in_bursts(0.064, seed + 100)).change.abs() < 0.09);
            assert!(compare(run_in_bursts(0.08, seed + 200)).has_regressed);
        }
    }

    #[test]
    fn a_fifth_less_is_a_regression_and_a_busy_spell_is_none() {
        for seed in 0..100 {
            let before = baseline(run(0.04, seed));
            let compare = |run| before.compare(&run, Rate::Undisturbed);
            assert!(!compare(run(0.04, seed + 100)).has_regressed);
            assert!(compare(run(0.05, seed + 200)).has_regressed);
        }
        assert_eq!(Throughput::of(&[(1.0, 8), (2.0, 8), (3.0, 8)]).samples_per_second, 8.0);
        let bursts: Vec<_> =
            (0..70).map(|step| (f64::from(step / 7 + 1) + 1e-5 * f64::from(step), 1)).collect();
        assert!((Throughput::of(&bursts).undisturbed - 7.0).abs() < 0.01);
    }
}
