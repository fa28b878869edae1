//! What all of Feedline's pages share. They run no script, and load nothing.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use feedline_core::Result;

const STYLE: &str = include_str!("page.css");
/// How every page begins.
pub const START: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
"#;

/// `text` for use in an element or a quoted attribute.
pub fn escaped(text: &str) -> String {
    let mut safe = String::new();
    for letter in text.chars() {
        match letter {
            '&' | '<' | '>' | '"' | '\'' => safe += &format!("&#{};", u32::from(letter)),
            '\n' | '\t' => safe.push(letter),
            _ if letter.is_control() => safe.push('\u{fffd}'),
            _ => safe.push(letter),
        }
    }
    safe
}

/// An `img` of pixels with one to four channels.
pub fn image(width: usize, height: usize, pixels: &[u8]) -> Option<String> {
    use png::ColorType::{Grayscale, GrayscaleAlpha, Rgb, Rgba};
    let (mut file, channels) = (Vec::new(), pixels.len().checked_div(width * height)?);
    let mut encoder = png::Encoder::new(&mut file, width as u32, height as u32);
    encoder.set_color(*[Grayscale, GrayscaleAlpha, Rgb, Rgba].get(channels.checked_sub(1)?)?);
    encoder.write_header().and_then(|mut writer| writer.write_image_data(pixels)).ok()?;
    Some(format!("<img alt=\"\" src=\"data:image/png;base64,{}\">", BASE64_STANDARD.encode(file)))
}

/// A whole page around `body`, which is HTML.
pub fn page(title: &str, body: &str) -> String {
    format!(
        "{START}<title>{}</title>\n<style>\n{STYLE}</style>\n<main>\n{body}</main>\n",
        escaped(title)
    )
}

/// A card around `body`, which is HTML. `class` may be `wide`. Without a body there is none.
pub fn card(class: &str, title: &str, body: &str) -> String {
    if body.is_empty() {
        String::new()
    } else {
        format!("<section class=\"{class}\"><h2>{}</h2>\n{body}</section>\n", escaped(title))
    }
}

/// A table of text. Without rows there is none.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let row = |tag: &str, cells: &[String; N]| {
        format!(
            "<tr>{}</tr>\n",
            cells
                .iter()
                .map(|cell| format!("<{tag}>{}</{tag}>", escaped(cell)))
                .collect::<String>()
        )
    };
    let rows: String = rows.into_iter().map(|cells| row("td", &cells)).collect();
    if rows.is_empty() {
        rows
    } else {
        format!("<table>{}{rows}</table>\n", row("th", &titles.map(String::from)))
    }
}

/// Writes a page, whole or not at all.
pub fn save(path: &Path, page: &str) -> Result<()> {
    super::files::write("page", path, page)
}

/// Fails if `save` would.
pub fn check_path(path: &Path) -> Result<()> {
    super::files::check_writable("page", path)
}
