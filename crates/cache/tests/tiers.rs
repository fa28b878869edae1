//! Whatever is stored in a tier reads back the same, for any part of it.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use feedline_cache::{Cache, CacheOptions, Collection, Key, Label, Lookup, Machine, Packed};
use feedline_core::seed::Rng;
use feedline_core::{Array, Name, Provenance, Scratch, SharedBytes, StoredArray, Value};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// With many `entries`, few would fit, so that compressing pays.
fn collection(dir: Option<&Path>, entries: u64) -> Arc<Collection> {
    let mut options = CacheOptions::default();
    options.dir = dir.map(Into::into);
    options.disk = dir.map(|_| 50 << 20);
    let machine = Machine { memory: 1 << 30, default_budget: 50 << 20, ranks: 1, cores: 2 };
    let cache = Cache::new(&options, false, 10, machine, None).unwrap();
    Collection::new(&cache, Label { persists: true, entries, ..Label::default() })
}

fn store(collection: &Arc<Collection>, key: Key, array: Array, cost: Duration) {
    let field = (Name::from("x"), Value::Array(array));
    let packed = Packed::new([(&field.0, &field.1)].into_iter(), Vec::new(), None).unwrap();
    collection
        .offer(key)
        .into_iter()
        .for_each(|claim| claim.store_copy(&packed.to_hit(cost).unwrap()));
}

fn find(collection: &Arc<Collection>, key: Key) -> Option<Box<dyn StoredArray>> {
    let Lookup::Hit(hit) = collection.look_up(key) else { return None };
    match hit.unpack(None, &mut Scratch::default()).ok()?.fields.remove(0).1 {
        Value::Stored(array) => Some(array),
        other => panic!("{other:?} is large enough to stay where it lies"),
    }
}

/// A length, and a range within it.
fn axis(lens: Range<usize>) -> impl Strategy<Value = (usize, Range<usize>)> {
    let part = |len: usize| (0..=len, 0..=len).prop_map(|(a, b)| a.min(b)..a.max(b));
    lens.prop_flat_map(move |len| (Just(len), prop_oneof![Just(0..len), part(len)]))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_region_is_as_it_was_stored(axes in (axis(3..9), axis(10..70), axis(70..400)), tier in 0..3) {
        let shape = [axes.0.0, axes.1.0, axes.2.0];
        let region = [axes.0.1, axes.1.1, axes.2.1];
        // Some chunks shrink and some do not.
        let mut rng = Rng::new(0);
        let number = |at: usize| if at / 20_000 % 4 == 3 { rng.bits() as u16 } else { (at % 251) as u16 };
        let numbers: Vec<u16> = (0..shape.iter().product()).map(number).collect();
        let dir = tempfile::tempdir().unwrap();
        let key = Key { id: 1, stamp: 2 };
        let collection = collection((tier > 0).then(|| dir.path()), if tier == 2 { 1 << 30 } else { 1 });
        store(&collection, key, Array::from_vec(numbers.clone(), &shape).unwrap(), Duration::from_secs(60));
        let stats = collection.cache().stats();
        prop_assert_eq!(stats.memory.bytes_written + stats.disk.bytes_written < 2 * numbers.len() as u64, tier == 2);

        let fetched = find(&collection, key).unwrap().fetch(&region).unwrap();
        let found = fetched.array.as_slice::<u16>().unwrap();
        let fetched_shape = fetched.array.shape();
        let origin = &fetched.origin;
        for (z, y) in region[0].clone().flat_map(|z| region[1].clone().map(move |y| (z, y))) {
            let start = ((z - origin[0]) * fetched_shape[1] + y - origin[1]) * fetched_shape[2] + region[2].start - origin[2];
            prop_assert_eq!(&found[start..][..region[2].len()], &numbers[(z * shape[1] + y) * shape[2]..][region[2].clone()]);
        }
    }

    #[test]
    fn any_ranges_of_a_file_come_right_and_each_byte_is_fetched_once(ranges in prop::collection::vec(axis(700_000..700_001), 1..9)) {
        let file: Vec<u8> = (0..700_000u32).map(|at| (at % 251) as u8).collect();
        let files = collection(None, 6).for_bytes();
        let fetched = Mutex::new(vec![0; file.len()]);
        let fetch = |range: Range<u64>| {
            let range = range.start as usize..range.end as usize;
            fetched.lock().unwrap()[range.clone()].iter_mut().for_each(|count| *count += 1);
            Ok(Arc::new(file[range].to_vec()) as SharedBytes)
        };
        std::thread::scope(|scope| {
            for (_, range) in ranges.iter().filter(|(_, range)| !range.is_empty()) {
                scope.spawn(|| {
                    let mut bytes = vec![0; range.len()];
                    files.read(Provenance::default(), file.len() as u64, range.start as u64, &mut bytes, &fetch).unwrap();
                    assert!(bytes == file[range.clone()]);
                });
            }
        });
        prop_assert!(fetched.into_inner().unwrap().into_iter().all(|count: u8| count <= 1));
    }
}

fn version(stamp: u64) -> Array {
    Array::from_vec(vec![stamp as u8; 100_000], &[100_000]).unwrap()
}

#[test]
fn readers_never_see_an_entry_that_is_half_overwritten() {
    let collection = collection(None, 1);
    let trusted = AtomicU64::new(0);
    std::thread::scope(|scope| {
        for stamp in 1..4 {
            let collection = &collection;
            let trusted = &trusted;
            let key = Key { id: 0, stamp };
            scope.spawn(move || {
                for _ in 0..3000 {
                    store(collection, key, version(stamp), Duration::ZERO);
                    if let Some(array) = find(collection, key).and_then(|array| array.load().ok()) {
                        assert!(array == version(stamp));
                        trusted.fetch_add(1, Ordering::Relaxed);
                    }
                }
            });
        }
    });
    assert!(trusted.into_inner() > 0);
}

// This needs its own cache. The one above may be full, since writers that collide each take new
// space.
#[test]
fn an_entry_is_not_overwritten_while_its_bytes_are_lent() {
    let collection = collection(None, 1);
    let key = |stamp| Key { id: 1, stamp };
    let used = || collection.cache().stats().memory.bytes;
    store(&collection, key(1), version(1), Duration::ZERO);
    let lent =
        find(&collection, key(1)).unwrap().lend(0..100_000, &mut Scratch::default()).unwrap();
    store(&collection, key(2), version(2), Duration::ZERO);
    assert!(lent == version(1));
    assert!(find(&collection, key(2)).unwrap().load().unwrap() == version(2));

    let before = used();
    store(&collection, key(3), version(3), Duration::ZERO);
    assert_eq!(used(), before, "an entry that nobody reads is overwritten in place");
}
