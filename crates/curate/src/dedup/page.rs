//! A page that shows some clusters side by side. It has no script, and loads nothing.

use std::cmp::Reverse;

use feedline_core::{Array, Kind, Result, Value};
use feedline_dataset::Dataset;
use feedline_ops::Resize;
use feedline_report::html;
use maud::{Markup, html};

use super::clusters::Duplicate;
use super::field::is_image;
use super::method::{Comparer, resized};
use super::{DedupMethod, DedupReport, Numbering, levels};
use crate::samples::probed_schema;

const CLUSTERS: usize = 20;
const MEMBERS: usize = 5;
const MAX_CHARS: usize = 1500;
const THUMBNAIL: u32 = 160;
pub const TITLE: &str = "Duplicates";

fn picture(pixels: &Array) -> Option<Markup> {
    html::image(pixels.shape()[1], pixels.shape()[0], &levels::of(pixels))
}

fn describe(value: &Value) -> String {
    match value {
        Value::Text(text) => text.chars().take(MAX_CHARS + 1).collect(),
        Value::Bytes(bytes) => match str::from_utf8(bytes) {
            Ok(text) => text.chars().take(MAX_CHARS + 1).collect(),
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
    fn content(&self, number: u32) -> Result<Markup> {
        let (dataset, index) = self.thumbnails.as_ref().unwrap_or(self.numbering).sample(number);
        let sample = self.comparer.sample(dataset, index)?;
        let mut fields = sample.iter().filter(|(name, _)| self.comparer.is_compared(name));
        if self.thumbnails.is_some() {
            return Ok(fields
                .find_map(|(_, value)| picture(value.as_array()?))
                .unwrap_or_default());
        }
        let lines = fields.map(|(name, value)| match self.comparer.settings.field {
            Some(_) => describe(value),
            None => format!("{name}: {}\n", describe(value)),
        });
        let text: String = lines.collect();
        let end = text.char_indices().nth(MAX_CHARS).map_or(text.len(), |(at, _)| at);
        Ok(html! { pre { (&text[..end]) @if end < text.len() { "…" } } })
    }

    fn figure(&self, number: u32, class: &str, role: &str) -> Result<Markup> {
        let (dataset, index) = self.numbering.sample(number);
        // Exact copies of a file that cannot be decoded are still worth showing.
        let content = self.content(number).unwrap_or_else(|error| html! { pre { (error) } });
        let key = dataset.key(index)?;
        Ok(html! { figure class=(class) { figcaption { b { (role) } br; (key) } (content) } })
    }

    fn cluster(&self, cluster: &[Duplicate]) -> Result<Markup> {
        let role = if self.numbering.other.is_some() { "in the other dataset" } else { "kept" };
        let mut members = cluster.to_vec();
        members.sort_by(|a, b| a.similarity.total_cmp(&b.similarity));
        Ok(html! {
            section {
                (self.figure(cluster[0].kept, "kept", role)?)
                @for Duplicate { number, similarity, .. } in members.iter().take(MEMBERS) {
                    (self.figure(*number, "dropped", &format!("dropped, similarity {similarity:.2}"))?)
                }
                @if cluster.len() > MEMBERS { p { "and " (cluster.len() - MEMBERS) " more" } }
            }
        })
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
    let name = comparer.settings.field.as_ref();
    let field = name.and_then(|name| Some(&schema.fields[schema.position(name)?]));
    let by_image = comparer.settings.method == DedupMethod::Image;
    let pictured = field.filter(|field| is_image(field) || by_image && field.kind == Kind::Bytes);
    let small = |dataset: Option<&Dataset>| {
        let resize = Resize::new(THUMBNAIL).max_size(2 * THUMBNAIL);
        dataset
            .zip(pictured)
            .and_then(|(dataset, field)| resized(dataset, &field.name, resize).ok())
    };
    let source = small(Some(numbering.source));
    let other = small(numbering.other);
    let thumbnails = source.as_ref().filter(|_| other.is_some() == numbering.other.is_some());
    let thumbnails = thumbnails.map(|source| Numbering { source, other: other.as_ref() });
    let page = Page { comparer, numbering, thumbnails };
    let clusters = || duplicates.chunk_by(|a, b| a.kept == b.kept);
    let least = |cluster: &[Duplicate]| cluster.iter().map(|own| own.similarity.to_bits()).min();
    let largest = first_by(clusters(), |cluster| Reverse(cluster.len()));
    let is_new =
        |cluster: &&[Duplicate]| largest.iter().all(|shown| shown[0].kept != cluster[0].kept);
    let loosest = first_by(clusters().filter(is_new), least);
    let location = numbering.source.sources().next().map_or("", |source| &source.location);
    let groups = [("The largest clusters", largest), ("The least similar of the others", loosest)];
    let body = html! {
        h1 { "Duplicates in " (location) }
        p { (report.summary()) "." }
        @for (title, shown) in groups {
            @if !shown.is_empty() { h2 { (title) } }
            @for cluster in shown { (page.cluster(cluster)?) }
        }
    };
    Ok(html::styled_page(TITLE, include_str!("page.css"), body))
}
