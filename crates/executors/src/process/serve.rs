//! The worker's side: carrying out its parent's requests.

use std::borrow::Borrow;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use feedline_core::{
    Array, Buffer, COLLATE, Cause, Context, Error, Fault, Meter, Object, READ, Result, SeekIndexes,
    Value, catch_panic, lock,
};
use feedline_dataset::Dataset;
use feedline_dataset::batch::{Assembly, BatchSlot, Cells, Chunk, Claims, ColumnLayout, Layout};
use feedline_dataset::pipeline::Row;
use feedline_scheduler::MIN_NOTABLE;
use feedline_sys::clock::cpu_seconds;
use feedline_sys::{Mapping, orphan};
use serde_bytes::ByteBuf;

use super::wire::{
    BatchSlots, Cell, Channel, Data, Failure, MIN_SHARED, Plain, Progress, ReadRow, Reply, Report,
    Request, RowOrder, Span,
};
use crate::PROBE_INTERVAL;

/// The timer of an [`Items`] service's samples: that of a dataset's first transform.
const ITEM: usize = 2;

/// An object of the worker's language as arrays of bytes: its description, and its large parts.
pub type Payload = Vec<Array>;

/// The language that a worker's user code is written in.
pub trait Host: Sync {
    fn encode_object(&self, object: &Object) -> Result<Vec<u8>, Fault>;
    fn encode_cause(&self, cause: &Cause) -> Option<Vec<u8>>;
    /// Takes the key that was listed for the sample at `index`, which is loaded next.
    fn receive(&self, index: u64, key: &[u8]) -> Result<(), Fault>;
    /// Frees the values that have been dropped, and adds what it has measured to `meter`.
    fn settle(&self, meter: &mut Meter);
}

/// User code that loads samples and collates them, whatever they are.
pub trait Items: Sync {
    /// One sample. An empty payload means that it cannot be pickled, and is to be loaded when
    /// collating.
    fn item(&self, row: RowOrder) -> Result<Payload, Fault>;
    /// The batch of `rows`. Some of their parts are the rows of `columns`.
    fn collate(
        &self,
        rows: Vec<(RowOrder, Vec<Buffer>)>,
        columns: Vec<Buffer>,
    ) -> Result<Payload, Fault>;
    /// A stream's batch, or an empty payload after its last.
    fn next(&self, epoch: u64, number: u64) -> Result<Payload, Fault>;
}

