//! From paths and URLs to sources.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use feedline_core::{Error, Result, Source, Summary};

use crate::file::open_error;
use crate::format::opening::Opening;
use crate::format::projected::project;
use crate::format::{idx, image_folder, volumes};
use crate::sharded::{Segment, Shard, Sharded};
use crate::store::{Address, Found, Object, Stores, find, home, is_pattern, is_url, shown};
use crate::{Format, OpenOptions, detect, growth};

/// Opens the data at `paths`: as one source if they are shards, or else as one for each.
pub fn open(paths: &[PathBuf], options: &OpenOptions) -> Result<Vec<Arc<dyn Source>>> {
    options.check()?;
    if paths.is_empty() {
        return Err(Error::Argument("there is no path to open".into()));
    }
    let stores = Stores::new(options.storage.clone());
    let local_formats: Vec<_> =
        paths.iter().map(|path| local_format(&stores, path, options)).collect::<Result<_>>()?;
    if local_formats.iter().all(Option::is_none) {
        return Ok(vec![open_shards(stores, paths, options)?]);
    }
    let each = paths.iter().zip(local_formats).map(|(path, local)| match local {
        Some((format, path)) => open_local(format, path, options),
        None => open_shards(stores.clone(), std::slice::from_ref(path), options),
    });
    each.collect()
}

/// The format and the whole path, if it is one of the local formats that have no shards.
fn local_format(
    stores: &Stores,
    path: &Path,
    options: &OpenOptions,
) -> Result<Option<(Format, PathBuf)>> {
    if is_pattern(path) || is_url(path) && !path.starts_with("file:") {
        return Ok(None);
    }
    let Some(path) = stores.address(path)?.local().map(Path::to_owned) else { return Ok(None) };
    let is_folder = path.metadata().map_err(|error| open_error(&path, error))?.is_dir();
    let format = options.format.or(match is_folder {
        true if options.patterns.is_some() => Some(Format::Volumes),
        true if options.extensions.is_some() => Some(Format::ImageFolder),
        true if options.grows() => None,
        true => detect::glance(&path),
        false if volumes::is_one_volume(path.as_os_str()) => Some(Format::Volumes),
        false => idx::is_idx(&path).then_some(Format::Idx),
    });
    let is_local = |format: &Format| {
        matches!(format, Format::ImageFolder | Format::Idx | Format::Volumes) && !options.grows()
    };
    Ok(format.filter(is_local).map(|format| (format, path)))
}

fn open_local(format: Format, path: PathBuf, options: &OpenOptions) -> Result<Arc<dyn Source>> {
    options.check_for(format)?;
    let source: Arc<dyn Source> = match format {
        Format::ImageFolder => Arc::new(image_folder::open(path, options)?),
        Format::Idx => Arc::new(idx::open(&path, options)?),
        _ => Arc::new(volumes::open(path, options)?),
    };
    project(source, options.columns.as_deref())
}

fn open_shards(
    stores: Arc<Stores>,
    paths: &[PathBuf],
    options: &OpenOptions,
) -> Result<Arc<dyn Source>> {
    let whole = |path: &PathBuf| {
        if is_url(path) { path.clone() } else { std::path::absolute(path).unwrap_or(path.clone()) }
    };
    let mut files =
        Files { stores, paths: paths.iter().map(whole).collect(), options: options.clone() };
    let mut notes = Vec::new();
    let (format, found) = files.find(options, &mut notes)?;
    if matches!(format, Format::Idx | Format::Volumes) {
        return Err(Error::Source(format!(
            "{}: the {} format is only read from a local path that is no pattern and is not watched",
            files.place(),
            format.name()
        )));
    }
    options.check_for(format)?;
    if options.grows() {
        files.options.format = Some(format);
        return growth::watch_files(files, format, options);
    }
    let mut opening = files.opening(options, &found.root);
    opening.notes = notes;
    let (schema, shards) = files.shards(format, found.objects, &mut opening)?;
    let left_out =
        opening.damaged.iter().map(|(_, why)| format!("left out: {why}")).collect::<Vec<_>>();
    opening.problems.extend(left_out);
    Ok(Arc::new(files.source(format, (schema, shards), None, opening)?))
}

/// The files that some paths name.
pub struct Files {
    pub stores: Arc<Stores>,
    pub paths: Vec<PathBuf>,
    pub options: OpenOptions,
}

impl Files {
    pub fn place(&self) -> String {
        let first = shown(&crate::listing::readable(&self.paths[0]));
        if self.paths.len() > 1 {
            format!("{first} and {} more", self.paths.len() - 1)
        } else {
            first
        }
    }

    /// The format, and the files that are there now.
    pub fn find(&self, options: &OpenOptions, notes: &mut Vec<String>) -> Result<(Format, Found)> {
        let mut found = find(&self.stores, &self.paths, options.grows(), &options.progress)?;
        let format = detect::choose(&mut found, options.format, options, notes)?;
        notes.extend(found.objects.iter().any(Object::lacks_ranges).then(|| {
            "its server takes no ranges, so each file is copied to local disk when it is first read".into()
        }));
        Ok((format, found))
    }

    pub fn opening<'a>(&self, options: &'a OpenOptions, root: &Address) -> Opening<'a> {
        Opening::new(options, root.clone(), home(&self.stores, Some(root.clone())))
    }

    pub fn shards(
        &self,
        format: Format,
        objects: Vec<Object>,
        opening: &mut Opening<'_>,
    ) -> Result<(feedline_core::Schema, Vec<Box<dyn Shard>>)> {
        if objects.is_empty() {
            return Err(Error::Source(format!(
                "{} holds no whole {} file",
                self.place(),
                format.name()
            )));
        }
        let (schema, shards) = opening.open(format, objects)?;
        if schema.fields.is_empty() {
            return Err(Error::Source(format!(
                "{} holds no samples that can be read as {}",
                self.place(),
                format.name()
            )));
        }
        Ok((schema, shards))
    }

    pub fn source(
        &self,
        format: Format,
        (schema, shards): (feedline_core::Schema, Vec<Box<dyn Shard>>),
        segments: Option<Vec<Segment>>,
        opening: Opening<'_>,
    ) -> Result<Sharded> {
        let mut summary = Summary::new(format.name(), self.place(), 0);
        (summary.notes, summary.problems) = (opening.notes, opening.problems);
        let reading = match format {
            Format::ImageFolder => String::new(),
            _ => format!("{} {}", format.name(), self.options.parsing()),
        };
        Sharded::new(
            shards,
            segments,
            schema,
            summary,
            (opening.root.place(), reading),
            &self.stores,
        )
    }
}
