//! A dataset's steps, checked against its schema and fused into kernels.

mod cells;
mod gather;
mod run;
mod segment;
mod tables;

use std::sync::Arc;

use feedline_core::{COLLATE, Callable, Error, Name, Place, READ, Result, Schema, Source, Step};

pub use self::run::{Row, catch_panic};
use self::segment::Segment;
use crate::dataset::Located;

/// One thing that was done to a dataset's samples.
#[derive(Clone)]
pub enum Edit {
    Step(Step),
    Rename(Vec<(Name, Name)>),
}

/// A source and what is done to its samples.
#[derive(Clone)]
pub struct Branch {
    pub source: Arc<dyn Source>,
    pub edits: Vec<Edit>,
}

/// A callable, and the native edits that follow it. Those are bound to each sample it returns.
struct Hop {
    callable: Arc<dyn Callable>,
    place: Place,
    then: Vec<(Edit, Place)>,
    /// The same edits bound to an unknown schema, for checking and explaining.
    preview: Segment,
}

/// A branch, ready to run.
pub struct Program {
    branch: Branch,
    /// The native edits before the first callable.
    head: Segment,
    hops: Vec<Hop>,
    random: bool,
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

    /// Whether all steps are native and draw nothing.
    pub fn is_fixed(&self) -> bool {
        self.programs.iter().all(|program| program.hops.is_empty() && !program.random)
    }

    pub fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.programs.iter().map(|program| &program.branch)
    }

    #[inline]
    pub fn source(&self, at: Located) -> &dyn Source {
        &*self.programs[at.branch].branch.source
    }

    pub fn first_callable(&self) -> Option<&Arc<dyn Callable>> {
        self.programs.iter().find_map(|program| Some(&program.hops.first()?.callable))
    }
}

impl Program {
    fn compile(branch: Branch, timers: &mut Vec<(usize, String)>) -> Result<Self> {
        let (mut steps, mut draws) = (0, 0);
        let mut place = |edit: &Edit| {
            let Edit::Step(step) = edit else { return Place::default() };
            steps += 1;
            // Branches with the same step in the same position share its timer.
            let known = timers.iter().position(|(at, name)| *at == steps && name == step.name());
            let timer = known.unwrap_or_else(|| {
                timers.push((steps, step.name().to_owned()));
                timers.len() - 1
            });
            let draw = draws;
            draws += u64::from(step.is_random());
            Place { timer, draw }
        };
        let placed: Vec<(Edit, Place)> =
            branch.edits.iter().map(|edit| (edit.clone(), place(edit))).collect();
        let callable_of = |edit: &Edit| match edit {
            Edit::Step(Step::Callable(callable)) => Some(callable.clone()),
            _ => None,
        };
        let mut runs = placed.split(|(edit, _)| callable_of(edit).is_some());
        let head = Segment::bind(branch.source.schema().clone(), runs.next().unwrap_or_default())?;
        let callables =
            placed.iter().filter_map(|(edit, place)| Some((callable_of(edit)?, *place)));
        let hops = callables.zip(runs).map(|((callable, place), then)| {
            let mut unknown = Schema::unknown();
            unknown.home = head.schema.home.clone();
            let preview = Segment::bind(unknown, then)?;
            Ok(Hop { callable, place, then: then.to_vec(), preview })
        });
        let hops = hops.collect::<Result<_>>()?;
        Ok(Self { head, hops, random: draws > 0, branch })
    }

    fn schema(&self) -> &Schema {
        self.hops.last().map_or(&self.head.schema, |hop| &hop.preview.schema)
    }

    fn is_lanes_only(&self) -> bool {
        self.hops.is_empty() && self.head.stages.is_empty()
    }

    fn is_lanes_of(&self, merged: &Schema) -> bool {
        let names =
            |schema: &Schema| schema.fields.iter().map(|f| f.name.clone()).collect::<Vec<_>>();
        self.is_lanes_only() && names(self.schema()) == names(merged)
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
                .all(|field| self.head.lanes[field].is_empty() || is_dense(field))
    }

    /// The source's number for the field now called `name`, if no step can have changed it.
    pub fn untouched_field(&self, name: &str) -> Option<usize> {
        let field = self.head.schema.position(name)?;
        (self.is_lanes_only() && self.head.lanes[field].is_empty()).then_some(field)
    }

    /// A line for each thing that runs, in order; indented lines give details.
    pub fn explain(&self, in_processes: bool) -> Vec<String> {
        let place = if in_processes { "in the worker processes" } else { "on the worker threads" };
        let mut lines = self.head.explain(self.hops.is_empty());
        for (number, hop) in self.hops.iter().enumerate() {
            lines.push(format!("callable: {}, {place}", hop.callable.name()));
            lines.extend(hop.preview.explain(number + 1 == self.hops.len()));
        }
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
