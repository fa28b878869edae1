//! The messages between a loader and an actor, which have the same version. A reply is its large
//! values, each at a multiple of 64 bytes, then its header, and then the header's length. So the
//! loader reads the values where the transport has put them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use feedline_core::{
    Array, Buffer, Encoded, Error, Fault, Meter, Name, Object, Result, SharedBytes, Value, byte_len,
};
use feedline_dataset::pipeline::{Arrival, Description};
use feedline_engine::workers::{PinPolicy, Totals};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::process::wire::{Cell, Data, Metrics, Plain, Span};

const ALIGNMENT: usize = 64;
/// Fewer bytes are quicker to copy than to share.
const MIN_APART: usize = 4 << 10;

/// Turns an object of the user's language into bytes.
pub type Encode<'a> = &'a dyn Fn(&Object) -> Result<Vec<u8>, Fault>;

#[derive(Serialize, Deserialize)]
pub struct Request {
    /// Each sample's index, and its RNG root.
    pub rows: Vec<(u64, u64)>,
    pub pin_policy: PinPolicy,
}

#[derive(Default)]
pub struct Reply {
    /// Each sample's load time, and the sample or its error.
    pub rows: Vec<(Duration, Result<Arrival, String>)>,
    pub meter: Meter,
    pub totals: Totals,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    rows: Vec<(Duration, Result<Made, String>)>,
    metrics: Metrics,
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
                let plain = Plain::of(value).ok_or_else(|| Fault::fatal("it cannot be sent"))?;
                return Ok(Cell::Plain(plain));
            }
        };
        self.values.push((self.len, value));
        self.len += span.len.next_multiple_of(ALIGNMENT);
        Ok(cell)
    }

    fn loaded(&mut self, arrival: Arrival, encode: Encode<'_>) -> Result<Made, String> {
        let Arrival { seed, fields, described } = arrival;
        let field = |(name, value): (Name, Value)| match self.cell(value, encode) {
            Ok(cell) => Ok((name.to_string(), cell)),
            Err(fault) => Err(format!("the field {name:?}: {}", fault.reason())),
        };
        let fields = fields.into_iter().map(field).collect::<Result<_, _>>()?;
        Ok(Made { seed, fields, described })
    }
}

struct Part(SharedBytes, Range<usize>);

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &(*self.0).as_ref()[self.1.clone()]
    }
}

pub fn garbled() -> Error {
    Error::Stopped("a message between a loader and its actor is corrupt".into())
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
    let Reply { rows, meter, totals, warnings } = reply;
    let mut parts = Parts::default();
    let rows =
        rows.into_iter().map(|(time, row)| (time, row.and_then(|row| parts.loaded(row, encode))));
    let header = Header { rows: rows.collect(), metrics: meter.into(), totals, warnings };
    let mut header = postcard::to_stdvec(&header).map_err(|_| garbled())?;
    header.extend((header.len() as u64).to_le_bytes());
    let mut buffer = allocate(parts.len + header.len())?;
    buffer.reset(parts.len + header.len())?;
    for (offset, value) in &parts.values {
        let bytes = match value {
            Value::Bytes(bytes) => &bytes[..],
            other => other.as_array().map_or(&[][..], Array::bytes),
        };
        buffer[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
    buffer[parts.len..].copy_from_slice(&header);
    Ok(buffer)
}

/// Its large values keep `bytes` alive.
pub fn read_reply(bytes: &SharedBytes) -> Result<Reply> {
    let (rest, len) = (**bytes).as_ref().split_last_chunk().ok_or_else(garbled)?;
    let start = rest.len().checked_sub(u64::from_le_bytes(*len) as usize).ok_or_else(garbled)?;
    let Header { rows, metrics, totals, warnings } =
        postcard::from_bytes(&rest[start..]).map_err(|_| garbled())?;
    let arrival = |Made { seed, fields, described }| {
        let field = |(name, cell): (String, Cell)| Ok((name.into(), value(cell, bytes)?));
        let fields = fields.into_iter().map(field).collect::<Result<_>>()?;
        Ok::<_, Error>(Arrival { seed, fields, described })
    };
    let row = |(time, loaded): (Duration, Result<Made, String>)| match loaded {
        Ok(loaded) => arrival(loaded).map(|arrival| (time, Ok(arrival))),
        Err(why) => Ok((time, Err(why))),
    };
    let rows = rows.into_iter().map(row).collect::<Result<_>>()?;
    Ok(Reply { rows, meter: metrics.into(), totals, warnings })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_comes_back_whole_and_a_truncated_one_is_rejected() {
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
        let bytes = write_reply(reply, &|_| unreachable!(), |len| Ok(Buffer::zeroed(len)?))
            .unwrap()
            .to_vec();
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
}
