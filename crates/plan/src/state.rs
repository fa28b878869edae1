//! The saved form of a loader's position.

use feedline_core::{Error, Fingerprint, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{Cursor, Plan};

/// The layout of the JSON.
const FORMAT_VERSION: u64 = 1;
/// The permutation and the dealing of positions. A change to either needs a new version.
const PLAN_VERSION: u64 = 1;

/// A loader's position, as small JSON. It holds no rank, world size or batch size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u64,
    plan: Order,
    fingerprint: Data,
    epoch: u64,
    position: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Order {
    version: u64,
    shuffle: String,
    seed: u64,
}

/// Hashes are hexadecimal, since many JSON tools round large numbers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Data {
    samples: u64,
    keys: String,
    sizes: String,
    selection: String,
}

impl State {
    #[doc(hidden)]
    pub fn new(plan: &Plan, fingerprint: Fingerprint, cursor: Cursor) -> Self {
        let Fingerprint { keys, sizes, selection } = fingerprint;
        let [keys, sizes, selection] = [keys, sizes, selection].map(|hash| format!("{hash:016x}"));
        let shuffle = if plan.shuffle { "full" } else { "none" }.into();
        Self {
            version: FORMAT_VERSION,
            plan: Order { version: PLAN_VERSION, shuffle, seed: plan.seed },
            fingerprint: Data { samples: plan.samples, keys, sizes, selection },
            epoch: cursor.epoch(),
            position: cursor.position(),
        }
    }

    /// The state as JSON text.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a state holds only numbers and strings")
    }

    /// Reads one state, or a list of every rank's states.
    pub fn from_json(text: &str) -> Result<Self> {
        let states = match serde_json::from_str(text).map_err(unreadable)? {
            Json::Array(states) => states,
            state => vec![state],
        };
        let states: Vec<Self> = states.into_iter().map(Self::from_value).collect::<Result<_>>()?;
        let first = states.first().ok_or_else(|| unreadable("the list is empty"))?;
        match states.iter().position(|state| state != first) {
            None => Ok(first.clone()),
            Some(rank) => Err(Error::State(format!(
                "the states of ranks 0 and {rank} differ ({} and {}); save every rank at one step",
                first.to_json(),
                states[rank].to_json()
            ))),
        }
    }

    fn from_value(value: Json) -> Result<Self> {
        let newer = |version: &Json, known| version.as_u64().is_some_and(|found| found > known);
        if newer(&value["version"], FORMAT_VERSION)
            || newer(&value["plan"]["version"], PLAN_VERSION)
        {
            return Err(Error::State(
                "this state was saved by a newer Feedline; upgrade to load it".into(),
            ));
        }
        serde_json::from_value(value).map_err(unreadable)
    }

    /// The place to go on from, if the state was saved from the same order of the same data.
    #[doc(hidden)]
    pub fn resume(&self, plan: &Plan, fingerprint: Fingerprint) -> Result<Cursor> {
        if let Some(difference) = self.difference(&Self::new(plan, fingerprint, Cursor::default()))
        {
            return Err(Error::State(format!("the state does not fit this loader: {difference}")));
        }
        if self.position >= plan.samples {
            return Err(unreadable(format!("position {} is past the epoch's end", self.position)));
        }
        Ok(Cursor::at(self.epoch, self.position))
    }

    fn difference(&self, now: &Self) -> Option<String> {
        let (saved_data, data) = (&self.fingerprint, &now.fingerprint);
        let (saved, plan) = (&self.plan, &now.plan);
        Some(if saved_data.samples != data.samples {
            format!("it had {} samples, and the dataset has {}", saved_data.samples, data.samples)
        } else if saved_data.keys != data.keys {
            "the samples' keys differ (files were renamed, added or removed)".into()
        } else if saved_data.sizes != data.sizes {
            "the samples' sizes differ (the keys are the same, but contents changed)".into()
        } else if saved_data.selection != data.selection {
            "the selection differs (another select or split of the same data)".into()
        } else if saved.shuffle != plan.shuffle {
            format!("it had shuffle {:?}, and the loader has {:?}", saved.shuffle, plan.shuffle)
        } else if saved.seed != plan.seed {
            format!("it had seed {0}, and the loader has {1}; pass seed={0}", saved.seed, plan.seed)
        } else {
            return None;
        })
    }
}

fn unreadable(reason: impl std::fmt::Display) -> Error {
    Error::State(format!("this is not a Feedline loader's state: {reason}"))
}
