//! Writes recent spans in the Trace Event format, which Perfetto and Chrome can open.

use std::collections::BTreeSet;
use std::path::Path;

use feedline_core::Result;
use feedline_telemetry::{Activity, FIRST_ACTOR_TRACK};
use serde_json::{Value as Json, json};

use crate::files::{self, TRACE_START};
use crate::measurements::Measurements;

/// The thread id of the training loop. The worker on track `n` has the id `n + LOOP + 1`.
const LOOP: u32 = 1;

pub fn write(loader: &Measurements, path: &Path) -> Result<()> {
    let metrics = loader.recorder.open();
    let spans = metrics.spans.0.clone();
    let stages = metrics.stages.clone();
    drop(metrics);
    let engine = loader.engine();
    let rank = loader.rank;
    let key = |index: u64| engine.as_ref()?.key(index);
    let public = |index| engine.as_ref().map_or(index, |engine| engine.public_index(index));
    let pid = rank + 1;
    let name = |what: &str, tid: u32, name: String| json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}});
    let mut lines = vec![name("process_name", LOOP, format!("Feedline, rank {rank}")).to_string()];
    let mut tracks = BTreeSet::new();
    for span in spans {
        let [ts, dur] = [span.start, span.end.saturating_sub(span.start)]
            .map(|nanoseconds| nanoseconds as f64 / 1e3);
        let worker = span.track + LOOP + 1;
        let (name, cat, tid, args): (&str, _, _, Json) = match span.activity {
            Activity::Task { rows: 0, .. } => ("copy", "task", worker, json!({})),
            Activity::Task { rows: 1, index } => {
                ("sample", "task", worker, json!({"index": public(index), "key": key(index)}))
            }
            Activity::Task { rows, index } => {
                ("chunk", "task", worker, json!({"samples": rows, "first_index": public(index)}))
            }
            Activity::Stage(number) => (
                stages.get(number as usize).map_or("", |stage| &stage.name),
                "stage",
                worker,
                json!({}),
            ),
            Activity::Step => ("step", "loop", LOOP, json!({})),
            Activity::Transfer => ("transfer", "loop", LOOP, json!({})),
            Activity::Wait { ready, batch } => {
                let args = json!({"batches": ready});
                let event =
                    json!({"ph": "C", "name": "ready", "pid": pid, "ts": ts + dur, "args": args});
                lines.push(event.to_string());
                ("wait", "loop", LOOP, json!({"batch": batch}))
            }
        };
        tracks.insert(tid);
        let event = json!({"ph": "X", "name": name, "cat": cat, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args});
        lines.push(event.to_string());
    }
    lines.extend(tracks.into_iter().map(|tid| {
        let title = match tid - LOOP {
            0 => "training loop".into(),
            1 => "training thread, as a worker".into(),
            track if track > FIRST_ACTOR_TRACK => {
                format!("actor {}", track - 1 - FIRST_ACTOR_TRACK)
            }
            track => format!("worker {}", track - 1),
        };
        name("thread_name", tid, title).to_string()
    }));
    files::write("trace", path, &format!("{TRACE_START}{}\n]}}\n", lines.join(",\n")))
}
