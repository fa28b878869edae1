//! Files that arrive, or are added to. A row keeps its number, and new rows come last.

mod readiness;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Progress, Result, Source, lock};
use feedline_format_core::opening::{Opened, Opening};
use feedline_format_core::options::ReadOptions;
use feedline_formats::Format;
use feedline_store::growth::{Versions, grow};
use feedline_store::sharded::{Segment, Sharded};
use feedline_store::{Found, Object, parallel};
use serde::{Deserialize, Serialize};

use self::readiness::{Readiness, mark, readiness};
use crate::OpenOptions;
use crate::file_set::FileSet;

const MOST_WAITING_TOLD: usize = 10;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Listing {
    files: Vec<File>,
    /// The rows in their order of arrival: a file's number, and the row that they end before.
    parts: Vec<(usize, u64)>,
    /// An image folder's classes. One keeps its number when its last image leaves.
    classes: Option<Vec<String>>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct File {
    name: String,
    /// How many of its bytes count, and their [`mark`].
    size: u64,
    mark: String,
}

struct Watched {
    files: FileSet,
    format: Format,
    /// The marks that were taken, by a hash of the file, its version and the size.
    marks: Mutex<HashMap<u64, u64>>,
    /// A hash of the listing and the files at the latest look that found nothing new.
    unchanged: Mutex<u64>,
}

pub fn watch_files(
    files: FileSet,
    format: Format,
    options: &OpenOptions,
) -> Result<Arc<dyn Source>> {
    // The rest of a path may differ between machines.
    let ending = |path: &PathBuf| {
        let parts = path.iter().rev().take(2).map(|part| part.to_string_lossy());
        parts.map(|part| part.split('?').next().unwrap_or_default().to_owned()).collect::<Vec<_>>()
    };
    let identity = format!("{:?}", files.paths.iter().map(ending).collect::<Vec<_>>());
    let stores = files.stores.clone();
    let watched = Watched { files, format, marks: Mutex::default(), unchanged: Mutex::default() };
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
        let place = self.files.place();
        Error::Source(format!(
            "{place}: {name} {how} since it was listed, so its samples cannot be given as they were"
        ))
    }

    /// The mark of the first `size` bytes. An image is one sample, whatever becomes of it.
    fn mark(&self, object: &Object, size: u64) -> Result<String> {
        let id = object.version().map(|version| combine(combine(object.identity(), version), size));
        let known = if self.format == Format::ImageFolder {
            Some(0)
        } else {
            id.and_then(|id| lock(&self.marks).get(&id).copied())
        };
        let taken = known.map_or_else(|| mark(object, size), Ok);
        let taken = taken
            .map_err(|fault| Error::Source(format!("{}: {}", object.place(), fault.reason())))?;
        lock(&self.marks).extend(id.filter(|_| known.is_none()).zip(Some(taken)));
        Ok(format!("{taken:x}"))
    }

    /// Whether `object` still starts with all that was listed of it.
    fn has_all_of(&self, object: &Object, listed: &File) -> Result<bool> {
        let fits = object.size == listed.size || object.may_grow && object.size > listed.size;
        Ok(fits && self.mark(object, listed.size)? == listed.mark)
    }

    /// The objects that are ready, each cut to what is, and with its number in `earlier` if it has
    /// all that it had there.
    fn ready(
        &self,
        present: Vec<Object>,
        earlier: &Listing,
        notes: &mut Vec<String>,
    ) -> Result<Vec<(Object, Option<usize>)>> {
        let numbers: HashMap<&str, usize> =
            earlier.files.iter().enumerate().map(|(at, file)| (&*file.name, at)).collect();
        let follows = self.files.options.follow;
        let judged = parallel::map(&present, |object| {
            let number = numbers.get(&*object.name).copied();
            let number = number
                .map(|at| self.has_all_of(object, &earlier.files[at]).map(|has| has.then_some(at)))
                .transpose()?
                .flatten();
            let listed = number.map(|at| earlier.files[at].size);
            let size = match if listed == Some(object.size) {
                Some(Readiness::Whole)
            } else {
                readiness(object, self.format, follows)
            } {
                Some(Readiness::Whole) => Some(object.size),
                Some(Readiness::Lines(size)) if follows || listed.is_some() => {
                    listed.max(Some(size))
                }
                _ => listed,
            };
            Ok::<_, Error>((size, number))
        });
        let mut ready = Vec::new();
        for (mut object, verdict) in present.into_iter().zip(judged) {
            let (size, number) = verdict?;
            if size != Some(object.size) && notes.len() < MOST_WAITING_TOLD {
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

    /// Opens `ready`. A file that fails goes back to its `earlier` size, or else is taken out.
    fn open_whole<'a>(
        &self,
        ready: &mut Vec<(Object, Option<usize>)>,
        earlier: &Listing,
        found: &Found,
        options: &'a ReadOptions,
    ) -> Result<(Opened, Opening<'a>)> {
        loop {
            let mut opening = self.files.opening(options, self.format, found)?;
            opening.is_lenient = true;
            let objects = ready.iter().map(|(object, _)| object.clone()).collect();
            let opened = self.files.shards(self.format, objects, &mut opening);
            let failed: HashSet<&str> =
                opening.damaged.iter().map(|(name, _)| name.as_str()).collect();
            let mut cut_back = false;
            for (object, number) in
                ready.iter_mut().filter(|(object, _)| failed.contains(&*object.name))
            {
                let size = number.map_or(object.size, |at| earlier.files[at].size);
                (cut_back, object.size) = (cut_back || size < object.size, size);
            }
            if !cut_back {
                ready.retain(|(object, _)| !failed.contains(&*object.name));
                let waiting = opening.damaged.iter().take(MOST_WAITING_TOLD);
                opening.notes.extend(
                    waiting.map(|(_, why)| format!("a file waits until it is whole: {why}")),
                );
                return Ok((opened?, opening));
            }
        }
    }

    /// The parts of `earlier` whose files are still there, and then the new rows of each file.
    fn parts(
        earlier: &Listing,
        numbers: &HashMap<usize, usize>,
        rows: &[u64],
    ) -> Vec<(usize, u64)> {
        let kept =
            earlier.parts.iter().filter_map(|&(file, end)| Some((*numbers.get(&file)?, end)));
        let all = kept
            .map(|(file, end)| (file, end.min(rows[file])))
            .chain(rows.iter().copied().enumerate());
        let mut reached = vec![0; rows.len()];
        let mut parts = Vec::<(usize, u64)>::new();
        for (file, end) in all {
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
                return Err(self.changed(&file.name, "was removed, replaced or cut short"));
            }
            notes.extend((notes.len() < 2 * MOST_WAITING_TOLD).then(|| {
                format!("{} was removed or rewritten, and its earlier samples have left", file.name)
            }));
        }
        options.classes = options.classes.or(earlier.classes.clone());
        let reading = options.for_reading();
        let (opened, mut opening) = self.open_whole(&mut ready, earlier, &found, &reading)?;
        opening.notes.extend(notes);
        let file = |(object, _): &(Object, _)| {
            Ok(File {
                name: object.name.clone(),
                size: object.size,
                mark: self.mark(object, object.size)?,
            })
        };
        let mut listing = Listing {
            files: parallel::map(&ready, file).into_iter().collect::<Result<_>>()?,
            ..Listing::default()
        };
        if self.format == Format::ImageFolder {
            listing.classes =
                opened.0.fields.iter().find_map(|field| Some(field.classes.as_ref()?.to_vec()));
        } else {
            let numbers = ready
                .iter()
                .enumerate()
                .filter_map(|(now, (_, before))| Some(((*before)?, now)))
                .collect();
            listing.parts = Self::parts(
                earlier,
                &numbers,
                &opened.1.iter().map(|shard| shard.rows()).collect::<Vec<_>>(),
            );
        }
        // Between epochs the files are opened anew in any case, since one may have been touched.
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
            let mut object = Object::clone(
                present.get(&*file.name).ok_or_else(|| self.changed(&file.name, "was removed"))?,
            );
            if !self.has_all_of(&object, file)? {
                return Err(self.changed(&file.name, "has changed"));
            }
            object.size = file.size;
            Ok(object)
        });
        options.classes = listing.classes.clone();
        let reading = options.for_reading();
        let mut opening = self.files.opening(&reading, self.format, &found)?;
        opening.is_lenient = false;
        let opened = self.files.shards(
            self.format,
            objects.into_iter().collect::<Result<_>>()?,
            &mut opening,
        )?;
        if let Some(&(file, _)) =
            listing.parts.iter().find(|&&(file, end)| end > opened.1[file].rows())
        {
            return Err(self.changed(&listing.files[file].name, "has changed"));
        }
        self.source(listing, opened, opening)
    }
}
