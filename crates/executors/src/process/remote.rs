//! The executor that loads samples, and collates batches, in a worker process.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use feedline_core::{Access, Buffer, COLLATE, Context, DType, Fault, Result, Value};
use feedline_dataset::batch::{
    Assembly, BatchSlot, Cells, Chunk, ColumnLayout, Guess, Layout, Outcome,
};
use feedline_dataset::pipeline::Row;
use feedline_dataset::{Batch, Dataset, Values};
use feedline_engine::workers::{Executor, Heartbeat, LoadRequest, Placement, Shared};
use feedline_scheduler::{Attempt, Job};
use serde_bytes::ByteBuf;

use super::WorkerProcesses;
use super::link::{Answer, Link, Observation, batch_slots};
use super::proxy::{Loss, Proxy, Strikes};
use super::wire::{Data, Plain, ReadRow, Request, RowOrder, Span};

pub struct Remote {
    proxy: Proxy,
    dataset: Dataset,
    heartbeat: Arc<Heartbeat>,
    /// Whether the worker collates, so that rows and batches are payloads.
    collates: bool,
    /// Why no worker could be started. The next task fails with it.
    unstartable: Option<Fault>,
    task: Task,
    slow_samples: Vec<(u64, Duration)>,
}

/// What is known of the rows of one attempt.
#[derive(Default)]
struct Task {
    attempt: Option<Attempt>,
    /// The results of the next rows, which came with an earlier one's.
    ahead: VecDeque<Result<(Duration, Cells), Fault>>,
    strikes: Strikes,
    /// A later row that is not to be tried again, by its offset.
    condemned: Vec<(usize, Fault)>,
}

/// Deaths outside any row are counted against this one.
const COLLATING: usize = usize::MAX;

fn row_order(job: &Job, position: u64, index: u64) -> RowOrder {
    let key = job.key(position).map(ByteBuf::from);
    RowOrder { index, rng_root: job.rng_root_at(position), key, read: None }
}

impl Remote {
    pub fn new(
        pool: Arc<WorkerProcesses>,
        number: usize,
        shared: Arc<Shared>,
        heartbeat: Arc<Heartbeat>,
    ) -> Self {
        let dataset = shared.dataset.clone();
        let collates = shared.settings.placement == Placement::CollatingProcess;
        let timeout = shared.settings.timeout;
        let proxy = Proxy::new(pool, number, timeout, move |event| shared.notify(event));
        let task = Task::default();
        Self { proxy, dataset, heartbeat, collates, unstartable: None, task, slow_samples: vec![] }
    }

