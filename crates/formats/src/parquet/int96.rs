//! Parquet's INT96 timestamps, which Spark and Hive write.
//!
//! They are read as nanoseconds in an int64. The decoder wraps around silently outside the years
//! 1677 to 2262, and 9999-12-31 is a common placeholder for "never", so each chunk is checked.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{DataType, Schema, TimeUnit};
use feedline_core::Fault;
use feedline_store::Object;
use parquet::basic::Type;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{Int96, Int96Type};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::pages::Pages;
use crate::record_batches::damaged;

const BATCH_ROWS: usize = 8192;
const MAX_SECONDS: i64 = i64::MAX / 1_000_000_000;

/// Whether `chunk` is such a column. The file's Arrow `schema` may give it a coarser unit.
pub fn may_wrap(chunk: &ColumnChunkMetaData, schema: &Schema) -> bool {
    let root = || schema.field_with_name(chunk.column_path().parts().first()?).ok();
    chunk.column_type() == Type::INT96
        && root().is_none_or(|field| has_nanoseconds(field.data_type()))
}

fn has_nanoseconds(kind: &DataType) -> bool {
    match kind {
        DataType::Timestamp(unit, _) => *unit == TimeUnit::Nanosecond,
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => has_nanoseconds(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_nanoseconds(field.data_type())),
        DataType::Dictionary(_, values) => has_nanoseconds(values),
        _ => false,
    }
}

/// Fails if a timestamp of `chunk`, which is stored at `range`, is out of range.
pub fn check_range(
    object: &Arc<Object>,
    chunk: &ColumnChunkMetaData,
    range: Range<u64>,
    rows: u64,
) -> Result<(), Fault> {
    let pages = Arc::new(Pages::new(object.clone(), vec![range]));
    let failed = |error| pages.take_failure().unwrap_or_else(|| damaged(error));
    let page_reader =
        SerializedPageReader::new(pages.clone(), chunk, rows as usize, None).map_err(failed)?;
    let mut reader =
        ColumnReaderImpl::<Int96Type>::new(chunk.column_descr_ptr(), Box::new(page_reader));
    loop {
        let mut values = Vec::<Int96>::new();
        let (_, _, levels) = reader
            .read_records(BATCH_ROWS, Some(&mut Vec::new()), Some(&mut Vec::new()), &mut values)
            .map_err(failed)?;
        if values.iter().any(|time| !(-MAX_SECONDS..MAX_SECONDS).contains(&time.to_seconds())) {
            return Err(Fault::fatal(format!(
                "its INT96 column {} has a timestamp outside the years 1677 to 2262, which \
                 nanoseconds cannot hold; leave it out with columns=[...], or write it as \
                 TIMESTAMP_MICROS",
                chunk.column_path()
            )));
        }
        if levels == 0 {
            return Ok(());
        }
    }
}
