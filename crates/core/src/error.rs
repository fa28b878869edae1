//! The library's `Error`, and `Fault`, the failure of one sample before it is known which.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use feedline_sys::AllocError;

use crate::display::{format_bytes, printable};

/// A result whose error is Feedline's by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns an argument error unless `condition` is true.
pub fn ensure(condition: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Argument(problem())) }
}

/// The error behind a fault, such as a callable's exception.
pub type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// Any error of Feedline's. Its message is safe to print: control characters in the data are
/// escaped.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A wrong argument, or ops that cannot follow one another.
    #[error("{}", printable(.0))]
    Argument(String),
    /// A path that does not exist.
    #[error("{}", printable(.0))]
    NotFound(String),
    /// Data that cannot be opened as a dataset.
    #[error("{}", printable(.0))]
    Source(String),
    /// Data that cannot be opened because it is damaged, or disagrees with itself.
    #[error("{}", printable(.0))]
    BadData(String),
    /// A saved state that does not match the loader.
    #[error("{}", printable(.0))]
    State(String),
    /// One sample could not be loaded.
    #[error(transparent)]
    Sample(Box<SampleError>),
    /// The system refused memory or a thread.
    #[error("{}", printable(.0))]
    Resources(String),
    /// The work was stopped from outside.
    #[error("{}", printable(.0))]
    Stopped(String),
}

impl Error {
    /// Puts `subject` before the message of an argument error.
    pub fn about(self, subject: &str) -> Self {
        match self {
            Error::Argument(message) => Error::Argument(format!("{subject}: {message}")),
            other => other,
        }
    }
}

/// Why a transform failed on one sample. The loader adds which sample it was, and returns a
/// [`SampleError`].
///
/// ```
/// # use feedline_core as feedline;
/// use feedline::{Fault, Sample, Value};
///
/// fn require_caption(sample: Sample) -> Result<Sample, Fault> {
///     match sample.get("caption") {
///         Some(Value::Text(_)) => Ok(sample),
///         Some(_) => Err(Fault::bad_data("its caption is not text")),
///         None => Err(Fault::fatal("the dataset has no captions")),
///     }
/// }
/// assert!(require_caption(Sample::default()).is_err());
/// ```
#[derive(Clone, Debug)]
pub struct Fault(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    reason: String,
    op: Option<String>,
    cause: Option<Cause>,
    bad_data: bool,
}

impl Fault {
    /// The sample's data is bad, as `reason` explains. A loader may replace it with another sample.
    pub fn bad_data(reason: impl Into<String>) -> Self {
        Self(Box::new(Details { reason: reason.into(), op: None, cause: None, bad_data: true }))
    }

    /// The machine or the program has failed, as `reason` explains. The sample is never replaced,
    /// since that would only hide the problem.
    pub fn fatal(reason: impl Into<String>) -> Self {
        let mut fault = Self::bad_data(reason);
        fault.0.bad_data = false;
        fault
    }

    /// Attaches the underlying error, which becomes [`SampleError::cause`].
    pub fn caused_by(mut self, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.cause = Some(Arc::new(cause));
        self
    }

    /// What went wrong.
    pub fn reason(&self) -> &str {
        &self.0.reason
    }

    /// The underlying error, if one was attached.
    pub fn cause(&self) -> Option<&Cause> {
        self.0.cause.as_ref()
    }

    /// Whether the sample is at fault.
    pub fn is_bad_data(&self) -> bool {
        self.0.bad_data
    }

    /// The reason, the op, the cause, and whether the sample is at fault.
    pub fn into_parts(self) -> (String, Option<String>, Option<Cause>, bool) {
        let Details { reason, op, cause, bad_data } = *self.0;
        (reason, op, cause, bad_data)
    }

    /// Puts `subject` before the reason.
    pub fn about(mut self, subject: &str) -> Self {
        self.0.reason = format!("{subject}: {}", self.0.reason);
        self
    }

    /// Names the op that failed, unless one is named already.
    pub fn in_op(mut self, op: &str) -> Self {
        self.0.op.get_or_insert_with(|| op.to_owned());
        self
    }

    /// Adds which sample this happened to.
    pub fn at(self, index: u64, key: String, location: String) -> SampleError {
        let Details { reason, op, cause, bad_data } = *self.0;
        let op = op.unwrap_or_else(|| "a transform".into());
        SampleError { index, key, location, op, reason, cause, bad_data }
    }
}

impl From<AllocError> for Error {
    fn from(error: AllocError) -> Self {
        Error::Resources(match error {
            AllocError::Private { bytes } => {
                format!("could not allocate {}", format_bytes(bytes as u64))
            }
            AllocError::Shared(_) => error.to_string(),
        })
    }
}

impl From<AllocError> for Fault {
    fn from(error: AllocError) -> Self {
        Error::from(error).into()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::fatal(error.to_string())
    }
}

/// A sample that could not be loaded: which, where and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SampleError {
    /// The sample's index in the dataset.
    pub index: u64,
    /// The sample's key.
    pub key: String,
    /// The file, and the record if the file holds many.
    pub location: String,
    /// The op that failed, or `read`.
    pub op: String,
    /// What went wrong.
    pub reason: String,
    /// The underlying error.
    pub cause: Option<Cause>,
    /// Whether the sample itself is at fault, so that another may replace it.
    pub bad_data: bool,
}

impl fmt::Display for SampleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, location, index, reason, .. } = self;
        f.write_str(&printable(&format!("{op} failed on {location} (sample {index}): {reason}")))
    }
}

impl std::error::Error for SampleError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

impl From<SampleError> for Error {
    fn from(error: SampleError) -> Self {
        Error::Sample(Box::new(error))
    }
}

/// Runs `work`, and turns a panic into a fault of the current sample.
#[inline]
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let message = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Fault::bad_data(format!("it panicked: {message}")))
    })
}

/// An object or an exception of a worker's language, serialised by that language.
#[derive(Debug, thiserror::Error)]
#[error("an exception in a worker process")]
pub struct Encoded(pub Vec<u8>);
