//! A dataset's transforms, checked against its schema and fused into kernels.
//!
//! A [`Pipeline`] has a [`Program`] for each source. A program runs a chain, which consists of
//! callables and of the native segments between them. A segment consists of fused kernels.

mod caching;
mod cells;
mod chain;
mod deferred;
mod description;
mod gather;
mod geometry;
mod row;
mod run;
mod segment;
mod tables;

use std::sync::Arc;

use feedline_core::{
    COLLATE, Callable, Error, Name, Op, OpPosition, READ, Result, Schema, SeekIndexStore, Source,
    Step,
};

pub(crate) use self::caching::{AutoCache, BranchShare, CachePoint, describe, min_ttl};
use self::caching::{CacheLayer, Candidate};
pub use self::caching::{RowKey, is_auto_cacheable, objection, transforms_of};
use self::chain::Chain;
pub use self::deferred::Arrival;
pub use self::description::Description;
pub use self::row::Row;

/// One stage in the processing of a dataset's samples.
#[derive(Clone)]
pub enum Edit {
    /// A native op or user code.
    Step(Step),
    /// Fields to rename, as (old, new).
    Rename(Vec<(Name, Name)>),
    /// A cache point.
    Cache(Arc<CachePoint>),
}

/// A source and the stages that its samples go through.
#[derive(Clone)]
pub struct Branch {
    /// Where the samples are read.
    pub source: Arc<dyn Source>,
    /// The stages, in order.
    pub edits: Vec<Edit>,
    /// A cache that chooses its own position among them.
    pub(crate) auto: Option<Arc<AutoCache>>,
    /// Whether its samples may be loaded on another machine.
    pub(crate) is_for_actors: bool,
}

impl Branch {
    pub(crate) fn op_versions(&self) -> Vec<u32> {
        self.ops().map(|op| op.version()).collect()
    }

    pub(crate) fn ops(&self) -> impl Iterator<Item = &Arc<dyn Op>> {
        self.edits.iter().filter_map(Edit::op)
    }

    /// Whether its samples depend on files that the source's version does not cover.
    pub(crate) fn reads_untracked_files(&self) -> bool {
        self.ops().any(|op| op.reads_files()) || self.source.constraints().objection.is_some()
    }
}

/// A branch, ready to run.
pub struct Program {
    /// What it was compiled from.
    pub branch: Branch,
    /// All stages that are not deferred, as they run without any cache.
    whole: Chain,
    /// The deferred stages, if there are any.
    deferred: Option<Chain>,
    /// The caches that the user added explicitly.
    layers: Vec<CacheLayer>,
    /// One for each possible position of an automatic cache.
    candidates: Vec<Candidate>,
    /// Where one of its caches stores the seek indexes of its files.
    seek_indexes: Option<Arc<dyn SeekIndexStore>>,
    random: bool,
    /// Whether a transform reads files whose paths are in the rows.
    reads_files: bool,
    op_versions: Vec<u32>,
}

/// All branches of a dataset, ready to run.
pub struct Pipeline {
    /// One for each branch.
    pub programs: Vec<Program>,
    /// The schema that the samples of every branch match.
    pub schema: Schema,
    /// Each timer's transform: its number in its branch, and its name.
    pub timers: Vec<(usize, String)>,
    /// Whether batches can be filled one column at a time.
    pub columnar: bool,
    /// Whether that is possible from tables, which may have to be loaded and may not stack.
    pub tabular: bool,
}

impl Pipeline {
    pub(crate) fn compile(branches: Vec<Branch>) -> Result<Self> {
        let mut timers = vec![(0, "read".to_owned()), (usize::MAX, "collate".to_owned())];
        let programs = branches.into_iter().map(|branch| Program::compile(branch, &mut timers));
        let programs: Vec<Program> = programs.collect::<Result<_>>()?;
        let mut schemas = programs.iter().map(Program::schema);
        let first = schemas.next().cloned().unwrap_or_default();
        let schema = schemas.try_fold(first, merge_schemas)?;
        let fixed = schema.fields.iter().all(|field| field.fixed_layout().is_some());
        let columnar = fixed && programs.iter().all(|program| program.gives_columns(&schema));
        let tabular = !columnar && programs.iter().all(|program| program.gives_tables(&schema));
        Ok(Self { programs, schema, timers, columnar, tabular })
    }

