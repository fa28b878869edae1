//! Recommendations: the changes that a user could make, each with its predicted throughput.

use feedline_cache::{DISK_READ, READ_MARGIN};
use feedline_core::units::{format_bytes, format_number};
use feedline_telemetry::{Front, StageKind};
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::profile::{CachePoint, Profile, StageCost};

/// The default of `max_slip`.
pub const DEFAULT_SLIP: u64 = 24;
/// A smaller gain is within the error of the prediction.
const MIN_GAIN: f64 = 1.1;
/// The overhead of sending a sample through a worker process, measured with small arrays.
const PROCESS_SECONDS: f64 = 20e-6;
const MAX_PROCESSES: usize = 64;
/// The `memory` at which prefetching gets its full budget.
const FULL_PREFETCH_MEMORY: u64 = 384 << 20;
/// The maximum sizes of an autoscaled pool and of autotuned request concurrency.
const AUTO_WORKERS: usize = 256;
const AUTO_REQUESTS: f64 = 512.0;

/// A recommendation: a change that is predicted to raise throughput.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Recommendation {
    /// What to do, in words.
    pub action: String,
    /// The arguments to pass, by name. It is empty if the change is to the machine or the code.
    pub change: Json,
    /// The predicted throughput.
    pub samples_per_second: f64,
    /// The predicted throughput divided by the current one.
    pub gain: f64,
}

impl Profile {
    pub(super) fn recommend(
        &self,
        action: String,
        change: Json,
        rate: f64,
    ) -> Option<Recommendation> {
        let gain = rate / self.recent.rate();
        let recommendation = Recommendation { action, change, samples_per_second: rate, gain };
        (gain >= MIN_GAIN && gain.is_finite()).then_some(recommendation)
    }

    /// The smallest number of workers that sustains `rate` with some headroom.
    fn workers_for(&self, rate: f64, work: f64) -> usize {
        let blocks = self.sum(StageCost::blocked) > 0.2 * self.work();
        let needed = (1.25 * rate * work).ceil() as usize;
        if blocks { needed.max(self.cores) } else { needed.min(self.cores) }.max(1)
    }

    /// The argument for enough workers, as text and JSON, and the predicted throughput. Returns
    /// `None` if the pool is already autoscaled.
    fn enough_workers(&self) -> Option<(String, Json, f64)> {
        if self.setup.max_workers.is_some() {
            return None;
        }
        if self.front != Front::DropIn && !self.setup.in_processes {
            let mut rate = self.rate_with(AUTO_WORKERS);
            if self.setup.workers == 0 {
                // Loading will then overlap with the training step.
                rate = rate.min(self.recent.samples / self.recent.batches / self.step_seconds());
            }
            return Some(("workers=\"auto\"".into(), json!({"workers": "auto"}), rate));
        }
        let count = self
            .workers_for(self.rate_with(MAX_PROCESSES), self.uncontended_work())
            .min(MAX_PROCESSES);
        let name = if self.front == Front::DropIn { "num_workers" } else { "workers" };
        (count > self.setup.workers)
            .then(|| (format!("{name}={count}"), json!({name: count}), self.rate_with(count)))
    }

    pub fn more_workers(&self) -> Option<Recommendation> {
        let (arguments, change, rate) = self.enough_workers()?;
        self.recommend(format!("pass {arguments}"), change, rate)
    }

    /// Recommends workers for a dataset that runs on the training thread, where only its total time
    /// is known.
    pub fn first_workers(&self) -> Option<Recommendation> {
        let work = self.recent.waited_inline / self.recent.samples;
        let rows = self.recent.samples / self.recent.batches;
        let rate =
            (rows / self.step_seconds()).min(self.cores as f64 / (self.cpu() + PROCESS_SECONDS));
        let count = ((1.25 * rate * work).ceil() as usize).clamp(1, MAX_PROCESSES);
        let count = if self.cpu() > 0.8 * work { count.min(self.cores) } else { count };
        let rate = rate.min(count as f64 / work);
        self.recommend(format!("pass num_workers={count}"), json!({"num_workers": count}), rate)
    }

    pub fn processes(&self) -> Option<Recommendation> {
        let cpu = self.cpu() + PROCESS_SECONDS;
        // The fastest call waited least for the GIL, so its blocked time would remain in a process.
        let blocked =
            (self.min_call_seconds - self.sum_of(StageKind::Callable, |cost| cost.cpu)).max(0.0);
        let count =
            ((self.cores as f64 * (cpu + blocked) / cpu).round() as usize).min(MAX_PROCESSES);
        let rate =
            (self.usable_cores() / cpu).min(count as f64 / (cpu + blocked)).min(self.demand());
        let action = format!("pass executor=\"process\", workers={count}");
        self.recommend(action, json!({"executor": "process", "workers": count}), rate)
    }

