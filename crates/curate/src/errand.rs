//! Tasks that run on other machines. The caller's executor carries them there, and tries again
//! where a machine is lost.
//!
//! An errand says what all tasks of a stage have in common. A helper makes it ready once, and then
//! does any of those tasks with the code that a local one would run.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::{Arc, Mutex};

use feedline_core::{Cause, Encoded, Error, Fault, Progress, Result};
use feedline_dataset::Dataset;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::job::Job;
use crate::samples::Reveal;
use crate::{dedup, lock, pack, statistics};

/// The way to the helpers of one job.
pub trait Executor: Debug + Send + Sync {
    /// How many tasks may be under way at once.
    fn width(&self) -> usize;

    /// Which machine cannot see `path`, in words, if any cannot.
    fn blind_to(&self, path: &Path) -> Result<Option<String>>;

    /// Tells the user.
    fn warn(&self, message: &str);

    /// The following tasks belong to `errand`.
    fn begin(&self, errand: Vec<u8>) -> Result<()>;

    /// What [`Helper::answer`] gives for `task` on some machine.
    fn run(&self, task: Vec<u8>) -> Result<Vec<u8>>;
}

/// Where a job's tasks run, if not here.
#[derive(Clone, Debug, Default)]
pub struct Elsewhere(pub Option<Arc<dyn Executor>>);

impl Elsewhere {
    /// Fails unless every machine sees `path`, if there is one.
    pub(crate) fn check_sees(&self, path: Option<&Path>) -> Result<()> {
        let blind = self.0.as_ref().zip(path).map(|(executor, path)| executor.blind_to(path));
        match blind.transpose()?.flatten() {
            Some(problem) => Err(Error::Argument(format!(
                "{problem}; use a folder that all nodes share, or a URL"
            ))),
            None => Ok(()),
        }
    }
}

/// What a helper has of its job.
pub(crate) struct Site {
    /// Those that the job was given.
    pub datasets: Vec<Dataset>,
    pub reveal: Reveal,
}

impl Site {
    pub fn dataset(&self, number: usize) -> Result<&Dataset> {
        self.datasets.get(number).ok_or_else(garbled)
    }
}

pub(crate) trait Errand: Serialize + DeserializeOwned {
    /// It tells the helper which errand it is.
    const NAME: &'static str;
    type Task: Serialize + DeserializeOwned;
    type Output: Serialize + DeserializeOwned;

    /// What does its tasks.
    fn prepare(
        self,
        site: &Site,
    ) -> Result<impl Fn(Self::Task, &Job) -> Result<Self::Output> + Send + Sync + 'static>;
}

/// Sends out the tasks of one errand.
pub(crate) struct Courier<'a, E> {
    executor: &'a dyn Executor,
    job: &'a Job,
    errand: PhantomData<fn(E)>,
}

fn garbled() -> Error {
    Error::Stopped("a message between a job and its helper is garbled".into())
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("errands and their results are plain data")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| garbled())
}

impl Job {
    /// It is `None` if tasks run here.
    pub(crate) fn courier<E: Errand>(
        &self,
        errand: impl FnOnce() -> E,
    ) -> Result<Option<Courier<'_, E>>> {
        let Some(executor) = self.elsewhere.0.as_deref() else { return Ok(None) };
        executor.begin(encode(&(E::NAME, errand())))?;
        Ok(Some(Courier { executor, job: self, errand: PhantomData }))
    }
}

impl<E: Errand> Courier<'_, E> {
    /// The result of `task`, which has `amount` of its stage's units.
    pub fn run(&self, task: &E::Task, amount: u64) -> Result<E::Output> {
        self.job.step(0)?;
        let answer: Result<ByteBuf, Failure> = decode(&self.executor.run(encode(task))?)?;
        let output = decode(&answer.map_err(Failure::error)?)?;
        self.job.step(amount).map(|()| output)
    }
}

/// An error on its way back.
#[derive(Serialize, Deserialize)]
enum Failure {
    Argument(String),
    BadData(String),
    Other(String),
    Sample {
        index: u64,
        key: String,
        location: String,
        op: String,
        reason: String,
        cause: Option<ByteBuf>,
        bad_data: bool,
    },
}

