//! What the user could change, and the rate that it should give.

use feedline_cache::{DISK_READ, READ_MARGIN};
use feedline_core::units::{format_bytes, format_number};
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::facts::{Facts, Kept, StageCost};
use crate::measure::{Front, StageKind};

/// A smaller gain is within the error of the prediction.
pub const LEAST_GAIN: f64 = 1.1;
/// What a sample's trip through a worker process costs, measured with small arrays.
const PROCESS_SECONDS: f64 = 20e-6;
const MOST_PROCESSES: usize = 64;
/// The `memory` from which on reading ahead has all that it takes.
const MEMORY_FOR_READING: u64 = 384 << 20;
/// What a pool that sizes itself, and the loads from a store, grow to.
const AUTO_WORKERS: usize = 256;
const AUTO_REQUESTS: f64 = 512.0;

/// A change that should make the loop faster.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Remedy {
    /// What to do, in words.
    pub action: String,
    /// The arguments to pass, by name. It is empty if the change is to the machine or the code.
    pub change: Json,
    /// The predicted rate of the loop.
    pub samples_per_second: f64,
    /// That over the present rate.
    pub gain: f64,
}

impl Facts {
    pub(super) fn remedy(&self, action: String, change: Json, rate: f64) -> Option<Remedy> {
        let gain = rate / self.recent.rate();
        (gain >= LEAST_GAIN && gain.is_finite()).then_some(Remedy {
            action,
            change,
            samples_per_second: rate,
            gain,
        })
    }

    /// The fewest workers that have some time to spare at `rate`.
    fn workers_for(&self, rate: f64, work: f64) -> usize {
        let blocks = self.sum(StageCost::blocked) > 0.2 * self.work();
        let needed = (1.25 * rate * work).ceil() as usize;
        if blocks { needed.max(self.cores) } else { needed.min(self.cores) }.max(1)
    }

    /// The words, the argument and the rate for enough workers, unless the pool sizes itself.
    fn enough_workers(&self) -> Option<(String, Json, f64)> {
        if self.setup.most_workers.is_some() {
            return None;
        }
        if self.front != Front::DropIn && !self.setup.in_processes {
            let rate = if self.setup.workers == 0 {
                // The loop's step then overlaps with the work.
                self.rate_with(AUTO_WORKERS)
                    .min(self.recent.samples / self.recent.batches / self.step())
            } else {
                self.rate_with(AUTO_WORKERS)
            };
            return Some(("workers=\"auto\"".into(), json!({"workers": "auto"}), rate));
        }
        let count = self
            .workers_for(self.rate_with(MOST_PROCESSES), self.unhindered_work())
            .min(MOST_PROCESSES);
        let name = if self.front == Front::DropIn { "num_workers" } else { "workers" };
        (count > self.setup.workers)
            .then(|| (format!("{name}={count}"), json!({name: count}), self.rate_with(count)))
    }

    pub fn more_workers(&self) -> Option<Remedy> {
        let (words, change, rate) = self.enough_workers()?;
        self.remedy(format!("pass {words}"), change, rate)
    }

    /// For a dataset that runs on the training thread, of which only the total time is known.
    pub fn first_workers(&self) -> Option<Remedy> {
        let (work, rows) =
            (self.recent.aside / self.recent.samples, self.recent.samples / self.recent.batches);
        let rate = (rows / self.step()).min(self.cores as f64 / (self.cpu() + PROCESS_SECONDS));
        let count = ((1.25 * rate * work).ceil() as usize).clamp(1, MOST_PROCESSES);
        let count = if self.cpu() > 0.8 * work { count.min(self.cores) } else { count };
        self.remedy(
            format!("pass num_workers={count}"),
            json!({"num_workers": count}),
            rate.min(count as f64 / work),
        )
    }

    pub fn processes(&self) -> Option<Remedy> {
        let cpu = self.cpu() + PROCESS_SECONDS;
        // The quickest call waited least for the GIL, so what else it waited for stays.
        let blocked =
            (self.quickest_call - self.sum_of(StageKind::Callable, |cost| cost.cpu)).max(0.0);
        let count =
            ((self.cores as f64 * (cpu + blocked) / cpu).round() as usize).min(MOST_PROCESSES);
        let rate =
            (self.usable_cores() / cpu).min(count as f64 / (cpu + blocked)).min(self.demand());
        let action = format!("pass executor=\"process\", workers={count}");
        self.remedy(action, json!({"executor": "process", "workers": count}), rate)
    }

