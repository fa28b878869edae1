//! Which shards can stay as they are when their number changes. Nothing here reads or writes.

use super::balance::apportion;

/// Shards that are rewritten together, and how many they become.
#[derive(Debug, PartialEq)]
pub struct Pool {
    pub shards: Vec<usize>,
    pub count: usize,
}

/// Few shards to rewrite, after which there are `count`, each within the factor `skew` of the
/// mean. Those that `must_go` are among them. If they are `ordered`, only neighbours are pooled.
pub fn pools(sizes: &[u64], must_go: &[bool], count: usize, skew: f64, ordered: bool) -> Vec<Pool> {
    let mean = sizes.iter().sum::<u64>() as f64 / count as f64;
    let deviation = |size: f64| (size / mean).max(mean / size);
    let must_rewrite = |(&size, &must): (&u64, &bool)| must || deviation(size as f64) > skew;
    let mut goes: Vec<bool> = sizes.iter().zip(must_go).map(must_rewrite).collect();
    loop {
        let (going, kept): (Vec<usize>, Vec<usize>) = (0..sizes.len()).partition(|&at| goes[at]);
        let runs: Vec<&[usize]> = going.chunk_by(|a, b| !ordered || a + 1 == *b).collect();
        let groups: Vec<_> =
            runs.iter().map(|run| (run.iter().map(|&at| sizes[at]).sum(), count)).collect();
        let counts = apportion(&groups, count.saturating_sub(kept.len()));
        let piece = |run: usize| groups[run].0 as f64 / counts[run] as f64;
        let worst =
            (0..runs.len()).max_by(|&a, &b| deviation(piece(a)).total_cmp(&deviation(piece(b))));
        let has_count = kept.len() + counts.iter().sum::<usize>() == count;
        if kept.is_empty() || has_count && worst.is_none_or(|run| deviation(piece(run)) <= skew) {
            let pool = |(run, count): (&[usize], _)| Pool { shards: run.into(), count };
            return runs.into_iter().zip(counts).map(pool).collect();
        }
        let is_near = |at: &usize| match worst.filter(|_| ordered).map(|run| runs[run]) {
            Some(run) => at + 1 == run[0] || *at == run[run.len() - 1] + 1,
            None => true,
        };
        let needs_more = has_count && worst.is_some_and(|run| piece(run) < mean)
            || going.is_empty() && kept.len() < count;
        let near = kept.into_iter().filter(is_near);
        let size = |at: &usize| sizes[*at];
        let next = if needs_more { near.max_by_key(size) } else { near.min_by_key(size) };
        goes[next.expect("a run that is not all has a neighbour")] = true;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_odd_shards_go() {
        let found = pools(&[100, 300, 100, 50, 50, 100], &[false; 6], 7, 1.25, true);
        assert_eq!(
            found,
            [Pool { shards: vec![1], count: 3 }, Pool { shards: vec![3, 4], count: 1 }]
        );
        assert_eq!(pools(&[100; 16], &[false; 16], 17, 1.25, false)[0].shards.len(), 4);
        assert_eq!(pools(&[90, 110], &[false; 2], 2, 1.25, false), []);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_count_and_the_skew_come_out_as_asked(
            sizes in prop::collection::vec(50u64..200, 1..30),
            count in 1usize..40,
            ordered: bool,
        ) {
            let found = pools(&sizes, &vec![false; sizes.len()], count, 1.25, ordered);
            let stays = |at: &usize| found.iter().all(|pool| !pool.shards.contains(at));
            let mut after: Vec<f64> = (0..sizes.len()).filter(stays).map(|at| sizes[at] as f64).collect();
            for Pool { shards, count } in &found {
                let bytes = shards.iter().map(|&at| sizes[at]).sum::<u64>() as f64;
                after.extend(vec![bytes / *count as f64; *count]);
            }
            let mean = after.iter().sum::<f64>() / count as f64;
            prop_assert_eq!(after.len(), count);
            prop_assert!(after.iter().all(|size| (0.799..1.251).contains(&(size / mean))));
        }
    }
}