impl Failure {
    fn of(error: Error, helper: &Helper) -> Self {
        let placed = |message: &dyn std::fmt::Display| format!("{message} (on {})", helper.place);
        match error {
            Error::Argument(message) => Self::Argument(message),
            Error::BadData(message) => Self::BadData(placed(&message)),
            Error::Sample(error) => Self::Sample {
                reason: placed(&error.reason),
                cause: error.cause.as_ref().and_then(helper.encode_cause).map(ByteBuf::from),
                index: error.index,
                key: error.key,
                location: error.location,
                op: error.op,
                bad_data: error.bad_data,
            },
            other => Self::Other(placed(&other)),
        }
    }

    fn error(self) -> Error {
        match self {
            Self::Argument(message) => Error::Argument(message),
            Self::BadData(message) => Error::BadData(message),
            Self::Other(message) => Error::Source(message),
            Self::Sample { index, key, location, op, reason, cause, bad_data } => {
                let fault = if bad_data { Fault::bad_data(reason) } else { Fault::fatal(reason) };
                let fault = cause
                    .into_iter()
                    .fold(fault, |fault, cause| fault.caused_by(Encoded(cause.into_vec())));
                fault.in_op(&op).at(index, key, location).into()
            }
        }
    }
}

type Ready = Arc<dyn Fn(&[u8], &Job) -> Result<Vec<u8>> + Send + Sync>;

/// Does a job's tasks on another machine.
pub struct Helper {
    site: Site,
    /// Where it is, for people.
    place: String,
    encode_cause: fn(&Cause) -> Option<Vec<u8>>,
    /// The latest errand, after its number.
    ready: Mutex<Option<(u64, Ready)>>,
}

impl Helper {
    /// `datasets` are those that the job was given, opened here.
    pub fn new(
        datasets: Vec<Dataset>,
        reveal: Reveal,
        place: String,
        encode_cause: fn(&Cause) -> Option<Vec<u8>>,
    ) -> Self {
        Self { site: Site { datasets, reveal }, place, encode_cause, ready: Mutex::default() }
    }

    /// Whether the errand with this `number` is ready, so that it need not be sent again.
    pub fn knows(&self, number: u64) -> bool {
        lock(&self.ready).as_ref().is_some_and(|&(known, _)| known == number)
    }

    /// Does `task` of an errand, which follows the executor's number for it.
    pub fn answer(&self, errand: (u64, &[u8]), task: &[u8]) -> Vec<u8> {
        let output =
            self.ready(errand).and_then(|ready| ready(task, &Job::fleeting(&Progress::default())?));
        encode(&output.map(ByteBuf::from).map_err(|error| Failure::of(error, self)))
    }

    fn ready(&self, (number, errand): (u64, &[u8])) -> Result<Ready> {
        let mut latest = lock(&self.ready);
        if let Some((_, ready)) = latest.as_ref().filter(|(known, _)| *known == number) {
            return Ok(ready.clone());
        }
        *latest = None;
        let (name, rest): (&str, _) = postcard::take_from_bytes(errand).map_err(|_| garbled())?;
        let prepare = match name {
            statistics::Tallying::NAME => Self::prepare::<statistics::Tallying>,
            pack::errands::Surveying::NAME => Self::prepare::<pack::errands::Surveying>,
            pack::errands::Writing::NAME => Self::prepare::<pack::errands::Writing>,
            pack::errands::Coding::NAME => Self::prepare::<pack::errands::Coding>,
            pack::errands::Checking::NAME => Self::prepare::<pack::errands::Checking>,
            dedup::errands::Signing::NAME => Self::prepare::<dedup::errands::Signing>,
            dedup::errands::Pairing::NAME => Self::prepare::<dedup::errands::Pairing>,
            _ => return Err(garbled()),
        };
        Ok(latest.insert((number, prepare(self, rest)?)).1.clone())
    }

    fn prepare<E: Errand>(&self, errand: &[u8]) -> Result<Ready> {
        let run = decode::<E>(errand)?.prepare(&self.site)?;
        Ok(Arc::new(move |task, job| run(decode(task)?, job).map(|output| encode(&output))))
    }
}
