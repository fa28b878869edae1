//! Building blocks for Feedline's HTML pages, which run no scripts and load no resources.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use feedline_core::Result;
use maud::{Markup, PreEscaped, html};

use crate::files::{self, PAGE_START};

/// The text that starts every page with this `title`.
pub fn page_start(title: &str) -> String {
    html! { (PreEscaped(PAGE_START)) title { (title) } "\n" }.into_string()
}

/// A complete page with its own style sheet. Control characters are replaced.
pub fn styled_page(title: &str, style: &'static str, body: Markup) -> String {
    let page = html! { (PreEscaped(page_start(title))) style { (PreEscaped(style)) } (body) "\n" };
    page.0.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}")
}

/// A complete page in the report style: a header above a grid of cards.
pub fn page(title: &str, subtitle: &str, cards: Markup) -> String {
    let body = html! { main { header { b { "Feedline" } span { (subtitle) } } (cards) } };
    styled_page(title, include_str!("page.css"), body)
}

/// A titled card, which is omitted if there is no `body`. `class` is `wide` or empty.
pub fn card(class: &str, title: &str, body: Option<Markup>) -> Markup {
    html! {
        @if let Some(body) = body {
            section class=(class) { h2 { (title) } (body) }
        }
    }
}

/// A bulleted list.
pub fn list(items: impl IntoIterator<Item = String>) -> Markup {
    html! { ul { @for item in items { li { (item) } } } }
}

/// A table of text, or `None` if there are no rows.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Option<Markup> {
    let mut rows = rows.into_iter().peekable();
    rows.peek()?;
    Some(html! {
        table {
            tr { @for title in titles { th { (title) } } }
            @for row in rows {
                tr { @for cell in row { td { (cell) } } }
            }
        }
    })
}

/// An inline PNG of `pixels`, which have one to four channels.
pub fn image(width: usize, height: usize, pixels: &[u8]) -> Option<Markup> {
    use png::ColorType::{Grayscale, GrayscaleAlpha, Rgb, Rgba};
    let mut file = Vec::new();
    let channels = pixels.len().checked_div(width * height)?;
    let mut encoder = png::Encoder::new(&mut file, width as u32, height as u32);
    encoder.set_color(*[Grayscale, GrayscaleAlpha, Rgb, Rgba].get(channels.checked_sub(1)?)?);
    encoder.write_header().and_then(|mut writer| writer.write_image_data(pixels)).ok()?;
    Some(html! { img alt="" src={ "data:image/png;base64," (BASE64_STANDARD.encode(file)) }; })
}

/// Writes a page atomically.
pub fn save(path: &Path, page: &str) -> Result<()> {
    files::write("page", path, page)
}

/// Fails if [`save`] could not write to `path`.
pub fn check_path(path: &Path) -> Result<()> {
    files::check_writable("page", path)
}
