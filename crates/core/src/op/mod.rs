//! The traits of a pipeline's transforms: native ops, their kernels, and user code.

mod batch;
mod joint;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use self::batch::{BatchKernel, Columns};
pub use self::joint::{Fields, JointKernel};
use crate::{
    Array, ArrayView, Buffer, Context, CostFeatures, DType, Fault, Field, OpPosition, Result,
    Sample, Schema, Shape, Value, byte_len,
};

/// A native transform and its parameters, before it is bound to a schema.
pub trait Op: fmt::Debug + Send + Sync {
    /// The name that users know it by.
    fn name(&self) -> &'static str;

    /// The parameters as JSON, from which the op can be rebuilt.
    fn params(&self) -> serde_json::Value;

    /// Whether it uses random numbers.
    fn is_random(&self) -> bool;

    /// Raised whenever its results change, so that caches do not serve the old ones.
    fn version(&self) -> u32;

    /// Whether it reads other files than the source's.
    fn reads_files(&self) -> bool;

    /// Whether it works on whole batches.
    fn is_for_batches(&self) -> bool;

    /// Whether it does little but enlarge a sample, so that it is best run after the sample has
    /// been sent to another machine or a device.
    fn widens(&self) -> bool;

    /// The name of a later op, if its results change unless the two are fused. No automatic cache
    /// is put between them.
    fn fuses_until(&self) -> Option<&'static str> {
        None
    }

    /// The random geometric ops within it: each one's name, and its `field` if that is a single
    /// name. `is_gated` means that the op itself is only applied at random.
    fn random_moves(&self, is_gated: bool) -> Vec<(&'static str, Option<String>)>;

    /// Checks the parameters alone.
    fn check(&self) -> Result<()>;

    /// Finds the op's fields in `schema`, and checks that it can work on them.
    fn bind(&self, schema: &mut Schema, place: OpPosition) -> Result<Binding>;
}

/// An op that has been bound to a schema.
pub enum Binding {
    /// It replaces one field.
    Field {
        /// The field's position.
        field: usize,
        /// What it puts there.
        output: Field,
        /// The code that does it.
        kernel: Box<dyn Kernel>,
    },
    /// It replaces several fields at once or adds some, and has updated the schema.
    Joint(Box<dyn JointKernel>),
    /// It works on whole batches.
    Batch(Box<dyn BatchKernel>),
}

