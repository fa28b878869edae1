//! Changing the number and the sizes of a packed dataset's shards. It is planned from the indexes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use feedline_core::{Access, Progress, Result};
use feedline_io::StorageOptions;
use feedline_io::packed::{Manifest, Partitioning};
use serde::Serialize;

use super::Skew;
use super::draft::Draft;
use super::entry::Entry;
use super::home::PackedFolder;
use super::input::{Input, InputSpec};
use super::keep::{Pool, pools};
use super::options::{check_count, count_for};
use super::partition::{Planned, partition};
use super::spill::SpillOrder;
use crate::Cluster;
use crate::job::Id;

const MAX_SKEW: f64 = 1.25;
/// An append merges the shards of a hash partition that has more.
const MAX_IN_PARTITION: usize = 4;
/// Samples are spilled if the old shards would be read more often than this, on average.
const MAX_READS: usize = 3;

/// The options of [`reshard`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReshardOptions {
    /// How many shards there are to be. By default as many as the dataset's shard size gives.
    pub shards: Option<u64>,
    /// Or else the bytes of each, before compression.
    pub shard_size: Option<u64>,
    /// A shard may stay if it is within this factor of the mean. By default 1.25.
    pub max_skew: Option<f64>,
    /// Whether it only reports what it would do.
    pub dry_run: bool,
    /// Credentials and settings for the dataset's store.
    pub storage: StorageOptions,
    /// Shows how far the job is, and can cancel it.
    pub progress: Progress,
    #[doc(hidden)]
    pub cluster: Cluster,
}

/// The result of [`reshard`]. Bytes are those before compression.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ReshardReport {
    /// The dataset's folder.
    pub path: String,
    /// The revision that it has now.
    pub revision: u64,
    /// Whether that is a new one.
    pub committed: bool,
    /// All its samples.
    pub samples: u64,
    /// Their bytes.
    pub bytes: u64,
    /// The shards as they were.
    pub before: Skew,
    /// The shards as they are after it.
    pub after: Skew,
    /// The shards whose files stay as they are.
    pub kept_shards: usize,
    /// The samples that go to another shard.
    pub moved_samples: u64,
    /// Their bytes.
    pub moved_bytes: u64,
    /// The bytes of the new shards. A shard that gains or loses any sample is written whole.
    pub written_bytes: u64,
    /// The tasks that an interrupted run had done.
    pub resumed_tasks: u64,
}

/// The samples of the shards that may be rewritten, indexed as a dataset of just those is.
struct Pooled {
    pools: Vec<Pool>,
    /// The shards, rising, and the index at which each starts.
    numbers: Vec<usize>,
    starts: Vec<u64>,
    entries: Vec<Entry>,
}

struct Plan<'a> {
    new: Vec<Planned<'a>>,
    /// The old shards that stay, each with its partition from now on.
    kept: BTreeMap<usize, Option<u64>>,
}

impl Plan<'_> {
    fn skew(&self, manifest: &Manifest) -> Skew {
        let kept = self.kept.keys().map(|&at| manifest.shards[at].data_bytes);
        Skew::of(&kept.chain(self.new.iter().map(Planned::bytes)).collect::<Vec<_>>())
    }
}

/// Few shards to rewrite, after which there are `count`.
fn choose(manifest: &Manifest, count: u64, skew: f64) -> Vec<Pool> {
    let mut order: Vec<usize> = (0..manifest.shards.len()).collect();
    let count = count as usize;
    let mut overlaps = vec![false; order.len()];
    match manifest.by {
        Partitioning::Hash(_) => return vec![Pool { shards: order, count }],
        Partitioning::Range(_) => {
            let bounds: Vec<_> =
                manifest.shards.iter().map(|shard| shard.bounds().unwrap_or_default()).collect();
            order.sort_by_key(|&at| &bounds[at]);
            let mut widest = 0;
            for at in 1..order.len() {
                let [min, max] = &bounds[order[at]];
                let end = &bounds[order[widest]][1];
                if min < end {
                    overlaps[widest..=at].fill(true);
                }
                widest = if max > end { at } else { widest };
            }
        }
        _ => {}
    }
    let sizes: Vec<u64> = order.iter().map(|&at| manifest.shards[at].data_bytes).collect();
    let mut chosen =
        pools(&sizes, &overlaps, count, skew, matches!(manifest.by, Partitioning::Range(_)));
    for pool in &mut chosen {
        pool.shards.iter_mut().for_each(|at| *at = order[*at]);
        pool.shards.sort_unstable();
    }
    chosen
}

