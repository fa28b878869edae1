//! Consistent hashing with bounded load.
//!
//! Each slot ranks the members by a hash of both, and goes to the first that has room. So a member
//! that joins or leaves moves little more than its own share, and a later run finds the same owners.

use feedline_core::seed::combine;

/// No member gets more than this many times its share, but for the slot that takes it over.
const MAX_LOAD: f64 = 1.03;

/// For each slot, the number of its owner among `members`, which are names with their capacities.
pub fn assign(weights: &[u32], members: &[(u64, usize)]) -> Vec<usize> {
    let total: f64 = weights.iter().copied().map(f64::from).sum();
    let all = members.iter().map(|&(_, capacity)| capacity).sum::<usize>() as f64;
    let bound = |&(_, capacity): &(u64, usize)| MAX_LOAD * total * capacity as f64 / all;
    let mut room: Vec<f64> = members.iter().map(bound).collect();
    let owner = |(slot, &weight): (usize, &u32)| {
        let score = |&member: &usize| {
            let (name, capacity) = members[member];
            let draw = ((combine(name, slot as u64) >> 11) + 1) as f64 / (1u64 << 53) as f64;
            (libm::log(draw) / capacity as f64, member)
        };
        let open = (0..members.len()).filter(|&member| room[member] > 0.0);
        let (_, best) = open.map(|member| score(&member)).max_by(|a, b| a.0.total_cmp(&b.0))?;
        room[best] -= f64::from(weight);
        Some(best)
    };
    weights.iter().enumerate().map(owner).map(|owner| owner.unwrap_or(0)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 24, ..ProptestConfig::default() })]

        #[test]
        fn loads_are_bounded_and_a_newcomer_moves_little(
            mut members in prop::collection::vec((any::<u64>(), 1usize..4), 2..12),
            weights in prop::collection::vec(8u32..24, 2048),
        ) {
            let after = assign(&weights, &members);
            let total = weights.iter().sum::<u32>();
            let all = members.iter().map(|own| own.1).sum::<usize>();
            let share = |capacity: usize| f64::from(total) * capacity as f64 / all as f64;
            let weigh = |counts: &dyn Fn(usize) -> bool| {
                f64::from((0..weights.len()).filter(|&slot| counts(slot)).map(|slot| weights[slot]).sum::<u32>())
            };
            for (member, &(_, capacity)) in members.iter().enumerate() {
                prop_assert!(weigh(&|slot| after[slot] == member) <= MAX_LOAD * share(capacity) + 24.0);
            }
            let (_, newcomer) = members.pop().unwrap();
            let before = assign(&weights, &members);
            let moved = weigh(&|slot| before[slot] != after[slot]);
            prop_assert!(moved <= 1.03 * share(newcomer) + 0.06 * f64::from(total));
        }
    }

    #[test]
    fn a_member_without_capacity_gets_nothing() {
        assert!(assign(&[1, 0, 5, 0], &[(1, 0), (2, 1)]).iter().all(|&owner| owner == 1));
    }
}
