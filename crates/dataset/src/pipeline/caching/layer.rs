//! A cache layer is a compiled cache point: the transforms on either side, and the format of its
//! entries.

use std::sync::Arc;

use feedline_cache::{Hit, Key, Objects, Packed, Unpacked};
use feedline_core::seed::combine;
use feedline_core::{Context, Fault, FileRead, OpPosition, Result, Schema, Source, Value};
use serde::{Deserialize, Serialize};

use super::{CachePoint, Input, RowKey};
use crate::pipeline::chain::Chain;
use crate::pipeline::{Description, Edit, Row};

pub struct CacheLayer {
    pub point: Arc<CachePoint>,
    pub timer: usize,
    /// The transforms since the previous layer, or since the source.
    pub before: Chain,
    /// The transforms from here to the end, ignoring any later layer.
    pub rest: Chain,
    /// The source's columns that no transform has touched. They are not stored, so a label that
    /// changes with the listing invalidates nothing.
    fresh: Vec<usize>,
    /// Whether any other column went into what is stored.
    uses_listing: bool,
    /// Whether it is between two callables, and so stores opaque objects.
    is_opaque: bool,
}

/// The metadata that an entry has besides its values.
#[derive(Serialize, Deserialize)]
struct Metadata {
    /// The types of its fields, if a callable has made them unknown in advance.
    fields: Option<Vec<Description>>,
    files: Vec<FileRead>,
}

impl CacheLayer {
    /// The layer before the stage `at` of `all`. Its samples come from the stage `from`, with the
    /// schema `input`.
    pub fn compile(
        source: &dyn Source,
        all: &[(Edit, OpPosition)],
        (from, input): (usize, &Schema),
        at: usize,
        point: &Arc<CachePoint>,
        timer: usize,
    ) -> Result<Self> {
        let mut before = Chain::compile(all, from..at, input)?;
        before.forbids_rng = !point.is_frozen;
        let rest = Chain::compile(all, at..all.len(), before.schema())?;
        let prefix = Chain::compile(all, 0..at, source.schema())?;
        let columns = (0..source.schema().fields.len())
            .filter(|&field| source.columnar().column(field).is_some());
        let (fresh, touched): (Vec<_>, Vec<_>) =
            columns.partition(|&field| prefix.leaves_untouched(field));
        Ok(Self {
            point: point.clone(),
            timer,
            before,
            rest,
            fresh,
            uses_listing: !touched.is_empty(),
            is_opaque: prefix.callables.last().is_some_and(|user_code| user_code.feeds_callable),
        })
    }

    pub fn key(&self, row: RowKey) -> Option<Key> {
        let provenance = row.provenance?;
        let only_if = |applies: bool, word: u64| if applies { word } else { 0 };
        let listed = only_if(self.uses_listing, provenance.listed);
        let parts = [listed, only_if(self.point.is_frozen, row.key_hash), self.point.salt];
        Some(Key {
            id: provenance.id ^ only_if(self.is_opaque, 1 << 63),
            stamp: parts.into_iter().fold(provenance.stamp, combine),
        })
    }

    /// Whether the versions of remote files must be checked, since no `version` or `ttl` covers them.
    pub fn asks_servers(&self) -> bool {
        !self.point.collection.cache().options().vouches()
    }

    pub(super) fn objects(&self) -> Option<&dyn Objects> {
        self.point.collection.cache().options().objects.as_deref()
    }

    /// Encodes the cells of `row` as an entry, or returns why that is impossible.
    pub fn pack<'a>(&self, row: &'a Row, cx: &Context) -> Result<Packed<'a>, String> {
        let files = cx.files_read.as_ref().map(|read| read.files.clone()).unwrap_or_default();
        if files.iter().any(|file| file.stamp.is_none()) {
            return Err(
                "a file that ReadFile has read has no version; pass version= or ttl=".into()
            );
        }
        let schema = row.schema.as_ref().filter(|_| self.before.schema().open);
        let note = Metadata { fields: schema.map(Description::all_of), files };
        let stored = row.cells.iter().enumerate().filter(|(at, _)| !self.fresh.contains(at));
        let fields = stored.filter_map(|(_, (name, value))| Some((name, value.as_ref()?)));
        let note = postcard::to_stdvec(&note).map_err(|error| error.to_string())?;
        Packed::new(fields, note, self.objects())
    }

    /// Fills `row` with the values of `hit`, and returns the files that they were loaded from.
    pub fn restore(
        &self,
        hit: &Arc<Hit>,
        source: &dyn Source,
        input: &Input,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Vec<FileRead>, Fault> {
        let Unpacked { fields, note } = hit.unpack(self.objects(), &mut cx.scratch)?;
        let access = source.schema().home.0.as_deref();
        let is_current =
            |file: &FileRead| access.is_some_and(|own| file.is_current(own, self.asks_servers()));
        let note = postcard::from_bytes::<Metadata>(&note).ok();
        let Some(note) = note.filter(|note| note.files.iter().all(is_current)) else {
            hit.reject();
            return Err(Fault::fatal("its entry in the cache is stale"));
        };
        row.schema = note.fields.map(|described| Description::schema(&fields, described));
        row.values.clear();
        row.values.extend(fields.into_iter().map(|(_, value)| value));
        for &field in &self.fresh {
            let view = match input {
                Input::Unread(number) => {
                    source.columnar().column(field).map(|column| column.row(*number as usize))
                }
                Input::Read(values) => values[field].as_array().map(|array| array.view()),
            };
            let view = view.ok_or_else(|| Fault::fatal("a column of the source is missing"))?;
            row.values.insert(field, Value::Array(view.to_array()?));
        }
        Ok(note.files)
    }
}
