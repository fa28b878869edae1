//! The record of a delivered order: JSON Lines, written as batches are yielded.
//!
//! A header comes first. Each pass adds a line that says where it starts, and a line for each
//! batch.

mod read;
mod write;

use std::io;
use std::path::{Path, PathBuf};

use feedline_core::{Error, Fingerprint, Result};
use feedline_plan::{Backlog, Cursor, Last, Plan, State};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

pub use self::read::Replay;
pub use self::write::Recorder;

const FORMAT_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    feedline_record: u64,
    rank: u64,
    world_size: u64,
    batch_size: u64,
    last: Last,
    /// The state at the very start, which names the data and the order.
    start: State,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Line {
    Batch {
        epoch: u64,
        step: u64,
        indices: Vec<u64>,
        positions: Vec<u64>,
        /// The rows that are not valid.
        #[serde(rename = "stand_ins", default, skip_serializing_if = "Vec::is_empty")]
        replacements: Vec<usize>,
    },
    Pass {
        epoch: u64,
        max_slip: u64,
        from: Backlog,
    },
}

impl Header {
    fn new(plan: &Plan, fingerprint: Fingerprint) -> Self {
        let Plan { rank, world_size, batch_size, last, .. } = *plan;
        let start = State::new(plan, fingerprint, &Cursor::default(), 0);
        Self { feedline_record: FORMAT_VERSION, rank, world_size, batch_size, last, start }
    }

    /// Fails unless `line` is the header of a loader with this plan and data.
    fn check(line: &[u8], path: &Path, plan: &Plan, fingerprint: Fingerprint) -> Result<()> {
        let refused = |problem: &str| Error::State(format!("{} {problem}", path.display()));
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        let json = serde_json::from_slice::<Json>(line);
        let version = json.as_ref().ok().and_then(|json| json["feedline_record"].as_u64());
        if version.is_some_and(|version| version > FORMAT_VERSION) {
            return Err(refused("was recorded by a newer Feedline; upgrade to use it"));
        }
        let not_a_record =
            |error| refused(&format!("is not a Feedline record, by its first line: {error}"));
        let json = json.map_err(not_a_record)?;
        let header = Self::deserialize(&json).map_err(not_a_record)?;
        let ours = serde_json::json!(Self::new(plan, fingerprint));
        let settings = ["world_size", "rank", "batch_size", "last"];
        let setting = settings.into_iter().find(|&name| json[name] != ours[name]);
        let difference = header.start.difference_from(plan, fingerprint).or(setting.map(|name| {
            format!("it had {name} {}, and the loader has {}", json[name], ours[name])
        }));
        difference
            .map_or(Ok(()), |how| Err(refused(&format!("is the record of another run: {how}"))))
    }
}

/// Each rank has a file of its own.
fn path_of_rank(path: &Path, plan: &Plan) -> Result<PathBuf> {
    let own = match path.to_str().filter(|text| text.contains("{rank}")) {
        Some(text) => text.replace("{rank}", &plan.rank.to_string()).into(),
        None if plan.world_size > 1 => path.with_added_extension(format!("rank{}", plan.rank)),
        None => path.to_owned(),
    };
    std::path::absolute(&own).map_err(|error| file_error(&own, error))
}

fn file_error(path: &Path, error: io::Error) -> Error {
    let message = format!("cannot use the record {}: {error}", path.display());
    match error.kind() {
        io::ErrorKind::NotFound => Error::NotFound(message),
        _ => Error::Source(message),
    }
}
