//! For fuzzing: the parsers that are otherwise reached only by way of a server. None of this connects.

use bytes::Bytes;
use tokio_postgres::types::Type;

use crate::sql::types::{Column, cell_starts, first_value};
use crate::store;

/// Reads `text` as an AWS configuration, a brace range, and a URL whose secrets are to be hidden.
pub fn read_place(text: &str) {
    store::aws_section(text, "default");
    store::shown(text);
    let _ = store::expand(text, &mut Vec::new());
}

/// Reads each cell of a PostgreSQL row as the built-in type `oid`.
pub fn read_sql_row(oid: u32, row: &[u8]) {
    let column = Column::new("cell", &Type::from_oid(oid).unwrap_or(Type::TEXT));
    let row = Bytes::copy_from_slice(row);
    cell_starts(&row).for_each(|start| drop(first_value(&column, &row[start..], &row)));
}
