//! A query with a key. One pass lists the keys, and each block is then a query for a range of them.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, Error, Fault, Fingerprint, Progress, Result, Source, Table, Value,
    ensure,
};
use feedline_store::growth::Versions;
use feedline_store::sharded::{Cursor, Loaded, Shard, Sharded, Texts};
use serde::{Deserialize, Serialize};

use crate::Query;
use crate::connect::{Snapshot, literal};
use crate::types::{Column, cell_starts, cells, first_value, quoted, select_list, text};

/// Which rows a version has.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// Other ranks read exactly the same rows, as long as this snapshot lasts.
    snapshot: String,
    last_key: Option<String>,
    rows: u64,
    keys: String,
}

struct KeyRanges {
    snapshot: Snapshot,
    place: String,
    columns: Arc<[Column]>,
    /// The query, up to its condition on the key.
    select: String,
    key: String,
    keys: Texts,
    blocks: Vec<Block>,
}

fn key_text(keys: &Texts, at: usize) -> &str {
    text(keys.get(at).unwrap_or_default()).expect("keys are checked as they are listed")
}

fn hash_of(keys: &Texts) -> u64 {
    (0..keys.len()).filter_map(|at| keys.get(at)).map(hash_bytes).fold(0, combine)
}

impl Query {
    fn key(&self) -> String {
        quoted(self.options.key.as_deref().unwrap_or_default())
    }

    /// The rows of `listing`, or else all current rows.
    pub(super) fn by_key(
        &self,
        listing: Option<&Listing>,
        progress: &Progress,
    ) -> Result<(Listing, Sharded)> {
        let snapshot = self.database.snapshot(listing.map(|listing| &*listing.snapshot));
        let snapshot = snapshot.map_err(|fault| self.error(fault))?;
        let columns = self.columns(&snapshot, progress)?;
        let key = self.key();
        let table = self.table();
        let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
        let has_key = names.iter().any(|name| quoted(name) == key);
        ensure(has_key, || format!("key must be one of the query's columns, which are {names:?}"))?;
        let each = |part: fn(&Column) -> String, between| {
            columns.iter().map(part).collect::<Vec<_>>().join(between)
        };
        let size = each(Column::size, " + ");
        let nulls = each(|column| format!("({} IS NULL)::int::text", quoted(&column.name)), " || ");
        let filter = match listing.map(|listing| &listing.last_key) {
            Some(Some(last)) => format!("WHERE {key} <= {}", literal(last)),
            Some(None) => "WHERE false".into(),
            None => String::new(),
        };
        let select = format!("SELECT {key}::text, 0::int8 + {size}, {nulls} FROM {table}");
        let query = format!("{select} {filter} ORDER BY {key}");
        let mut keys = Texts::default();
        let mut blocks = Vec::<Block>::new();
        let mut has_nulls = vec![false; columns.len()];
        let advice = "choose another, or leave key= out";
        let listed = snapshot.scan(&query, progress, |row| {
            let [Some(key), Some(size), Some(nulls)] = cells(row).collect::<Vec<_>>()[..] else {
                return Err(Fault::fatal(format!("the key is null in some rows; {advice}")));
            };
            let key_text = text(key)?;
            if keys.len().checked_sub(1).and_then(|last| keys.get(last)) == Some(key) {
                return Err(Fault::fatal(format!("two rows have the key {key_text}; {advice}")));
            }
            keys.push(key);
            for (has_null, &flag) in has_nulls.iter_mut().zip(nulls) {
                *has_null |= flag == b'1';
            }
            if blocks.last().is_none_or(|last| last.bytes >= Block::BYTES) {
                blocks.push(Block { rows: 0, bytes: 0, continues: false });
            }
            let last = blocks.last_mut().expect("there is one");
            let bytes = size.try_into().map_or(0, u64::from_be_bytes);
            // Each cell also has its length, and its offset in the table.
            last.bytes += bytes + 12 * columns.len() as u64;
            last.rows += 1;
            Ok(())
        });
        listed.map_err(|fault| self.error(fault))?;
        keys.shrink_to_fit();
        let listed_now = Listing {
            snapshot: snapshot.id.clone(),
            last_key: keys.len().checked_sub(1).map(|last| key_text(&keys, last).into()),
            rows: keys.len() as u64,
            keys: format!("{:016x}", hash_of(&keys)),
        };
        let select = format!("SELECT {} FROM {table}", select_list(&columns));
        let place = self.database.place.clone();
        let columns = Arc::<[Column]>::from(columns);
        let shard =
            KeyRanges { snapshot, place, columns: columns.clone(), select, key, keys, blocks };
        Ok((listed_now, self.source(shard, &columns, &has_nulls)?))
    }