/// What a worker makes.
#[derive(Clone, Copy)]
pub enum Service<'a> {
    Samples(&'a Dataset),
    Items(&'a dyn Items),
}

/// A worker's end of its link.
pub struct Parent {
    channel: Mutex<Channel>,
    mapping: Arc<Mapping>,
    progress: Arc<Shown>,
    /// The views of lent memory that may still be alive.
    views: Mutex<Vec<(u64, Weak<Arc<Mapping>>)>>,
    laps: Mutex<Laps>,
    dismissed: Arc<AtomicBool>,
}

/// The times of the rows that user code makes while it collates.
#[derive(Default)]
struct Laps {
    running: Option<(Range<usize>, Instant)>,
    total: Duration,
    slow: Vec<(usize, Duration)>,
}

/// The worker's `Progress`.
struct Shown {
    address: usize,
    _mapping: Arc<Mapping>,
}

impl Shown {
    fn get(&self) -> &Progress {
        // SAFETY: the parent keeps this block for the worker's life, and uses it only as atomics.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }
}

impl Borrow<AtomicUsize> for Shown {
    fn borrow(&self) -> &AtomicUsize {
        &self.get().stage
    }
}

fn gone() -> Error {
    Error::Stopped("the loader has stopped this worker".into())
}

impl Parent {
    /// From here on, the worker exits if the process `parent` does, or hangs up.
    pub fn connect(socket: UnixStream, memory: File, parent: i32) -> Result<Self> {
        let dismissed = socket.try_clone().and_then(|socket| orphan::watch(socket, parent));
        let dismissed = dismissed.map_err(|error| Error::Resources(error.to_string()))?;
        let mut channel = Channel::new(socket);
        let mapping = Arc::new(Mapping::of(memory));
        let Ok(Request::Welcome(offset, seek_indexes)) = channel.receive(&mut || Ok(())) else {
            return Err(gone());
        };
        seek_indexes.inspect(|&token| SeekIndexes::adopt(parent as u32, token));
        let address = mapping.address(offset, size_of::<Progress>())?.expose_provenance();
        let progress = Arc::new(Shown { address, _mapping: mapping.clone() });
        Ok(Self {
            channel: Mutex::new(channel),
            mapping,
            progress,
            views: Mutex::default(),
            laps: Mutex::default(),
            dismissed,
        })
    }

    /// Carries out requests until the parent hangs up.
    pub fn serve(&self, service: Service<'_>, host: &dyn Host) {
        let mut cx = Context::default();
        let mut reply = Reply::Ready;
        cx.stage = self.progress.clone();
        let mut cpu = cpu_seconds();
        let mut next_probe = cx.last_lap();
        while let Ok(request) = self.ask(&reply) {
            let mut report = Report::default();
            if cx.start_lap() >= next_probe {
                next_probe = cx.last_lap() + PROBE_INTERVAL;
                cx.start_probe();
            }
            let done = catch_panic(|| self.carry_out(request, service, host, &mut cx, &mut report));
            report.fault = done.err().map(|fault| {
                let (reason, op, cause, bad_data) = fault.into_parts();
                let cause = cause.and_then(|cause| host.encode_cause(&cause)).map(ByteBuf::from);
                Failure { reason, op, cause, bad_data }
            });
            cx.end_probe();
            host.settle(&mut cx.meter);
            let mut views = lock(&self.views);
            views.retain(|(_, view)| view.strong_count() > 0);
            report.held = views.iter().map(|&(offset, _)| offset).collect();
            let earlier = std::mem::replace(&mut cpu, cpu_seconds());
            cx.meter.usage.cpu_elsewhere = cpu - earlier;
            report.metrics = std::mem::take(&mut cx.meter).into();
            reply = Reply::Done(Box::new(report));
        }
    }

    /// Shared memory with arbitrary contents. What lies in it reaches the parent without a copy.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        match self.ask(&Reply::Allocate(len)) {
            Ok(Request::Granted(granted)) => {
                self.view(Span { offset: granted.map_err(Error::Resources)?, len })
            }
            _ => Err(gone()),
        }
    }

    /// While collating, says that user code starts to load `rows` in one call, or with none to collate.
    pub fn begin(&self, rows: Range<usize>) -> Result<()> {
        let mut laps = lock(&self.laps);
        let now = Instant::now();
        let first = rows.clone().next();
        if let Some((rows, since)) =
            std::mem::replace(&mut laps.running, first.map(|_| (rows, now)))
        {
            let each = (now - since) / rows.len() as u32;
            laps.total += now - since;
            if each.as_secs_f64() >= MIN_NOTABLE {
                laps.slow.extend(rows.map(|row| (row, each)));
            }
        }
        self.show(first)
    }

    fn show(&self, row: Option<usize>) -> Result<()> {
        let progress = self.progress.get();
        progress.stage.store(if row.is_some() { ITEM } else { COLLATE }, Ordering::Relaxed);
        progress.row.store(row.unwrap_or(0) + 1, Ordering::Relaxed);
        if self.dismissed.load(Ordering::Relaxed) { Err(gone()) } else { Ok(()) }
    }

    fn ask(&self, reply: &Reply) -> io::Result<Request> {
        let mut channel = lock(&self.channel);
        channel.send(reply, &mut || Ok(()))?;
        channel.receive(&mut || Ok(()))
    }

    fn carry_out(
        &self,
        request: Request,
        service: Service<'_>,
        host: &dyn Host,
        cx: &mut Context,
        report: &mut Report,
    ) -> Result<(), Fault> {
        let (payload, timer) = match (request, service) {
            (Request::Load { rows, batch_slots, may_ask, may_batch }, _) => {
                let count = rows.len();
                let started = cx.last_lap();
                if let Service::Samples(dataset) = service
                    && may_batch
                    && count > 1
                {
                    let rows = rows.iter().map(|row| dataset.locate(row.index));
                    dataset.pipeline.prefetch_items(rows, cx);
                }
                let share = (cx.last_lap() - started) / count as u32;
                let mut ask = || match self.ask(&Reply::RequestSlot) {
                    Ok(Request::Placed(batch_slots)) => self.chunk(batch_slots?, count).ok(),
                    _ => None,
                };
                let mut batch_slot = match batch_slots {
                    Some(batch_slots) => BatchSlot::taken(self.chunk(batch_slots, count)?),
                    None if may_ask => BatchSlot::on_demand(&mut ask),
                    None => BatchSlot::default(),
                };
                for (offset, order) in rows.into_iter().enumerate() {
                    let started = cx.last_lap();
                    self.show(Some(offset))?;
                    batch_slot.offset = offset;
                    let cells =
                        self.encode(load(order, service, host, &mut batch_slot, cx)?, host)?;
                    cx.lap(COLLATE);
                    report.loaded.push((share + (cx.last_lap() - started), cells));
                }
                return Ok(());
            }
            (Request::Collate { rows, columns }, Service::Items(items)) => {
                *lock(&self.laps) = Laps::default();
                self.show(None)?;
                let row = |(order, parts): (RowOrder, Vec<Data>)| {
                    let parts = parts.into_iter().map(|part| self.buffer(part));
                    Ok((order, parts.collect::<Result<_>>()?))
                };
                let rows = rows.into_iter().map(row).collect::<Result<_>>()?;
                let columns =
                    columns.into_iter().map(|span| self.view(span)).collect::<Result<_>>()?;
                let payload = items.collate(rows, columns)?;
                let Laps { total, slow, .. } = std::mem::take(&mut *lock(&self.laps));
                cx.lap_of(total, ITEM);
                report.slow_rows = slow;
                (payload, COLLATE)
            }
            (Request::Next { epoch, number }, Service::Items(items)) => {
                self.show(Some(0))?;
                (items.next(epoch, number)?, ITEM)
            }
            _ => return Err(Fault::fatal("a worker got a request out of turn, which is a bug")),
        };
        let started = cx.last_lap();
        cx.lap(timer);
        let cells = self.encode(as_cells(payload), host)?;
        cx.lap(COLLATE);
        report.loaded.push((cx.last_lap() - started, cells));
        Ok(())
    }

    fn chunk(&self, batch_slots: BatchSlots, rows: usize) -> Result<Chunk> {
        let mut layout = Layout::default();
        let mut buffers = Vec::new();
        for (name, dtype, shape, offset) in batch_slots {
            let column = layout.columns.push_mut(ColumnLayout::new(&name.into(), dtype, &shape));
            let len = rows * column.row_bytes;
            let start = self.mapping.address(offset, len)?;
            // SAFETY: the parent holds these rows for this worker until it has answered.
            buffers.push(unsafe { Buffer::lent(start, len, self.mapping.clone()) });
        }
        Ok(Claims::new(Assembly::over(0, rows, Arc::new(layout), buffers)).take(0..rows).0)
    }

    fn view(&self, Span { offset, len }: Span) -> Result<Buffer> {
        let start = self.mapping.address(offset, len)?;
        let backing = Arc::new(self.mapping.clone());
        lock(&self.views).push((offset, Arc::downgrade(&backing)));
        // SAFETY: the parent keeps lent memory for as long as it is reported as held.
        Ok(unsafe { Buffer::lent(start, len, backing) })
    }

    fn buffer(&self, data: Data) -> Result<Buffer> {
        match data {
            Data::Inline(bytes) => Ok(Buffer::copy_of(&bytes)?),
            Data::Shared(span) => self.view(span),
        }
    }

    fn data(&self, bytes: &[u8]) -> Result<Data> {
        let len = bytes.len();
        if len < MIN_SHARED {
            return Ok(Data::Inline(ByteBuf::from(bytes)));
        }
        let offset = match self.mapping.offset(bytes.as_ptr()) {
            Some(offset) => offset,
            None => {
                let mut copy = self.allocate(len)?;
                copy.copy_from_slice(bytes);
                self.mapping.offset(copy.address()).ok_or_else(gone)?
            }
        };
        Ok(Data::Shared(Span { offset, len }))
    }

    fn encode(&self, cells: Cells, host: &dyn Host) -> Result<Vec<(String, Cell)>, Fault> {
        let cell = |(name, value): (feedline_core::Name, Option<Value>)| {
            let cell = match value {
                None => Cell::Placed,
                Some(Value::Array(array)) => {
                    Cell::Array(array.dtype(), array.shape().to_vec(), self.data(array.bytes())?)
                }
                Some(Value::Bytes(bytes)) => Cell::Bytes(self.data(&bytes)?),
                Some(Value::Object(object)) => {
                    let blame = |fault: Fault| fault.about(&format!("the field {name:?}"));
                    Cell::Object(host.encode_object(&object).map_err(blame)?.into())
                }
                Some(other) => Cell::Plain(Plain::of(other).expect("what is native can be sent")),
            };
            Ok((name.to_string(), cell))
        };
        let cells: Result<_, Fault> = cells.into_iter().map(cell).collect();
        cells.map_err(|fault| fault.in_op("collate"))
    }
}

