//! Connections to PostgreSQL, all of which see one snapshot.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use feedline_core::{Error, Fault, Progress, Result, lock, redact_url};
use feedline_store::network::block_on;
use feedline_store::{Counters, Stores, root_cause};
use feedline_sys::PerProcess;
use futures_util::TryStreamExt;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(250);
const CANCEL_POLL: Duration = Duration::from_millis(200);
/// What a binary COPY starts with.
const COPY_HEADER: usize = 19;
const BEGIN: &str =
    "SET idle_in_transaction_session_timeout = 0; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";

pub struct Database {
    /// The URL without any secret.
    pub place: String,
    config: Config,
    tls: MakeRustlsConnect,
    connections: usize,
    patience: Duration,
    counters: Arc<Counters>,
}

/// One moment of the database, which lasts while the connection that exported it does.
pub struct Snapshot {
    database: Arc<Database>,
    pub id: String,
    anchor: PerProcess<Option<Client>>,
    pool: PerProcess<Pool>,
}

#[derive(Default)]
struct Pool {
    /// The idle connections, and how many are in use.
    state: Mutex<(Vec<Client>, usize)>,
    freed: Condvar,
}

enum Trouble {
    Database(tokio_postgres::Error),
    Other(Fault),
}

/// `text` as a constant of SQL.
pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

fn fault(error: &tokio_postgres::Error) -> Fault {
    Fault::fatal(
        error.as_db_error().map_or_else(
            || root_cause(error),
            |told| format!("the server said: {}", told.message()),
        ),
    )
}

/// Classifies a failure to connect and import a snapshot.
fn reconnect_failure(error: tokio_postgres::Error) -> Trouble {
    // Which of these PostgreSQL gives for a snapshot that is gone depends on its version.
    const SNAPSHOT_IS_GONE: [SqlState; 3] = [
        SqlState::UNDEFINED_OBJECT,
        SqlState::INVALID_PARAMETER_VALUE,
        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
    ];
    match error.code() {
        Some(code) if SNAPSHOT_IS_GONE.contains(code) => Trouble::Other(Fault::fatal(
            "the snapshot was lost with the connection that held it; open the dataset again",
        )),
        _ => Trouble::Database(error),
    }
}

/// Whether the connection failed, and not the query.
fn is_passing(error: &tokio_postgres::Error) -> bool {
    error
        .code()
        .is_none_or(|code| ["08", "53", "57P"].iter().any(|class| code.code().starts_with(class)))
}

impl Database {
    pub fn new(url: &str, connections: usize, stores: &Stores) -> Result<Self> {
        let unusable = |problem: &str| {
            Error::Argument(format!(
                "the URL must be like postgresql://user:password@host/database, but {problem}"
            ))
        };
        // SQLAlchemy adds its driver to the scheme.
        let rest = url
            .split_once("://")
            .filter(|(scheme, _)| scheme.starts_with("postgres"))
            .ok_or_else(|| unusable("has another scheme"))?
            .1;
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (own, others): (Vec<&str>, Vec<&str>) = query
            .split('&')
            .filter(|pair| !pair.is_empty())
            .partition(|pair| tls::is_setting(pair));
        let mut config: Config = format!("postgresql://{address}?{}", others.join("&"))
            .parse()
            .map_err(|error| unusable(&root_cause(&error)))?;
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
        // Otherwise a server that vanishes would be waited for for hours.
        config
            .keepalives_idle(Duration::from_secs(30))
            .keepalives_interval(Duration::from_secs(10));
        if config.get_application_name().is_none() {
            config.application_name("feedline");
        }
        let tls = tls::configure(&own, &mut config)?;
        let place =
            redact_url(&format!("postgresql://{}", address.rsplit('@').next().unwrap_or_default()));
        Ok(Self {
            place,
            config,
            tls,
            connections,
            patience: stores.options.retry_timeout()?,
            counters: stores.counters.clone(),
        })
    }

    /// A connection in a transaction, which sees the snapshot `id` or else the present.
    fn connect(&self, id: Option<&str>) -> Result<Client, tokio_postgres::Error> {
        block_on(async {
            let (client, connection) = self.config.connect(self.tls.clone()).await?;
            tokio::spawn(connection);
            let import = id
                .map(|id| format!("; SET TRANSACTION SNAPSHOT {}", literal(id)))
                .unwrap_or_default();
            client.batch_execute(&format!("{BEGIN}{import}")).await.map(|()| client)
        })
    }