    /// Threads are opt-in for Python code, but only they are added while steps block.
    pub fn threads(&self) -> Option<Remedy> {
        if !self.setup.in_processes || self.front == Front::DropIn {
            return None;
        }
        // The callables then take turns at the GIL.
        let under_gil = self.sum_of(StageKind::Callable, |cost| cost.cpu).recip();
        let rate = self.rate_with(AUTO_WORKERS).min(under_gil);
        let action =
            "if your Python code is thread-safe, pass executor=\"thread\", workers=\"auto\"";
        self.remedy(action.into(), json!({"executor": "thread", "workers": "auto"}), rate)
    }

    pub fn cache(&self) -> Option<Remedy> {
        let setup = &self.setup;
        let is_python_dataset = self.front == Front::DropIn && setup.in_processes;
        let spared = self.sum(|cost| if cost.stage.is_cacheable { cost.wall } else { 0.0 });
        let is_of_use = setup.cache != Some(false) && spared > 0.1 * self.work();
        if self.front == Front::Iterable || is_python_dataset || !is_of_use {
            return None;
        }
        if setup.cache.is_some() {
            let size = format_bytes(self.cache_size(Kept::Prefix) as u64);
            let action = format!("give the cache room for all samples, about {size}");
            return self.remedy(
                action,
                json!({}),
                self.rate_of_hits(Kept::Prefix).min(self.demand()),
            );
        }
        // As the cache itself does, it takes the place that saves most.
        let places = [Kept::Prefix].into_iter().chain(setup.is_remote.then_some(Kept::Records));
        let pays =
            |&kept: &Kept| setup.is_remote || spared > READ_MARGIN as f64 / self.rate_of_disk(kept);
        places
            .filter(pays)
            .filter_map(|kept| self.new_cache(kept))
            .max_by(|a, b| a.gain.total_cmp(&b.gain))
    }

    fn new_cache(&self, kept: Kept) -> Option<Remedy> {
        let needed = self.cache_size(kept);
        let fitting = (self.setup.cache_room as f64 / needed).min(1.0);
        let rate = 1.0 / (fitting / self.rate_of_hits(kept) + (1.0 - fitting) / self.recent.rate());
        let mut action = format!(
            "pass cache=\"auto\", for the second epoch on; it takes about {} of disk",
            format_bytes(needed as u64)
        );
        if fitting < 1.0 {
            action += &format!(", of which {:.0}% fit", 100.0 * fitting);
        }
        if self.rate_of_disk(kept) < self.demand().min(1.01 * self.rate_of_hits(kept)) {
            let speed = format_bytes(DISK_READ.recip().round() as u64);
            action += &format!(", and a disk of {speed}/s is then the limit");
        }
        self.remedy(action, json!({"cache": "auto"}), rate.min(self.demand()))
    }

    fn cache_size(&self, kept: Kept) -> f64 {
        self.bytes_of(kept) * self.setup.samples as f64
    }

    /// The rate if a cache had every sample.
    fn rate_of_hits(&self, kept: Kept) -> f64 {
        let cpu = self.after_cache(kept, |cost| cost.cpu) + self.loop_cpu();
        let work = self.after_cache(kept, |cost| cost.wall - cost.queued);
        (self.usable_cores() / cpu)
            .min(self.allowed_workers() as f64 / work)
            .min(self.rate_of_disk(kept))
    }

    /// Shuffled epochs find next to nothing in the page cache of files that outgrow it.
    fn rate_of_disk(&self, kept: Kept) -> f64 {
        let stays_in_ram = self.cache_size(kept) < self.setup.page_cache as f64;
        if stays_in_ram { f64::INFINITY } else { (DISK_READ * self.bytes_of(kept)).recip() }
    }

    pub fn more_cores(&self) -> Option<Remedy> {
        let wanted = (1.1 * self.demand() * self.cpu()).ceil().max(self.cores as f64 + 1.0);
        // A loop that does next to nothing could use any number.
        let cores =
            if wanted > 16.0 * self.cores as f64 { 2.0 * self.cores as f64 } else { wanted };
        let action =
            format!("give this rank {} cores in place of {}", format_number(cores), self.cores);
        self.remedy(action, json!({}), (cores / self.cpu()).min(self.demand()))
    }

