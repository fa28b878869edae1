//! Opens paths and URLs, choosing among the packed, paired, local and sharded readers.

mod packed;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::seed::hash_bytes;
use feedline_core::{Error, Result, Source, parallel, redact_url};
use feedline_format_core::condition::Condition;
use feedline_format_core::opening::Pruning;
use feedline_format_core::options::ReadOptions;
use feedline_format_core::projection::project;
use feedline_format_core::spec::Opener;
use feedline_formats::{Format, idx, image_folder, tokens, volumes};
use feedline_store::file::open_error;
use feedline_store::listing::readable;
use feedline_store::{
    Found, Places, Stores, Watch, find, is_pattern, is_url, refuse_malformed_url,
};

use crate::file_set::FileSet;
use crate::layout::local::{self, Route};
use crate::{OpenOptions, detect, layout, paired, watch};

/// A source, and which of its rows are wanted.
pub struct Part {
    /// All rows, before filtering.
    pub source: Arc<dyn Source>,
    /// The selected rows in ascending order. `None` means all.
    pub rows: Option<Vec<u64>>,
    /// A source with only the fields that the remaining condition needs, and that condition.
    pub test: Option<(Arc<dyn Source>, Condition)>,
}

/// A source that is not packed, before `where` is applied to its rows.
type Unpacked = (Arc<dyn Source>, Pruning);

/// Opens the data at `paths`: as one part if they are shards, or else as one part each.
pub fn open(paths: &[PathBuf], options: &OpenOptions) -> Result<Vec<Part>> {
    options.check()?;
    if paths.is_empty() {
        return Err(Error::Argument("there is no path to open".into()));
    }
    let mirrors = options.mirrors.iter().map(|mirror| &mirror.place);
    paths.iter().chain(mirrors).try_for_each(|path| refuse_malformed_url(path))?;
    if paths.len() > 1 && !options.mirrors.is_empty() {
        let message = "mirrors need one source: a folder, a pattern or a file";
        return Err(Error::Argument(message.into()));
    }
    if options.chooses_split() {
        let each = paths.iter().map(|path| open_split(&options.stores(), path, options));
        return Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect());
    }
    let stores = options.stores();
    let places = paths.iter().map(|path| Places::new(path, &stores, &options.mirrors));
    let places = places.collect::<Result<Vec<_>>>()?;
    let find = |places: &Places| packed::find_manifest(places, options.revision, paths.len() == 1);
    let manifests = parallel::map(&places, find).into_iter().collect::<Result<Vec<_>>>()?;
    if manifests.iter().all(Option::is_none) {
        return open_unpacked(&stores, paths, options);
    }
    let mut parts = Vec::new();
    for (path, manifest) in paths.iter().zip(manifests) {
        // Each part counts its own requests.
        let stores = options.stores();
        match manifest {
            Some((manifest, note)) => {
                let places = Places::new(path, &stores, &options.mirrors)?;
                parts.push(packed::open(&places, manifest, options, note.into_iter().collect())?)
            }
            None => parts.extend(open_unpacked(&stores, std::slice::from_ref(path), options)?),
        }
    }
    Ok(parts)
}

/// Opens the split or the config that `options` choose in the folder at `path`.
fn open_split(stores: &Arc<Stores>, path: &Path, options: &OpenOptions) -> Result<Vec<Part>> {
    let is_packed = |path: &Path, options: &OpenOptions| {
        let places = Places::new(path, stores, &options.mirrors)?;
        packed::find_manifest(&places, options.revision, true).map(|manifest| manifest.is_some())
    };
    if is_packed(path, options)? {
        return Err(Error::Argument(format!(
            "{} is a packed dataset, which has no splits or configs; leave out split= and config=",
            redact_url(&readable(path))
        )));
    }
    // Each split may have been packed into a folder of its name.
    let is_name = |split: &&str| !split.contains('/') && !split.trim_matches('.').is_empty();
    if let Some(split) = options.split.as_deref().filter(is_name)
        && options.config.is_none()
        && stores.address(path)?.can_list()
        && is_packed(&path.join(split), &options.within(split.as_ref()))?
    {
        return open(&[path.join(split)], &options.within(split.as_ref()));
    }
    let paths = [path.to_owned()];
    if options.patterns.is_some() {
        let found = find(stores, &paths, false, &options.progress)?;
        let advice =
            "that split has no folder of its own; write it into patterns= in place of split=";
        let folder = layout::split_folder(found, |_| true, options)?;
        let folder = folder.ok_or_else(|| Error::Argument(advice.into()))?;
        return open(&[path.join(&folder)], &options.within(&folder));
    }
    let mut options = options.clone();
    // Ranks agree on one listing per split, even if several splits share a location.
    let choice = hash_bytes(options.split_choice().as_bytes());
    if let Watch::Shared(location) = &mut options.watch {
        location.push(format!("split-{choice:016x}"));
    }
    open_unpacked(stores, &paths, &options)
}

