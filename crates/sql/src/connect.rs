//! Connections to PostgreSQL, all of which see one snapshot.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use feedline_core::{Error, Fault, Progress, Result, lock, redact_url};
use feedline_store::network::block_on;
use feedline_store::{Counters, Stores, root_cause};
use feedline_sys::PerProcess;
use futures_util::{TryStreamExt, future};
use tokio::sync::Semaphore;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(250);
const CANCEL_POLL: Duration = Duration::from_millis(200);
/// The length of a binary COPY's header.
const COPY_HEADER: usize = 19;
const BEGIN: &str =
    "SET idle_in_transaction_session_timeout = 0; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";

pub struct Database {
    /// The URL without any secret.
    pub place: String,
    config: Config,
    tls: MakeRustlsConnect,
    connections: usize,
    retry_timeout: Duration,
    counters: Arc<Counters>,
}

/// A snapshot of the database, which lasts as long as the connection that exported it.
pub struct Snapshot {
    database: Arc<Database>,
    pub id: String,
    exporter: PerProcess<Option<Client>>,
    idle: PerProcess<Mutex<Vec<Client>>>,
    /// A permit for each connection that may be in use.
    permits: PerProcess<Semaphore>,
}

enum QueryError {
    /// The connection failed, and not the query.
    Transient(Fault),
    Permanent(Fault),
}

impl From<tokio_postgres::Error> for QueryError {
    fn from(error: tokio_postgres::Error) -> Self {
        let is_lost = |code: &SqlState| {
            ["08", "53", "57P"].iter().any(|class| code.code().starts_with(class))
        };
        let classify =
            if error.code().is_none_or(is_lost) { Self::Transient } else { Self::Permanent };
        classify(fault(error))
    }
}

impl QueryError {
    fn into_fault(self) -> Fault {
        let (Self::Transient(fault) | Self::Permanent(fault)) = self;
        fault
    }
}

/// `text` as an SQL string literal.
pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

fn fault(error: tokio_postgres::Error) -> Fault {
    let message = error.as_db_error().map(|error| format!("the server said: {}", error.message()));
    Fault::fatal(message.unwrap_or_else(|| root_cause(&error)))
}

/// Classifies a failure to connect and import a snapshot.
fn reconnect_failure(error: tokio_postgres::Error) -> QueryError {
    // PostgreSQL's code for a snapshot that is gone depends on its version.
    const SNAPSHOT_IS_GONE: [SqlState; 3] = [
        SqlState::UNDEFINED_OBJECT,
        SqlState::INVALID_PARAMETER_VALUE,
        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
    ];
    match error.code() {
        Some(code) if SNAPSHOT_IS_GONE.contains(code) => QueryError::Permanent(Fault::fatal(
            "the snapshot was lost with the connection that held it; open the dataset again",
        )),
        _ => error.into(),
    }
}

impl Database {
    pub fn new(url: &str, connections: usize, stores: &Stores) -> Result<Self> {
        let form = "the URL must be like postgresql://user:password@host/database";
        let unusable = |problem: &str| Error::Argument(format!("{form}, but {problem}"));
        // SQLAlchemy adds its driver to the scheme.
        let parts = url.split_once("://").filter(|(scheme, _)| scheme.starts_with("postgres"));
        let (_, rest) = parts.ok_or_else(|| unusable("has another scheme"))?;
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        let (tls_settings, others): (Vec<_>, Vec<_>) =
            pairs.partition(|pair| tls::is_setting(pair));
        let url = format!("postgresql://{address}?{}", others.join("&"));
        let mut config: Config = url.parse().map_err(|error| unusable(&root_cause(&error)))?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            config.host(env::var("PGHOST").unwrap_or_else(|_| "localhost".into()));
        }
        if let (None, Ok(user)) = (config.get_user(), env::var("PGUSER")) {
            config.user(user);
        }
        if let (None, Ok(password)) = (config.get_password(), env::var("PGPASSWORD")) {
            config.password(password);
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(CONNECT_TIMEOUT);
        }
        // Without keepalives, a server that vanishes would block reads for hours.
        config.keepalives_idle(Duration::from_secs(30));
        config.keepalives_interval(Duration::from_secs(10));
        if config.get_application_name().is_none() {
            config.application_name("feedline");
        }
        let tls = tls::configure(&tls_settings, &mut config)?;
        let host = address.rsplit('@').next().unwrap_or_default();
        let place = redact_url(&format!("postgresql://{host}"));
        let retry_timeout = stores.options.retry_timeout()?;
        let counters = stores.counters.clone();
        Ok(Self { place, config, tls, connections, retry_timeout, counters })
    }

    /// A connection in a transaction that sees the snapshot `id`, or else the current data.
    fn connect(&self, id: Option<&str>) -> Result<Client, tokio_postgres::Error> {
        block_on(async {
            let (client, connection) = self.config.connect(self.tls.clone()).await?;
            tokio::spawn(connection);
            let import = id.map(|id| format!("; SET TRANSACTION SNAPSHOT {}", literal(id)));
            client.batch_execute(&format!("{BEGIN}{}", import.unwrap_or_default())).await?;
            Ok(client)
        })
    }

    /// The snapshot `id` if that still exists, or else a new one.
    pub fn snapshot(self: &Arc<Self>, id: Option<&str>) -> Result<Snapshot, Fault> {
        let imported = id.and_then(|id| self.connect(Some(id)).ok());
        let client = imported.map_or_else(|| self.connect(None), Ok).map_err(fault)?;
        let answer = block_on(client.simple_query("SELECT pg_export_snapshot()")).map_err(fault)?;
        let id = answer.iter().find_map(|message| {
            if let SimpleQueryMessage::Row(row) = message { row.get(0) } else { None }
        });
        let snapshot = Snapshot {
            database: self.clone(),
            id: id.unwrap_or_default().into(),
            exporter: PerProcess::new(),
            idle: PerProcess::new(),
            permits: PerProcess::new(),
        };
        snapshot.exporter.get_or_make(|| Some(client));
        Ok(snapshot)
    }
}