    /// The snapshot `id` if that still exists, or else one of the present.
    pub fn snapshot(self: &Arc<Self>, id: Option<&str>) -> Result<Snapshot, Fault> {
        let client = id
            .and_then(|id| self.connect(Some(id)).ok())
            .map_or_else(|| self.connect(None), Ok)
            .map_err(|error| fault(&error))?;
        let answer = block_on(client.simple_query("SELECT pg_export_snapshot()"))
            .map_err(|error| fault(&error))?;
        let id = answer.iter().find_map(|message| {
            if let SimpleQueryMessage::Row(row) = message { row.get(0) } else { None }
        });
        let snapshot = Snapshot {
            database: self.clone(),
            id: id.unwrap_or_default().into(),
            anchor: PerProcess::new(),
            pool: PerProcess::new(),
        };
        snapshot.anchor.get_or_make(|| Some(client));
        Ok(snapshot)
    }
}

impl Snapshot {
    fn anchor(&self) -> &Client {
        self.anchor.get().as_ref().expect("only the process that took a snapshot opens it")
    }

    /// The name and the type of each column of `query`.
    pub fn describe(&self, query: &str) -> Result<Vec<(String, Type)>, Fault> {
        let statement = block_on(self.anchor().prepare(query)).map_err(|error| {
            let fault = fault(&error);
            if error.code() != Some(&SqlState::SYNTAX_ERROR) {
                return fault;
            }
            let reason = fault.reason();
            Fault::fatal(format!("{reason}; the query must be one SELECT, with no semicolon in it"))
        })?;
        Ok(statement
            .columns()
            .iter()
            .map(|column| (column.name().to_owned(), column.type_().clone()))
            .collect())
    }

    /// Gives `visit` each row of `query`, without its count of cells. This is for opening.
    pub fn scan(
        &self,
        query: &str,
        progress: &Progress,
        mut visit: impl FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.copy(self.anchor(), query, progress, &mut visit).map_err(|trouble| match trouble {
            Trouble::Database(error) => fault(&error),
            Trouble::Other(fault) => fault,
        })
    }

    /// The rows of `query`, end to end, through the pool. A lost connection is made again.
    pub fn fetch(&self, query: &str) -> Result<Vec<u8>, Fault> {
        let pool = self.pool.get();
        let started = Instant::now();
        let mut rows = Vec::new();
        let is_full = |state: &mut (Vec<Client>, usize)| state.1 >= self.database.connections;
        let mut state = pool
            .freed
            .wait_while(lock(&pool.state), is_full)
            .unwrap_or_else(PoisonError::into_inner);
        let mut client = state.0.pop();
        state.1 += 1;
        drop(state);
        let result = loop {
            rows.clear();
            let done = client
                .take()
                .map_or_else(|| self.database.connect(Some(&self.id)), Ok)
                .map_err(reconnect_failure)
                .and_then(|own| {
                    self.copy(&own, query, &Progress::default(), &mut |row| {
                        rows.extend_from_slice(row);
                        Ok(())
                    })
                    .map(|()| client = Some(own))
                });
            match done {
                Ok(()) => break Ok(rows),
                Err(Trouble::Database(error))
                    if is_passing(&error) && started.elapsed() < self.database.patience =>
                {
                    thread::sleep(PAUSE)
                }
                Err(Trouble::Database(error)) => break Err(fault(&error)),
                Err(Trouble::Other(fault)) => break Err(fault),
            }
            self.database.counters.retries.fetch_add(1, Relaxed);
        };
        let mut state = lock(&pool.state);
        state.0.extend(client);
        state.1 -= 1;
        pool.freed.notify_one();
        result
    }

    fn copy(
        &self,
        client: &Client,
        query: &str,
        progress: &Progress,
        visit: &mut dyn FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Trouble> {
        let counters = &self.database.counters;
        counters.requests.fetch_add(1, Relaxed);
        let read = async {
            let rows = client
                .copy_out(&format!("COPY ({query}) TO STDOUT (FORMAT binary)"))
                .await
                .map_err(Trouble::Database)?;
            let mut rows = std::pin::pin!(rows);
            let mut skip = COPY_HEADER;
            // The server sends a message for each row. The last has a count of -1.
            while let Some(message) = rows.try_next().await.map_err(Trouble::Database)? {
                counters.bytes.fetch_add(message.len() as u64, Relaxed);
                match message.get(std::mem::take(&mut skip)..).and_then(<[u8]>::split_first_chunk) {
                    Some(([0xff, 0xff], _)) | None => {}
                    Some((_, cells)) => progress
                        .check()
                        .map_err(Fault::from)
                        .and_then(|()| visit(cells))
                        .map_err(Trouble::Other)?,
                }
            }
            Ok(())
        };
        let cancelled = async {
            loop {
                tokio::time::sleep(CANCEL_POLL).await;
                if let Err(stop) = progress.check() {
                    let _ = client.cancel_token().cancel_query(self.database.tls.clone()).await;
                    return Err(Trouble::Other(stop.into()));
                }
            }
        };
        block_on(async {
            futures_util::future::select(std::pin::pin!(read), std::pin::pin!(cancelled))
                .await
                .factor_first()
                .0
        })
    }
}
