//! Which field is compared, and how. A wrong guess would drop good samples, so doubt is an error.

use std::collections::BTreeSet;

use feedline_core::{Error, Field, Kind, Result, Schema, ensure};
use feedline_dataset::Dataset;

use super::settings::Settings;
use super::{DedupMethod, DedupOptions};
use crate::samples::probed_schema;

/// The names that a table's main text goes by.
const TEXT_NAMES: [&str; 4] = ["text", "txt", "content", "document"];

pub fn is_image(field: &Field) -> bool {
    matches!(field.kind, Kind::EncodedImage | Kind::Image)
}

/// Whether a text beside it is likely to be only its caption.
fn is_heavy(field: &Field) -> bool {
    matches!(field.kind, Kind::EncodedImage | Kind::Bytes | Kind::Volume)
        || field.shape.as_ref().is_some_and(|shape| shape.len() > 1)
}

/// The field that is the sample, as opposed to its labels. `None` stands for all fields.
fn content(schema: &Schema, method: Option<DedupMethod>) -> Result<Option<&Field>> {
    let all = |wanted: fn(&Field) -> bool| {
        schema.fields.iter().filter(|field| wanted(field)).collect::<Vec<_>>()
    };
    let images = all(is_image);
    let heavy = all(is_heavy);
    let named = all(|field| field.kind == Kind::Text && TEXT_NAMES.contains(&&*field.name));
    let candidates = match method {
        _ if schema.fields.len() == 1 => all(|_| true),
        Some(DedupMethod::Image) if images.is_empty() => heavy,
        Some(DedupMethod::Image) => images,
        Some(DedupMethod::Text) if named.is_empty() => all(|field| field.kind == Kind::Text),
        Some(DedupMethod::Text) => named,
        _ if images.len() == 1 => images,
        _ if heavy.is_empty() && named.len() == 1 => named,
        None if !images.is_empty() || !named.is_empty() => Vec::new(),
        _ => return Ok(None),
    };
    match candidates[..] {
        [only] => Ok(Some(only)),
        _ => Err(Error::Argument(format!(
            "it is ambiguous which field of {schema} to compare; name it with field, or compare \
             all with the method exact"
        ))),
    }
}

pub fn choose(schema: &Schema, options: &DedupOptions) -> Result<(DedupMethod, Option<String>)> {
    let mut schema = schema.clone();
    let given = options.field.as_ref().map(|name| schema.require(name)).transpose()?;
    let field = given
        .map_or_else(|| content(&schema, options.method), |at| Ok(Some(&schema.fields[at])))?;
    let method = options.method.unwrap_or(match field {
        Some(field) if is_image(field) => DedupMethod::Image,
        Some(field) if field.kind == Kind::Text => DedupMethod::Text,
        _ => DedupMethod::Exact,
    });
    let is_text = |field: &Field| field.dtype.is_none() && field.kind != Kind::EncodedImage;
    ensure(method != DedupMethod::Text || field.is_some_and(is_text), || {
        format!("the field must be text, in {schema}")
    })?;
    Ok((method, field.map(|field| field.name.to_string())))
}

/// `other` with the compared `field` under the source's name for it. It is refused if nothing in it
/// could match.
pub fn align(source: &Dataset, other: &Dataset, settings: &Settings) -> Result<Dataset> {
    let method = settings.method;
    let field = settings.field.as_deref();
    let is_given = settings.is_field_given;
    let ours = probed_schema(source)?;
    let theirs = probed_schema(other)?;
    let mismatch = || {
        Error::Argument(format!(
            "against: the other dataset has {theirs}, which cannot match {ours}; name a field that \
             both have with field, or rename one"
        ))
    };
    let form = |field: &Field| (field.kind == Kind::Text, field.dtype.map(|dtype| dtype.name()));
    let Some(name) = field else {
        let forms = |schema: &Schema| {
            schema.fields.iter().map(|own| (own.name.clone(), form(own))).collect::<BTreeSet<_>>()
        };
        return (forms(&ours) == forms(&theirs) || theirs.open)
            .then(|| other.clone())
            .ok_or_else(mismatch);
    };
    let named = |schema: &Schema| schema.position(name).map(|at| schema.fields[at].clone());
    let guessed = || content(&theirs, Some(method)).ok().flatten().filter(|_| !is_given).cloned();
    match (named(&ours), named(&theirs).or_else(guessed)) {
        (Some(own), Some(twin)) if method == DedupMethod::Exact && form(&own) != form(&twin) => {
            Err(mismatch())
        }
        (_, Some(twin)) if *twin.name != *name => other.rename(&[(&twin.name, name)]),
        (_, None) if !theirs.open => Err(mismatch()),
        _ => Ok(other.clone()),
    }
}
