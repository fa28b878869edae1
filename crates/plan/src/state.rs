//! The saved form of a loader's position.

use feedline_core::{Error, Fingerprint, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{Backlog, Cursor, Dealing, Groups, Order, Plan, Steps};

/// The layout of the JSON.
const FORMAT_VERSION: u64 = 1;
/// The permutation and the dealing of positions. A change to either needs a new version.
const PLAN_VERSION: u64 = 1;

/// A loader's position, as small JSON. Any world size and batch size can go on from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u64,
    plan: SavedPlan,
    fingerprint: Data,
    epoch: u64,
    position: u64,
    /// What an out-of-order run left to this one, for as long as that changes the order.
    #[serde(with = "as_text")]
    resumed: Option<Backlog>,
    #[serde(with = "as_text")]
    out_of_order: Option<OutOfOrder>,
    #[serde(with = "as_text")]
    listing: Option<Listing>,
}

/// Which version of a growing dataset a state belongs to.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// The listing of each source that grows.
    pub names: Vec<String>,
    /// The epoch that it was made for, or how often a followed source had grown.
    pub number: Option<u64>,
}

/// What a loader needs to go on in a state's order, whatever it would have chosen itself.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum SavedOrder {
    Kept,
    Full,
    Block(Dealing),
    Balanced(Groups),
    Bucketed(Steps),
}

/// A part that may be absent, as null or as JSON within a string.
///
/// torch.distributed.checkpoint restores only the keys that a fresh loader's state has, and may
/// take each from another rank. So the keys are always the same, and such a part is one value.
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
    /// No rank owes anything from before this position.
    settled: u64,
    /// One rank's own, or those of several states that were merged.
    ranks: Vec<Overtaken>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Overtaken {
    rank: u64,
    owed: Vec<u64>,
    early: Vec<u64>,
}

/// Where a state goes on.
#[doc(hidden)]
#[derive(Debug)]
pub struct Resumed {
    pub cursor: Cursor,
    /// Why the resume repeats samples, if it does.
    pub warning: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SavedPlan {
    version: u64,
    shuffle: String,
    seed: u64,
    /// The dealing, and a hash of the layout.
    #[serde(with = "as_text")]
    blocks: Option<(Dealing, String)>,
    /// The groups, and a hash of the classes.
    #[serde(with = "as_text")]
    balance: Option<(Groups, String)>,
    /// A hash of the weights.
    weights: Option<String>,
    repeats: Option<u64>,
    /// What the steps were laid out for, and a hash of the buckets.
    #[serde(with = "as_text")]
    buckets: Option<(Steps, String)>,
}

impl SavedPlan {
    fn new(plan: &Plan) -> Self {
        let (mut blocks, mut balance, mut repeats, mut buckets) = (None, None, None, None);
        let shuffle = match &plan.order {
            Order::Kept => "none",
            Order::Full => "full",
            Order::Block(layout, dealing) => {
                blocks = Some((*dealing, hex(layout.hash())));
                "block"
            }
            Order::Balanced(classes, groups) => {
                balance = Some((*groups, hex(classes.hash())));
                "balanced"
            }
            Order::Repeated(times) => {
                repeats = Some(*times);
                "full"
            }
            Order::Bucketed(own, steps) => {
                buckets = Some((*steps, hex(own.hash())));
                if steps.is_shuffled { "shuffled buckets" } else { "buckets" }
            }
        };
        let (seed, weights) = (plan.seed, plan.weights.as_ref().map(|weights| hex(weights.hash())));
        Self {
            version: PLAN_VERSION,
            shuffle: shuffle.into(),
            seed,
            blocks,
            balance,
            weights,
            repeats,
            buckets,
        }
    }
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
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
    pub fn new(plan: &Plan, fingerprint: Fingerprint, cursor: &Cursor, slip: u64) -> Self {
        let (origin, Backlog { position, owed, early }) = (cursor.origin(), cursor.overtaken());
        let settled =
            position.saturating_sub(slip.saturating_mul(plan.stride())).max(origin.position);
        let out_of_order = (settled < position).then(|| OutOfOrder {
            world_size: plan.world_size,
            settled,
            ranks: vec![Overtaken { rank: plan.rank, owed, early }],
        });
        let resumed = Some(origin.then(&Backlog::at(settled))).filter(|left| !left.is_plain());
        let Fingerprint { keys, sizes, selection } = fingerprint;
        let [keys, sizes, selection] = [keys, sizes, selection].map(hex);
        let samples = if let Order::Bucketed(buckets, _) = &plan.order {
            buckets.samples()
        } else {
            plan.samples
        };
        Self {
            version: FORMAT_VERSION,
            plan: SavedPlan::new(plan),
            fingerprint: Data { samples, keys, sizes, selection },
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

    /// The epoch that it goes on in.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// How many of that epoch's positions have been handed over, on all ranks.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The same seed and kind of shuffle at the start of the same epoch, for other data.
    #[doc(hidden)]
    #[must_use]
    pub fn for_data(&self, plan: &Plan, fingerprint: Fingerprint) -> Self {
        let mut state = Self::new(plan, fingerprint, &Cursor::at(self.epoch, 0), 0);
        (state.plan.seed, state.plan.shuffle) = (self.plan.seed, self.plan.shuffle.clone());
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
            ("block", &Some((dealing, _)), _)
                if is_sane(&[dealing.lanes, dealing.window])
                    && dealing.lanes <= Dealing::MOST_LANES =>
            {
                SavedOrder::Block(dealing)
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
            (other, ..) => return Err(unreadable(format!("its shuffle {other:?} is not usable"))),
        })
    }

    /// The state as JSON text.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a state holds only numbers and strings")
    }

