//! Datasets side by side.
//!
//! One source reads the rows of all parts. It also runs their steps, if those are native and draw
//! nothing. Otherwise it hands the rows, as they were read, to a step that does.

mod moves;
mod names;

use std::ops::Range;
use std::sync::Arc;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, Block, Buffer, Call, Callable, Context, Error, Fault, Field, Fingerprint, Hold,
    Identity, Kind, Progress, Provenance, Result, Sample, Schema, Source, Spares, Step, Summary,
    Terms, Traffic, Value,
};

use super::Dataset;
use crate::pipeline::{Edit, Row, describe, least_ttl};

struct Zipped {
    parts: Vec<Dataset>,
    /// Whether a row's fields are the parts' unfinished rows.
    defers: bool,
    schema: Schema,
    summary: Summary,
}

struct Finish(Vec<Dataset>);

impl Dataset {
    /// Sample i has the fields of sample i of each dataset. Each keeps its own steps and draws.
    ///
    /// They must be equally long, and their fields' names must differ. The keys are the first's.
    /// It fails if the names of their files show that it would pair the wrong ones.
    pub fn zip(parts: &[Dataset]) -> Result<Self> {
        Self::refuse_followed(parts, "zip")?;
        parts.iter().try_for_each(|part| part.finishing.refuse("zip"))?;
        parts.iter().try_for_each(|part| part.refuse_rotation("zip"))?;
        Self::derived(parts, &Progress::default(), |parts, _| {
            // Its blocks are found from those of each part.
            parts.iter().try_for_each(|part| part.check_pass("zip", 0))?;
            let zipped = Zipped::new(parts)?;
            let finish = zipped.defers.then(|| Step::Callable(Arc::new(Finish(parts.to_vec()))));
            Dataset { caches: Self::caches_of(parts), ..Dataset::from_source(Arc::new(zipped))? }
                .map(finish)
        })
    }
}

fn repeated(fields: &[&str]) -> String {
    let renames: Vec<_> = fields.iter().map(|name| format!("{name:?}: \"{name}_2\"")).collect();
    format!(
        "two of the zipped datasets have a field {:?}; rename one, as in ds.rename({{{}}})",
        fields[0],
        renames.join(", ")
    )
}

impl Zipped {
    fn new(parts: &[Dataset]) -> Result<Self> {
        let lens: Vec<u64> = parts.iter().map(Dataset::len).collect();
        if lens.is_empty() || lens.iter().any(|&len| len != lens[0]) {
            let mut problem = format!(
                "zip needs one or more datasets of one length, but their lengths are {lens:?}"
            );
            if names::are_files(parts) {
                problem = format!("{problem}. {}", names::PAIR_BY_NAME);
            }
            return Err(Error::Argument(problem));
        }
        names::refuse_mismatch(parts)?;
        moves::refuse_separate_draws(parts)?;
        let mut schema = Schema::default();
        for part in parts {
            let own = part.schema().fields.iter().map(|field| &*field.name);
            let taken: Vec<&str> = own.filter(|name| schema.position(name).is_some()).collect();
            if !taken.is_empty() {
                return Err(Error::Argument(repeated(&taken)));
            }
            schema.fields.extend_from_slice(&part.schema().fields);
        }
        let defers = parts.iter().any(|part| !part.pipeline.is_fixed());
        if defers {
            schema.fields =
                (0..parts.len()).map(|at| Field::new(at.to_string(), Kind::Object)).collect();
        }
        let is_mixed = |part: &Dataset| {
            let mut places = part.pipeline.branches().map(|own| own.source.identity().place);
            places.next().is_some_and(|first| places.any(|place| place != first))
        };
        let homes = parts.iter().map(|part| (part.schema(), is_mixed(part)));
        schema.home = feedline_core::Home::zipped(homes);
        let sources = || parts.iter().flat_map(Dataset::sources);
        let places: Vec<&str> = sources().map(|source| &*source.location).collect();
        let mut summary =
            Summary::new("zip", places.join(" + "), sources().map(|source| source.bytes).sum());
        summary.has_query = sources().any(|source| source.has_query);
        summary.shift_labels = parts.iter().find_map(Dataset::shift_labels);
        summary.pad_ids = parts.iter().flat_map(Dataset::pad_ids).collect();
        Ok(Self { parts: parts.to_vec(), defers, schema, summary })
    }

