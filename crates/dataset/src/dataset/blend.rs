//! The sample at each index of a mix with exact quotas. It is computed, so nothing is stored per
//! sample.
//!
//! A source whose quota is below its length is cut into that many equal strata, and each index
//! takes one sample from its stratum: the next one in each epoch. So an index stays in about the
//! same block of its source, and one layout serves the block shuffle of every epoch. After a cycle
//! of epochs has covered the source, the strata shift, since the samples of the shorter ones come
//! more often.

use feedline_core::seed::{Purpose, Rng, combine, derive};
use feedline_core::{Error, Result, ensure};
use feedline_plan::prefix_sums;
use serde::Deserialize;

use super::MAX_LEN;

/// What a mix does when a source has run out of samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Exhausted {
    /// The source starts again. Without a length, the mix ends when every source has run out once.
    #[default]
    Repeat,
    /// The mix ends.
    Stop,
    /// The others go on without it, so every sample comes once.
    Continue,
}

/// How [`Dataset::mix`](crate::Dataset::mix) blends datasets.
#[derive(Clone, Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct MixOptions {
    /// Each dataset's share, in any unit. By default its length.
    pub weights: Option<Vec<f64>>,
    /// The weights are raised to the power of `1 / temperature`, so a high one evens them out.
    pub temperature: Option<f64>,
    /// The number of samples in the mix. By default that follows from `exhausted`.
    pub length: Option<u64>,
    /// What happens when a source runs out.
    pub exhausted: Exhausted,
    /// Chooses the samples of a source that is only used in part.
    pub seed: u64,
}

/// Which sample of which part is at each index.
pub struct Blend {
    lens: Vec<u64>,
    quotas: Vec<u64>,
    phases: Vec<Phase>,
    key: u64,
}

/// The sample of a part that a mix takes.
pub struct Choice {
    /// Its index among all parts' samples.
    pub index: u64,
    /// How often it has come before in this epoch.
    pub repeat: u64,
    /// The part's own epoch, which matters if it is a mix too.
    pub epoch: u64,
}

/// A part's `len` rows, cut into `count` equal strata. An epoch takes one row from each.
struct Strata {
    len: u64,
    count: u64,
    key: u64,
}

/// A range of indices in which the shares stay the same.
struct Phase {
    first: u64,
    /// How many samples each part has contributed before this phase.
    given: Vec<u64>,
    /// Prefix sums of the parts' quotas in this phase, from 0 to the total.
    sums: Vec<u64>,
}

impl Blend {
    pub fn new(lens: Vec<u64>, options: &MixOptions) -> Result<Self> {
        let mut shares = shares(&lens, options)?;
        let mut given = vec![0; lens.len()];
        let mut phases = Vec::new();
        let mut total = 0;
        loop {
            let left: Vec<u64> = lens.iter().zip(&given).map(|(len, given)| len - given).collect();
            let wanted = options.length.map(|length| length - total);
            let quotas = phase_quotas(&shares, &left, wanted, options.exhausted)?;
            let sums = prefix_sums(quotas.iter().copied());
            let first = total;
            total += sums[lens.len()];
            phases.push(Phase { first, given: given.clone(), sums });
            given.iter_mut().zip(quotas).for_each(|(given, quota)| *given += quota);
            (0..lens.len()).filter(|&at| given[at] >= lens[at]).for_each(|at| shares[at] = 0.0);
            let goes_on =
                options.exhausted == Exhausted::Continue && shares.iter().any(|&share| share > 0.0);
            if !goes_on || options.length == Some(total) {
                break;
            }
        }
        if let Some(length) = options.length.filter(|&length| length > total) {
            return Err(Error::Argument(format!(
                "length is {length}, but the sources run out after {total} samples; \
                 lower it, or pass exhausted=\"repeat\""
            )));
        }
        Ok(Self { lens, quotas: given, phases, key: derive(Purpose::Choice, options.seed, 0) })
    }

    /// Extends the hash of a selection with this blend.
    pub fn hash(&self, selection: u64) -> u64 {
        let counts = self.phases.iter().flat_map(|phase| &phase.sums).copied();
        counts.fold(combine(selection, self.key), combine)
    }

    pub fn len(&self) -> u64 {
        self.quotas.iter().sum()
    }

    /// Whether an epoch has some samples of a part, but not all.
    pub fn rotates(&self) -> bool {
        self.quotas.iter().zip(&self.lens).any(|(quota, &len)| (1..len).contains(quota))
    }