    /// Asks the worker, and shows the watchdog which of `indices` it is at.
    fn ask(
        &mut self,
        attempt: Attempt,
        indices: &[u64],
        request: impl FnOnce(&mut Link, Option<&mut BatchSlot<'_>>) -> Request,
        batch_slot: Option<&mut BatchSlot<'_>>,
        cx: &mut Context,
    ) -> Result<Answer, Loss> {
        let heartbeat = &self.heartbeat;
        let timers = &self.dataset.pipeline.timers;
        let mut shown = None;
        let answer = self.proxy.ask(request, batch_slot, &mut |Observation { row, stage }, age| {
            heartbeat.stage.store(stage.min(timers.len() - 1), Ordering::Relaxed);
            if let Some(row) = row.filter(|&row| shown.replace(row) != Some(row)) {
                let index = indices.get(row).unwrap_or(&indices[0]);
                heartbeat.start(attempt, Some(row), *index, Instant::now() - age);
            }
        });
        heartbeat.rest();
        cx.start_lap();
        let mut answer = answer?;
        cx.meter.absorb(&mut answer.meter);
        Ok(answer)
    }

    fn stage_name(&self, stage: usize) -> &str {
        self.dataset.pipeline.timers.get(stage).map_or("a step", |(_, name)| name)
    }

    /// The row's values, unless the worker can read them as well itself.
    fn read(
        &self,
        attempt: Attempt,
        offset: usize,
        order: &RowOrder,
        cx: &mut Context,
    ) -> Result<Option<ReadRow>, Fault> {
        let pipeline = &self.dataset.pipeline;
        let at = self.dataset.locate(order.index);
        let is_direct = pipeline.source(at).storage().access() == Access::Direct;
        let needs_no_block = || is_direct || pipeline.programs[at.branch].is_cached(at.row);
        if !self.dataset.versions().grows() && needs_no_block() {
            return Ok(None);
        }
        let mut row = Row::default();
        self.heartbeat.start(attempt, Some(offset), order.index, cx.last_lap());
        pipeline.programs[at.branch].seed(at, order.rng_root, cx)?;
        let key = pipeline.read(at, cx, &mut row)?;
        let values = row.values.into_iter().map(Plain::of).collect::<Option<_>>();
        Ok(values.map(|values| ReadRow {
            branch: at.branch,
            key,
            sample_seed: cx.sample_seed,
            table_folder: cx.table_folder.take(),
            values,
        }))
    }

    /// Asks for the row of `order`, and for those after it up to a condemned one.
    fn request_rows(
        &mut self,
        order: &LoadRequest<'_>,
        batch_slot: &mut BatchSlot<'_>,
        cx: &mut Context,
    ) {
        let first = batch_slot.offset;
        let condemned = self.task.condemned.iter().map(|&(offset, _)| offset);
        let count = condemned.filter(|&offset| offset > first).map(|offset| offset - first).min();
        let indices = &order.indices[..count.unwrap_or(usize::MAX).min(order.indices.len())];
        let mut rows = Vec::new();
        for (&position, &index) in order.positions.iter().zip(indices) {
            let mut row = row_order(order.job, position, index);
            match self.read(order.attempt, first + rows.len(), &row, cx) {
                Ok(read) => row.read = read,
                Err(fault) => {
                    self.task.condemned.push((first + rows.len(), fault));
                    break;
                }
            }
            rows.push(row);
        }
        let indices = &indices[..rows.len()];
        let arena = self.proxy.arena().clone();
        if indices.is_empty() {
            return;
        }
        let may_batch = self.proxy.is_unwatched();
        let request = |_: &mut Link, batch_slot: Option<&mut BatchSlot<'_>>| {
            let may_ask =
                batch_slot.as_ref().is_some_and(|batch_slot| batch_slot.may_be_asked_for());
            let chunk = batch_slot.filter(|_| !may_ask).and_then(BatchSlot::chunk);
            let batch_slots = chunk.map(|chunk| batch_slots(&arena, chunk, first));
            Request::Load { rows, batch_slots, may_ask, may_batch }
        };
        match self.ask(order.attempt, indices, request, Some(batch_slot), cx) {
            Ok(Answer { loaded, fault, .. }) => {
                self.task.ahead.extend(loaded.into_iter().map(Ok).chain(fault.map(Err)));
            }
            Err(loss) => {
                let Observation { row, stage } = loss.sight;
                let row = row.filter(|&row| row < indices.len()).map(|row| first + row);
                if let Some(fault) = self.task.strikes.add(loss, row) {
                    let op = if row.is_some() { self.stage_name(stage) } else { "a worker" };
                    self.task.condemned.push((row.unwrap_or(first), fault.in_op(op)));
                }
            }
        }
    }

    /// Has the worker collate a batch. After a death its rows are loaded again, since the dead
    /// worker may have changed them.
    fn collate(
        &mut self,
        attempt: Attempt,
        job: &Job,
        rows: &Outcome,
        parts: (Vec<Cells>, &Layout, Vec<Buffer>),
        cx: &mut Context,
    ) -> Result<Cells> {
        let mut parts = Some(parts);
        let mut strikes = Strikes::default();
        let indices = &rows.indices;
        if let Some(fault) = self.unstartable.take() {
            return Err(self.dataset.samples().error(indices[0], fault.in_op("a worker")).into());
        }
        loop {
            let request = |link: &mut Link, _: Option<&mut BatchSlot<'_>>| {
                let (lent, columns) =
                    parts.take().map(|parts| lend(link, parts)).unwrap_or_default();
                let orders = rows.positions.iter().zip(indices);
                let orders = orders.map(|(&position, &index)| row_order(job, position, index));
                let lent = lent.into_iter().chain(std::iter::repeat_with(Vec::new));
                Request::Collate { rows: orders.zip(lent).collect(), columns }
            };
            let (fault, row) = match self.ask(attempt, indices, request, None, cx) {
                Ok(Answer { fault: Some(fault), .. }) => (fault, 0),
                Ok(Answer { mut loaded, slow_rows, .. }) => {
                    let slow = slow_rows
                        .into_iter()
                        .filter_map(|(row, time)| Some((*indices.get(row)?, time)));
                    self.slow_samples.extend(slow);
                    return Ok(loaded.pop().unwrap_or_default().1);
                }
                Err(loss) => {
                    let Observation { row, stage } = loss.sight;
                    let row = row.map(|row| if stage == COLLATE { COLLATING } else { row });
                    let Some(fault) = strikes.add(loss, row) else { continue };
                    let op = if row.is_some() { self.stage_name(stage) } else { "a worker" };
                    (fault.in_op(op), row.unwrap_or(0))
                }
            };
            let index = *indices.get(row).unwrap_or(&indices[0]);
            return Err(self.dataset.samples().error(index, fault).into());
        }
    }
}

