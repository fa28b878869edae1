//! An automatic cache whose entries have left the page cache.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use feedline_cache::{
    Cache, CacheOptions, Collection, Key, Label, Lookup, Machine, Packed, Residency,
};
use feedline_core::seed::Rng;
use feedline_core::{Array, Name, Scratch, Value};
use tempfile::TempDir;

const ENTRIES: u64 = 40;
/// More than the system may read for one request.
const BYTES: usize = 700_000;

fn key(id: u64) -> Key {
    Key { id, stamp: 0 }
}

fn segments(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| segments(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|ending| ending == "segment") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

fn drop_pages(dir: &Path) {
    for path in segments(dir) {
        let file = File::open(path).unwrap();
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    }
}

/// Looks up an entry and reads `bytes` of it. Returns whether it was a hit.
fn read(collection: &Arc<Collection>, id: u64, bytes: usize) -> bool {
    let Lookup::Hit(hit) = collection.look_up(key(id)) else { return false };
    let fields = hit.unpack(None, &mut Scratch::default()).unwrap().fields;
    let Value::Stored(array) = &fields[0].1 else { panic!("it is large enough to stay on disk") };
    array.fetch(std::slice::from_ref(&(0..bytes))).is_ok()
}

/// Cold entries that took `cost` to compute, and of which earlier hits have read `used` bytes.
fn cold(cost: Duration, used: usize) -> (Arc<Collection>, TempDir) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut options = CacheOptions::default();
    options.dir = Some(dir.path().into());
    options.disk = Some(1 << 30);
    let machine = Machine { memory: 1 << 30, default_budget: 0, ranks: 1, cores: 2 };
    let cache = Cache::new(&options, true, ENTRIES, machine, None).unwrap();
    let label = Label { persists: true, entries: ENTRIES, ..Label::default() };
    let collection = Collection::new(&cache, label);
    let mut rng = Rng::new(0);
    let noise: Vec<u8> = (0..BYTES).map(|_| rng.bits() as u8).collect();
    let field = (Name::from("x"), Value::Array(Array::from_vec(noise, &[BYTES]).unwrap()));
    let packed = Packed::new([(&field.0, &field.1)].into_iter(), Vec::new(), None).unwrap();
    for id in 0..ENTRIES {
        collection.offer(key(id)).unwrap().store_copy(&packed.to_hit(cost).unwrap());
        read(&collection, id, used);
    }
    collection.catch_up();
    drop_pages(dir.path());
    (collection, dir)
}

/// Some file systems keep everything in memory, or do not tell what they keep.
fn stays_warm() -> bool {
    cold(Duration::from_secs(60), BYTES).0.predict_residency(key(0), 2) == Residency::Ready
}

fn wait_until_ready(collection: &Collection, id: u64) {
    let started = std::time::Instant::now();
    while collection.predict_residency(key(id), 2) != Residency::Ready {
        assert!(started.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn expensive_entries_are_all_prefetched() {
    if stays_warm() {
        return;
    }
    let (collection, _dir) = cold(Duration::from_secs(60), BYTES);
    assert!((0..ENTRIES).all(|id| collection.predict_residency(key(id), 2) == Residency::Coming));
    wait_until_ready(&collection, 0);
    assert!((0..ENTRIES).all(|id| read(&collection, id, BYTES)));
    assert_eq!(collection.predict_residency(key(ENTRIES), 2), Residency::Absent);
}

#[test]
fn an_entry_is_not_prefetched_for_a_small_part_of_it() {
    let (collection, _dir) = cold(Duration::from_secs(60), BYTES / 10);
    assert!((0..ENTRIES).all(|id| collection.predict_residency(key(id), 2) == Residency::Ready));
}

#[test]
fn cheap_entries_are_recomputed_except_a_few_that_then_stay_hits() {
    if stays_warm() {
        return;
    }
    let (collection, _dir) = cold(Duration::from_nanos(1), BYTES);
    let before = collection.cache().stats().bypassed;
    let is_in_flight = |&id: &u64| collection.predict_residency(key(id), 2) == Residency::Coming;
    assert!(!(0..ENTRIES).any(|id| is_in_flight(&id)), "their sources may need the disk");
    assert!((0..ENTRIES).all(|id| !read(&collection, id, BYTES)));
    let (in_flight, bypassed): (Vec<u64>, Vec<u64>) =
        (0..ENTRIES).inspect(|_| collection.note_warm_source()).partition(is_in_flight);
    assert!((1..=ENTRIES as usize / 8).contains(&in_flight.len()), "{in_flight:?}");
    assert!(bypassed.iter().all(|&id| !read(&collection, id, BYTES)));
    assert_eq!(collection.cache().stats().bypassed - before, ENTRIES + bypassed.len() as u64);
    for id in in_flight {
        wait_until_ready(&collection, id);
        // It was prefetched again while in flight, so it may be bypassed once.
        assert!(read(&collection, id, BYTES) || read(&collection, id, BYTES));
    }
}

#[test]
fn a_truncated_entry_counts_as_damaged() {
    let (collection, dir) = cold(Duration::from_secs(60), BYTES);
    for path in segments(dir.path()) {
        File::options().write(true).open(path).unwrap().set_len(100).unwrap();
    }
    assert!((0..ENTRIES).all(|id| collection.predict_residency(key(id), 2) == Residency::Ready));
    assert!((0..ENTRIES).all(|id| !read(&collection, id, BYTES)));
    assert_eq!(collection.cache().stats().damaged, ENTRIES);
}

#[test]
fn prefetching_keeps_no_segment_open() {
    let (collection, dir) = cold(Duration::from_secs(60), BYTES);
    let is_open = || {
        let descriptors = fs::read_dir("/proc/self/fd").unwrap();
        let mut paths = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let root = dir.path().canonicalize().unwrap();
        paths.any(|path| path.starts_with(&root) && path.to_string_lossy().contains(".segment"))
    };
    collection.predict_residency(key(0), 2);
    let _cache = collection.cache().clone();
    assert!(is_open());
    drop(collection);
    assert!(!is_open());
}

#[test]
fn a_new_entry_is_stored_however_slow_the_disk() {
    let (collection, _dir) = cold(Duration::from_nanos(1), BYTES);
    let is_wanted = |id| matches!(collection.look_up(key(id)), Lookup::Miss(Some(_)));
    assert!((ENTRIES..2 * ENTRIES).all(is_wanted));
}

#[test]
fn entries_that_cannot_stay_in_memory_are_priced_by_what_is_read() {
    let (collection, _dir) = cold(Duration::from_secs(60), BYTES);
    let price = |used, total| collection.price_on_disk(used, 6e5, total);
    assert!(price(4e5, 1e8) < 1e-4, "a decoded photograph pays from the page cache");
    assert!(price(4e5, 1e10) > 1e-3, "and not from the disk");
    assert!(price(4e4, 1e10) < 1e-4, "unless little of it is read");
}
