//! Inferring a column's type from all of its cells, and parsing them.

use std::borrow::Cow;

use feedline_core::{DType, Fault, Field, Kind, Value};
use feedline_format_core::json::MAX_EXACT_INTEGER;
use serde::{Deserialize, Serialize};

const NULLS: [&str; 9] = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N"];
/// Thousands separators, in addition to whichever of point and comma is not the decimal one.
const THOUSANDS_SEPARATORS: [char; 4] = ['\'', '\u{2019}', '\u{a0}', '\u{202f}'];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Bool,
    Integer,
    Float,
    Text,
}

/// Parses the cells of one column of one file.
#[derive(Clone, Copy)]
pub struct CellParser {
    pub kind: Type,
    pub decimal_comma: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Number {
    Integer(i64),
    /// An integer beyond int64, rounded.
    Oversized(f64),
    Float(f64),
}

/// Statistics of a column's cells. Pairs are for a decimal point, and for a decimal comma.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ColumnStats {
    pub nulls: u64,
    flags: u64,
    /// The cells that are not null, and those that are numbers.
    values: u64,
    numbers: [u64; 2],
    has_floats: [bool; 2],
    has_comma: bool,
    /// Whether any would lose leading zeros or digits as a number.
    has_identifiers: bool,
    /// The line and text of the first number with a separator, and of the first non-number.
    doubtful: Option<(u64, String)>,
    stray: Option<(u64, String)>,
    /// The line and text of the first integer that float64 may round.
    pub large_integer: Option<(u64, String)>,
}

pub fn is_null(cell: &str) -> bool {
    NULLS.contains(&cell.trim())
}

pub fn is_number(cell: &str) -> bool {
    cell.contains(|letter: char| letter.is_ascii_digit())
        && [false, true].iter().any(|&comma| number(cell.trim(), comma).is_some())
}

fn flag(cell: &str) -> Option<bool> {
    let is_true = cell.eq_ignore_ascii_case("true");
    (is_true || cell.eq_ignore_ascii_case("false")).then_some(is_true)
}

fn number(cell: &str, decimal_comma: bool) -> Option<Number> {
    let decimal = if decimal_comma { ',' } else { '.' };
    let other = if decimal_comma { '.' } else { ',' };
    let mut plain = Cow::Borrowed(cell);
    if cell.len() > 400 {
        return None;
    }
    if !cell.is_ascii() || cell.contains([other, ',', '\'']) {
        let signed = cell.replace('\u{2212}', "-");
        let parts = signed.split_once(decimal);
        let whole = parts.map_or(&*signed, |(whole, _)| whole);
        let groups: Vec<&str> = whole
            .split(|letter| letter == other || THOUSANDS_SEPARATORS.contains(&letter))
            .collect();
        let first = groups[0].trim_start_matches(['-', '+']);
        let is_group =
            |group: &&str| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit());
        let leads_groups = (1..=3).contains(&first.len()) && !first.starts_with('0');
        if groups.len() > 1 && !(leads_groups && groups[1..].iter().all(is_group)) {
            return None;
        }
        plain = groups.concat().into();
        if let Some((_, fraction)) = parts {
            plain.to_mut().extend([".", fraction]);
        }
    }
    if let Ok(integer) = plain.parse() {
        return Some(Number::Integer(integer));
    }
    let float = plain.parse().ok()?;
    let is_integer = plain.trim_start_matches(['-', '+']).bytes().all(|byte| byte.is_ascii_digit());
    Some(if is_integer { Number::Oversized(float) } else { Number::Float(float) })
}

fn is_identifier(cell: &str) -> bool {
    let digits = cell.trim_start_matches(['-', '+']).as_bytes();
    let is_telephone =
        cell.starts_with('+') && digits.len() > 6 && digits.iter().all(u8::is_ascii_digit);
    is_telephone || matches!(digits, [b'0', b'0'..=b'9', ..])
}

/// Whether a file has decimal commas, if any of its `columns` shows that.
pub fn has_decimal_comma(columns: &[ColumnStats], delimiter: u8) -> Option<bool> {
    let shows = |comma: bool| {
        columns.iter().any(|cells| {
            cells.all_numbers(comma) && !cells.all_numbers(!comma) && (cells.has_comma || !comma)
        })
    };
    match (shows(false), shows(true) && delimiter != b',') {
        (true, false) => Some(false),
        (false, true) => Some(true),
        _ => None,
    }
}

