//! A source made of shards: files, or parts of a query, that each contain many rows.

mod block_cache;
mod shard;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, BlockPin, BlockStorage, ByteCache, Cacheable, Capabilities, Columnar,
    Fault, FileBacked, Fingerprint, Gathered, Growth, Identity, Provenance, Result, Schema,
    Scratch, Shards, Source, Summary, Traffic, Value,
};
use feedline_sys::PerProcess;
use feedline_sys::files::readahead;

use self::block_cache::{BlockCache, ShardSet};
pub use self::shard::{Cursor, Loaded, Shard, Texts, bytes_value, cut_into_blocks, running_sums};
use crate::listing::readable_bytes;
use crate::{ByteCacheSlot, Stores, table_folder};

/// Consecutive rows of a shard. A watched shard that was appended to has several segments.
#[derive(Clone)]
pub struct Segment {
    pub shard: usize,
    pub rows: Range<u64>,
}

pub struct Sharded {
    set: Arc<ShardSet>,
    cache: PerProcess<Arc<BlockCache>>,
    segments: Vec<Segment>,
    /// Each segment's first row, and then the number of rows.
    starts: Vec<u64>,
    /// For each shard, the hash of its name if its keys begin with that.
    prefixes: Vec<Option<u64>>,
    /// For each shard, the folder of its file.
    folders: Vec<Option<String>>,
    access: Access,
    is_remote: bool,
    supports_readahead: bool,
    schema: Schema,
    fingerprint: Fingerprint,
    summary: Summary,
    identity: Identity,
    byte_cache: Arc<ByteCacheSlot>,
    pub growth: Option<Box<dyn Growth>>,
}

impl Sharded {
    /// Without `segments`, all rows of each shard follow those of the one before. `place` and
    /// `reading` are those of its [`Identity`].
    pub fn new(
        shards: Vec<Box<dyn Shard>>,
        segments: Option<Vec<Segment>>,
        schema: Schema,
        mut summary: Summary,
        (place, reading): (String, String),
        stores: &Stores,
    ) -> Result<Self> {
        let whole = |shard: usize| Segment { shard, rows: 0..shards[shard].rows() };
        let mut segments = segments.unwrap_or_else(|| (0..shards.len()).map(whole).collect());
        segments.retain(|segment| !segment.rows.is_empty());
        let ends = running_sums(segments.iter().map(|Segment { rows, .. }| rows.end - rows.start));
        let starts = std::iter::once(0).chain(ends).collect();
        let order = segments.iter().filter(|_| segments.len() > shards.len());
        let selection = order.fold(0, |hash, segment| {
            combine(combine(hash, segment.shard as u64), segment.rows.end)
        });
        let whole = shards.iter().map(|shard| shard.fingerprint()).reduce(Fingerprint::then);
        summary.bytes = shards.iter().map(|shard| shard.size()).sum();
        let files = shards.iter().filter_map(|shard| shard.object());
        summary.shard_sizes.extend(files.map(|file| file.size));
        let is_versioned = shards.iter().all(|shard| shard.is_versioned());
        Ok(Self {
            prefixes: prefixes(&shards, &mut summary.notes),
            folders: shards.iter().map(|shard| table_folder(&shard.object()?.address)).collect(),
            access: shards.iter().map(|shard| shard.access()).max().unwrap_or_default(),
            is_remote: shards.iter().any(|shard| shard.is_remote()),
            supports_readahead: segments.iter().any(|Segment { shard, rows }| {
                shards[*shard].own_file(rows.start).is_some_and(|file| file.local().is_some())
            }),
            fingerprint: Fingerprint { selection, ..whole.unwrap_or_default() },
            identity: Identity { place, reading, is_versioned },
            byte_cache: stores.byte_cache.clone(),
            set: Arc::new(ShardSet::new(shards, stores)?),
            cache: PerProcess::new(),
            segments,
            starts,
            schema,
            summary,
            growth: None,
        })
    }

