//! From the options and the dataset to a plan: which shuffle, and how far to read ahead.

use std::sync::Arc;

use feedline_core::units::format_bytes;
use feedline_core::{Access, Error, Progress, Result, ensure};
use feedline_dataset::Dataset;
use feedline_plan::{
    BlockShuffleParams, Classes, Groups, Last, Layout, Order, Plan, SavedOrder, Weights,
};
use feedline_scheduler::{MAX_ROWS, OnError};

use super::{BlockShuffle, LoaderOptions, Shuffle};
use crate::workers::{Placement, PrefetchLimits};

/// No memory is set aside for more open steps than this.
const MAX_SPAN: f64 = 128.0;

const DEFAULT_WINDOW: u64 = 128 << 20;

/// Makes the plans of one loader for one version of its dataset.
#[derive(Clone)]
pub struct Planner {
    pub dataset: Dataset,
    /// The plan that the loader chooses by itself.
    pub plan: Plan,
    pub options: LoaderOptions,
    /// The layout, if any source is costly to read at random.
    layout: Option<Arc<Layout>>,
}

impl Planner {
    pub fn new(dataset: &Dataset, options: &LoaderOptions, progress: &Progress) -> Result<Self> {
        let (rank, world_size) = options.place()?;
        check(dataset, options, world_size)?;
        check_tables(dataset, options)?;
        let LoaderOptions { batch_size, seed, last, .. } = *options;
        // Buckets have far fewer steps than samples, and are checked when that is known.
        let batch_size = if options.buckets.is_some() { batch_size.min(1) } else { batch_size };
        let order = Order::Kept;
        let weights = None;
        let samples = dataset.len();
        let mut plan = Plan { samples, order, weights, seed, batch_size, rank, world_size, last };
        check_plan(&plan, dataset)?;
        if dataset.versions().is_followed() {
            plan.last = Last::Drop;
        }
        let layout = (dataset.storage().access() != Access::Direct)
            .then(|| Arc::new(dataset.storage().layout()));
        let mut planner = Self { dataset: dataset.clone(), plan, options: options.clone(), layout };
        planner.plan = planner.with_order(planner.own_order(progress)?)?;
        check_plan(&planner.plan, dataset)?;
        Ok(planner)
    }

    /// The plan for the rest of an epoch that was begun in the order `saved`, as far as the
    /// options leave the choice open.
    pub fn resuming(&self, saved: SavedOrder) -> Result<Plan> {
        let is_open = |order: &Order| {
            matches!(order, Order::Full | Order::Block(..)) && self.shuffle() == Shuffle::Auto
        };
        self.with_order(match (saved, &self.plan.order) {
            (SavedOrder::Block(shuffle_params), Order::Block(layout, _)) => {
                Order::Block(layout.clone(), shuffle_params)
            }
            (SavedOrder::Block(shuffle_params), own) if is_open(own) => {
                Order::Block(self.layout(), shuffle_params)
            }
            (SavedOrder::Full, own) if is_open(own) => Order::Full,
            (SavedOrder::Balanced(groups), Order::Balanced(classes, own))
                if groups.per_class == own.per_class =>
            {
                Order::Balanced(classes.clone(), groups)
            }
            (SavedOrder::Bucketed(steps), Order::Bucketed(buckets, own))
                if steps.is_shuffled == own.is_shuffled =>
            {
                Order::Bucketed(buckets.clone(), steps)
            }
            _ => return Ok(self.plan.clone()),
        })
    }

    /// The same for another batch size. Nothing is read again.
    pub fn with_batch_size(&self, batch_size: u64) -> Result<Self> {
        let mut next = self.clone();
        next.options.batch_size = batch_size;
        next.plan.batch_size = batch_size;
        check(&next.dataset, &next.options, next.plan.world_size)?;
        check_plan(&Plan { samples: next.dataset.len(), ..next.plan.clone() }, &next.dataset)?;
        if let Order::Balanced(classes, groups) = &self.plan.order {
            next.plan = next
                .with_order(Order::Balanced(classes.clone(), Groups { batch_size, ..*groups }))?;
        }
        Ok(next)
    }

    fn shuffle(&self) -> Shuffle {
        let is_drawn =
            self.options.sample_weights.is_some() && self.options.shuffle == Shuffle::None;
        if is_drawn { Shuffle::Auto } else { self.options.shuffle }
    }

    fn layout(&self) -> Arc<Layout> {
        self.layout.clone().unwrap_or_else(|| Arc::new(self.dataset.storage().layout()))
    }

    /// Only a `memory` that was given counts: the order must not depend on the machine.
    fn default_window(&self) -> u64 {
        self.options.memory.map_or(DEFAULT_WINDOW, |memory| DEFAULT_WINDOW.min(memory / 3))
    }

