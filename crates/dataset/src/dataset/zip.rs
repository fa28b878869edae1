//! Zipping datasets, so that each sample has the fields of all of them.
//!
//! One source reads the rows of all parts. It also runs their transforms, if those are native and
//! deterministic. Otherwise it passes the raw rows to a callable that does.

mod geometry;
mod names;

use std::ops::Range;
use std::sync::Arc;

use delegate::delegate;
use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Access, Block, BlockPin, BlockStorage, Buffer, CacheConstraints, Cacheable, Call, Callable,
    Capabilities, Context, Error, Fault, Field, Fingerprint, Identity, KeyIndex, Kind, Progress,
    Provenance, Result, Sample, Schema, Scratch, Source, Step, Summary, Traffic, Value,
};

use super::Dataset;
use crate::pipeline::{Row, describe, min_ttl};

struct Zipped {
    parts: Vec<Dataset>,
    /// Whether a row's fields are the parts' raw rows, whose transforms have still to run.
    defers: bool,
    schema: Schema,
    summary: Summary,
}

/// Runs the transforms of each part on its raw row, and joins the results.
struct ZipTransforms(Vec<Dataset>);

impl Dataset {
    /// Joins `parts` side by side: sample i has the fields of sample i of each part. Each keeps its
    /// own transforms and random parameters.
    ///
    /// The parts must be equally long, and their fields' names must differ. The keys are those of
    /// the first. Fails if the names of their files show that it would pair the wrong ones.
    pub fn zip(parts: &[Dataset]) -> Result<Self> {
        Self::refuse_followed(parts, "zip")?;
        parts.iter().try_for_each(|part| part.finishing.refuse("zip"))?;
        parts.iter().try_for_each(|part| part.rotation().refuse_rotation("zip"))?;
        Self::derived(parts, &Progress::default(), |parts, _| {
            // Its blocks are found from those of each part.
            parts.iter().try_for_each(|part| part.scanner().check_memory("zip", 0))?;
            let zipped = Zipped::new(parts)?;
            let finish =
                zipped.defers.then(|| Step::Callable(Arc::new(ZipTransforms(parts.to_vec()))));
            Dataset { caches: Self::caches_of(parts), ..Dataset::from_source(Arc::new(zipped))? }
                .map(finish)
        })
    }
}

fn repeated(fields: &[&str]) -> String {
    let renames: Vec<_> = fields.iter().map(|name| format!("{name:?}: \"{name}_2\"")).collect();
    let first = fields[0];
    let renames = renames.join(", ");
    format!(
        "two of the zipped datasets have a field {first:?}; rename one, as in ds.rename({{{renames}}})"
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
        geometry::check_alignment(parts)?;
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
            let mut places = part.each_source().map(|source| source.identity().place);
            places.next().is_some_and(|first| places.any(|place| place != first))
        };
        let accesses = parts.iter().map(|part| {
            let names = part.schema().fields.iter().map(|field| field.name.clone()).collect();
            (&part.schema().home, names, is_mixed(part))
        });
        schema.home = feedline_core::FileAccess::zipped(accesses);
        let sources = || parts.iter().flat_map(Dataset::sources);
        let places: Vec<&str> = sources().map(|source| &*source.location).collect();
        let mut summary =
            Summary::new("zip", places.join(" + "), sources().map(|source| source.bytes).sum());
        summary.has_query = sources().any(|source| source.has_query);
        summary.shift_labels = parts.iter().find_map(|part| part.metadata().shift_labels());
        summary.pad_ids = parts.iter().flat_map(Dataset::pad_ids).collect();
        Ok(Self { parts: parts.to_vec(), defers, schema, summary })
    }

    fn first(&self, row: u64) -> (&dyn Source, u64) {
        self.parts[0].source_row(row)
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

    fn key_hash(&self, row: u64) -> u64 {
        let (source, row) = self.first(row);
        source.key_hash(row)
    }

    fn location(&self, row: u64) -> String {
        let locations: Vec<_> =
            self.parts.iter().map(|part| part.samples().location(row)).collect();
        locations.join(" zipped with ")
    }

    fn read(&self, index: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        let mut cx = Context::default();
        let mut row = Row::default();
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
            part.pipeline.load(at, 0, &mut cx, &mut row, None)?;
            for field in &part.schema().fields {
                let cell = row.cells.iter_mut().find(|(name, _)| *name == field.name);
                values.extend(cell.and_then(|(_, value)| value.take()));
            }
        }
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        self.parts.iter().map(Dataset::fingerprint).fold(Fingerprint::default(), Fingerprint::then)
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities::default().with_keys(self).with_storage(self).with_cacheable(self)
    }
}

