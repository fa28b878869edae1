//! Lets only so many threads do a thing at once, in the order in which they came.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::lock;

pub struct Turnstile {
    room: u64,
    counts: Mutex<Counts>,
    has_room: Condvar,
}

#[derive(Default)]
struct Counts {
    came: u64,
    left: u64,
}

/// A place inside, until it is dropped.
pub struct Turn<'a>(&'a Turnstile);

impl Turnstile {
    pub fn new(room: usize) -> Self {
        Self { room: room as u64, counts: Mutex::default(), has_room: Condvar::new() }
    }

    pub fn enter(&self) -> Turn<'_> {
        let mut counts = lock(&self.counts);
        let ahead = counts.came;
        counts.came += 1;
        let is_full = |counts: &mut Counts| ahead.saturating_sub(counts.left) >= self.room;
        drop(self.has_room.wait_while(counts, is_full).unwrap_or_else(PoisonError::into_inner));
        Turn(self)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.0.counts).left += 1;
        self.0.has_room.notify_all();
    }
}