    fn own_order(&self, progress: &Progress) -> Result<Order> {
        let Plan { batch_size, world_size, .. } = self.plan;
        if let Some(buckets) = &self.options.buckets {
            return buckets.order(&self.dataset, &self.options, world_size, progress);
        }
        if self.options.repeats > 1 {
            return Ok(Order::Repeated(self.options.repeats));
        }
        if let Some(field) = &self.options.balance {
            let skips_bad = self.options.on_error == OnError::Replace;
            let labels = self.dataset.scanner().field_hashes(field, skips_bad, progress);
            let labels = labels.map_err(|error| error.about("balance"))?;
            if labels.is_empty() {
                return Err(Error::BadData("balance: no sample could be read".into()));
            }
            let groups =
                Groups { per_class: self.options.per_class.unwrap_or(1), batch_size, world_size };
            return Ok(Order::Balanced(Arc::new(Classes::new(&labels)), groups));
        }
        let is_costly = self.layout.as_ref().is_some_and(|layout| {
            self.dataset.storage().access() >= Access::Ranges
                && (self.dataset.storage().is_remote() || layout.bytes() > self.default_window())
        });
        let BlockShuffle { window, lanes, keep_blocks } = match self.shuffle() {
            Shuffle::None => return Ok(Order::Kept),
            Shuffle::Block(settings) => settings,
            Shuffle::Auto if is_costly => BlockShuffle::default(),
            Shuffle::Auto | Shuffle::Full => return Ok(Order::Full),
        };
        let layout = self.layout();
        let window = window.unwrap_or(self.default_window());
        if let Some(lanes) = lanes {
            let is_valid = (1..=BlockShuffleParams::MAX_PARTITIONS).contains(&lanes);
            ensure(is_valid, || format!("lanes must be from 1 to 2^20, not {lanes}"))?;
        }
        let shuffle_params = layout.shuffle_params(window, lanes, keep_blocks, world_size);
        Ok(Order::Block(layout, shuffle_params))
    }

    fn with_order(&self, order: Order) -> Result<Plan> {
        let index =
            |place| if let Order::Block(layout, _) = &order { layout.index(place) } else { place };
        let weights =
            self.options.sample_weights.as_ref().map(|weights| Weights::new(weights, index));
        let weights = weights.transpose()?.map(Arc::new);
        let samples = match &order {
            Order::Balanced(classes, groups) => classes.positions(*groups),
            Order::Bucketed(buckets, _) => buckets.batches(),
            _ => self.dataset.len(),
        };
        Ok(Plan { samples, order, weights, ..self.plan.clone() })
    }

    /// How many steps of `rows` a block shuffle may have open. Behind a slow sample they extend
    /// into further windows, whose memory is taken from `spare`.
    pub fn span(&self, plan: &Plan, rows: usize, spare: &mut usize) -> Option<usize> {
        let (Some(layout), Order::Block(_, shuffle_params)) = (&self.layout, &plan.order) else {
            return None;
        };
        let window = layout.window_bytes(*shuffle_params, plan.world_size).max(1) as f64;
        let steps = window / layout.bytes() as f64 * self.dataset.len() as f64 / rows as f64;
        let further = (*spare as f64 / 2.0 / window).min(MAX_SPAN / steps).floor();
        (window < layout.bytes() as f64).then(|| {
            *spare -= (further * window) as usize;
            // Windows differ a little in size.
            ((steps * (further + 0.75)) as usize).max(2)
        })
    }

    /// How far to read ahead under `plan`, within `memory`. What is costly is added to `warnings`.
    pub fn prefetch_depth(
        &self,
        plan: &Plan,
        memory: u64,
        warnings: &mut Vec<String>,
    ) -> Option<PrefetchLimits> {
        if let Order::Balanced(classes, _) = &plan.order
            && let bad @ 1.. = self.dataset.len() - classes.samples()
        {
            warnings.push(format!("{bad} samples cannot be read, so they have no class and are left out; feedline check lists them"));
        }
        if let Order::Bucketed(buckets, _) = &plan.order {
            if let bad @ 1.. = self.dataset.len() - buckets.samples() {
                warnings.push(format!("{bad} samples cannot be read, so they have no length and are left out; on_error=\"raise\" says why"));
            }
            if let count @ 1.. = buckets.oversized {
                warnings.push(format!("{count} samples are longer than the whole budget of Buckets, so each is a batch by itself"));
            }
        }
        let layout = self.layout.as_ref()?;
        let row_bytes = (layout.bytes() / self.dataset.len().max(1)).max(1);
        let margin = if self.options.replay.is_some() { feedline_report::DEFAULT_SLIP } else { 0 };
        // A worker process may not know a row that has arrived, so it is always sent the values.
        let skips_cached =
            !self.dataset.versions().grows() || self.options.executor == Placement::Thread;
        let limits = PrefetchLimits {
            budget: DEFAULT_WINDOW.min(memory / 2),
            row_bytes,
            keeps_all: false,
            margin,
            skips_cached,
        };
        match &plan.order {
            Order::Block(_, shuffle_params) => {
                let window = layout.window_bytes(*shuffle_params, plan.world_size);
                warnings.extend(shared_lanes(*shuffle_params, plan.world_size));
                if 2 * window > memory && window < layout.bytes() || window > memory {
                    warnings.push(format!(
                        "the block shuffle mixes {} at a time, and needs twice that between windows, \
                         but memory is {}; it goes over the budget. Raise memory or lower the window",
                        format_bytes(window),
                        format_bytes(memory)
                    ));
                }
                // Windows differ a little in size, and the next must fit beside the present one.
                let budget = (2 * window + window / 8).min(memory / 4 * 3);
                Some(PrefetchLimits { budget, ..limits })
            }
            Order::Kept if layout.is_in_order() || !self.dataset.storage().is_scattered() => {
                Some(limits)
            }
            _ if self.dataset.storage().access() < Access::Blocks => Some(limits),
            _ if layout.bytes() <= memory / 2 => {
                Some(PrefetchLimits { budget: layout.bytes(), keeps_all: true, ..limits })
            }
            _ => {
                warnings.push(format!(
                    "in this order each sample costs a whole block, since the data ({}) is stored in \
                     blocks and does not fit half of memory ({}); that is very slow. Use \
                     shuffle=\"block\" (with sample_weights in place of balance), or raise memory",
                    format_bytes(layout.bytes()),
                    format_bytes(memory)
                ));
                None
            }
        }
    }
}

