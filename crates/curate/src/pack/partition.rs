//! Which samples go into which shard. Nothing here reads or writes.

use std::collections::BTreeMap;

use feedline_core::seed::Rng;
use feedline_core::{Error, Result};
use feedline_io::packed::{Partitioning, Scalar, partition_of};

use super::balance::{apportion, balance};
use super::entry::Entry;

/// The values that are sampled for each range, which puts its size within about 2% of the mean.
const SAMPLED: u64 = 2048;
const MAX_VALUES: usize = 100_000;

/// A shard that is to be written.
pub struct Planned<'a> {
    pub entries: Vec<&'a Entry>,
    pub partition: Option<u64>,
}

impl Planned<'_> {
    pub fn bytes(&self) -> u64 {
        bytes(&self.entries)
    }
}

pub fn bytes(entries: &[&Entry]) -> u64 {
    entries.iter().map(|entry| u64::from(entry.weight)).sum()
}

/// Up to `count` shards, none of which is empty. Each has its samples in their given order.
pub fn partition<'a>(
    by: &Partitioning,
    entries: &[&'a Entry],
    count: u64,
) -> Result<Vec<Planned<'a>>> {
    let shards = match by {
        Partitioning::Hash(_) => {
            assigned(entries, count, |entry| partition_of(entry.partition_hash(), count) as usize)
        }
        Partitioning::Range(_) => {
            let bounds = quantiles(entries, count);
            assigned(entries, count, |entry| {
                bounds.partition_point(|&bound| bound <= entry.value())
            })
        }
        Partitioning::Directory(field) => by_directory(field, entries, count)?,
        _ => by_size(entries, count as usize),
    };
    let numbered = (0..).zip(shards).filter(|(_, entries)| !entries.is_empty());
    let is_hash = matches!(by, Partitioning::Hash(_));
    Ok(numbered
        .map(|(number, entries)| Planned { entries, partition: is_hash.then_some(number) })
        .collect())
}

fn assigned<'a>(
    entries: &[&'a Entry],
    count: u64,
    shard: impl Fn(&Entry) -> usize,
) -> Vec<Vec<&'a Entry>> {
    let mut shards = vec![Vec::new(); count as usize];
    entries.iter().for_each(|&entry| shards[shard(entry)].push(entry));
    shards
}

fn by_size<'a>(entries: &[&'a Entry], count: usize) -> Vec<Vec<&'a Entry>> {
    let weights: Vec<u64> = entries.iter().map(|entry| entry.weight.into()).collect();
    let parts = balance(&weights, count).into_iter();
    parts.map(|part| part.into_iter().map(|at| entries[at]).collect()).collect()
}

/// The least value of each range but the first. Samples are drawn in proportion to their bytes.
fn quantiles<'a>(entries: &[&'a Entry], count: u64) -> Vec<&'a Scalar> {
    let stride = (bytes(entries) / (SAMPLED * count)).max(1);
    let mut rng = Rng::new(0);
    let mut sampled = BTreeMap::<&Scalar, u64>::new();
    let mut end = 0;
    let mut points = (0..).map(|step| step * stride + rng.below(stride)).peekable();
    for entry in entries {
        end += u64::from(entry.weight);
        let hits = std::iter::from_fn(|| points.next_if(|&point| point < end)).count() as u64;
        if hits > 0 {
            *sampled.entry(entry.value()).or_default() += hits;
        }
    }
    // A value is never split, so after a frequent one the other ranges share what is left.
    let mut left = sampled.values().sum::<u64>();
    let mut taken = 0;
    let mut bounds = Vec::new();
    for (at, (&value, &hits)) in sampled.iter().enumerate() {
        let ranges = count - bounds.len() as u64;
        let is_full =
            (2 * taken + hits) * ranges > 2 * left || ((sampled.len() - at) as u64) < ranges;
        if taken > 0 && ranges > 1 && is_full {
            bounds.push(value);
            left -= taken;
            taken = 0;
        }
        taken += hits;
    }
    bounds
}

/// A value with more than a shard's bytes gets shards of its own. The others share theirs, whole.
fn by_directory<'a>(field: &str, entries: &[&'a Entry], count: u64) -> Result<Vec<Vec<&'a Entry>>> {
    let mut values = BTreeMap::<&Scalar, Vec<&Entry>>::new();
    for &entry in entries {
        values.entry(entry.value()).or_default().push(entry);
        if values.len() > MAX_VALUES {
            return Err(Error::Argument(format!(
                "{field:?} has over {MAX_VALUES} values, too many for a directory; use hash:{field}"
            )));
        }
    }
    let share = bytes(entries) / count;
    let (hot, cold): (Vec<_>, Vec<_>) = values.into_values().partition(|own| bytes(own) > share);
    let weights: Vec<u64> = cold.iter().map(|own| bytes(own)).collect();
    let pool = (!cold.is_empty()).then(|| (weights.iter().sum(), cold.len()));
    let groups: Vec<_> = hot.iter().map(|own| (bytes(own), own.len())).chain(pool).collect();
    let counts = apportion(&groups, count as usize);
    let mut shards: Vec<_> =
        hot.iter().zip(&counts).flat_map(|(own, &counts)| by_size(own, counts)).collect();
    for part in balance(&weights, counts.get(hot.len()).copied().unwrap_or(0)) {
        let shard = shards.push_mut(part.into_iter().flat_map(|at| &cold[at]).copied().collect());
        shard.sort_unstable_by_key(|entry| entry.index);
    }
    shards.sort_by_cached_key(|shard| shard.iter().map(|entry| entry.value()).min());
    Ok(shards)
}