    fn first(&self, row: u64) -> (&dyn Source, u64) {
        let at = self.parts[0].locate(row);
        (self.parts[0].pipeline.source(at), at.row)
    }
}

impl Source for Zipped {
    fn rows(&self) -> u64 {
        self.parts[0].len()
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn key(&self, row: u64) -> String {
        let (source, row) = self.first(row);
        source.key(row)
    }

    fn checked_key(&self, row: u64) -> Result<String> {
        self.parts[0].key(row)
    }

    fn key_at_hand(&self, row: u64) -> String {
        let (source, row) = self.first(row);
        source.key_at_hand(row)
    }

    fn find(&self, key: &str) -> Result<Option<u64>> {
        self.parts[0].find(key)
    }

    fn fetch_key_hashes(&self) -> Result<()> {
        self.parts[0].fetch_key_hashes()
    }

    fn take_notices(&self) -> Vec<String> {
        self.parts.iter().flat_map(Dataset::take_notices).collect()
    }

    fn key_hash(&self, row: u64) -> u64 {
        let (source, row) = self.first(row);
        source.key_hash(row)
    }

    fn splits(&self) -> u64 {
        self.parts[0].splits
    }

    fn key_text_hash(&self, row: u64) -> u64 {
        let (source, row) = self.first(row);
        source.key_text_hash(row)
    }

    fn checked_key_hash(&self, row: u64) -> Result<u64, Fault> {
        let (source, row) = self.first(row);
        source.checked_key_hash(row)
    }

    fn key_hash_at_hand(&self, row: u64) -> Option<u64> {
        let (source, row) = self.first(row);
        source.key_hash_at_hand(row)
    }

    fn location(&self, row: u64) -> String {
        let place = |part: &Dataset| {
            let at = part.locate(row);
            part.pipeline.source(at).location(at.row)
        };
        self.parts.iter().map(place).collect::<Vec<_>>().join(" zipped with ")
    }

    fn read(&self, index: u64, values: &mut Vec<Value>, _: &mut Spares) -> Result<(), Fault> {
        let (mut cx, mut row) = (Context::default(), Row::default());
        for part in &self.parts {
            let at = part.locate(index);
            if self.defers {
                let key = part.pipeline.read(at, &mut cx, &mut row)?;
                let place = (at.branch, at.occurrence, key, cx.table_folder.take());
                let place = postcard::to_stdvec(&place).expect("they are plain values");
                row.values.push(Value::Bytes(Buffer::copy_of(&place)?));
                values.push(Value::List(std::mem::take(&mut row.values)));
                continue;
            }
            part.pipeline.make(at, 0, &mut cx, &mut row, None)?;
            for field in &part.schema().fields {
                let cell = row.cells.iter_mut().find(|(name, _)| *name == field.name);
                values.extend(cell.and_then(|(_, value)| value.take()));
            }
        }
        Ok(())
    }

    fn access(&self) -> Access {
        self.parts.iter().map(Dataset::access).max().unwrap_or_default()
    }

    fn is_remote(&self) -> bool {
        self.parts.iter().any(Dataset::is_remote)
    }

    /// Those of the part that is costliest to read, with the memory of all.
    fn blocks(&self) -> Vec<Block> {
        let each: Vec<_> = self.parts.iter().map(|part| (part.access(), part.blocks())).collect();
        let sum = |blocks: &[Block]| blocks.iter().map(|block| block.bytes).sum::<u64>();
        let bytes: u64 = each.iter().map(|(_, (blocks, _))| sum(blocks)).sum();
        let in_order = each.into_iter().filter(|(_, (_, indices))| indices.is_none());
        let leader =
            in_order.max_by_key(|(access, (blocks, _))| (*access == Access::Blocks, sum(blocks)));
        let mut blocks =
            leader.map_or_else(|| Block::even(self.rows(), bytes), |(_, (blocks, _))| blocks);
        let row_bytes = bytes as f64 / self.rows() as f64;
        blocks.iter_mut().for_each(|block| block.bytes = (row_bytes * block.rows as f64) as u64);
        blocks
    }

    fn hold(&self, rows: &[Range<u64>], holds: &mut Vec<Hold>) {
        holds.extend(self.parts.iter().flat_map(|part| part.hold(rows, !self.defers)));
    }

    fn traffic(&self) -> Traffic {
        let each = self.parts.iter().map(Dataset::traffic);
        each.fold(Traffic::default(), |sum, part| sum.merged(part, u64::wrapping_add))
    }

    fn shards(&self) -> Vec<&dyn feedline_core::Shards> {
        self.parts.iter().flat_map(Dataset::shards).collect()
    }

    fn identity(&self) -> Identity {
        let mut whole = Identity {
            place: self.summary.location.clone(),
            reading: String::new(),
            is_versioned: true,
        };
        for branch in self.parts.iter().flat_map(|part| part.pipeline.branches()) {
            let Identity { place, reading, is_versioned } =
                describe(&*branch.source, &branch.edits);
            whole.is_versioned &= is_versioned;
            whole.reading += &format!("{place:?} {reading:?}\n");
        }
        whole
    }

    fn terms(&self) -> Terms {
        let branches = || self.parts.iter().flat_map(|part| part.pipeline.branches());
        let is_unseen = branches().any(|branch| {
            branch.source.terms().objection.is_some() || branch.edits.iter().any(Edit::reads_files)
        });
        Terms {
            ttl: branches().filter_map(|branch| least_ttl(&*branch.source, &branch.edits)).min(),
            objection: is_unseen.then_some(
                "the files that a zipped part reads could change unseen; cache that part before the zip",
            ),
        }
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        self.parts.iter().try_fold(Provenance::default(), |whole, part| {
            let at = part.locate(row);
            let source = part.pipeline.source(at);
            let Provenance { id, stamp, listed } = source.provenance(at.row)?;
            let listing = source
                .growth()
                .filter(|_| !source.identity().is_versioned)
                .map_or("", |growth| growth.listing());
            let stamp = [stamp, listed, hash_bytes(listing.as_bytes())]
                .into_iter()
                .fold(whole.stamp, combine);
            Some(Provenance {
                id: combine(combine(whole.id, at.branch as u64), id),
                stamp,
                listed: 0,
            })
        })
    }

    fn fingerprint(&self) -> Fingerprint {
        self.parts.iter().map(Dataset::fingerprint).fold(Fingerprint::default(), Fingerprint::then)
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }
}

impl Callable for Finish {
    fn name(&self) -> &str {
        "zip"
    }

    fn call(&self, sample: Sample, call: Call) -> Result<Sample, Fault> {
        let (mut cx, mut row, mut joined) = (Context::default(), Row::default(), Sample::default());
        for (number, (part, (_, read))) in (0..).zip(self.0.iter().zip(sample)) {
            let Value::List(mut values) = read else { unreachable!("a part's row is a list") };
            let Some(Value::Bytes(place)) = values.pop() else {
                unreachable!("a part's row ends in its place")
            };
            let (branch, occurrence, key, table_folder) =
                postcard::from_bytes(&place).expect("a place is read as it was written");
            cx.table_folder = table_folder;
            (row.values, cx.sample_seed) =
                (values, combine(combine(call.seed, number), occurrence));
            part.pipeline.transform((branch, key), &mut cx, &mut row, None)?;
            for (name, value) in row.take_sample() {
                if joined.get(&name).is_some() {
                    return Err(Fault::fatal(repeated(&[&name])));
                }
                joined.set(name, value);
            }
        }
        Ok(joined)
    }

    fn host_thread(&self, work: &mut (dyn FnMut() + Send)) {
        match self.0.iter().find_map(|part| part.pipeline.first_callable()) {
            Some(callable) => callable.host_thread(work),
            None => work(),
        }
    }
}