impl KeyIndex for Zipped {
    delegate! {
        to self.parts[0] {
            #[call(key)]
            fn try_key(&self, row: u64) -> Result<String>;
            fn find(&self, key: &str) -> Result<Option<u64>>;
            fn fetch_key_hashes(&self) -> Result<()>;
        }
    }

    fn key_without_fetch(&self, row: u64) -> String {
        let (source, row) = self.first(row);
        source.key_without_fetch(row)
    }

    fn splits(&self) -> u64 {
        self.parts[0].splits
    }

    fn key_text_hash(&self, row: u64) -> u64 {
        let (source, row) = self.first(row);
        source.key_text_hash(row)
    }

    fn try_key_hash(&self, row: u64) -> Result<u64, Fault> {
        let (source, row) = self.first(row);
        source.try_key_hash(row)
    }

    fn key_hash_without_fetch(&self, row: u64) -> Option<u64> {
        let (source, row) = self.first(row);
        source.key_hash_without_fetch(row)
    }
}

impl BlockStorage for Zipped {
    fn take_warnings(&self) -> Vec<String> {
        self.parts.iter().flat_map(|data| data.storage().take_notices()).collect()
    }

    fn access(&self) -> Access {
        self.parts.iter().map(|data| data.storage().access()).max().unwrap_or_default()
    }

    fn is_remote(&self) -> bool {
        self.parts.iter().any(|data| data.storage().is_remote())
    }

    /// The blocks of the part that is costliest to read, sized for the memory of all parts.
    fn blocks(&self) -> Vec<Block> {
        let each: Vec<_> =
            self.parts.iter().map(|part| (part.storage().access(), part.blocks())).collect();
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

    fn pin(&self, rows: &[Range<u64>], pins: &mut Vec<BlockPin>) {
        pins.extend(self.parts.iter().flat_map(|part| part.storage().pin(rows, !self.defers)));
    }

    fn traffic(&self) -> Traffic {
        let each = self.parts.iter().map(|data| data.storage().traffic());
        each.fold(Traffic::default(), |sum, part| sum.merged(part, u64::wrapping_add))
    }

    fn shards(&self) -> Vec<&dyn feedline_core::Shards> {
        self.parts.iter().flat_map(|data| data.storage().shards()).collect()
    }
}

impl Cacheable for Zipped {
    fn identity(&self) -> Identity {
        let place = self.summary.location.clone();
        let mut whole = Identity { place, is_versioned: true, ..Identity::default() };
        for branch in self.parts.iter().flat_map(|part| part.pipeline.branches()) {
            let Identity { place, reading, is_versioned } =
                describe(&*branch.source, &branch.edits);
            whole.is_versioned &= is_versioned;
            whole.reading += &format!("{place:?} {reading:?}\n");
        }
        whole
    }

    fn constraints(&self) -> CacheConstraints {
        let branches = || self.parts.iter().flat_map(|part| part.pipeline.branches());
        let is_unseen = branches().any(|branch| branch.reads_untracked_files());
        CacheConstraints {
            ttl: branches().filter_map(|branch| min_ttl(&*branch.source, &branch.edits)).min(),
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
            let growth = source.growth().filter(|_| !source.identity().is_versioned);
            let listing = hash_bytes(growth.map_or("", |growth| growth.listing()).as_bytes());
            let stamp = [stamp, listed, listing].into_iter().fold(whole.stamp, combine);
            let id = combine(combine(whole.id, at.branch as u64), id);
            Some(Provenance { id, stamp, listed: 0 })
        })
    }
}

impl Callable for ZipTransforms {
    fn name(&self) -> &str {
        "zip"
    }

    fn call(&self, sample: Sample, call: Call) -> Result<Sample, Fault> {
        let mut cx = Context::default();
        let mut row = Row::default();
        let mut joined = Sample::default();
        for (number, (part, (_, read))) in (0..).zip(self.0.iter().zip(sample)) {
            let Value::List(mut values) = read else { unreachable!("a part's row is a list") };
            let Some(Value::Bytes(place)) = values.pop() else {
                unreachable!("a part's row ends in its place")
            };
            let (branch, occurrence, key, table_folder) =
                postcard::from_bytes(&place).expect("a place is read as it was written");
            cx.table_folder = table_folder;
            cx.sample_seed = combine(combine(call.seed, number), occurrence);
            row.values = values;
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
