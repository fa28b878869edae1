//! Splitting a dataset by hashing, so that a sample's part does not depend on its neighbours.

use std::collections::HashMap;
use std::sync::Arc;

use feedline_core::seed::{Purpose, combine, derive, hash_bytes};
use feedline_core::{Error, Progress, Result, ensure};

use super::Dataset;

/// What samples are grouped or stratified by.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Grouping {
    /// The value of a field.
    Field(String),
    /// A value for each sample, in order.
    Values(Vec<String>),
}

/// How [`Dataset::split`] divides a dataset.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SplitOptions {
    /// Selects one of the possible splits.
    pub seed: u64,
    /// The samples with each value are divided in the given proportions, to within one sample.
    pub stratify: Option<Grouping>,
    /// Samples with one value stay together.
    pub group: Option<Grouping>,
    /// Lets another thread stop the work.
    pub progress: Progress,
}

impl Dataset {
    /// Divides the samples into one part for each of `fractions`, which must add up to 1.
    ///
    /// Without `options.stratify`, a sample's part depends only on the seed and its group, or else
    /// its key, and the sizes are as near the fractions as chance allows. A key changes when a file
    /// moves or a row shifts, so group by an id for a split that survives changes to the data.
    ///
    /// ```
    /// use feedline::{Array, Grouping, SplitOptions};
    ///
    /// let labels = Array::from_vec([0i64, 1].repeat(50), &[100])?;
    /// let data = feedline::from_arrays([("label", labels.into())])?;
    /// let mut options = SplitOptions::default();
    /// options.stratify = Some(Grouping::Field("label".into()));
    /// let parts = data.split(&[0.8, 0.2], &options)?;
    /// assert_eq!([parts[0].len(), parts[1].len()], [80, 20]);
    /// # Ok::<(), feedline::Error>(())
    /// ```
    pub fn split(&self, fractions: &[f64], options: &SplitOptions) -> Result<Vec<Dataset>> {
        // About the peak memory of the split, for each sample.
        let bytes_per_sample = match (&options.stratify, &options.group) {
            (Some(_), _) => 96,
            (None, Some(_)) => 48,
            (None, None) => 32,
        };
        self.scanner().check_memory("split", bytes_per_sample)?;
        self.rotation().refuse_rotation("split")?;
        let is_listed = |by: &Option<Grouping>| matches!(by, Some(Grouping::Values(_)));
        if self.versions().grows() && (is_listed(&options.group) || options.stratify.is_some()) {
            return Err(Error::Argument(
                "a growing dataset can only be split by its keys, or with group= a field: any other \
                 split would move samples between the parts as it grows"
                    .into(),
            ));
        }
        let parts = self.divide(fractions, options)?.into_iter().enumerate().map(|(at, part)| {
            let fractions = fractions.to_vec();
            let options = options.clone();
            let again = move |whole: &[Dataset], progress: &Progress| {
                let options = SplitOptions { progress: progress.clone(), ..options.clone() };
                Ok(whole[0].divide(&fractions, &options)?.swap_remove(at))
            };
            part.built_from(std::slice::from_ref(self), Arc::new(again))
        });
        Ok(parts.collect())
    }

    fn divide(&self, fractions: &[f64], options: &SplitOptions) -> Result<Vec<Dataset>> {
        let ends = part_ends(fractions)?;
        let mut units = match &options.group {
            Some(group) => {
                self.value_hashes(group, &options.progress).map_err(|error| error.about("group"))?
            }
            None => {
                self.fetch_key_hashes()?;
                self.key_hashes(options.stratify.is_some())
            }
        };
        let root = derive(Purpose::Split, options.seed, self.splits);
        units.iter_mut().for_each(|unit| *unit = combine(root, *unit));
        let strata = options.stratify.as_ref().map(|by| self.value_hashes(by, &options.progress));
        let strata = strata.transpose().map_err(|error| error.about("stratify"))?;
        let places = strata.map(|strata| even_places(&units, &strata, root));
        let mut parts = vec![Vec::new(); fractions.len()];
        for (index, unit) in (0..).zip(&units) {
            let place = places.as_ref().map_or(unit_interval(*unit), |places| places[unit]);
            let part = ends.partition_point(|&end| end <= place).min(ends.len() - 1);
            parts[part].push(index);
        }
        let parent = Dataset { splits: self.splits + 1, ..self.clone() };
        parts.into_iter().map(|indices| parent.select(indices)).collect()
    }

    /// Repeats of a sample have the same hash, and so stay together. With `by_source`, samples of
    /// different sources that share a key, as row numbers do, get different hashes.
    fn key_hashes(&self, by_source: bool) -> Vec<u64> {
        let mut numbers = HashMap::new();
        let addresses = self.each_source().map(|source| std::ptr::from_ref(source).addr());
        let first_use = |(first, address)| *numbers.entry(address).or_insert(first);
        let sources: Vec<u64> = (0..).zip(addresses).map(first_use).collect();
        let hash = |index| {
            let at = self.locate(index);
            let key = self.pipeline.source(at).key_text_hash(at.row);
            if by_source { combine(key, sources[at.branch]) } else { key }
        };
        (0..self.len()).map(hash).collect()
    }

    fn value_hashes(&self, grouping: &Grouping, progress: &Progress) -> Result<Vec<u64>> {
        match grouping {
            Grouping::Field(name) => {
                let hashes = self.scanner().field_hashes(name, false, progress)?;
                Ok(hashes.into_iter().map(|(_, hash)| hash).collect())
            }
            Grouping::Values(values) if values.len() as u64 == self.len() => {
                Ok(values.iter().map(|value| hash_bytes(value.as_bytes())).collect())
            }
            Grouping::Values(values) => {
                Err(Error::Argument(format!("{} values for {} samples", values.len(), self.len())))
            }
        }
    }
}

/// The ends of the parts, on a line from 0 to 1.
fn part_ends(fractions: &[f64]) -> Result<Vec<f64>> {
    let total: f64 = fractions.iter().sum();
    let are_valid = fractions.iter().all(|&fraction| fraction >= 0.0) && (total - 1.0).abs() < 1e-6;
    ensure(are_valid, || {
        format!("a split's fractions must add up to 1, and none be negative; got {fractions:?}")
    })?;
    let ends = fractions.iter().scan(0.0, |sum, fraction| {
        *sum += fraction;
        Some(*sum / total)
    });
    Ok(ends.collect())
}

fn unit_interval(hash: u64) -> f64 {
    (hash >> 11) as f64 / (1u64 << 53) as f64
}

/// Spaces each stratum's units evenly from 0 to 1. A unit belongs to its first sample's stratum.
fn even_places(units: &[u64], strata: &[u64], root: u64) -> HashMap<u64, f64> {
    let mut members: Vec<(u64, u64)> = strata.iter().copied().zip(units.iter().copied()).collect();
    members.sort_by_key(|&(_, unit)| unit);
    members.dedup_by_key(|&mut (_, unit)| unit);
    members.sort_unstable();
    let mut places = HashMap::with_capacity(members.len());
    for stratum in members.chunk_by(|a, b| a.0 == b.0) {
        // With a fixed offset, all small strata would round the same way and starve a small part.
        let offset = unit_interval(combine(root, stratum[0].0));
        for (rank, &(_, unit)) in stratum.iter().enumerate() {
            places.insert(unit, (rank as f64 + offset) / stratum.len() as f64);
        }
    }
    places
}