    /// Reads one state, or merges a list of every rank's states.
    pub fn from_json(text: &str) -> Result<Self> {
        let states = match serde_json::from_str(text).map_err(unreadable)? {
            Json::Array(states) => states,
            state => vec![state],
        };
        let mut states = states.into_iter().map(Self::from_value);
        let mut merged = states.next().ok_or_else(|| unreadable("the list is empty"))??;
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
        serde_json::from_value(value).map_err(unreadable)
    }

    /// The place to go on from, if the state was saved from the same order of the same data.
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
            return Err(unreadable(format!("position {} is past the epoch's end", self.position)));
        }
        let (places, warning) = match &self.out_of_order {
            Some(part) => part.left_at(self.position)?,
            None => (Backlog::at(self.position), None),
        };
        let origin = self.resumed.clone().unwrap_or_default();
        let earliest = places.owed.first().map_or(places.position, |&place| place);
        if !(origin.fits(plan.samples) && places.fits(plan.samples) && origin.position <= earliest)
        {
            return Err(unreadable("its lists of overtaken samples do not add up"));
        }
        Ok(Resumed { cursor: Cursor::resuming(self.epoch, origin.then(&places)), warning })
    }

    /// How the data or the order that this state was saved from differs from a loader's.
    #[doc(hidden)]
    pub fn difference_from(&self, plan: &Plan, fingerprint: Fingerprint) -> Option<String> {
        self.difference(&Self::new(plan, fingerprint, &Cursor::default(), 0))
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
        } else if saved.weights != plan.weights {
            "it had other sample_weights".into()
        } else if saved.balance != plan.balance {
            "it was balanced by other labels, or with another per_class".into()
        } else if saved.repeats != plan.repeats {
            format!("it had repeats={}", saved.repeats.unwrap_or(1))
        } else if saved.buckets != plan.buckets && self.position > 0 {
            "it had other Buckets or lengths, which can change only between epochs".into()
        } else if saved.blocks != plan.blocks {
            "its blocks were laid out or dealt differently".into()
        } else {
            return None;
        })
    }
}

impl OutOfOrder {
    /// Exactly what is left if every rank is here, and otherwise all that could be.
    fn left_at(&self, position: u64) -> Result<(Backlog, Option<String>)> {
        let mut ranks: Vec<&Overtaken> = self.ranks.iter().collect();
        ranks.sort_by_key(|part| part.rank);
        ranks.dedup();
        if self.settled > position
            || !ranks.is_sorted_by(|a, b| a.rank < b.rank)
            || ranks.iter().any(|part| part.rank >= self.world_size)
        {
            return Err(unreadable("its ranks do not belong to one run"));
        }
        if (ranks.len() as u64) < self.world_size {
            let warning = format!(
                "this state was saved out of order, and has {} of {} ranks. So that nothing is \
                 lost, the epoch goes on from position {} instead of {position}, which repeats {} \
                 samples. To resume exactly, load a list of every rank's state",
                ranks.len(),
                self.world_size,
                self.settled,
                position - self.settled
            );
            return Ok((Backlog::at(self.settled), Some(warning)));
        }
        let mut left = Backlog::at(position);
        for part in ranks {
            left.owed.extend(&part.owed);
            left.early.extend(&part.early);
        }
        left.owed.sort_unstable();
        left.early.sort_unstable();
        Ok((left, None))
    }
}

fn unreadable(reason: impl std::fmt::Display) -> Error {
    Error::State(format!("this is not a Feedline loader's state: {reason}"))
}
