//! Matches a path against one glob, and captures the text of its wildcards.

use feedline_core::{Error, Result};
use feedline_store::expand;
use regex::Regex;

use crate::extensions;

const MAX_EXTENSION: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Literal,
    /// A run of `*`, `?` and `[a-z]` that has a `*`.
    Star,
    /// Such a run without a `*`.
    Chars,
    /// `**/`
    Folders,
    /// `{a,b}` or `{00..99}`
    Choice,
}

pub struct Token {
    pub kind: Kind,
    pub text: String,
    regex: String,
    /// Whether it comes after the last dot of the file's name.
    pub is_in_extension: bool,
    /// Whether its text is a part of a sample's key.
    pub is_key: bool,
}

pub struct Glob {
    pub text: String,
    pub tokens: Vec<Token>,
    regex: Regex,
}

/// The text that a glob's wildcards matched.
pub struct Match<'a> {
    /// The parts of the key, without the file's extension.
    pub parts: Vec<&'a str>,
    /// The same with the extension, where a wildcard covers it.
    pub whole_parts: Vec<&'a str>,
    /// The number of bytes matched by wildcards. Fewer means a more specific glob.
    pub wildcard_bytes: usize,
}

/// Strips trailing media and array extensions, such as the `.jpg` in the stem of `a.jpg.txt`.
fn without_inner_extensions(mut path: &str) -> &str {
    while let extension = extensions::of(path)
        && (extensions::media_of(extension).is_some()
            || extensions::is_among(extension, &["nii", "npy"]))
    {
        path = &path[..path.len() - extension.len() - 1];
    }
    path
}

fn stem(path: &str) -> &str {
    let extension = extensions::of(path).as_bytes();
    let is_extension = extension.len() <= MAX_EXTENSION
        && extension.iter().all(u8::is_ascii_alphanumeric)
        && extension.iter().any(u8::is_ascii_alphabetic);
    match is_extension {
        true => without_inner_extensions(&path[..path.len() - extension.len() - 1]),
        false => path,
    }
}

/// The length and the regular expression of the `[...]` that `text` starts with.
fn char_class(text: &str) -> Option<(usize, String)> {
    let inner = text.strip_prefix('[')?;
    let (negation, inner) = inner.strip_prefix('!').map_or(("", inner), |inner| ("^/", inner));
    // The first character may be a `]`.
    let (end, _) = inner.char_indices().skip(1).find(|&(_, ch)| ch == ']')?;
    let chars = regex::escape(&inner[..end]).replace(r"\-", "-");
    Some((text.len() - inner.len() + end + 1, format!("[{negation}{chars}]")))
}

/// The length and the regular expression of the `{...}` that `text` starts with.
fn choice(text: &str) -> Result<Option<(usize, String)>> {
    let Some(end) = text.find('}').filter(|_| text.starts_with('{')) else { return Ok(None) };
    let braces = &text[..=end];
    if braces.contains(['*', '?']) {
        return Err(Error::Argument(format!(
            "patterns: {braces} has a wildcard within braces; write it as in *.{{jpg,png}}"
        )));
    }
    let mut choices = Vec::new();
    expand(braces, &mut choices)?;
    let choices: Vec<_> = choices.iter().map(|it| regex::escape(&it.to_string_lossy())).collect();
    Ok(Some((braces.len(), choices.join("|"))))
}

