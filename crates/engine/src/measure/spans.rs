//! The latest things that each thread did, for a trace.

use std::collections::VecDeque;

/// About 2.6 MB.
const MOST_SPANS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    /// A worker's piece of work: so many rows, from the sample at an index on.
    Task {
        rows: u32,
        index: u64,
    },
    /// All that a task spent in the stage with this number.
    Stage(u32),
    /// The loop waits for a batch, which leaves so many others ready.
    Wait {
        ready: u32,
        batch: u64,
    },
    Transfer,
    Step,
}

/// Its times are nanoseconds since the loader was made.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub activity: Activity,
    /// The worker's number. That of the calling thread is 0.
    pub lane: u32,
    pub start: u64,
    pub end: u64,
}

#[derive(Default)]
pub struct Spans(pub VecDeque<Span>);

impl Spans {
    #[inline]
    pub fn add(&mut self, activity: Activity, lane: u32, start: u64, end: u64) {
        if self.0.len() == MOST_SPANS {
            self.0.pop_front();
        }
        self.0.push_back(Span { activity, lane, start, end });
    }
}
