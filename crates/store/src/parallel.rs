//! Work that waits on the file system, spread over threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Network folders gain from more threads than cores.
pub const THREADS: usize = 16;

/// The result of `work` for each of `items`, in their order.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let share = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let claimed = numbers.map_while(|number| Some((number, items.get(number)?)));
        claimed.map(|(number, item)| (number, work(item))).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        // If the system refuses threads, this one does all the work.
        let helpers: Vec<_> = (1..THREADS.min(items.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, share).ok())
            .collect();
        let mut results = share();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|&(number, _)| number);
    results.into_iter().map(|(_, result)| result).collect()
}
