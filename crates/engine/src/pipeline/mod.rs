//! A dataset's steps, checked against its schema and fused into kernels.

mod caching;
mod cells;
mod description;
mod gather;
mod moves;
mod run;
mod segment;
mod stretch;
mod tables;
mod travel;

use std::sync::Arc;

use feedline_core::{
    COLLATE, Callable, Error, Name, Place, READ, Result, Schema, ShortcutStore, Source, Step,
};

pub use self::caching::{
    Auto, Input, Mark, RowKey, Share, describe, least_ttl, objection, steps_of,
};
use self::caching::{Candidate, Stop};
pub use self::description::Description;
pub use self::run::{Row, catch_panic};
use self::stretch::Stretch;
pub use self::travel::Arrival;
use crate::dataset::Located;

/// One thing that was done to a dataset's samples.
#[derive(Clone)]
pub enum Edit {
    Step(Step),
    Rename(Vec<(Name, Name)>),
    Cache(Arc<Mark>),
}

/// A source and what is done to its samples.
#[derive(Clone)]
pub struct Branch {
    pub source: Arc<dyn Source>,
    pub edits: Vec<Edit>,
    /// A cache that chooses its own place among them.
    pub auto: Option<Arc<Auto>>,
    /// Whether its samples may be made on another machine.
    pub travels: bool,
}

impl Branch {
    pub fn op_versions(&self) -> Vec<u32> {
        let version = |edit: &Edit| {
            if let Edit::Step(Step::Op(op)) = edit { Some(op.version()) } else { None }
        };
        self.edits.iter().filter_map(version).collect()
    }
}

/// A branch, ready to run.
pub struct Program {
    pub branch: Branch,
    /// All its edits before any journey, as they run without any cache.
    whole: Stretch,
    /// The others, if there are any.
    on_arrival: Option<Stretch>,
    /// The caches of samples that were asked for by name.
    stops: Vec<Stop>,
    /// One for each mark of an automatic cache.
    candidates: Vec<Candidate>,
    /// Where one of its caches keeps the indexes of its files.
    shortcuts: Option<Arc<dyn ShortcutStore>>,
    random: bool,
    /// Whether a step reads files that the rows name.
    reads_files: bool,
    op_versions: Vec<u32>,
}

/// All branches of a dataset, ready to run.
pub struct Pipeline {
    pub programs: Vec<Program>,
    /// What holds for the samples of every branch.
    pub schema: Schema,
    /// Each timer's step: its number in its branch, and its name.
    pub timers: Vec<(usize, String)>,
    /// Whether batches can be filled a column at a time.
    pub columnar: bool,
    /// Whether they can be from tables, whose rows may be slow to come and may not stack.
    pub tabular: bool,
}

impl Pipeline {
    pub fn compile(branches: Vec<Branch>) -> Result<Self> {
        let mut timers = vec![(0, "read".to_owned()), (usize::MAX, "collate".to_owned())];
        let programs: Vec<Program> = branches
            .into_iter()
            .map(|branch| Program::compile(branch, &mut timers))
            .collect::<Result<_>>()?;
        let mut schemas = programs.iter().map(Program::schema);
        let first = schemas.next().cloned().unwrap_or_default();
        let schema = schemas.try_fold(first, merge_schemas)?;
        let fixed = schema.fields.iter().all(|field| field.fixed_layout().is_some());
        let columnar = fixed && programs.iter().all(|program| program.gives_columns(&schema));
        let tabular = !columnar && programs.iter().all(|program| program.gives_tables(&schema));
        Ok(Self { programs, schema, timers, columnar, tabular })
    }

    /// Whether a file that an op has loaded, such as a tokenizer, has changed since.
    pub fn is_outdated(&self) -> bool {
        self.programs.iter().any(|program| program.op_versions != program.branch.op_versions())
    }

    /// Whether all steps are native and draw nothing.
    pub fn is_fixed(&self) -> bool {
        self.programs.iter().all(|program| program.whole.hops.is_empty() && !program.random)
    }

    /// Whether any samples may go by way of a cache.
    pub fn stops_anywhere(&self) -> bool {
        self.programs.iter().any(Program::may_stop)
    }

    pub fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.programs.iter().map(|program| &program.branch)
    }

    #[inline]
    pub fn source(&self, at: Located) -> &dyn Source {
        &*self.programs[at.branch].branch.source
    }

    pub fn first_callable(&self) -> Option<&Arc<dyn Callable>> {
        self.programs.iter().find_map(|program| Some(program.whole.hops.first()?.callable()))
    }
}

impl Edit {
    /// Whether it is an op that reads files which the rows name.
    pub fn reads_files(&self) -> bool {
        matches!(self, Edit::Step(Step::Op(op)) if op.reads_files())
    }
}

