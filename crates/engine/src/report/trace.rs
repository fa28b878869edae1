//! The latest spans in the Trace Event format, which Perfetto and Chrome open.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use crate::cluster::FIRST_LANE;
use crate::measure::{Activity, Monitor};

/// The loop's track. A worker's is its lane plus one more.
const LOOP: u32 = 1;

pub fn render(monitor: &Monitor) -> String {
    let book = monitor.journal.open();
    let (spans, stages) = (book.spans.0.clone(), book.stages.clone());
    drop(book);
    let (engine, rank) = (monitor.engine(), monitor.options.rank);
    let key = |index: u64| engine.as_ref()?.dataset().key_at_hand(index);
    let public =
        |index| engine.as_ref().map_or(index, |engine| engine.dataset().public_index(index));
    let pid = rank + 1;
    let name = |what: &str, tid: u32, name: String| json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}});
    let mut lines = vec![name("process_name", LOOP, format!("Feedline, rank {rank}")).to_string()];
    let mut tracks = BTreeSet::new();
    for span in spans {
        let [ts, dur] = [span.start, span.end.saturating_sub(span.start)]
            .map(|nanoseconds| nanoseconds as f64 / 1e3);
        let worker = span.lane + LOOP + 1;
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
                lines.push(
                    json!({"ph": "C", "name": "ready", "pid": pid, "ts": ts + dur, "args": args})
                        .to_string(),
                );
                ("wait", "loop", LOOP, json!({"batch": batch}))
            }
        };
        tracks.insert(tid);
        let event = json!({"ph": "X", "name": name, "cat": cat, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args});
        lines.push(event.to_string());
    }
    lines.extend(tracks.into_iter().map(|tid| {
        let title = match tid - LOOP {
            0 => "your loop".into(),
            1 => "your thread, as a worker".into(),
            lane if lane > FIRST_LANE => format!("actor {}", lane - 1 - FIRST_LANE),
            lane => format!("worker {}", lane - 1),
        };
        name("thread_name", tid, title).to_string()
    }));
    format!("{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{}\n]}}\n", lines.join(",\n"))
}
