//! Showing progress. Nothing is drawn unless standard error is a terminal.

use std::fmt;
use std::io::{self, IsTerminal};
use std::time::Duration;

use feedline_core::units::{format_bytes, printable};
use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use crate::{Progress, ProgressStage};

/// Runs `job`, and meanwhile draws what `text` returns.
pub(super) fn with_spinner<T>(
    text: impl Fn() -> String + Clone + Send + Sync + 'static,
    job: impl FnOnce() -> T,
) -> T {
    if !io::stderr().is_terminal() {
        return job();
    }
    let style = ProgressStyle::with_template("{spinner} {text}").expect("the template is valid");
    let write = move |_: &ProgressState, to: &mut dyn fmt::Write| {
        let _ = to.write_str(&printable(&text()));
    };
    let spinner = ProgressBar::new_spinner().with_style(style.with_key("text", write));
    spinner.enable_steady_tick(Duration::from_millis(100));
    let result = job();
    spinner.finish_and_clear();
    result
}

/// Runs `scan`, and draws how many of the `total` samples it has counted.
pub(super) fn counting<T>(verb: &'static str, total: u64, scan: impl FnOnce(&Progress) -> T) -> T {
    let progress = Progress::default();
    let counter = progress.clone();
    let text = move || format!("{verb}: {} of {total} samples", counter.samples());
    with_spinner(text, || scan(&progress))
}

/// Draws the stages of `job` while it runs.
pub fn shown<T>(progress: &Progress, job: impl FnOnce() -> T) -> T {
    let progress = progress.clone();
    let text = move || match progress.stage() {
        Some(ProgressStage { name, unit: "bytes", done, total, .. }) => {
            format!("{name}: {} of {}", format_bytes(done), format_bytes(total))
        }
        Some(ProgressStage { name, unit, done, total, .. }) => {
            format!("{name}: {done} of {total} {unit}")
        }
        None => "starting".into(),
    };
    with_spinner(text, job)
}
