//! One slot of the process pool, as its thread sees it: a worker that may die, hang or never start.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use feedline_core::{Fault, lock};
use feedline_dataset::batch::BatchSlot;
use feedline_engine::workers::{
    MAX_TICK, PoolEvent, ProcessPool, Reminder, SLOW_START, timeout_reason,
};
use feedline_sys::Arena;
use feedline_sys::orphan::GRACE;

use super::WorkerProcesses;
use super::link::{Answer, Link, Observation};
use super::wire::{Progress, Request};

/// Once may be chance, as when the system is short of memory.
const MAX_DEATHS: u32 = 3;
/// Deaths that no single row explains.
const MAX_DEATHS_FOR_A_TASK: u32 = 20;
/// A worker that has closed its socket is usually on its way out, and its own exit code says more.
const EXIT_GRACE: Duration = Duration::from_secs(1);

pub struct Proxy {
    process_pool: Arc<WorkerProcesses>,
    number: usize,
    link: Option<Link>,
    /// The seconds after which a sample is abandoned.
    timeout: Option<f64>,
    notify: Box<dyn Fn(PoolEvent) + Send>,
}

/// A request that got no answer. Its worker is dead.
pub struct Loss {
    pub sight: Observation,
    why: Why,
}

enum Why {
    Death(String),
    /// Another try is pointless: the row timed out, or no worker can be started.
    Hopeless(Fault),
}

/// The deaths during one task, by the row that was running.
#[derive(Default)]
pub struct Strikes {
    rows: BTreeMap<usize, u32>,
    total: u32,
}

impl Strikes {
    /// Counts `loss` against `row`. The fault, if there is one, says why not to try again.
    pub fn add(&mut self, loss: Loss, row: Option<usize>) -> Option<Fault> {
        let fate = match loss.why {
            Why::Death(fate) => fate,
            Why::Hopeless(fault) => return Some(fault),
        };
        self.total += 1;
        if let Some(row) = row {
            let deaths = self.rows.entry(row).or_default();
            *deaths += 1;
            if *deaths >= MAX_DEATHS {
                *deaths = 0;
                self.total = 0;
                let reason = format!("it killed {MAX_DEATHS} worker processes; the last {fate}");
                return Some(Fault::bad_data(reason));
            }
        }
        (self.total >= MAX_DEATHS_FOR_A_TASK).then(|| {
            Fault::fatal(format!("{} worker processes died in a row; the last {fate}", self.total))
        })
    }
}

impl Proxy {
    pub fn new(
        process_pool: Arc<WorkerProcesses>,
        number: usize,
        timeout: Option<f64>,
        notify: impl Fn(PoolEvent) + Send + 'static,
    ) -> Self {
        Self { process_pool, number, link: None, timeout, notify: Box::new(notify) }
    }

    pub fn arena(&self) -> &Arc<Arena> {
        self.process_pool.arena()
    }

