//! Infers each shard's column types from its records, and merges them into one schema.

pub mod promotion;

use std::collections::{HashMap, HashSet};

use feedline_core::{Array, DType, Error, Field, Kind, Result, Schema};
use serde::{Deserialize, Serialize};

use self::promotion::common_type;

/// The type inferred from a column's values so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Guess {
    #[default]
    Nothing,
    EmptyList,
    Numbers(DType, Vec<Option<usize>>),
    Text,
    Bytes,
    Image,
    /// Any number of byte strings.
    ByteList,
    /// Lists and dicts.
    Nested,
    /// Values of several types.
    Mixed,
    /// The name of a type that cannot be converted to a value.
    Unsupported(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub guess: Guess,
    /// The number of records that have this column.
    pub present: u64,
    pub has_nulls: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SchemaScan {
    /// The number of records that could be parsed.
    pub records: u64,
    pub columns: Vec<Column>,
    /// Whether integers may widen to floats, as in formats that do not distinguish them.
    pub widens: bool,
    /// Whether the reader converts this shard's numbers to the type that all shards have in common.
    #[serde(skip)]
    pub promotes: bool,
    /// The likely position of the next name, since records usually repeat their order.
    #[serde(skip)]
    next: usize,
    /// The position of each name. Filled only after a name was not at `next`.
    #[serde(skip)]
    positions: HashMap<String, usize>,
    /// The memory that new columns have taken since it was last asked for.
    #[serde(skip)]
    growth: usize,
}

/// The limit on distinct column names in a dataset.
pub const MAX_COLUMNS: usize = 100_000;
/// The column with each record's key, in formats that have keys.
pub const KEY_FIELD: &str = "__key__";

impl Guess {
    pub fn scalar(dtype: DType) -> Self {
        Guess::Numbers(dtype, Vec::new())
    }

    /// Numbers of exactly this shape.
    pub fn array(dtype: DType, shape: &[usize]) -> Self {
        Guess::Numbers(dtype, shape.iter().copied().map(Some).collect())
    }

    /// `Image` if `bytes` start with an image's magic bytes, otherwise `Bytes`.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        let magics: [&[u8]; 5] = [b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF8", b"II*\0", b"MM\0*"];
        let is_webp = bytes.starts_with(b"RIFF") && bytes.get(8..12) == Some(b"WEBP");
        let is_image = is_webp || magics.iter().any(|magic| bytes.starts_with(magic));
        if is_image { Guess::Image } else { Guess::Bytes }
    }

    fn merged(&self, other: &Guess, widens: bool) -> Guess {
        use DType::{F64, I64};
        use Guess::{ByteList, Bytes, EmptyList, Image, Nested, Nothing, Numbers};
        match (self, other) {
            (Nothing, known) | (known, Nothing) => known.clone(),
            (a, b) if a == b => a.clone(),
            (Bytes | Image, Bytes | Image) => Bytes,
            (Bytes | Image | ByteList, Bytes | Image | ByteList) => ByteList,
            (Numbers(dtype, shape), EmptyList) | (EmptyList, Numbers(dtype, shape))
                if !shape.is_empty() =>
            {
                Numbers(*dtype, [&[None], &shape[1..]].concat())
            }
            (Nested, EmptyList) | (EmptyList, Nested) => Nested,
            (Nested, Numbers(_, shape)) | (Numbers(_, shape), Nested)
                if shape.len() > usize::from(!widens) =>
            {
                Nested
            }
            (Numbers(a, ours), Numbers(b, theirs)) if ours.len() == theirs.len() => {
                let shape = ours.iter().zip(theirs).map(|(a, b)| a.filter(|_| a == b)).collect();
                match (*a, *b) {
                    (a, b) if a == b => Numbers(a, shape),
                    (I64, F64) | (F64, I64) if widens => Numbers(F64, shape),
                    _ => Guess::Mixed,
                }
            }
            _ => Guess::Mixed,
        }
    }

    /// Like `merged`, for two shards whose readers convert numbers to a common type.
    fn promoted(&self, other: &Guess) -> Guess {
        match (self, other) {
            (Guess::Numbers(a, ours), Guess::Numbers(b, theirs))
                if let Some(dtype) = common_type(*a, *b) =>
            {
                let theirs = Guess::Numbers(dtype, theirs.clone());
                Guess::Numbers(dtype, ours.clone()).merged(&theirs, false)
            }
            _ => self.merged(other, false),
        }
    }

    pub fn field(&self, name: &str) -> Field {
        match self {
            Guess::Numbers(dtype, shape) => {
                Field::ragged(name, Field::array_kind(*dtype, shape), *dtype, shape)
            }
            Guess::Text => Field::new(name, Kind::Text),
            Guess::Bytes => Field::new(name, Kind::Bytes),
            Guess::Image => Field::new(name, Kind::EncodedImage),
            _ => Field::new(name, Kind::Object),
        }
    }

    fn type_name(&self) -> String {
        match self {
            Guess::Nested | Guess::ByteList | Guess::EmptyList => "a list or a dict".into(),
            Guess::Unsupported(name) => name.clone(),
            other => other.field("").type_name(),
        }
    }
}

