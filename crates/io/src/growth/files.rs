//! Files that arrive, or are added to. A row keeps its number, and new rows come last.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{Error, Progress, Result, Source};
use serde::{Deserialize, Serialize};

use super::{Versions, grow};
use crate::format::packing::Compression;
use crate::format::records::parse_json;
use crate::open::Files;
use crate::sharded::{Segment, Sharded};
use crate::store::Object;
use crate::{Format, OpenOptions, lock};

/// A local file that shows no sign of being whole counts as that after so long without a write.
const IMAGE_SETTLES: Duration = Duration::from_secs(2);
const LINE_SETTLES: Duration = Duration::from_secs(10);
const TAIL: u64 = 64 << 10;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Listing {
    /// Each file's name, and how many of its bytes count.
    files: Vec<(String, u64)>,
    /// The rows in their order of arrival: a file's number, and the row that they end before.
    parts: Vec<(usize, u64)>,
}

struct Watched {
    files: Files,
    format: Format,
    /// A hash of the listing and the files at the latest look that found nothing new.
    unchanged: Mutex<u64>,
}

pub fn watch_files(files: Files, format: Format, options: &OpenOptions) -> Result<Arc<dyn Source>> {
    // The rest of a path may differ between machines.
    let ending = |path: &PathBuf| {
        path.iter()
            .rev()
            .take(2)
            .map(|part| part.to_string_lossy().split('?').next().unwrap_or_default().to_owned())
            .collect::<Vec<_>>()
    };
    let (identity, stores) =
        (format!("{:?}", files.paths.iter().map(ending).collect::<Vec<_>>()), files.stores.clone());
    grow(
        Watched { files, format, unchanged: Mutex::default() },
        &identity,
        &options.watch,
        options.follow,
        &stores,
        &options.progress,
    )
}

impl Watched {
    fn options(&self, progress: &Progress) -> OpenOptions {
        OpenOptions { progress: progress.clone(), ..self.files.options.clone() }
    }

    fn may_be_added_to(&self) -> bool {
        self.format.is_text() || self.format == Format::TfRecord
    }

    /// The bytes of `object` that are ready, unless it shows that it is still being written.
    fn ready_size(&self, object: &Object) -> Option<u64> {
        let has_settled = |time| object.modified.elapsed().is_ok_and(|idle| idle >= time);
        let bytes = |range| object.read(range).ok();
        match self.format {
            _ if object.size == 0 => None,
            _ if object.is_remote() => Some(object.size),
            Format::ImageFolder => {
                let tail = bytes(object.size.saturating_sub(8)..object.size)?;
                (tail.ends_with(b"\xff\xd9")
                    || tail.starts_with(b"IEND")
                    || has_settled(IMAGE_SETTLES))
                .then_some(object.size)
            }
            format
                if !format.is_text()
                    || !matches!(
                        Compression::of(&bytes(0..object.size.min(8))?),
                        Ok(Compression::None)
                    ) =>
            {
                Some(object.size)
            }
            format => {
                let start = object.size.saturating_sub(TAIL);
                let tail = bytes(start..object.size)?;
                // In UTF-16, a zero byte may follow the line feed.
                let end = memchr::memrchr(b'\n', &tail)
                    .map_or(0, |at| at + 1 + usize::from(tail.get(at + 1) == Some(&0)));
                let is_whole = match (&tail[end..], format) {
                    ([], _) => true,
                    _ if self.files.options.follow => {
                        return (end > 0).then_some(start + end as u64);
                    }
                    (last, Format::Jsonl) if end > 0 || start == 0 => parse_json(last).is_ok(),
                    _ => has_settled(LINE_SETTLES),
                };
                is_whole.then_some(object.size)
            }
        }
    }

    /// The files that are there, by name, and their folder.
    fn present(
        &self,
        options: &OpenOptions,
        notes: &mut Vec<String>,
    ) -> Result<crate::store::Found> {
        let mut found = self.files.find(options, notes)?.1;
        found.objects.iter_mut().for_each(|object| object.may_grow = self.may_be_added_to());
        Ok(found)
    }

    fn changed(&self, name: &str, how: &str) -> Error {
        Error::Source(format!(
            "{}: {name} {how} since it was listed, so its samples cannot be given as they were",
            self.files.place()
        ))
    }

    fn segments(&self, listing: &Listing) -> Option<Vec<Segment>> {
        let mut reached = vec![0; listing.files.len()];
        let segment = |&(shard, end): &(usize, u64)| Segment {
            shard,
            rows: std::mem::replace(&mut reached[shard], end)..end,
        };
        (self.format != Format::ImageFolder).then(|| listing.parts.iter().map(segment).collect())
    }
}

impl Versions for Watched {
    type Listing = Listing;

