//! Several copies of the same files, of which each read takes the first that serves.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use crc_fast::CrcAlgorithm;
use feedline_core::{Fault, Result, lock, redact_url};
use serde::{Deserialize, Serialize};

use crate::{Address, Counters, Lazy, Object, Stat, StorageOptions};

/// A store that does not answer is given so long, before the next is asked.
pub const TURN: Duration = Duration::from_secs(3);
/// It is then asked last for so long.
const REST: Duration = Duration::from_secs(60);

/// Another place that has the same files.
#[derive(Clone)]
#[non_exhaustive]
pub struct Mirror {
    /// A path or a URL of the same form as the source's.
    pub place: PathBuf,
    /// Its credentials and settings, if they are not the source's.
    pub storage: Option<StorageOptions>,
}

impl<P: Into<PathBuf>> From<P> for Mirror {
    fn from(place: P) -> Self {
        Self { place: place.into(), storage: None }
    }
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&redact_url(&self.place.to_string_lossy()))
    }
}

struct Replica {
    root: Address,
    /// Until when it is asked last, in milliseconds since the opening.
    rests_until: AtomicU64,
    is_told: AtomicBool,
}

/// The folders that have the files, in the order of preference. There may be only one.
pub struct Replicas {
    all: Vec<Replica>,
    patience: Duration,
    opened: Instant,
    counters: Arc<Counters>,
}

impl Replicas {
    pub fn new(roots: Vec<Address>, counters: Arc<Counters>, patience: Duration) -> Arc<Self> {
        let replica = |root| Replica { root, rests_until: 0.into(), is_told: false.into() };
        let all = roots.into_iter().map(replica).collect();
        Arc::new(Self { all, patience, opened: Instant::now(), counters })
    }

    pub fn any_is_remote(&self) -> bool {
        self.all.iter().any(|replica| replica.root.local().is_none())
    }

    pub fn first(&self) -> &Address {
        &self.all[0].root
    }

    /// What `read` gives for the first folder that serves, from number `start` on, and its number.
    pub fn attempt<T>(
        &self,
        start: usize,
        read: impl Fn(usize, &Address) -> Result<T, Fault>,
    ) -> Result<(usize, T), Fault> {
        if let [only] = &self.all[..] {
            return read(0, &only.root).map(|result| (0, result));
        }
        let began = Instant::now();
        loop {
            let now = self.opened.elapsed().as_millis() as u64;
            let mut order: Vec<usize> = (start..self.all.len()).chain(0..start).collect();
            order.sort_by_cached_key(|&at| self.all[at].rests_until.load(Relaxed) > now);
            let mut faults = Vec::<(usize, Fault)>::new();
            let mut any_is_down = false;
            for at in order {
                let asked = Instant::now();
                match read(at, &self.all[at].root) {
                    Ok(result) => {
                        faults.iter().for_each(|(failed, fault)| self.tell(*failed, at, fault));
                        return Ok((at, result));
                    }
                    Err(fault) => {
                        if !fault.is_bad_data() && asked.elapsed() >= TURN.min(self.patience) {
                            let until = (self.opened.elapsed() + REST).as_millis() as u64;
                            self.all[at].rests_until.store(until, Relaxed);
                            any_is_down = true;
                        }
                        faults.push((at, fault));
                    }
                }
            }
            if !any_is_down || began.elapsed() >= self.patience {
                return Err(self.all_failed(faults));
            }
        }
    }

    fn tell(&self, failed: usize, served: usize, fault: &Fault) {
        self.counters.failovers.fetch_add(1, Relaxed);
        if !self.all[failed].is_told.swap(true, Relaxed) {
            let [failed, served] = [failed, served].map(|at| self.all[at].root.place());
            lock(self.counters.notices.get()).push(format!(
                "{served} is read in place of {failed} ({}); stats() counts each further failover",
                fault.reason()
            ));
        }
    }