/// Each row's parts, and the columns that many of them lie in.
fn lend(
    link: &mut Link,
    (rows, layout, columns): (Vec<Cells>, &Layout, Vec<Buffer>),
) -> (Vec<Vec<Data>>, Vec<Span>) {
    let span = |column| match link.lend(column) {
        Data::Shared(span) => span,
        Data::Inline(_) => unreachable!("columns come from the arena"),
    };
    let columns: Vec<Span> = columns.into_iter().map(span).collect();
    let mut part = |row: usize, name: &str, value: Option<Value>| match value {
        Some(Value::Array(array)) => array.try_into_buffer().ok().map(|buffer| link.lend(buffer)),
        _ => layout.position(name).map(|at| {
            let len = layout.columns[at].row_bytes;
            Data::Shared(Span { offset: columns[at].offset + (row * len) as u64, len })
        }),
    };
    let rows = rows.into_iter().enumerate().map(|(row, cells)| {
        cells.into_iter().filter_map(|(name, value)| part(row, &name, value)).collect()
    });
    (rows.collect(), columns)
}

/// A column for each part that is equally long in all `rows`. The first part describes the others.
fn columns_for(rows: &[Cells], used: &Layout) -> Layout {
    let len_of = |(name, value): &(_, Option<Value>)| match value {
        Some(value) => Some(value.byte_len()),
        None => Some(used.columns[used.position(name as &Arc<str>)?].row_bytes),
    };
    let parts = rows.first().into_iter().flatten().enumerate().skip(1);
    let columns = parts.filter_map(|(at, cell)| {
        let len = len_of(cell)?;
        let is_even = rows.iter().all(|row| row.get(at).and_then(len_of) == Some(len));
        is_even.then(|| ColumnLayout::new(&cell.0, DType::U8, &[len]))
    });
    Layout { columns: columns.collect(), ..Layout::default() }
}

impl Executor for Remote {
    fn is_ready(&self) -> bool {
        self.proxy.is_connected() || self.unstartable.is_some()
    }

    fn get_ready(&mut self) {
        self.unstartable = self.proxy.connect().err();
    }

    /// Small samples need not be sent anywhere, if one worker has all of a batch's.
    fn loads_at_finish(&self, job: &Job, chunk: Option<&Chunk>) -> bool {
        let has_all = |chunk: &Chunk| {
            let Assembly { rows, layout, .. } = chunk.assembly();
            chunk.rows().len() == *rows && layout.columns.is_empty()
        };
        self.collates && (job.is_whole() || chunk.is_some_and(has_all))
    }

    fn load(
        &mut self,
        order: &LoadRequest<'_>,
        batch_slot: &mut BatchSlot<'_>,
        cx: &mut Context,
        row: &mut Row,
    ) -> Result<Duration, Fault> {
        if self.task.attempt != Some(order.attempt) {
            self.task = Task { attempt: Some(order.attempt), ..Task::default() };
        }
        if let Some(fault) = self.unstartable.take() {
            return Err(fault.in_op("a worker"));
        }
        loop {
            if let Some(loaded) = self.task.ahead.pop_front() {
                let time;
                (time, row.cells) = loaded?;
                return Ok(time);
            }
            let condemned = &mut self.task.condemned;
            match condemned.iter().position(|&(offset, _)| offset == batch_slot.offset) {
                Some(at) => return Err(condemned.swap_remove(at).1),
                None => self.request_rows(order, batch_slot, cx),
            }
        }
    }

    fn take_slow_samples(&mut self) -> Vec<(u64, Duration)> {
        std::mem::take(&mut self.slow_samples)
    }

    fn finish(
        &mut self,
        assembly: Assembly,
        attempt: Attempt,
        job: &Job,
        cx: &mut Context,
    ) -> Result<Batch> {
        if !self.collates {
            return self.dataset.batching().collate(assembly);
        }
        let layout = assembly.layout.clone();
        let (mut rows, columns) = assembly.into_parts();
        if let Some(error) = rows.error.take() {
            return Err(error);
        }
        let cells = std::mem::take(&mut rows.cells);
        let guess = match cells.first() {
            Some(_) => Guess::Columns(Arc::new(columns_for(&cells, &layout))),
            None => Guess::Unchanged,
        };
        let payload = self.collate(attempt, job, &rows, (cells, &layout, columns), cx)?;
        let fields = payload.into_iter().filter_map(|(name, value)| match value? {
            Value::Array(part) => Some((name, Values::Stacked(part))),
            _ => None,
        });
        Ok(Batch::collated(fields.collect(), rows, guess))
    }
}
