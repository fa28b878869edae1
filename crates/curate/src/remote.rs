//! Sending a stage's tasks to other machines.
//!
//! A task spec is what all tasks of a stage have in common. A task runner prepares it once, and then
//! runs any of those tasks with the same code as a local thread would.

use std::marker::PhantomData;

use feedline_core::{Cause, Encoded, Error, Fault, Result};
use feedline_dataset::Dataset;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::executor::Executor;
use crate::job::Job;
use crate::samples::ObjectConverter;

/// Serialises the exception behind a sample's error.
pub type EncodeCause = fn(&Cause) -> Option<Vec<u8>>;
/// Runs one task.
pub type Handler<T, R> = Box<dyn Fn(T, &Job) -> Result<R> + Send + Sync>;

/// A job's inputs, as a task runner has opened them.
pub struct JobInputs {
    pub datasets: Vec<Dataset>,
    pub converter: ObjectConverter,
}

impl JobInputs {
    pub fn dataset(&self, number: usize) -> Result<&Dataset> {
        self.datasets.get(number).ok_or_else(garbled)
    }
}

pub trait TaskSpec: Serialize + DeserializeOwned {
    /// Tells the task runner which type to decode.
    const NAME: &'static str;
    type Task: Serialize + DeserializeOwned + 'static;
    type Output: Serialize + DeserializeOwned + 'static;

    fn prepare(self, inputs: &JobInputs) -> Result<Handler<Self::Task, Self::Output>>;
}

/// Submits the tasks of one spec.
pub struct Submitter<'a, S> {
    executor: &'a dyn Executor,
    job: &'a Job,
    spec: PhantomData<fn(S)>,
}

pub fn garbled() -> Error {
    Error::Stopped("a message between a job and its task runner is corrupt".into())
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("tasks and their results are plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| garbled())
}

/// Wraps a value whose JSON omits fields, which postcard could not read back.
pub fn as_text(value: &impl Serialize) -> String {
    serde_json::json!(value).to_string()
}

pub fn from_text<T: DeserializeOwned>(text: &str) -> T {
    serde_json::from_str(text).expect("it is read as it was written")
}

impl Job {
    /// Returns `None` if tasks run locally.
    pub fn remote<S: TaskSpec>(&self, spec: impl Fn() -> S) -> Result<Option<Submitter<'_, S>>> {
        let Some(executor) = self.cluster.0.as_deref() else { return Ok(None) };
        executor.begin(encode(&(S::NAME, spec())))?;
        Ok(Some(Submitter { executor, job: self, spec: PhantomData }))
    }
}

impl<S: TaskSpec> Submitter<'_, S> {
    /// Runs `task`, which counts as `amount` of its stage's units.
    pub fn run(&self, task: &S::Task, amount: u64) -> Result<S::Output> {
        self.job.advance(0)?;
        let answer: Result<ByteBuf, Failure> = decode(&self.executor.run(encode(task))?)?;
        let output = decode(&answer.map_err(Failure::error)?)?;
        self.job.advance(amount).map(|()| output)
    }
}

/// An error in a form that can be sent.
#[derive(Serialize, Deserialize)]
pub enum Failure {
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
    pub fn of(error: Error, node: &str, encode_cause: EncodeCause) -> Self {
        let placed = |message: &dyn std::fmt::Display| format!("{message} (on {node})");
        match error {
            Error::Argument(message) => Self::Argument(message),
            Error::BadData(message) => Self::BadData(placed(&message)),
            Error::Sample(error) => Self::Sample {
                reason: placed(&error.reason),
                cause: error.cause.as_ref().and_then(encode_cause).map(ByteBuf::from),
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
