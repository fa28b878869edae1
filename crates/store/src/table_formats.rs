//! Recognising table formats whose transaction log says which files are current.

/// A format that keeps replaced or uncommitted files beside the current ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableFormat {
    Delta,
    Iceberg,
    Hudi,
    Paimon,
    SparkSink,
}

/// A table's location and its format.
pub type LoggedTable = (String, TableFormat);

impl TableFormat {
    pub const ALL: [Self; 5] =
        [Self::Delta, Self::Iceberg, Self::Hudi, Self::Paimon, Self::SparkSink];

    /// The table's subfolder that holds the log.
    pub fn log_folder(self) -> &'static str {
        match self {
            Self::Delta => "_delta_log",
            Self::Iceberg => "metadata",
            Self::Hudi => ".hoodie",
            Self::Paimon => "snapshot",
            Self::SparkSink => "_spark_metadata",
        }
    }

    /// Whether a file of this name in that subfolder identifies the format.
    pub fn is_log_file(self, name: &str) -> bool {
        match self {
            Self::Iceberg => {
                let has_version = name.trim_start_matches('v').starts_with(char::is_numeric);
                has_version && name.trim_end_matches(".gz").ends_with(".metadata.json")
                    || name == "version-hint.text"
            }
            Self::Paimon => {
                name.strip_prefix("snapshot-").is_some_and(|id| id.parse::<u64>().is_ok())
            }
            Self::Delta | Self::Hudi | Self::SparkSink => true,
        }
    }

    /// The table's folder and its format, if the file at `path` belongs to a log.
    pub fn of_log_file(path: &str) -> Option<(&str, Self)> {
        let mut start = 0;
        for (end, _) in path.match_indices('/') {
            let is_log = |format: &Self| {
                format.log_folder() == &path[start..end] && format.is_log_file(&path[end + 1..])
            };
            if let Some(format) = Self::ALL.into_iter().find(is_log) {
                return Some((&path[..start], format));
            }
            start = end + 1;
        }
        None
    }
}
