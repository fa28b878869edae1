//! Moving a loader to another version of a growing dataset.
//!
//! Listing may take long and run user code, so it is a task of its own, apart from the loader.

use std::time::Duration;

use feedline_core::{Error, Progress, Result};
use feedline_dataset::Dataset;
use feedline_plan::{Listing, State};

use super::planning::Planner;
use super::{Loader, LoaderOptions, Notice};

/// The pauses between looks at a followed source that has nothing new.
const LOCAL_PAUSE: Duration = Duration::from_millis(200);
const REMOTE_PAUSE: Duration = Duration::from_secs(1);

pub struct Relisting {
    dataset: Dataset,
    options: LoaderOptions,
    /// The names to go back to. Otherwise the version is that of `number`.
    names: Option<Vec<String>>,
    number: Option<u64>,
    /// Otherwise the names only keep the order of the samples that are still there.
    is_needed: bool,
}

pub struct Relisted {
    planner: Option<Planner>,
    /// The version's number, unless the loader is to ask for it again.
    number: Option<Option<u64>>,
}

impl Relisting {
    /// Finds and opens the version. If a followed source has nothing new, it pauses instead.
    pub fn run(self, progress: &Progress) -> Result<Relisted> {
        let Self { dataset, options, names, number, is_needed } = self;
        // Each rank starts from what it saw itself, so the first version may be nothing new.
        let must_grow = names.is_none() && dataset.versions().is_followed() && number != Some(0);
        let grown = match names {
            Some(names) => dataset
                .versions()
                .as_listed(&names, progress)
                .or_else(|error| if is_needed { Err(error) } else { Ok(None) }),
            None => dataset
                .versions()
                .regrown(progress, &mut |_, growth| growth.next(number.unwrap_or(0), progress)),
        }?;
        if grown.is_none() && must_grow {
            let pause = if dataset.storage().is_remote() { REMOTE_PAUSE } else { LOCAL_PAUSE };
            std::thread::sleep(pause);
            return Ok(Relisted { planner: None, number: None });
        }
        let planner = grown.map(|grown| Planner::new(&grown, &options, progress)).transpose()?;
        Ok(Relisted { planner, number: Some(number) })
    }
}

#[doc(hidden)]
impl Loader {
    /// What must be done before the next pass. It never waits for anything to arrive.
    pub fn relisting_to_begin(&self) -> Option<Relisting> {
        self.relisting().filter(|_| !self.follows || self.listed.is_none())
    }

    /// The same, or what must be done before a followed source can give another batch.
    pub(super) fn relisting(&self) -> Option<Relisting> {
        let dataset = &self.planner.dataset;
        let number = match (dataset.versions().is_followed(), self.listed) {
            _ if !dataset.versions().grows() || self.closed => return None,
            (false, listed) => Some(self.epoch()).filter(|&epoch| listed != Some(epoch))?,
            (true, None) => 0,
            (true, Some(times)) => self.is_starved().then_some(times + 1)?,
        };
        Some(self.relisting_to(None, Some(number)))
    }

    /// What must be done before `state` can be loaded.
    pub fn relisting_for(&self, state: &State) -> Result<Option<Relisting>> {
        let ours = self.planner.dataset.versions().listings();
        match state.listing().cloned() {
            Some(Listing { names, number }) if names.len() == ours.len() => {
                let is_needed = !self.is_between_listings(state);
                Ok((names != ours)
                    .then(|| Relisting { is_needed, ..self.relisting_to(Some(names), number) }))
            }
            Some(_) if !ours.is_empty() => Err(Error::State(
                "the state does not fit this loader: it had another number of growing sources"
                    .into(),
            )),
            _ => Ok(None),
        }
    }

    /// Whether `state` is at the start of an epoch whose listing is still to be taken.
    pub(super) fn is_between_listings(&self, state: &State) -> bool {
        let is_unlisted =
            state.listing().is_some_and(|listing| listing.number != Some(state.epoch()));
        is_unlisted
            && self.planner.dataset.versions().grows()
            && !self.follows
            && state.position() == 0
    }

    fn relisting_to(&self, names: Option<Vec<String>>, number: Option<u64>) -> Relisting {
        Relisting {
            dataset: self.planner.dataset.clone(),
            options: self.options.clone(),
            names,
            number,
            is_needed: true,
        }
    }

    /// Continues with the version that a relisting has found.
    pub fn adopt(&mut self, Relisted { planner, number }: Relisted) -> Result<()> {
        self.check_open()?;
        if let Some(planner) = planner {
            let notes = |dataset: &Dataset| dataset.metadata().notes().collect::<Vec<_>>();
            let known = notes(&self.planner.dataset);
            let news = notes(&planner.dataset).into_iter().filter(|note| !known.contains(note));
            self.notices.extend(news.map(Notice::Data));
            let before = self.planner.dataset.schema().to_string();
            let now = planner.dataset.schema().to_string();
            if before != now {
                let change =
                    format!("with what has arrived, the fields are {now}, and no longer {before}");
                self.notices.push(Notice::Data(change));
            }
            self.planner = planner;
            self.use_plan(self.planner.plan.clone())?;
        }
        self.listed = number.unwrap_or(self.listed);
        Ok(())
    }

    pub(super) fn relist(&mut self, relisting: Option<Relisting>) -> Result<()> {
        relisting.map_or(Ok(()), |task| self.adopt(task.run(&Progress::default())?))
    }

    /// Whether a followed source has less than a step left.
    pub(super) fn is_starved(&self) -> bool {
        self.follows && self.plan.steps_from(self.cursor.position()) == 0
    }

    pub(super) fn listing(&self) -> Option<Listing> {
        let dataset = &self.planner.dataset;
        let versions = dataset.versions();
        versions.grows().then(|| Listing { names: versions.listings(), number: self.listed })
    }
}
