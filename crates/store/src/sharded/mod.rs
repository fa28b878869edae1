//! A source made of shards: files, or parts of a query, that each hold many rows.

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
    ScratchBuffers, Shards, Source, Summary, Traffic, Value,
};
use feedline_sys::PerProcess;
use feedline_sys::files::readahead;

use self::block_cache::{BlockCache, ShardSet};
use crate::listing::readable_bytes;
use crate::{ByteCacheSlot, Stores, table_folder};

pub use self::shard::{Cursor, Loaded, Shard, Texts, bytes_value, cut_into_blocks};

/// Some consecutive rows of a shard. A shard that was added to while it was watched has several.
#[derive(Clone)]
pub struct Segment {
    pub shard: usize,
    pub rows: Range<u64>,
}

pub struct Sharded {
    stock: Arc<ShardSet>,
    shelf: PerProcess<Arc<BlockCache>>,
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
    keeper: Arc<ByteCacheSlot>,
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
        let whole = || {
            (0..shards.len())
                .map(|shard| Segment { shard, rows: 0..shards[shard].rows() })
                .collect()
        };
        let mut segments: Vec<Segment> = segments.unwrap_or_else(whole);
        segments.retain(|segment| !segment.rows.is_empty());
        let ends = segments.iter().scan(0, |end, segment| {
            *end += segment.rows.end - segment.rows.start;
            Some(*end)
        });
        let starts = std::iter::once(0).chain(ends).collect();
        let order = segments.iter().filter(|_| segments.len() > shards.len());
        let selection = order.fold(0, |hash, segment| {
            combine(combine(hash, segment.shard as u64), segment.rows.end)
        });
        let whole = shards.iter().map(|shard| shard.fingerprint()).reduce(Fingerprint::then);
        summary.bytes = shards.iter().map(|shard| shard.size()).sum();
        let files = shards.iter().filter_map(|shard| shard.object());
        summary.shard_sizes.extend(files.map(|file| file.size));
        Ok(Self {
            prefixes: prefixes(&shards, &mut summary.notes),
            folders: shards.iter().map(|shard| table_folder(&shard.object()?.address)).collect(),
            access: shards.iter().map(|shard| shard.access()).max().unwrap_or_default(),
            is_remote: shards.iter().any(|shard| shard.is_remote()),
            supports_readahead: segments.iter().any(|Segment { shard, rows }| {
                shards[*shard].own_file(rows.start).is_some_and(|file| file.local().is_some())
            }),
            fingerprint: Fingerprint { selection, ..whole.unwrap_or_default() },
            identity: Identity {
                place,
                reading,
                is_versioned: shards.iter().all(|shard| shard.is_versioned()),
            },
            keeper: stores.keeper.clone(),
            stock: Arc::new(ShardSet::new(shards, stores)?),
            shelf: PerProcess::new(),
            segments,
            starts,
            schema,
            summary,
            growth: None,
        })
    }

    /// The shard that has `row`, and the row's number there.
    #[inline]
    fn find(&self, row: u64) -> (usize, u64) {
        let at = self.starts.partition_point(|&start| start <= row) - 1;
        (self.segments[at].shard, self.segments[at].rows.start + (row - self.starts[at]))
    }

    fn shelf(&self) -> &Arc<BlockCache> {
        self.shelf.get_or_make(|| BlockCache::new(self.stock.clone()))
    }

    fn values(
        &self,
        shard: &dyn Shard,
        loaded: &Loaded,
        rows: Range<u64>,
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        match loaded {
            Loaded::Bytes(bytes) => shard.parse(bytes, rows.start, rows.end, values),
            Loaded::Table(table) => {
                table.row(self.schema.fields.len(), (rows.end - rows.start) as usize, values)?;
                table.verify()
            }
        }
    }
}