fn parse(glob: &str) -> Result<Vec<Token>> {
    let mut tokens = Vec::<Token>::new();
    let mut rest = glob;
    while let Some(ch) = rest.chars().next() {
        let done = &glob[..glob.len() - rest.len()];
        let starts_name = done.is_empty() || done.ends_with('/');
        let (kind, len, regex) = match ch {
            // `**.png` stands for `**/*.png`.
            '*' if starts_name && rest.starts_with("**") => {
                (Kind::Folders, if rest.starts_with("**/") { 3 } else { 1 }, "(?:[^/]+/)*".into())
            }
            '*' => (Kind::Star, 1, "[^/]*".into()),
            '?' => (Kind::Chars, 1, "[^/]".into()),
            // `[*]` is an escaped `*`.
            '[' if let [_, c @ (b'*' | b'?' | b'[' | b']' | b'{'), b']', ..] = rest.as_bytes() => {
                (Kind::Literal, 3, format!(r"\{}", char::from(*c)))
            }
            _ if let Some((len, regex)) = char_class(rest) => (Kind::Chars, len, regex),
            _ if let Some((len, regex)) = choice(rest)? => (Kind::Choice, len, regex),
            _ => (Kind::Literal, ch.len_utf8(), regex::escape(&ch.to_string())),
        };
        let text = &rest[..len];
        rest = &rest[len..];
        let is_run = |kind| matches!(kind, Kind::Star | Kind::Chars);
        match tokens.last_mut() {
            Some(last) if is_run(last.kind) && is_run(kind) => {
                last.kind = if last.kind == Kind::Star { Kind::Star } else { kind };
                last.text += text;
                last.regex += &regex;
            }
            _ => {
                let text = text.into();
                tokens.push(Token { kind, text, regex, is_in_extension: false, is_key: false });
            }
        }
    }
    let name = tokens.iter().rposition(|token| token.text.contains('/')).map_or(0, |at| at + 1);
    if let Some(dot) = tokens[name..].iter().rposition(|token| token.text == ".") {
        tokens[name + dot..].iter_mut().for_each(|token| token.is_in_extension = true);
    }
    Ok(tokens)
}

impl Glob {
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim_start_matches("./");
        let tokens = parse(text)?;
        let group = |token: &Token| match token.kind {
            Kind::Literal => token.regex.clone(),
            _ => format!("({})", token.regex),
        };
        let regex = Regex::new(&format!("^{}$", tokens.iter().map(group).collect::<String>()));
        let regex = regex.map_err(|_| {
            Error::Argument(format!("patterns: {text:?} is not a valid glob, or is too long"))
        })?;
        Ok(Self { text: text.into(), tokens, regex })
    }

    /// The folder that contains all matches, with its slash, and their maximum depth below it.
    pub fn fixed_folder(&self) -> (&str, usize) {
        let wildcard = self.text.find(['*', '?', '[', '{']).unwrap_or(self.text.len());
        let end = self.text[..wildcard].rfind('/').map_or(0, |slash| slash + 1);
        let (folder, rest) = self.text.split_at(end);
        (folder, if rest.contains("**") { usize::MAX } else { rest.matches('/').count() })
    }

    pub fn matches<'a>(&self, path: &'a str) -> Option<Match<'a>> {
        let captures = self.regex.captures(path)?;
        let stem_end = stem(path).len();
        let mut found = Match { parts: Vec::new(), whole_parts: Vec::new(), wildcard_bytes: 0 };
        let wildcards = self.tokens.iter().filter(|token| token.kind != Kind::Literal);
        for (token, capture) in wildcards.zip(captures.iter().skip(1).flatten()) {
            if token.kind != Kind::Choice {
                found.wildcard_bytes += capture.len();
            }
            if !token.is_key {
                continue;
            }
            let part = &path[capture.start().min(stem_end)..capture.end().min(stem_end)];
            found.parts.push(without_inner_extensions(part.trim_end_matches('/')));
            if token.kind != Kind::Folders || !capture.is_empty() {
                found.whole_parts.push(capture.as_str().trim_end_matches('/'));
            }
        }
        Some(found)
    }

    /// The glob with its wildcards replaced by the `parts` of a [`Match`].
    pub fn filled(&self, parts: &[&str]) -> String {
        let mut parts = parts.iter();
        let fill = |token: &Token| {
            let part = if token.is_key && !token.is_in_extension { parts.next() } else { None };
            match part {
                Some(part) if token.kind == Kind::Folders && !part.is_empty() => format!("{part}/"),
                Some(part) => (*part).to_owned(),
                None => token.text.clone(),
            }
        };
        self.tokens.iter().map(fill).collect()
    }
}
