//! A page that shows some clusters side by side. It has no script, and loads nothing.

use std::cmp::Reverse;

use feedline_core::{Array, Kind, Result, Value};
use feedline_engine::Dataset;
use feedline_engine::html::{self, escaped};
use feedline_ops::Resize;

use super::clusters::Duplicate;
use super::field::is_image;
use super::method::{Comparer, resized};
use super::{DedupMethod, DedupReport, Numbering, levels};
use crate::samples::probed_schema;

const CLUSTERS: usize = 20;
const MEMBERS: usize = 5;
const LETTERS: usize = 1500;
const THUMBNAIL: u32 = 160;
pub const TITLE: &str = "<title>Duplicates</title>\n";
const STYLE: &str = r#"<style>
:root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { margin: 2em }
section { display: flex; gap: 1em; overflow-x: auto; padding: 1em 0; border-top: 1px solid #8886 }
figure { margin: 0; padding: .6em; flex: 0 1 auto; min-width: 12em; max-width: 32em; border: 1px solid #8886; border-radius: 6px }
figure.kept { border-color: #2a8 }
figcaption { margin-bottom: .5em; font-size: 13px; overflow-wrap: anywhere }
pre { margin: 0; max-height: 18em; overflow-y: auto; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 12px }
img { min-height: 96px; max-width: 100% }
</style>
"#;

fn picture(pixels: &Array) -> Option<String> {
    html::image(pixels.shape()[1], pixels.shape()[0], &levels::of(pixels))
}

fn in_words(value: &Value) -> String {
    match value {
        Value::Text(text) => text.chars().take(LETTERS + 1).collect(),
        Value::Bytes(bytes) => match str::from_utf8(bytes) {
            Ok(text) => text.chars().take(LETTERS + 1).collect(),
            Err(_) => format!("{} bytes", bytes.len()),
        },
        Value::Array(array) if !array.shape().is_empty() => format!("{array:?}"),
        other => feedline_io::packed::to_json_text(other),
    }
}

struct Page<'a> {
    comparer: &'a Comparer,
    numbering: &'a Numbering<'a>,
    /// The same samples as thumbnails, if they are images.
    thumbnails: Option<Numbering<'a>>,
}

impl Page<'_> {
    fn content(&self, number: u32) -> Result<String> {
        let (dataset, index) = self.thumbnails.as_ref().unwrap_or(self.numbering).sample(number);
        let sample = self.comparer.sample(dataset, index)?;
        let mut fields = sample.iter().filter(|(name, _)| self.comparer.is_compared(name));
        if self.thumbnails.is_some() {
            return Ok(fields
                .find_map(|(_, value)| picture(value.as_array()?))
                .unwrap_or_default());
        }
        let lines = fields.map(|(name, value)| match self.comparer.settings.field {
            Some(_) => in_words(value),
            None => format!("{name}: {}\n", in_words(value)),
        });
        let text: String = lines.collect();
        let end = text.char_indices().nth(LETTERS).map_or(text.len(), |(at, _)| at);
        Ok(format!(
            "<pre>{}{}</pre>",
            escaped(&text[..end]),
            if end < text.len() { "…" } else { "" }
        ))
    }

    fn figure(&self, number: u32, class: &str, role: &str) -> Result<String> {
        let (dataset, index) = self.numbering.sample(number);
        // Exact copies of a file that cannot be decoded are still worth showing.
        let content = self
            .content(number)
            .unwrap_or_else(|error| format!("<pre>{}</pre>", escaped(&error.to_string())));
        let key = escaped(&dataset.key(index)?);
        Ok(format!(
            "<figure class=\"{class}\"><figcaption><b>{role}</b><br>{key}</figcaption>{content}</figure>\n"
        ))
    }

    fn cluster(&self, cluster: &[Duplicate]) -> Result<String> {
        let role = if self.numbering.other.is_some() { "in the other dataset" } else { "kept" };
        let (mut html, mut members) =
            (self.figure(cluster[0].kept, "kept", role)?, cluster.to_vec());
        members.sort_by(|a, b| a.likeness.total_cmp(&b.likeness));
        for Duplicate { number, likeness, .. } in members.iter().take(MEMBERS) {
            html +=
                &self.figure(*number, "dropped", &format!("dropped, similarity {likeness:.2}"))?;
        }
        let more = (cluster.len() > MEMBERS)
            .then(|| format!("<p>and {} more</p>", cluster.len() - MEMBERS));
        Ok(format!("<section>\n{html}{}</section>\n", more.unwrap_or_default()))
    }
}

/// The first few of `clusters` in the order of `rank`.
fn first_by<'a, K: Ord>(
    clusters: impl Iterator<Item = &'a [Duplicate]>,
    rank: impl Fn(&[Duplicate]) -> K,
) -> Vec<&'a [Duplicate]> {
    let mut best = Vec::<(K, _)>::new();
    for cluster in clusters {
        let own = rank(cluster);
        best.insert(best.partition_point(|(other, _)| *other <= own), (own, cluster));
        best.truncate(CLUSTERS);
    }
    best.into_iter().map(|(_, cluster)| cluster).collect()
}

/// `duplicates` are in the order of the samples that are kept for them.
pub fn render(
    report: &DedupReport,
    comparer: &Comparer,
    numbering: &Numbering<'_>,
    duplicates: &[Duplicate],
) -> Result<String> {
    let schema = probed_schema(numbering.source)?;
    let field = comparer
        .settings
        .field
        .as_ref()
        .and_then(|name| Some(&schema.fields[schema.position(name)?]));
    let pictured = field.filter(|field| {
        is_image(field)
            || comparer.settings.method == DedupMethod::Image && field.kind == Kind::Bytes
    });
    let small = |dataset: Option<&Dataset>| {
        let resize = Resize::new(THUMBNAIL).max_size(2 * THUMBNAIL);
        dataset
            .zip(pictured)
            .and_then(|(dataset, field)| resized(dataset, &field.name, resize).ok())
    };
    let (source, other) = (small(Some(numbering.source)), small(numbering.other));
    let thumbnails = source.as_ref().filter(|_| other.is_some() == numbering.other.is_some());
    let page = Page {
        comparer,
        numbering,
        thumbnails: thumbnails.map(|source| Numbering { source, other: other.as_ref() }),
    };
    let clusters = || duplicates.chunk_by(|a, b| a.kept == b.kept);
    let least = |cluster: &[Duplicate]| cluster.iter().map(|own| own.likeness.to_bits()).min();
    let largest = first_by(clusters(), |cluster| Reverse(cluster.len()));
    let is_new =
        |cluster: &&[Duplicate]| largest.iter().all(|shown| shown[0].kept != cluster[0].kept);
    let loosest = first_by(clusters().filter(is_new), least);
    let place = escaped(numbering.source.sources().next().map_or("", |source| &source.location));
    let mut html = format!(
        "{}{TITLE}{STYLE}<h1>Duplicates in {place}</h1>\n<p>{}.</p>\n",
        html::START,
        escaped(&report.summary())
    );
    for (title, shown) in
        [("The largest clusters", largest), ("The least similar of the others", loosest)]
    {
        html.extend((!shown.is_empty()).then(|| format!("<h2>{title}</h2>\n")));
        html +=
            &shown.into_iter().map(|cluster| page.cluster(cluster)).collect::<Result<String>>()?;
    }
    Ok(html + "</html>\n")
}
