//! A query with a key. One pass lists the keys, and each block is then a query for a range of them.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, ArrayView, Block, Error, Fault, Fingerprint, Progress, Result, Table, Value,
};
use feedline_store::Object;
use feedline_store::growth::Versions;
use feedline_store::sharded::{Cursor, Loaded, Shard, Sharded, Texts};
use serde::{Deserialize, Serialize};

use crate::Query;
use crate::connect::{Snapshot, literal};
use crate::types::{Column, cell_starts, cells, first_value, quoted, select_list, text};

/// Which rows a version has.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// Other ranks read the very same rows, for as long as this lasts.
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

fn hash_of(keys: &Texts, count: usize) -> u64 {
    (0..count).filter_map(|at| keys.get(at)).map(hash_bytes).fold(0, combine)
}

impl Query {
    fn key(&self) -> String {
        quoted(self.options.key.as_deref().unwrap_or_default())
    }

    /// The rows that `listing` names, or else all that there are.
    pub(super) fn by_key(
        &self,
        listing: Option<&Listing>,
        progress: &Progress,
    ) -> Result<(Listing, Sharded)> {
        let snapshot = self
            .database
            .snapshot(listing.map(|listing| &*listing.snapshot))
            .map_err(|fault| self.error(fault))?;
        let columns = self.columns(&snapshot, progress)?;
        let key = self.key();
        let table = self.table();
        if columns.iter().all(|column| quoted(&column.name) != key) {
            let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
            return Err(Error::Argument(format!(
                "key must be one of the query's columns, which are {names:?}"
            )));
        }
        let each = |part: fn(&Column) -> String, between| {
            columns.iter().map(part).collect::<Vec<_>>().join(between)
        };
        let size = each(Column::size, " + ");
        let nulls = each(|column| format!("({} IS NULL)::int::text", quoted(&column.name)), " || ");
        let limit = listing.map(|listing| {
            listing
                .last_key
                .as_ref()
                .map_or("WHERE false".into(), |last| format!("WHERE {key} <= {}", literal(last)))
        });
        let query = format!(
            "SELECT {key}::text, 0::int8 + {size}, {nulls} FROM {table} {} ORDER BY {key}",
            limit.unwrap_or_default()
        );
        let mut keys = Texts::default();
        let mut blocks = Vec::<Block>::new();
        let mut has_nulls = vec![false; columns.len()];
        let listed = snapshot.scan(&query, progress, |row| {
            let [Some(key), Some(size), Some(nulls)] = cells(row).collect::<Vec<_>>()[..] else {
                return Err(Fault::fatal(
                    "the key is null in some rows; choose another, or leave key= out",
                ));
            };
            let key_text = text(key)?;
            if keys.len().checked_sub(1).and_then(|last| keys.get(last)) == Some(key) {
                return Err(Fault::fatal(format!(
                    "two rows have the key {key_text}; choose another, or leave key= out"
                )));
            }
            keys.push(key);
            has_nulls.iter_mut().zip(nulls).for_each(|(has, &flag)| *has |= flag == b'1');
            if blocks.last().is_none_or(|last| last.bytes >= Block::BYTES) {
                blocks.push(Block { rows: 0, bytes: 0, continues: false });
            }
            let last = blocks.last_mut().expect("there is one");
            let bytes = size.try_into().map_or(0, u64::from_be_bytes);
            // Each cell also has its length, and its place in the table.
            (last.rows, last.bytes) =
                (last.rows + 1, last.bytes + bytes + 12 * columns.len() as u64);
            Ok(())
        });
        listed.map_err(|fault| self.error(fault))?;
        keys.shrink_to_fit();
        let own = Listing {
            snapshot: snapshot.id.clone(),
            last_key: keys.len().checked_sub(1).map(|last| key_text(&keys, last).into()),
            rows: keys.len() as u64,
            keys: format!("{:016x}", hash_of(&keys, keys.len())),
        };
        let select = format!("SELECT {} FROM {table}", select_list(&columns));
        let place = self.database.place.clone();
        let shard = KeyRanges {
            snapshot,
            place,
            columns: columns.clone().into(),
            select,
            key,
            keys,
            blocks,
        };
        Ok((own, self.source(shard, &columns, &has_nulls)?))
    }

    fn reordered(&self) -> Error {
        self.error(Fault::fatal("rows were removed, or added below the highest key, since they were listed, so an offset no longer names the same rows"))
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
        let earlier = (0..known.rows.min(listing.rows))
            .map(|row| feedline_core::Source::key_hash(&source, row))
            .fold(0, combine);
        if format!("{earlier:016x}") == known.keys {
            Ok(Some((listing, source)))
        } else {
            Err(self.reordered())
        }
    }

    fn open(&self, listing: &Listing, progress: &Progress) -> Result<Sharded> {
        let (own, source) = self.by_key(Some(listing), progress)?;
        if own.keys == listing.keys { Ok(source) } else { Err(self.reordered()) }
    }
}

impl KeyRanges {
    fn key_text(&self, row: u64) -> &str {
        key_text(&self.keys, row as usize)
    }
}

impl Shard for KeyRanges {
    fn object(&self) -> Option<&Object> {
        None
    }

    fn size(&self) -> u64 {
        self.blocks.iter().map(|block| block.bytes).sum()
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn locate(&self, row: u64) -> String {
        format!("the row with the key {} of {}", self.key_text(row), self.place)
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint { keys: hash_of(&self.keys, self.keys.len()), sizes: self.size(), selection: 0 }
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
        let [first, last] = [rows.start, rows.end - 1].map(|row| literal(self.key_text(row)));
        let key = &self.key;
        let bytes = Bytes::from(self.snapshot.fetch(&format!(
            "{} WHERE {key} >= {first} AND {key} <= {last} ORDER BY {key}",
            self.select
        ))?);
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
        first_value(
            &self.columns[field],
            &self.bytes[self.starts[row * self.columns.len() + field]..],
            &self.bytes,
        )
    }
}