    /// Whether no sample can time out, and no worker has died, so that no row need be blamed.
    pub fn is_unwatched(&self) -> bool {
        self.timeout.is_none() && lock(&self.process_pool.state).deaths == 0
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    /// The worker, once there is one that has started.
    pub fn connect(&mut self) -> Result<&mut Link, Fault> {
        let mut deaths = 0;
        while self.link.is_none() {
            let progress = self.arena().take(size_of::<Progress>())?;
            let (socket, process) =
                self.process_pool.wait_for(self.number).ok_or_else(dismissed)?;
            let Some(process) = process else {
                self.process_pool.vacate(self.number, false);
                let warning = format!("worker process {} is started again", self.number);
                (self.notify)(PoolEvent::Report(warning));
                continue;
            };
            let mut link = Link::new(socket, process, self.arena().clone(), progress);
            let started = Instant::now();
            let mut reminder = Reminder::default();
            let name = self.name(&link);
            let welcome = link.welcome(self.process_pool.seek_indexes.token());
            let greeting = link.ask(&welcome, None, &mut |_| {
                if reminder.is_due(started.elapsed().as_secs_f64(), SLOW_START) {
                    (self.notify)(PoolEvent::Report(format!(
                        "{name} has still not finished starting"
                    )));
                }
                let gives_up = self.process_pool.is_dismissed();
                if gives_up { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
            });
            if greeting.is_ok() {
                self.link = Some(link);
                break;
            }
            let fate = self.bury(link, " while it started").ok_or_else(dismissed)?;
            deaths += 1;
            if deaths == MAX_DEATHS {
                return Err(Fault::fatal(format!(
                    "{deaths} worker processes died while they started; the last {fate}. \
                     Their own errors, if they had any, are on stderr"
                )));
            }
        }
        Ok(self.link.as_mut().expect("the loop ends with a link"))
    }

    /// Has the worker carry out `request`. While that lasts, `watch` hears of each row and its age.
    pub fn ask(
        &mut self,
        request: impl FnOnce(&mut Link, Option<&mut BatchSlot<'_>>) -> Request,
        mut batch_slot: Option<&mut BatchSlot<'_>>,
        watch: &mut dyn FnMut(Observation, Duration),
    ) -> Result<Answer, Loss> {
        let hopeless = |fault| Loss { sight: Observation::default(), why: Why::Hopeless(fault) };
        let timeout = self.timeout;
        let process_pool = self.process_pool.clone();
        let link = self.connect().map_err(hopeless)?;
        let request = request(link, batch_slot.as_deref_mut());
        let mut row = 0;
        let mut age = Duration::ZERO;
        let mut looked = Instant::now();
        let mut late = None;
        let answer = link.ask(&request, batch_slot, &mut |sight| {
            let passed = std::mem::replace(&mut looked, Instant::now()).elapsed().min(MAX_TICK);
            age = if sight.row.unwrap_or(0) == row { age + passed } else { Duration::ZERO };
            row = sight.row.unwrap_or(0);
            watch(sight, age);
            late = timeout.filter(|&timeout| age.as_secs_f64() > timeout).zip(Some(sight));
            let gives_up = late.is_some() || process_pool.is_dismissed();
            if gives_up { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
        });
        let Some(link) = self.link.take_if(|_| answer.is_err()) else {
            return answer.map_err(|error| hopeless(Fault::fatal(error.to_string())));
        };
        if let Some((timeout, sight)) = late {
            link.process.end(Duration::ZERO);
            self.process_pool.vacate(self.number, false);
            (self.notify)(PoolEvent::TimedOut);
            let fault = Fault::bad_data(timeout_reason(timeout));
            return Err(Loss { sight, why: Why::Hopeless(fault) });
        }
        let sight = link.sight();
        let fate = self.bury(link, "").ok_or_else(|| hopeless(dismissed()))?;
        Err(Loss { sight, why: Why::Death(fate) })
    }

    /// Makes sure that the worker is dead and asks for another, unless it was dismissed.
    fn bury(&self, link: Link, when: &str) -> Option<String> {
        link.process.end(if self.process_pool.is_dismissed() { GRACE } else { EXIT_GRACE });
        if self.process_pool.is_dismissed() {
            return None;
        }
        let name = self.name(&link);
        let fate = link.process.fate();
        self.process_pool.vacate(self.number, true);
        let report =
            format!("{name} {fate}{when}; another takes its place and does its work again");
        (self.notify)(PoolEvent::Report(report));
        Some(fate)
    }

    fn name(&self, link: &Link) -> String {
        format!("worker process {} (pid {})", self.number, link.process.id)
    }
}

impl Drop for Proxy {
    /// The worker may hold memory that it was lent, so that is freed only after its end.
    fn drop(&mut self) {
        if let Some(link) = &self.link {
            link.process.end(GRACE);
        }
    }
}

fn dismissed() -> Fault {
    Fault::fatal("the worker processes have been stopped")
}
