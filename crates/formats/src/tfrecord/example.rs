//! TensorFlow's Example and SequenceExample, read from Protocol Buffers without copying their bytes.
//!
//! An Example is a SequenceExample without feature lists, so one reader serves both.

use feedline_core::Fault;

pub enum Feature<'a> {
    /// A feature with no list at all.
    Empty,
    Bytes(Vec<&'a [u8]>),
    Floats(Vec<f32>),
    Integers(Vec<i64>),
}

#[derive(Default)]
pub struct Example<'a> {
    pub features: Vec<(&'a str, Feature<'a>)>,
    pub lists: Vec<(&'a str, Vec<Feature<'a>>)>,
}

/// One field of a message.
enum Wire<'a> {
    Integer(u64),
    Float(f32),
    Bytes(&'a [u8]),
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..70).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Calls `visit` with each field's number and value.
fn each_field<'a>(
    mut bytes: &'a [u8],
    mut visit: impl FnMut(u64, Wire<'a>) -> Option<()>,
) -> Option<()> {
    while !bytes.is_empty() {
        let tag = varint(&mut bytes)?;
        let value = match tag & 7 {
            0 => Wire::Integer(varint(&mut bytes)?),
            2 => {
                let len = varint(&mut bytes)?.try_into().ok()?;
                Wire::Bytes(bytes.split_off(..len)?)
            }
            5 => Wire::Float(f32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?)),
            _ => return None,
        };
        visit(tag >> 3, value)?;
    }
    Some(())
}

/// Like [`each_field`], for a message whose fields are all messages or strings.
fn each_part<'a>(
    bytes: &'a [u8],
    mut visit: impl FnMut(u64, &'a [u8]) -> Option<()>,
) -> Option<()> {
    each_field(bytes, |number, value| match value {
        Wire::Bytes(part) => visit(number, part),
        _ => None,
    })
}

/// Adds the entries of a map. Of two with the same name, the later one wins.
fn read_map<'a, T>(
    bytes: &'a [u8],
    into: &mut Vec<(&'a str, T)>,
    read: fn(&'a [u8]) -> Option<T>,
) -> Option<()> {
    each_part(bytes, |_, entry| {
        let mut parts: [&[u8]; 2] = [&[], &[]];
        each_part(entry, |number, part| {
            parts.get_mut((number as usize).checked_sub(1)?).map(|slot| *slot = part)
        })?;
        into.push((std::str::from_utf8(parts[0]).ok()?, read(parts[1])?));
        Some(())
    })?;
    // TensorFlow writes them in no fixed order.
    into.reverse();
    into.sort_by_key(|&(name, _)| name);
    into.dedup_by_key(|&mut (name, _)| name);
    Some(())
}

fn read_feature(bytes: &[u8]) -> Option<Feature<'_>> {
    let mut feature = Feature::Empty;
    each_part(bytes, |kind, list| {
        feature = match kind {
            1 => Feature::Bytes(Vec::new()),
            2 => Feature::Floats(Vec::new()),
            3 => Feature::Integers(Vec::new()),
            _ => return None,
        };
        each_field(list, |_, value| {
            match (&mut feature, value) {
                (Feature::Bytes(all), Wire::Bytes(bytes)) => all.push(bytes),
                (Feature::Floats(all), Wire::Float(float)) => all.push(float),
                (Feature::Floats(all), Wire::Bytes(packed)) if packed.len() % 4 == 0 => {
                    all.extend(packed.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
                }
                (Feature::Integers(all), Wire::Integer(integer)) => all.push(integer as i64),
                (Feature::Integers(all), Wire::Bytes(mut packed)) => {
                    while !packed.is_empty() {
                        all.push(varint(&mut packed)? as i64);
                    }
                }
                _ => return None,
            }
            Some(())
        })
    })?;
    Some(feature)
}

fn read_list(bytes: &[u8]) -> Option<Vec<Feature<'_>>> {
    let mut steps = Vec::new();
    each_part(bytes, |_, step| read_feature(step).map(|step| steps.push(step)))?;
    Some(steps)
}

impl<'a> Example<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self, Fault> {
        let mut example = Self::default();
        let read = each_part(bytes, |number, part| match number {
            1 => read_map(part, &mut example.features, read_feature),
            2 => read_map(part, &mut example.lists, read_list),
            _ => None,
        });
        read.ok_or_else(|| Fault::bad_data("it is not an Example or a SequenceExample"))?;
        Ok(example)
    }
}

impl Feature<'_> {
    pub fn len(&self) -> usize {
        match self {
            Feature::Empty => 0,
            Feature::Bytes(all) => all.len(),
            Feature::Floats(all) => all.len(),
            Feature::Integers(all) => all.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