    fn reordered(&self) -> Error {
        self.error(Fault::fatal(
            "rows were removed, or added below the highest key, since they were listed, so an \
             offset no longer names the same rows",
        ))
    }
}

impl Versions for Query {
    type Listing = Listing;

    fn look(
        &self,
        known: Option<&Listing>,
        progress: &Progress,
    ) -> Result<Option<(Listing, Sharded)>> {
        let Some(known) = known.filter(|_| self.options.follow) else {
            return self.by_key(None, progress).map(Some);
        };
        let above =
            known.last_key.as_ref().map(|last| format!("WHERE {} > {}", self.key(), literal(last)));
        let query = format!("SELECT 1 FROM {} {} LIMIT 1", self.table(), above.unwrap_or_default());
        let mut is_new = false;
        let asked = self.database.snapshot(None).and_then(|present| {
            present.scan(&query, progress, |_| {
                is_new = true;
                Ok(())
            })
        });
        asked.map_err(|fault| self.error(fault))?;
        if !is_new {
            return Ok(None);
        }
        let (listing, source) = self.by_key(None, progress)?;
        let earlier = (0..known.rows.min(listing.rows)).map(|row| source.key_hash(row));
        let is_extension = format!("{:016x}", earlier.fold(0, combine)) == known.keys;
        if is_extension { Ok(Some((listing, source))) } else { Err(self.reordered()) }
    }

    fn open(&self, listing: &Listing, progress: &Progress) -> Result<Sharded> {
        let (listed_now, source) = self.by_key(Some(listing), progress)?;
        if listed_now.keys == listing.keys { Ok(source) } else { Err(self.reordered()) }
    }
}

impl Shard for KeyRanges {
    fn size(&self) -> u64 {
        self.blocks.iter().map(|block| block.bytes).sum()
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn locate(&self, row: u64) -> String {
        format!("the row with the key {} of {}", key_text(&self.keys, row as usize), self.place)
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint { keys: hash_of(&self.keys), sizes: self.size(), selection: 0 }
    }

    fn rows(&self) -> u64 {
        self.keys.len() as u64
    }

    fn access(&self) -> Access {
        Access::Blocks
    }

    fn blocks(&self) -> Vec<Block> {
        self.blocks.clone()
    }

    fn key(&self, row: u64) -> Option<&[u8]> {
        self.keys.get(row as usize)
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        let Self { select, key, keys, .. } = self;
        let first = literal(key_text(keys, rows.start as usize));
        let last = literal(key_text(keys, rows.end as usize - 1));
        let query = format!("{select} WHERE {key} >= {first} AND {key} <= {last} ORDER BY {key}");
        let bytes = Bytes::from(self.snapshot.fetch(&query)?);
        let starts: Vec<usize> = cell_starts(&bytes).collect();
        if starts.len() as u64 != (rows.end - rows.start) * self.columns.len() as u64 {
            return Err(Fault::fatal(
                "the query gives other rows each time, as with random() or a LIMIT without an order; leave key= out",
            ));
        }
        Ok(Loaded::Table(Arc::new(Rows { bytes, starts, columns: self.columns.clone() })))
    }
}

struct Rows {
    bytes: Bytes,
    starts: Vec<usize>,
    columns: Arc<[Column]>,
}

impl Table for Rows {
    fn column(&self, _: usize) -> Option<ArrayView<'_>> {
        None
    }

    fn value(&self, field: usize, row: usize) -> Result<Value, Fault> {
        let start = self.starts[row * self.columns.len() + field];
        first_value(&self.columns[field], &self.bytes[start..], &self.bytes)
    }
}