impl ColumnStats {
    pub fn see(&mut self, cell: &str, line: u64) {
        let cell = cell.trim();
        if NULLS.contains(&cell) {
            self.nulls += 1;
            return;
        }
        self.values += 1;
        self.flags += u64::from(flag(cell).is_some());
        let with_point = number(cell, false);
        let with_comma = if cell.contains([',', '.']) { number(cell, true) } else { with_point };
        let sample = || Some((line, cell.chars().take(40).collect()));
        for (at, reading) in [with_point, with_comma].into_iter().enumerate() {
            self.numbers[at] += u64::from(reading.is_some());
            match reading {
                Some(Number::Float(_)) => self.has_floats[at] = true,
                Some(Number::Oversized(_)) => self.has_identifiers = true,
                Some(Number::Integer(integer)) if integer.unsigned_abs() > MAX_EXACT_INTEGER => {
                    self.large_integer = self.large_integer.take().or_else(sample);
                }
                _ => {}
            }
        }
        if with_point.or(with_comma).is_none() {
            self.stray = self.stray.take().or_else(sample);
        } else if cell.contains([',', '.']) {
            self.has_comma |= cell.contains(',');
            self.doubtful = self.doubtful.take().or_else(sample);
        }
        self.has_identifiers |= is_identifier(cell);
    }

    pub fn has_values(&self) -> bool {
        self.values > 0
    }

    /// The first text in a column that is mostly numbers.
    pub fn stray_text(&self) -> Option<&(u64, String)> {
        self.stray.as_ref().filter(|_| {
            !self.has_identifiers && 2 * self.numbers[0].max(self.numbers[1]) > self.values
        })
    }

    fn all_numbers(&self, decimal_comma: bool) -> bool {
        self.has_values()
            && self.numbers[usize::from(decimal_comma)] == self.values
            && !self.has_identifiers
    }

    /// `comma` is whether the file has decimal commas, if that `is_given` or other columns show it.
    pub fn parser(
        &self,
        delimiter: u8,
        comma: Option<bool>,
        is_given: bool,
        forced: Option<Type>,
    ) -> Result<CellParser, String> {
        let decimal_comma = comma.unwrap_or(self.numbers[1] > self.numbers[0]);
        let as_type = |kind| Ok(CellParser { kind, decimal_comma });
        let decimal_comma = match (self.all_numbers(false), self.all_numbers(true), &self.doubtful)
        {
            _ if forced == Some(Type::Text) => return as_type(Type::Text),
            _ if self.has_values() && self.flags == self.values => return as_type(Type::Bool),
            (false, false, _) => return as_type(Type::Text),
            (.., None) => false,
            _ if is_given && !self.all_numbers(decimal_comma) => return as_type(Type::Text),
            (true, false, _) => false,
            (true, true, _) if comma.is_some() => decimal_comma,
            (true, true, _) if !self.has_comma && delimiter != b';' => false,
            (false, true, _) if comma == Some(true) || self.has_comma && delimiter != b',' => true,
            (false, true, _) if comma.is_some() || !self.has_comma => return as_type(Type::Text),
            (.., Some((line, cell))) => {
                return Err(format!(
                    "line {line} has {cell:?}, and nothing shows whether decimals follow a point or a \
                     comma; pass decimal=\".\" or decimal=\",\", or give it the type \"text\" in types="
                ));
            }
        };
        let has_floats = self.has_floats[usize::from(decimal_comma)];
        Ok(CellParser { kind: if has_floats { Type::Float } else { Type::Integer }, decimal_comma })
    }
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "bool" => Some(Type::Bool),
            "int" | "int64" => Some(Type::Integer),
            "float" | "float64" => Some(Type::Float),
            "str" | "text" => Some(Type::Text),
            _ => None,
        }
    }

    /// The type that can represent all of `types`.
    pub fn common(types: impl Iterator<Item = Type>) -> Type {
        let both = |a, b| match (a, b) {
            _ if a == b => a,
            (Type::Integer | Type::Float, Type::Integer | Type::Float) => Type::Float,
            _ => Type::Text,
        };
        types.reduce(both).unwrap_or(Type::Text)
    }

    pub fn field(self, name: &str, has_nulls: bool) -> Field {
        let mut field = match self {
            Type::Bool => Field::array(name, DType::Bool, &[]),
            Type::Integer => Field::array(name, DType::I64, &[]),
            Type::Float => Field::array(name, DType::F64, &[]),
            Type::Text => return Field::new(name, Kind::Text),
        };
        field.nullable = has_nulls;
        field
    }
}

impl CellParser {
    pub fn value(self, cell: &str) -> Result<Value, Fault> {
        let trimmed = cell.trim();
        let value = match self.kind {
            Type::Text => return Ok(Value::Text(cell.into())),
            _ if NULLS.contains(&trimmed) => return Ok(Value::Null),
            Type::Bool => flag(trimmed)
                .or(["0", "1"].iter().position(|&digit| digit == trimmed).map(|at| at == 1))
                .map(Value::flag),
            kind => match (number(trimmed, self.decimal_comma), kind) {
                (Some(Number::Integer(integer)), Type::Integer) => Some(Value::scalar(integer)),
                (Some(Number::Integer(integer)), _) => Some(Value::scalar(integer as f64)),
                (Some(Number::Float(float) | Number::Oversized(float)), Type::Float) => {
                    Some(Value::scalar(float))
                }
                _ => None,
            },
        };
        let Some(value) = value else {
            let start: String = trimmed.chars().take(40).collect();
            let type_name = self.kind.field("", false).type_name();
            return Err(Fault::bad_data(format!("{start:?} is not {type_name}")));
        };
        Ok(value?)
    }
}
