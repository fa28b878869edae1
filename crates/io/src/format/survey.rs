//! What the records of a shard hold, and the one schema that fits all shards.

use std::collections::{HashMap, HashSet};

use feedline_core::{DType, Error, Field, Kind, Result, Schema};
use serde::{Deserialize, Serialize};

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
pub struct Survey {
    /// The records that could be understood.
    pub records: u64,
    pub columns: Vec<Column>,
    /// Whether integers may turn into floats, as in formats that do not tell them apart.
    pub widens: bool,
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
pub const MOST_COLUMNS: usize = 100_000;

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

impl Survey {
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
        if at == count && count <= MOST_COLUMNS {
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
type Surveyed<'a> = (&'a str, &'a Survey, HashMap<&'a str, &'a Column>);

/// The schema of the `wanted` columns, or of all, over `surveys` of shards with their places.
pub fn settle(
    surveys: &[(String, &Survey)],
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
    let mut all = Survey::default();
    for (place, survey, _) in &surveys {
        for column in &survey.columns {
            all.column(&column.name);
        }
        if all.columns.len() > MOST_COLUMNS {
            return Err(Error::Source(format!(
                "{place}: the data has more than the limit of {MOST_COLUMNS} columns"
            )));
        }
    }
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

fn settle_column(surveys: &[Surveyed<'_>], name: &str, notes: &mut Vec<String>) -> Result<Field> {
    let (mut guess, mut since, mut nullable) = (Guess::Nothing, "", false);
    let (mut always_in, mut never_in, mut is_optional) = (None, None, false);
    for &(place, survey, ref columns) in surveys {
        let Some(column) = columns.get(name) else {
            (never_in, nullable) = (never_in.or(Some(place)), true);
            continue;
        };
        if let Guess::Unsupported(kind) = &column.guess {
            return Err(Error::Source(format!(
                "{place}: the column {name:?} is {kind}, which cannot be read; leave it out with columns=[...]"
            )));
        }
        let merged = guess.merged(&column.guess, survey.widens);
        if merged == Guess::Mixed && ![&guess, &column.guess].contains(&&Guess::Mixed) {
            let (earlier, own) = (guess.in_words(), column.guess.in_words());
            return Err(schemas_differ(format!(
                "{name:?} is {earlier} in {since}, but {own} in {place}"
            )));
        }
        since = if guess == Guess::Nothing { place } else { since };
        always_in = always_in.or((column.present >= survey.records).then_some(place));
        is_optional |= column.present < survey.records;
        (guess, nullable) = (merged, nullable || column.has_nulls || is_optional);
    }
    if let Some((has, lacks)) = always_in.zip(never_in).filter(|_| !is_optional) {
        return Err(schemas_differ(format!(
            "every record of {has} has {name:?}, but none of {lacks}"
        )));
    }
    notes.extend(is_optional.then(|| format!("some records lack {name:?}, and have None there")));
    notes.extend(
        (guess == Guess::Mixed)
            .then(|| format!("{name:?} has values of several types, which are given as they are")),
    );
    let mut field = guess.field(name);
    field.nullable = nullable;
    Ok(field)
}

pub fn schemas_differ(how: String) -> Error {
    Error::BadData(format!(
        "the shards' schemas differ: {how}; leave it out with columns=[...], or open them apart"
    ))
}
