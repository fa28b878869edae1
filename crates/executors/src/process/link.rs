//! The parent's end of one worker process: a request, the memory lent for it, and its result.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use feedline_core::{Array, Buffer, Encoded, Fault, Meter, Value, byte_len};
use feedline_dataset::batch::{BatchSlot, Cells, Chunk};
use feedline_sys::Arena;
use feedline_sys::process::Process;
use serde_bytes::ByteBuf;

use super::wire::{
    BatchSlots, Cell, Channel, Data, Failure, Progress, Reply, Report, Request, Span,
};

/// How often a silent worker is looked at.
const TICK: Duration = Duration::from_millis(25);

pub struct Link {
    channel: Channel,
    pub process: Process,
    arena: Arc<Arena>,
    progress: Buffer,
    /// What the worker may read or write. It is freed only once the worker has released it, or is
    /// dead.
    lent: Vec<Arc<Buffer>>,
}

/// A worker's progress.
#[derive(Clone, Copy, Default)]
pub struct Observation {
    /// The row within the request, if it has begun one.
    pub row: Option<usize>,
    pub stage: usize,
}

/// What came of a request.
#[derive(Default)]
pub struct Answer {
    pub loaded: Vec<(Duration, Cells)>,
    /// What became of the one after those.
    pub fault: Option<Fault>,
    pub slow_rows: Vec<(usize, Duration)>,
    pub meter: Meter,
}

fn garbled() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

fn sight(progress: &Buffer) -> Observation {
    let progress = as_progress(progress);
    let row = progress.row.load(Ordering::Relaxed).checked_sub(1);
    Observation { row, stage: progress.stage.load(Ordering::Relaxed) }
}

fn as_progress(memory: &Buffer) -> &Progress {
    // SAFETY: the block is aligned and long enough, and both sides use it only as these atomics.
    unsafe { &*memory.address().cast() }
}

/// Where `chunk` has its rows from `offset` on.
pub fn batch_slots(arena: &Arena, chunk: &mut Chunk, offset: usize) -> BatchSlots {
    let layout = chunk.assembly().layout.clone();
    let columns = layout.columns.iter().zip(chunk.addresses(offset));
    let batch_slots = columns.filter_map(|(column, address)| {
        let name = column.name.to_string();
        let shape = column.shape.to_vec();
        Some((name, column.dtype, shape, arena.mapping.offset(address)?))
    });
    batch_slots.collect()
}

impl Link {
    pub fn new(socket: UnixStream, process: Process, arena: Arc<Arena>, progress: Buffer) -> Self {
        // Only a zero duration or a closed socket makes these fail, and the next read tells of that.
        let _ = socket.set_read_timeout(Some(TICK));
        let _ = socket.set_write_timeout(Some(TICK));
        Self { channel: Channel::new(socket), process, arena, progress, lent: Vec::new() }
    }

    pub fn welcome(&self, seek_indexes: Option<u64>) -> Request {
        let progress = self.arena.mapping.offset(self.progress.address()).unwrap_or_default();
        Request::Welcome(progress, seek_indexes)
    }

    pub fn sight(&self) -> Observation {
        sight(&self.progress)
    }

    /// Lets the worker refer to `buffer`, during the next request and until it releases it.
    pub fn lend(&mut self, buffer: Buffer) -> Data {
        let Some(offset) = self.arena.mapping.offset(buffer.address()) else {
            return Data::Inline(ByteBuf::from(&buffer[..]));
        };
        let span = Span { offset, len: buffer.len() };
        self.lent.push(Arc::new(buffer));
        Data::Shared(span)
    }

