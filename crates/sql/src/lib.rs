//! The rows of a PostgreSQL query: by ranges of a key from one snapshot, or spooled to local disk.

#![forbid(unsafe_code)]

mod connect;
pub mod fuzzing;
mod keyed;
mod spooled;
mod tls;
mod types;

use std::sync::Arc;

use feedline_core::{Error, Fault, Progress, Result, Schema, Source, Summary, ensure};
use feedline_store::sharded::{Shard, Sharded};
use feedline_store::{Origin, StorageOptions, Stores, Watch, growth};

use self::connect::{Database, Snapshot};
use self::types::Column;

/// How to read a query.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SqlOptions {
    /// A column of the result that is unique and never null, and should have an index. Without one,
    /// the result is copied to local disk.
    pub key: Option<String>,
    /// How many connections read at once, besides the one that keeps the snapshot. By default 4.
    pub connections: Option<usize>,
    /// Whether new rows are picked up at the next epoch. It requires a key.
    pub watch: Watch,
    /// Whether a loader yields the rows as they arrive. It requires an increasing key.
    pub follow: bool,
    /// For a `watch` location or for `ReadFile`. Its `retry_seconds` applies to the database too.
    pub storage: StorageOptions,
    /// Lets another thread stop the work.
    pub progress: Progress,
}

struct Query {
    database: Arc<Database>,
    text: String,
    options: SqlOptions,
    stores: Arc<Stores>,
}

/// A source with the rows of `query` on the PostgreSQL server at `url`, read as `options` say.
pub fn from_sql(url: &str, query: &str, options: &SqlOptions) -> Result<Arc<dyn Source>> {
    let connections = options.connections.unwrap_or(4);
    let grows = options.follow || options.watch != Watch::No;
    let is_in_range = (1..=256).contains(&connections);
    ensure(is_in_range, || format!("connections must be from 1 to 256, not {connections}"))?;
    let needs_key = "watch and follow need key=, a column that tells the rows apart";
    ensure(!grows || options.key.is_some(), || needs_key.into())?;
    let mut storage = options.storage.clone();
    storage.set("requests", &connections.to_string());
    let stores = Stores::new(storage);
    let text = query.trim().trim_end_matches(';').to_owned();
    let database = Arc::new(Database::new(url, connections, &stores)?);
    let query =
        Query { database, text: text.clone(), options: options.clone(), stores: stores.clone() };
    let SqlOptions { key, watch, follow, progress, .. } = options;
    match key {
        _ if grows => growth::grow(query, &text, watch, *follow, &stores, progress),
        Some(_) => Ok(Arc::new(query.by_key(None, progress)?.1)),
        None => Ok(Arc::new(query.spooled(progress)?)),
    }
}

impl Query {
    fn error(&self, fault: Fault) -> Error {
        Error::Source(format!("{}: {}", self.database.place, fault.reason()))
    }

    /// The query as a table called `q`. The line break ends any comment in it.
    fn table(&self) -> String {
        format!("({}\n) AS q", self.text)
    }

    fn columns(&self, snapshot: &Snapshot, progress: &Progress) -> Result<Vec<Column>> {
        let query = format!("SELECT * FROM {}", self.table());
        let described = snapshot.describe(&query).map_err(|fault| self.error(fault))?;
        let mut columns: Vec<Column> =
            described.iter().map(|(name, kind)| Column::new(name, kind)).collect();
        let names: Vec<String> = described.into_iter().map(|(name, _)| name).collect();
        feedline_format_core::options::check_columns(Some(&names))
            .map_err(|error| error.about("the query"))?;
        self.keep_integers_exact(&mut columns, snapshot, progress)?;
        Ok(columns)
    }

    /// Changes the type of each `numeric` column that has integers which float64 would round.
    fn keep_integers_exact(
        &self,
        columns: &mut [Column],
        snapshot: &Snapshot,
        progress: &Progress,
    ) -> Result<()> {
        let mut numeric: Vec<_> = columns.iter_mut().filter(|column| column.is_numeric).collect();
        if numeric.is_empty() {
            return Ok(());
        }
        let exact: Vec<String> = numeric.iter().map(|column| column.exact_type()).collect();
        let query = format!("SELECT {} FROM {}", exact.join(", "), self.table());
        let scanned = snapshot.scan(&query, progress, |row| {
            for (column, name) in numeric.iter_mut().zip(types::cells(row)) {
                column.cast(name.unwrap_or_default());
            }
            Ok(())
        });
        scanned.map_err(|fault| self.error(fault))
    }

    fn source(
        &self,
        shard: impl Shard + 'static,
        columns: &[Column],
        has_nulls: &[bool],
    ) -> Result<Sharded> {
        let fields = columns.iter().zip(has_nulls).map(|(column, &nulls)| column.field(nulls));
        let mut schema = Schema::new(fields.collect());
        schema.home = Origin::database(&self.stores).home();
        let mut summary = Summary::new("sql", self.database.place.clone(), 0);
        summary.has_query = true;
        let identity =
            (self.database.place.clone(), format!("{:?} {}", self.options.key, self.text));
        Sharded::new(vec![Box::new(shard)], None, schema, summary, identity, &self.stores)
    }
}