impl Program {
    fn compile(branch: Branch, timers: &mut Vec<(usize, String)>) -> Result<Self> {
        moves::refuse_separate_draws(&branch.edits)?;
        // Branches with the same step in the same position share its timer.
        let mut timer = |position: usize, name: &str| {
            let known = timers.iter().position(|(at, own)| *at == position && own == name);
            known.unwrap_or_else(|| {
                timers.push((position, name.to_owned()));
                timers.len() - 1
            })
        };
        let (mut steps, mut draws) = (0, 0);
        let mut place = |edit: &Edit| {
            let Edit::Step(step) = edit else { return Place::default() };
            steps += 1;
            let draw = draws;
            draws += u64::from(step.is_random());
            Place { timer: timer(steps, step.name()), draw }
        };
        let all: Vec<(Edit, Place)> =
            branch.edits.iter().map(|edit| (edit.clone(), place(edit))).collect();
        let (source, start) = (&*branch.source, (0, branch.source.schema()));
        let whole = Stretch::compile(&all, 0..branch.departure(), source.schema())?;
        let rest = Some(branch.departure()..all.len()).filter(|rest| !rest.is_empty());
        let on_arrival =
            rest.map(|rest| Stretch::compile(&all, rest, whole.schema())).transpose()?;
        let all = &all[..branch.departure()];
        let (mut stops, mut candidates, mut from) =
            (Vec::<Stop>::new(), Vec::<Candidate>::new(), 0);
        for (at, edit) in branch.edits.iter().enumerate() {
            if let Edit::Cache(mark) = edit
                && mark.bytes.is_none()
            {
                let input = stops.last().map_or(start, |last| (from, last.before.schema()));
                stops.push(Stop::compile(source, all, input, at, mark, timer(0, "cache"))?);
                from = at;
            }
        }
        for (at, mark) in branch.auto.iter().flat_map(|auto| &auto.marks) {
            let input = candidates.last().map_or(source.schema(), |last| last.step.schema());
            let mut step = Stretch::compile(all, from..*at, input)?;
            step.must_not_draw = true;
            candidates.push(Candidate {
                stop: Stop::compile(source, all, start, *at, mark, timer(0, "cache"))?,
                step,
            });
            from = *at;
        }
        Ok(Self {
            whole,
            on_arrival,
            stops,
            candidates,
            shortcuts: branch.shortcut_store(),
            random: draws > 0,
            reads_files: branch.edits.iter().any(Edit::reads_files),
            op_versions: branch.op_versions(),
            branch,
        })
    }

    fn schema(&self) -> &Schema {
        self.on_arrival.as_ref().unwrap_or(&self.whole).schema()
    }

    fn is_lanes_only(&self) -> bool {
        self.whole.hops.is_empty() && self.whole.head.stages.is_empty()
    }

    fn is_lanes_of(&self, merged: &Schema) -> bool {
        let names =
            |schema: &Schema| schema.fields.iter().map(|f| f.name.clone()).collect::<Vec<_>>();
        self.stops.is_empty()
            && !self.branch.travels
            && self.is_lanes_only()
            && names(self.schema()) == names(merged)
    }

    fn gives_columns(&self, merged: &Schema) -> bool {
        self.is_lanes_of(merged)
            && (0..merged.fields.len()).all(|field| self.branch.source.column(field).is_some())
    }

    fn gives_tables(&self, merged: &Schema) -> bool {
        let source = &self.branch.source;
        let is_dense = |field: usize| {
            [source.schema(), merged].iter().all(|of| of.fields[field].fixed_layout().is_some())
        };
        source.is_tabular()
            && self.is_lanes_of(merged)
            && (0..merged.fields.len())
                .all(|field| self.whole.head.lanes[field].is_empty() || is_dense(field))
    }

    /// The source's number for the field now called `name`, if no step can have changed it.
    pub fn untouched_field(&self, name: &str) -> Option<usize> {
        let field = self.schema().position(name).filter(|_| self.is_lanes_only())?;
        let is_untouched = |own: &Stretch| {
            own.hops.is_empty() && own.head.stages.is_empty() && own.head.lanes[field].is_empty()
        };
        self.on_arrival.iter().chain([&self.whole]).all(is_untouched).then_some(field)
    }

    /// A line for each thing that runs, in order; indented lines give details.
    pub fn explain(&self, in_processes: bool) -> Vec<String> {
        let place = match in_processes {
            true => "in the worker processes",
            false if self.branch.travels => "on the actors and the worker threads",
            false => "on the worker threads",
        };
        let last = self.on_arrival.is_none().then_some(self.whole.hops.len());
        let mut lines = self.whole.head.explain(last == Some(0));
        for (number, hop) in self.whole.hops.iter().enumerate() {
            lines.push(format!("callable: {}, {place}", hop.callable().name()));
            lines.extend(hop.preview.explain(last == Some(number + 1)));
        }
        lines.extend(self.on_arrival.iter().flat_map(|rest| rest.head.explain(true)));
        lines
    }
}

/// What is true of the samples of both.
fn merge_schemas(mut merged: Schema, other: &Schema) -> Result<Schema> {
    if merged.open || other.open {
        (merged.fields, merged.open) = (Vec::new(), true);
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
