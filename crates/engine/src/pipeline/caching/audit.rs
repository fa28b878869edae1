//! Recomputing cached rows out of turn, for the audit at the start of a pass.

use feedline_cache::{Hit, Probe};
use feedline_core::{Access, Context, Fault, FilesRead, Source};

use super::{Input, RowKey, Stop};
use crate::pipeline::{Program, Row};

/// The bytes of blocks that may be loaded for one round of checks.
const READ_BUDGET: u64 = 256 << 20;

impl Program {
    /// How many rows that lie far apart may be read for one round of checks.
    pub fn affordable_reads(&self) -> u64 {
        READ_BUDGET.checked_div(bytes_to_reach_a_row(&*self.branch.source)).unwrap_or(u64::MAX)
    }

    /// Takes part in the audit of the last of `stops`, which has given `hit`.
    #[cold]
    pub(super) fn audit(&self, stops: &[Stop], hit: &Hit, cx: &Context) -> Result<(), Fault> {
        let Some((stop, earlier)) = stops.split_last() else { return Ok(()) };
        let collection = &stop.mark.collection;
        collection.catch_up();
        collection.audit(hit, self.branch.source.rows(), self.affordable_reads(), |number| {
            let mut own = Context::default();
            own.stage = cx.stage.clone();
            self.probe(earlier, stop, number, &mut own)
        })
    }

    /// Compares the entry of row `number` at `stop` with what the steps give now.
    fn probe(
        &self,
        earlier: &[Stop],
        stop: &Stop,
        number: u64,
        cx: &mut Context,
    ) -> Result<Probe, Fault> {
        self.set_table_folder(number, cx);
        let (source, input, mut row) =
            (&*self.branch.source, Input::Unread(number), Row::default());
        let Ok(key) = self.key_of(number) else { return Ok(Probe::Absent) };
        let mut restore = |stop: &Stop, key: RowKey, row: &mut Row| {
            let hit = stop.mark.collection.peek(stop.key(key)?)?;
            let files = stop.restore(&hit, source, &input, cx, row).ok()?;
            Some((hit, files))
        };
        // An entry that is damaged, or whose files have changed, says nothing about the code.
        let Some((hit, _)) = restore(stop, key, &mut Row::default()) else {
            return Ok(Probe::Absent);
        };
        let Ok(digest) = hit.digest() else { return Ok(Probe::Absent) };
        // It starts from the last entry that is not itself in doubt.
        let start = earlier.iter().enumerate().rev().find_map(|(at, own)| {
            let is_trusted = !own.mark.collection.label().needs_validation;
            let (_, files) = is_trusted.then(|| restore(own, key, &mut row))??;
            Some((at + 1, files))
        });
        if start.is_none() && self.read(number, cx, &mut row).is_err() {
            return Ok(Probe::Failed);
        }
        let (first, files) = start.unwrap_or_default();
        let ahead = || earlier[first..].iter().chain([stop]);
        let asks_servers = ahead().any(|own| !own.mark.collection.cache().options().vouches());
        self.begin_cached_steps(key, FilesRead { asks_servers, files }, cx);
        for (at, own) in ahead().enumerate() {
            if at > 0 {
                row.reopen();
            }
            match own.before.run(&mut row, cx, None) {
                Err(fault) if fault.is_bad_data() => return Ok(Probe::Failed),
                result => result?,
            }
        }
        let is_same = stop.check(&hit, digest, &row, cx).is_ok();
        Ok(if is_same { Probe::Matched } else { Probe::Differed })
    }
}

/// The most bytes of blocks that reading one row may load.
fn bytes_to_reach_a_row(source: &dyn Source) -> u64 {
    if source.access() != Access::Blocks {
        return 0;
    }
    let blocks = source.blocks();
    let runs = blocks.chunk_by(|_, next| next.continues);
    runs.map(|run| run.iter().map(|block| block.bytes).sum()).max().unwrap_or(0)
}
