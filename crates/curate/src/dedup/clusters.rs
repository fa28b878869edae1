//! The last stage: candidates become clusters.
//!
//! Each duplicate is verified against the sample that is kept for it. So no chain of small steps
//! can lead to the loss of a sample that is unlike all that stay.

use std::collections::HashMap;

use feedline_core::Result;
use feedline_io::Object;

use super::matching::{Matching, merge};
use crate::job::Job;

/// This many kept samples are remembered for each duplicate that they were candidates of.
const MAX_HEIRS: usize = 8;

#[derive(Clone, Copy)]
pub struct Duplicate {
    /// The numbers of the sample that stays, and of this one.
    pub kept: u32,
    pub number: u32,
    pub similarity: f32,
}

/// All duplicates, in the order of their numbers.
pub fn find(
    job: &Job,
    matching: &Matching<'_>,
    pairs: &[Object],
    memory: u64,
) -> Result<Vec<Duplicate>> {
    let Matching { comparer, signatures, .. } = matching;
    let mut duplicates = Vec::<Duplicate>::new();
    let mut heirs = HashMap::<u32, Vec<u32>>::new();
    let mut reached = 0;
    let mut rivals = Vec::new();
    job.progress.begin("verifying", "samples", signatures.len() as u64);
    merge(pairs, memory, |number, candidates| {
        job.advance((number - std::mem::replace(&mut reached, number)).into())?;
        let position = |other: &u32| duplicates.binary_search_by_key(other, |it| it.number).ok();
        let kept_for = |other: &u32| position(other).map(|at| duplicates[at].kept);
        rivals.clear();
        rivals.extend(candidates.iter().map(|other| kept_for(other).unwrap_or(*other)));
        // Two copies may both have met only a third sample, which went to a cluster unlike them.
        rivals.extend(candidates.iter().filter_map(|other| heirs.get(other)).flatten());
        rivals.sort_unstable();
        rivals.dedup();
        let own = matching.sketch(number)?;
        for &kept in &rivals {
            if let Some(similarity) = comparer.similarity(&own, &matching.sketch(kept)?) {
                duplicates.push(Duplicate { kept, number, similarity: similarity as f32 });
                return Ok(());
            }
        }
        for other in candidates.iter().filter(|other| kept_for(other).is_some()) {
            let known = heirs.entry(*other).or_default();
            known.extend((known.len() < MAX_HEIRS).then_some(number));
        }
        Ok(())
    })?;
    Ok(duplicates)
}
