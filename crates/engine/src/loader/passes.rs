//! Passes that do not run to their end: which epoch comes next, and batches that never arrived.

use feedline_core::Result;
use feedline_plan::Cursor;

use super::{Loader, Pass, Running};

/// What the latest pass has done so far.
#[derive(Default)]
pub struct PassLog {
    /// Where it began.
    start: Option<Cursor>,
    /// The batches that it has yielded.
    batches: u64,
    /// The loader as it was before the last of those.
    before_last_batch: Option<(Cursor, Running)>,
    /// Whether the pass before it ended after one batch.
    follows_peek: bool,
    /// Whether `set_epoch` has named the epoch of the next pass.
    pub is_next_epoch_chosen: bool,
}

impl PassLog {
    /// Counts a batch that was yielded at `cursor`.
    pub fn count(&mut self, cursor: Cursor, running: Running) {
        self.batches += 1;
        self.is_next_epoch_chosen = false;
        self.before_last_batch = Some((cursor, running));
    }
}

#[doc(hidden)]
impl Loader {
    /// Moves the cursor to where the next pass begins. Calling it again changes nothing.
    ///
    /// After a pass that ended early, that is the next epoch, so that short passes see different
    /// samples. The same epoch starts again only after a first peek at one batch, or if it was chosen.
    pub fn leave_pass(&mut self) {
        let log = &self.pass_log;
        if log.batches == 0 || self.follows {
            return;
        }
        let is_peek = log.batches == 1;
        let restarts = log.is_next_epoch_chosen || (is_peek && !log.follows_peek);
        let unfinished = log.start.clone().filter(|start| start.epoch() == self.epoch());
        match unfinished {
            Some(start) if restarts => self.move_to(start),
            Some(_) => self.move_to(Cursor::at(self.epoch().wrapping_add(1), 0)),
            None => {}
        }
        self.pass_log = PassLog { follows_peek: is_peek, ..PassLog::default() };
    }

    pub(super) fn log_new_pass(&mut self) {
        self.pass_log = PassLog {
            start: Some(self.cursor.clone()),
            follows_peek: self.pass_log.follows_peek,
            ..PassLog::default()
        };
    }

    /// Says that only `received` batches of `pass` have reached the user. If one more was yielded,
    /// the position moves back before it, and it is loaded again.
    pub fn take_back(&mut self, pass: Pass, received: u64) -> Result<()> {
        let log = &mut self.pass_log;
        let is_lost = log.batches > received && !self.closed;
        let before = log.before_last_batch.take_if(|(_, running)| is_lost && running.pass == pass);
        let Some((cursor, running)) = before else { return Ok(()) };
        log.batches -= 1;
        self.drop_work();
        self.cursor = cursor;
        self.running = Some(running);
        self.recorder.as_mut().map_or(Ok(()), |recorder| recorder.remove_last_batch())
    }

    /// Whether a pass has begun and not ended.
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }
}