fn open_unpacked(
    stores: &Arc<Stores>,
    paths: &[PathBuf],
    options: &OpenOptions,
) -> Result<Vec<Part>> {
    let options = &OpenOptions { format: options.implied_format(), ..options.clone() };
    let paths: &Vec<PathBuf> =
        &paths.iter().map(|path| tokens::named_by(path).unwrap_or_else(|| path.clone())).collect();
    let sources = open_sources(stores, paths, options)?;
    if options.revision.is_some() {
        let location = &sources[0].0.summary().location;
        let message = format!("{location} has no revisions: feedline pack did not write it");
        return Err(Error::Argument(message));
    }
    let mut condition = options.for_reading().condition()?;
    condition.0.retain(|it| !sources.iter().all(|(_, pruning)| pruning.keys.contains(&it.field)));
    let mut parts = Vec::new();
    for (source, pruning) in sources {
        parts.push(Part { source, rows: pruning.matches_nothing.then(Vec::new), test: None });
    }
    if !condition.0.is_empty() {
        let narrow = OpenOptions { columns: Some(condition.fields()), ..options.clone() };
        let narrow = open_sources(stores, paths, &narrow).map_err(|error| error.about("where"))?;
        for (part, (narrow, _)) in parts.iter_mut().zip(narrow) {
            let condition = condition.clone().fitted(narrow.schema())?;
            if narrow.fingerprint() != part.source.fingerprint() {
                let location = &narrow.summary().location;
                return Err(Error::Source(format!("{location} changed while it was opened")));
            }
            part.test = Some((narrow, condition));
        }
    }
    Ok(parts)
}

fn open_sources(
    stores: &Arc<Stores>,
    paths: &[PathBuf],
    options: &OpenOptions,
) -> Result<Vec<Unpacked>> {
    if !options.chooses_split()
        && let Some(source) = paired::open(stores, paths, options)?
    {
        return Ok(vec![(source, Pruning::default())]);
    }
    let local_formats: Vec<_> =
        paths.iter().map(|path| local_format(stores, path, options)).collect::<Result<_>>()?;
    if local_formats.iter().all(Option::is_none) {
        return Ok(vec![open_shards(stores.clone(), paths, options)?]);
    }
    let each = paths.iter().zip(local_formats).map(|(path, local)| match local {
        Some((format, path)) => open_local(stores, format, path, options),
        None => open_shards(stores.clone(), std::slice::from_ref(path), options),
    });
    each.collect()
}

/// The format and the absolute path, if `path` has a local reader that needs no listing.
fn local_format(
    stores: &Stores,
    path: &Path,
    options: &OpenOptions,
) -> Result<Option<(Format, PathBuf)>> {
    if !options.mirrors.is_empty() || is_pattern(path) || is_url(path) && !path.starts_with("file:")
    {
        return Ok(None);
    }
    let Some(path) = stores.address(path)?.local().map(Path::to_owned) else { return Ok(None) };
    let is_folder = path.metadata().map_err(|error| open_error(&path, error))?.is_dir();
    let format = options.format.or(match is_folder {
        true if options.patterns.is_some() => Some(Format::Volumes),
        true if let Some(extensions) = &options.extensions => {
            Some(detect::by_extensions(extensions))
        }
        true if options.grows() => None,
        true => detect::sniff_folder(&path),
        false if volumes::is_one_volume(path.as_os_str()) => Some(Format::Volumes),
        false => idx::is_idx(&path).then_some(Format::Idx),
    });
    let is_local = |format: &Format| {
        let reads_paths = matches!(format.spec().opener, Opener::LocalPath(_));
        (reads_paths || *format == Format::ImageFolder) && !options.grows()
    };
    Ok(format.filter(is_local).map(|format| (format, path)))
}

