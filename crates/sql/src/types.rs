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
    /// What to select, so that the server sends a form that is read here.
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
        let own = quoted(name);
        let counted = |finite: String, most: i64| {
            format!(
                "CASE WHEN {own} = 'infinity' THEN {most} WHEN {own} = '-infinity' THEN -{most} ELSE {finite} END"
            )
        };
        // Times are counted from 1970, as they are in Parquet.
        let (item, is_array, expression) = match (kind.name(), kind.kind()) {
            ("timestamp" | "timestamptz", _) => (
                Item::Number(DType::I64),
                false,
                counted(format!("(extract(epoch FROM {own}) * 1000000)::int8"), i64::MAX),
            ),
            ("date", _) => (
                Item::Number(DType::I32),
                false,
                counted(format!("{own} - DATE '1970-01-01'"), i32::MAX.into()),
            ),
            ("vector" | "halfvec", _) => {
                (Item::Number(DType::F32), true, format!("{own}::float4[]"))
            }
            (_, TypeKind::Array(inner)) => {
                (item(inner).0, true, format!("{own}::{}[]", item(inner).1))
            }
            _ => (item(kind).0, false, format!("{own}::{}", item(kind).1)),
        };
        let is_numeric = [Type::NUMERIC, Type::NUMERIC_ARRAY].contains(kind);
        Self { name: name.into(), item, is_array, is_numeric, expression }
    }

    /// For a `numeric` column, an aggregate that names the type which rounds none of its integers.
    pub fn exact_type(&self) -> String {
        let any = |condition: &str| {
            let own = quoted(&self.name);
            format!("bool_or((SELECT bool_or({condition}) FROM unnest(ARRAY[{own}]) v))")
        };
        let is_finite = "v::text NOT IN ('NaN', 'Infinity', '-Infinity')";
        let is_large =
            any(&format!("abs(v) > {MAX_EXACT_INTEGER} AND v = trunc(v) AND {is_finite}"));
        let is_no_int8 =
            any(&format!("v <> trunc(v) OR v NOT BETWEEN {} AND {}", i64::MIN, i64::MAX));
        format!(
            "CASE WHEN {is_large} IS NOT TRUE THEN 'float8' WHEN {is_no_int8} THEN 'text' ELSE 'int8' END"
        )
    }

    /// Reads it as the type that `exact_type` named.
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

    /// About its bytes. For long values, the server knows this without reading them.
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
        field.shape.iter_mut().for_each(|shape| shape.extend(self.is_array.then_some(None)));
        field.nullable = has_nulls;
        field
    }

    /// `cell` lies in `whole`.
    fn value(&self, cell: Option<&[u8]>, whole: &Bytes) -> Result<Value, Fault> {
        let (Some(mut rest), true) = (cell, self.is_array) else {
            return self.item.value(cell, whole);
        };
        let mut word = || Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?) as usize);
        let axes = word().ok_or_else(garbled)?;
        let _ = word();
        let _ = word();
        let shape = (0..axes)
            .map(|_| (word(), word()).0)
            .collect::<Option<Vec<_>>>()
            .ok_or_else(garbled)?;
        let shape = if axes == 0 { vec![0] } else { shape };
        let items: Vec<_> = cells(rest).collect();
        match (self.item, items.iter().copied().collect::<Option<Vec<&[u8]>>>()) {
            (Item::Number(dtype), Some(all)) => numbers(dtype, &shape, &all.concat()),
            (item, _) => Ok(Value::List(
                items.into_iter().map(|cell| item.value(cell, whole)).collect::<Result<_, _>>()?,
            )),
        }
    }
}

fn garbled() -> Fault {
    Fault::fatal("the server sent a row that cannot be read")
}

/// The connection asks for UTF-8, to which the server converts its own encoding.
pub fn text(cell: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(cell).map_err(|_| {
        Fault::bad_data(
            "the server sent text that is not UTF-8; select it as bytea, or use convert_from",
        )
    })
}

fn numbers(dtype: DType, shape: &[usize], big_endian: &[u8]) -> Result<Value, Fault> {
    let mut buffer = Buffer::copy_of(
        Some(big_endian)
            .filter(|all| all.len() == feedline_core::byte_len(dtype, shape))
            .ok_or_else(garbled)?,
    )?;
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

/// The cells that lie end to end in `bytes`, each after its length. `None` is a null.
pub fn cells(mut bytes: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    std::iter::from_fn(move || match i32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?) {
        ..0 => Some(None),
        len => bytes.split_off(..len as usize).map(Some),
    })
}

/// The value of the first cell of `bytes`, which lie in `whole`.
pub fn first_value(column: &Column, bytes: &[u8], whole: &Bytes) -> Result<Value, Fault> {
    column
        .value(cells(bytes).next().ok_or_else(garbled)?, whole)
        .map_err(|fault| fault.about(&format!("its {:?}", column.name)))
}

/// Where each cell of `bytes` starts.
pub fn cell_starts(bytes: &[u8]) -> impl Iterator<Item = usize> {
    cells(bytes).scan(0, |next, cell| {
        Some(std::mem::replace(next, *next + 4 + cell.map_or(0, <[u8]>::len)))
    })
}

pub fn select_list(columns: &[Column]) -> String {
    columns.iter().map(|column| &*column.expression).collect::<Vec<_>>().join(", ")
}
