//! The saved form of a loader's position.

use feedline_core::{Error, Fingerprint, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{Backlog, BlockShuffleParams, Cursor, Groups, Order, Plan, Steps};

/// The version of the JSON format.
const FORMAT_VERSION: u64 = 1;
/// The version of the permutation and of the assignment of positions to ranks. A change to either
/// needs a new one.
const PLAN_VERSION: u64 = 1;

/// A checkpoint of a loader's position, as a small JSON object. It can be resumed with any world
/// size and batch size.
///
/// ```
/// # use feedline_plan::State;
/// /// Merges the JSON that each rank has saved into one checkpoint.
/// fn merge(ranks: &[String]) -> Result<String, Box<dyn std::error::Error>> {
///     let state = State::from_json(&format!("[{}]", ranks.join(",")))?;
///     println!("epoch {}, position {}", state.epoch(), state.position());
///     Ok(state.to_json())
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u64,
    plan: SavedPlan,
    fingerprint: SavedFingerprint,
    epoch: u64,
    position: u64,
    /// The remainder of the out-of-order run that this one resumed, for as long as that affects the
    /// order.
    #[serde(with = "as_text")]
    resumed: Option<Backlog>,
    #[serde(with = "as_text")]
    out_of_order: Option<OutOfOrder>,
    #[serde(with = "as_text")]
    listing: Option<Listing>,
}

/// Which version of a growing dataset a state belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// The listing of each source that grows.
    pub names: Vec<String>,
    /// The epoch that it was listed for, or how often a followed source had grown.
    pub number: Option<u64>,
}

/// The parameters that a loader needs to resume a state's order, even if it would choose others
/// itself.
#[derive(Clone, Copy, Debug)]
pub enum SavedOrder {
    /// No shuffle.
    Kept,
    /// A full shuffle.
    Full,
    /// A block shuffle.
    Block(BlockShuffleParams),
    /// Class-balanced batches.
    Balanced(Groups),
    /// Batches that are bucketed by length.
    Bucketed(Steps),
}

/// Serialises an optional value as null, or as JSON within a string.
///
/// torch.distributed.checkpoint restores only the keys that a fresh loader's state has, and may
/// take each from a different rank. So the keys are always the same, and an optional part is a
/// single value.
mod as_text {
    use serde::de::{DeserializeOwned, Error as _};
    use serde::ser::Error as _;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(
        part: &Option<impl Serialize>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        let text = part.as_ref().map(serde_json::to_string).transpose();
        text.map_err(S::Error::custom)?.serialize(to)
    }

    pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<T>, D::Error> {
        let text = Option::<String>::deserialize(from)?;
        text.as_deref().map(serde_json::from_str).transpose().map_err(D::Error::custom)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct OutOfOrder {
    world_size: u64,
    /// Every rank has yielded all its samples before this position.
    settled: u64,
    /// One rank's entry, or those of several states that were merged.
    ranks: Vec<RankBacklog>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct RankBacklog {
    rank: u64,
    owed: Vec<u64>,
    early: Vec<u64>,
}

/// The result of resuming a state.
#[derive(Debug)]
pub struct Resumed {
    /// Where the loader continues.
    pub cursor: Cursor,
    /// Why the resume repeats samples, if it does.
    pub warning: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct SavedPlan {
    version: u64,
    shuffle: String,
    seed: u64,
    /// The parameters of a block shuffle, and a hash of the block layout.
    #[serde(with = "as_text")]
    blocks: Option<(BlockShuffleParams, String)>,
    /// The groups, and a hash of the classes.
    #[serde(with = "as_text")]
    balance: Option<(Groups, String)>,
    /// A hash of the weights.
    weights: Option<String>,
    repeats: Option<u64>,
    /// The parameters of the buckets' order, and a hash of the buckets.
    #[serde(with = "as_text")]
    buckets: Option<(Steps, String)>,
}

impl SavedPlan {
    fn new(plan: &Plan) -> Self {
        let weights = plan.weights.as_ref().map(|weights| hex(weights.hash));
        let mut saved = Self { version: PLAN_VERSION, seed: plan.seed, weights, ..Self::default() };
        let shuffle = match &plan.order {
            Order::Kept => "none",
            Order::Full => "full",
            Order::Block(layout, params) => {
                saved.blocks = Some((*params, hex(layout.hash())));
                "block"
            }
            Order::Balanced(classes, groups) => {
                saved.balance = Some((*groups, hex(classes.hash)));
                "balanced"
            }
            Order::Repeated(times) => {
                saved.repeats = Some(*times);
                "full"
            }
            Order::Bucketed(buckets, params) => {
                saved.buckets = Some((*params, hex(buckets.hash)));
                if params.is_shuffled { "shuffled buckets" } else { "buckets" }
            }
        };
        Self { shuffle: shuffle.into(), ..saved }
    }
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

/// Hashes are hexadecimal, since many JSON tools round large numbers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SavedFingerprint {
    samples: u64,
    keys: String,
    sizes: String,
    selection: String,
}

impl State {
    #[doc(hidden)]
    pub fn new(plan: &Plan, fingerprint: Fingerprint, cursor: &Cursor, slip: u64) -> Self {
        let origin = cursor.origin();
        let Backlog { position, owed, early } = cursor.overtaken();
        let settled =
            position.saturating_sub(slip.saturating_mul(plan.stride())).max(origin.position);
        let out_of_order = (settled < position).then(|| OutOfOrder {
            world_size: plan.world_size,
            settled,
            ranks: vec![RankBacklog { rank: plan.rank, owed, early }],
        });
        let resumed =
            Some(origin.then(&Backlog::at(settled))).filter(|remaining| !remaining.is_in_order());

        let samples = match &plan.order {
            Order::Bucketed(buckets, _) => buckets.samples(),
            _ => plan.samples,
        };
        Self {
            version: FORMAT_VERSION,
            plan: SavedPlan::new(plan),
            fingerprint: SavedFingerprint {
                samples,
                keys: hex(fingerprint.keys),
                sizes: hex(fingerprint.sizes),
                selection: hex(fingerprint.selection),
            },
            epoch: cursor.epoch(),
            position,
            resumed,
            out_of_order,
            listing: None,
        }
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_listing(self, listing: Option<Listing>) -> Self {
        Self { listing, ..self }
    }

    /// The epoch in which it resumes.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// How many positions of that epoch have been yielded, over all ranks.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The same seed and kind of shuffle at the start of the same epoch, for other data.
    #[doc(hidden)]
    #[must_use]
    pub fn for_data(&self, plan: &Plan, fingerprint: Fingerprint) -> Self {
        let mut state = Self::new(plan, fingerprint, &Cursor::at(self.epoch, 0), 0);
        state.plan.seed = self.plan.seed;
        state.plan.shuffle.clone_from(&self.plan.shuffle);
        state
    }

    #[doc(hidden)]
    pub fn listing(&self) -> Option<&Listing> {
        self.listing.as_ref()
    }

    #[doc(hidden)]
    pub fn order(&self) -> Result<SavedOrder> {
        let is_sane = |numbers: &[u64]| numbers.iter().all(|number| (1..1 << 32).contains(number));
        Ok(match (self.plan.shuffle.as_str(), &self.plan.blocks, &self.plan.balance) {
            ("none", ..) => SavedOrder::Kept,
            ("full", ..) => SavedOrder::Full,
            ("block", &Some((params, _)), _)
                if is_sane(&[params.lanes, params.window])
                    && params.lanes <= BlockShuffleParams::MAX_PARTITIONS =>
            {
                SavedOrder::Block(params)
            }
            ("balanced", _, &Some((groups, _)))
                if is_sane(&[groups.per_class, groups.batch_size, groups.world_size]) =>
            {
                SavedOrder::Balanced(groups)
            }
            _ if let Some((steps, _)) = self.plan.buckets
                && is_sane(&[steps.world_size]) =>
            {
                SavedOrder::Bucketed(steps)
            }
            (other, ..) => return Err(invalid_state(format!("its shuffle {other:?} is invalid"))),
        })
    }

    /// Serialises the state as JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a state holds only numbers and strings")
    }

    /// Parses `text`, which is one state, or a JSON list of every rank's state to merge.
    ///
    /// Fails if it is not a state, if a newer Feedline has saved it, or if the ranks were saved at
    /// different steps.
    pub fn from_json(text: &str) -> Result<Self> {
        let states = match serde_json::from_str(text).map_err(invalid_state)? {
            Json::Array(states) => states,
            state => vec![state],
        };
        let mut states = states.into_iter().map(Self::from_value);
        let mut merged = states.next().ok_or_else(|| invalid_state("the list is empty"))??;
        for (number, state) in states.enumerate() {
            let state = state?;
            if state.common_part() != merged.common_part() {
                return Err(Error::State(format!(
                    "the states of ranks 0 and {} differ ({} and {}); save every rank at one step",
                    number + 1,
                    merged.common_part().to_json(),
                    state.common_part().to_json()
                )));
            }
            if let Some((ours, theirs)) = merged.out_of_order.as_mut().zip(state.out_of_order) {
                ours.ranks.extend(theirs.ranks);
            }
        }
        Ok(merged)
    }

    fn common_part(&self) -> Self {
        let mut common = self.clone();
        common.out_of_order.iter_mut().for_each(|part| part.ranks.clear());
        common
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
        serde_json::from_value(value).map_err(invalid_state)
    }

    /// Resumes the state. Fails unless it was saved from the same order of the same data.
    #[doc(hidden)]
    pub fn resume(&self, plan: &Plan, fingerprint: Fingerprint) -> Result<Resumed> {
        if let Some(difference) = self.difference_from(plan, fingerprint) {
            return Err(Error::State(format!("the state does not fit this loader: {difference}")));
        }
        // A followed source is often read to its present end.
        if self.listing.is_some() && self.position == plan.samples {
            return Ok(Resumed { cursor: Cursor::at(self.epoch, self.position), warning: None });
        }
        if self.position >= plan.samples {
            let position = self.position;
            return Err(invalid_state(format!("position {position} is past the epoch's end")));
        }
        let (places, warning) = match &self.out_of_order {
            Some(part) => part.remaining_at(self.position)?,
            None => (Backlog::at(self.position), None),
        };
        let origin = self.resumed.clone().unwrap_or_default();
        let earliest = places.owed.first().map_or(places.position, |&place| place);
        if !(origin.fits(plan.samples) && places.fits(plan.samples) && origin.position <= earliest)
        {
            return Err(invalid_state("its lists of out-of-order samples are inconsistent"));
        }
        Ok(Resumed { cursor: Cursor::resuming(self.epoch, origin.then(&places)), warning })
    }

    /// How the data or the order that this state was saved from differs from a loader's.
    #[doc(hidden)]
    pub fn difference_from(&self, plan: &Plan, fingerprint: Fingerprint) -> Option<String> {
        let now = Self::new(plan, fingerprint, &Cursor::default(), 0);
        let saved_data = &self.fingerprint;
        let data = &now.fingerprint;
        let saved = &self.plan;
        let plan = &now.plan;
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
        } else if saved.weights != plan.weights {
            "it had other sample_weights".into()
        } else if saved.balance != plan.balance {
            "it was balanced by other labels, or with another per_class".into()
        } else if saved.repeats != plan.repeats {
            format!("it had repeats={}", saved.repeats.unwrap_or(1))
        } else if saved.buckets != plan.buckets && self.position > 0 {
            "it had other Buckets or lengths, which can change only between epochs".into()
        } else if saved.blocks != plan.blocks {
            "its blocks had another layout, or were partitioned differently".into()
        } else {
            return None;
        })
    }
}

impl OutOfOrder {
    /// The exact remainder if every rank's state is present. Otherwise, all that might remain, with
    /// a warning.
    fn remaining_at(&self, position: u64) -> Result<(Backlog, Option<String>)> {
        let mut ranks: Vec<&RankBacklog> = self.ranks.iter().collect();
        ranks.sort_by_key(|part| part.rank);
        ranks.dedup();
        if self.settled > position
            || !ranks.is_sorted_by(|a, b| a.rank < b.rank)
            || ranks.iter().any(|part| part.rank >= self.world_size)
        {
            return Err(invalid_state("its ranks do not belong to one run"));
        }
        if (ranks.len() as u64) < self.world_size {
            let warning = format!(
                "this state was saved out of order, and has {} of {} ranks. So that nothing is \
                 lost, the epoch resumes from position {} instead of {position}, which repeats {} \
                 samples. To resume exactly, load a list of every rank's state",
                ranks.len(),
                self.world_size,
                self.settled,
                position - self.settled
            );
            return Ok((Backlog::at(self.settled), Some(warning)));
        }
        let mut remaining = Backlog::at(position);
        for part in ranks {
            remaining.owed.extend(&part.owed);
            remaining.early.extend(&part.early);
        }
        remaining.owed.sort_unstable();
        remaining.early.sort_unstable();
        Ok((remaining, None))
    }
}

fn invalid_state(reason: impl std::fmt::Display) -> Error {
    Error::State(format!("this is not a Feedline loader's state: {reason}"))
}