    /// Recommends threads. They are opt-in for Python code, but only a thread pool grows when
    /// transforms block.
    pub fn threads(&self) -> Option<Recommendation> {
        if !self.setup.in_processes || self.front == Front::DropIn {
            return None;
        }
        // The callables will then contend for the GIL.
        let under_gil = self.sum_of(StageKind::Callable, |cost| cost.cpu).recip();
        let rate = self.rate_with(AUTO_WORKERS).min(under_gil);
        let action =
            "if your Python code is thread-safe, pass executor=\"thread\", workers=\"auto\"";
        self.recommend(action.into(), json!({"executor": "thread", "workers": "auto"}), rate)
    }

    pub fn cache(&self) -> Option<Recommendation> {
        let setup = &self.setup;
        let is_python_dataset = self.front == Front::DropIn && setup.in_processes;
        let saved = self.sum(|cost| if cost.stage.is_cacheable { cost.wall } else { 0.0 });
        let is_useful = setup.cache != Some(false) && saved > 0.1 * self.work();
        if self.front == Front::Iterable || is_python_dataset || !is_useful {
            return None;
        }
        if setup.cache.is_some() {
            let size = format_bytes(self.cache_size(CachePoint::Prefix) as u64);
            let action = format!("enlarge the cache to fit all samples, about {size}");
            let rate = self.hit_rate_ceiling(CachePoint::Prefix).min(self.demand());
            return self.recommend(action, json!({}), rate);
        }
        // Like the cache itself, choose the cache point that saves the most.
        let points =
            [CachePoint::Prefix].into_iter().chain(setup.is_remote.then_some(CachePoint::Records));
        let is_worthwhile = |&point: &CachePoint| {
            setup.is_remote || saved > READ_MARGIN as f64 / self.disk_ceiling(point)
        };
        let caches = points.filter(is_worthwhile).filter_map(|point| self.new_cache(point));
        caches.max_by(|a, b| a.gain.total_cmp(&b.gain))
    }

    fn new_cache(&self, point: CachePoint) -> Option<Recommendation> {
        let needed = self.cache_size(point);
        let fitting = (self.setup.cache_room as f64 / needed).min(1.0);
        let rate =
            1.0 / (fitting / self.hit_rate_ceiling(point) + (1.0 - fitting) / self.recent.rate());
        let mut action = format!(
            "pass cache=\"auto\", to speed up the second and later epochs; it needs about {} of disk",
            format_bytes(needed as u64)
        );
        if fitting < 1.0 {
            action += &format!(", of which {:.0}% fit", 100.0 * fitting);
        }
        if self.disk_ceiling(point) < self.demand().min(1.01 * self.hit_rate_ceiling(point)) {
            let speed = format_bytes(DISK_READ.recip().round() as u64);
            action += &format!(", and a disk of {speed}/s is then the bottleneck");
        }
        self.recommend(action, json!({"cache": "auto"}), rate.min(self.demand()))
    }

    fn cache_size(&self, point: CachePoint) -> f64 {
        self.bytes_of(point) * self.setup.samples as f64
    }

    /// The throughput if every sample were a cache hit.
    fn hit_rate_ceiling(&self, point: CachePoint) -> f64 {
        let cpu = self.after_cache(point, |cost| cost.cpu) + self.loop_cpu();
        let work = self.after_cache(point, |cost| cost.wall - cost.queued);
        (self.usable_cores() / cpu)
            .min(self.allowed_workers() as f64 / work)
            .min(self.disk_ceiling(point))
    }

    /// The throughput that the disk allows. Once the files outgrow the page cache, shuffled epochs
    /// almost never hit it.
    fn disk_ceiling(&self, point: CachePoint) -> f64 {
        let stays_in_ram = self.cache_size(point) < self.setup.page_cache as f64;
        if stays_in_ram { f64::INFINITY } else { (DISK_READ * self.bytes_of(point)).recip() }
    }

    pub fn more_cores(&self) -> Option<Recommendation> {
        let wanted = (1.1 * self.demand() * self.cpu()).ceil().max(self.cores as f64 + 1.0);
        // A loop with a near-zero step time could use any number of cores, so just double them.
        let cores =
            if wanted > 16.0 * self.cores as f64 { 2.0 * self.cores as f64 } else { wanted };
        let action =
            format!("give this rank {} cores instead of {}", format_number(cores), self.cores);
        self.recommend(action, json!({}), (cores / self.cpu()).min(self.demand()))
    }