impl SchemaScan {
    pub fn widening() -> Self {
        Self { widens: true, ..Self::default() }
    }

    /// The scan of a table, in which each of `rows` has every column.
    pub fn of_table(rows: u64, columns: impl Iterator<Item = (String, Guess, bool)>) -> Self {
        let column = |(name, guess, has_nulls)| Column { name, guess, present: rows, has_nulls };
        Self { records: rows, columns: columns.map(column).collect(), ..Self::default() }
    }

    /// Finds or adds a column. One more than the limit is kept, so that `settle` can reject it.
    fn column(&mut self, name: &str) -> Option<&mut Column> {
        let count = self.columns.len();
        let likely = if self.next < count { self.next } else { 0 };
        let at = if self.columns.get(likely).is_some_and(|column| column.name == name) {
            likely
        } else {
            let unplaced = self.columns.iter().enumerate().skip(self.positions.len());
            self.positions.extend(unplaced.map(|(at, column)| (column.name.clone(), at)));
            self.positions.get(name).copied().unwrap_or(count)
        };
        if at == count && count <= MAX_COLUMNS {
            self.growth += size_of::<Column>() + 2 * name.len();
            self.columns.push(Column { name: name.into(), ..Column::default() });
        }
        self.next = at + 1;
        self.columns.get_mut(at)
    }

    /// The memory that new columns have taken since the last call.
    pub fn take_growth(&mut self) -> usize {
        std::mem::take(&mut self.growth)
    }

    /// Records one value of a record. `Nothing` means null.
    pub fn see(&mut self, name: &str, guess: &Guess) {
        let widens = self.widens;
        if let Some(column) = self.column(name) {
            column.present += 1;
            column.has_nulls |= *guess == Guess::Nothing;
            if column.guess != *guess {
                column.guess = column.guess.merged(guess, widens);
            }
        }
    }
}

/// Whether `array` has this type and shape. A dimension that varies is `None`.
pub fn has_layout(array: &Array, dtype: DType, shape: &[Option<usize>]) -> bool {
    let agree = |(known, len): (&Option<usize>, &usize)| known.is_none_or(|known| known == *len);
    array.dtype() == dtype
        && shape.len() == array.shape().len()
        && shape.iter().zip(array.shape()).all(agree)
}

/// A shard's location, its scan, and its columns by name.
type Scanned<'a> = (&'a str, &'a SchemaScan, HashMap<&'a str, &'a Column>);