fn shared_lanes(shuffle_params: BlockShuffleParams, world_size: u64) -> Option<String> {
    let readers = shuffle_params.readers(world_size);
    let lanes = shuffle_params.lanes;
    (readers > 1).then(|| {
        format!(
            "this epoch's blocks are divided into {lanes} lanes, which {world_size} ranks do not \
             divide; it stays exact, but each block is read by {readers} ranks"
        )
    })
}

fn check_plan(plan: &Plan, dataset: &Dataset) -> Result<()> {
    let rows = if dataset.versions().is_followed() {
        // Rows wait for a whole step, of which there may be none yet.
        Plan { samples: u32::MAX.into(), last: Last::Keep, ..plan.clone() }.check()?;
        plan.batch_size
    } else {
        plan.check()?;
        plan.largest_batch()
    };
    ensure(rows <= MAX_ROWS, || "a batch can have at most 2^28 samples; lower batch_size".into())
}

/// Refuses an order whose tables would not fit in memory, or would be valid for the first epoch
/// only.
fn check_tables(dataset: &Dataset, options: &LoaderOptions) -> Result<()> {
    let by_sample = [
        ("Buckets", options.buckets.is_some(), 64),
        ("balance", options.balance.is_some(), 48),
        ("sample_weights", options.sample_weights.is_some(), 8),
    ];
    for (name, _, bytes_each) in by_sample.into_iter().filter(|&(_, is_given, _)| is_given) {
        dataset.scanner().check_memory(name, bytes_each)?;
        dataset.rotation().refuse_rotation(name)?;
    }
    if dataset.storage().access() != Access::Direct || matches!(options.shuffle, Shuffle::Block(_))
    {
        dataset.scanner().check_memory("reading by block", 0)?;
    }
    Ok(())
}

/// Refuses the options that do not go together, or not with this dataset.
fn check(dataset: &Dataset, options: &LoaderOptions, world_size: u64) -> Result<()> {
    let LoaderOptions { balance, per_class, sample_weights, shuffle, batch_size, .. } = options;
    let is_weighed = balance.is_some() || sample_weights.is_some();
    let repeats = options.repeats;
    let is_drawn = is_weighed || repeats > 1;
    let problem = if repeats == 0 {
        "repeats must be at least 1".into()
    } else if repeats > 1 && (is_weighed || matches!(shuffle, Shuffle::Block(_))) {
        "repeats needs a plain full shuffle; leave out balance, sample_weights and the block shuffle".into()
    } else if balance.is_some() && sample_weights.is_some() {
        "pass balance or sample_weights, not both".into()
    } else if balance.is_some() && matches!(shuffle, Shuffle::Block(_)) {
        "balance samples from the whole dataset, so it cannot be combined with a block shuffle; \
         sample_weights can"
            .into()
    } else if per_class.is_some() && balance.is_none() {
        "per_class needs balance=, the field that holds the class".into()
    } else if let Some(count) = per_class.filter(|&count| count == 0 || batch_size % count != 0) {
        format!("per_class must divide batch_size ({batch_size}), but is {count}")
    } else if sample_weights.is_some() && dataset.versions().grows() {
        "sample_weights cannot cover samples that have yet to arrive; use balance, or leave out watch".into()
    } else if let Some(weights) =
        sample_weights.as_ref().filter(|all| all.len() as u64 != dataset.len())
    {
        format!("{} sample_weights for {} samples", weights.len(), dataset.len())
    } else if dataset.versions().is_followed()
        && (is_drawn || *shuffle != Shuffle::None || !options.in_order)
    {
        "a followed dataset comes in its order of arrival, so it takes no shuffle, balance, \
         repeats or in_order=False"
            .into()
    } else if dataset.versions().grows() && (options.record.is_some() || options.replay.is_some()) {
        "record and replay need a dataset that stays as it is; leave out watch and follow".into()
    } else if world_size > 1
        && dataset.versions().growths().iter().any(|growth| !growth.is_shared())
    {
        "several ranks must agree on what has arrived; pass watch= a folder or URL that all can \
         write to"
            .into()
    } else {
        return Ok(());
    };
    Err(Error::Argument(problem))
}