    /// The number of the shard that contains `row`, and the row's number there.
    #[inline]
    fn find(&self, row: u64) -> (usize, u64) {
        let at = self.starts.partition_point(|&start| start <= row) - 1;
        (self.segments[at].shard, self.segments[at].rows.start + (row - self.starts[at]))
    }

    #[inline]
    fn shard(&self, row: u64) -> (&dyn Shard, u64) {
        let (number, row) = self.find(row);
        (&*self.set.shards[number], row)
    }

    fn cache(&self) -> &Arc<BlockCache> {
        self.cache.get_or_make(|| BlockCache::new(self.set.clone()))
    }
}

/// Keys begin with their shard's name if the shard stores none, or repeats an earlier shard's.
fn prefixes(shards: &[Box<dyn Shard>], notes: &mut Vec<String>) -> Vec<Option<u64>> {
    let mut seen = HashSet::new();
    let mut repeating = Vec::new();
    let mut prefixes = Vec::new();
    for shard in shards {
        let hashes = || (0..shard.rows()).filter_map(|row| shard.key(row)).map(hash_bytes);
        let has_keys = shard.rows() > 0 && shard.key(0).is_some();
        let repeats = has_keys && !seen.is_empty() && hashes().any(|hash| seen.contains(&hash));
        if repeats {
            repeating.push(shard.name());
        } else if has_keys && shards.len() > 1 {
            seen.extend(hashes());
        }
        prefixes.push((repeats || !has_keys).then(|| hash_bytes(shard.name().as_bytes())));
    }
    if let Some(first) = repeating.first() {
        let what = "shards repeat keys of earlier ones, so their keys begin with their name";
        notes.push(format!("{what}: {}, the first being {first}", repeating.len()));
    }
    prefixes
}

impl Source for Sharded {
    fn rows(&self) -> u64 {
        self.starts[self.segments.len()]
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn key(&self, row: u64) -> String {
        let (number, row) = self.find(row);
        let shard = &self.set.shards[number];
        let stored = shard.key(row).map_or_else(|| row.to_string(), readable_bytes);
        if self.prefixes[number].is_some() { format!("{}:{stored}", shard.name()) } else { stored }
    }

    fn key_hash(&self, row: u64) -> u64 {
        let (number, row) = self.find(row);
        let stored = self.set.shards[number].key(row).map_or(row, hash_bytes);
        self.prefixes[number].map_or(stored, |prefix| combine(prefix, stored))
    }

    fn location(&self, row: u64) -> String {
        let (shard, row) = self.shard(row);
        shard.locate(row)
    }

    fn size(&self, row: u64) -> Option<u64> {
        let (shard, row) = self.shard(row);
        shard.span(row..row + 1)
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        let (number, row) = self.find(row);
        let shard = &*self.set.shards[number];
        let unit;
        let (loaded, first) = match shard.resident() {
            Some(table) => (Loaded::Table(table), 0),
            None if shard.access() == Access::Direct => (shard.load(row..row + 1, &mut None)?, row),
            None => {
                unit = self.cache().unit(number, row);
                (self.cache().loaded(&unit)?, unit.rows.start)
            }
        };
        match loaded {
            Loaded::Bytes(bytes) => shard.parse(&bytes, first, row, values),
            Loaded::Table(table) => {
                table.row(self.schema.fields.len(), (row - first) as usize, values)?;
                table.verify()
            }
        }
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn capabilities(&self) -> Capabilities<'_> {
        let own = Capabilities { growth: self.growth.as_deref(), ..Capabilities::default() };
        own.with_files(self).with_columnar(self).with_storage(self).with_cacheable(self)
    }
}

impl FileBacked for Sharded {
    fn has_paths(&self, field: usize) -> bool {
        self.set.shards.iter().all(|shard| shard.has_paths(field))
    }

    fn read_paths(&self, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        let (shard, row) = self.shard(row);
        shard.read_paths(row, values)
    }

    fn supports_readahead(&self) -> bool {
        self.supports_readahead
    }

    fn readahead(&self, row: u64) -> bool {
        let (shard, row) = self.shard(row);
        shard.own_file(row).is_some_and(|file| file.local().is_some_and(readahead))
    }

