//! PostgreSQL's types as fields, and its binary rows as values.

use bytes::Bytes;
use feedline_core::{Array, Buffer, DType, Fault, Field, Kind, Value};
use feedline_format_core::json::{MAX_EXACT_INTEGER, json_value, parse_json};
use feedline_store::sharded::bytes_value;
use tokio_postgres::types::{Kind as TypeKind, Type};

#[derive(Clone, Copy, PartialEq)]
enum Item {
    Number(DType),
    Text,
    Bytes,
    Json,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    item: Item,
    is_array: bool,
    /// Whether it is `numeric`, whose values decide how it is read.
    pub is_numeric: bool,
    /// The expression to select, so that the server sends a type that is parsed here.
    pub expression: String,
}

pub fn quoted(name: &str) -> String {
    format!("q.\"{}\"", name.replace('"', "\"\""))
}

/// How a type is read, and the one that it is cast to first.
fn item(kind: &Type) -> (Item, &'static str) {
    match kind.name() {
        "bool" => (Item::Number(DType::Bool), "bool"),
        "int2" => (Item::Number(DType::I16), "int2"),
        "int4" => (Item::Number(DType::I32), "int4"),
        "int8" | "oid" => (Item::Number(DType::I64), "int8"),
        "float4" => (Item::Number(DType::F32), "float4"),
        "float8" | "numeric" => (Item::Number(DType::F64), "float8"),
        "bytea" => (Item::Bytes, "bytea"),
        "json" | "jsonb" => (Item::Json, "text"),
        _ => (Item::Text, "text"),
    }
}

impl Column {
    pub fn new(name: &str, kind: &Type) -> Self {
        let column = quoted(name);
        let with_infinities = |finite: String, max: i64| {
            let limits = format!(
                "WHEN {column} = 'infinity' THEN {max} WHEN {column} = '-infinity' THEN -{max}"
            );
            format!("CASE {limits} ELSE {finite} END")
        };
        let (element, is_array) = match kind.kind() {
            TypeKind::Array(element) => (element, true),
            _ => (kind, ["vector", "halfvec"].contains(&kind.name())),
        };
        // Times are counted from 1970, as they are in Parquet.
        let microseconds = format!("(extract(epoch FROM {column}) * 1000000)::int8");
        let days = format!("{column} - DATE '1970-01-01'");
        let (item, expression) = match kind.name() {
            "timestamp" | "timestamptz" => {
                (Item::Number(DType::I64), with_infinities(microseconds, i64::MAX))
            }
            "date" => (Item::Number(DType::I32), with_infinities(days, i32::MAX.into())),
            "vector" | "halfvec" => (Item::Number(DType::F32), format!("{column}::float4[]")),
            _ if is_array => (item(element).0, format!("{column}::{}[]", item(element).1)),
            _ => (item(kind).0, format!("{column}::{}", item(kind).1)),
        };
        let is_numeric = [Type::NUMERIC, Type::NUMERIC_ARRAY].contains(kind);
        Self { name: name.into(), item, is_array, is_numeric, expression }
    }

    /// For a `numeric` column, an aggregate that names the type which rounds none of its integers.
    pub fn exact_type(&self) -> String {
        let any = |condition: &str| {
            let column = quoted(&self.name);
            format!("bool_or((SELECT bool_or({condition}) FROM unnest(ARRAY[{column}]) v))")
        };
        let is_finite = "v::text NOT IN ('NaN', 'Infinity', '-Infinity')";
        let is_large =
            any(&format!("abs(v) > {MAX_EXACT_INTEGER} AND v = trunc(v) AND {is_finite}"));
        let exceeds_int8 =
            any(&format!("v <> trunc(v) OR v NOT BETWEEN {} AND {}", i64::MIN, i64::MAX));
        format!(
            "CASE WHEN {is_large} IS NOT TRUE THEN 'float8' WHEN {exceeds_int8} THEN 'text' ELSE 'int8' END"
        )
    }

    /// Casts it to the type that `exact_type` returned.
    pub fn cast(&mut self, name: &[u8]) {
        let kind = match (name, self.is_array) {
            (b"int8", false) => Type::INT8,
            (b"int8", true) => Type::INT8_ARRAY,
            (b"text", false) => Type::TEXT,
            (b"text", true) => Type::TEXT_ARRAY,
            _ => return,
        };
        *self = Self::new(&self.name, &kind);
    }