    fn all_failed(&self, faults: Vec<(usize, Fault)>) -> Fault {
        let each = faults
            .iter()
            .map(|(at, fault)| format!("at {}, {}", self.all[*at].root.place(), fault.reason()));
        let reason = format!("no copy could be read: {}", each.collect::<Vec<_>>().join("; "));
        match faults.iter().all(|(_, fault)| fault.is_bad_data()) {
            true => Fault::bad_data(reason),
            false => Fault::fatal(reason),
        }
    }

    fn relay(self: &Arc<Self>, checks: Option<Checks>) -> Failover {
        let copies = self.all.iter().map(|_| Lazy::default()).collect();
        Failover { replicas: self.clone(), copies, working: 0.into(), checks }
    }

    /// `object`, which was found in folder number `at`, with the others to fall back on.
    pub fn back_up(self: &Arc<Self>, object: Object, at: usize) -> Object {
        let relay = self.relay(None);
        let _ = relay.copies[at].get(|| Ok::<_, ()>(object.clone()));
        relay.working.store(at, Relaxed);
        Object { relay: Some(Arc::new(relay)), ..object }
    }

    /// A file that is known from a manifest. No request is made until it is read.
    pub fn known(
        self: &Arc<Self>,
        name: &str,
        (size, checksum): (u64, u64),
        checks: Option<Checks>,
    ) -> Object {
        let stat = Stat { size, tag: Some(checksum), written: (0, 0), takes_ranges: true };
        let object =
            Object::new(self.first().join(name), name.into(), stat, SystemTime::UNIX_EPOCH);
        Object { relay: Some(Arc::new(self.relay(checks))), ..object }
    }
}

/// A file cut into spans, with the CRC-32C of each.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checks {
    /// Where each ends.
    pub ends: Vec<u64>,
    pub sums: Vec<u32>,
}

impl Checks {
    pub fn digest() -> crc_fast::Digest {
        crc_fast::Digest::new(CrcAlgorithm::Crc32Iscsi)
    }

    pub fn start(&self, span: usize) -> u64 {
        span.checked_sub(1).map_or(0, |before| self.ends[before])
    }

    fn read(&self, copy: &Object, range: Range<u64>) -> Result<Bytes, Fault> {
        let first = self.ends.partition_point(|&end| end <= range.start);
        let last = self.ends.partition_point(|&end| end < range.end);
        let from = self.start(first);
        let bytes = copy.read(from..self.ends[last])?;
        for span in first..=last {
            let start = self.start(span);
            let end = self.ends[span];
            let part = &bytes[(start - from) as usize..(end - from) as usize];
            if crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, part) as u32 != self.sums[span] {
                return Err(Fault::bad_data(format!(
                    "{} is damaged: bytes {start} to {end} have a wrong checksum; run feedline verify",
                    copy.name
                )));
            }
        }
        Ok(bytes.slice((range.start - from) as usize..(range.end - from) as usize))
    }
}

/// Stands between an object and its copies.
pub struct Failover {
    replicas: Arc<Replicas>,
    copies: Vec<Lazy<Object>>,
    /// The copy that served last.
    working: AtomicUsize,
    pub checks: Option<Checks>,
}

impl Failover {
    /// What `accept` makes of `range`. If it refuses the bytes, the next copy is read.
    pub fn read<T>(
        &self,
        object: &Object,
        range: Range<u64>,
        accept: impl Fn(Bytes) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let Object { name, size, .. } = object;
        let read = |at: usize, root: &Address| {
            let copy = self.copies[at].get(|| match root.join(name).object(name.clone())? {
                Some(copy) if copy.size == *size => Ok(copy),
                Some(copy) => Err(Fault::bad_data(format!(
                    "{name} is damaged: it has {} bytes, and should have {size}",
                    copy.size
                ))),
                None => Err(Fault::fatal(format!("{name} is missing"))),
            })?;
            accept(match &self.checks {
                Some(checks) => checks.read(copy, range.clone()),
                None => copy.read(range.clone()),
            }?)
        };
        let (at, result) = self.replicas.attempt(self.working.load(Relaxed), read)?;
        self.working.store(at, Relaxed);
        Ok(result)
    }
}
