//! `feedline check`: reading and decoding every sample, and listing the bad and the odd.

use std::fmt;

use serde::Serialize;

use super::data::Arguments;
use super::progress::counting;
use crate::cli::{Outcome, write_each};
use crate::ops::{ColorMode, DecodeAudio, DecodeImage, ReadFile};
use crate::{Array, Column, Dataset, Error, Kind, Result, Sample, Step, Value};

/// Kinds of image: the name, the first bytes, and the extensions.
const IMAGES: [(&str, &[u8], &[&str]); 4] = [
    ("JPEG", b"\xff\xd8\xff", &["jpg", "jpeg", "jpe", "jfif"]),
    ("PNG", b"\x89PNG\r\n", &["png"]),
    ("GIF", b"GIF8", &["gif"]),
    ("WebP", b"RIFF", &["webp"]),
];

const AUDIO_NAMES: [&str; 5] = ["audio", "wav", "flac", "mp3", "ogg"];

#[derive(Default, Serialize)]
pub struct Report {
    samples: u64,
    /// The samples that a loader would raise on, or replace.
    bad: Vec<Finding>,
    /// Those that it would deliver, but that may surprise the code which gets them.
    odd: Vec<Finding>,
    notes: Vec<String>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Finding {
    index: u64,
    key: String,
    location: String,
    reason: String,
}

enum Defect {
    Bad(String),
    Odd(String),
}

pub fn run(arguments: Arguments) -> Result<Report> {
    let dataset = match arguments.open(true) {
        Err(Error::BadData(problem)) => {
            return Ok(Report { problems: vec![problem], ..Report::default() });
        }
        opened => opened?,
    };
    let has_frames = dataset.schema().fields.iter().any(|field| field.kind == Kind::Frames);
    let dataset = if has_frames { dataset.map([ReadFile::new().into()])? } else { dataset };
    let check = |index| match dataset.sample(index, 0, 0) {
        Ok(sample) => find_defect(&dataset, index, &sample),
        Err(Error::Sample(error)) if error.bad_data => Ok(Some(Defect::Bad(error.reason))),
        Err(error) => Err(error),
    };
    let found =
        counting("checking", dataset.len(), |progress| dataset.scanner().scan(progress, check));
    let mut report = Report { samples: dataset.len(), ..Report::default() };
    for (index, defect) in found? {
        let (list, reason) = match defect {
            Defect::Bad(reason) => (&mut report.bad, reason),
            Defect::Odd(reason) => (&mut report.odd, reason),
        };
        let key = dataset.key(index)?;
        list.push(Finding { index, key, location: dataset.samples().location(index), reason });
    }
    for source in dataset.sources() {
        report.notes.extend_from_slice(&source.notes);
        if source.format == "video_folder" {
            report.notes.push("video files are not decoded, so damage in them goes unseen".into());
        }
        report.problems.extend_from_slice(&source.problems);
    }
    Ok(report)
}

fn find_defect(dataset: &Dataset, index: u64, sample: &Sample) -> Result<Option<Defect>> {
    let mut oddities = Vec::new();
    for (field, (name, value)) in dataset.schema().fields.iter().zip(sample.iter()) {
        let oddity = match value {
            Value::Bytes(bytes)
                if field.kind == Kind::EncodedImage
                    || IMAGES[..3].iter().any(|(_, magic, _)| bytes.starts_with(magic)) =>
            {
                if let Some(defect) = undecodable_image(name, bytes)? {
                    return Ok(Some(defect));
                }
                misnamed(bytes, name).or(misnamed(bytes, &dataset.key(index)?))
            }
            Value::Bytes(bytes)
                if AUDIO_NAMES.iter().any(|own| name.rsplit('.').next() == Some(own))
                    || bytes.starts_with(b"fLaC")
                    || bytes.get(8..12) == Some(b"WAVE") =>
            {
                match undecodable(name, bytes, DecodeAudio::new().into())? {
                    None => None,
                    defect => return Ok(defect),
                }
            }
            Value::List(frames) if field.kind == Kind::Frames => {
                for (number, frame) in frames.iter().enumerate() {
                    if let Value::Bytes(bytes) = frame
                        && let bad @ Some(_) = undecodable_image(&format!("frame {number}"), bytes)?
                    {
                        return Ok(bad);
                    }
                }
                None
            }
            Value::Null => Some("has no value".into()),
            Value::Text(text) if text.trim().is_empty() => Some("is empty".into()),
            Value::Bytes(bytes) if bytes.is_empty() => Some("is empty".into()),
            Value::Array(array) if !is_finite(array) => Some("has NaN or infinity".into()),
            _ => None,
        };
        oddities.extend(oddity.map(|oddity| format!("{name:?} {oddity}")));
    }
    Ok((!oddities.is_empty()).then(|| Defect::Odd(oddities.join("; "))))
}

/// An image that only one mode takes, such as one of many bands, is valid.
fn undecodable_image(name: &str, file: &[u8]) -> Result<Option<Defect>> {
    match undecodable(name, file, DecodeImage::new().into())? {
        None => Ok(None),
        Some(_) => undecodable(name, file, DecodeImage::new().mode(ColorMode::Unchanged).into()),
    }
}

fn undecodable(name: &str, file: &[u8], decode: Step) -> Result<Option<Defect>> {
    let alone = crate::from_arrays([("file", Column::Bytes(vec![file.to_vec()]))])?;
    match alone.map([decode])?.sample(0, 0, 0) {
        Err(Error::Sample(error)) => {
            Ok(Some(Defect::Bad(format!("{name:?} cannot be decoded: {}", error.reason))))
        }
        decoded => decoded.map(|_| None),
    }
}

fn misnamed(bytes: &[u8], name: &str) -> Option<String> {
    let extension = name.rsplit('.').next()?.to_ascii_lowercase();
    let named = IMAGES.iter().find(|(.., extensions)| extensions.contains(&&*extension))?.0;
    let real = IMAGES.iter().find(|(_, magic, _)| bytes.starts_with(magic));
    let real = real.map_or("another format", |kind| kind.0);
    (real != named).then(|| format!("is named as {named}, but is {real}"))
}

fn is_finite(array: &Array) -> bool {
    let dtype = array.dtype();
    let mut elements = array.bytes().chunks_exact(dtype.size());
    match array.as_slice::<f64>() {
        Some(numbers) => numbers.iter().all(|number| number.is_finite()),
        None => !dtype.is_float() || elements.all(|bytes| dtype.read_f32(bytes).is_finite()),
    }
}

impl Outcome for Report {
    fn has_problems(&self) -> bool {
        !self.bad.is_empty() || !self.problems.is_empty()
    }

    fn write(&self, f: &mut dyn fmt::Write) -> fmt::Result {
        for (title, findings) in [("odd", &self.odd), ("bad", &self.bad)] {
            findings.iter().try_for_each(|found| {
                writeln!(f, "{title:9}{}: {}", found.location, found.reason)
            })?;
        }
        write_each(f, "note     ", &self.notes)?;
        write_each(f, "problem  ", &self.problems)?;
        let [bad, odd] = [&self.bad, &self.odd].map(Vec::len);
        writeln!(f, "{} samples were read: {bad} bad, {odd} odd", self.samples)
    }
}
