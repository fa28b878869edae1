//! Recomputing a few cached rows at the start of a pass, to detect user code that has changed.

use feedline_cache::{Hit, Probe};
use feedline_core::{Access, Context, Fault, FilesRead, Source};

use super::{CacheLayer, Input, RowKey};
use crate::pipeline::{Program, Row};

/// The bytes of blocks that may be loaded for one round of checks.
const READ_BUDGET: u64 = 256 << 20;

impl Program {
    /// How many scattered rows may be read for one round of checks.
    pub(crate) fn affordable_reads(&self) -> u64 {
        READ_BUDGET.checked_div(max_bytes_per_read(&*self.branch.source)).unwrap_or(u64::MAX)
    }

    /// Takes part in the audit of the last of `layers`, which has returned `hit`.
    #[cold]
    pub(super) fn audit(
        &self,
        layers: &[CacheLayer],
        hit: &Hit,
        cx: &Context,
    ) -> Result<(), Fault> {
        let Some((layer, earlier)) = layers.split_last() else { return Ok(()) };
        let collection = &layer.point.collection;
        collection.catch_up();
        collection.audit(hit, self.branch.source.rows(), self.affordable_reads(), |number| {
            let mut own = Context::default();
            own.stage = cx.stage.clone();
            self.probe(earlier, layer, number, &mut own)
        })
    }

    /// Compares the entry of row `number` in `layer` with what the transforms return now.
    fn probe(
        &self,
        earlier: &[CacheLayer],
        layer: &CacheLayer,
        number: u64,
        cx: &mut Context,
    ) -> Result<Probe, Fault> {
        self.set_table_folder(number, cx);
        let source = &*self.branch.source;
        let input = Input::Unread(number);
        let mut row = Row::default();
        let Ok(key) = self.key_of(number) else { return Ok(Probe::Absent) };
        let mut restore = |layer: &CacheLayer, key: RowKey, row: &mut Row| {
            let hit = layer.point.collection.peek(layer.key(key)?)?;
            let files = layer.restore(&hit, source, &input, cx, row).ok()?;
            Some((hit, files))
        };
        // An entry that is damaged, or whose files have changed, says nothing about the code.
        let Some((hit, _)) = restore(layer, key, &mut Row::default()) else {
            return Ok(Probe::Absent);
        };
        let Ok(digest) = hit.digest() else { return Ok(Probe::Absent) };
        // It starts from the last entry that needs no validation itself.
        let start = earlier.iter().enumerate().rev().find_map(|(at, own)| {
            let is_trusted = !own.point.collection.label().needs_validation;
            let (_, files) = is_trusted.then(|| restore(own, key, &mut row))??;
            Some((at + 1, files))
        });
        if start.is_none() && self.read(number, cx, &mut row).is_err() {
            return Ok(Probe::Failed);
        }
        let (first, files) = start.unwrap_or_default();
        let ahead = || earlier[first..].iter().chain([layer]);
        let asks_servers = ahead().any(|own| own.asks_servers());
        self.begin_cached_transforms(key, FilesRead { asks_servers, files }, cx);
        for (at, own) in ahead().enumerate() {
            if at > 0 {
                row.reopen();
            }
            match own.before.run(&mut row, cx, None) {
                Err(fault) if fault.is_bad_data() => return Ok(Probe::Failed),
                result => result?,
            }
        }
        let is_same = layer.check(&hit, digest, &row, cx).is_ok();
        Ok(if is_same { Probe::Matched } else { Probe::Differed })
    }
}

/// The maximum bytes of blocks that reading one row may load.
fn max_bytes_per_read(source: &dyn Source) -> u64 {
    if source.storage().access() != Access::Blocks {
        return 0;
    }
    let blocks = source.blocks();
    let runs = blocks.chunk_by(|_, next| next.continues);
    runs.map(|run| run.iter().map(|block| block.bytes).sum()).max().unwrap_or(0)
}
