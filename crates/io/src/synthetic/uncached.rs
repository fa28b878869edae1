//! Direct reads that bypass the page cache, into pooled buffers.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use feedline_core::{Fault, lock};
use feedline_store::Object;
use feedline_sys::files::bypass_page_cache;
use feedline_sys::mmap::{MmapMut, direct_read_buffer};

/// Direct reads must be aligned to the disk's sectors, which are at most this large.
const SECTOR: u64 = 4096;

/// Reads that bypass the page cache, with a pool of buffers.
#[derive(Default)]
pub struct Uncached {
    /// Free buffers by their length, which is a power of two.
    idle: Mutex<HashMap<usize, Vec<MmapMut>>>,
    bytes_read: AtomicU64,
    was_refused: AtomicBool,
}

struct PooledBuffer {
    memory: Option<MmapMut>,
    pool: Arc<Uncached>,
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_deref().unwrap_or_default()
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take() {
            lock(&self.pool.idle).entry(memory.len()).or_default().push(memory);
        }
    }
}

impl Uncached {
    /// The total number of bytes requested.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Whether some local reads used the page cache, because the file system has no direct I/O.
    pub fn was_refused(&self) -> bool {
        self.was_refused.load(Relaxed)
    }

    /// The bytes of `range`.
    pub fn read(self: &Arc<Self>, object: &Object, range: Range<u64>) -> Result<Bytes, Fault> {
        self.bytes_read.fetch_add(range.end - range.start, Relaxed);
        let Some(path) = object.address.local() else { return object.read(range) };
        self.read_local(path, range).map_err(|error| Fault::fatal(error.to_string()))
    }

    fn read_local(self: &Arc<Self>, path: &Path, range: Range<u64>) -> io::Result<Bytes> {
        let start = range.start / SECTOR * SECTOR;
        let wanted = (range.end - start) as usize;
        let len = wanted.next_multiple_of(SECTOR as usize);
        let idle = lock(&self.idle).get_mut(&len.next_power_of_two()).and_then(Vec::pop);
        let mut memory = idle.map_or_else(|| direct_read_buffer(len.next_power_of_two()), Ok)?;
        let file = File::open(path)?;
        let is_direct = bypass_page_cache(&file);
        let mut filled = 0;
        while filled < wanted {
            match file.read_at(&mut memory[filled..len], start + filled as u64) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.was_refused.fetch_or(!is_direct, Relaxed);
        let buffer = Bytes::from_owner(PooledBuffer { memory: Some(memory), pool: self.clone() });
        Ok(buffer.slice((range.start - start) as usize..wanted))
    }
}
