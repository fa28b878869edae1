//! Cache points: the identity of what they store, and which transforms may come before them.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use feedline_cache::{Cache, Collection, Label};
use feedline_core::seed::hash_bytes;
use feedline_core::{ByteCache, Error, Identity, Kind, Result, Source, Step};

use crate::pipeline::{Branch, Edit};

/// Raise it when any source returns different samples for the same files, so that no cache serves
/// the old ones. An op has its own version.
const SOURCES_VERSION: u32 = 2;

/// A cache's position in one branch.
pub struct CachePoint {
    pub(crate) collection: Arc<Collection>,
    /// Set if the source's remote files are cached unchanged, instead of samples.
    pub(crate) bytes: Option<Arc<dyn ByteCache>>,
    /// Whether random transforms come just before it, whose parameters are then the same in every
    /// epoch.
    pub(super) is_frozen: bool,
    /// Changes with each listing of a source whose records have no versions.
    pub(super) salt: u64,
}

/// A branch's share of its dataset.
#[derive(Clone, Default)]
pub struct BranchShare {
    /// How many earlier branches read from the same location.
    pub twin: usize,
    /// About how many of its rows are used, and their fraction of all samples.
    pub rows: u64,
    pub fraction: f64,
    /// Some of those rows.
    pub examples: Vec<u64>,
}

/// The identity of the data that `source` returns after `edits`. It is hashed into cache keys.
pub fn describe(source: &dyn Source, edits: &[Edit]) -> Identity {
    let mut identity = source.identity();
    let text = &mut identity.reading;
    let _ = write!(text, "\nsources {SOURCES_VERSION}");
    // Shapes and nulls are left out, since a new file may change what is known of them.
    for field in &source.schema().fields {
        let kind = if field.kind == Kind::Image { Kind::Array } else { field.kind };
        let _ = write!(text, "\n{:?}", (&field.name, kind, field.dtype, field.channels_last));
    }
    for stage in edits {
        let _ = match stage {
            Edit::Step(Step::Op(op)) => {
                write!(text, "\n{} {} {}", op.name(), op.version(), op.params())
            }
            Edit::Step(Step::Callable(callable)) => {
                identity.is_versioned &= callable.may_be_cached() && !callable.is_source();
                write!(text, "\n{:?}", (callable.name(), callable.identity()))
            }
            Edit::Step(other) => unreachable!("{other:?} is neither an op nor a callable"),
            Edit::Rename(names) => write!(text, "\n{names:?}"),
            Edit::Cache(point) => match &point.collection.cache().options().version {
                Some(version) => write!(text, "\nversion {version:?}"),
                None => Ok(()),
            },
        };
    }
    identity
}

/// The shortest `ttl` of the caches so far, which applies to later ones too.
pub fn min_ttl(source: &dyn Source, edits: &[Edit]) -> Option<Duration> {
    let ttls = edits.iter().filter_map(|stage| stage.cache_point()?.collection.label().ttl);
    ttls.chain(source.constraints().ttl).min()
}

/// Why the results of `transform` must not be cached, if there is a reason.
pub fn objection(transform: &Step) -> Option<String> {
    const FREEZE: &str = "or pass allow_random=True to reuse one random result for each sample";
    let name = transform.name();
    Some(match transform {
        Step::Callable(callable) if callable.may_be_cached() => return None,
        Step::Callable(callable) if callable.is_random() => format!(
            "{name} counts as random. If its result depends on its sample alone, wrap it in \
             fl.pure({name}, version=1). Otherwise cache before it, {FREEZE}"
        ),
        Step::Callable(_) => format!(
            "{name} needs a version, as in fl.pure({name}, version=1), to be raised when its \
             results change"
        ),
        _ if transform.is_random() => {
            format!("{name} is random, so every epoch would be the same; cache before it, {FREEZE}")
        }
        _ => return None,
    })
}

/// The transforms among `edits`.
pub fn transforms_of(edits: &[Edit]) -> impl DoubleEndedIterator<Item = &Step> {
    edits
        .iter()
        .filter_map(|stage| if let Edit::Step(transform) = stage { Some(transform) } else { None })
}

/// A transform with its arguments, for reports.
fn with_arguments(transform: &Step) -> String {
    let params = if let Step::Op(op) = transform { op.params() } else { Default::default() };
    let given = params.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let given: Vec<_> = given.map(|(name, value)| format!("{name}={value}")).collect();
    if given.is_empty() {
        transform.name().into()
    } else {
        format!("{}({})", transform.name(), given.join(", "))
    }
}

impl CachePoint {
    /// A cache point at the end of `branch`, unless there is nothing to cache.
    pub(crate) fn at_end(
        cache: &Arc<Cache>,
        branch: &Branch,
        share: &BranchShare,
    ) -> Result<Option<Arc<Self>>> {
        let since =
            branch.edits.iter().rposition(|stage| stage.cache_point().is_some()).unwrap_or(0);
        let allows_random = cache.options().allow_random;
        let transforms = || transforms_of(&branch.edits[since..]);
        let of_transforms = transforms()
            .filter(|transform| !(allows_random && transform.is_random()))
            .find_map(objection);
        if let Some(why) = of_transforms.or(branch.source.constraints().objection.map(Into::into)) {
            return Err(Error::Argument(format!("cache: {why}")));
        }
        let is_frozen = allows_random && transforms().any(Step::is_random);
        Ok(Self::new(cache, &*branch.source, &branch.edits, share, is_frozen))
    }

    pub(super) fn new(
        cache: &Arc<Cache>,
        source: &dyn Source,
        edits: &[Edit],
        share: &BranchShare,
        is_frozen: bool,
    ) -> Option<Arc<Self>> {
        let transforms: Vec<String> = transforms_of(edits).map(with_arguments).collect();
        if transforms.is_empty()
            && (0..source.schema().fields.len())
                .all(|field| source.columnar().column(field).is_some())
        {
            return None;
        }
        // Only a branch's first cache can have the source's bytes.
        let earlier = || edits.iter().filter_map(Edit::cache_point);
        let keeps_bytes = transforms.is_empty()
            && source.storage().has_remote_files()
            && earlier().next().is_none();
        let Identity { place, reading, is_versioned } = describe(source, edits);
        let frozen = earlier().filter(|point| point.is_frozen);
        // Callables and datasets in memory may look alike and still differ.
        let has_callables = edits.iter().any(|stage| stage.callable().is_some());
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
            steps: transforms,
            entries: if keeps_bytes {
                Collection::pieces_in(source.summary().bytes)
            } else {
                share.rows
            },
            is_remote: source.storage().is_remote(),
            ttl: min_ttl(source, edits).into_iter().chain(cache.options().ttl).min(),
            needs_validation: has_callables && !cache.options().allow_random,
        };
        let collection = Collection::new(cache, label);
        let listing = source.growth().filter(|_| !persists).map(|growth| growth.listing());
        let salt = listing.map_or(0, |listing| hash_bytes(listing.as_bytes()));
        let bytes = keeps_bytes.then(|| collection.for_bytes());
        Some(Arc::new(Self { collection, bytes, is_frozen, salt }))
    }
}