    /// An SQL expression for its approximate size. For long values, the server knows this without
    /// reading them.
    pub fn size(&self) -> String {
        match (self.item, self.is_array) {
            (Item::Number(dtype), false) => dtype.size().to_string(),
            (Item::Text | Item::Bytes, false) => {
                format!("coalesce(octet_length({}), 0)", self.expression)
            }
            _ => format!("coalesce(pg_column_size({}), 0)", quoted(&self.name)),
        }
    }

    pub fn field(&self, has_nulls: bool) -> Field {
        let name = self.name.as_str();
        let mut field = match (self.item, self.is_array) {
            (Item::Number(dtype), _) => Field::array(name, dtype, &[]),
            (Item::Json, _) | (_, true) => Field::new(name, Kind::Object),
            (Item::Text, _) => Field::new(name, Kind::Text),
            (Item::Bytes, _) => Field::new(name, Kind::Bytes),
        };
        if self.is_array
            && let Some(shape) = &mut field.shape
        {
            shape.push(None);
        }
        field.nullable = has_nulls;
        field
    }

    /// `cell` is a part of `whole`.
    fn value(&self, cell: Option<&[u8]>, whole: &Bytes) -> Result<Value, Fault> {
        let (Some(rest), true) = (cell, self.is_array) else {
            return self.item.value(cell, whole);
        };
        // The header has the number of axes, flags and the element type. Each axis then has its
        // length and its lower bound.
        let (words, _) = rest.as_chunks();
        let word = |bytes: &[u8; 4]| u32::from_be_bytes(*bytes) as usize;
        let axes = words.first().map(word).ok_or_else(malformed)?;
        let bounds = words.get(3..3 + 2 * axes).ok_or_else(malformed)?;
        let shape = if axes == 0 { vec![0] } else { bounds.iter().step_by(2).map(word).collect() };
        let items: Vec<_> = cells(&rest[4 * (3 + 2 * axes)..]).collect();
        match (self.item, items.iter().copied().collect::<Option<Vec<&[u8]>>>()) {
            (Item::Number(dtype), Some(all)) => numbers(dtype, &shape, &all.concat()),
            (item, _) => Ok(Value::List(
                items.into_iter().map(|cell| item.value(cell, whole)).collect::<Result<_, _>>()?,
            )),
        }
    }
}

fn malformed() -> Fault {
    Fault::fatal("the server sent a row that cannot be read")
}

/// The connection asks for UTF-8, to which the server converts its own encoding.
pub fn text(cell: &[u8]) -> Result<&str, Fault> {
    let advice = "select it as bytea, or use convert_from";
    let invalid = |_| Fault::bad_data(format!("the server sent text that is not UTF-8; {advice}"));
    str::from_utf8(cell).map_err(invalid)
}

fn numbers(dtype: DType, shape: &[usize], big_endian: &[u8]) -> Result<Value, Fault> {
    if big_endian.len() != feedline_core::byte_len(dtype, shape) {
        return Err(malformed());
    }
    let mut buffer = Buffer::copy_of(big_endian)?;
    if cfg!(target_endian = "little") {
        buffer.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    Ok(Value::Array(Array::from_buffer(dtype, shape, buffer)))
}

impl Item {
    fn value(self, cell: Option<&[u8]>, whole: &Bytes) -> Result<Value, Fault> {
        let Some(cell) = cell else { return Ok(Value::Null) };
        match self {
            Item::Number(dtype) => numbers(dtype, &[], cell),
            Item::Text => Ok(Value::Text(text(cell)?.into())),
            Item::Bytes => bytes_value(cell, || whole.slice_ref(cell)),
            Item::Json => json_value(parse_json(cell)?),
        }
    }
}

/// The length-prefixed cells in `bytes`. `None` is a null.
pub fn cells(mut bytes: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    std::iter::from_fn(move || match i32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?) {
        ..0 => Some(None),
        len => bytes.split_off(..len as usize).map(Some),
    })
}

/// The value of the first cell of `bytes`, which lie in `whole`.
pub fn first_value(column: &Column, bytes: &[u8], whole: &Bytes) -> Result<Value, Fault> {
    let value = column.value(cells(bytes).next().ok_or_else(malformed)?, whole);
    value.map_err(|fault| fault.about(&format!("its {:?}", column.name)))
}

/// Where each cell of `bytes` starts.
pub fn cell_starts(bytes: &[u8]) -> impl Iterator<Item = usize> {
    cells(bytes).scan(0, |next, cell| {
        let start = *next;
        *next += 4 + cell.map_or(0, <[u8]>::len);
        Some(start)
    })
}

pub fn select_list(columns: &[Column]) -> String {
    columns.iter().map(|column| &*column.expression).collect::<Vec<_>>().join(", ")
}