    /// Whether a file that an op has loaded, such as a tokenizer, has changed since.
    pub(crate) fn is_outdated(&self) -> bool {
        self.programs.iter().any(|program| program.op_versions != program.branch.op_versions())
    }

    /// Whether all transforms are native and deterministic.
    pub(crate) fn is_fixed(&self) -> bool {
        self.programs.iter().all(|program| program.whole.callables.is_empty() && !program.random)
    }

    /// Whether any samples may go through a cache.
    pub fn stops_anywhere(&self) -> bool {
        self.programs.iter().any(Program::may_use_cache)
    }

    /// The branch of each program.
    pub fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.programs.iter().map(|program| &program.branch)
    }

    /// The source of the sample `at`.
    #[inline]
    pub fn source(&self, at: Located) -> &dyn Source {
        &*self.programs[at.branch].branch.source
    }

    /// The first user code in any branch.
    pub fn first_callable(&self) -> Option<&Arc<dyn Callable>> {
        self.programs.iter().find_map(|program| Some(program.whole.callables.first()?.callable()))
    }

    /// Whether any transform is user code.
    pub fn has_callables(&self) -> bool {
        self.first_callable().is_some()
    }

    /// The transforms of all branches.
    pub fn transforms(&self) -> impl Iterator<Item = &Step> {
        self.branches().flat_map(|branch| transforms_of(&branch.edits))
    }

    /// Runs a thread's `work` inside any per-thread state that the callables need.
    pub fn host_thread(&self, work: &mut (dyn FnMut() + Send)) {
        match self.first_callable() {
            Some(callable) => callable.host_thread(work),
            None => work(),
        }
    }
}

impl Edit {
    pub(crate) fn op(&self) -> Option<&Arc<dyn Op>> {
        if let Edit::Step(Step::Op(op)) = self { Some(op) } else { None }
    }

    fn callable(&self) -> Option<&Arc<dyn Callable>> {
        if let Edit::Step(Step::Callable(callable)) = self { Some(callable) } else { None }
    }

    fn cache_point(&self) -> Option<&Arc<CachePoint>> {
        if let Edit::Cache(point) = self { Some(point) } else { None }
    }
}

impl Program {
    fn compile(branch: Branch, timers: &mut Vec<(usize, String)>) -> Result<Self> {
        geometry::check_alignment(&branch.edits)?;
        // Branches with the same transform in the same position share its timer.
        let mut timer = |position: usize, name: &str| {
            let known = timers.iter().position(|(at, own)| *at == position && own == name);
            known.unwrap_or_else(|| {
                timers.push((position, name.to_owned()));
                timers.len() - 1
            })
        };
        let mut transforms = 0;
        let mut random_transforms = 0;
        let mut place = |stage: &Edit| {
            let Edit::Step(transform) = stage else { return OpPosition::default() };
            transforms += 1;
            let place =
                OpPosition { timer: timer(transforms, transform.name()), draw: random_transforms };
            random_transforms += u64::from(transform.is_random());
            place
        };
        let all: Vec<(Edit, OpPosition)> =
            branch.edits.iter().map(|stage| (stage.clone(), place(stage))).collect();
        let source = &*branch.source;
        let start = (0, branch.source.schema());
        let whole = Chain::compile(&all, 0..branch.deferred_start(), source.schema())?;
        let rest = Some(branch.deferred_start()..all.len()).filter(|rest| !rest.is_empty());
        let deferred = rest.map(|rest| Chain::compile(&all, rest, whole.schema())).transpose()?;
        let all = &all[..branch.deferred_start()];
        let mut layers = Vec::<CacheLayer>::new();
        let mut candidates = Vec::<Candidate>::new();
        let mut from = 0;
        for (at, stage) in branch.edits.iter().enumerate() {
            if let Edit::Cache(point) = stage
                && point.bytes.is_none()
            {
                let input = layers.last().map_or(start, |last| (from, last.before.schema()));
                layers.push(CacheLayer::compile(source, all, input, at, point, timer(0, "cache"))?);
                from = at;
            }
        }
        for (at, point) in branch.auto.iter().flat_map(|auto| &auto.cache_points) {
            let input = candidates.last().map_or(source.schema(), |last| last.chain.schema());
            let mut chain = Chain::compile(all, from..*at, input)?;
            chain.forbids_rng = true;
            let layer = CacheLayer::compile(source, all, start, *at, point, timer(0, "cache"))?;
            candidates.push(Candidate { layer, chain });
            from = *at;
        }
        let reads_files = branch.ops().any(|op| op.reads_files());
        Ok(Self {
            whole,
            deferred,
            layers,
            candidates,
            seek_indexes: branch.seek_index_store(),
            random: random_transforms > 0,
            reads_files,
            op_versions: branch.op_versions(),
            branch,
        })
    }

