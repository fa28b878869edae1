//! Naming what a cache holds, and refusing steps whose results could not be told apart.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use feedline_cache::{Cache, Collection, Label};
use feedline_core::seed::hash_bytes;
use feedline_core::{ByteCache, Error, Identity, Kind, Result, Source, Step};

use crate::pipeline::{Branch, Edit};

/// Raise it when any source gives other samples for the same files, so that no cache serves the old
/// ones. An op has a version of its own.
const SOURCES_VERSION: u32 = 2;

/// A cache's place in one branch.
pub struct Mark {
    pub collection: Arc<Collection>,
    /// It is there if the source's remote files are kept as they are, in place of samples.
    pub bytes: Option<Arc<dyn ByteCache>>,
    /// Whether random steps come just before it, which then always draw the same.
    pub is_frozen: bool,
    /// Changes with each listing of a source whose records have no versions.
    pub(super) salt: u64,
}

/// A branch's part of its dataset.
#[derive(Clone, Default)]
pub struct Share {
    /// How many earlier branches read from the same place.
    pub twin: usize,
    /// About how many of its rows are used, and what part of all samples they are.
    pub rows: u64,
    pub fraction: f64,
    /// Some of those rows.
    pub examples: Vec<u64>,
}

/// Which data `source` gives after `edits`.
pub fn describe(source: &dyn Source, edits: &[Edit]) -> Identity {
    let mut identity = source.identity();
    let text = &mut identity.reading;
    let _ = write!(text, "\nsources {SOURCES_VERSION}");
    // Shapes and nulls are left out, since a new file may change what is known of them.
    for field in &source.schema().fields {
        let kind = if field.kind == Kind::Image { Kind::Array } else { field.kind };
        let _ = write!(text, "\n{:?}", (&field.name, kind, field.dtype, field.channels_last));
    }
    for edit in edits {
        let _ = match edit {
            Edit::Step(Step::Op(op)) => {
                write!(text, "\n{} {} {}", op.name(), op.version(), op.params())
            }
            Edit::Step(Step::Callable(callable)) => {
                identity.is_versioned &= callable.may_be_cached() && !callable.is_source();
                write!(text, "\n{:?}", (callable.name(), callable.identity()))
            }
            Edit::Step(other) => unreachable!("{other:?} is neither an op nor a callable"),
            Edit::Rename(names) => write!(text, "\n{names:?}"),
            Edit::Cache(mark) => match &mark.collection.cache().options().version {
                Some(version) => write!(text, "\nversion {version:?}"),
                None => Ok(()),
            },
        };
    }
    identity
}

/// The shortest `ttl` of the caches so far, which holds for later ones too.
pub fn least_ttl(source: &dyn Source, edits: &[Edit]) -> Option<Duration> {
    let ttl =
        |edit: &Edit| if let Edit::Cache(mark) = edit { mark.collection.label().ttl } else { None };
    edits.iter().filter_map(ttl).chain(source.terms().ttl).min()
}

/// Why the results of `step` must not be cached, if there is a reason.
pub fn objection(step: &Step) -> Option<String> {
    const FREEZE: &str = "or pass allow_random=True to keep one draw of each sample for ever";
    let name = step.name();
    Some(match step {
        Step::Callable(callable) if callable.may_be_cached() => return None,
        Step::Callable(callable) if callable.is_random() => format!(
            "{name} counts as random. If its result depends on its sample alone, wrap it in \
             fl.pure({name}, version=1). Otherwise cache before it, {FREEZE}"
        ),
        Step::Callable(_) => {
            format!(
                "{name} needs a version, as in fl.pure({name}, version=1), to be raised when its results change"
            )
        }
        _ if step.is_random() => {
            format!("{name} is random, so every epoch would be the same; cache before it, {FREEZE}")
        }
        _ => return None,
    })
}

pub fn steps_of(edits: &[Edit]) -> impl DoubleEndedIterator<Item = &Step> {
    edits.iter().filter_map(|edit| if let Edit::Step(step) = edit { Some(step) } else { None })
}

/// A step with its arguments, for people.
fn spelled(step: &Step) -> String {
    let params = if let Step::Op(op) = step { op.params() } else { Default::default() };
    let given = params.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let given: Vec<_> = given.map(|(name, value)| format!("{name}={value}")).collect();
    if given.is_empty() {
        step.name().into()
    } else {
        format!("{}({})", step.name(), given.join(", "))
    }
}

impl Mark {
    /// A mark at the end of `branch`, unless there is nothing to keep.
    pub fn at_end(cache: &Arc<Cache>, branch: &Branch, share: &Share) -> Result<Option<Arc<Self>>> {
        let since =
            branch.edits.iter().rposition(|edit| matches!(edit, Edit::Cache(_))).unwrap_or(0);
        let (allows_random, steps) =
            (cache.options().allow_random, || steps_of(&branch.edits[since..]));
        let of_steps =
            steps().filter(|step| !(allows_random && step.is_random())).find_map(objection);
        if let Some(why) = of_steps.or(branch.source.terms().objection.map(Into::into)) {
            return Err(Error::Argument(format!("cache: {why}")));
        }
        let is_frozen = allows_random && steps().any(Step::is_random);
        Ok(Self::new(cache, &*branch.source, &branch.edits, share, is_frozen))
    }

    pub(super) fn new(
        cache: &Arc<Cache>,
        source: &dyn Source,
        edits: &[Edit],
        share: &Share,
        is_frozen: bool,
    ) -> Option<Arc<Self>> {
        let steps: Vec<String> = steps_of(edits).map(spelled).collect();
        if steps.is_empty()
            && (0..source.schema().fields.len()).all(|field| source.column(field).is_some())
        {
            return None;
        }
        // Only a branch's first cache can have the source's bytes.
        let keeps_bytes = steps.is_empty()
            && source.has_remote_files()
            && !edits.iter().any(|edit| matches!(edit, Edit::Cache(_)));
        let Identity { place, reading, is_versioned } = describe(source, edits);
        let frozen = edits
            .iter()
            .enumerate()
            .filter(|(_, edit)| matches!(edit, Edit::Cache(mark) if mark.is_frozen));
        // Callables and datasets in memory may look alike and still differ.
        let has_callables = steps_of(edits).any(|step| matches!(step, Step::Callable(_)));
        let may_mislead = !is_versioned || has_callables;
        let context = (is_frozen, frozen.count(), may_mislead.then_some(share.twin));
        let persists = is_versioned || cache.options().vouches();
        let label = Label {
            identity: if keeps_bytes {
                format!("{place:?} as files")
            } else {
                format!("{place:?} {context:?} {reading}")
            },
            persists,
            source: place,
            steps,
            entries: if keeps_bytes {
                Collection::pieces_in(source.summary().bytes)
            } else {
                share.rows
            },
            is_remote: source.is_remote(),
            ttl: least_ttl(source, edits).into_iter().chain(cache.options().ttl).min(),
            needs_validation: has_callables && !cache.options().allow_random,
        };
        let collection = Collection::new(cache, label);
        let listing = source.growth().filter(|_| !persists).map(|growth| growth.listing());
        let salt = listing.map_or(0, |listing| hash_bytes(listing.as_bytes()));
        Some(Arc::new(Self {
            bytes: keeps_bytes.then(|| collection.for_bytes()),
            collection,
            is_frozen,
            salt,
        }))
    }
}
