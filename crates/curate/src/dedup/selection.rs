//! The samples of a dataset that are to be left out, as a file.

use std::collections::BTreeMap;
use std::path::Path;

use feedline_core::seed::combine;
use feedline_core::{Error, Name, Result};
use feedline_dataset::Dataset;
use feedline_io::packed::Checksum;
use feedline_io::{StorageOptions, Stores};
use serde::{Deserialize, Serialize};

use crate::job::unreadable;

const VERSION: u32 = 1;
const WITNESSES: usize = 16;

/// The samples that [`dedup`](crate::dedup) keeps. It only fits the dataset that it was made from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Selection {
    version: u32,
    samples: u64,
    fingerprint: Checksum,
    /// The indices of the others, rising.
    dropped: Vec<u64>,
    /// A few of those, with a hash of each field as the source has it. Rows without keys can change
    /// places and leave the fingerprint as it was.
    witnesses: Vec<(u64, BTreeMap<String, Checksum>)>,
}

fn fingerprint(dataset: &Dataset) -> Checksum {
    let own = dataset.fingerprint();
    Checksum([own.keys, own.sizes, own.selection].into_iter().fold(0, combine))
}

impl Selection {
    pub(super) fn without(dataset: &Dataset, dropped: Vec<u64>) -> Result<Self> {
        // A late row of a compressed stream would cost a pass over it.
        let is_stream = dataset.storage().profile().longest_run > 0;
        let step = if is_stream { 1 } else { dropped.len().div_ceil(WITNESSES).max(1) };
        let witness = |&index: &u64| {
            let hashes = dataset.scanner().stored_hashes(index)?.into_iter();
            Ok((index, hashes.map(|(name, hash)| (name.to_string(), Checksum(hash))).collect()))
        };
        let witnesses =
            dropped.iter().step_by(step).take(WITNESSES).map(witness).collect::<Result<_>>()?;
        let samples = dataset.len();
        let fingerprint = fingerprint(dataset);
        Ok(Self { version: VERSION, samples, fingerprint, dropped, witnesses })
    }

    /// Reads a `selection.json`, or the one in a folder, from a path or a URL.
    pub fn read(path: impl AsRef<Path>, storage: &StorageOptions) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let address = Stores::new(storage.clone()).address(path.as_ref())?;
        let file = match address.object(String::new())? {
            None => address.join(super::SELECTION).object(String::new())?,
            file => file,
        };
        let place = address.place();
        let file =
            file.ok_or_else(|| Error::NotFound(format!("there is no selection at {place}")))?;
        let bytes = file.read(0..file.size).map_err(unreadable(&file))?;
        if let Ok(Head { version: version @ 2.. }) = serde_json::from_slice(&bytes) {
            return Err(Error::Source(format!(
                "{place} has format version {version}, and this Feedline reads up to {VERSION}; upgrade it"
            )));
        }
        let unsupported = |why: &dyn std::fmt::Display| {
            Error::BadData(format!("{place} is not a selection from feedline dedup: {why}"))
        };
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let mut selection: Self =
            serde_json::from_slice(json).map_err(|error| unsupported(&error))?;
        selection.dropped.sort_unstable();
        selection.dropped.dedup();
        match selection.dropped.last().filter(|&&last| last >= selection.samples) {
            Some(last) => {
                Err(unsupported(&format_args!("it drops sample {last} of {}", selection.samples)))
            }
            None => Ok(selection),
        }
    }

    /// The indices that are left out, rising.
    pub fn dropped(&self) -> &[u64] {
        &self.dropped
    }

    /// The indices that are kept, rising.
    pub fn kept(&self) -> impl Iterator<Item = u64> {
        let mut dropped = self.dropped.iter().peekable();
        (0..self.samples).filter(move |index| dropped.next_if_eq(&index).is_none())
    }

    /// The kept samples of `dataset`.
    pub fn apply(&self, dataset: &Dataset) -> Result<Dataset> {
        if (self.samples, self.fingerprint) != (dataset.len(), fingerprint(dataset)) {
            return Err(Error::Argument(format!(
                "the selection is of other data, or of this before it changed: it was made from {} \
                 samples, and this has {} with other keys or sizes; run dedup again",
                self.samples,
                dataset.len()
            )));
        }
        for (index, known) in self.witnesses.iter().filter(|(index, _)| *index < self.samples) {
            let differs =
                |(name, hash): &(Name, u64)| known.get(&**name).is_some_and(|own| own.0 != *hash);
            if let Some((name, _)) =
                dataset.scanner().stored_hashes(*index)?.into_iter().find(differs)
            {
                return Err(Error::Argument(format!(
                    "the selection is of other data, or of this before it changed: sample {index} has \
                     another {name:?} now; run dedup again"
                )));
            }
        }
        dataset.select(self.kept())
    }
}
