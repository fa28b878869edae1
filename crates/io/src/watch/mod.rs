//! Watches for new and appended files. A row keeps its number, and new rows come last.

mod readiness;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Progress, Result, Source, lock, parallel};
use feedline_format_core::opening::{Opened, Opening, open_failure};
use feedline_format_core::options::ReadOptions;
use feedline_formats::Format;
use feedline_store::growth::{Versions, grow};
use feedline_store::sharded::{Segment, Sharded};
use feedline_store::{Found, Object};
use serde::{Deserialize, Serialize};

use self::readiness::{Readiness, digest, readiness};
use crate::OpenOptions;
use crate::file_set::FileSet;

const MAX_PENDING_NOTES: usize = 10;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Listing {
    files: Vec<File>,
    /// Runs of rows in order of arrival: a file's index, and the end of the run.
    parts: Vec<(usize, u64)>,
    /// An image folder's classes. A class keeps its label when its last image is removed.
    classes: Option<Vec<String>>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct File {
    name: String,
    /// How many of its bytes are included, and their [`digest`].
    size: u64,
    #[serde(rename = "mark")]
    digest: String,
}

/// A file that can be read, and its index in the earlier listing if it extends that file.
type Ready = (Object, Option<usize>);

struct Watched {
    files: FileSet,
    format: Format,
    /// Cached digests, by a hash of the file, its version and the size.
    digests: Mutex<HashMap<u64, u64>>,
    /// A hash of the listing and the files at the latest poll that found nothing new.
    unchanged: Mutex<u64>,
}

pub fn watch_files(files: FileSet, format: Format) -> Result<Arc<dyn Source>> {
    // The rest of a path may differ between machines.
    let ending = |path: &PathBuf| {
        let parts = path.iter().rev().take(2).map(|part| part.to_string_lossy());
        parts.map(|part| part.split('?').next().unwrap_or_default().to_owned()).collect::<Vec<_>>()
    };
    let identity = format!("{:?}", files.paths.iter().map(ending).collect::<Vec<_>>());
    let stores = files.stores.clone();
    let options = files.options.clone();
    let watched = Watched { files, format, digests: Mutex::default(), unchanged: Mutex::default() };
    grow(watched, &identity, &options.watch, options.follow, &stores, &options.progress)
}

impl Watched {
    fn options(&self, progress: &Progress) -> OpenOptions {
        OpenOptions { progress: progress.clone(), ..self.files.options.clone() }
    }

    fn present(&self, options: &OpenOptions, notes: &mut Vec<String>) -> Result<Found> {
        let mut found = self.files.find(options, notes)?.1;
        let may_grow = self.format.is_text() || self.format == Format::TfRecord;
        found.objects.iter_mut().for_each(|object| object.may_grow = may_grow);
        Ok(found)
    }

    fn changed(&self, name: &str, how: &str) -> Error {
        let location = self.files.place();
        Error::Source(format!(
            "{location}: {name} {how} since it was listed, so its samples cannot be given as they were"
        ))
    }

    /// The digest of the first `size` bytes. An image stays the same sample even if it is rewritten.
    fn digest(&self, object: &Object, size: u64) -> Result<String> {
        if self.format == Format::ImageFolder {
            return Ok("0".into());
        }
        let id = object.version().map(|version| combine(combine(object.identity(), version), size));
        let cached = id.and_then(|id| lock(&self.digests).get(&id).copied());
        let hash = cached.map_or_else(|| digest(object, size), Ok);
        let hash = hash.map_err(|fault| open_failure(&object.place(), &fault))?;
        lock(&self.digests).extend(id.map(|id| (id, hash)));
        Ok(format!("{hash:x}"))
    }

    /// Whether `object` still starts with the bytes that were listed.
    fn extends(&self, object: &Object, listed: &File) -> Result<bool> {
        let fits = object.size == listed.size || object.may_grow && object.size > listed.size;
        Ok(fits && self.digest(object, listed.size)? == listed.digest)
    }

    /// The objects that are ready, each limited to its complete part, and with its index in `earlier`
    /// if it extends that file.
    fn ready(
        &self,
        present: Vec<Object>,
        earlier: &Listing,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Ready>> {
        let numbers: HashMap<&str, usize> =
            earlier.files.iter().enumerate().map(|(at, file)| (&*file.name, at)).collect();
        let follows = self.files.options.follow;
        let checked = parallel::map(&present, |object| {
            let number = match numbers.get(&*object.name) {
                Some(&at) if self.extends(object, &earlier.files[at])? => Some(at),
                _ => None,
            };
            let listed = number.map(|at| earlier.files[at].size);
            if listed == Some(object.size) {
                return Ok((listed, number));
            }
            let size = match readiness(object, self.format, follows) {
                Some(Readiness::Complete) => Some(object.size),
                Some(Readiness::Lines(size)) if follows || listed.is_some() => {
                    listed.max(Some(size))
                }
                _ => listed,
            };
            Ok::<_, Error>((size, number))
        });
        let mut ready = Vec::new();
        for (mut object, result) in present.into_iter().zip(checked) {
            let (size, number) = result?;
            if size != Some(object.size) && notes.len() < MAX_PENDING_NOTES {
                let what = if size.is_some() { "the end of " } else { "" };
                notes.push(format!("{what}{} waits, since it is still being written", object.name));
            }
            if let Some(size) = size {
                object.size = size;
                ready.push((object, number));
            }
        }
        ready.sort_by_key(|(_, number)| number.unwrap_or(usize::MAX));
        Ok(ready)
    }

    /// Opens `ready`. A file that fails reverts to its `earlier` size, or else is removed.
    fn open_complete<'a>(
        &self,
        ready: &mut Vec<Ready>,
        earlier: &Listing,
        found: &Found,
        options: &'a ReadOptions,
    ) -> Result<(Opened, Opening<'a>)> {
        loop {
            let mut opening = self.files.opening(options, self.format, found)?;
            opening.is_lenient = true;
            let objects = ready.iter().map(|(object, _)| object.clone()).collect();
            let opened = self.files.shards(self.format, objects, &mut opening);
            let failed: HashSet<&String> = opening.damaged.iter().map(|(name, _)| name).collect();
            let mut has_reverted = false;
            for (object, number) in ready.iter_mut().filter(|it| failed.contains(&it.0.name)) {
                let size = number.map_or(object.size, |at| earlier.files[at].size);
                has_reverted |= size < object.size;
                object.size = size;
            }
            if !has_reverted {
                ready.retain(|(object, _)| !failed.contains(&object.name));
                for (_, why) in opening.damaged.iter().take(MAX_PENDING_NOTES) {
                    opening.notes.push(format!("a file waits until it is whole: {why}"));
                }
                return Ok((opened?, opening));
            }
        }
    }

    /// The parts of `earlier` whose files are still `ready`, and then the new rows of each shard.
    fn parts(earlier: &Listing, ready: &[Ready], (_, shards): &Opened) -> Vec<(usize, u64)> {
        let rows: Vec<u64> = shards.iter().map(|shard| shard.rows()).collect();
        let numbers = ready.iter().map(|(_, before)| *before).zip(0..);
        let renumbered: HashMap<usize, usize> =
            numbers.filter_map(|(before, now)| Some((before?, now))).collect();
        let kept = earlier.parts.iter().filter_map(|(file, end)| {
            let file = *renumbered.get(file)?;
            Some((file, rows[file].min(*end)))
        });
        let mut reached = vec![0; rows.len()];
        let mut parts = Vec::<(usize, u64)>::new();
        for (file, end) in kept.chain(rows.iter().copied().enumerate()) {
            if end > reached[file] {
                parts.pop_if(|last| last.0 == file);
                parts.push((file, end));
                reached[file] = end;
            }
        }
        parts
    }

    fn source(&self, listing: &Listing, opened: Opened, opening: Opening<'_>) -> Result<Sharded> {
        let mut reached = vec![0; listing.files.len()];
        let segment = |&(shard, end): &(usize, u64)| Segment {
            shard,
            rows: std::mem::replace(&mut reached[shard], end)..end,
        };
        let segments = (self.format != Format::ImageFolder)
            .then(|| listing.parts.iter().map(segment).collect());
        self.files.source(self.format, opened, segments, opening)
    }
}

impl Versions for Watched {
    type Listing = Listing;

    fn look(
        &self,
        known: Option<&Listing>,
        progress: &Progress,
    ) -> Result<Option<(Listing, Sharded)>> {
        let mut options = self.options(progress);
        let mut notes = Vec::new();
        let empty = Listing::default();
        let mut found = self.present(&options, &mut notes)?;
        let earlier = known.unwrap_or(&empty);
        let mut ready = self.ready(std::mem::take(&mut found.objects), earlier, &mut notes)?;
        let hashes = ready.iter().map(|(object, number)| {
            combine(hash_bytes(object.name.as_bytes()), object.size ^ number.map_or(!0, |_| 0))
        });
        let seen = hashes.chain(earlier.files.iter().map(|file| file.size)).fold(0, combine);
        if options.follow && known.is_some() && *lock(&self.unchanged) == seen {
            return Ok(None);
        }
        let stayed: HashSet<usize> = ready.iter().filter_map(|&(_, number)| number).collect();
        for (_, file) in earlier.files.iter().enumerate().filter(|(at, _)| !stayed.contains(at)) {
            if options.follow {
                return Err(self.changed(&file.name, "was removed, replaced or truncated"));
            }
            if notes.len() < 2 * MAX_PENDING_NOTES {
                let what = "was removed or rewritten, and its earlier samples have left";
                notes.push(format!("{} {what}", file.name));
            }
        }
        options.classes = options.classes.or(earlier.classes.clone());
        let reading = options.for_reading();
        let (opened, mut opening) = self.open_complete(&mut ready, earlier, &found, &reading)?;
        opening.notes.extend(notes);
        let file = |(object, _): &Ready| {
            let digest = self.digest(object, object.size)?;
            Ok(File { name: object.name.clone(), size: object.size, digest })
        };
        let files = parallel::map(&ready, file).into_iter().collect::<Result<_>>()?;
        let mut listing = Listing { files, ..Listing::default() };
        if self.format == Format::ImageFolder {
            listing.classes =
                opened.0.fields.iter().find_map(|it| Some(it.classes.as_ref()?.to_vec()));
        } else {
            listing.parts = Self::parts(earlier, &ready, &opened);
        }
        // Between epochs the files are always reopened, since one may have been modified.
        if options.follow && known == Some(&listing) {
            *lock(&self.unchanged) = seen;
            return Ok(None);
        }
        let source = self.source(&listing, opened, opening)?;
        Ok(Some((listing, source)))
    }

    fn open(&self, listing: &Listing, progress: &Progress) -> Result<Sharded> {
        if listing.parts.iter().any(|&(file, _)| file >= listing.files.len()) {
            return Err(Error::State(format!("a listing of {} is damaged", self.files.place())));
        }
        let mut options = self.options(progress);
        let found = self.present(&options, &mut Vec::new())?;
        let present: HashMap<&str, &Object> =
            found.objects.iter().map(|object| (&*object.name, object)).collect();
        let objects = parallel::map(&listing.files, |file| {
            let object = present.get(&*file.name);
            let mut object =
                Object::clone(object.ok_or_else(|| self.changed(&file.name, "was removed"))?);
            if !self.extends(&object, file)? {
                return Err(self.changed(&file.name, "has changed"));
            }
            object.size = file.size;
            Ok(object)
        });
        options.classes = listing.classes.clone();
        let reading = options.for_reading();
        let mut opening = self.files.opening(&reading, self.format, &found)?;
        opening.is_lenient = false;
        let objects = objects.into_iter().collect::<Result<_>>()?;
        let opened = self.files.shards(self.format, objects, &mut opening)?;
        let shrunk = listing.parts.iter().find(|&&(file, end)| end > opened.1[file].rows());
        if let Some(&(file, _)) = shrunk {
            return Err(self.changed(&listing.files[file].name, "has changed"));
        }
        self.source(listing, opened, opening)
    }
}
