//! What a loader and an actor say to each other. They are the same version.
//!
//! A reply is its large values, each at a multiple of 64 bytes, then its outline, and then the
//! outline's length. So the loader reads the values where the transport has put them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use feedline_core::meter::Usage;
use feedline_core::{
    Array, Buffer, Encoded, Error, Fault, Meter, Name, Object, Result, SharedBytes, Value, byte_len,
};
use feedline_dataset::pipeline::{Arrival, Description};
use feedline_engine::workers::{PinPolicy, Reply};
use feedline_scheduler::cluster::Totals;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::process::{Cell, Data, Plain, Span, interned};

const ALIGNMENT: usize = 64;
/// Fewer bytes are quicker to copy than to share.
const MIN_APART: usize = 4 << 10;

/// Turns an object of the user's language into bytes.
pub type Encode<'a> = &'a dyn Fn(&Object) -> Result<Vec<u8>, Fault>;

#[derive(Serialize, Deserialize)]
pub struct Request {
    /// Each sample's index, and the root of its draws.
    pub rows: Vec<(u64, u64)>,
    pub pin_policy: PinPolicy,
}

#[derive(Serialize, Deserialize)]
struct Outline {
    rows: Vec<(Duration, Result<Made, String>)>,
    spent: Vec<Duration>,
    events: Vec<(String, u64)>,
    usage: Usage,
    totals: Totals,
    warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Made {
    seed: u64,
    fields: Vec<(String, Cell)>,
    described: Option<Vec<Description>>,
}

/// The large values of a reply, each with its offset.
#[derive(Default)]
struct Parts {
    values: Vec<(usize, Value)>,
    len: usize,
}

impl Parts {
    fn cell(&mut self, value: Value, encode: Encode<'_>) -> Result<Cell, Fault> {
        let span = Span { offset: self.len as u64, len: value.byte_len() };
        let cell = match &value {
            Value::Array(array) if span.len >= MIN_APART => {
                Cell::Array(array.dtype(), array.shape().to_vec(), Data::Shared(span))
            }
            Value::Bytes(_) if span.len >= MIN_APART => Cell::Bytes(Data::Shared(span)),
            Value::Object(object) => return Ok(Cell::Object(ByteBuf::from(encode(object)?))),
            _ => {
                return Plain::of(value)
                    .map(Cell::Plain)
                    .ok_or_else(|| Fault::fatal("it cannot be sent"));
            }
        };
        self.values.push((self.len, value));
        self.len += span.len.next_multiple_of(ALIGNMENT);
        Ok(cell)
    }

    fn made(&mut self, arrival: Arrival, encode: Encode<'_>) -> Result<Made, String> {
        let Arrival { seed, fields, described } = arrival;
        let field = |(name, value): (Name, Value)| match self.cell(value, encode) {
            Ok(cell) => Ok((name.to_string(), cell)),
            Err(fault) => Err(format!("the field {name:?}: {}", fault.reason())),
        };
        Ok(Made {
            seed,
            fields: fields.into_iter().map(field).collect::<Result<_, _>>()?,
            described,
        })
    }
}

struct Part(SharedBytes, Range<usize>);

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &(*self.0).as_ref()[self.1.clone()]
    }
}

pub fn garbled() -> Error {
    Error::Stopped("a message between a loader and its actor is garbled".into())
}

fn value(cell: Cell, reply: &SharedBytes) -> Result<Value> {
    let part = |Span { offset, len }| {
        let range = offset as usize..(offset as usize).saturating_add(len);
        let fits = range.end <= (**reply).as_ref().len();
        fits.then(|| Arc::new(Part(reply.clone(), range))).ok_or_else(garbled)
    };
    Ok(match cell {
        Cell::Array(dtype, shape, Data::Shared(span)) if span.len == byte_len(dtype, &shape) => {
            let part = part(span)?;
            // The transport need not have kept the alignment.
            let copy = |_| {
                Buffer::copy_of((*part).as_ref()).map(|own| Array::from_buffer(dtype, &shape, own))
            };
            Value::Array(Array::from_shared(dtype, &shape, part.clone()).or_else(copy)?)
        }
        Cell::Bytes(Data::Shared(span)) => Value::Bytes(Buffer::sharing(part(span)?)),
        Cell::Object(bytes) => Value::Object(Arc::new(Encoded(bytes.into_vec()))),
        Cell::Plain(plain) => plain.into_value()?,
        _ => return Err(garbled()),
    })
}

