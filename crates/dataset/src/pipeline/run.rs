//! Loading one sample.

use feedline_core::seed::combine;
use feedline_core::{Context, CostFeatures, Fault, catch_panic};

use super::caching::Input;
use super::{Located, Pipeline, Program, READ, Row, RowKey};
use crate::batch::BatchSlot;

impl Program {
    #[inline]
    pub(super) fn read(&self, number: u64, cx: &mut Context, row: &mut Row) -> Result<(), Fault> {
        row.values.clear();
        self.set_table_folder(number, cx);
        cx.enter(READ);
        catch_panic(|| self.branch.source.read(number, &mut row.values, &mut cx.scratch))
            .map_err(|fault| fault.in_op("read"))?;
        cx.lap(READ);
        Ok(())
    }

    /// Loads the sample `at`, except for any deferred transforms.
    #[inline]
    pub(super) fn load(
        &self,
        at: Located,
        rng_root: u64,
        cx: &mut Context,
        row: &mut Row,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        self.seed(at, rng_root, cx)?;
        self.set_seek_index_store(cx);
        match self.layers(Some(at.row)) {
            [] => self.read(at.row, cx, row).and_then(|()| self.whole.run(row, cx, batch_slot)),
            layers => {
                // After a cache hit the row is not read, but a later transform may read its files.
                self.set_table_folder(at.row, cx);
                let input = (self.key_of(at.row)?, Input::Unread(at.row));
                self.load_cached(layers, input, cx, row, batch_slot)
            }
        }
    }

    #[inline]
    pub(super) fn set_table_folder(&self, row: u64, cx: &mut Context) {
        if self.reads_files {
            cx.table_folder = self.branch.source.files().table_folder(row).map(Into::into);
        }
    }

    /// Sets the seed of the sample's random parameters.
    #[inline]
    pub fn seed(&self, at: Located, rng_root: u64, cx: &mut Context) -> Result<(), Fault> {
        if self.random {
            cx.sample_seed = sample_seed(rng_root, self.key_hash(at.row)?, at);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn key_hash(&self, row: u64) -> Result<u64, Fault> {
        self.branch.source.try_key_hash(row).map_err(|fault| fault.in_op("read"))
    }
}

#[inline]
fn sample_seed(rng_root: u64, key_hash: u64, at: Located) -> u64 {
    combine(combine(rng_root, key_hash), at.occurrence)
}

impl Pipeline {
    /// Loads the sample `at` into `row`. Fields that fit `batch_slot` are written there.
    pub fn load(
        &self,
        at: Located,
        rng_root: u64,
        cx: &mut Context,
        row: &mut Row,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        let program = &self.programs[at.branch];
        if program.deferred.is_none() {
            return program.load(at, rng_root, cx, row, batch_slot);
        }
        program.load(at, rng_root, cx, row, None)?;
        program.run_deferred(row, cx, batch_slot)
    }

    /// Tells each source of items which of them are loaded next, so that it can fetch them at once.
    pub fn prefetch_items(&self, rows: impl Iterator<Item = Located> + Clone, cx: &mut Context) {
        for (branch, program) in self.programs.iter().enumerate() {
            let source =
                program.whole.callables.first().filter(|first| first.callable().is_source());
            if let Some(source) = source.filter(|_| !program.has_cache()) {
                let own = rows.clone().filter(|at| at.branch == branch);
                source.callable().prefetch(&own.map(|at| at.row).collect::<Vec<_>>());
                cx.lap(source.place.timer);
            }
        }
    }

    /// The first half of `load`: reads the values of `row`, and returns its key for caches.
    pub fn read(&self, at: Located, cx: &mut Context, row: &mut Row) -> Result<RowKey, Fault> {
        let program = &self.programs[at.branch];
        let key = if program.has_cache() { program.key_of(at.row)? } else { RowKey::default() };
        program.read(at.row, cx, row).map(|()| key)
    }

    /// The second half: runs the transforms of `branch` on the values of `row`, with the context's
    /// seed.
    pub fn transform(
        &self,
        (branch, key): (usize, RowKey),
        cx: &mut Context,
        row: &mut Row,
        batch_slot: Option<&mut BatchSlot<'_>>,
    ) -> Result<(), Fault> {
        let program = &self.programs[branch];
        program.set_seek_index_store(cx);
        match program.layers(None) {
            [] => program.whole.run(row, cx, batch_slot),
            layers => {
                let input = Input::Read(std::mem::take(&mut row.values));
                program.load_cached(layers, (key, input), cx, row, batch_slot)
            }
        }
    }

    /// The cost features of the sample `at`, from its size and random parameters. Nothing is read.
    pub fn features(&self, at: Located, rng_root: u64, cx: &mut Context) -> CostFeatures {
        let program = &self.programs[at.branch];
        if program.random {
            // The scheduler calls this under its lock, so a key that must be fetched is
            // approximated.
            let key_hash = program.branch.source.key_hash_without_fetch(at.row).unwrap_or(at.row);
            cx.sample_seed = sample_seed(rng_root, key_hash, at);
        }
        let mut features = CostFeatures::of_size(program.branch.source.size(at.row).unwrap_or(0));
        program.whole.head.estimate(cx, &mut features);
        for user_code in &program.whole.callables {
            user_code.preview.estimate(cx, &mut features);
        }
        features
    }
}
