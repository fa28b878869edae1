//! The files that some paths name, and the source that their shards make.

use std::path::PathBuf;
use std::sync::Arc;

use feedline_core::{Error, Result, Summary, redact_url};
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::options::ReadOptions;
use feedline_formats::Format;
use feedline_store::listing::readable;
use feedline_store::sharded::{Segment, Sharded};
use feedline_store::{Found, Object, Origin, Places, Replicas, Stores, find, fixed_part, is_url};

use crate::{OpenOptions, layout};

/// The files that some paths name.
pub struct FileSet {
    pub stores: Arc<Stores>,
    pub paths: Vec<PathBuf>,
    pub options: OpenOptions,
}

impl FileSet {
    pub fn place(&self) -> String {
        let first = redact_url(&readable(&self.paths[0]));
        if self.paths.len() > 1 {
            format!("{first} and {} more", self.paths.len() - 1)
        } else {
            first
        }
    }

    /// The format, and the files that are there now.
    pub fn find(&self, options: &OpenOptions, notes: &mut Vec<String>) -> Result<(Format, Found)> {
        let mut found = find(&self.stores, &self.paths, options.grows(), &options.progress)?;
        let format = layout::choose(&mut found, options, notes)?;
        notes.extend(found.objects.iter().any(Object::lacks_ranges).then(|| {
            "its server takes no ranges, so each file is copied to local disk when it is first read".into()
        }));
        Ok((format, found))
    }

    /// The same, from the first copy that can be listed. Each file falls back on the other copies.
    pub fn find_mirrored(
        &self,
        notes: &mut Vec<String>,
    ) -> Result<(Format, Found, Option<Arc<Replicas>>)> {
        let places = Places::new(&self.paths[0], &self.stores, &self.options.mirrors)?;
        let mut failure = None;
        for (at, (path, stores)) in places.all.iter().enumerate() {
            let copy = FileSet {
                stores: stores.clone(),
                paths: vec![path.clone()],
                options: self.options.clone(),
            };
            let (format, mut found) = match copy.find(&self.options, notes) {
                Ok(found) => found,
                Err(error) => {
                    failure.get_or_insert(error);
                    continue;
                }
            };
            notes.extend(
                failure.map(|why| format!("the files are those of {}, since {why}", copy.place())),
            );
            let roots = places.all.iter().map(|(path, stores)| {
                let root = if found.is_folder { path.clone() } else { fixed_part(path).0 };
                let root = stores.address(&root)?;
                Ok(found.subfolder.iter().fold(root, |root, name| root.join(name)))
            });
            let replicas = places.replicas(roots.collect::<Result<_>>()?)?;
            found.objects =
                found.objects.into_iter().map(|file| replicas.back_up(file, at)).collect();
            return Ok((format, found, Some(replicas)));
        }
        Err(failure.expect("there is at least the source"))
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
        // A prefix that is of no use is an error now, and not when a path is first read.
        origin.resolver(&Default::default())?;
        let mut opening = Opening::new(options, found.root.clone(), origin);
        opening.folders = found.folders.clone();
        opening.classes = found.classes.clone();
        opening.metadata = found.metadata.clone();
        Ok(opening)
    }

    pub fn shards(
        &self,
        format: Format,
        objects: Vec<Object>,
        opening: &mut Opening<'_>,
    ) -> Result<Opened> {
        if objects.is_empty() {
            return Err(Error::Source(format!(
                "{} holds no whole {} file",
                self.place(),
                format.name()
            )));
        }
        let (schema, shards) = layout::open(format, objects, opening)?;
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
        (schema, shards): Opened,
        segments: Option<Vec<Segment>>,
        opening: Opening<'_>,
    ) -> Result<Sharded> {
        let mut summary = Summary::new(format.name(), self.place(), 0);
        (summary.notes, summary.problems) = (opening.notes, opening.problems);
        let reading = match format {
            _ if opening.metadata.is_some() => format!("metadata {}", self.options.parsing()),
            Format::ImageFolder => String::new(),
            _ => format!("{} {}", format.name(), self.options.parsing()),
        };
        Sharded::new(
            shards,
            segments,
            schema,
            summary,
            (opening.root.place(), reading + &self.options.split_choice()),
            &self.stores,
        )
    }
}
