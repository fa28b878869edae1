//! TFRecord: each record is a length, its checksum, the data and its checksum.

mod example;

use std::borrow::Cow;
use std::io::Read;

use bytes::Bytes;
use feedline_core::{DType, Error, Fault, Field, Kind, Result, Schema, Value};
use feedline_format_core::compression::Compression;
use feedline_format_core::magic;
use feedline_format_core::opening::Opening;
use feedline_format_core::options::ReadOptions;
use feedline_format_core::records::index::{Input, Records};
use feedline_format_core::records::{self, RecordFormat};
use feedline_format_core::schema_scan::promotion::{exact_float, inexact};
use feedline_format_core::schema_scan::{Guess, SchemaScan, settle};
use feedline_format_core::spec::{Category, FormatSpec, Magic, Opener};
use feedline_format_core::tfrecord_framing::{FOOTER, HEADER, is_tfrecord, tfrecord_data};
use feedline_store::file::{LARGEST_RECORD, check_size, stream_fault};
use feedline_store::sharded::bytes_value;
use serde::{Deserialize, Serialize};

pub use self::example::{Example, Feature};

pub const SPEC: FormatSpec = FormatSpec {
    names: &["tfrecord"],
    category: Category::Shards,
    extensions: &["tfrecord", "tfrecords", "tfrec"],
    magic: &[Magic::Checksum(is_tfrecord)],
    can_grow: true,
    opener: Opener::Shards(records::open::<TfRecord>),
};

/// The field name for records that are not Examples.
const RAW_FIELD: &str = "record";

#[derive(Clone)]
pub struct TfRecord {
    is_raw: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    /// Here every feature is a list. Those that always have one value become scalars at the end.
    scan: SchemaScan,
    is_raw: bool,
}

fn guess(feature: &Feature<'_>) -> Guess {
    match feature {
        Feature::Empty => Guess::Nothing,
        Feature::Bytes(all) if let [only] = all[..] => Guess::of_bytes(only),
        Feature::Bytes(_) => Guess::ByteList,
        Feature::Floats(all) => Guess::Numbers(DType::F32, vec![Some(all.len())]),
        Feature::Integers(all) => Guess::Numbers(DType::I64, vec![Some(all.len())]),
    }
}

