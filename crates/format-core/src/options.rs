//! The options that a format's reader sees.

use std::path::PathBuf;

use feedline_core::{DType, Error, Fault, Progress, Result, Schema, Value};
use serde::Deserialize;

use crate::compression::Expansion;
use crate::condition::Condition;

/// The subset of `OpenOptions` that applies once the files and their format are chosen. The fields
/// are documented there.
#[derive(Clone, Default)]
pub struct ReadOptions {
    pub columns: Option<Vec<String>>,
    pub condition: Option<String>,
    pub skip_incomplete: bool,
    pub tolerates_damage: bool,
    pub max_expansion: Option<u64>,
    pub classes: Option<Vec<String>>,
    pub extensions: Option<Vec<String>>,
    pub labels: Option<PathBuf>,
    pub patterns: Option<Vec<(String, String)>>,
    pub masks: bool,
    pub align: Option<Align>,
    pub window: Option<u64>,
    pub dtype: Option<DType>,
    pub shift_labels: Option<bool>,
    pub split_at_last_dot: bool,
    pub encoding: Option<String>,
    pub csv: CsvOptions,
    pub progress: Progress,
}

impl ReadOptions {
    pub fn expansion(&self) -> Expansion {
        self.max_expansion.map_or(Expansion::DEFAULT, Expansion)
    }

    pub fn shifts_labels(&self) -> bool {
        self.shift_labels.unwrap_or(true)
    }

    pub fn condition(&self) -> Result<Condition> {
        self.condition.as_deref().map_or(Ok(Condition::default()), str::parse)
    }
}

/// Whether a CSV file's first row is a header, or else the names of its columns.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum CsvHeader {
    /// Whether the first row names the columns. If not, they are `"0"`, `"1"` and so on.
    Present(bool),
    /// The first row is data, and the columns have these names.
    Names(Vec<String>),
}

/// The dialect of a CSV file. Whatever is `None` is detected.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CsvOptions {
    /// The character between cells.
    pub delimiter: Option<String>,
    /// The character around cells that contain a delimiter or a line break. `""` disables quoting.
    pub quote: Option<String>,
    /// Whether the first row is a header, or else the names of the columns.
    pub header: Option<CsvHeader>,
    /// The number of lines to skip before the first row.
    pub skip_rows: Option<u64>,
    /// The decimal separator: `"."` or `","`.
    pub decimal: Option<String>,
    /// Columns, each with its type: `text`, `int64`, `float64` or `bool`.
    pub types: Option<Vec<(String, String)>>,
}

/// Adjusts a row's annotations, given the height and width of the image they were drawn on.
pub type Align = fn(&Schema, &mut [Value], [usize; 2]) -> Result<(), Fault>;

/// The encoding that `label` names, in Python's spelling or the web's.
pub fn encoding(label: &str) -> Result<&'static encoding_rs::Encoding> {
    let plain = label
        .to_ascii_lowercase()
        .replace("-sig", "")
        .replace("us-ascii", "ascii")
        .replace("ascii", "utf-8")
        .replace("mac_roman", "macintosh")
        .replace("cp936", "gbk")
        .replace("cp950", "big5")
        .replace("cp932", "sjis")
        .replace("cp949", "euc-kr");
    let spellings = [
        plain.clone(),
        plain.replace('_', "-"),
        plain.replace(['_', '-'], ""),
        plain.replace("-le", "le").replace("-be", "be"),
    ];
    let found = spellings
        .iter()
        .find_map(|label| encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()));
    found.ok_or_else(|| {
        Error::Argument(format!(
            "the encoding {label:?} is not supported; try \"utf-8\", \"cp1252\" or \"shift_jis\", \
             or convert the file with iconv"
        ))
    })
}

pub fn check_columns(columns: Option<&[String]>) -> Result<()> {
    let has_repeats = |names: &[String]| (1..names.len()).any(|i| names[..i].contains(&names[i]));
    match columns.filter(|names| names.is_empty() || has_repeats(names)) {
        Some(names) => Err(Error::Argument(format!(
            "columns must be one or more different names, not {names:?}"
        ))),
        None => Ok(()),
    }
}
