//! The HTTP server for `/metrics` and `/healthz`. The loaders of a process share one per port.
//!
//! `httparse` parses the requests, but the socket handling is ours. It must bound slow and huge
//! requests, which `tiny_http` does not. It must also free the port while forked workers still
//! have the socket, and answer 405 to anything but GET and HEAD, where `hyper` answers 400 to a
//! malformed request.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use feedline_core::lock;
use feedline_core::units::{format_seconds, parse_duration};
use feedline_sys::PerProcess;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, shutdown};

use crate::measurements::Measurements;
use crate::metrics;

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: u64 = 16 << 10;
const MAX_HEADERS: usize = 128;
const IO_TIMEOUT: Duration = Duration::from_secs(5);
/// By default, a loader is unhealthy once the training loop has waited this long for one batch.
const MAX_WAIT: Duration = Duration::from_secs(300);
/// On some systems, shutting a listener down does not wake its thread, so that thread also polls.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

type Members = Mutex<Vec<Weak<Measurements>>>;

static SERVERS: PerProcess<Mutex<Vec<Weak<Server>>>> = PerProcess::new();

pub struct Server {
    /// The requested host and port. A port of 0 differs from the bound `port`.
    address: (String, usize),
    pub port: u16,
    listener: Arc<TcpListener>,
    members: Arc<Members>,
}

impl Server {
    /// Adds `loader` to the server at this address, which is started if necessary.
    pub fn join(host: &str, port: usize, loader: &Arc<Measurements>) -> io::Result<Arc<Self>> {
        let mut servers = lock(SERVERS.get());
        servers.retain(|server| server.strong_count() > 0);
        let matches = |server: &Arc<Self>| {
            server.address.0 == host && [server.address.1, server.port.into()].contains(&port)
        };
        let server = match servers.iter().filter_map(Weak::upgrade).find(matches) {
            Some(server) => server,
            None => {
                Self::start(host, port).inspect(|server| servers.push(Arc::downgrade(server)))?
            }
        };
        lock(&server.members).push(Arc::downgrade(loader));
        Ok(server)
    }

    pub fn leave(&self, loader: &Measurements) {
        lock(&self.members).retain(|member| !std::ptr::eq(member.as_ptr(), loader));
    }

    fn start(host: &str, port: usize) -> io::Result<Arc<Self>> {
        let number = u16::try_from(port).map_err(|_| io::Error::other("there is no such port"))?;
        let listener = Arc::new(TcpListener::bind((host.trim_matches(['[', ']']), number))?);
        listener.set_nonblocking(true)?;
        let members = Arc::<Members>::default();
        let socket = listener.clone();
        let served = Arc::downgrade(&members);
        thread::Builder::new()
            .name("feedline-metrics".into())
            .spawn(move || accept(&socket, &served))?;
        Ok(Arc::new(Self {
            address: (host.into(), port),
            port: listener.local_addr()?.port(),
            listener,
            members,
        }))
    }
}

impl Drop for Server {
    /// Closing the socket would not free the port, because forked workers have inherited it.
    fn drop(&mut self) {
        let _ = shutdown(&self.listener, Shutdown::Both);
    }
}

fn accept(listener: &TcpListener, members: &Weak<Members>) {
    let connections = Arc::new(());
    while members.strong_count() > 0 {
        let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&POLL_INTERVAL));
        match listener.accept() {
            Ok((stream, _)) if Arc::strong_count(&connections) <= MAX_CONNECTIONS => {
                let members = members.clone();
                let permit = connections.clone();
                let serve = move || {
                    let _permit = permit;
                    let _ = answer(&stream, &members);
                };
                let _ = thread::Builder::new().name("feedline-metrics".into()).spawn(serve);
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // Out of file descriptors, the connection stays pending. Sleep to avoid spinning.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(100))
            }
            _ => {}
        }
    }
}

fn answer(mut stream: &TcpStream, members: &Weak<Members>) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(IO_TIMEOUT))?;
    stream.set_write_timeout(Some(IO_TIMEOUT))?;
    let loaders = || {
        let all = members.upgrade().map_or(Vec::new(), |members| lock(&members).clone());
        all.iter().filter_map(Weak::upgrade).collect()
    };
    stream.write_all(response(stream, loaders)?.as_bytes())
}

/// Reads an HTTP request from `stream`, and returns the response. `loaders` is called only once
/// the request has arrived, so that a slow client keeps no loader alive.
pub fn response(
    stream: impl Read,
    loaders: impl FnOnce() -> Vec<Arc<Measurements>>,
) -> io::Result<String> {
    let mut reader = BufReader::new(stream.take(MAX_REQUEST_BYTES));
    let mut head = Vec::new();
    // Read up to the blank line. Closing with unread headers would reset the connection.
    while reader.read_until(b'\n', &mut head)? > "\r\n".len() {}
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    // Only the request line matters. If that is malformed, the method or the path stays unset.
    let _ = request.parse(&head);
    let method = request.method.unwrap_or("");
    let target = request.path.unwrap_or("");
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let loaders = loaders();
    let (status, body) = match (method, path) {
        ("GET" | "HEAD", "/metrics") => ("200 OK", metrics::render(&loaders)),
        ("GET" | "HEAD", "/healthz") => health(&loaders, query),
        ("GET" | "HEAD", _) => {
            ("404 Not Found", "the endpoints are /metrics and /healthz\n".into())
        }
        _ => ("405 Method Not Allowed", "only GET and HEAD are served\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    Ok(head + if method == "HEAD" { "" } else { &body })
}

fn health(loaders: &[Arc<Measurements>], query: &str) -> (&'static str, String) {
    let given = query.split('&').find_map(|pair| pair.strip_prefix("max_wait="));
    let max_wait = match given.map_or(Ok(MAX_WAIT), parse_duration) {
        Ok(max_wait) => max_wait,
        Err(error) => return ("400 Bad Request", format!("max_wait: {error}\n")),
    };
    let problem = |loader: &Arc<Measurements>| {
        let metrics = loader.recorder.open();
        let waited =
            metrics.waiting_since.map(|since| since.elapsed()).filter(|&waited| waited > max_wait);
        let waited = waited.map(|time| format_seconds(time.as_secs_f64()));
        let waited = waited.map(|time| format!("the training loop has waited {time} for a batch"));
        Some(format!("loader {}: {}\n", loader.number, metrics.failure.clone().or(waited)?))
    };
    match loaders.iter().filter_map(problem).collect::<String>() {
        problems if problems.is_empty() => ("200 OK", "ok\n".into()),
        problems => ("503 Service Unavailable", problems),
    }
}