/// The field of a feature list, which may have the name of a context feature.
fn list_field<'a>(name: &'a str, features: &[(&str, Feature<'_>)]) -> Cow<'a, str> {
    match features.binary_search_by_key(&name, |&(name, _)| name) {
        Ok(_) => format!("feature_lists/{name}").into(),
        Err(_) => name.into(),
    }
}

/// Steps with the same number of numbers form a matrix.
fn list_guess(steps: &[Feature<'_>]) -> Guess {
    let Some(first) = steps.first().map(guess) else { return Guess::EmptyList };
    match &first {
        Guess::Numbers(dtype, shape) if steps.iter().all(|step| guess(step) == first) => {
            Guess::Numbers(*dtype, vec![Some(steps.len()), shape[0]])
        }
        _ => Guess::Nested,
    }
}

impl RecordFormat for TfRecord {
    const NAME: &'static str = "tfrecord";
    const IS_TEXT: bool = false;
    type Findings = Findings;

    /// Older indexes lack the feature lists that have the name of a context feature.
    fn settings(_options: &ReadOptions) -> String {
        "with all feature lists".into()
    }

    fn scan(input: &mut Input<'_>, records: &mut Records) -> Result<Findings, Fault> {
        let head = input.head(magic::HEAD)?;
        if input.packing.is_plain() && !is_tfrecord(&head) && head.first() == Some(&0x78) {
            input.packing.compression = Compression::Zlib;
        }
        if !is_tfrecord(&head)
            && let Some(fault) = magic::other_format(&head, &[])
        {
            return Err(fault);
        }
        let mut stream = input.stream()?;
        let mut record = Vec::new();
        let mut offset = 0;
        let mut found = Findings::default();
        let mut valid = 0;
        loop {
            let number = records.starts.len();
            let cut = || Fault::bad_data(format!("it is truncated, in record {number}"));
            let mut read = |len: u64, record: &mut Vec<u8>| {
                (&mut stream).take(len).read_to_end(record).map_err(stream_fault)
            };
            record.clear();
            records.charge(found.scan.take_growth())?;
            records.push(offset)?;
            match read(HEADER as u64, &mut record)? {
                0 => break,
                HEADER if is_tfrecord(&record) => {}
                HEADER => {
                    return Err(Fault::bad_data(format!(
                        "it is damaged, or is not a TFRecord: the length of record {number}, at byte {offset}, has a wrong checksum"
                    )));
                }
                _ => return Err(cut()),
            }
            let len = u64::from_le_bytes(*record.first_chunk().expect("the header is whole"));
            check_size(&format!("record {number}"), len, LARGEST_RECORD)?;
            // A number of one byte takes eight once it is parsed.
            input.limits.check_record(8 * len)?;
            if read(len + FOOTER as u64, &mut record)? < len as usize + FOOTER {
                return Err(cut());
            }
            offset += record.len() as u64;
            match tfrecord_data(&record).map(Example::read) {
                Ok(_) if found.is_raw => {}
                Ok(Err(_)) if valid == 0 => found.is_raw = true,
                Ok(Ok(Example { features, lists })) => {
                    valid += 1;
                    for (name, feature) in &features {
                        found.scan.see(name, &guess(feature));
                    }
                    for (name, steps) in &lists {
                        found.scan.see(&list_field(name, &features), &list_guess(steps));
                    }
                }
                Ok(Err(fault)) | Err(fault) => records.blame(&fault),
            }
        }
        found.scan.records = valid;
        if found.is_raw {
            let columns = std::iter::once((RAW_FIELD.into(), Guess::Bytes, false));
            found.scan = SchemaScan::of_table(1, columns);
            records.notes.push(format!(
                "its records are not Examples, and are returned as bytes in {RAW_FIELD:?}"
            ));
        }
        found.scan.columns.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    fn settle(
        mut shards: Vec<(String, Findings)>,
        opening: &mut Opening<'_>,
    ) -> Result<(Schema, Vec<Self>)> {
        let find = |is_raw: bool| {
            shards.iter().find(|(_, found)| found.is_raw == is_raw && found.scan.records > 0)
        };
        if let Some(((raw, _), (parsed, _))) = find(true).zip(find(false)) {
            return Err(Error::BadData(format!(
                "{parsed} has Examples, but {raw} has other records; open them separately"
            )));
        }
        shards.iter_mut().for_each(|(_, found)| found.scan.promotes = true);
        let scans: Vec<_> =
            shards.iter().map(|(location, found)| (location.clone(), &found.scan)).collect();
        let mut schema = settle(&scans, opening.columns(), &mut opening.notes)?;
        for shape in schema.fields.iter_mut().filter_map(|field| field.shape.as_mut()) {
            shape.pop_if(|last| *last == Some(1));
        }
        Ok((schema, shards.iter().map(|(_, found)| Self { is_raw: found.is_raw }).collect()))
    }

    fn parse(
        &self,
        record: &Bytes,
        fields: &[Field],
        values: &mut Vec<Value>,
    ) -> Result<(), Fault> {
        let data = tfrecord_data(record)?;
        if self.is_raw {
            values.push(bytes_value(data, || record.slice_ref(data))?);
            return Ok(());
        }
        let Example { features, lists } = Example::read(data)?;
        for field in fields {
            let feature = features.iter().find(|(name, _)| **name == *field.name);
            let list = lists.iter().find(|(name, _)| *list_field(name, &features) == *field.name);
            values.push(match (feature, list) {
                (Some((_, feature)), _) => {
                    let is_single = field.kind != Kind::Object
                        && field.shape.as_ref().is_none_or(Vec::is_empty);
                    value(feature, is_single, field.dtype, record)?
                }
                (None, Some((_, steps))) => list_value(steps, field, record)?,
                (None, None) => Value::Null,
            });
        }
        Ok(())
    }
}

/// A feature that is integers in one shard and floats in another is float64 in all.
fn push_doubles(feature: &Feature<'_>, doubles: &mut Vec<f64>) -> Result<(), Fault> {
    match feature {
        Feature::Floats(all) => doubles.extend(all.iter().copied().map(f64::from)),
        Feature::Integers(all) => {
            for &integer in all {
                let unfit = || inexact(&integer.to_string(), DType::F64);
                doubles.push(exact_float(integer.into()).ok_or_else(unfit)?);
            }
        }
        _ => return Err(Fault::bad_data("a feature has no numbers, unlike in other records")),
    }
    Ok(())
}

fn value(
    feature: &Feature<'_>,
    is_single: bool,
    dtype: Option<DType>,
    record: &Bytes,
) -> Result<Value, Fault> {
    let shape = [feature.len()];
    let shape = if is_single && feature.len() == 1 { &[] } else { &shape[..] };
    let bytes = |part: &&[u8]| bytes_value(part, || record.slice_ref(part));
    Ok(match feature {
        Feature::Empty => Value::Null,
        _ if dtype == Some(DType::F64) => {
            let mut doubles = Vec::new();
            push_doubles(feature, &mut doubles)?;
            Value::array(&doubles, shape)?
        }
        Feature::Bytes(all) if shape.is_empty() => bytes(&all[0])?,
        Feature::Bytes(all) => Value::List(all.iter().map(bytes).collect::<Result<_, _>>()?),
        Feature::Floats(all) => Value::array(all, shape)?,
        Feature::Integers(all) => Value::array(all, shape)?,
    })
}

fn list_value(steps: &[Feature<'_>], field: &Field, record: &Bytes) -> Result<Value, Fault> {
    let (Some(dtype), Some(known)) = (field.dtype, &field.shape) else {
        // Video frames are the usual case of one value per step.
        let is_single =
            steps.iter().all(|step| matches!(step, Feature::Bytes(all) if all.len() == 1));
        let values = steps.iter().map(|step| value(step, is_single, None, record));
        return Ok(Value::List(values.collect::<Result<_, _>>()?));
    };
    let width = steps.first().map_or(known.get(1).copied().flatten().unwrap_or(0), Feature::len);
    let mut floats = Vec::<f32>::new();
    let mut integers = Vec::<i64>::new();
    let shape = [steps.len(), width];
    let mut doubles = Vec::new();
    for step in steps {
        match (step, dtype) {
            (_, DType::F64) if step.len() == width => push_doubles(step, &mut doubles)?,
            (Feature::Floats(all), DType::F32) if all.len() == width => floats.extend(all),
            (Feature::Integers(all), DType::I64) if all.len() == width => integers.extend(all),
            _ => {
                let reason =
                    format!("the steps of its {:?} are not as in the other records", field.name);
                return Err(Fault::bad_data(reason));
            }
        }
    }
    let shape = if known.len() == 1 && width <= 1 { &shape[..1] } else { &shape };
    Ok(match dtype {
        DType::F32 => Value::array(&floats, shape)?,
        DType::F64 => Value::array(&doubles, shape)?,
        _ => Value::array(&integers, shape)?,
    })
}