    fn local_file(&self, row: u64) -> Option<PathBuf> {
        let (shard, row) = self.shard(row);
        shard.file_of(row)?.local().map(PathBuf::from)
    }

    fn table_folder(&self, row: u64) -> Option<&str> {
        self.folders[self.find(row).0].as_deref()
    }
}

impl Columnar for Sharded {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        let [only] = &self.set.shards[..] else { return None };
        only.column(field)
    }

    fn token_count(&self, row: u64) -> Option<u64> {
        let (shard, row) = self.shard(row);
        shard.token_count(row)
    }

    fn copy_tokens(&self, row: u64, start: u64, output: &mut [i64]) -> Result<(), Fault> {
        let (shard, row) = self.shard(row);
        shard.copy_tokens(row, start, output)
    }

    fn is_tabular(&self) -> bool {
        self.set.shards.iter().all(|shard| shard.is_tabular())
    }

    fn gather(&self, rows: &[u64], into: &mut Gathered) -> Result<(), Fault> {
        let mut residents = HashMap::new();
        let mut latest = (usize::MAX, 0..0, 0);
        for (number, row) in rows.iter().map(|&row| self.find(row)) {
            if latest.0 != number || !latest.1.contains(&row) {
                let shard = &self.set.shards[number];
                let next = into.tables.len();
                latest = if let Some(&known) = residents.get(&number) {
                    (number, 0..u64::MAX, known)
                } else if let Some(table) = shard.resident() {
                    into.tables.push(table);
                    (number, 0..u64::MAX, *residents.entry(number).or_insert(next))
                } else {
                    let unit = self.cache().unit(number, row);
                    let Loaded::Table(table) = self.cache().loaded(&unit)? else {
                        unreachable!("a tabular shard loads tables")
                    };
                    into.tables.push(table);
                    (number, unit.rows.clone(), next)
                };
            }
            into.places.push((latest.2, (row - latest.1.start) as usize));
        }
        Ok(())
    }
}

impl BlockStorage for Sharded {
    fn access(&self) -> Access {
        self.access
    }

    fn is_remote(&self) -> bool {
        self.is_remote
    }

    fn blocks(&self) -> Vec<Block> {
        let mut blocks = Vec::new();
        for Segment { shard, rows } in &self.segments {
            for (whole, block) in self.set.blocks_in(*shard, rows.clone()) {
                let start = whole.start.max(rows.start);
                let end = whole.end.min(rows.end);
                let continues = block.continues && start > rows.start;
                blocks.push(Block { rows: end - start, continues, ..block });
            }
        }
        blocks
    }

    fn pin(&self, rows: &[Range<u64>], pins: &mut Vec<BlockPin>) {
        let mut wanted = Vec::new();
        for &Range { mut start, end } in rows {
            while start < end {
                let at = self.starts.partition_point(|&first| first <= start);
                let (shard, row) = self.find(start);
                let len = end.min(self.starts[at]) - start;
                wanted.push((shard, row..row + len));
                start += len;
            }
        }
        wanted.retain(|(shard, _)| self.set.shards[*shard].access() != Access::Direct);
        self.cache().pin(&wanted, pins);
    }

    fn traffic(&self) -> Traffic {
        self.set.counters.traffic()
    }

    fn shards(&self) -> Vec<&dyn Shards> {
        vec![&**self.cache()]
    }

    fn shard_of(&self, row: u64) -> Option<usize> {
        Some(self.find(row).0)
    }

    fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut feedline_core::lock(self.set.counters.warnings.get()))
    }

    fn has_remote_files(&self) -> bool {
        self.set.shards.iter().all(|shard| shard.has_remote_files())
    }

    fn cache_bytes_in(&self, cache: Option<Weak<dyn ByteCache>>) {
        self.byte_cache.set(cache);
    }
}

impl Cacheable for Sharded {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let (shard, row) = self.shard(row);
        shard.provenance(row)
    }

    fn version(&self) -> Option<u64> {
        let mut files = self.set.shards.iter().map(|shard| shard.object());
        files.try_fold(0, |hash, file| Some(combine(hash, file?.version()?)))
    }
}
