//! The outputs that go on by themselves: served metrics, and the files that the environment asks for.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use feedline_core::{Error, Result};

use super::files::{check_writable, write_report, write_trace};
use super::server::Server;
use crate::measure::Monitor;
use crate::{lock, machine};

const REPORT: &str = "FEEDLINE_REPORT";
const TRACE: &str = "FEEDLINE_TRACE";
const EXPLAIN: &str = "FEEDLINE_EXPLAIN";
const METRICS_PORT: &str = "FEEDLINE_METRICS_PORT";
const METRICS_HOST: &str = "FEEDLINE_METRICS_HOST";
/// A job that is killed leaves files that are at most so old.
const REFRESH: Duration = Duration::from_secs(60);

type Write = fn(&Monitor, &Path) -> Result<()>;

#[derive(Default)]
pub struct Outputs {
    /// Whoever writes them holds the lock, so that older figures never replace newer ones.
    files: Arc<Mutex<Vec<(PathBuf, Write)>>>,
    /// When they are next written, if there are any.
    due: Option<Instant>,
    explains: bool,
    server: Option<Arc<Server>>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn warn(monitor: &Monitor, error: &Error) {
    monitor.journal.open().warnings.push(format!("{error}; training goes on without it"));
}

/// Each rank has its own file, and so has each loader of a process after the first.
fn own_path(pattern: &str, monitor: &Monitor) -> PathBuf {
    let parts = [
        ("rank", monitor.options.rank, monitor.options.world_size > 1),
        ("loader", monitor.number, monitor.number > 0),
    ];
    let (mut text, mut marks) = (pattern.to_owned(), String::new());
    for (name, number, is_needed) in parts {
        let place = format!("{{{name}}}");
        if is_needed && !text.contains(&place) {
            marks += &format!(".{name}{number}");
        }
        text = text.replace(&place, &number.to_string());
    }
    if !text.ends_with('/') {
        let ending = Path::new(&text).extension().map_or(0, |ending| ending.len() + 1);
        let at = text.floor_char_boundary(text.len() - ending);
        text.insert_str(at, &marks);
    }
    // The program may change its working directory before the file is written.
    std::path::absolute(&text).unwrap_or(text.into())
}

fn serve(monitor: &Arc<Monitor>) -> Result<Option<Arc<Server>>> {
    let from_environment = |text: String| {
        text.trim().parse::<u16>().map_err(|_| {
            Error::Argument(format!(
                "cannot serve metrics: {METRICS_PORT} must be a port, but is {text:?}"
            ))
        })
    };
    let options = &monitor.options;
    let Some(port) = options
        .metrics_port
        .map(Ok)
        .or_else(|| variable(METRICS_PORT).map(from_environment))
        .transpose()?
    else {
        return Ok(None);
    };
    let host = options
        .metrics_host
        .clone()
        .or_else(|| variable(METRICS_HOST))
        .unwrap_or("127.0.0.1".into());
    let port = if port == 0 { 0 } else { usize::from(port).saturating_add(machine::local_rank()) };
    Server::join(&host, port, monitor).map(Some).map_err(|error| {
        let advice = (error.kind() == std::io::ErrorKind::AddrInUse)
            .then_some("; choose another port, or 0 for a free one");
        Error::Resources(format!(
            "cannot serve metrics on {host}:{port}: {error}{}",
            advice.unwrap_or_default()
        ))
    })
}

fn write_all(files: &mut Vec<(PathBuf, Write)>, monitor: &Monitor) {
    files.retain(|(path, write)| {
        write(monitor, path).inspect_err(|error| warn(monitor, error)).is_ok()
    });
}

impl Outputs {
    /// What cannot be done is warned of, and left out.
    pub fn start(monitor: &Arc<Monitor>) -> Self {
        let kinds: [(_, _, Write); 2] =
            [(REPORT, "report", write_report), (TRACE, "trace", write_trace)];
        let files: Vec<_> = (kinds.into_iter())
            .filter_map(|(name, what, write)| {
                let path = own_path(&variable(name)?, monitor);
                check_writable(what, &path)
                    .inspect_err(|error| warn(monitor, error))
                    .ok()
                    .map(|()| (path, write))
            })
            .collect();
        Self {
            due: (!files.is_empty()).then(|| Instant::now() + REFRESH),
            files: Arc::new(Mutex::new(files)),
            explains: variable(EXPLAIN)
                .is_some_and(|value| !["0", "false"].contains(&&*value.to_lowercase())),
            server: serve(monitor).inspect_err(|error| warn(monitor, error)).unwrap_or_default(),
        }
    }

    pub fn port(&self) -> Option<u16> {
        self.server.as_ref().map(|server| server.port)
    }

    /// Has the files written in the background, if that is due.
    pub fn refresh(&mut self, monitor: &Arc<Monitor>) {
        if self.due.is_some_and(|due| Instant::now() >= due) {
            self.due = Some(Instant::now() + REFRESH);
            let (files, monitor) = (self.files.clone(), monitor.clone());
            let _ = thread::Builder::new().name("feedline-report".into()).spawn(move || {
                if let Ok(mut files) = files.try_lock() {
                    write_all(&mut files, &monitor);
                }
            });
        }
    }

    /// A loader that gave no batch leaves nothing.
    pub fn finish(self, monitor: &Monitor) {
        self.server.iter().for_each(|server| server.leave(monitor));
        let mut files = std::mem::take(&mut *lock(&self.files));
        if (self.explains || !files.is_empty()) && monitor.journal.open().tally.batches > 0.0 {
            write_all(&mut files, monitor);
            if self.explains {
                let (number, rank) = (monitor.number, monitor.options.rank);
                let text =
                    format!("Feedline's loader {number} on rank {rank}:\n{}\n", monitor.explain());
                let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
            }
        }
    }
}
