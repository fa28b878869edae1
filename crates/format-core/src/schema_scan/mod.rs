//! What the records of a shard hold, and the one schema that fits all shards.

pub mod promotion;

use std::collections::{HashMap, HashSet};

use feedline_core::{DType, Error, Field, Kind, Result, Schema};
use serde::{Deserialize, Serialize};

use self::promotion::common_type;

/// What is true of all values of a column so far.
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
    /// A type, by its name, that has no Python form here.
    Unsupported(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub guess: Guess,
    /// The records that name it, and whether any has a null there.
    pub present: u64,
    pub has_nulls: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SchemaScan {
    /// The records that could be understood.
    pub records: u64,
    pub columns: Vec<Column>,
    /// Whether integers may turn into floats, as in formats that do not tell them apart.
    pub widens: bool,
    /// Whether the reader converts this shard's numbers to the type that all shards have in common.
    #[serde(skip)]
    pub promotes: bool,
    /// Where the next name is likeliest to be.
    #[serde(skip)]
    next: usize,
    /// Where each name is, once one was not there.
    #[serde(skip)]
    places: HashMap<String, usize>,
    /// The memory that new columns have taken since it was last asked for.
    #[serde(skip)]
    growth: usize,
}

/// The most names that the records of a dataset may have among them.
pub const MAX_COLUMNS: usize = 100_000;
/// The column that holds each record's key, in formats that have keys.
pub const KEY_FIELD: &str = "__key__";

impl Guess {
    pub fn scalar(dtype: DType) -> Self {
        Guess::Numbers(dtype, Vec::new())
    }

    /// Bytes, which count as an image if they start like one.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        let marks: [&[u8]; 5] = [b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF8", b"II*\0", b"MM\0*"];
        let is_webp = bytes.starts_with(b"RIFF") && bytes.get(8..12) == Some(b"WEBP");
        if is_webp || marks.iter().any(|mark| bytes.starts_with(mark)) {
            Guess::Image
        } else {
            Guess::Bytes
        }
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

    /// The same for columns of two shards whose readers convert numbers.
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

    fn field(&self, name: &str) -> Field {
        let mut field = Field::new(name, Kind::Object);
        field.kind = match self {
            Guess::Numbers(dtype, shape) => {
                (field.dtype, field.shape) = (Some(*dtype), Some(shape.clone()));
                Field::array_kind(*dtype, shape)
            }
            Guess::Text => Kind::Text,
            Guess::Bytes => Kind::Bytes,
            Guess::Image => Kind::EncodedImage,
            _ => Kind::Object,
        };
        field
    }

    fn in_words(&self) -> String {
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

    /// The survey of a table, in which each of `rows` has every column.
    pub fn of_table(rows: u64, columns: impl Iterator<Item = (String, Guess, bool)>) -> Self {
        let columns = columns.map(|(name, guess, has_nulls)| Column {
            name,
            guess,
            present: rows,
            has_nulls,
        });
        Self { records: rows, columns: columns.collect(), ..Self::default() }
    }

    /// It keeps one column more than the limit, for `settle` to refuse.
    fn column(&mut self, name: &str) -> Option<&mut Column> {
        let count = self.columns.len();
        let likely = if self.next < count { self.next } else { 0 };
        let at = if self.columns.get(likely).is_some_and(|column| column.name == name) {
            likely
        } else {
            let unplaced = self.columns.iter().enumerate().skip(self.places.len());
            self.places.extend(unplaced.map(|(at, column)| (column.name.clone(), at)));
            self.places.get(name).copied().unwrap_or(count)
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

    /// Takes in one value of a record. `Nothing` stands for a null.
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

/// A shard's place, its survey, and its columns by name.
type Surveyed<'a> = (&'a str, &'a SchemaScan, HashMap<&'a str, &'a Column>);

/// The schema of the `wanted` columns, or of all, over `surveys` of shards with their places.
pub fn settle(
    surveys: &[(String, &SchemaScan)],
    wanted: Option<&[String]>,
    notes: &mut Vec<String>,
) -> Result<Schema> {
    // A shard without records says nothing, unless all are so.
    let any_records = surveys.iter().any(|(_, survey)| survey.records > 0);
    let surveys: Vec<Surveyed<'_>> = (surveys.iter())
        .filter(|(_, survey)| survey.records > 0 || !any_records)
        .map(|(place, survey)| {
            let named = survey.columns.iter().rev().map(|column| (&*column.name, column));
            (&**place, *survey, named.collect())
        })
        .collect();
    let mut all = SchemaScan::default();
    for (place, survey, _) in &surveys {
        for column in &survey.columns {
            all.column(&column.name);
        }
        if all.columns.len() > MAX_COLUMNS {
            return Err(Error::Source(format!(
                "{place}: the data has more than the limit of {MAX_COLUMNS} columns"
            )));
        }
    }
    check_related(&surveys)?;
    let names: Vec<String> = all.columns.into_iter().map(|column| column.name).collect();
    let known: HashSet<&String> = names.iter().collect();
    if let Some(unknown) = wanted.into_iter().flatten().find(|name| !known.contains(name)) {
        let some = &names[..names.len().min(50)];
        return Err(Error::Argument(format!(
            "there is no column {unknown:?}; the columns are {some:?}"
        )));
    }
    let fields = wanted.unwrap_or(&names).iter().map(|name| settle_column(&surveys, name, notes));
    Ok(Schema::new(fields.collect::<Result<_>>()?))
}

/// Refuses a shard that has no column in common with the first, directly or through a third shard.
fn check_related(surveys: &[Surveyed<'_>]) -> Result<()> {
    fn names<'a>(shard: &Surveyed<'a>) -> impl Iterator<Item = &'a str> + use<'a> {
        shard.1.columns.iter().map(|column| &*column.name).filter(|&name| name != KEY_FIELD)
    }
    let Some(first) = surveys.iter().find(|shard| names(shard).next().is_some()) else {
        return Ok(());
    };
    let mut related: HashSet<&str> = names(first).collect();
    for shard in surveys {
        if names(shard).any(|name| related.contains(name)) {
            related.extend(names(shard));
        }
    }
    let is_unrelated = |shard: &&Surveyed<'_>| {
        names(shard).all(|name| !related.contains(name))
            && names(shard).any(|name| shard.2[name].present >= shard.1.records)
    };
    let Some(other) = surveys.iter().find(is_unrelated) else { return Ok(()) };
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

fn settle_column(surveys: &[Surveyed<'_>], name: &str, notes: &mut Vec<String>) -> Result<Field> {
    let mut guess = Guess::Nothing;
    let mut since = "";
    let mut has_nulls = false;
    let mut is_optional = false;
    for &(place, survey, ref columns) in surveys {
        let Some(column) = columns.get(name) else {
            is_optional = true;
            continue;
        };
        if let Guess::Unsupported(kind) = &column.guess {
            return Err(Error::Source(format!(
                "{place}: the column {name:?} is {kind}, which cannot be read; leave it out with columns=[...]"
            )));
        }
        let merged = match survey.promotes {
            true => guess.promoted(&column.guess),
            false => guess.merged(&column.guess, survey.widens),
        };
        let both = [&guess, &column.guess];
        // JSON values, and numbers that no one type holds, keep their types as within a shard.
        let is_allowed = survey.widens
            || both.contains(&&Guess::Mixed)
            || both.iter().all(|own| matches!(own, Guess::Numbers(..)));
        if merged == Guess::Mixed && !is_allowed {
            let [earlier, own] = both.map(Guess::in_words);
            return Err(schemas_differ(format!(
                "{name:?} is {earlier} in {since}, but {own} in {place}"
            )));
        }
        since = if guess == Guess::Nothing { place } else { since };
        is_optional |= column.present < survey.records;
        has_nulls |= column.has_nulls;
        guess = merged;
    }
    notes.extend(is_optional.then(|| format!("some records lack {name:?}, and have None there")));
    notes.extend(
        (guess == Guess::Mixed)
            .then(|| format!("{name:?} has values of several types, which are given as they are")),
    );
    let mut field = guess.field(name);
    field.nullable = has_nulls || is_optional;
    Ok(field)
}

pub fn schemas_differ(how: String) -> Error {
    Error::BadData(format!(
        "the shards' schemas differ: {how}; leave it out with columns=[...], or open them apart"
    ))
}
