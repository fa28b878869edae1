//! A ring buffer of what each thread did recently, for traces.

use std::collections::VecDeque;

/// About 2.6 MB.
const MAX_SPANS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    /// A worker task that loads `rows` samples, starting at `index`.
    Task {
        rows: u32,
        index: u64,
    },
    /// The total time that a task spent in the stage at this position.
    Stage(u32),
    /// The training loop waits for `batch`. Afterwards, `ready` other batches are ready.
    Wait {
        ready: u32,
        batch: u64,
    },
    Transfer,
    /// A training step.
    Step,
}

/// A timed activity. Times are nanoseconds since the loader was created.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub activity: Activity,
    /// The worker's number. The training thread is 0.
    pub track: u32,
    pub start: u64,
    pub end: u64,
}

#[derive(Default)]
pub struct Spans(pub VecDeque<Span>);

impl Spans {
    #[inline]
    pub fn add(&mut self, activity: Activity, track: u32, start: u64, end: u64) {
        if self.0.len() == MAX_SPANS {
            self.0.pop_front();
        }
        self.0.push_back(Span { activity, track, start, end });
    }
}

/// An actor's track is its number plus this offset.
pub const FIRST_ACTOR_TRACK: u32 = 1 << 20;
