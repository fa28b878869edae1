//! Looking ahead for an automatic cache, whose entries may be slower to read than to do without.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use feedline_core::meter::seconds_queued;

use crate::backlog::Backlog;
use crate::disk::Extent;
use crate::tier::Level;
use crate::{Collection, Key, lock};

/// What the next lookup of an entry will meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// There is no such entry.
    Absent,
    /// There is, and nothing needs doing ahead of time.
    Ready,
    /// It is on its way from the disk.
    Coming,
    /// Making the sample again is quicker, so that will be done.
    PassedOver,
}

impl Collection {
    fn may_bypass(&self) -> bool {
        self.cache.is_automatic && !self.label.is_remote
    }

    fn local_extent(&self, salted: Key) -> Option<Extent> {
        let disk = self.tiers().iter().find(|tier| tier.level == Level::Disk)?;
        disk.store()?.extent(salted, self.oldest())
    }

    /// Whether this lookup is to make its sample again sooner than wait for a disk.
    pub(crate) fn avoids_disk(&self, salted: Key) -> bool {
        let is_cold = || {
            self.tiers().iter().any(|tier| tier.has(salted, self.oldest()))
                && self.local_extent(salted).and_then(|extent| extent.missing()) != Some(0)
        };
        self.may_bypass()
            && (self.board().take_passed(salted.id) || self.pace.avoids_disk() && is_cold())
    }

    /// Begins a sample that has no entry read or made. Call the result when it is done.
    pub fn time_uncached(&self) -> Option<impl FnOnce()> {
        // The wait for a core grows with the number of workers, and says nothing of the sample.
        let queued = || Duration::from_secs_f64(seconds_queued("thread-self").unwrap_or(0.0));
        (self.may_bypass() && self.pace.wants_uncached()).then(|| {
            let (started, before) = (Instant::now(), queued());
            move || {
                let wait = queued().saturating_sub(before);
                self.pace.observe_uncached(started.elapsed().saturating_sub(wait));
            }
        })
    }

    /// Prepares for a lookup of `key` that is soon to come. Up to `makers` samples could be made
    /// again side by side.
    pub fn foresee(&self, key: Key, makers: usize) -> Outlook {
        let (key, oldest) = (self.salted(key), self.oldest());
        let nearest = || self.tiers().iter().find(|tier| tier.has(key, oldest));
        let nearest = nearest().or_else(|| {
            self.catch_up();
            nearest()
        });
        match nearest {
            None => Outlook::Absent,
            Some(tier) if tier.level == Level::Memory || !self.may_bypass() => Outlook::Ready,
            Some(_) => self.foresee_on_disk(key, makers),
        }
    }

    /// Notes that the source of a sample which was passed over is in the page cache.
    pub fn note_warm_source(&self) {
        self.pace.note_warm_source();
    }

    fn foresee_on_disk(&self, salted: Key, makers: usize) -> Outlook {
        let found = self.local_extent(salted).and_then(|extent| Some((extent.missing()?, extent)));
        match (found, self.pace.alternative(makers)) {
            (Some((0, _)), _) => {
                self.pace.note_warm();
                Outlook::Ready
            }
            (Some((missing, extent)), Some(work)) => {
                let share = missing as f64 / extent.len as f64;
                if self.pace.affords(share) && self.request(extent, missing, work) {
                    return Outlook::Coming;
                }
                self.board().pass_over(salted.id);
                Outlook::PassedOver
            }
            _ if self.pace.is_disk_slower() => Outlook::PassedOver,
            _ => Outlook::Ready,
        }
    }

    /// Asks the disk for `extent`, unless the cores would do the `work` sooner.
    fn request(&self, extent: Extent, missing: u64, work: Duration) -> bool {
        let new = || Mutex::new(Backlog::new(Instant::now()));
        let (mut backlog, now) = (lock(self.cache.backlog.get_or_make(new)), Instant::now());
        backlog.forget_ended(now, |earlier| earlier.missing().unwrap_or(0) == 0);
        let is_taken = backlog.takes(extent.clone(), missing, work, now);
        drop(backlog);
        if is_taken {
            extent.request();
        }
        is_taken
    }
}