fn load(
    order: RowOrder,
    service: Service<'_>,
    host: &dyn Host,
    batch_slot: &mut BatchSlot<'_>,
    cx: &mut Context,
) -> Result<Cells, Fault> {
    match service {
        Service::Samples(dataset) => {
            cx.enter(READ);
            if let Some(key) = &order.key {
                host.receive(order.index, key)?;
            }
            let mut row = Row::default();
            let pipeline = &dataset.pipeline;
            match order.read {
                Some(ReadRow { branch, key, sample_seed, table_folder, values }) => {
                    row.values =
                        values.into_iter().map(Plain::into_value).collect::<Result<_>>()?;
                    cx.sample_seed = sample_seed;
                    cx.table_folder = table_folder;
                    pipeline.transform((branch, key), cx, &mut row, Some(batch_slot))?;
                }
                None => {
                    let at = dataset.locate(order.index);
                    pipeline.load(at, order.rng_root, cx, &mut row, Some(batch_slot))?;
                }
            }
            Ok(row.cells)
        }
        Service::Items(items) => {
            let mut cells = as_cells(items.item(order)?);
            cx.lap(ITEM);
            batch_slot.copy_in(&mut cells);
            Ok(cells)
        }
    }
}

fn as_cells(payload: Payload) -> Cells {
    let parts = payload.into_iter().enumerate();
    parts.map(|(at, part)| (at.to_string().into(), Some(Value::Array(part)))).collect()
}
