//! Addresses, the versions of files at them, and reads that fall back on mirrors.

mod address;
pub mod mirrors;

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Fault, Provenance, Result};

pub use self::address::{Address, Store};
use self::mirrors::{Checks, Failover};
use crate::Stat;
use crate::local::LocalVersion;
use crate::remote::RemoteVersion;

/// One version of a file.
#[derive(Clone)]
pub struct Object {
    pub address: Address,
    /// Its path from the dataset's root.
    pub name: String,
    /// The bytes that count. A file that is being appended to may have more.
    pub size: u64,
    pub modified: SystemTime,
    stat: Stat,
    /// Whether it is no change if bytes are added.
    pub may_grow: bool,
    /// It is there if the bytes may come from other copies, or are checked.
    relay: Option<Arc<Failover>>,
}

impl Object {
    fn new(address: Address, name: String, stat: Stat, modified: SystemTime) -> Self {
        Self { address, name, size: stat.size, modified, stat, may_grow: false, relay: None }
    }

    pub fn place(&self) -> String {
        self.address.place()
    }

    pub fn is_remote(&self) -> bool {
        self.address.local().is_none()
    }

    /// Whether its server can only send it whole.
    pub fn lacks_ranges(&self) -> bool {
        !self.stat.takes_ranges
    }

    /// A hash of where it is.
    pub fn identity(&self) -> u64 {
        let store =
            if let Store::Remote(remote) = &self.address.store { remote.identity() } else { 0 };
        combine(store, hash_bytes(self.address.path.as_os_str().as_encoded_bytes()))
    }

    /// A hash that changes with the contents, if the store allows for one.
    pub fn version(&self) -> Option<u64> {
        self.stat.tag.map(|tag| combine(combine(tag, self.stat.size), self.size))
    }

    /// Its version as of its opening, or only its size if the store gives none.
    pub fn provenance(&self) -> Provenance {
        Provenance { id: self.identity(), stamp: self.version().unwrap_or(self.size), listed: 0 }
    }

    /// The bytes of `range`. It fails if the file is no longer this version.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes, Fault> {
        if range.start > range.end || range.end > self.size {
            let end = range.end;
            let size = self.size;
            return Err(Fault::bad_data(format!(
                "it is cut short or damaged: it points to byte {end} of {size}"
            )));
        }
        match &self.address.store {
            _ if range.is_empty() => Ok(Bytes::new()),
            _ if let Some(relay) = &self.relay => relay.read(self, range, Ok),
            Store::Local(_) => self.as_local().read(range),
            Store::Remote(remote) => remote.read(&self.as_remote(), range),
        }
    }

    /// What `parse` makes of `range`, from the first copy whose bytes it finds sound.
    pub fn read_checked<T>(
        &self,
        range: Range<u64>,
        parse: impl Fn(Bytes) -> Option<T>,
    ) -> Result<T, Fault> {
        let damaged = || Fault::bad_data(format!("{} is damaged; run feedline verify", self.name));
        let accept = |bytes| parse(bytes).ok_or_else(damaged);
        match &self.relay {
            Some(relay) => relay.read(self, range, accept),
            None => self.read(range).and_then(accept),
        }
    }

    pub fn checks(&self) -> Option<&Checks> {
        self.relay.as_ref()?.checks.as_ref()
    }

    /// The bytes of each of `ranges`. Neighbours are read together, and all at the same time.
    pub fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>, Fault> {
        // A request costs about as much as these bytes, but what was not asked for must stay small.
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
        let parts: Vec<_> = if self.is_remote() {
            crate::parallel::map(&merged, read)
        } else {
            merged.iter().map(read).collect()
        };
        let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
        let cut = |range: &Range<u64>| {
            let at = merged.partition_point(|part| part.start <= range.start) - 1;
            parts[at].slice(
                (range.start - merged[at].start) as usize..(range.end - merged[at].start) as usize,
            )
        };
        Ok(ranges.iter().map(cut).collect())
    }

    /// The open local file, if it is still this version.
    pub fn open(&self) -> Result<Arc<std::fs::File>, Fault> {
        self.as_local().open()
    }

    fn as_local(&self) -> LocalVersion<'_> {
        LocalVersion {
            path: &self.address.path,
            stat: self.stat,
            may_grow: self.may_grow,
            open_files: self.address.open_files(),
        }
    }

    fn as_remote(&self) -> RemoteVersion<'_> {
        RemoteVersion {
            key: self.address.key(),
            size: self.size,
            stat: self.stat,
            provenance: self.provenance(),
        }
    }
}
