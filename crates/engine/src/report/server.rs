//! A small HTTP server for metrics and the health check. A process's loaders share one for each port.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use feedline_core::PerProcess;
use feedline_core::units::{format_seconds, parse_duration};

use super::metrics;
use crate::lock;
use crate::measure::Monitor;

const MOST_CONNECTIONS: usize = 16;
const LONGEST_REQUEST: u64 = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(5);
/// A loop that has waited so long for one batch is not healthy.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// Where shutting a listener down does not wake its thread, that looks so often whether to end.
const LOOK_MILLISECONDS: i32 = 1000;

type Members = Mutex<Vec<Weak<Monitor>>>;

static SERVERS: PerProcess<Mutex<Vec<Weak<Server>>>> = PerProcess::new();

pub struct Server {
    /// What was asked for.
    address: (String, usize),
    pub port: u16,
    listener: Arc<TcpListener>,
    members: Arc<Members>,
}

impl Server {
    /// The server at that address, which then shows `monitor` too.
    pub fn join(host: &str, port: usize, monitor: &Arc<Monitor>) -> io::Result<Arc<Self>> {
        let mut servers = lock(SERVERS.get());
        servers.retain(|server| server.strong_count() > 0);
        let is_it = |server: &Arc<Self>| {
            server.address.0 == host && [server.address.1, server.port.into()].contains(&port)
        };
        let server = match servers.iter().filter_map(Weak::upgrade).find(is_it) {
            Some(server) => server,
            None => {
                Self::start(host, port).inspect(|server| servers.push(Arc::downgrade(server)))?
            }
        };
        lock(&server.members).push(Arc::downgrade(monitor));
        Ok(server)
    }

    pub fn leave(&self, monitor: &Monitor) {
        lock(&self.members).retain(|member| !std::ptr::eq(member.as_ptr(), monitor));
    }

    fn start(host: &str, port: usize) -> io::Result<Arc<Self>> {
        let number = u16::try_from(port).map_err(|_| io::Error::other("there is no such port"))?;
        let listener = Arc::new(TcpListener::bind((host.trim_matches(['[', ']']), number))?);
        listener.set_nonblocking(true)?;
        let members = Arc::<Members>::default();
        let (own, shown) = (listener.clone(), Arc::downgrade(&members));
        thread::Builder::new()
            .name("feedline-metrics".into())
            .spawn(move || accept(&own, &shown))?;
        Ok(Arc::new(Self {
            address: (host.into(), port),
            port: listener.local_addr()?.port(),
            listener,
            members,
        }))
    }
}

impl Drop for Server {
    /// Closing would not free the port, since forked workers have the socket too.
    fn drop(&mut self) {
        // SAFETY: the descriptor is open, and the call takes no memory.
        unsafe { libc::shutdown(self.listener.as_raw_fd(), libc::SHUT_RDWR) };
    }
}

fn accept(listener: &TcpListener, members: &Weak<Members>) {
    let connections = Arc::new(());
    while members.strong_count() > 0 {
        let mut wanted =
            libc::pollfd { fd: listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the call only writes to `wanted`.
        unsafe { libc::poll(&raw mut wanted, 1, LOOK_MILLISECONDS) };
        match listener.accept() {
            Ok((stream, _)) if Arc::strong_count(&connections) <= MOST_CONNECTIONS => {
                let (members, counted) = (members.clone(), connections.clone());
                let serve = move || drop((answer(&stream, &members), counted));
                let _ = thread::Builder::new().name("feedline-metrics".into()).spawn(serve);
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // With no descriptor to spare, the connection stays ready to be accepted.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(100))
            }
            _ => {}
        }
    }
}

fn answer(mut stream: &TcpStream, members: &Weak<Members>) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let monitors = || {
        let all = members.upgrade().map_or(Vec::new(), |members| lock(&members).clone());
        all.iter().filter_map(Weak::upgrade).collect()
    };
    stream.write_all(response(stream, monitors)?.as_bytes())
}

/// The answer to the HTTP request in `stream`. The `monitors` are held only once that has come.
pub fn response(
    stream: impl Read,
    monitors: impl FnOnce() -> Vec<Arc<Monitor>>,
) -> io::Result<String> {
    let mut lines = BufReader::new(stream.take(LONGEST_REQUEST)).split(b'\n');
    let request = String::from_utf8_lossy(&lines.next().unwrap_or(Ok(Vec::new()))?).into_owned();
    // Closing with headers unread would reset the connection.
    while lines.next().transpose()?.is_some_and(|line| !line.trim_ascii().is_empty()) {}
    let mut words = request.split_whitespace();
    let (method, target) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let monitors = monitors();
    let (status, body) = match (method, path) {
        ("GET" | "HEAD", "/metrics") => ("200 OK", metrics::render(&monitors)),
        ("GET" | "HEAD", "/healthz") => health(&monitors, query),
        ("GET" | "HEAD", _) => ("404 Not Found", "there are /metrics and /healthz\n".into()),
        _ => ("405 Method Not Allowed", "only GET and HEAD are served\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    Ok(head + if method == "HEAD" { "" } else { &body })
}

fn health(monitors: &[Arc<Monitor>], query: &str) -> (&'static str, String) {
    let given = query.split('&').find_map(|pair| pair.strip_prefix("max_wait="));
    let longest = match given.map_or(Ok(LONGEST_WAIT), parse_duration) {
        Ok(longest) => longest,
        Err(error) => return ("400 Bad Request", format!("max_wait: {error}\n")),
    };
    let trouble = |monitor: &Arc<Monitor>| {
        let book = monitor.journal.open();
        let waited =
            book.waiting_since.map(|since| since.elapsed()).filter(|&waited| waited > longest);
        let waited = waited.map(|time| {
            format!("the loop has waited {} for a batch", format_seconds(time.as_secs_f64()))
        });
        Some(format!("loader {}: {}\n", monitor.number, book.failure.clone().or(waited)?))
    };
    match monitors.iter().filter_map(trouble).collect::<String>() {
        troubles if troubles.is_empty() => ("200 OK", "ok\n".into()),
        troubles => ("503 Service Unavailable", troubles),
    }
}