    pub fn more_requests(&self) -> Option<Remedy> {
        let flight = self.setup.flight.filter(|flight| flight.is_fixed)?;
        // Loads beyond the limit only wait for their turn.
        let limit = flight.limit as f64;
        let in_flight = Some(self.loads_in_flight().min(limit)).filter(|&n| n > 0.7 * limit)?;
        let (action, change, allowed) = if self.setup.is_sql {
            let action = format!("pass connections={} to from_sql", (2 * flight.limit).min(256));
            (action, json!({}), (2.0 * limit).min(256.0))
        } else {
            let action = format!("leave out the storage option requests={}", flight.limit);
            (action, json!({"storage_options": {"requests": null}}), AUTO_REQUESTS)
        };
        // About half of what is read ahead has arrived, and is in use.
        let room =
            self.setup.read_ahead.0 as f64 / 2.0 / (self.recent.fetched_bytes / self.recent.loads);
        let rate = (self.recent.rate() * allowed.min(room) / in_flight)
            .min(self.cpu_ceiling())
            .min(self.demand());
        self.remedy(action + ", if the store answers more at once as quickly", change, rate)
    }

    /// The memory for enough batches to keep the workers busy at `rate`, if that is more.
    fn memory_for(&self, rate: f64) -> Option<u64> {
        let setup = &self.setup;
        let in_the_making = 4.0 * rate * self.unhindered_work();
        let behind_the_slowest = self.tail.map_or(0.0, |tail| 1.25 * rate * tail.longest);
        let batches = (in_the_making.max(behind_the_slowest) / setup.rows as f64).ceil() as u64 + 6;
        let (needed, is_reading) =
            (batches.saturating_mul(setup.batch_bytes), setup.read_ahead.0 > 0);
        let bytes = needed.saturating_add(if is_reading { MEMORY_FOR_READING } else { 0 });
        (needed > setup.batch_budget || self.is_short_of_read_ahead()).then(|| {
            let unit = 10u64.pow(bytes.max(100).ilog10() - 1);
            bytes.div_ceil(unit).saturating_mul(unit)
        })
    }

    /// Whether `memory` keeps fewer loads under way than are allowed.
    pub fn is_short_of_read_ahead(&self) -> bool {
        let (budget, peak) = self.setup.read_ahead;
        let has_idle_requests = self
            .setup
            .flight
            .is_some_and(|flight| self.loads_in_flight() < 0.5 * flight.limit as f64);
        // A block shuffle's window may keep the budget small too, which no memory would change.
        let is_by_memory = 5 * budget > 2 * (budget + self.setup.batch_budget);
        self.setup.is_remote
            && is_by_memory
            && (1..MEMORY_FOR_READING / 12).contains(&budget)
            && 2 * peak > budget
            && has_idle_requests
    }

    pub fn more_memory(&self) -> Option<Remedy> {
        let rate = match self.setup.flight.filter(|_| self.is_short_of_read_ahead()) {
            Some(flight) => {
                let by_loads = self.recent.rate() * flight.most as f64 / self.loads_in_flight();
                by_loads.min(self.cpu_ceiling()).min(self.demand())
            }
            None => self.rate_with(self.allowed_workers()),
        };
        let bytes = self.memory_for(rate).filter(|_| self.front != Front::DropIn)?;
        self.remedy(
            format!("pass memory=\"{}\"", format_bytes(bytes)),
            json!({"memory": bytes}),
            rate,
        )
    }

    pub fn deeper_prefetch(&self) -> Option<Remedy> {
        let factor = 4 * self.setup.fixed_depth?.div_ceil(self.setup.workers.max(1));
        let rate = self.rate_with(self.allowed_workers());
        self.remedy(
            format!("pass prefetch_factor={factor}"),
            json!({"prefetch_factor": factor}),
            rate,
        )
    }

    /// Letting ready samples go first, with the workers that there are or with enough.
    pub fn overtaking(&self, with_more_workers: bool) -> Option<Remedy> {
        let tail = self.tail.filter(|_| self.front != Front::Iterable)?;
        let (mut words, mut change, rate) = match with_more_workers {
            true => {
                self.enough_workers().map(|(words, change, rate)| (vec![words], change, rate))?
            }
            false => (Vec::new(), json!({}), self.rate_with(self.allowed_workers())),
        };
        let mut pass = |name: &str, value: Json, text: String| {
            change[name] = value;
            words.push(format!("{name}={text}"));
        };
        if self.setup.in_order {
            pass("in_order", json!(false), "False".into());
        }
        let slip = (1.5 * rate * tail.longest / self.setup.rows as f64).ceil() as u64;
        if self.front == Front::Loader
            && slip > self.setup.slip.unwrap_or(crate::loader::DEFAULT_SLIP)
        {
            pass("max_slip", json!(slip), slip.to_string());
        }
        if let Some(bytes) = self.memory_for(rate).filter(|_| self.front == Front::Loader) {
            pass("memory", json!(bytes), format!("{:?}", format_bytes(bytes)));
        }
        self.remedy(format!("pass {}", words.join(", ")), change, rate)
            .filter(|_| !words.is_empty())
    }
}
