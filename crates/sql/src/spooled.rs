//! A query without a key. Its rows are copied once to a temporary local file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;

use bytes::Bytes;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Access, Block, Fault, Fingerprint, Progress, Result, Value};
use feedline_store::read_at;
use feedline_store::sharded::{Cursor, Loaded, Shard, Sharded, cut_into_blocks};

use crate::Query;
use crate::types::{Column, cell_starts, cells, first_value, select_list};

struct Spool {
    file: File,
    place: String,
    columns: Vec<Column>,
    /// Where each row starts, and then where the last one ends.
    starts: Vec<u64>,
    /// A hash of all rows, since nothing else shows that they come in the same order.
    contents: u64,
}

/// Whether a query has a top-level ORDER BY, and not just one in a window or a subquery.
fn is_ordered(query: &str) -> bool {
    let mut depth = 0;
    let mut outermost = String::new();
    for letter in query.chars() {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        outermost.push(if depth == 0 && letter != ')' { letter.to_ascii_lowercase() } else { ' ' });
    }
    let words: Vec<_> = outermost.split_whitespace().collect();
    words.windows(2).any(|pair| pair == ["order", "by"])
}

impl Query {
    pub(super) fn spooled(&self, progress: &Progress) -> Result<Sharded> {
        let snapshot = self.database.snapshot(None).map_err(|fault| self.error(fault))?;
        let columns = self.columns(&snapshot, progress)?;
        // Without an ORDER BY, the server may return a different order to each rank.
        let numbers: Vec<String> = (1..=columns.len()).map(|number| number.to_string()).collect();
        let by_all = format!("ORDER BY {}", numbers.join(", "));
        let order = if is_ordered(&self.text) { "" } else { &by_all };
        let query = format!("SELECT {} FROM {} {order}", select_list(&columns), self.table());
        let unwritable = |error: std::io::Error| {
            let advice = "set FEEDLINE_CACHE_DIR, or pass key=";
            Fault::fatal(format!("its rows cannot be copied to local disk ({error}); {advice}"))
        };
        let mut starts = vec![0];
        let mut contents = 0;
        let mut has_nulls = vec![false; columns.len()];
        let mut copy = || {
            let mut file = BufWriter::new(feedline_core::scratch_file().map_err(unwritable)?);
            snapshot.scan(&query, progress, |row| {
                starts.push(starts[starts.len() - 1] + row.len() as u64);
                contents = combine(contents, hash_bytes(row));
                for (has_null, cell) in has_nulls.iter_mut().zip(cells(row)) {
                    *has_null |= cell.is_none();
                }
                file.write_all(row).map_err(unwritable)
            })?;
            file.into_inner().map_err(|error| unwritable(error.into_error()))
        };
        let file = copy().map_err(|fault| self.error(fault))?;
        starts.shrink_to_fit();
        let place = self.database.place.clone();
        let spool = Spool { file, place, columns: columns.clone(), starts, contents };
        self.source(spool, &columns, &has_nulls)
    }
}

impl Shard for Spool {
    fn name(&self) -> &str {
        "query"
    }

    fn size(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    fn locate(&self, row: u64) -> String {
        format!("row {row} of the query on {}", self.place)
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint { keys: combine(0, self.rows()), sizes: self.contents, selection: 0 }
    }

    fn rows(&self) -> u64 {
        self.starts.len() as u64 - 1
    }

    fn access(&self) -> Access {
        Access::Direct
    }

    fn blocks(&self) -> Vec<Block> {
        cut_into_blocks(self.rows(), false, |row| self.starts[row as usize])
    }

    fn span(&self, rows: Range<u64>) -> Option<u64> {
        Some(self.starts[rows.end as usize] - self.starts[rows.start as usize])
    }

    fn load(&self, rows: Range<u64>, _: &mut Cursor) -> Result<Loaded, Fault> {
        read_at(&self.file, self.starts[rows.start as usize]..self.starts[rows.end as usize])
            .map(Loaded::Bytes)
    }

    fn parse(&self, bytes: &Bytes, _: u64, _: u64, values: &mut Vec<Value>) -> Result<(), Fault> {
        for (column, start) in self.columns.iter().zip(cell_starts(bytes)) {
            values.push(first_value(column, &bytes[start..], bytes)?);
        }
        Ok(())
    }
}