/// The shards of the crowded hash partitions, but for any that has most of its partition.
fn crowded(manifest: &Manifest, count: u64) -> Vec<Pool> {
    let mut partitions = BTreeMap::<_, Vec<usize>>::new();
    for (at, shard) in manifest.shards.iter().enumerate() {
        partitions.entry(shard.partition).or_default().push(at);
    }
    let size = |at: &usize| manifest.shards[*at].data_bytes;
    let mut shards = Vec::new();
    for own in partitions.values().filter(|own| own.len() > MAX_IN_PARTITION) {
        let total: u64 = own.iter().map(size).sum();
        shards.extend(own.iter().filter(|at| 2 * size(at) <= total));
    }
    shards.sort_unstable();
    vec![Pool { shards, count: count as usize }]
}

impl Pooled {
    fn read(home: &PackedFolder, manifest: &Manifest, pools: Vec<Pool>) -> Result<Self> {
        let mut numbers: Vec<usize> = pools.iter().flat_map(|pool| &pool.shards).copied().collect();
        numbers.sort_unstable();
        let shards = numbers.iter().map(|&at| &manifest.shards[at]);
        let mut starts = Vec::new();
        let mut entries = Vec::new();
        for (hashes, measures) in
            home.indexes(shards, |index| Ok((index.hashes()?, index.measures()?)))?
        {
            starts.push(entries.len() as u64);
            let mut values = measures.values.into_iter().map(Box::new);
            for (hash, weight) in hashes.into_iter().zip(measures.weights) {
                let index = entries.len() as u64;
                let value = values.next();
                entries.push(Entry { index, hash, weight, value, spilled: Default::default() });
            }
        }
        Ok(Self { pools, numbers, starts, entries })
    }

    /// The number of the old shard that has `entry`.
    fn origin(&self, entry: &Entry) -> usize {
        self.numbers[self.starts.partition_point(|&start| start <= entry.index) - 1]
    }

    fn plan(&self, manifest: &Manifest) -> Result<Plan<'_>> {
        let others =
            (0..manifest.shards.len()).filter(|at| self.numbers.binary_search(at).is_err());
        let kept = others.map(|at| (at, manifest.shards[at].partition)).collect();
        let mut plan = Plan { new: Vec::new(), kept };
        for Pool { shards, count } in &self.pools {
            let own = |&at: &usize| {
                let start =
                    self.starts[self.numbers.partition_point(|&number| number < at)] as usize;
                &self.entries[start..][..manifest.shards[at].samples as usize]
            };
            let entries: Vec<_> = shards.iter().flat_map(own).collect();
            for shard in partition(&manifest.by, &entries, *count as u64)? {
                let first = self.origin(shard.entries[0]);
                let is_same = shard.entries.len() as u64 == manifest.shards[first].samples
                    && shard.entries.iter().all(|entry| self.origin(entry) == first);
                if is_same {
                    plan.kept.insert(first, shard.partition);
                } else {
                    plan.new.push(shard);
                }
            }
        }
        Ok(plan)
    }

    /// The samples and the bytes that go from each old shard to each new one.
    fn flows(&self, plan: &Plan<'_>) -> BTreeMap<(usize, usize), [u64; 2]> {
        let mut flows = BTreeMap::<_, [u64; 2]>::new();
        for (to, shard) in plan.new.iter().enumerate() {
            for entry in &shard.entries {
                let [samples, bytes] = flows.entry((self.origin(entry), to)).or_default();
                *samples += 1;
                *bytes += u64::from(entry.weight);
            }
        }
        flows
    }

    /// A new shard stands for the old one of its partition, or else for the one that it has most of.
    fn moved(&self, manifest: &Manifest, plan: &Plan<'_>) -> [u64; 2] {
        let mut flows: Vec<_> = self.flows(plan).into_iter().collect();
        flows.sort_by_key(|&(_, [_, bytes])| Reverse(bytes));
        let mut sources = HashSet::new();
        let mut heirs = HashSet::new();
        flows.retain(|&((from, to), _)| match plan.new[to].partition {
            Some(partition) => manifest.shards[from].partition != Some(partition),
            None => sources.contains(&from) || !heirs.insert(to) || !sources.insert(from),
        });
        [0, 1].map(|which| flows.iter().map(|(_, amounts)| amounts[which]).sum())
    }

    fn apply(&self, draft: &mut Draft<'_>, mut plan: Plan<'_>) -> Result<()> {
        let dataset = draft.home.dataset(&draft.manifest, &self.numbers)?;
        let spec = InputSpec { shards: Some(self.numbers.clone()), ..InputSpec::default() };
        let input = Input { dataset, converter: Default::default(), spec };
        let is_spilled = draft.manifest.by != Partitioning::Size
            && input.dataset.storage().profile().access != Access::Direct
            && self.flows(&plan).len() > MAX_READS * self.numbers.len();
        let spilled;
        let mut new: Vec<Planned<'_>> = std::mem::take(&mut plan.new);
        let firsts: Vec<usize> = new.iter().map(|shard| self.origin(shard.entries[0])).collect();
        if is_spilled {
            let mut targets = vec![0; self.entries.len()];
            for (to, shard) in (0u32..).zip(&new) {
                shard.entries.iter().for_each(|entry| targets[entry.index as usize] = to);
            }
            spilled = input.scan(draft, Some(&SpillOrder::Shard(targets)))?.entries;
            new.iter_mut()
                .flat_map(|shard| &mut shard.entries)
                .for_each(|entry| *entry = &spilled[entry.index as usize]);
        }
        let written = draft.write(&new, Some(&input).filter(|_| !is_spilled))?;
        let mut shards: Vec<_> = firsts.into_iter().zip(written).collect();
        for (at, mut shard) in draft.manifest.shards.drain(..).enumerate() {
            if let Some(&partition) = plan.kept.get(&at) {
                shard.partition = partition;
                shards.push((at, shard));
            }
        }
        shards.sort_by_cached_key(|(at, shard)| (shard.partition, shard.bounds(), *at));
        draft.manifest.shards = shards.into_iter().map(|(_, shard)| shard).collect();
        Ok(())
    }
}

