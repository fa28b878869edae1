use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use feedline::{Array, CacheOptions, Dataset, Loader, LoaderOptions, ops, pure_fn, step_fn};

fn counted(calls: &Arc<AtomicU64>) -> Dataset {
    let images = Array::from_vec((0..=255u8).collect(), &[16, 4, 4]).unwrap();
    let calls = calls.clone();
    let slow = pure_fn("slow", "1", move |sample| {
        std::thread::sleep(Duration::from_millis(2));
        calls.fetch_add(1, Ordering::Relaxed);
        Ok(sample)
    });
    feedline::from_arrays([("image", images.into())]).unwrap().map([slow]).unwrap()
}

fn two_epochs(data: &Dataset, cache: Option<CacheOptions>) -> Vec<Vec<u8>> {
    let mut options = LoaderOptions::new(5);
    options.shuffle = true.into();
    options.cache = cache;
    let data = data.map([ops::RandomCrop::new(2).into()]).unwrap();
    let mut loader = Loader::new(&data, &options).unwrap();
    let batches: Vec<_> = (0..2).flat_map(|_| loader.iter().collect::<Vec<_>>()).collect();
    batches
        .into_iter()
        .map(|batch| batch.unwrap().array("image").unwrap().bytes().to_vec())
        .collect()
}

#[test]
fn a_pure_step_is_cached_for_all_epochs_and_runs() {
    let expected = two_epochs(&counted(&Arc::default()), None);
    let calls = Arc::default();
    let dir = tempfile::tempdir().unwrap();
    let mut options = CacheOptions::default();
    options.dir = Some(dir.path().into());
    options.version = Some("first".into());
    // With this, no sample is recomputed as a check.
    options.allow_random = true;
    assert_eq!(two_epochs(&counted(&calls).cache(&options).unwrap(), None), expected);
    assert_eq!(two_epochs(&counted(&calls).cache(&options).unwrap(), None), expected);
    assert_eq!(calls.load(Ordering::Relaxed), 16);

    options.version = Some("second".into());
    options.allow_random = false;
    assert_eq!(two_epochs(&counted(&calls), Some(options.clone())), expected);
    let before = calls.load(Ordering::Relaxed);
    assert!(before >= 32);
    let cached = counted(&calls).cache(&options).unwrap();
    assert_eq!(two_epochs(&cached, None), expected);
    assert_eq!(cached.caching().cache_stats().unwrap().misses, 0);

    let unknown = counted(&calls).map([step_fn("unknown", |sample, _| Ok(sample))]).unwrap();
    assert!(unknown.cache(&options).unwrap_err().to_string().contains("counts as random"));
}
