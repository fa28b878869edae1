//! Addresses, the versions of files at them, and reads that fall back on mirrors.

mod address;
pub mod mirrors;

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Fault, Provenance, Result, parallel};

pub use self::address::{Address, Store};
use self::mirrors::{Failover, SpanChecksums};
use crate::Stat;
use crate::local::LocalVersion;
use crate::remote::RemoteVersion;

/// One version of a file.
#[derive(Clone)]
pub struct Object {
    pub address: Address,
    /// Its path from the dataset's root.
    pub name: String,
    /// The size to read up to. A file that is being appended to may be longer.
    pub size: u64,
    pub modified: SystemTime,
    stat: Stat,
    /// Whether appended bytes leave it the same version.
    pub may_grow: bool,
    /// Set if the bytes may come from mirrors, or are verified by checksums.
    failover: Option<Arc<Failover>>,
}

impl Object {
    fn new(address: Address, name: String, stat: Stat) -> Self {
        let Stat { size, modified, .. } = stat;
        Self { address, name, size, modified, stat, may_grow: false, failover: None }
    }

    pub fn place(&self) -> String {
        self.address.place()
    }

    pub fn is_remote(&self) -> bool {
        self.address.local().is_none()
    }

    /// Whether its server can only send it whole.
    pub fn lacks_ranges(&self) -> bool {
        !self.stat.supports_ranges
    }

    /// A hash of its location.
    pub fn identity(&self) -> u64 {
        let store =
            if let Store::Remote(remote) = &self.address.store { remote.identity() } else { 0 };
        combine(store, hash_bytes(self.address.path.as_os_str().as_encoded_bytes()))
    }

    /// A hash that changes with the contents, if the store allows for one.
    pub fn version(&self) -> Option<u64> {
        self.stat.tag.map(|tag| combine(combine(tag, self.stat.size), self.size))
    }

    /// Its version when it was opened, or only its size if the store reports none.
    pub fn provenance(&self) -> Provenance {
        Provenance { id: self.identity(), stamp: self.version().unwrap_or(self.size), listed: 0 }
    }

    /// The bytes of `range`. It fails if the file is no longer this version.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes, Fault> {
        if range.start > range.end || range.end > self.size {
            let reason = format!("it points to byte {} of {}", range.end, self.size);
            return Err(Fault::bad_data(reason).about("it is truncated or damaged"));
        }
        match &self.address.store {
            _ if range.is_empty() => Ok(Bytes::new()),
            _ if let Some(failover) = &self.failover => failover.read(self, range, Ok),
            Store::Local(_) => self.as_local().read(range),
            Store::Remote(remote) => {
                let Self { size, stat, .. } = *self;
                let key = self.address.key();
                remote
                    .read(&RemoteVersion { key, size, stat, provenance: self.provenance() }, range)
            }
        }
    }

    /// Parses `range` of the first copy whose bytes `parse` accepts.
    pub fn read_verified<T>(
        &self,
        range: Range<u64>,
        parse: impl Fn(Bytes) -> Option<T>,
    ) -> Result<T, Fault> {
        let damaged = || Fault::bad_data(format!("{} is damaged; run feedline verify", self.name));
        let accept = |bytes| parse(bytes).ok_or_else(damaged);
        match &self.failover {
            Some(failover) => failover.read(self, range, accept),
            None => self.read(range).and_then(accept),
        }
    }

    pub fn checksums(&self) -> Option<&SpanChecksums> {
        self.failover.as_ref()?.checksums.as_ref()
    }

    /// Reads each of `ranges`. Nearby ranges are merged, and remote ones are read concurrently.
    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>, Fault> {
        // Reading a gap saves a request, but the bytes that were not asked for must stay few.
        let lens = ranges.iter().map(|range| range.end.saturating_sub(range.start));
        let wanted = lens.fold(0, u64::saturating_add);
        let gap = (wanted / 10 / ranges.len().max(1) as u64).clamp(1 << 10, 1 << 20);
        let mut merged = ranges.to_vec();
        merged.sort_unstable_by_key(|range| range.start);
        merged.dedup_by(|next, last| {
            let is_near = next.start <= last.end.saturating_add(gap);
            last.end = if is_near { last.end.max(next.end) } else { last.end };
            is_near
        });
        let read = |range: &Range<u64>| self.read(range.clone());
        let serial = || merged.iter().map(read).collect();
        let parts: Vec<_> = if self.is_remote() { parallel::map(&merged, read) } else { serial() };
        let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
        let cut = |range: &Range<u64>| {
            let at = merged.partition_point(|part| part.start <= range.start) - 1;
            let offset = merged[at].start;
            parts[at].slice((range.start - offset) as usize..(range.end - offset) as usize)
        };
        Ok(ranges.iter().map(cut).collect())
    }

    /// The open local file, if it is still this version.
    pub fn open(&self) -> Result<Arc<std::fs::File>, Fault> {
        self.as_local().open()
    }

    fn as_local(&self) -> LocalVersion<'_> {
        let Self { address, stat, may_grow, .. } = self;
        let open_files = address.open_files();
        LocalVersion { path: &address.path, stat: *stat, may_grow: *may_grow, open_files }
    }
}
