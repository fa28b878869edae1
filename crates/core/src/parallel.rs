//! The ordered parallel map behind listing, indexing, scans and jobs.
//!
//! Its threads are scoped to one call. A shared pool such as rayon's would not survive a fork, and
//! blocking I/O on it would starve the other users.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::thread;

use crate::lock;

/// For work that waits on storage: network folders gain from more threads than there are cores.
pub const IO_THREADS: usize = 16;

/// Wraps the whole life of a thread, for runtimes that keep state per thread.
type ThreadHost<'a> = &'a (dyn Fn(&mut (dyn FnMut() + Send)) + Sync);

/// Runs `work` on each of `tasks` on up to `threads` threads, the calling one included, and passes
/// the results to `merge` in the order of the tasks.
///
/// No task starts after a failure. The error is that of the earliest task, so it is deterministic.
pub fn try_for_each_ordered<T, R: Send, E: Send>(
    threads: usize,
    host: ThreadHost<'_>,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<R, E> + Sync,
    merge: impl FnMut(R) + Send,
) -> Result<(), E> {
    let tasks = Mutex::new(Some(tasks.enumerate()));
    let merging = Mutex::new((0, BTreeMap::new(), merge));
    let failures = Mutex::new(BTreeMap::new());
    let next_task = || lock(&tasks).as_mut()?.next();
    let drain = || {
        while let Some((number, task)) = next_task() {
            match work(task) {
                Ok(result) => {
                    let (next, waiting, merge) = &mut *lock(&merging);
                    waiting.insert(number, result);
                    while let Some(result) = waiting.remove(next) {
                        merge(result);
                        *next += 1;
                    }
                }
                Err(error) => {
                    *lock(&tasks) = None;
                    lock(&failures).insert(number, error);
                }
            }
        }
    };
    let hosted = || host(&mut &drain);
    thread::scope(|scope| {
        // If the system refuses threads, this one does all the work.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, hosted).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        hosted();
        for helper in helpers {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
    });
    let first_failure = lock(&failures).pop_first();
    first_failure.map_or(Ok(()), |(_, error)| Err(error))
}

/// The result of `work` for each of `items`, in their order, computed on `IO_THREADS` threads.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let mut results = Vec::with_capacity(items.len());
    let work = |item| Ok::<_, Infallible>(work(item));
    let push = |result| results.push(result);
    let threads = IO_THREADS.min(items.len());
    let Ok(()) = try_for_each_ordered(threads, &|drain| drain(), items.iter(), work, push);
    results
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn results_keep_the_order_of_their_items() {
        let items: Vec<u64> = (0..200).collect();
        let slow_double = |&item: &u64| {
            thread::sleep(Duration::from_micros(item * 7919 % 300));
            2 * item
        };
        assert_eq!(map(&items, slow_double), (0..400).step_by(2).collect::<Vec<_>>());
    }

    #[test]
    fn the_earliest_failure_wins_even_if_it_comes_last() {
        let work = |task: u64| {
            thread::sleep(Duration::from_millis(if task == 3 { 50 } else { 0 }));
            if task >= 3 { Err(task) } else { Ok(task) }
        };
        let mut merged = Vec::new();
        let result = try_for_each_ordered(4, &|drain| drain(), 0.., work, |task| merged.push(task));
        assert_eq!((result, merged), (Err(3), vec![0, 1, 2]));
    }
}
