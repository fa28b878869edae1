//! A loader's background outputs: the metrics server, and files requested by environment variables.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use feedline_core::{Error, Result, lock, machine};

use crate::files::check_writable;
use crate::measurements::Measurements;
use crate::server::Server;
use crate::{explain, report_file, trace};

const REPORT: &str = "FEEDLINE_REPORT";
const TRACE: &str = "FEEDLINE_TRACE";
const EXPLAIN: &str = "FEEDLINE_EXPLAIN";
const METRICS_PORT: &str = "FEEDLINE_METRICS_PORT";
const METRICS_HOST: &str = "FEEDLINE_METRICS_HOST";
/// How often the files are rewritten, so that a killed job leaves recent ones.
const REFRESH: Duration = Duration::from_secs(60);

type Write = fn(&Measurements, &Path) -> Result<()>;

#[derive(Default)]
pub struct Outputs {
    /// The lock is held while writing, so that older statistics never replace newer ones.
    files: Arc<Mutex<Vec<(PathBuf, Write)>>>,
    /// When to write the files next, if there are any.
    due: Option<Instant>,
    explains: bool,
    server: Option<Arc<Server>>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn warn(loader: &Measurements, error: &Error) {
    loader.recorder.open().warnings.push(format!("{error}; training goes on without it"));
}

/// Expands `pattern` so that each rank, and each loader after a process's first, has its own file.
fn expand_path(pattern: &str, loader: &Measurements) -> PathBuf {
    let parts = [
        ("rank", loader.rank, loader.world_size > 1),
        ("loader", loader.number, loader.number > 0),
    ];
    let mut text = pattern.to_owned();
    let mut suffixes = String::new();
    for (name, number, is_needed) in parts {
        let placeholder = format!("{{{name}}}");
        if is_needed && !text.contains(&placeholder) {
            suffixes += &format!(".{name}{number}");
        }
        text = text.replace(&placeholder, &number.to_string());
    }
    if !text.ends_with('/') {
        let extension = Path::new(&text).extension().map_or(0, |extension| extension.len() + 1);
        let at = text.floor_char_boundary(text.len() - extension);
        text.insert_str(at, &suffixes);
    }
    // The program may change its working directory before the file is written.
    std::path::absolute(&text).unwrap_or(text.into())
}

fn serve(
    loader: &Arc<Measurements>,
    host: Option<String>,
    port: Option<u16>,
) -> Result<Option<Arc<Server>>> {
    let invalid = |text: &str| {
        format!("cannot serve metrics: {METRICS_PORT} must be a port, but is {text:?}")
    };
    let from_environment =
        |text: String| text.trim().parse::<u16>().map_err(|_| Error::Argument(invalid(&text)));
    let port = port.map(Ok).or_else(|| variable(METRICS_PORT).map(from_environment));
    let Some(port) = port.transpose()? else { return Ok(None) };
    let host = host.or_else(|| variable(METRICS_HOST)).unwrap_or("127.0.0.1".into());
    let port = if port == 0 { 0 } else { usize::from(port).saturating_add(machine::local_rank()) };
    Server::join(&host, port, loader).map(Some).map_err(|error| {
        let advice = (error.kind() == std::io::ErrorKind::AddrInUse)
            .then_some("; choose another port, or 0 for a free one");
        Error::Resources(format!(
            "cannot serve metrics on {host}:{port}: {error}{}",
            advice.unwrap_or_default()
        ))
    })
}

fn write_all(files: &mut Vec<(PathBuf, Write)>, loader: &Measurements) {
    files.retain(|(path, write)| {
        write(loader, path).inspect_err(|error| warn(loader, error)).is_ok()
    });
}

impl Outputs {
    /// Starts every requested output. One that fails is skipped with a warning.
    pub fn start(loader: &Arc<Measurements>, host: Option<String>, port: Option<u16>) -> Self {
        let kinds: [(_, _, Write); 2] =
            [(REPORT, "report", report_file::write), (TRACE, "trace", trace::write)];
        let files: Vec<_> = (kinds.into_iter())
            .filter_map(|(name, what, write)| {
                let path = expand_path(&variable(name)?, loader);
                let checked = check_writable(what, &path).inspect_err(|error| warn(loader, error));
                checked.is_ok().then_some((path, write))
            })
            .collect();
        Self {
            due: (!files.is_empty()).then(|| Instant::now() + REFRESH),
            files: Arc::new(Mutex::new(files)),
            explains: variable(EXPLAIN)
                .is_some_and(|value| !["0", "false"].contains(&&*value.to_lowercase())),
            server: serve(loader, host, port)
                .inspect_err(|error| warn(loader, error))
                .unwrap_or_default(),
        }
    }

    pub fn port(&self) -> Option<u16> {
        self.server.as_ref().map(|server| server.port)
    }

    /// Rewrites the files on a background thread, if they are due.
    pub fn refresh(&mut self, loader: &Arc<Measurements>) {
        if self.due.is_some_and(|due| Instant::now() >= due) {
            self.due = Some(Instant::now() + REFRESH);
            let files = self.files.clone();
            let loader = loader.clone();
            let _ = thread::Builder::new().name("feedline-report".into()).spawn(move || {
                if let Ok(mut files) = files.try_lock() {
                    write_all(&mut files, &loader);
                }
            });
        }
    }

    /// Leaves the server and writes the final outputs. A loader that yielded no batch writes
    /// nothing.
    pub fn finish(self, loader: &Measurements) {
        self.server.iter().for_each(|server| server.leave(loader));
        let mut files = std::mem::take(&mut *lock(&self.files));
        if (self.explains || !files.is_empty()) && loader.recorder.open().counters.batches > 0.0 {
            write_all(&mut files, loader);
            if self.explains {
                let Measurements { number, rank, .. } = loader;
                let findings = explain::table(explain::findings(&loader.stats()));
                let text = format!("Feedline's loader {number} on rank {rank}:\n{findings}\n");
                let _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
            }
        }
    }
}
