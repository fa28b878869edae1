//! For fuzzing: the parsers that are otherwise reached only by way of a server. Nothing connects.

use bytes::Bytes;
use feedline_store::Stores;
use tokio_postgres::types::Type;

use crate::connect::Database;
use crate::types::{Column, cell_starts, first_value};

/// Reads `url` as PostgreSQL's, unless it names files to read.
pub fn read_sql_url(url: &str) {
    if !["cert=", "key="].iter().any(|file| url.contains(file)) {
        let _ = Database::new(url, 1, &Stores::default());
    }
}

/// Reads each cell of a PostgreSQL row as the built-in type `oid`.
pub fn read_sql_row(oid: u32, row: &[u8]) {
    let column = Column::new("cell", &Type::from_oid(oid).unwrap_or(Type::TEXT));
    let row = Bytes::copy_from_slice(row);
    for start in cell_starts(&row) {
        let _ = first_value(&column, &row[start..], &row);
    }
}