    fn look(
        &self,
        known: Option<&Listing>,
        progress: &Progress,
    ) -> Result<Option<(Listing, Sharded)>> {
        let (options, mut notes, empty) = (self.options(progress), Vec::new(), Listing::default());
        let (found, earlier) = (self.present(&options, &mut notes)?, known.unwrap_or(&empty));
        let sizes: HashMap<&str, (usize, u64)> = earlier
            .files
            .iter()
            .enumerate()
            .map(|(at, (name, size))| (name.as_str(), (at, *size)))
            .collect();
        // A file that was whole before keeps that size while more of it is on its way.
        let earlier_size = |object: &Object| {
            Some(sizes.get(&*object.name)?.1).filter(|&size| object.may_grow && size <= object.size)
        };
        let mut objects = Vec::new();
        for mut object in found.objects {
            let is_same = sizes.get(&*object.name).is_some_and(|&(_, size)| size == object.size);
            match if is_same {
                Some(object.size)
            } else {
                self.ready_size(&object).or(earlier_size(&object))
            } {
                Some(size) => object.size = size,
                None => {
                    notes.push(format!("{} waits, since it is still being written", object.name));
                    continue;
                }
            }
            objects.push(object);
        }
        objects.sort_by_key(|object| sizes.get(&*object.name).map_or(usize::MAX, |&(at, _)| at));
        let seen = objects
            .iter()
            .map(|object| combine(hash_bytes(object.name.as_bytes()), object.size))
            .fold(earlier.parts.len() as u64, combine);
        if options.follow && known.is_some() && *lock(&self.unchanged) == seen {
            return Ok(None);
        }
        let (opened, mut opening) = loop {
            let mut opening = self.files.opening(&options, &found.root);
            opening.is_lenient = true;
            let opened = self.files.shards(self.format, objects.clone(), &mut opening)?;
            let failed: HashSet<&str> =
                opening.damaged.iter().map(|(name, _)| name.as_str()).collect();
            let mut cut_back = false;
            for object in objects.iter_mut().filter(|object| failed.contains(&*object.name)) {
                let size = earlier_size(object).unwrap_or(object.size);
                (cut_back, object.size) = (cut_back || size < object.size, size);
            }
            if !cut_back {
                objects.retain(|object| !failed.contains(&*object.name));
                break (opened, opening);
            }
        };
        opening.notes.extend(notes.into_iter().take(10).chain(
            opening.damaged.iter().map(|(_, why)| format!("a file waits until it is whole: {why}")),
        ));
        let mut listing = Listing {
            files: objects.into_iter().map(|object| (object.name, object.size)).collect(),
            parts: Vec::new(),
        };
        let numbers: HashMap<&str, usize> =
            listing.files.iter().enumerate().map(|(at, (name, _))| (name.as_str(), at)).collect();
        let rows = |file: usize| {
            if self.format == Format::ImageFolder { 0 } else { opened.1[file].rows() }
        };
        let (mut reached, mut parts) = (vec![0; numbers.len()], Vec::new());
        for (name, _) in earlier.files.iter().filter(|(name, size)| {
            numbers.get(&**name).is_none_or(|&at| listing.files[at].1 < *size)
        }) {
            if options.follow {
                return Err(self.changed(name, "was removed or cut short"));
            }
            opening.notes.push(format!(
                "{name} was removed or rewritten, and its earlier samples have left"
            ));
        }
        for &(file, end) in &earlier.parts {
            if let Some(&file) =
                numbers.get(&*earlier.files[file].0).filter(|&&file| end <= rows(file))
            {
                parts.push((file, end));
                reached[file] = end;
            }
        }
        parts.extend(
            (0..numbers.len())
                .filter(|&file| rows(file) > reached[file])
                .map(|file| (file, rows(file))),
        );
        listing.parts = parts;
        // Between epochs, a file that was rewritten at the same size is taken up too.
        if options.follow && known == Some(&listing) {
            *lock(&self.unchanged) = seen;
            return Ok(None);
        }
        let source = self.files.source(self.format, opened, self.segments(&listing), opening)?;
        Ok(Some((listing, source)))
    }

    fn open(&self, listing: &Listing, progress: &Progress) -> Result<Sharded> {
        let options = self.options(progress);
        let found = self.present(&options, &mut Vec::new())?;
        let mut present: HashMap<String, Object> =
            found.objects.into_iter().map(|object| (object.name.clone(), object)).collect();
        let objects = listing.files.iter().map(|(name, size)| {
            let mut object =
                present.remove(name).ok_or_else(|| self.changed(name, "was removed"))?;
            if object.size != *size && !(object.may_grow && object.size > *size) {
                return Err(self.changed(name, "has changed"));
            }
            object.size = *size;
            Ok(object)
        });
        let mut opening = self.files.opening(&options, &found.root);
        opening.is_lenient = false;
        let opened =
            self.files.shards(self.format, objects.collect::<Result<_>>()?, &mut opening)?;
        if let Some(&(file, _)) =
            listing.parts.iter().find(|&&(file, end)| end > opened.1[file].rows())
        {
            return Err(self.changed(&listing.files[file].0, "has changed"));
        }
        self.files.source(self.format, opened, self.segments(listing), opening)
    }
}
