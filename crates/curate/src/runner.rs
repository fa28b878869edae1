//! Runs the tasks that a job on another machine submits.

use std::sync::{Arc, Mutex};

use feedline_core::{Progress, Result, lock};
use feedline_dataset::Dataset;
use serde_bytes::ByteBuf;

use crate::dedup::{MatchSpec, SignSpec};
use crate::job::Job;
use crate::pack::{ParitySpec, ScanSpec, VerifySpec, WriteSpec};
use crate::remote::{EncodeCause, Failure, JobInputs, TaskSpec, decode, encode, garbled};
use crate::samples::ObjectConverter;
use crate::statistics::StatisticsSpec;

type EncodedHandler = Arc<dyn Fn(&[u8], &Job) -> Result<Vec<u8>> + Send + Sync>;

/// Runs one job's tasks on a node of a cluster.
pub struct TaskRunner {
    inputs: JobInputs,
    node: String,
    encode_cause: EncodeCause,
    /// The number and the handler of the latest task spec.
    latest: Mutex<Option<(u64, EncodedHandler)>>,
}

impl TaskRunner {
    /// `datasets` are the job's own, opened on this `node`, whose name appears in errors.
    pub fn new(
        datasets: Vec<Dataset>,
        converter: ObjectConverter,
        node: String,
        encode_cause: EncodeCause,
    ) -> Self {
        let inputs = JobInputs { datasets, converter };
        Self { inputs, node, encode_cause, latest: Mutex::default() }
    }

    /// Whether the spec with this `number` is prepared, so that it need not be sent again.
    pub fn knows(&self, number: u64) -> bool {
        lock(&self.latest).as_ref().is_some_and(|&(known, _)| known == number)
    }

    /// Runs `task` under the `spec` with this `number`, and returns the encoded result or error.
    pub fn answer(&self, number: u64, spec: &[u8], task: &[u8]) -> Vec<u8> {
        let run =
            || self.handler(number, spec)?(task, &Job::without_journal(&Progress::default())?);
        let failure = |error| Failure::of(error, &self.node, self.encode_cause);
        encode(&run().map(ByteBuf::from).map_err(failure))
    }

    fn handler(&self, number: u64, spec: &[u8]) -> Result<EncodedHandler> {
        let mut latest = lock(&self.latest);
        if let Some((_, handler)) = latest.as_ref().filter(|(known, _)| *known == number) {
            return Ok(handler.clone());
        }
        *latest = None;
        let (name, spec): (&str, _) = postcard::take_from_bytes(spec).map_err(|_| garbled())?;
        let handler = match name {
            StatisticsSpec::NAME => self.prepare::<StatisticsSpec>(spec),
            ScanSpec::NAME => self.prepare::<ScanSpec>(spec),
            WriteSpec::NAME => self.prepare::<WriteSpec>(spec),
            ParitySpec::NAME => self.prepare::<ParitySpec>(spec),
            VerifySpec::NAME => self.prepare::<VerifySpec>(spec),
            SignSpec::NAME => self.prepare::<SignSpec>(spec),
            MatchSpec::NAME => self.prepare::<MatchSpec>(spec),
            _ => Err(garbled()),
        };
        Ok(latest.insert((number, handler?)).1.clone())
    }

    fn prepare<S: TaskSpec>(&self, spec: &[u8]) -> Result<EncodedHandler> {
        let run = decode::<S>(spec)?.prepare(&self.inputs)?;
        Ok(Arc::new(move |task, job| run(decode(task)?, job).map(|output| encode(&output))))
    }
}
