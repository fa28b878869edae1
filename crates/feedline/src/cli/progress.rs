//! Showing progress. Nothing is drawn unless standard error is a terminal.

use std::fmt;
use std::io::{self, IsTerminal};
use std::time::Duration;

use feedline_core::units::{format_bytes, printable};
use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use crate::{Progress, ProgressStage};

fn drawing(text: impl Fn() -> String + Clone + Send + Sync + 'static) -> ProgressBar {
    if !io::stderr().is_terminal() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{spinner} {text}").expect("the template is valid");
    let write = move |_: &ProgressState, to: &mut dyn fmt::Write| {
        let _ = to.write_str(&printable(&text()));
    };
    let spinner = ProgressBar::new_spinner().with_style(style.with_key("text", write));
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// It draws `text`, with what `count` gives in the place of `{count}`.
pub(super) fn spinner(text: &str, progress: Progress, count: fn(&Progress) -> u64) -> ProgressBar {
    let text = text.to_owned();
    drawing(move || text.replace("{count}", &count(&progress).to_string()))
}

/// Draws the stages of `job` while it runs.
pub fn shown<T>(progress: &Progress, job: impl FnOnce() -> T) -> T {
    let progress = progress.clone();
    let spinner = drawing(move || match progress.stage() {
        Some(ProgressStage { name, unit: "bytes", done, total, .. }) => {
            format!("{name}: {} of {}", format_bytes(done), format_bytes(total))
        }
        Some(ProgressStage { name, unit, done, total, .. }) => {
            format!("{name}: {done} of {total} {unit}")
        }
        None => "starting".into(),
    });
    let result = job();
    spinner.finish_and_clear();
    result
}
