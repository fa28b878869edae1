//! Recognises by name the fields of a manifest that hold the times of a segment.

use feedline_core::{DType, Field, Kind, Schema};

/// Name prefixes that refer to the sample's own audio.
const SUBJECTS: [&str; 11] =
    ["", "audio", "clip", "chunk", "segment", "seg", "utterance", "utt", "time", "timestamp", "t"];
/// Name prefixes that refer to the text.
const TEXT_SUBJECTS: [&str; 5] = ["answer", "char", "token", "span", "text"];
const ROLES: [(&str, Role); 11] = [
    ("offset", Role::Start),
    ("start", Role::Start),
    ("begin", Role::Start),
    ("onset", Role::Start),
    ("tmin", Role::Start),
    ("end", Role::End),
    ("stop", Role::End),
    ("tmax", Role::End),
    ("duration", Role::Duration),
    ("dur", Role::Duration),
    ("length", Role::Length),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Start,
    End,
    Duration,
    /// A duration, unless another field is named as one.
    Length,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Unstated,
    Seconds,
    Milliseconds,
    Samples,
    /// Ambiguous: video frames, spectrogram frames or samples.
    Frames,
}

/// The parts of a field name such as `offset`, `end_time` or `segmentStartMs`.
pub struct TimeFieldName {
    /// Empty if it is the sample's own audio.
    pub subject: String,
    role: Role,
    pub unit: Unit,
    word: &'static str,
}

impl TimeFieldName {
    pub fn of(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase().replace(['_', '-', ' ', '(', ')'], "");
        ROLES.iter().find_map(|&(word, role)| {
            let (subject, rest) = name.rsplit_once(word)?;
            let unit = match rest.strip_prefix("time").unwrap_or(rest) {
                "" | "stamp" => Unit::Unstated,
                "s" | "sec" | "secs" | "second" | "seconds" => Unit::Seconds,
                "ms" | "msec" | "millis" | "milliseconds" => Unit::Milliseconds,
                "sample" | "samples" => Unit::Samples,
                "frame" | "frames" => Unit::Frames,
                _ => return None,
            };
            let subject = if SUBJECTS.contains(&subject) { "" } else { subject };
            Some(Self { subject: subject.into(), role, unit, word })
        })
    }
}

fn is_number(field: &Field) -> bool {
    field.shape.as_ref().is_some_and(Vec::is_empty) && field.dtype != Some(DType::Bool)
}

/// The positions of the fields whose names have this `subject` and `role`.
pub fn fields_with(schema: &Schema, subject: &str, role: Role) -> Vec<usize> {
    let meaning = |field: &Field| {
        let may_be_time = is_number(field) || matches!(field.kind, Kind::Text | Kind::Object);
        TimeFieldName::of(&field.name).filter(|meaning| may_be_time && meaning.subject == subject)
    };
    let meanings: Vec<_> = schema.fields.iter().map(meaning).collect();
    // Sound events last from their onset to their offset.
    let has_onset = meanings.iter().flatten().any(|meaning| meaning.word == "onset");
    let role_of = |meaning: &TimeFieldName| match meaning.word {
        "offset" if has_onset => Role::End,
        _ => meaning.role,
    };
    (0..meanings.len()).filter(|&at| meanings[at].as_ref().map(role_of) == Some(role)).collect()
}

/// A start and an end or duration with another subject, such as `speech_start`.
pub fn other_times(schema: &Schema) -> Option<[usize; 2]> {
    schema.fields.iter().filter(|field| is_number(field)).find_map(|field| {
        let subject = TimeFieldName::of(&field.name)?.subject;
        let first = |role| fields_with(schema, &subject, role).first().copied();
        let pair = [first(Role::Start)?, first(Role::End).or_else(|| first(Role::Duration))?];
        Some(pair).filter(|_| !TEXT_SUBJECTS.contains(&&*subject))
    })
}