/// Merges the shards' `scans`, each with its location, into a schema of the `wanted` columns or all.
pub fn settle(
    scans: &[(String, &SchemaScan)],
    wanted: Option<&[String]>,
    notes: &mut Vec<String>,
) -> Result<Schema> {
    // Empty shards are ignored, unless all are empty.
    let any_records = scans.iter().any(|(_, scan)| scan.records > 0);
    let scans: Vec<Scanned<'_>> = (scans.iter())
        .filter(|(_, scan)| scan.records > 0 || !any_records)
        .map(|(location, scan)| {
            let named = scan.columns.iter().rev().map(|column| (&*column.name, column));
            (&**location, *scan, named.collect())
        })
        .collect();
    let mut all = SchemaScan::default();
    for (location, scan, _) in &scans {
        for column in &scan.columns {
            all.column(&column.name);
        }
        if all.columns.len() > MAX_COLUMNS {
            return Err(Error::Source(format!(
                "{location}: the data has more than the limit of {MAX_COLUMNS} columns"
            )));
        }
    }
    check_related(&scans)?;
    let names: Vec<String> = all.columns.into_iter().map(|column| column.name).collect();
    let known: HashSet<&String> = names.iter().collect();
    if let Some(unknown) = wanted.into_iter().flatten().find(|name| !known.contains(name)) {
        let some = &names[..names.len().min(50)];
        return Err(Error::Argument(format!(
            "there is no column {unknown:?}; the columns are {some:?}"
        )));
    }
    let fields = wanted.unwrap_or(&names).iter().map(|name| merge_column(&scans, name, notes));
    Ok(Schema::new(fields.collect::<Result<_>>()?))
}

/// Rejects a shard that has no column in common with the first, directly or through a third shard.
fn check_related(scans: &[Scanned<'_>]) -> Result<()> {
    fn names<'a>(shard: &Scanned<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
        shard.1.columns.iter().map(|column| &*column.name).filter(|&name| name != KEY_FIELD)
    }
    let Some(first) = scans.iter().find(|shard| names(shard).next().is_some()) else {
        return Ok(());
    };
    let mut related: HashSet<&str> = names(first).collect();
    for shard in scans {
        if names(shard).any(|name| related.contains(name)) {
            related.extend(names(shard));
        }
    }
    let is_unrelated = |shard: &&Scanned<'_>| {
        names(shard).all(|name| !related.contains(name))
            && names(shard).any(|name| shard.2[name].present >= shard.1.records)
    };
    let Some(other) = scans.iter().find(is_unrelated) else { return Ok(()) };
    let some = |shard| names(shard).take(10).collect::<Vec<_>>();
    Err(Error::BadData(format!(
        "the shards' schemas differ: {} has {:?} and {} has {:?}, with no column in common; open \
         them separately, or pass header= if a CSV file has none",
        first.0,
        some(first),
        other.0,
        some(other)
    )))
}

fn merge_column(scans: &[Scanned<'_>], name: &str, notes: &mut Vec<String>) -> Result<Field> {
    let mut guess = Guess::Nothing;
    let mut since = "";
    let mut has_nulls = false;
    let mut is_optional = false;
    for &(location, scan, ref columns) in scans {
        let Some(column) = columns.get(name) else {
            is_optional = true;
            continue;
        };
        if let Guess::Unsupported(kind) = &column.guess {
            return Err(Error::Source(format!(
                "{location}: the column {name:?} is {kind}, which cannot be read; leave it out with columns=[...]"
            )));
        }
        let merged = match scan.promotes {
            true => guess.promoted(&column.guess),
            false => guess.merged(&column.guess, scan.widens),
        };
        let both = [&guess, &column.guess];
        // JSON values, and numbers with no common type, keep their types as they do within a shard.
        let is_allowed = scan.widens
            || both.contains(&&Guess::Mixed)
            || both.iter().all(|later| matches!(later, Guess::Numbers(..)));
        if merged == Guess::Mixed && !is_allowed {
            let [earlier, later] = both.map(Guess::type_name);
            return Err(schemas_differ(format!(
                "{name:?} is {earlier} in {since}, but {later} in {location}"
            )));
        }
        since = if guess == Guess::Nothing { location } else { since };
        is_optional |= column.present < scan.records;
        has_nulls |= column.has_nulls;
        guess = merged;
    }
    if is_optional {
        notes.push(format!("some records lack {name:?}, and have None there"));
    }
    if guess == Guess::Mixed {
        notes.push(format!("{name:?} has values of several types, which are given as they are"));
    }
    let mut field = guess.field(name);
    field.nullable = has_nulls || is_optional;
    Ok(field)
}

pub fn schemas_differ(how: String) -> Error {
    Error::BadData(format!(
        "the shards' schemas differ: {how}; leave it out with columns=[...], or open them apart"
    ))
}
