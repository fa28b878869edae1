//! For fuzzing: the parsers that are otherwise reached only by way of a server. None of this connects.

use bytes::Bytes;
use tokio_postgres::types::Type;

use crate::sql::connect::Database;
use crate::sql::types::{Column, cell_starts, first_value};
use crate::store;

/// Reads `text` as an AWS configuration, a brace range, and a URL whose secrets are to be hidden.
pub fn read_place(text: &str) {
    store::aws_section(text, "default");
    feedline_core::redact_url(text);
    let _ = store::expand(text, &mut Vec::new());
}

/// Reads `text` as a server's `Content-Range`, and as a store's error.
pub fn read_answer(text: &str) {
    store::web::content_range(text);
    store::cloud::trouble(object_store::Error::Generic { store: "S3", source: text.into() });
}

/// Reads `url` as PostgreSQL's, unless it names files to read.
pub fn read_sql_url(url: &str) {
    if !["cert=", "key="].iter().any(|file| url.contains(file)) {
        let _ = Database::new(url, 1, &store::Stores::default());
    }
}

/// Reads each cell of a PostgreSQL row as the built-in type `oid`.
pub fn read_sql_row(oid: u32, row: &[u8]) {
    let column = Column::new("cell", &Type::from_oid(oid).unwrap_or(Type::TEXT));
    let row = Bytes::copy_from_slice(row);
    cell_starts(&row).for_each(|start| drop(first_value(&column, &row[start..], &row)));
}
