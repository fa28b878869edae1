//! A CSV file's detected dialect, header and columns.

use feedline_core::Fault;
use feedline_format_core::records::index::UTF8_BOM;
use serde::{Deserialize, Serialize};

use super::rows::Dialect;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Table {
    pub dialect: Dialect,
    /// Each column's name, which may be empty.
    pub names: Vec<String>,
    /// The header's cells as they are written, if there is one.
    pub header: Option<Vec<String>>,
    /// Where the header starts, or else the data.
    pub start: u64,
    pub data_start: u64,
    /// The columns with numbers in the first rows.
    pub numeric_columns: Vec<usize>,
    /// Whether any of the first rows ends in an empty cell.
    pub has_empty_ends: bool,
    /// Whether a space follows each delimiter.
    pub pads: bool,
}

impl Table {
    /// Concatenated files repeat their header.
    pub fn is_header(&self, cells: &[&[u8]]) -> bool {
        let same = |(cell, name): (&&[u8], &String)| {
            cell.strip_prefix(UTF8_BOM).unwrap_or(cell) == name.as_bytes()
        };
        self.header.as_ref().is_some_and(|header| {
            header.len() > 1 && header.len() == cells.len() && cells.iter().zip(header).all(same)
        })
    }

    /// Empty cells beyond the last column are allowed.
    pub fn check_width(&self, cells: &[&[u8]]) -> Result<(), Fault> {
        let found = cells.len();
        let width = self.names.len();
        if found >= width && cells[width..].iter().all(|cell| cell.trim_ascii().is_empty()) {
            return Ok(());
        }
        Err(Fault::bad_data(format!("it has {found} cells, and the table has {width} columns")))
    }
}
