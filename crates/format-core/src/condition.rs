//! `where`: comparisons of fields with constants, all of which must hold.

use std::cmp::Ordering;
use std::str::FromStr;

use feedline_core::{DType, Error, Kind, Result, Schema};

use crate::scalar::Scalar;

/// Such as `year >= 2020 and country in ('fr', 'de')`.
#[derive(Clone, Debug, Default)]
pub struct Condition(pub Vec<Comparison>);

/// It holds if the field stands in one of `orders` to any of `constants`.
#[derive(Clone, Debug)]
pub struct Comparison {
    pub field: String,
    orders: &'static [Ordering],
    /// In rising order.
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
    /// It never holds for a missing value.
    pub fn matches(&self, value: &Scalar) -> bool {
        if let Some(choices) = self.choices() {
            return choices.binary_search(value).is_ok();
        }
        self.constants.iter().any(|constant| {
            constant.rank() == value.rank() && self.orders.contains(&value.cmp(constant))
        })
    }

    /// Whether it could hold for any value from `min` to `max`.
    pub fn may_match_within(&self, min: &Scalar, max: &Scalar) -> bool {
        self.constants.iter().any(|constant| {
            self.orders.iter().any(|order| (min.cmp(constant)..=max.cmp(constant)).contains(order))
        })
    }

    /// The values for which it holds, if it names them.
    pub fn choices(&self) -> Option<&[Scalar]> {
        (self.orders == [Ordering::Equal]).then_some(&self.constants)
    }
}

impl Condition {
    /// The fields that it names, each once.
    pub fn fields(&self) -> Vec<String> {
        let mut fields: Vec<_> = self.0.iter().map(|each| each.field.clone()).collect();
        fields.sort();
        fields.dedup();
        fields
    }

    /// Rounds each constant to its field's type, so that a float32 0.1 equals 0.1. It refuses a
    /// comparison that could never hold because of its types.
    pub fn fitted(mut self, schema: &Schema) -> Result<Self> {
        for Comparison { field, constants, .. } in &mut self.0 {
            let at = schema.clone().require(field).map_err(|error| error.about("where"))?;
            let own = &schema.fields[at];
            let fits = |constant: &Scalar| match (own.kind, own.shape.as_deref()) {
                (Kind::Text | Kind::Bytes, _) => matches!(constant, Scalar::Text(_)),
                (Kind::Array, Some([])) => !matches!(constant, Scalar::Text(_)),
                (kind, _) => kind == Kind::Object,
            };
            if let Some(misfit) = constants.iter().find(|constant| !fits(constant)) {
                let kind = own.type_name();
                let misfit = misfit.to_json();
                let advice = match (own.kind, own.shape.as_deref()) {
                    (Kind::Text, _) => "; quote it as the data spells it, with any leading zeros",
                    (_, Some([])) => "; a date or a time is its number of days or units since 1970",
                    _ => "",
                };
                return Err(Error::Argument(format!(
                    "where: {field:?} is {kind}, and cannot be compared with {misfit}{advice}"
                )));
            }
            for constant in constants.iter_mut() {
                *constant = match (&*constant, own.dtype) {
                    (&Scalar::Float(float), Some(DType::F32)) => {
                        Scalar::float((float as f32).into())
                    }
                    (&Scalar::Float(float), Some(DType::F16)) => {
                        Scalar::float(half::f16::from_f64(float).into())
                    }
                    _ => continue,
                };
            }
        }
        Ok(self)
    }
}

/// The letter that follows a backslash, as Python's `repr` writes it.
fn escaped(letters: &mut std::str::Chars<'_>) -> Option<char> {
    let digits = match letters.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        other => return "\\'\"`".contains(other).then_some(other),
    };
    char::from_u32(u32::from_str_radix(&letters.take(digits).collect::<String>(), 16).ok()?)
}

/// What is left to read. Each method takes its part off the front.
struct Rest<'a>(&'a str);

impl Rest<'_> {
    fn take(&mut self, token: &str) -> bool {
        let rest = self.0.trim_start();
        let found = rest.get(..token.len()).is_some_and(|start| start.eq_ignore_ascii_case(token));
        self.0 = if found { &rest[token.len()..] } else { rest };
        found
    }

    fn word(&mut self) -> Option<String> {
        let rest = self.0.trim_start();
        let ends = |letter: char| letter.is_whitespace() || "=!<>(),[]'\"`".contains(letter);
        let (word, after) = rest.split_at(rest.find(ends).unwrap_or(rest.len()));
        self.0 = after;
        (!word.is_empty()).then(|| word.into())
    }

    fn quoted(&mut self, quotes: &[&str]) -> Option<String> {
        let quote = quotes.iter().find(|quote| self.take(quote))?;
        let mut text = String::new();
        let mut letters = self.0.chars();
        loop {
            match letters.next()? {
                '\\' => text.push(escaped(&mut letters)?),
                letter if quote.starts_with(letter) => break,
                letter => text.push(letter),
            }
        }
        self.0 = letters.as_str();
        Some(text)
    }

    fn constant(&mut self) -> Option<Scalar> {
        if self.0.trim_start().starts_with(['\'', '"']) {
            return self.quoted(&["'", "\""]).map(Scalar::Text);
        }
        let word = self.word()?.to_ascii_lowercase();
        let integer = word.parse::<bool>().map(i128::from).or(word.parse());
        let number = integer.map(Scalar::Integer).or(word.parse().map(Scalar::float));
        number.ok().filter(|number| *number != Scalar::Null)
    }

    fn comparison(&mut self) -> Option<Comparison> {
        let field = self.quoted(&["`"]).or_else(|| self.word())?;
        if let Some((_, orders)) = OPERATORS.iter().find(|(sign, _)| self.take(sign)) {
            return Some(Comparison { field, orders, constants: vec![self.constant()?] });
        }
        self.take("in").then_some(())?;
        let close = [("(", ")"), ("[", "]")].iter().find(|(open, _)| self.take(open))?.1;
        let mut constants = Vec::new();
        while !self.take(close) {
            constants.push(self.constant()?);
            (self.take(",") || self.0.starts_with(close)).then_some(())?;
        }
        constants.sort();
        Some(Comparison { field, orders: &[Ordering::Equal], constants })
    }
}

impl FromStr for Condition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut rest = Rest(text);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conditions_are_read_as_people_write_them() {
        let holds = |text: &str, value: Scalar| {
            text.parse::<Condition>().unwrap().0.iter().all(|each| each.matches(&value))
        };
        assert!(holds("a>=2 AND a<2.5", Scalar::Integer(2)));
        assert!(holds("`a b` in ['x', \"it's\", 'o\\'k',]", Scalar::Text("o'k".into())));
        assert!(holds("a = True", Scalar::Integer(1)) && holds("a > -3", Scalar::Float(-2.5)));
        assert!(!holds("a != 1", Scalar::Null) && !holds("a < 'x'", Scalar::Integer(1)));
        for text in ["", "a", "a == b", "a > 1 or a < 0", "a > 1 and", "1 < a < 3", "a = 'x"] {
            assert!(text.parse::<Condition>().is_err(), "{text}");
        }
    }
}
