//! A tiny cache for things that are slow to build, such as filters and FFT plans.

/// The entry of `cache` that `matches`, or else a new one from `build`. Beyond `capacity`, the
/// oldest entry is dropped.
pub fn find_or_insert<T>(
    cache: &mut Vec<T>,
    capacity: usize,
    matches: impl Fn(&T) -> bool,
    build: impl FnOnce() -> T,
) -> &mut T {
    let index = cache.iter().position(matches).unwrap_or_else(|| {
        cache.truncate(capacity - 1);
        cache.insert(0, build());
        0
    });
    &mut cache[index]
}