    fn schema(&self) -> &Schema {
        self.deferred.as_ref().unwrap_or(&self.whole).schema()
    }

    /// Whether it only has kernels on single fields, and returns the fields of `merged` in order.
    fn is_per_field_of(&self, merged: &Schema) -> bool {
        let names =
            |schema: &Schema| schema.fields.iter().map(|f| f.name.clone()).collect::<Vec<_>>();
        let is_plain = self.layers.is_empty() && !self.branch.is_for_actors;
        is_plain && self.whole.is_per_field() && names(self.schema()) == names(merged)
    }

    fn gives_columns(&self, merged: &Schema) -> bool {
        self.is_per_field_of(merged)
            && (0..merged.fields.len())
                .all(|field| self.branch.source.columnar().column(field).is_some())
    }

    fn gives_tables(&self, merged: &Schema) -> bool {
        let source = &self.branch.source;
        let is_dense = |field: usize| {
            [source.schema(), merged].iter().all(|of| of.fields[field].fixed_layout().is_some())
        };
        source.columnar().is_tabular()
            && self.is_per_field_of(merged)
            && (0..merged.fields.len())
                .all(|field| self.whole.head.by_field[field].is_empty() || is_dense(field))
    }

    /// The source's number for the field now called `name`, if no transform can have changed it.
    pub(crate) fn untouched_field(&self, name: &str) -> Option<usize> {
        let field = self.schema().position(name)?;
        let mut chains = std::iter::once(&self.whole).chain(&self.deferred);
        chains.all(|chain| chain.leaves_untouched(field)).then_some(field)
    }

    /// A line for each thing that runs, in order; indented lines give details.
    pub fn explain(&self, in_processes: bool) -> Vec<String> {
        let place = match in_processes {
            true => "in the worker processes",
            false if self.branch.is_for_actors => "on the actors and the worker threads",
            false => "on the worker threads",
        };
        let last = self.deferred.is_none().then_some(self.whole.callables.len());
        let mut lines = self.whole.head.explain(last == Some(0));
        for (number, user_code) in self.whole.callables.iter().enumerate() {
            lines.push(format!("callable: {}, {place}", user_code.callable().name()));
            lines.extend(user_code.preview.explain(last == Some(number + 1)));
        }
        lines.extend(self.deferred.iter().flat_map(|rest| rest.head.explain(true)));
        lines
    }
}

/// The schema that describes the samples of both.
fn merge_schemas(mut merged: Schema, other: &Schema) -> Result<Schema> {
    if merged.open || other.open {
        merged.fields.clear();
        merged.open = true;
        return Ok(merged);
    }
    let mismatch = Error::Argument(format!(
        "the datasets must have the same fields and types, but have {merged} and {other}; \
         rename or map them first"
    ));
    if merged.fields.len() != other.fields.len() {
        return Err(mismatch);
    }
    for field in &mut merged.fields {
        let twin = &other.fields[other.position(&field.name).ok_or_else(|| mismatch.clone())?];
        if field.classes.is_some() && twin.classes.is_some() && field.classes != twin.classes {
            return Err(Error::Argument(format!(
                "the datasets have different classes, so {:?} would mean two things; \
                 open each with the same classes=[...]",
                field.name
            )));
        }
        *field = field.clone().common_with(twin).ok_or_else(|| mismatch.clone())?;
    }
    Ok(merged)
}

/// Where a sample comes from.
#[derive(Clone, Copy, Debug)]
pub struct Located {
    /// The number of its branch.
    pub branch: usize,
    /// The row in that branch's source.
    pub row: u64,
    /// Distinguishes the repeats of one key, so that each gets its own random parameters. It is 0
    /// for the first.
    pub occurrence: u64,
}
