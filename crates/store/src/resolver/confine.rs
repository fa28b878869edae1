//! Deciding whether a path in the data points to a permitted location.
//!
//! Data is not trusted. A local path is judged by the file that it leads to, after `..` and symbolic
//! links. A URL is judged in the form in which it is requested. Prefixes match whole names only.

use std::io;
use std::path::{Component, Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use url::Url;

use crate::is_url;

/// Characters that a file name may contain, but that are special in a URL.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'#').add(b'?').add(b'\\');

/// A local path or a URL.
#[derive(Clone)]
pub enum Location {
    Local(PathBuf),
    Remote(RemotePath),
}

/// A URL in normal form, without its login.
#[derive(Clone)]
pub struct RemotePath {
    /// The scheme, and the host or the bucket.
    pub origin: String,
    /// The rest as it is requested, with any query.
    pub key: String,
    /// The folders and the file, decoded.
    names: Vec<String>,
}

/// A location that paths may point into.
#[derive(Clone)]
pub enum Prefix {
    /// The dataset's folder, excluding its hidden files such as `.ssh/id_rsa`.
    Dataset(Location),
    /// A folder or a file that the user has named.
    Named(Location),
    /// Any URL that starts with this, such as `https://`.
    Scheme(String),
}

fn canonical_scheme(scheme: &str) -> String {
    match &*scheme.to_ascii_lowercase() {
        "s3a" => "s3".into(),
        "gcs" => "gs".into(),
        "azure" => "az".into(),
        other => other.into(),
    }
}

/// Whether some web server would find a `..` in `path`. Many decode `%2F`, and some do so twice.
pub fn has_web_traversal(path: &str) -> bool {
    let mut text = path.replace(['\t', '\r', '\n'], "");
    for _ in 0..3 {
        text = percent_decode_str(&text).decode_utf8_lossy().into_owned();
    }
    text.split(['/', '\\']).any(|name| name.split(';').next() == Some(".."))
}

impl Location {
    /// Parses an absolute path or a URL. `None` if it is neither, or is ambiguous.
    pub fn parse(text: &str) -> Option<Self> {
        let local = |path: &str| path.starts_with('/').then(|| Self::Local(path.into()));
        let Some((scheme, rest)) = text.split_once("://").filter(|_| is_url(text.as_ref())) else {
            return local(text);
        };
        match &*canonical_scheme(scheme) {
            "file" => local(&percent_decode_str(rest).decode_utf8_lossy()),
            "http" | "https" => RemotePath::parse_web(text).map(Self::Remote),
            scheme => RemotePath::parse_bucket(scheme, rest).map(Self::Remote),
        }
    }

    /// The file at the `relative` path from this folder. It gets the folder's query.
    ///
    /// The path is a file name and not a URL, so it means the same in every store.
    pub fn join(&self, relative: &str) -> Option<Self> {
        let folder = match self {
            Self::Local(folder) => {
                let relative = relative.strip_prefix("./").unwrap_or(relative);
                return Some(Self::Local(folder.join(relative)));
            }
            Self::Remote(folder) => folder,
        };
        let query = folder.key.find('?').filter(|_| folder.is_web());
        let (path, query) = folder.key.split_at(query.unwrap_or(folder.key.len()));
        let relative = match folder.is_web() {
            true => utf8_percent_encode(relative, ESCAPED).to_string(),
            false => relative.to_owned(),
        };
        let slash = if path.is_empty() || path.ends_with('/') { "" } else { "/" };
        Self::parse(&format!("{}/{path}{slash}{relative}{query}", folder.origin))
    }

    /// The path or the URL, without a query or a final slash.
    pub fn plain_text(&self) -> String {
        let mut text = match self {
            Self::Local(path) => path.components().collect::<PathBuf>().to_string_lossy().into(),
            Self::Remote(remote) => remote.url(),
        };
        if matches!(self, Self::Remote(remote) if remote.is_web()) {
            text.truncate(text.find('?').unwrap_or(text.len()));
        }
        text.truncate(text.trim_end_matches('/').len());
        text
    }
}

impl RemotePath {
    fn parse_web(text: &str) -> Option<Self> {
        // Parsing resolves the plain forms of `..`.
        let url = Url::parse(text).ok().filter(|url| !has_web_traversal(url.path()))?;
        let names = url.path_segments()?.filter(|name| !name.is_empty());
        let names = names.map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned());
        let path = url.path().strip_prefix('/')?;
        let key = url.query().map_or_else(|| path.into(), |query| format!("{path}?{query}"));
        Some(Self { origin: url.origin().ascii_serialization(), key, names: names.collect() })
    }

    fn parse_bucket(scheme: &str, rest: &str) -> Option<Self> {
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let mut names = Vec::<String>::new();
        for name in key.split('/') {
            match name {
                "" | "." => {}
                ".." => names.truncate(names.len().checked_sub(1)?),
                name => names.push(name.into()),
            }
        }
        let origin = format!("{scheme}://{bucket}");
        (!bucket.is_empty()).then(|| Self { origin, key: names.join("/"), names })
    }

    pub fn is_web(&self) -> bool {
        self.origin.starts_with("http")
    }

    pub fn url(&self) -> String {
        format!("{}/{}", self.origin, self.key)
    }

    pub fn is_within(&self, prefixes: &[Prefix]) -> bool {
        let below = |folder: &RemotePath| {
            self.names.strip_prefix(&folder.names[..]).filter(|_| self.origin == folder.origin)
        };
        prefixes.iter().any(|prefix| match prefix {
            Prefix::Dataset(Location::Remote(folder)) => below(folder)
                .is_some_and(|names| !names.iter().any(|name| name.split('/').any(is_hidden))),
            Prefix::Named(Location::Remote(folder)) => below(folder).is_some(),
            Prefix::Scheme(scheme) => self.origin.starts_with(scheme),
            _ => false,
        })
    }
}

