//! From an opened source to the dataset of its wanted rows.

use feedline_io::Part;
use feedline_io::packed::Scalar;

use crate::{Dataset, Progress, Result};

pub fn dataset(Part { source, mut rows, test }: Part, progress: &Progress) -> Result<Dataset> {
    if let Some((narrow, condition)) = test {
        let narrow = Dataset::from_source(narrow)?;
        let narrow = rows.iter().try_fold(narrow, |all, rows| all.select(rows.iter().copied()))?;
        let matching = narrow.scanner().scan(progress, |index| {
            let sample = narrow.sample(index, 0, 0)?;
            let value = |field: &str| sample.get(field).and_then(Scalar::of).unwrap_or_default();
            Ok(condition.0.iter().all(|each| each.matches(&value(&each.field))).then_some(()))
        })?;
        let row = |(index, ()): (u64, ())| rows.as_ref().map_or(index, |rows| rows[index as usize]);
        rows = Some(matching.into_iter().map(row).collect());
    }
    let whole = Dataset::from_source(source)?;
    match rows.filter(|rows| (rows.len() as u64) < whole.len()) {
        Some(rows) => whole.select(rows),
        None => Ok(whole),
    }
}