/// Its bytes, in a buffer from `allocate`.
pub fn write_reply(
    reply: Reply,
    encode: Encode<'_>,
    allocate: impl FnOnce(usize) -> Result<Buffer>,
) -> Result<Buffer> {
    let Meter { spent, events, usage } = reply.meter;
    let mut parts = Parts::default();
    let rows = reply
        .rows
        .into_iter()
        .map(|(time, row)| (time, row.and_then(|row| parts.made(row, encode))));
    let events = events.into_iter().map(|(name, count)| (name.into(), count)).collect();
    let totals = reply.totals;
    let warnings = reply.warnings;
    let outline = Outline { rows: rows.collect(), spent, events, usage, totals, warnings };
    let mut outline = postcard::to_stdvec(&outline).map_err(|_| garbled())?;
    outline.extend((outline.len() as u64).to_le_bytes());
    let mut buffer = allocate(parts.len + outline.len())?;
    buffer.reset(parts.len + outline.len())?;
    for (offset, value) in &parts.values {
        let bytes = match value {
            Value::Bytes(bytes) => &bytes[..],
            other => other.as_array().map_or(&[][..], Array::bytes),
        };
        buffer[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
    buffer[parts.len..].copy_from_slice(&outline);
    Ok(buffer)
}

/// Its large values keep `bytes` alive.
pub fn read_reply(bytes: &SharedBytes) -> Result<Reply> {
    let (rest, len) = (**bytes).as_ref().split_last_chunk().ok_or_else(garbled)?;
    let start = rest.len().checked_sub(u64::from_le_bytes(*len) as usize).ok_or_else(garbled)?;
    let Outline { rows, spent, events, usage, totals, warnings } =
        postcard::from_bytes(&rest[start..]).map_err(|_| garbled())?;
    let arrival = |Made { seed, fields, described }| {
        let field = |(name, cell): (String, Cell)| Ok((name.into(), value(cell, bytes)?));
        Ok::<_, Error>(Arrival {
            seed,
            fields: fields.into_iter().map(field).collect::<Result<_>>()?,
            described,
        })
    };
    let row = |(time, made): (Duration, Result<Made, String>)| match made {
        Ok(made) => arrival(made).map(|arrival| (time, Ok(arrival))),
        Err(why) => Ok((time, Err(why))),
    };
    let rows = rows.into_iter().map(row).collect::<Result<_>>()?;
    let events = events.into_iter().map(|(name, count)| (interned(name), count)).collect();
    Ok(Reply { rows, meter: Meter { spent, events, usage }, totals, warnings })
}

#[test]
fn a_reply_comes_back_whole_and_one_cut_short_is_refused() {
    let numbers: Vec<f32> = (0..2000u16).map(f32::from).collect();
    let fields = vec![
        ("bytes".into(), Value::Bytes(Buffer::copy_of(&[7; 5001]).unwrap())),
        ("large".into(), Value::array(&numbers, &[2, 1000]).unwrap()),
        ("small".into(), Value::scalar(3i64).unwrap()),
    ];
    let rows = [Err("no".into()), Ok(Arrival { seed: 9, fields, described: None })];
    let reply = Reply {
        rows: rows.into_iter().map(|row| (Duration::ZERO, row)).collect(),
        ..Reply::default()
    };
    let bytes =
        write_reply(reply, &|_| unreachable!(), |len| Ok(Buffer::zeroed(len)?)).unwrap().to_vec();
    let shifted = [&[0][..], &bytes].concat();
    let misaligned: SharedBytes = Arc::new(Part(Arc::new(shifted), 1..bytes.len() + 1));
    let rows = read_reply(&misaligned).unwrap().rows;
    let [(_, Err(why)), (_, Ok(Arrival { seed: 9, fields, .. }))] = &rows[..] else { panic!() };
    assert!(why == "no" && matches!(&fields[0].1, Value::Bytes(own) if own[..] == [7; 5001]));
    assert_eq!(fields[1].1.as_array().unwrap().as_slice(), Some(&numbers[..]));
    assert_eq!(fields[2].1.as_array().unwrap().as_slice(), Some(&[3i64][..]));
    for cut in [&bytes[..4], &bytes[8000..], &bytes[..bytes.len() - 1]] {
        assert!(read_reply(&(Arc::new(cut.to_vec()) as SharedBytes)).is_err());
    }
}