fn is_hidden(name: impl AsRef<std::ffi::OsStr>) -> bool {
    name.as_ref().as_encoded_bytes().starts_with(b".")
}

impl Prefix {
    /// An absolute path, a URL, or a bare scheme such as `https://`.
    pub fn parse(text: &str) -> Option<Self> {
        match text.strip_suffix("://").filter(|_| is_url(text.as_ref())).map(canonical_scheme) {
            Some(scheme) if scheme == "file" => Some(Self::any_local_file()),
            Some(scheme) => Some(Self::Scheme(format!("{scheme}://"))),
            None => Location::parse(text).map(Self::Named),
        }
    }

    pub fn any_local_file() -> Self {
        Self::Named(Location::Local("/".into()))
    }

    fn folder(&self) -> Option<&Path> {
        let (Self::Dataset(location) | Self::Named(location)) = self else { return None };
        if let Location::Local(folder) = location { Some(folder) } else { None }
    }

    /// The rest of `path`, if it is within this prefix, whose folder is `folder`.
    fn below<'a>(&self, folder: &Path, path: &'a Path) -> Option<&'a Path> {
        let is_permitted = |part: Component<'_>| match part {
            Component::Normal(name) => matches!(self, Self::Named(_)) || !is_hidden(name),
            _ => false,
        };
        path.strip_prefix(folder).ok().filter(|rest| rest.components().all(is_permitted))
    }

    /// Whether `path` is inside with no `..` or link on the way, as nearly all paths are.
    fn contains_directly(&self, path: &Path) -> bool {
        let Some(folder) = self.folder() else { return false };
        if matches!(self, Self::Named(_)) && folder == Path::new("/") {
            return true;
        }
        self.below(folder, path).is_some_and(|rest| {
            !path.ancestors().take(rest.components().count()).any(Path::is_symlink)
        })
    }

    /// Whether `target`, which has no `..` or link in it, is inside.
    fn contains_target(&self, target: &Path) -> bool {
        let Some(Ok(folder)) = self.folder().map(Path::canonicalize) else { return false };
        self.below(&folder, target).is_some()
            || hub_blobs(&folder).is_some_and(|blobs| target.parent() == Some(&*blobs))
    }
}

/// In Hugging Face's cache, every file of `REPOSITORY/snapshots` is a link into `REPOSITORY/blobs`.
fn hub_blobs(folder: &Path) -> Option<PathBuf> {
    let repositories = folder.ancestors().filter(|folder| folder.ends_with("snapshots"));
    let is_repository = |folder: &&Path| {
        folder.file_name().is_some_and(|name| name.to_string_lossy().contains("--"))
    };
    Some(repositories.filter_map(Path::parent).find(is_repository)?.join("blobs"))
}

/// `None` if `path` is within `prefixes`, and otherwise the file that it leads to.
pub fn outside_target(path: &Path, prefixes: &[Prefix]) -> io::Result<Option<PathBuf>> {
    if prefixes.iter().any(|prefix| prefix.contains_directly(path)) {
        return Ok(None);
    }
    let is_inside = |target: &Path| prefixes.iter().any(|prefix| prefix.contains_target(target));
    match path.canonicalize() {
        Ok(target) if is_inside(&target) => Ok(None),
        Ok(target) => Ok(Some(target)),
        // A path that could not be resolved is never opened: that might still succeed.
        Err(error) => match path.ancestors().find_map(|folder| folder.canonicalize().ok()) {
            Some(folder) if is_inside(&folder) => Err(error),
            _ => Ok(Some(path.into())),
        },
    }
}
