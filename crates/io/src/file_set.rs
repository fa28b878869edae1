//! Lists the files that some paths name, and builds a source from their shards.

use std::path::PathBuf;
use std::sync::Arc;

use feedline_core::{Error, Result, Summary, redact_url};
use feedline_format_core::opening::{Opened, Opening, Pruning};
use feedline_format_core::options::ReadOptions;
use feedline_formats::Format;
use feedline_store::listing::readable;
use feedline_store::sharded::{Segment, Sharded};
use feedline_store::{Found, Object, Origin, Places, Replicas, Stores, find, fixed_part, is_url};

use crate::{OpenOptions, layout};

/// Calls `list` on each copy until one succeeds, and returns its position and its result. `name`
/// describes a copy, for the note that a mirror was used.
pub fn first_available<C, T>(
    copies: &[C],
    name: impl Fn(&C) -> String,
    notes: &mut Vec<String>,
    mut list: impl FnMut(&C, &mut Vec<String>) -> Result<T>,
) -> Result<(usize, T)> {
    let mut failure = None;
    for (at, copy) in copies.iter().enumerate() {
        match list(copy, notes) {
            Ok(listing) => {
                let note = |why| format!("the files are those of {}, since {why}", name(copy));
                notes.extend(failure.map(note));
                return Ok((at, listing));
            }
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.expect("there is at least the source"))
}

/// The paths to open, with the stores and options to open them with.
pub struct FileSet {
    pub stores: Arc<Stores>,
    pub paths: Vec<PathBuf>,
    pub options: OpenOptions,
}

impl FileSet {
    pub fn place(&self) -> String {
        let first = redact_url(&readable(&self.paths[0]));
        match self.paths.len() - 1 {
            0 => first,
            more => format!("{first} and {more} more"),
        }
    }

    /// Lists the files that are there now, and detects their format.
    pub fn find(&self, options: &OpenOptions, notes: &mut Vec<String>) -> Result<(Format, Found)> {
        let mut found = find(&self.stores, &self.paths, options.grows(), &options.progress)?;
        let format = layout::choose(&mut found, options, notes)?;
        if found.objects.iter().any(Object::lacks_ranges) {
            let note = "its server takes no ranges, so each file is copied to local disk when it is first read";
            notes.push(note.into());
        }
        Ok((format, found))
    }

    /// Like `find`, from the first copy that can be listed. Each file falls back on the other copies.
    pub fn find_mirrored(
        &self,
        notes: &mut Vec<String>,
    ) -> Result<(Format, Found, Option<Arc<Replicas>>)> {
        let places = Places::new(&self.paths[0], &self.stores, &self.options.mirrors)?;
        let list = |(path, stores): &(PathBuf, Arc<Stores>), notes: &mut _| {
            let paths = vec![path.clone()];
            let copy = FileSet { stores: stores.clone(), paths, options: self.options.clone() };
            copy.find(&self.options, notes)
        };
        let name = |(path, _): &(PathBuf, _)| redact_url(&readable(path));
        let (at, (format, mut found)) = first_available(&places.all, name, notes, list)?;
        let roots = places.all.iter().map(|(path, stores)| {
            let root = if found.is_folder { path.clone() } else { fixed_part(path).0 };
            let root = stores.address(&root)?;
            Ok(found.subfolder.iter().fold(root, |root, name| root.join(name)))
        });
        let replicas = places.replicas(roots.collect::<Result<_>>()?)?;
        found.objects = found.objects.into_iter().map(|file| replicas.back_up(file, at)).collect();
        Ok((format, found, Some(replicas)))
    }

    pub fn opening<'a>(
        &self,
        options: &'a ReadOptions,
        format: Format,
        found: &Found,
    ) -> Result<Opening<'a>> {
        let mut copies =
            self.paths.iter().chain(self.options.mirrors.iter().map(|mirror| &mirror.place));
        let has_server = copies.any(|path| is_url(path) && !path.starts_with("file:"));
        let origin = Origin::files(&self.stores, found.root.clone(), found.folders.clone())
            .with_remote_mirror(has_server)
            .listed(format == Format::FrameFolder);
        // Report an invalid `allow=` prefix now, rather than when a path is first read.
        origin.resolver(&Default::default())?;
        Ok(Opening {
            options,
            root: found.root.clone(),
            folders: found.folders.clone(),
            origin,
            replicas: None,
            images: None,
            classes: found.classes.clone(),
            metadata: found.metadata.clone(),
            pruning: Pruning::default(),
            is_lenient: options.skip_incomplete || options.tolerates_damage,
            damaged: Vec::new(),
            notes: Vec::new(),
            problems: Vec::new(),
        })
    }

    pub fn shards(
        &self,
        format: Format,
        objects: Vec<Object>,
        opening: &mut Opening<'_>,
    ) -> Result<Opened> {
        let fail = |problem: String| Err(Error::Source(format!("{} {problem}", self.place())));
        if objects.is_empty() {
            return fail(format!("holds no whole {} file", format.name()));
        }
        let (schema, shards) = layout::open(format, objects, opening)?;
        if schema.fields.is_empty() {
            return fail(format!("holds no samples that can be read as {}", format.name()));
        }
        Ok((schema, shards))
    }

    pub fn source(
        &self,
        format: Format,
        (schema, shards): Opened,
        segments: Option<Vec<Segment>>,
        opening: Opening<'_>,
    ) -> Result<Sharded> {
        let mut summary = Summary::new(format.name(), self.place(), 0);
        summary.notes = opening.notes;
        summary.problems = opening.problems;
        let reading = match format {
            _ if opening.metadata.is_some() => format!("metadata {}", self.options.parsing()),
            Format::ImageFolder => String::new(),
            _ => format!("{} {}", format.name(), self.options.parsing()),
        };
        let identity = (opening.root.place(), reading + &self.options.split_choice());
        Sharded::new(shards, segments, schema, summary, identity, &self.stores)
    }
}
