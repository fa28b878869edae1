//! Failover between copies of the same files, and the checksums that detect a damaged copy.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use bytes::Bytes;
use crc_fast::CrcAlgorithm;
use feedline_core::{Fault, Result, lock, redact_url};
use serde::{Deserialize, Serialize};

use crate::{Address, Counters, Lazy, Object, Stat, StorageOptions};

/// How long an unresponsive store is retried before the next is tried.
pub const FAILOVER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it is then tried last.
const COOLDOWN: Duration = Duration::from_secs(60);

/// Another location with the same files. Convert a path or a URL into it with `Mirror::from`.
#[derive(Clone, derive_more::Debug)]
#[debug("{}", redact_url(&place.to_string_lossy()))]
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

struct Replica {
    root: Address,
    /// Until when it is tried last, in milliseconds since the dataset was opened.
    cooldown_until: AtomicU64,
    has_warned: AtomicBool,
}

/// The folders that have the files, in the order of preference. There may be only one.
pub struct Replicas {
    all: Vec<Replica>,
    retry_timeout: Duration,
    opened: Instant,
    counters: Arc<Counters>,
}

impl Replicas {
    pub fn new(roots: Vec<Address>, counters: Arc<Counters>, retry_timeout: Duration) -> Arc<Self> {
        let replica = |root| Replica { root, cooldown_until: 0.into(), has_warned: false.into() };
        let all = roots.into_iter().map(replica).collect();
        Arc::new(Self { all, retry_timeout, opened: Instant::now(), counters })
    }

    pub fn any_is_remote(&self) -> bool {
        self.all.iter().any(|replica| replica.root.local().is_none())
    }

    pub fn first(&self) -> &Address {
        &self.all[0].root
    }

    /// Calls `read` on each folder from number `start` on, until one succeeds. Returns its number
    /// and the result.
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
            order.sort_by_cached_key(|&at| self.all[at].cooldown_until.load(Relaxed) > now);
            let mut faults = Vec::<(usize, Fault)>::new();
            let mut any_is_down = false;
            for at in order {
                let asked = Instant::now();
                match read(at, &self.all[at].root) {
                    Ok(result) => {
                        for (failed, fault) in &faults {
                            self.record_failover(*failed, at, fault);
                        }
                        return Ok((at, result));
                    }
                    Err(fault) => {
                        if !fault.is_bad_data()
                            && asked.elapsed() >= FAILOVER_TIMEOUT.min(self.retry_timeout)
                        {
                            let until = (self.opened.elapsed() + COOLDOWN).as_millis() as u64;
                            self.all[at].cooldown_until.store(until, Relaxed);
                            any_is_down = true;
                        }
                        faults.push((at, fault));
                    }
                }
            }
            if !any_is_down || began.elapsed() >= self.retry_timeout {
                return Err(self.all_failed(faults));
            }
        }
    }

    fn record_failover(&self, failed: usize, served: usize, fault: &Fault) {
        self.counters.failovers.fetch_add(1, Relaxed);
        if !self.all[failed].has_warned.swap(true, Relaxed) {
            let [failed, served] = [failed, served].map(|at| self.all[at].root.place());
            lock(self.counters.warnings.get()).push(format!(
                "{served} is read in place of {failed} ({}); stats() counts each further failover",
                fault.reason()
            ));
        }
    }

    fn all_failed(&self, faults: Vec<(usize, Fault)>) -> Fault {
        let describe = |(at, fault): &(usize, Fault)| {
            format!("at {}, {}", self.all[*at].root.place(), fault.reason())
        };
        let reasons: Vec<_> = faults.iter().map(describe).collect();
        let reason = format!("no copy could be read: {}", reasons.join("; "));
        let is_bad_data = faults.iter().all(|(_, fault)| fault.is_bad_data());
        if is_bad_data { Fault::bad_data(reason) } else { Fault::fatal(reason) }
    }

    fn failover(self: &Arc<Self>, checksums: Option<SpanChecksums>) -> Failover {
        let copies = self.all.iter().map(|_| Lazy::default()).collect();
        Failover { replicas: self.clone(), copies, working: 0.into(), checksums }
    }

    /// Adds failover to `object`, which was found in folder number `at`.
    pub fn back_up(self: &Arc<Self>, object: Object, at: usize) -> Object {
        let failover = self.failover(None);
        let _ = failover.copies[at].get(|| Ok::<_, ()>(object.clone()));
        failover.working.store(at, Relaxed);
        Object { failover: Some(Arc::new(failover)), ..object }
    }

    /// A file that is known from a manifest. No request is made until it is read.
    pub fn known(
        self: &Arc<Self>,
        name: &str,
        size: u64,
        hash: u64,
        checksums: Option<SpanChecksums>,
    ) -> Object {
        let object = Object::new(self.first().join(name), name.into(), Stat::new(size, Some(hash)));
        Object { failover: Some(Arc::new(self.failover(checksums))), ..object }
    }
}

/// A file divided into spans, with the CRC-32C of each.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SpanChecksums {
    /// Where each ends.
    pub ends: Vec<u64>,
    pub sums: Vec<u32>,
}

impl SpanChecksums {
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

/// Routes an object's reads to its copies.
pub struct Failover {
    replicas: Arc<Replicas>,
    copies: Vec<Lazy<Object>>,
    /// The copy that last succeeded.
    working: AtomicUsize,
    pub checksums: Option<SpanChecksums>,
}

impl Failover {
    /// Reads `range` and passes it to `accept`. If that rejects the bytes, the next copy is read.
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
            accept(match &self.checksums {
                Some(checksums) => checksums.read(copy, range.clone()),
                None => copy.read(range.clone()),
            }?)
        };
        let (at, result) = self.replicas.attempt(self.working.load(Relaxed), read)?;
        self.working.store(at, Relaxed);
        Ok(result)
    }
}