fn open_local(
    stores: &Arc<Stores>,
    format: Format,
    path: PathBuf,
    options: &OpenOptions,
) -> Result<Unpacked> {
    let listed = || open_shards(stores.clone(), std::slice::from_ref(&path), options);
    let (folder, classes) = match local::route(stores, format, &path, options)? {
        Route::Whole => (path.clone(), None),
        Route::Split(folder, classes) => (path.join(folder), classes),
        Route::Listed => return listed(),
    };
    options.check_for(format)?;
    let source: Arc<dyn Source> = match format.spec().opener {
        Opener::LocalPath(open) => open(&folder, &options.for_reading())?,
        // Of the formats with shards, only image folders also have a local reader.
        Opener::Shards(_) => {
            let classes = options.classes.clone().or(classes);
            let images =
                image_folder::open(folder, &ReadOptions { classes, ..options.for_reading() })?;
            let tables: Vec<String> = images.tables.iter().map(|table| readable(table)).collect();
            if local::needs_listing(&images, &tables, options) {
                return listed();
            }
            local::check_labels(&images, &tables, options)?;
            Arc::new(images)
        }
    };
    Ok((project(source, options.columns.as_deref())?, Pruning::default()))
}

/// A packed folder keeps the shards of old revisions and of unfinished jobs, so a glob could match
/// the same samples twice.
fn refuse_mixed_revisions(found: &Found) -> Result<()> {
    let mut jobs = HashMap::new();
    for object in found.objects.iter().filter(|_| found.is_listed) {
        let (folder, name) = object.name.rsplit_once('/').unwrap_or(("", &object.name));
        if let Some(job) = feedline_packed::Names::of(name, |_| false)
            && *jobs.entry(folder).or_insert(job) != job
        {
            return Err(Error::Source(
                "it matches shards of several revisions of a packed dataset, so samples could come \
                 twice; open the dataset's folder itself"
                    .into(),
            ));
        }
    }
    Ok(())
}

fn open_shards(stores: Arc<Stores>, paths: &[PathBuf], options: &OpenOptions) -> Result<Unpacked> {
    let absolute = |path: &PathBuf| {
        if is_url(path) { path.clone() } else { std::path::absolute(path).unwrap_or(path.clone()) }
    };
    let mut files =
        FileSet { stores, paths: paths.iter().map(absolute).collect(), options: options.clone() };
    let mut notes = Vec::new();
    let (format, found, replicas) = match options.mirrors.is_empty() {
        true => files.find(options, &mut notes).map(|(format, found)| (format, found, None))?,
        false => files.find_mirrored(&mut notes)?,
    };
    if matches!(format.spec().opener, Opener::LocalPath(_)) {
        return Err(Error::Source(format!(
            "{}: the {} format is only read from a local path that is not a pattern and is not watched or mirrored",
            files.place(),
            format.name()
        )));
    }
    // The options of a table apply to a folder's metadata.
    let tables = found.metadata.as_ref().map(|it| layout::metadata::format(it, &files.place()));
    options.check_for(tables.transpose()?.unwrap_or(format))?;
    refuse_mixed_revisions(&found).map_err(|error| error.about(&files.place()))?;
    if options.grows() {
        files.options.format = Some(format);
        return Ok((watch::watch_files(files, format)?, Pruning::default()));
    }
    let reading = options.for_reading();
    let mut opening = files.opening(&reading, format, &found)?;
    opening.notes = notes;
    opening.replicas = replicas;
    opening.images =
        options.images.as_ref().map(|path| files.stores.address(&absolute(path))).transpose()?;
    let opened = files.shards(format, found.objects, &mut opening)?;
    opening.problems.extend(opening.damaged.iter().map(|(_, why)| format!("left out: {why}")));
    let pruning = std::mem::take(&mut opening.pruning);
    Ok((Arc::new(files.source(format, opened, None, opening)?), pruning))
}
