//! Memory maps that survive their file being cut short.
//!
//! Touching a page beyond a file's end raises SIGBUS. For the maps made here, a handler puts zeros
//! in the place of the missing pages and marks the map, so that the reader can report an error.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

pub use memmap2::MmapMut;
use memmap2::{Advice, Mmap};

/// A quarter of the maps that Linux allows a process by default.
const MOST_MAPS: usize = 16_384;
/// The kernel may ignore the part of a request beyond this.
const LARGEST_ADVICE: usize = 128 << 10;
/// Touching every page would cost a third of the copy. Smaller gaps within a span fault when they are read.
const PAGES_PER_TOUCH: usize = 8;
/// If so many touches take longer than this, a page came from storage.
const TOUCHES_PER_TIMING: usize = 4;
const SLOW_TOUCH: Duration = Duration::from_micros(60);

/// The addresses of one map. It is free while `start` is 0.
struct Slot {
    start: AtomicUsize,
    end: AtomicUsize,
    broken: AtomicBool,
}

static SLOTS: [Slot; MOST_MAPS] = [const {
    Slot { start: AtomicUsize::new(0), end: AtomicUsize::new(0), broken: AtomicBool::new(false) }
}; MOST_MAPS];
static PAGE: AtomicUsize = AtomicUsize::new(4096);
/// The handler that was there before, such as Python's faulthandler.
static PREVIOUS: AtomicPtr<libc::sigaction> = AtomicPtr::new(ptr::null_mut());

/// A read-only map of a file, which the SIGBUS handler knows.
pub struct GuardedMap {
    memory: Mmap,
    slot: usize,
}

impl GuardedMap {
    /// A map of which only parts will be read.
    pub fn new(file: &File) -> io::Result<Self> {
        let map = Self::of_whole(file)?;
        // Otherwise each fault would also read the pages around it.
        let _ = map.memory.advise(Advice::Random);
        Ok(map)
    }

    /// A map that will be read all through, in any order.
    pub fn of_whole(file: &File) -> io::Result<Self> {
        PAGE.store(rustix::param::page_size(), SeqCst);
        // SAFETY: the bytes are only copied and compared as plain numbers, so a change of the file
        // can give wrong numbers and nothing worse. The handler covers its being cut short.
        let memory = unsafe { Mmap::map(file)? };
        let start = memory.as_ptr() as usize;
        let claim = |slot: &Slot| slot.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok();
        let slot = SLOTS.iter().position(claim).ok_or_else(|| io::Error::other("too many maps"))?;
        SLOTS[slot].broken.store(false, SeqCst);
        SLOTS[slot].end.store(start + memory.len(), SeqCst);
        Ok(Self { memory, slot })
    }

    /// The file's bytes. They can be trusted if the map is not broken after their last use.
    pub fn bytes(&self) -> &[u8] {
        &self.memory
    }

    /// Whether a page beyond the end of the file was touched, and read as zeros.
    pub fn is_broken(&self) -> bool {
        SLOTS[self.slot].broken.load(SeqCst)
    }

    /// Whether there is room to keep this map beyond one sample.
    pub fn may_stay(&self) -> bool {
        self.slot < MOST_MAPS / 2
    }

    /// Brings in the pages of `ranges`, which rise, and no others. Call it before using `bytes`.
    pub fn load(&self, ranges: impl Iterator<Item = Range<usize>>) {
        install_handler();
        let page = PAGE.load(SeqCst);
        let mut spans = Vec::<Range<usize>>::new();
        for range in ranges {
            let start = range.start & !(page - 1);
            match spans.last_mut() {
                Some(last) if start < last.end + page => last.end = range.end,
                _ => spans.push(start..range.end),
            }
        }
        // Advice costs as much as the copy if the pages are cached, so it waits for a slow touch.
        let mut timed_from = Some(Instant::now());
        let touches = |span: &Range<usize>| {
            span.clone().step_by(PAGES_PER_TOUCH * page).chain([span.end - 1])
        };
        for (number, offset) in spans.iter().flat_map(touches).enumerate() {
            std::hint::black_box(self.memory[offset]);
            if number % TOUCHES_PER_TIMING == 0
                && let Some(earlier) = timed_from
            {
                timed_from = Some(Instant::now()).filter(|&now| now - earlier < SLOW_TOUCH);
                if timed_from.is_none() {
                    let later = spans.iter().filter(|span| span.end > offset);
                    later.for_each(|span| self.ask_for(span));
                }
            }
        }
    }

    fn ask_for(&self, span: &Range<usize>) {
        for start in span.clone().step_by(LARGEST_ADVICE) {
            let len = LARGEST_ADVICE.min(span.end - start);
            let _ = self.memory.advise_range(Advice::WillNeed, start, len);
        }
    }
}

impl Drop for GuardedMap {
    fn drop(&mut self) {
        SLOTS[self.slot].end.store(0, SeqCst);
        SLOTS[self.slot].start.store(0, SeqCst);
    }
}

/// Page-aligned, zeroed memory for direct reads.
pub fn direct_read_buffer(len: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(len)?;
    // The kernel pins each page that it reads into.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(Advice::HugePage);
    Ok(memory)
}

/// Checked before every use, since another library may have put its own handler in front.
pub fn install_handler() {
    let ours = on_bus_error as *const () as usize;
    // SAFETY: all zeros is a valid sigaction, and the handler has the form that SA_SIGINFO needs.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &raw mut previous);
        if previous.sa_sigaction != ours {
            // Leaked, since the handler may be reading an earlier one.
            PREVIOUS.store(Box::into_raw(Box::new(previous)), SeqCst);
            (action.sa_sigaction, action.sa_flags) = (ours, libc::SA_SIGINFO | libc::SA_ONSTACK);
            libc::sigaction(libc::SIGBUS, &raw const action, ptr::null_mut());
        }
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid description. Only a fault has a positive code and an address.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr() as usize) };
    let holds = |slot: &&Slot| {
        address.is_some_and(|address| {
            (slot.start.load(SeqCst).max(1)..slot.end.load(SeqCst)).contains(&address)
        })
    };
    if let Some((slot, address)) = SLOTS.iter().find(holds).zip(address) {
        slot.broken.store(true, SeqCst);
        let start = address & !(PAGE.load(SeqCst) - 1);
        let len = slot.end.load(SeqCst) - start;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
        // SAFETY: the range is the rest of a map that the faulting thread keeps alive.
        if unsafe { libc::mmap(start as _, len, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED
        {
            return;
        }
    }
    // Not ours. The previous handler gets it once; if that passes it back, the default does.
    let previous = PREVIOUS.swap(ptr::null_mut(), SeqCst);
    // SAFETY: `previous` is null or a leaked sigaction, and these calls are safe in a handler.
    unsafe {
        if previous.is_null() {
            libc::signal(signal, libc::SIG_DFL);
        } else {
            libc::sigaction(signal, previous, ptr::null_mut());
        }
        // A fault happens again by itself.
        if address.is_none() {
            libc::raise(signal);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_that_shrinks_under_its_map_breaks_only_that_map() {
        let [(file, cut), (_, whole)] = [0, 1].map(|_| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&vec![7; 1 << 20]).unwrap();
            let map = GuardedMap::new(&file).unwrap();
            map.load(std::iter::once(0..1 << 20));
            (file, map)
        });
        file.set_len(1 << 16).unwrap();
        let sum = |map: &GuardedMap| map.bytes().iter().map(|&byte| u64::from(byte)).sum::<u64>();
        assert_eq!((sum(&cut), sum(&whole)), (7 << 16, 7 << 20));
        assert!(cut.is_broken() && !whole.is_broken());
    }
}
