//! An automatic cache whose entries have left the page cache.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use feedline_cache::{
    Cache, CacheOptions, Collection, Key, Label, Lookup, Machine, Outlook, Packed,
};
use feedline_core::seed::Rng;
use feedline_core::{Array, Name, Spares, Value};
use tempfile::TempDir;

const ENTRIES: u64 = 40;
/// More than the system may read for one request.
const BYTES: usize = 700_000;

fn key(id: u64) -> Key {
    Key { id, stamp: 0 }
}

fn drop_pages(path: &Path) {
    if path.is_dir() {
        fs::read_dir(path).unwrap().for_each(|entry| drop_pages(&entry.unwrap().path()));
    } else if path.extension().is_some_and(|ending| ending == "segment") {
        let file = File::open(path).unwrap();
        file.sync_all().unwrap();
        // SAFETY: it is only advice, on an open descriptor.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    }
}

/// Whether it was a hit, of which so many bytes are then used.
fn read(collection: &Arc<Collection>, id: u64, bytes: usize) -> bool {
    let Lookup::Hit(hit) = collection.look_up(key(id)) else { return false };
    let fields = hit.unpack(None, &mut Spares::default()).unwrap().fields;
    let Value::Stored(array) = &fields[0].1 else { panic!("it is large enough to stay on disk") };
    array.fetch(std::slice::from_ref(&(0..bytes))).is_ok()
}

/// Cold entries that took `cost` to make, and of which hits have `used` so many bytes.
fn cold(cost: Duration, used: usize) -> (Arc<Collection>, TempDir) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut options = CacheOptions::default();
    (options.dir, options.disk) = (Some(dir.path().into()), Some(1 << 30));
    let machine = Machine { memory: 1 << 30, default_budget: 0, ranks: 1, cores: 2 };
    let cache = Cache::new(&options, true, ENTRIES, machine, None).unwrap();
    let label = Label { persists: true, entries: ENTRIES, ..Label::default() };
    let (collection, mut rng) = (Collection::new(&cache, label), Rng::new(0));
    let noise: Vec<u8> = (0..BYTES).map(|_| rng.bits() as u8).collect();
    let field = (Name::from("x"), Value::Array(Array::from_vec(noise, &[BYTES]).unwrap()));
    let packed = Packed::new([(&field.0, &field.1)].into_iter(), Vec::new(), None).unwrap();
    for id in 0..ENTRIES {
        collection.offer(key(id)).unwrap().store_copy(&packed.to_hit(cost).unwrap());
        read(&collection, id, used);
    }
    drop_pages(dir.path());
    (collection, dir)
}

/// Some file systems keep everything in memory.
fn stays_warm() -> bool {
    cold(Duration::from_secs(60), BYTES).0.foresee(key(0)) == Outlook::Ready
}

fn wait_until_ready(collection: &Collection, id: u64) {
    let has_come = || collection.foresee(key(id)) == Outlook::Ready;
    assert!((0..6000).any(|_| has_come() || (thread::sleep(Duration::from_millis(10)), false).1));
}

#[test]
fn entries_that_were_costly_to_make_are_all_read_ahead() {
    if stays_warm() {
        return;
    }
    let (collection, _dir) = cold(Duration::from_secs(60), BYTES);
    assert!((0..ENTRIES).all(|id| collection.foresee(key(id)) == Outlook::Coming));
    wait_until_ready(&collection, 0);
    assert!((0..ENTRIES).all(|id| read(&collection, id, BYTES)));
    assert_eq!(collection.foresee(key(ENTRIES)), Outlook::Absent);
}

#[test]
fn an_entry_is_not_read_ahead_for_a_small_part_of_it() {
    let (collection, _dir) = cold(Duration::from_secs(60), BYTES / 10);
    assert!((0..ENTRIES).all(|id| collection.foresee(key(id)) == Outlook::Ready));
}

#[test]
fn cheap_entries_are_made_again_but_for_a_few_which_then_stay_hits() {
    if stays_warm() {
        return;
    }
    let (collection, _dir) = cold(Duration::from_nanos(1), BYTES);
    let before = collection.cache().stats().bypassed;
    let (coming, passed): (Vec<u64>, Vec<u64>) =
        (0..ENTRIES).partition(|&id| collection.foresee(key(id)) == Outlook::Coming);
    assert!((1..=ENTRIES as usize / 8).contains(&coming.len()), "{coming:?}");
    assert!(passed.iter().all(|&id| !read(&collection, id, BYTES)));
    assert_eq!(collection.cache().stats().bypassed - before, passed.len() as u64);
    for id in coming {
        wait_until_ready(&collection, id);
        // Having been asked about on its way, it may be passed over once.
        assert!(read(&collection, id, BYTES) || read(&collection, id, BYTES));
    }
}
