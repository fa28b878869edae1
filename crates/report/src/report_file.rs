//! A loader's report as a file: JSON, or an HTML page with the same JSON embedded in it.

use std::path::Path;

use feedline_core::Result;
use serde_json::json;

use crate::measurements::Measurements;
use crate::{files, page};

/// The version of the report's JSON. Within a version, keys may be added but never changed.
pub const FORMAT_VERSION: u64 = 1;
const JSON_START: &str = "<script type=\"application/json\" id=\"measurements\">";

/// Extracts the JSON from an HTML report. Any other `text` is returned unchanged.
pub fn embedded_json(text: &str) -> &str {
    let within = || {
        Some(text.strip_prefix("<!DOCTYPE")?.split_once(JSON_START)?.1.split_once("</script>")?.0)
    };
    within().unwrap_or(text)
}

pub fn write(loader: &Measurements, path: &Path) -> Result<()> {
    let stats = loader.stats();
    let report = json!({
        "feedline_report": FORMAT_VERSION,
        "rank": loader.rank,
        "world_size": loader.world_size,
        "loader": loader.number,
        "host": feedline_sys::host::host_name(),
        "stats": stats,
    });
    let text = if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
        format!("{report:#}\n")
    } else {
        // Escape `<`, so that no sample key can close the script element.
        let report = report.to_string().replace('<', "\\u003c");
        format!("{}{JSON_START}{report}</script>\n", page::render(loader, &stats))
    };
    files::write("report", path, &text)
}
