//! A stratified shuffle: every contiguous part of the result samples the whole range evenly.
//!
//! Shards are often sorted by class or by time. A window of blocks from a plain permutation would
//! then have too many of some kinds and none of others.

use std::hint::select_unpredictable;

use feedline_core::seed::Rng;

/// Shuffles the numbers below `count`. Each half is shuffled recursively, and the two are
/// interleaved.
pub fn stratified_shuffle(count: usize, rng: &mut Rng) -> Vec<usize> {
    let mut order: Vec<usize> = (0..count).collect();
    interleave(&mut order, &mut Vec::with_capacity(count), rng);
    order
}

fn interleave(items: &mut [usize], merged: &mut Vec<usize>, rng: &mut Rng) {
    let count = items.len();
    if count < 2 {
        return;
    }
    let (first, second) = items.split_at_mut((count + rng.below(2) as usize) / 2);
    interleave(first, merged, rng);
    interleave(second, merged, rng);
    let (shorter, longer) =
        if first.len() <= second.len() { (&*first, &*second) } else { (&*second, &*first) };
    merged.clear();
    for (&a, &b) in shorter.iter().zip(longer) {
        // A branch here would be mispredicted half of the time.
        merged.extend(select_unpredictable(rng.below(2) == 0, [a, b], [b, a]));
    }
    if let Some(&odd) = longer.get(shorter.len()) {
        merged.insert(rng.below(count as u64) as usize, odd);
    }
    items.copy_from_slice(merged);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_window_has_about_its_share_of_each_tenth() {
        let order = stratified_shuffle(1000, &mut Rng::new(1));
        for window in order.chunks(200) {
            for tenth in 0..10 {
                let count = window.iter().filter(|&&item| item / 100 == tenth).count();
                // A plain permutation would stray by 4 on average.
                assert!(count.abs_diff(20) <= 3, "{count}");
            }
        }
    }

    #[test]
    fn any_item_can_come_anywhere() {
        let mut seen = [[false; 11]; 11];
        for seed in 0..2000 {
            let order = stratified_shuffle(11, &mut Rng::new(seed));
            order.into_iter().enumerate().for_each(|(place, item)| seen[place][item] = true);
        }
        assert_eq!(seen, [[true; 11]; 11]);
    }
}
