//! An array in a file, from which ops fetch the part that they need.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use feedline_core::seed::combine;
use feedline_core::{Array, Buffer, DType, Fault, Fetched, Shape, StoredArray};
use feedline_format_core::array_header::Header;
use feedline_store::file::read_fault;
use feedline_store::listing::readable;
use feedline_store::stamp;
use feedline_sys::mmap::GuardedMap;

use super::container::ArrayLocation;
use super::orientation::Reorientation;
use super::region;

/// An array's header, and the file's memory map if the elements are uncompressed.
struct Opened {
    found: ArrayLocation,
    map: Option<(GuardedMap, Range<usize>)>,
}

impl AsRef<[u8]> for Opened {
    fn as_ref(&self) -> &[u8] {
        self.map.as_ref().map_or(&[], |(map, elements)| &map.bytes()[elements.clone()])
    }
}

/// Keeps a file's map from one epoch to the next, so that its pages fault only once.
#[derive(Default)]
pub struct MapCache(Mutex<Option<Arc<Opened>>>);

/// One sample's use of an array.
#[derive(derive_more::Debug)]
#[debug("{:?}", opened.found)]
pub struct Volume {
    opened: Arc<Opened>,
    unpacked: OnceLock<Buffer>,
}

/// Prefixes an error with the file's name, since a sample may have several files.
pub fn in_file(path: &Path) -> impl Fn(Fault) -> Fault {
    move |fault| fault.about(&readable(path)).in_op("read")
}

impl MapCache {
    /// The current version of the array. The arguments are those of [`ArrayLocation::open`].
    pub fn open(&self, path: &Path, member: &str, or_only: bool) -> Result<Volume, Fault> {
        let now = path.metadata().map_err(read_fault).map_err(in_file(path))?;
        // Never waiting for the lock keeps a forked child safe.
        let kept = self.0.try_lock().ok().and_then(|kept| kept.clone());
        let opened = match kept.filter(|kept| kept.found.stamp == stamp(&now) && !kept.is_broken())
        {
            Some(kept) => kept,
            None => {
                let opened =
                    Arc::new(Opened::new(path.into(), member, or_only).map_err(in_file(path))?);
                if let Ok(mut kept) = self.0.try_lock() {
                    let may_stay = opened.map.as_ref().is_none_or(|(map, _)| map.may_stay());
                    *kept = may_stay.then(|| opened.clone());
                }
                opened
            }
        };
        Ok(Volume { opened, unpacked: OnceLock::new() })
    }
}

impl Opened {
    fn new(path: PathBuf, member: &str, or_only: bool) -> Result<Self, Fault> {
        let (found, file) = ArrayLocation::open(path, member, or_only)?;
        let Some(start) = found.plain_offset() else { return Ok(Self { found, map: None }) };
        let map = GuardedMap::new(&file).map_err(read_fault)?;
        let elements = start..start + found.header.data_bytes();
        if map.bytes().len() < elements.end {
            return Err(found.header.too_short(&format!("it has {}", map.bytes().len())));
        }
        Ok(Self { found, map: Some((map, elements)) })
    }

    fn is_broken(&self) -> bool {
        self.map.as_ref().is_some_and(|(map, _)| map.is_broken())
    }
}

impl Volume {
    pub fn header(&self) -> &Header {
        &self.opened.found.header
    }

    fn unpacked(&self) -> Result<&[u8], Fault> {
        if let Some(elements) = self.unpacked.get() {
            return Ok(elements);
        }
        let elements = self.opened.found.unpack().map_err(in_file(&self.opened.found.path))?;
        Ok(self.unpacked.get_or_init(|| elements))
    }
}

impl StoredArray for Volume {
    fn dtype(&self) -> DType {
        self.header().dtype()
    }

    fn shape(&self) -> &[usize] {
        &self.header().shape
    }

    fn version(&self) -> u64 {
        self.opened.found.version()
    }

    fn fetch(&self, part: &[Range<usize>]) -> Result<Fetched, Fault> {
        let header = self.header();
        let origin = part.iter().map(|range| range.start).collect();
        if part.iter().any(Range::is_empty) {
            let shape: Shape = part.iter().map(Range::len).collect();
            let array = Array::from_buffer(self.dtype(), &shape, Buffer::default());
            return Ok(Fetched { array, origin });
        }
        let Some((map, elements)) = &self.opened.map else {
            return Ok(Fetched { array: region::extract(header, self.unpacked()?, part)?, origin });
        };
        let start = elements.start;
        map.load(region::runs(header, part).map(|run| start + run.start..start + run.end));
        let is_as_stored = !header.fortran_order && !header.swapped && header.scaling.is_none();
        if is_as_stored && start.is_multiple_of(header.stored.size()) {
            let array = Array::from_shared(header.stored, &header.shape, self.opened.clone())?;
            return Ok(Fetched { array, origin: Shape::from_elem(0, part.len()) });
        }
        Ok(Fetched { array: region::extract(header, (*self.opened).as_ref(), part)?, origin })
    }

    fn verify(&self) -> Result<(), Fault> {
        let Opened { found, map: Some((map, elements)) } = &*self.opened else { return Ok(()) };
        // Truncation within the last page gives zeros and no signal, so check the length too.
        let same_file = found.path.metadata().ok().filter(|now| now.ino() == found.written.0);
        let fault = match same_file {
            Some(now) if now.len() < elements.end as u64 => {
                Fault::bad_data(format!("it shrank to {} bytes while it was being read", now.len()))
            }
            Some(now) if now.modified().ok() != found.written.1 => {
                Fault::bad_data("it was written to while it was being read")
            }
            _ if !map.is_broken() => return Ok(()),
            Some(_) => Fault::fatal("its storage failed to give a page"),
            None => Fault::bad_data("it was truncated while it was being read"),
        };
        Err(in_file(&found.path)(fault))
    }
}

/// A volume in the orientation of its sample's image.
#[derive(Debug)]
pub struct Reoriented {
    stored: Volume,
    change: Reorientation,
    shape: Shape,
}

impl Reoriented {
    pub fn new(stored: Volume, change: Reorientation) -> Self {
        Self { shape: change.shape(stored.shape()), stored, change }
    }
}

impl StoredArray for Reoriented {
    fn dtype(&self) -> DType {
        self.stored.dtype()
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn version(&self) -> u64 {
        combine(self.stored.version(), self.change.id())
    }

    fn fetch(&self, part: &[Range<usize>]) -> Result<Fetched, Fault> {
        // A NIfTI file is in Fortran order, so this is exactly the region, and never the whole map.
        let region = self.stored.fetch(&self.change.stored_region(part, &self.shape))?.array;
        let origin = part.iter().map(|range| range.start).collect();
        Ok(Fetched { array: self.change.apply(region.view())?, origin })
    }

    fn verify(&self) -> Result<(), Fault> {
        self.stored.verify()
    }
}