    /// Sends `request` and serves the worker until it is done. `watch` may give up on it.
    ///
    /// After an error the worker may still be writing, so it must be ended before `batch_slot` is used.
    pub fn ask(
        &mut self,
        request: &Request,
        mut batch_slot: Option<&mut BatchSlot<'_>>,
        watch: &mut dyn FnMut(Observation) -> io::Result<()>,
    ) -> io::Result<Answer> {
        let Self { channel, process, arena, progress, lent } = self;
        as_progress(progress).row.store(0, Ordering::Relaxed);
        // Its own children may keep the socket open.
        let idle = &mut || match process.has_ended() {
            true => Err(io::ErrorKind::BrokenPipe.into()),
            false => watch(sight(progress)),
        };
        channel.send(request, idle)?;
        loop {
            let answer = match channel.receive(idle)? {
                Reply::Ready => return Ok(Answer::default()),
                Reply::Done(report) => return self.take_in(*report),
                Reply::Allocate(len) => {
                    let buffer = arena.take(len).map_err(|error| error.to_string());
                    let address = buffer.map(|buffer| lent.push_mut(Arc::new(buffer)).address());
                    Request::Granted(address.map(|at| arena.mapping.offset(at).unwrap_or_default()))
                }
                Reply::RequestSlot => {
                    Request::Placed(batch_slot.as_deref_mut().and_then(|batch_slot| {
                        let offset = batch_slot.offset;
                        Some(batch_slots(arena, batch_slot.chunk()?, offset))
                    }))
                }
            };
            channel.send(&answer, idle)?;
        }
    }

    fn take_in(&mut self, report: Report) -> io::Result<Answer> {
        let Report { loaded, fault, slow_rows, metrics, held } = report;
        let cells = |(time, cells): (Duration, Vec<(String, Cell)>)| {
            let cell = |(name, cell): (String, Cell)| Ok((name.into(), self.value(cell)?));
            Ok((time, cells.into_iter().map(cell).collect::<io::Result<_>>()?))
        };
        let loaded = loaded.into_iter().map(cells).collect::<io::Result<_>>()?;
        let mapping = &self.arena.mapping;
        self.lent.retain(|buffer| {
            let start = mapping.offset(buffer.address()).unwrap_or_default();
            held.iter().any(|offset| (start..start + buffer.len().max(1) as u64).contains(offset))
        });
        Ok(Answer { loaded, fault: fault.map(Fault::from), slow_rows, meter: metrics.into() })
    }

    fn value(&self, cell: Cell) -> io::Result<Option<Value>> {
        Ok(Some(match cell {
            Cell::Placed => return Ok(None),
            Cell::Array(dtype, shape, data) => {
                let buffer = self.buffer(data)?;
                let is_aligned = buffer.address().addr().is_multiple_of(dtype.size());
                if buffer.len() != byte_len(dtype, &shape) || !is_aligned {
                    return Err(garbled());
                }
                Value::Array(Array::from_buffer(dtype, &shape, buffer))
            }
            Cell::Bytes(data) => Value::Bytes(self.buffer(data)?),
            Cell::Plain(plain) => plain.into_value().map_err(io::Error::other)?,
            Cell::Object(bytes) => Value::Object(Arc::new(Encoded(bytes.into_vec()))),
        }))
    }

    fn buffer(&self, data: Data) -> io::Result<Buffer> {
        let Span { offset, len } = match data {
            Data::Inline(bytes) => return Buffer::copy_of(&bytes).map_err(io::Error::other),
            Data::Shared(span) => span,
        };
        let start = self.arena.mapping.address(offset, len).map_err(io::Error::other)?;
        let holds = |lent: &&Arc<Buffer>| {
            let within = start.addr().checked_sub(lent.address().addr());
            within.is_some_and(|within| within + len <= lent.len())
        };
        let lender = self.lent.iter().find(holds).ok_or_else(garbled)?;
        // SAFETY: the range is within `lender`, and the worker has finished writing it.
        Ok(unsafe { Buffer::lent(start, len, lender.clone()) })
    }
}

impl From<Failure> for Fault {
    fn from(Failure { reason, op, cause, bad_data }: Failure) -> Self {
        let fault = if bad_data { Fault::bad_data(reason) } else { Fault::fatal(reason) };
        let fault = op.into_iter().fold(fault, |fault, op| fault.in_op(&op));
        cause.into_iter().fold(fault, |fault, cause| fault.caused_by(Encoded(cause.into_vec())))
    }
}