    /// The sample at `index` in `epoch`.
    #[inline]
    pub fn get(&self, index: u64, epoch: u64) -> Choice {
        let phase = &self.phases[self.phases.partition_point(|phase| phase.first <= index) - 1];
        let mut low = 0;
        let mut high = self.lens.len();
        let mut turn = index - phase.first;
        // The two halves of the parts alternate as evenly as possible, and so on within each half.
        while high - low > 1 {
            let middle = (low + high) / 2;
            let sums = &phase.sums;
            let in_first = |turns| scaled(turns, sums[middle] - sums[low], sums[high] - sums[low]);
            let before = in_first(turn);
            if in_first(turn + 1) > before {
                high = middle;
                turn = before;
            } else {
                low = middle;
                turn -= before;
            }
        }
        let len = self.lens[low];
        let turn = phase.given[low] + turn;
        let quota = self.quotas[low];
        let key = combine(self.key, low as u64);
        let round = turn / len;
        let (row, epoch) = if quota < len {
            let strata = Strata { len, count: quota, key };
            (strata.row(turn, epoch), epoch / strata.epochs_per_cycle())
        } else if round == quota / len {
            (Strata { len, count: quota % len, key }.row(turn % len, 0), epoch)
        } else {
            (turn % len, epoch)
        };
        Choice { index: self.lens[..low].iter().sum::<u64>() + row, repeat: round, epoch }
    }
}

impl Strata {
    fn epochs_per_cycle(&self) -> u64 {
        self.len.div_ceil(self.count)
    }

    /// The row that stratum `number` contributes in `epoch`.
    #[inline]
    fn row(&self, number: u64, epoch: u64) -> u64 {
        let (key, phase) = match epoch / self.epochs_per_cycle() {
            0 => (self.key, self.count - 1),
            cycle => {
                let key = derive(Purpose::Choice, self.key, cycle);
                (key, Rng::new(key).below(self.len))
            }
        };
        let [from, to] = [number, number + 1].map(|at| {
            let scaled = u128::from(at) * u128::from(self.len) + u128::from(phase);
            (scaled / u128::from(self.count)) as u64
        });
        let first = Rng::new(combine(key, number)).below(to - from);
        (from + (first + epoch % self.epochs_per_cycle()) % (to - from)) % self.len
    }
}

fn scaled(number: u64, by: u64, over: u64) -> u64 {
    (u128::from(number) * u128::from(by)).div_ceil(over.into()) as u64
}

fn shares(lens: &[u64], options: &MixOptions) -> Result<Vec<f64>> {
    let weights =
        options.weights.clone().unwrap_or_else(|| lens.iter().map(|&len| len as f64).collect());
    let temperature = options.temperature.unwrap_or(1.0);
    let largest = weights.iter().copied().fold(0.0, f64::max);
    ensure(weights.len() == lens.len(), || {
        format!("{} weights for {} datasets", weights.len(), lens.len())
    })?;
    let are_valid =
        weights.iter().all(|weight| weight.is_finite() && *weight >= 0.0) && largest > 0.0;
    ensure(are_valid, || {
        format!("the weights must be at least 0, and one above; got {weights:?}")
    })?;
    ensure(temperature > 0.0, || format!("temperature must be above 0, not {temperature}"))?;
    if let Some(at) = (0..lens.len()).find(|&at| lens[at] == 0 && weights[at] > 0.0) {
        return Err(Error::Argument(format!("dataset {at} is empty, but has a weight")));
    }
    let share = |&weight: &f64| {
        if weight > 0.0 { libm::pow(weight / largest, 1.0 / temperature) } else { 0.0 }
    };
    Ok(weights.iter().map(share).collect())
}

/// How many samples each part contributes until there are `wanted`, or else until `exhausted`
/// applies.
fn phase_quotas(
    shares: &[f64],
    left: &[u64],
    wanted: Option<u64>,
    exhausted: Exhausted,
) -> Result<Vec<u64>> {
    let sum = shares.iter().sum::<f64>();
    let repeats = exhausted == Exhausted::Repeat;
    let active = shares.iter().zip(left).filter(|(share, _)| **share > 0.0);
    let lasts = active.map(|(share, &left)| left as f64 / share);
    let scale = lasts.reduce(if repeats { f64::max } else { f64::min }).unwrap_or(0.0);
    let total = wanted.unwrap_or((scale * sum) as u64);
    ensure(total <= MAX_LEN, || "it would have over 2^62 samples; pass a smaller length=".into())?;
    let natural: Vec<u64> = shares.iter().map(|share| (share * scale).round() as u64).collect();
    let Some(wanted) = wanted.filter(|&wanted| repeats || wanted < natural.iter().sum()) else {
        return Ok(natural);
    };
    // The largest remainders get the samples that rounding down leaves over.
    let exact: Vec<f64> = shares.iter().map(|share| share / sum * wanted as f64).collect();
    let mut quotas: Vec<u64> = exact.iter().map(|&quota| quota as u64).collect();
    let mut takers: Vec<usize> = (0..shares.len())
        .filter(|&at| shares[at] > 0.0 && (repeats || quotas[at] < left[at]))
        .collect();
    takers.sort_by(|&a, &b| exact[b].fract().total_cmp(&exact[a].fract()));
    let missing = wanted.saturating_sub(quotas.iter().sum());
    takers.into_iter().cycle().take(missing as usize).for_each(|at| quotas[at] += 1);
    Ok(quotas)
}
