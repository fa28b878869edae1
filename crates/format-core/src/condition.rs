//! The `where=` condition: a conjunction of comparisons between fields and constants.

use std::cmp::Ordering;
use std::str::FromStr;

use feedline_core::{DType, Error, Kind, Result, Schema};

use crate::scalar::Scalar;

/// Such as `year >= 2020 and country in ('fr', 'de')`.
#[derive(Clone, Debug, Default)]
pub struct Condition(pub Vec<Comparison>);

/// True if comparing the field with any of `constants` yields one of `orders`.
#[derive(Clone, Debug)]
pub struct Comparison {
    pub field: String,
    orders: &'static [Ordering],
    /// Sorted in ascending order.
    constants: Vec<Scalar>,
}

const OPERATORS: [(&str, &[Ordering]); 7] = {
    use Ordering::{Equal, Greater, Less};
    [
        ("==", &[Equal]),
        ("!=", &[Less, Greater]),
        ("<=", &[Less, Equal]),
        (">=", &[Greater, Equal]),
        ("=", &[Equal]),
        ("<", &[Less]),
        (">", &[Greater]),
    ]
};

impl Comparison {
    /// A missing value never matches.
    pub fn matches(&self, value: &Scalar) -> bool {
        if let Some(choices) = self.choices() {
            return choices.binary_search(value).is_ok();
        }
        self.constants.iter().any(|constant| {
            constant.rank() == value.rank() && self.orders.contains(&value.cmp(constant))
        })
    }

    /// Whether any value from `min` to `max` could match.
    pub fn may_match_within(&self, min: &Scalar, max: &Scalar) -> bool {
        self.constants.iter().any(|constant| {
            self.orders.iter().any(|order| (min.cmp(constant)..=max.cmp(constant)).contains(order))
        })
    }

    /// The matching values, for `==` and `in`.
    pub fn choices(&self) -> Option<&[Scalar]> {
        (self.orders == [Ordering::Equal]).then_some(&self.constants)
    }
}

impl Condition {
    /// The distinct fields that are compared.
    pub fn fields(&self) -> Vec<String> {
        let mut fields: Vec<_> = self.0.iter().map(|each| each.field.clone()).collect();
        fields.sort();
        fields.dedup();
        fields
    }

    /// Rounds each constant to its field's type, so that a float32 0.1 equals 0.1. Rejects a
    /// comparison whose types could never match.
    pub fn fitted(mut self, schema: &Schema) -> Result<Self> {
        for Comparison { field, constants, .. } in &mut self.0 {
            let at = schema.clone().require(field).map_err(|error| error.about("where"))?;
            let column = &schema.fields[at];
            let fits = |constant: &Scalar| match (column.kind, column.shape.as_deref()) {
                (Kind::Text | Kind::Bytes, _) => matches!(constant, Scalar::Text(_)),
                (Kind::Array, Some([])) => !matches!(constant, Scalar::Text(_)),
                (kind, _) => kind == Kind::Object,
            };
            if let Some(misfit) = constants.iter().find(|constant| !fits(constant)) {
                let kind = column.type_name();
                let misfit = misfit.to_json();
                let advice = match (column.kind, column.shape.as_deref()) {
                    (Kind::Text, _) => "; quote it as the data spells it, with any leading zeros",
                    (_, Some([])) => "; a date or a time is its number of days or units since 1970",
                    _ => "",
                };
                return Err(Error::Argument(format!(
                    "where: {field:?} is {kind}, and cannot be compared with {misfit}{advice}"
                )));
            }
            let round: fn(f64) -> f64 = match column.dtype {
                Some(DType::F32) => |float| (float as f32).into(),
                Some(DType::F16) => |float| half::f16::from_f64(float).into(),
                _ => continue,
            };
            for constant in constants {
                if let Scalar::Float(float) = *constant {
                    *constant = Scalar::float(round(float));
                }
            }
        }
        Ok(self)
    }
}

/// Parses the escape sequence after a backslash, as Python's `repr` writes it.
fn escaped(chars: &mut std::str::Chars<'_>) -> Option<char> {
    let digits = match chars.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        other => return "\\'\"`".contains(other).then_some(other),
    };
    char::from_u32(u32::from_str_radix(&chars.take(digits).collect::<String>(), 16).ok()?)
}

/// The unparsed input. Each method consumes its token from the front.
struct Parser<'a>(&'a str);

impl Parser<'_> {
    fn take(&mut self, token: &str) -> bool {
        let rest = self.0.trim_start();
        let found = rest.get(..token.len()).is_some_and(|start| start.eq_ignore_ascii_case(token));
        self.0 = if found { &rest[token.len()..] } else { rest };
        found
    }

    fn word(&mut self) -> Option<String> {
        let rest = self.0.trim_start();
        let ends = |ch: char| ch.is_whitespace() || "=!<>(),[]'\"`".contains(ch);
        let (word, after) = rest.split_at(rest.find(ends).unwrap_or(rest.len()));
        self.0 = after;
        (!word.is_empty()).then(|| word.into())
    }

    fn quoted(&mut self, quotes: &[&str]) -> Option<String> {
        let quote = quotes.iter().find(|quote| self.take(quote))?;
        let mut text = String::new();
        let mut chars = self.0.chars();
        loop {
            match chars.next()? {
                '\\' => text.push(escaped(&mut chars)?),
                ch if quote.starts_with(ch) => break,
                ch => text.push(ch),
            }
        }
        self.0 = chars.as_str();
        Some(text)
    }

    fn constant(&mut self) -> Option<Scalar> {
        if self.0.trim_start().starts_with(['\'', '"']) {
            return self.quoted(&["'", "\""]).map(Scalar::Text);
        }
        Scalar::parse_number(&self.word()?).filter(|number| *number != Scalar::Null)
    }

    fn comparison(&mut self) -> Option<Comparison> {
        let field = self.quoted(&["`"]).or_else(|| self.word())?;
        if let Some((_, orders)) = OPERATORS.iter().find(|(sign, _)| self.take(sign)) {
            return Some(Comparison { field, orders, constants: vec![self.constant()?] });
        }
        if !self.take("in") {
            return None;
        }
        let close = [("(", ")"), ("[", "]")].iter().find(|(open, _)| self.take(open))?.1;
        let mut constants = Vec::new();
        while !self.take(close) {
            constants.push(self.constant()?);
            if !self.take(",") && !self.0.starts_with(close) {
                return None;
            }
        }
        constants.sort();
        Some(Comparison { field, orders: &[Ordering::Equal], constants })
    }
}

impl FromStr for Condition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut rest = Parser(text);
        let mut comparisons = Vec::new();
        while let Some(comparison) = rest.comparison() {
            comparisons.push(comparison);
            match rest.word() {
                None if rest.0.is_empty() => return Ok(Self(comparisons)),
                Some(word) if word.eq_ignore_ascii_case("and") => {}
                _ => break,
            }
        }
        Err(Error::Argument(format!(
            "where: {text:?} is not understood; write comparisons of a field with a number or a \
             quoted string, joined by and, such as \"year >= 2020 and country in ('fr', 'de')\""
        )))
    }
}