/// Keys begin with their shard's name if the shard has none of its own, or repeats an earlier one's.
fn prefixes(shards: &[Box<dyn Shard>], notes: &mut Vec<String>) -> Vec<Option<u64>> {
    let mut seen = HashSet::new();
    let mut repeating = Vec::new();
    let prefixes = shards.iter().map(|shard| {
        let hashes = || (0..shard.rows()).filter_map(|row| shard.key(row)).map(hash_bytes);
        let has_keys = shard.rows() > 0 && shard.key(0).is_some();
        let repeats = has_keys && !seen.is_empty() && hashes().any(|hash| seen.contains(&hash));
        if repeats {
            repeating.push(shard.name());
        } else if has_keys && shards.len() > 1 {
            seen.extend(hashes());
        }
        (repeats || !has_keys).then(|| hash_bytes(shard.name().as_bytes()))
    });
    let prefixes = prefixes.collect();
    notes.extend(repeating.first().map(|first| {
        let count = repeating.len();
        format!("shards repeat keys of earlier ones, so their keys begin with their name: {count}, the first being {first}")
    }));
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
        let shard = &self.stock.shards[number];
        let own = shard.key(row).map_or_else(|| row.to_string(), readable_bytes);
        if self.prefixes[number].is_some() { format!("{}:{own}", shard.name()) } else { own }
    }

    fn key_hash(&self, row: u64) -> u64 {
        let (number, row) = self.find(row);
        let own = self.stock.shards[number].key(row).map_or(row, hash_bytes);
        self.prefixes[number].map_or(own, |prefix| combine(prefix, own))
    }

    fn location(&self, row: u64) -> String {
        let (shard, row) = self.find(row);
        self.stock.shards[shard].locate(row)
    }

    fn size(&self, row: u64) -> Option<u64> {
        let (shard, row) = self.find(row);
        self.stock.shards[shard].span(row..row + 1)
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut ScratchBuffers) -> Result<(), Fault> {
        let (number, row) = self.find(row);
        let shard = &*self.stock.shards[number];
        match shard.resident() {
            Some(table) => self.values(shard, &Loaded::Table(table), 0..row, values),
            None if shard.access() == Access::Direct => {
                self.values(shard, &shard.load(row..row + 1, &mut None)?, row..row, values)
            }
            None => {
                let unit = self.shelf().unit(number, row);
                self.values(shard, &self.shelf().loaded(&unit)?, unit.rows.start..row, values)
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
        Capabilities {
            files: Some(self),
            columnar: Some(self),
            storage: Some(self),
            cacheable: Some(self),
            growth: self.growth.as_deref(),
            ..Capabilities::default()
        }
    }
}

impl FileBacked for Sharded {
    fn has_paths(&self, field: usize) -> bool {
        self.stock.shards.iter().all(|shard| shard.has_paths(field))
    }

    fn read_paths(&self, row: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        let (shard, row) = self.find(row);
        self.stock.shards[shard].read_paths(row, values)
    }

    fn supports_readahead(&self) -> bool {
        self.supports_readahead
    }

    fn readahead(&self, row: u64) -> bool {
        let (shard, row) = self.find(row);
        self.stock.shards[shard]
            .own_file(row)
            .is_some_and(|file| file.local().is_some_and(readahead))
    }

    fn local_file(&self, row: u64) -> Option<PathBuf> {
        let (shard, row) = self.find(row);
        self.stock.shards[shard].file_of(row)?.local().map(PathBuf::from)
    }

    fn table_folder(&self, row: u64) -> Option<&str> {
        self.folders[self.find(row).0].as_deref()
    }
}

impl Columnar for Sharded {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        let [only] = &self.stock.shards[..] else { return None };
        only.column(field)
    }

    fn token_count(&self, row: u64) -> Option<u64> {
        let (shard, row) = self.find(row);
        self.stock.shards[shard].token_count(row)
    }

    fn copy_tokens(&self, row: u64, start: u64, output: &mut [i64]) -> Result<(), Fault> {
        let (shard, row) = self.find(row);
        self.stock.shards[shard].copy_tokens(row, start, output)
    }

    fn is_tabular(&self) -> bool {
        self.stock.shards.iter().all(|shard| shard.is_tabular())
    }

    fn gather(&self, rows: &[u64], into: &mut Gathered) -> Result<(), Fault> {
        let mut residents = HashMap::new();
        let mut latest = (usize::MAX, 0..0, 0);
        for (number, row) in rows.iter().map(|&row| self.find(row)) {
            if latest.0 != number || !latest.1.contains(&row) {
                let shard = &self.stock.shards[number];
                let next = into.tables.len();
                latest = if let Some(&known) = residents.get(&number) {
                    (number, 0..u64::MAX, known)
                } else if let Some(table) = shard.resident() {
                    into.tables.push(table);
                    (number, 0..u64::MAX, *residents.entry(number).or_insert(next))
                } else {
                    let unit = self.shelf().unit(number, row);
                    let Loaded::Table(table) = self.shelf().loaded(&unit)? else {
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
            for (whole, block) in self.stock.blocks_in(*shard, rows.clone()) {
                let start = whole.start.max(rows.start);
                let end = whole.end.min(rows.end);
                blocks.push(Block {
                    rows: end - start,
                    continues: block.continues && start > rows.start,
                    ..block
                });
            }
        }
        blocks
    }

    fn pin(&self, rows: &[Range<u64>], holds: &mut Vec<BlockPin>) {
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
        wanted.retain(|(shard, _)| self.stock.shards[*shard].access() != Access::Direct);
        self.shelf().hold(&wanted, holds);
    }

    fn traffic(&self) -> Traffic {
        self.stock.counters.traffic()
    }

    fn shards(&self) -> Vec<&dyn Shards> {
        vec![&**self.shelf()]
    }

    fn shard_of(&self, row: u64) -> Option<usize> {
        Some(self.find(row).0)
    }

    fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut feedline_core::lock(self.stock.counters.notices.get()))
    }

    fn has_remote_files(&self) -> bool {
        self.stock
            .shards
            .iter()
            .all(|shard| shard.object().is_some_and(|object| object.is_remote()))
    }

    fn cache_bytes_in(&self, cache: Option<Weak<dyn ByteCache>>) {
        self.keeper.set(cache);
    }
}

impl Cacheable for Sharded {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let (shard, row) = self.find(row);
        self.stock.shards[shard].provenance(row)
    }

    fn version(&self) -> Option<u64> {
        let mut files = self.stock.shards.iter().map(|shard| shard.object());
        files.try_fold(0, |hash, file| Some(combine(hash, file?.version()?)))
    }
}