/// A borrowed value that a kernel can read.
#[derive(Clone, Copy)]
pub enum View<'a> {
    /// Raw bytes.
    Bytes(&'a [u8]),
    /// Numbers.
    Array(ArrayView<'a>),
    /// Values in order, such as the frames of a clip.
    List(&'a [Value]),
}

impl<'a> View<'a> {
    /// Borrows `value`, if it is something that kernels can read.
    pub fn of(value: &'a Value) -> Option<Self> {
        match value {
            Value::Array(array) => Some(View::Array(array.view())),
            Value::Bytes(bytes) => Some(View::Bytes(bytes)),
            Value::List(items) => Some(View::List(items)),
            _ => None,
        }
    }
}

/// The executable form of one op, or of several that were fused.
///
/// Its output must depend only on the input and on the context's RNG.
pub trait Kernel: Any + Send + Sync {
    /// Transforms `input`. It claims from `output` once, as late as it can, and fills every byte.
    fn run(&self, input: View<'_>, cx: &mut Context, output: &mut dyn Sink) -> Result<(), Fault>;

    /// Fuses `next` into this kernel if the result is bit-exact; otherwise returns it.
    fn absorb(&mut self, next: Box<dyn Kernel>) -> Option<Box<dyn Kernel>> {
        Some(next)
    }

    /// Which part of the first dimension of an input of `shape` it will read, if not all.
    fn rows_needed(&self, _shape: &[usize], _cx: &Context) -> Option<Range<usize>> {
        None
    }

    /// Lines for `explain()` on what was fused or pushed down.
    fn explain(&self) -> Vec<String> {
        Vec::new()
    }

    /// Adds the cost features that follow from the sample's random parameters.
    fn estimate(&self, _cx: &Context, _features: &mut CostFeatures) {}
}

/// Where a kernel's result goes: a row of a batch, or an array of its own.
pub trait Sink {
    /// Memory for the result, aligned for `dtype`, with arbitrary contents.
    fn claim(&mut self, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault>;
}

/// A sink that allocates a new array.
#[derive(Default)]
pub struct NewArray {
    buffer: Buffer,
    layout: Option<(DType, Shape)>,
}

impl NewArray {
    /// A sink that writes into `buffer` if it is large enough.
    pub fn reusing(buffer: Buffer) -> Self {
        Self { buffer, layout: None }
    }

    /// The array, if one was claimed.
    pub fn finish(self) -> Option<Array> {
        let (dtype, shape) = self.layout?;
        Some(Array::from_buffer(dtype, &shape, self.buffer))
    }
}

impl Sink for NewArray {
    fn claim(&mut self, dtype: DType, shape: &[usize]) -> Result<&mut [u8], Fault> {
        let len = byte_len(dtype, shape);
        if len > self.buffer.capacity() {
            self.buffer = Buffer::at_least(len)?;
        } else {
            self.buffer.reset(len)?;
        }
        self.layout = Some((dtype, shape.into()));
        Ok(&mut self.buffer[..len])
    }
}

/// What user code is told about one call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The seed for this sample's random numbers in this transform.
    pub seed: u64,
    /// Whether the result goes to another callable, so that its values need no native form.
    #[doc(hidden)]
    pub feeds_callable: bool,
    /// Whether the result goes into a cache that allows no randomness.
    #[doc(hidden)]
    pub forbids_rng: bool,
}

impl Call {
    #[doc(hidden)]
    pub fn new(seed: u64, feeds_callable: bool, forbids_rng: bool) -> Self {
        Self { seed, feeds_callable, forbids_rng }
    }
}

/// User code that transforms a whole sample. It is called from many threads at once.
pub trait Callable: Send + Sync {
    /// The name to report it by.
    fn name(&self) -> &str;

    /// Transforms one sample.
    fn call(&self, sample: Sample, call: Call) -> Result<Sample, Fault>;

    /// Whether it uses random numbers.
    fn is_random(&self) -> bool {
        true
    }

    /// Distinguishes its behaviour from that of others with the same name, as far as that is known.
    fn identity(&self) -> Option<String> {
        None
    }

    /// Whether it gives the same results for as long as it has the same identity.
    fn may_be_cached(&self) -> bool {
        !self.is_random() && self.identity().is_some()
    }

    /// Whether it returns the items of a dataset, which may change without notice.
    fn is_source(&self) -> bool {
        false
    }

    /// For a source of items: a hint that the next calls are for these `rows`, in this order.
    #[doc(hidden)]
    fn prefetch(&self, _rows: &[u64]) {}

    /// Serialises an opaque object in its results, for comparisons. `None` if that is impossible.
    #[doc(hidden)]
    fn serialize(&self, _object: &crate::Object) -> Option<Vec<u8>> {
        None
    }

    /// Wraps the whole life of a worker thread, for runtimes that keep state per thread.
    fn host_thread(&self, work: &mut (dyn FnMut() + Send)) {
        work();
    }
}

/// One transform of a pipeline: a native op or user code. Any op converts into one with `.into()`.
#[derive(Clone)]
#[non_exhaustive]
pub enum Step {
    /// A native op.
    #[doc(hidden)]
    Op(Arc<dyn Op>),
    /// User code.
    #[doc(hidden)]
    Callable(Arc<dyn Callable>),
}

impl Step {
    /// The name to report it by.
    pub fn name(&self) -> &str {
        match self {
            Step::Op(op) => op.name(),
            Step::Callable(callable) => callable.name(),
        }
    }

    /// Whether it uses random numbers.
    pub fn is_random(&self) -> bool {
        match self {
            Step::Op(op) => op.is_random(),
            Step::Callable(callable) => callable.is_random(),
        }
    }
}

impl<T: Op + 'static> From<T> for Step {
    fn from(op: T) -> Self {
        Step::Op(Arc::new(op))
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