/// What follows an append. It returns whether any shard was rewritten.
pub(super) fn rebalance(draft: &mut Draft<'_>, max_skew: f64) -> Result<bool> {
    let manifest = &draft.manifest;
    let before = Skew::of(&manifest.sizes()).ratio;
    let pools = match manifest.partitions {
        Some(count) => crowded(manifest, count),
        None if before <= max_skew => return Ok(false),
        None => {
            let count = count_for(manifest.data_bytes(), manifest.shard_size)?;
            choose(manifest, count, max_skew.min(MAX_SKEW))
        }
    };
    let pooled = Pooled::read(draft.home, manifest, pools)?;
    let plan = pooled.plan(manifest)?;
    // A value that cannot be split keeps the skew high, and must not have every append rewrite all.
    let after = plan.skew(manifest).ratio;
    let helps = manifest.partitions.is_some() || after <= max_skew || after * max_skew <= before;
    if plan.new.is_empty() || !helps { Ok(false) } else { pooled.apply(draft, plan).map(|()| true) }
}

/// Gives the packed dataset at `path` another number of shards, or evens them out, as a new revision.
pub fn reshard(path: impl AsRef<Path>, options: &ReshardOptions) -> Result<ReshardReport> {
    check_count(options.shards, options.shard_size, options.max_skew)?;
    let home = PackedFolder::new(path.as_ref(), &options.storage)?;
    let manifest = home.folder.read(None)?;
    let bytes = manifest.data_bytes();
    let size = options.shard_size.unwrap_or(manifest.shard_size);
    let given = options.shards.or(manifest.partitions.filter(|_| options.shard_size.is_none()));
    let count = given.map_or_else(|| count_for(bytes, size), Ok)?;
    let skew = options.max_skew.unwrap_or(MAX_SKEW);
    let pooled = Pooled::read(&home, &manifest, choose(&manifest, count, skew))?;
    let plan = pooled.plan(&manifest)?;
    let [moved_samples, moved_bytes] = pooled.moved(&manifest, &plan);
    let mut report = ReshardReport {
        path: home.folder.place(),
        revision: manifest.revision,
        samples: manifest.samples(),
        bytes,
        before: Skew::of(&manifest.shards.iter().map(|shard| shard.data_bytes).collect::<Vec<_>>()),
        kept_shards: plan.kept.len(),
        moved_samples,
        moved_bytes,
        written_bytes: plan.new.iter().map(Planned::bytes).sum(),
        after: plan.skew(&manifest),
        ..ReshardReport::default()
    };
    let partitions = manifest.partitions.map(|_| count);
    if options.dry_run || plan.new.is_empty() && partitions == manifest.partitions {
        return Ok(report);
    }
    let shard_size = options.shards.map_or(size, |count| bytes.div_ceil(count));
    let id = Id::new(Some(manifest.writer.0), ("reshard", count, skew));
    let shard_size_is_derived =
        options.shards.is_some() || manifest.shard_size_is_derived && options.shard_size.is_none();
    let next = Manifest { partitions, shard_size, shard_size_is_derived, ..manifest.clone() };
    let made = Draft::make(&home, next, (id, &options.progress, &options.cluster), |draft| {
        pooled.apply(draft, plan).map(|()| true)
    })?;
    if let Some((manifest, resumed)) = made {
        report.revision = manifest.revision;
        report.committed = true;
        report.resumed_tasks = resumed;
    }
    Ok(report)
}