impl Snapshot {
    fn exporter(&self) -> &Client {
        self.exporter.get().as_ref().expect("only the process that took a snapshot opens it")
    }

    /// The name and the type of each column of `query`.
    pub fn describe(&self, query: &str) -> Result<Vec<(String, Type)>, Fault> {
        let statement = block_on(self.exporter().prepare(query)).map_err(|error| {
            let is_syntax = error.code() == Some(&SqlState::SYNTAX_ERROR);
            let advice = if is_syntax {
                "; the query must be one SELECT, with no semicolon in it"
            } else {
                ""
            };
            Fault::fatal(format!("{}{advice}", fault(error).reason()))
        })?;
        let columns = statement.columns().iter();
        Ok(columns.map(|column| (column.name().to_owned(), column.type_().clone())).collect())
    }

    /// Calls `visit` on each row of `query`, without its count of cells. Only used while opening.
    pub fn scan(
        &self,
        query: &str,
        progress: &Progress,
        mut visit: impl FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.copy(self.exporter(), query, progress, &mut visit).map_err(QueryError::into_fault)
    }

    /// The concatenated rows of `query`, through the pool. A lost connection is retried.
    pub fn fetch(&self, query: &str) -> Result<Vec<u8>, Fault> {
        let Database { connections, retry_timeout, counters, .. } = &*self.database;
        let started = Instant::now();
        let _permit = block_on(self.permits.get_or_make(|| Semaphore::new(*connections)).acquire());
        let mut idle = lock(self.idle.get()).pop();
        loop {
            match self.try_fetch(idle.take(), query) {
                Err(QueryError::Transient(_)) if started.elapsed() < *retry_timeout => {}
                result => return result.map_err(QueryError::into_fault),
            }
            thread::sleep(RETRY_DELAY);
            counters.retries.fetch_add(1, Relaxed);
        }
    }

    /// Uses `idle` or else a new connection, which joins the pool if it works.
    fn try_fetch(&self, idle: Option<Client>, query: &str) -> Result<Vec<u8>, QueryError> {
        let connect = || self.database.connect(Some(&self.id)).map_err(reconnect_failure);
        let client = idle.map_or_else(connect, Ok)?;
        let mut rows = Vec::new();
        self.copy(&client, query, &Progress::default(), &mut |row| {
            rows.extend_from_slice(row);
            Ok(())
        })?;
        lock(self.idle.get()).push(client);
        Ok(rows)
    }

    fn copy(
        &self,
        client: &Client,
        query: &str,
        progress: &Progress,
        visit: &mut dyn FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), QueryError> {
        let counters = &self.database.counters;
        counters.requests.fetch_add(1, Relaxed);
        let read = async {
            let copy = format!("COPY ({query}) TO STDOUT (FORMAT binary)");
            let mut rows = pin!(client.copy_out(&copy).await?);
            let mut skip = COPY_HEADER;
            // The server sends a message for each row. The last has a count of -1.
            while let Some(message) = rows.try_next().await? {
                counters.bytes.fetch_add(message.len() as u64, Relaxed);
                if let Some((count, cells)) =
                    message.get(skip..).and_then(<[u8]>::split_first_chunk)
                    && i16::from_be_bytes(*count) != -1
                {
                    progress.check().map_err(|stop| QueryError::Permanent(stop.into()))?;
                    visit(cells).map_err(QueryError::Permanent)?;
                }
                skip = 0;
            }
            Ok(())
        };
        let cancelled = async {
            loop {
                tokio::time::sleep(CANCEL_POLL).await;
                if let Err(stop) = progress.check() {
                    let _ = client.cancel_token().cancel_query(self.database.tls.clone()).await;
                    return Err(QueryError::Permanent(stop.into()));
                }
            }
        };
        block_on(future::select(pin!(read), pin!(cancelled))).factor_first().0
    }
}
