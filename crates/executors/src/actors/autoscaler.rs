//! How many actors there should be. This is plain state, updated by the caller.

use feedline_engine::workers::ClusterOptions;

/// The seconds over which waiting is judged.
const PERIOD: f64 = 0.5;
/// Below this share of the time, waiting is not worth an actor.
const NEGLIGIBLE_WAIT: f64 = 0.05;
/// Actors that are less busy are not what the loop waits for.
const BUSY_ACTORS: f64 = 0.6;
/// The actors that stay have this many times the threads that were needed.
const MARGIN: f64 = 1.3;

/// What happened over some seconds. All else is a sum over them.
#[derive(Clone, Copy, Debug, Default, derive_more::AddAssign)]
pub struct Period {
    pub seconds: f64,
    /// The seconds in which the loop waited.
    pub waited: f64,
    /// The seconds in which an average actor had a request. With no actor, that is all.
    pub engaged: f64,
    /// The seconds that threads worked, here and on the actors.
    pub work: f64,
}

#[derive(Default)]
pub struct Autoscaler {
    options: ClusterOptions,
    wanted: usize,
    period: Period,
    /// All since the loop last waited for the actors.
    calm: Period,
    was_short: bool,
    /// The actors at the end of the latest period.
    ready: usize,
}

impl Autoscaler {
    pub fn new(options: ClusterOptions) -> Self {
        Self { options, wanted: options.min_workers, ..Self::default() }
    }

    /// The actors to have after `tick`, when this many are `ready`, beside `local` threads.
    pub fn observe(&mut self, tick: Period, ready: usize, local: usize) -> usize {
        let ClusterOptions { min_workers, max_workers, threads, idle_seconds, .. } = self.options;
        self.period += tick;
        self.calm += tick;
        if self.period.seconds < PERIOD {
            return self.wanted;
        }
        let Period { seconds, waited, engaged, .. } = std::mem::take(&mut self.period);
        let is_short = waited > NEGLIGIBLE_WAIT * seconds && engaged > BUSY_ACTORS * seconds;
        let earlier = std::mem::replace(&mut self.ready, ready);
        // One period may be only the wait for a pass's first batch.
        if std::mem::replace(&mut self.was_short, is_short) && is_short {
            self.calm = Period::default();
            // Those that have just come must show their worth first.
            if ready >= self.wanted && ready == earlier {
                let needed = (ready * threads + local).max(1) as f64 * seconds
                    / (seconds - waited).max(1e-9);
                let enough = ((needed - local as f64) / threads as f64).ceil() as usize;
                self.wanted = enough.clamp(ready + 1, 2 * ready + 1).min(max_workers);
            }
        } else if self.calm.seconds >= idle_seconds && !is_short {
            let Period { seconds, work, .. } = std::mem::take(&mut self.calm);
            let enough =
                ((MARGIN * work / seconds - local as f64) / threads as f64).ceil() as usize;
            self.wanted = enough.min(self.wanted).max(min_workers);
        }
        self.wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPTIONS: ClusterOptions = ClusterOptions {
        min_workers: 0,
        max_workers: 20,
        threads: 2,
        idle_seconds: 5.0,
        max_bytes: 0,
    };

    /// A loop that would keep `demand` threads busy. Actors start at once, and one thread is local.
    fn run(autoscaler: &mut Autoscaler, demand: f64, seconds: usize) -> Vec<usize> {
        let tick = |_| {
            let threads = (2 * autoscaler.wanted + 1) as f64;
            let waited = (1.0 - threads / demand).max(0.0);
            let work = demand.min(threads);
            let [seconds, waited, engaged, work] =
                [1.0, waited, work / threads, work].map(|share| share / 10.0);
            autoscaler.observe(Period { seconds, waited, engaged, work }, autoscaler.wanted, 1)
        };
        (0..10 * seconds).map(tick).collect()
    }

    #[test]
    fn actors_follow_the_demand_and_then_stay() {
        let mut autoscaler = Autoscaler::new(OPTIONS);
        let sizes = run(&mut autoscaler, 17.0, 60);
        assert!(sizes[70..].iter().all(|size| (8..=9).contains(size)), "{sizes:?}");
        assert!(run(&mut autoscaler, 5.0, 30)[120..].iter().all(|&size| size == 3));
        assert_eq!(run(&mut autoscaler, 0.5, 15).last(), Some(&0));
        assert_eq!(run(&mut autoscaler, 1e3, 15).last(), Some(&20));
    }

    #[test]
    fn no_more_come_while_some_are_starting_or_idle() {
        let waiting = Period { seconds: 1.0, waited: 0.9, engaged: 1.0, work: 1.0 };
        let mut autoscaler = Autoscaler::new(ClusterOptions { min_workers: 2, ..OPTIONS });
        assert!((0..20).all(|_| autoscaler.observe(waiting, 1, 1) == 2));
        assert!((0..20).all(|_| autoscaler.observe(Period { engaged: 0.2, ..waiting }, 2, 1) == 2));
    }
}
