//! One cache in a compiled branch: the steps on either side, and what an entry holds.

use std::sync::Arc;

use feedline_cache::{Hit, Key, Objects, Packed, Unpacked};
use feedline_core::seed::combine;
use feedline_core::{Context, Fault, FileRead, Place, Result, Schema, Source, Value};
use serde::{Deserialize, Serialize};

use super::{Input, Mark, RowKey};
use crate::pipeline::stretch::Stretch;
use crate::pipeline::{Description, Edit, Row};

pub struct Stop {
    pub mark: Arc<Mark>,
    pub timer: usize,
    /// From the stop before it, or from the source.
    pub before: Stretch,
    /// From here to the end, past any later stop.
    pub rest: Stretch,
    /// The source's columns that no step has touched. They are not stored, so a label that changes
    /// with the listing costs no work.
    fresh: Vec<usize>,
    /// Whether any other column went into what is stored.
    uses_listing: bool,
    /// Whether a callable's results pass it as they are, on their way to another.
    is_opaque: bool,
}

/// What an entry has beside its values.
#[derive(Serialize, Deserialize)]
struct Note {
    /// After a callable, what the ops since have made of its fields.
    fields: Option<Vec<Description>>,
    files: Vec<FileRead>,
}

impl Stop {
    /// The stop before the edit `at` of `all`, whose samples come from `from` with the schema `input`.
    pub fn compile(
        source: &dyn Source,
        all: &[(Edit, Place)],
        (from, input): (usize, &Schema),
        at: usize,
        mark: &Arc<Mark>,
        timer: usize,
    ) -> Result<Self> {
        let mut before = Stretch::compile(all, from..at, input)?;
        before.must_not_draw = !mark.is_frozen;
        let (rest, prefix) = (
            Stretch::compile(all, at..all.len(), before.schema())?,
            Stretch::compile(all, 0..at, source.schema())?,
        );
        let is_untouched = |field: usize| {
            prefix.hops.is_empty()
                && prefix.head.stages.is_empty()
                && prefix.head.lanes[field].is_empty()
        };
        let columns =
            (0..source.schema().fields.len()).filter(|&field| source.column(field).is_some());
        let (fresh, touched): (Vec<_>, Vec<_>) = columns.partition(|&field| is_untouched(field));
        Ok(Self {
            mark: mark.clone(),
            timer,
            before,
            rest,
            fresh,
            uses_listing: !touched.is_empty(),
            is_opaque: prefix.hops.last().is_some_and(|hop| hop.feeds_callable),
        })
    }

    pub fn key(&self, row: RowKey) -> Option<Key> {
        let (provenance, only_if) =
            (row.provenance?, |applies: bool, word: u64| if applies { word } else { 0 });
        let parts = [
            only_if(self.uses_listing, provenance.listed),
            only_if(self.mark.is_frozen, row.key_hash),
            self.mark.salt,
        ];
        Some(Key {
            id: provenance.id ^ only_if(self.is_opaque, 1 << 63),
            stamp: parts.into_iter().fold(provenance.stamp, combine),
        })
    }

    fn objects(&self) -> Option<&dyn Objects> {
        self.mark.collection.cache().options().objects.as_deref()
    }

    /// The cells of `row` as an entry. Otherwise it says why they cannot be one.
    pub fn pack<'a>(&self, row: &'a Row, cx: &Context) -> Result<Packed<'a>, String> {
        let files = cx.files_read.as_ref().map(|read| read.files.clone()).unwrap_or_default();
        if files.iter().any(|file| file.stamp.is_none()) {
            return Err(
                "a file that ReadFile has read has no version; pass version= or ttl=".into()
            );
        }
        let schema = row.schema.as_ref().filter(|_| self.before.schema().open);
        let note = Note { fields: schema.map(Description::all_of), files };
        let stored = row.cells.iter().enumerate().filter(|(at, _)| !self.fresh.contains(at));
        let fields = stored.filter_map(|(_, (name, value))| Some((name, value.as_ref()?)));
        Packed::new(
            fields,
            postcard::to_stdvec(&note).map_err(|error| error.to_string())?,
            self.objects(),
        )
    }

    /// Gives `row` the values of `hit`, and says which files those were made from.
    pub fn restore(
        &self,
        hit: &Arc<Hit>,
        source: &dyn Source,
        input: &Input,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Vec<FileRead>, Fault> {
        let Unpacked { fields, note } = hit.unpack(self.objects(), &mut cx.spares)?;
        let asks_servers = !self.mark.collection.cache().options().vouches();
        let is_current = |file: &FileRead| {
            source
                .schema()
                .home
                .0
                .as_deref()
                .is_some_and(|files| file.is_current(files, asks_servers))
        };
        let Some(note) = postcard::from_bytes::<Note>(&note)
            .ok()
            .filter(|note| note.files.iter().all(is_current))
        else {
            hit.reject();
            return Err(Fault::fatal("its entry in the cache is stale"));
        };
        row.schema = note.fields.map(|described| Description::schema(&fields, described));
        row.values.clear();
        row.values.extend(fields.into_iter().map(|(_, value)| value));
        for &field in &self.fresh {
            let view = match input {
                Input::Unread(number) => {
                    source.column(field).map(|column| column.row(*number as usize))
                }
                Input::Read(values) => values[field].as_array().map(|array| array.view()),
            };
            let view = view.ok_or_else(|| Fault::fatal("a column has gone"))?;
            row.values.insert(field, Value::Array(view.to_array()?));
        }
        Ok(note.files)
    }
}
