//! The messages between a parent and its worker. They take turns, and are the same build.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use feedline_core::meter::{Usage, interned};
use feedline_core::{Array, Buffer, DType, Meter, Value};
use feedline_dataset::pipeline::RowKey;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Fewer bytes go through the socket, which is quicker than asking for shared memory.
pub const MIN_SHARED: usize = 32 << 10;
const HEADER: usize = size_of::<u64>();

/// What a worker shows of its work, in shared memory, so that it can be read after its death.
#[repr(C)]
pub struct Progress {
    /// 0 until a request is begun, and then one more than the row within it.
    pub row: AtomicUsize,
    /// The timer of the running transform.
    pub stage: AtomicUsize,
}

/// One sample to load.
#[derive(Serialize, Deserialize)]
pub struct RowOrder {
    pub index: u64,
    /// The RNG root.
    pub rng_root: u64,
    pub key: Option<ByteBuf>,
    pub read: Option<ReadRow>,
}

/// A row that the parent has read, since only it has the row's block, or knows of the row.
#[derive(Serialize, Deserialize)]
pub struct ReadRow {
    pub branch: usize,
    pub key: RowKey,
    pub sample_seed: u64,
    pub table_folder: Option<String>,
    pub values: Vec<Plain>,
}

/// A value that is sent whole.
#[derive(Serialize, Deserialize)]
pub enum Plain {
    Null,
    Array(DType, Vec<usize>, ByteBuf),
    Bytes(ByteBuf),
    Text(String),
    List(Vec<Plain>),
    Map(Vec<(String, Plain)>),
}

impl Plain {
    /// `None` if it holds something that only its own process can use.
    pub fn of(value: Value) -> Option<Self> {
        Some(match value {
            Value::Null => Plain::Null,
            Value::Array(array) => {
                Plain::Array(array.dtype(), array.shape().to_vec(), ByteBuf::from(array.bytes()))
            }
            Value::Bytes(bytes) => Plain::Bytes(ByteBuf::from(&bytes[..])),
            Value::Text(text) => Plain::Text(text),
            Value::List(items) => {
                Plain::List(items.into_iter().map(Plain::of).collect::<Option<_>>()?)
            }
            Value::Map(items) => {
                let item = |(name, item)| Some((name, Plain::of(item)?));
                Plain::Map(items.into_iter().map(item).collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }

    pub fn into_value(self) -> feedline_core::Result<Value> {
        Ok(match self {
            Plain::Null => Value::Null,
            Plain::Array(dtype, shape, bytes) => {
                Value::Array(Array::from_buffer(dtype, &shape, Buffer::copy_of(&bytes)?))
            }
            Plain::Bytes(bytes) => Value::Bytes(Buffer::sharing(Arc::new(bytes))),
            Plain::Text(text) => Value::Text(text),
            Plain::List(items) => {
                Value::List(items.into_iter().map(Plain::into_value).collect::<Result<_, _>>()?)
            }
            Plain::Map(items) => {
                let item = |(name, item): (_, Plain)| item.into_value().map(|item| (name, item));
                Value::Map(items.into_iter().map(item).collect::<Result<_, _>>()?)
            }
        })
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first message, with the offset of the worker's `Progress` and the token of the seek indexes.
    Welcome(u64, Option<u64>),
    /// Loads rows until one fails.
    Load {
        rows: Vec<RowOrder>,
        batch_slots: Option<BatchSlots>,
        may_ask: bool,
        /// Whether user code may fetch all rows at once. A crash or a hang then has no single row.
        may_batch: bool,
    },
    /// Collates rows. One without parts is loaded first.
    Collate {
        rows: Vec<(RowOrder, Vec<Data>)>,
        columns: Vec<Span>,
    },
    /// Gives a stream's batch `number`.
    Next {
        epoch: u64,
        number: u64,
    },
    Granted(Result<u64, String>),
    Placed(Option<BatchSlots>),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Ready,
    Allocate(usize),
    RequestSlot,
    Done(Box<Report>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// Each result's time and fields.
    pub loaded: Vec<(Duration, Vec<(String, Cell)>)>,
    /// What became of the one after those.
    pub fault: Option<Failure>,
    /// The rows that were loaded while collating, and took long enough to be worth predicting.
    pub slow_rows: Vec<(usize, Duration)>,
    pub metrics: Metrics,
    /// Offsets in shared memory that the worker still refers to.
    pub held: Vec<u64>,
}

/// A `Meter` that can be deserialised.
#[derive(Default, Serialize, Deserialize)]
pub struct Metrics(Vec<Duration>, Vec<(String, u64)>, Usage);

impl From<Meter> for Metrics {
    fn from(Meter { spent, events, usage }: Meter) -> Self {
        Self(spent, events.into_iter().map(|(name, count)| (name.into(), count)).collect(), usage)
    }
}

impl From<Metrics> for Meter {
    fn from(Metrics(spent, events, usage): Metrics) -> Self {
        let events = events.into_iter().map(|(name, count)| (interned(&name), count)).collect();
        Self { spent, events, usage }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    pub op: Option<String>,
    pub cause: Option<ByteBuf>,
    pub bad_data: bool,
}

/// Each column's name, type and row shape, and the offset of the first row to write.
pub type BatchSlots = Vec<(String, DType, Vec<usize>, u64)>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    pub offset: u64,
    pub len: usize,
}

#[derive(Serialize, Deserialize)]
pub enum Data {
    Inline(ByteBuf),
    Shared(Span),
}

#[derive(Serialize, Deserialize)]
pub enum Cell {
    Placed,
    Array(DType, Vec<usize>, Data),
    Bytes(Data),
    Object(ByteBuf),
    Plain(Plain),
}

/// One end of the socket. `idle` is called whenever it times out, and may end the wait.
pub struct Channel {
    pub socket: UnixStream,
    bytes: Vec<u8>,
}

pub type Idle<'a> = &'a mut dyn FnMut() -> io::Result<()>;

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, bytes: Vec::new() }
    }

    pub fn send(&mut self, message: &impl Serialize, idle: Idle<'_>) -> io::Result<()> {
        let mut frame = postcard::to_stdvec(message).map_err(io::Error::other)?;
        frame.splice(..0, (frame.len() as u64).to_ne_bytes());
        let mut sent = 0;
        while sent < frame.len() {
            sent += transferred(self.socket.write(&frame[sent..]), idle)?;
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self, idle: Idle<'_>) -> io::Result<T> {
        let mut filled = 0;
        let mut len = HEADER;
        while filled < len {
            // Growing only as bytes come means that a garbled length costs nothing.
            if filled == self.bytes.len() {
                self.bytes.resize((2 * filled).max(MIN_SHARED), 0);
            }
            filled += transferred(self.socket.read(&mut self.bytes[filled..]), idle)?;
            if let Some(header) = self.bytes[..filled].first_chunk() {
                len = HEADER.saturating_add(u64::from_ne_bytes(*header) as usize);
            }
        }
        postcard::from_bytes(&self.bytes[HEADER..len]).map_err(io::Error::other)
    }
}

fn transferred(result: io::Result<usize>, idle: Idle<'_>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            idle().map(|()| 0)
        }
        other => other,
    }
}
