//! Dividing weights evenly.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Parts that keep the order are taken if the heaviest is at most this many times the lightest.
const EVEN_ENOUGH: f64 = 1.05;
/// An item above this share of a part is placed before the others.
const LARGE: u64 = 100;

fn spread(parts: &[Vec<usize>], weights: &[u64]) -> f64 {
    let sums = || parts.iter().map(|part| part.iter().map(|&at| weights[at]).sum::<u64>());
    sums().max().unwrap_or(0) as f64 / sums().min().unwrap_or(0) as f64
}

/// Adds `items` to `parts` in order, so that each part gets about its `room`.
fn fill(
    parts: &mut [Vec<usize>],
    room: &[u64],
    items: impl Iterator<Item = usize>,
    weights: &[u64],
) {
    let mut part = 0;
    let mut end = room[0];
    let mut filled = 0;
    for item in items {
        while part + 1 < parts.len() && filled + weights[item] / 2 >= end {
            part += 1;
            end += room[part];
        }
        parts[part].push(item);
        filled += weights[item];
    }
}

/// What to add to each of `loads`, `amount` in all, to raise the lowest to one level.
fn levelled(loads: &[u64], amount: u64) -> Vec<u64> {
    let needs = |level: u64| loads.iter().map(move |&load| level.saturating_sub(load));
    let mut low = 0;
    let mut high = amount + loads.iter().max().unwrap_or(&0);
    while low < high {
        let middle = low.midpoint(high);
        if needs(middle).sum::<u64>() < amount { low = middle + 1 } else { high = middle }
    }
    needs(low).collect()
}

/// The numbers of `weights` in `count` parts of nearly equal weight, each rising. Fewer items than
/// that get a part each.
pub fn balance(weights: &[u64], count: usize) -> Vec<Vec<usize>> {
    let count = count.min(weights.len());
    if count == 0 {
        return Vec::new();
    }
    let total = weights.iter().sum::<u64>();
    let empty = vec![Vec::new(); count];
    let mut in_order = empty.clone();
    fill(&mut in_order, &levelled(&vec![0; count], total), 0..weights.len(), weights);
    if spread(&in_order, weights) <= EVEN_ENOUGH {
        return in_order;
    }
    // Each large item goes to the lightest part, and the others even out what is left.
    let mut by_weight: Vec<usize> = (0..weights.len()).collect();
    by_weight.sort_by_key(|&at| Reverse(weights[at]));
    let large =
        by_weight.partition_point(|&at| weights[at] > total / count as u64 / LARGE).max(count);
    let mut parts = empty;
    let mut loads = vec![0; count];
    let mut lightest: BinaryHeap<_> = (0..count).map(|part| Reverse((0, part))).collect();
    for &item in &by_weight[..large] {
        let Reverse((load, part)) = &mut *lightest.peek_mut().expect("there is a part");
        *load += weights[item];
        loads[*part] = *load;
        parts[*part].push(item);
    }
    by_weight[large..].sort_unstable();
    let room = levelled(&loads, total - loads.iter().sum::<u64>());
    fill(&mut parts, &room, by_weight[large..].iter().copied(), weights);
    parts.iter_mut().for_each(|part| part.sort_unstable());
    parts.sort_unstable_by_key(|part| part[0]);
    if spread(&parts, weights) * EVEN_ENOUGH.sqrt() < spread(&in_order, weights)
        || spread(&parts, weights) <= EVEN_ENOUGH
    {
        parts
    } else {
        in_order
    }
}

/// How many of `count` shards each group gets, from one up to its limit, so that the
/// heaviest shard is as light as possible. A group is a weight and a limit.
pub fn apportion(groups: &[(u64, usize)], count: usize) -> Vec<usize> {
    let mut counts = vec![1; groups.len()];
    let open = (0..groups.len()).filter(|&at| groups[at].1 > 1);
    let mut heaviest: BinaryHeap<_> = open.map(|at| (groups[at].0, Reverse(at))).collect();
    for _ in groups.len()..count {
        let Some((_, Reverse(at))) = heaviest.pop() else { break };
        counts[at] += 1;
        heaviest.extend(
            (counts[at] < groups[at].1).then(|| (groups[at].0 / counts[at] as u64, Reverse(at))),
        );
    }
    counts
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn each_item_is_in_one_part_and_no_part_is_empty(
            roots in prop::collection::vec(1u64..200, 1..300),
            count in 1usize..40,
        ) {
            let weights: Vec<u64> = roots.iter().map(|root| root.pow(4)).collect();
            let parts = balance(&weights, count);
            prop_assert_eq!(parts.len(), count.min(weights.len()));
            prop_assert!(parts.iter().all(|part| !part.is_empty() && part.is_sorted()));
            let mut all = parts.concat();
            all.sort_unstable();
            prop_assert!(all.into_iter().eq(0..weights.len()));
        }
    }

    #[test]
    fn even_weights_keep_their_order() {
        assert_eq!(balance(&[5; 6], 3), [[0, 1], [2, 3], [4, 5]]);
        assert_eq!(balance(&[5; 7], 3).concat(), [0, 1, 2, 3, 4, 5, 6]);
    }
}