    pub fn more_requests(&self) -> Option<Recommendation> {
        let concurrency = self.setup.flight.filter(|concurrency| concurrency.is_fixed)?;
        // Loads beyond the limit are only queued.
        let limit = concurrency.limit as f64;
        let in_flight = Some(self.loads_in_flight().min(limit)).filter(|&n| n > 0.7 * limit)?;
        let (action, change, allowed) = if self.setup.is_sql {
            let action =
                format!("pass connections={} to from_sql", (2 * concurrency.limit).min(256));
            (action, json!({}), (2.0 * limit).min(256.0))
        } else {
            let action = format!("remove the storage option requests={}", concurrency.limit);
            (action, json!({"storage_options": {"requests": null}}), AUTO_REQUESTS)
        };
        // About half of the prefetch budget is taken by data that has arrived and is in use.
        let room =
            self.setup.read_ahead.0 as f64 / 2.0 / (self.recent.fetched_bytes / self.recent.loads);
        let rate = (self.recent.rate() * allowed.min(room) / in_flight)
            .min(self.cpu_ceiling())
            .min(self.demand());
        let action = action + ", if the store's latency holds up under more requests";
        self.recommend(action, change, rate)
    }

    /// The memory budget that keeps the workers busy at `rate`, if the current one is smaller.
    fn memory_for(&self, rate: f64) -> Option<u64> {
        let setup = &self.setup;
        let in_progress = 4.0 * rate * self.uncontended_work();
        let behind_the_slowest = self.tail.map_or(0.0, |tail| 1.25 * rate * tail.max);
        let batches = (in_progress.max(behind_the_slowest) / setup.rows as f64).ceil() as u64 + 6;
        let needed = batches.saturating_mul(setup.batch_bytes);
        let is_reading = setup.read_ahead.0 > 0;
        let bytes = needed.saturating_add(if is_reading { FULL_PREFETCH_MEMORY } else { 0 });
        (needed > setup.batch_budget || self.is_short_of_read_ahead()).then(|| {
            let unit = 10u64.pow(bytes.max(100).ilog10() - 1);
            bytes.div_ceil(unit).saturating_mul(unit)
        })
    }

    /// Whether the `memory` budget limits the number of concurrent loads.
    pub fn is_short_of_read_ahead(&self) -> bool {
        let (budget, peak) = self.setup.read_ahead;
        let limit = self.setup.flight.map(|concurrency| concurrency.limit as f64);
        let has_idle_requests = limit.is_some_and(|limit| self.loads_in_flight() < 0.5 * limit);
        // A block shuffle's window can also keep the budget small, and more memory would not help.
        let is_by_memory = 5 * budget > 2 * (budget + self.setup.batch_budget);
        let is_small_and_full =
            (1..FULL_PREFETCH_MEMORY / 12).contains(&budget) && 2 * peak > budget;
        self.setup.is_remote && is_by_memory && is_small_and_full && has_idle_requests
    }

    pub fn more_memory(&self) -> Option<Recommendation> {
        let rate = match self.setup.flight.filter(|_| self.is_short_of_read_ahead()) {
            Some(concurrency) => {
                let by_loads = self.recent.rate() * concurrency.max as f64 / self.loads_in_flight();
                by_loads.min(self.cpu_ceiling()).min(self.demand())
            }
            None => self.rate_with(self.allowed_workers()),
        };
        let bytes = self.memory_for(rate).filter(|_| self.front != Front::DropIn)?;
        let action = format!("pass memory=\"{}\"", format_bytes(bytes));
        self.recommend(action, json!({"memory": bytes}), rate)
    }

    pub fn deeper_prefetch(&self) -> Option<Recommendation> {
        let factor = 4 * self.setup.fixed_depth?.div_ceil(self.setup.workers.max(1));
        let rate = self.rate_with(self.allowed_workers());
        let action = format!("pass prefetch_factor={factor}");
        self.recommend(action, json!({"prefetch_factor": factor}), rate)
    }

    /// Recommends out-of-order delivery, optionally together with more workers.
    pub fn out_of_order(&self, with_more_workers: bool) -> Option<Recommendation> {
        let tail = self.tail.filter(|_| self.front != Front::Iterable)?;
        let (mut arguments, mut change, rate) = match with_more_workers {
            true => self
                .enough_workers()
                .map(|(arguments, change, rate)| (vec![arguments], change, rate))?,
            false => (Vec::new(), json!({}), self.rate_with(self.allowed_workers())),
        };
        let mut pass = |name: &str, value: Json, text: String| {
            change[name] = value;
            arguments.push(format!("{name}={text}"));
        };
        if self.setup.in_order {
            pass("in_order", json!(false), "False".into());
        }
        let slip = (1.5 * rate * tail.max / self.setup.rows as f64).ceil() as u64;
        if self.front == Front::Loader && slip > self.setup.slip.unwrap_or(DEFAULT_SLIP) {
            pass("max_slip", json!(slip), slip.to_string());
        }
        if let Some(bytes) = self.memory_for(rate).filter(|_| self.front == Front::Loader) {
            pass("memory", json!(bytes), format!("{:?}", format_bytes(bytes)));
        }
        self.recommend(format!("pass {}", arguments.join(", ")), change, rate)
            .filter(|_| !arguments.is_empty())
    }
}
