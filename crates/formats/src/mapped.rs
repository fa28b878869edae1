//! Memory-mapping a local shard for as long as its dataset is open.

use std::sync::Arc;

use feedline_core::Fault;
use feedline_store::Object;
use feedline_sys::mmap::GuardedMap;

pub struct MappedFile(Arc<Object>, GuardedMap);

impl MappedFile {
    /// `None` if the object is remote, or cannot stay mapped.
    pub fn new(object: &Arc<Object>) -> Option<Self> {
        if object.is_remote() {
            return None;
        }
        let map = GuardedMap::of_whole(&*object.open().ok()?).ok().filter(GuardedMap::may_stay)?;
        Some(Self(object.clone(), map))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.1.bytes()
    }

    /// Fails if the file changed, or if a page could not be read.
    pub fn verify(&self) -> Result<(), Fault> {
        self.0.open()?;
        match self.1.is_broken() {
            true => Err(Fault::fatal("it could not be read through its memory map")),
            false => Ok(()),
        }
    }
}
