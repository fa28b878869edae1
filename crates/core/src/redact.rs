//! Keeping the passwords and tokens of URLs out of messages and stored files.

const SCHEMES: [&str; 12] = [
    "http",
    "https",
    "s3",
    "s3a",
    "gs",
    "gcs",
    "az",
    "azure",
    "abfs",
    "abfss",
    "postgres",
    "postgresql",
];

/// The parts around the `:/` of a URL that has lost a slash, as it does in a path type.
fn split_collapsed(text: &str) -> Option<(&str, &str)> {
    let (before, rest) = text.split_once(":/")?;
    let scheme = before.rsplit(|letter: char| !letter.is_ascii_alphanumeric()).next()?;
    SCHEMES.iter().any(|known| known.eq_ignore_ascii_case(scheme)).then_some((before, rest))
}

/// Whether `text` starts with a scheme and `://`.
pub fn has_scheme(text: &str) -> bool {
    let is_scheme_letter = |letter: char| letter.is_ascii_alphanumeric() || letter == '+';
    text.split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(is_scheme_letter))
}

/// Whether `text` is a URL with a slash missing, or with something before its scheme.
pub fn is_malformed_url(text: &str) -> bool {
    !has_scheme(text) && split_collapsed(text).is_some()
}

/// Where the host starts, if `url` has a login. Otherwise 0.
pub fn login_end(url: &str) -> usize {
    let Some((scheme, rest)) = url.split_once("://") else { return 0 };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    let login = match authority.rfind('@') {
        _ if has_broken_login(rest) => rest.rfind('@'),
        // Azure has its container before an @.
        at => at.filter(|&at| !is_bucket(scheme) || authority[..at].contains(':')),
    };
    login.map_or(0, |at| url.len() - rest.len() + at + 1)
}

fn is_bucket(scheme: &str) -> bool {
    let lower = scheme.to_ascii_lowercase();
    !lower.contains("http") && !lower.contains("postgres")
}

/// `url` without its login and its query, which may be a signature. A local path is unchanged.
pub fn redact_url(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        let Some((scheme, rest)) = split_collapsed(url) else { return url.into() };
        return redact_url(&format!("{scheme}://{rest}")).replacen("://", ":/", 1);
    };
    let rest = &url[login_end(url).max(url.len() - rest.len())..];
    // In a bucket's path a question mark is a pattern.
    let end = if is_bucket(scheme) { query_in_key(rest) } else { rest.find(['?', '#']) };
    format!("{scheme}://{}", &rest[..end.unwrap_or(rest.len())])
}

/// Where `?name=` starts. Users paste signed URLs with a bucket's scheme too.
fn query_in_key(key: &str) -> Option<usize> {
    let is_name_letter = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
    let is_name = |name: &str| !name.is_empty() && name.chars().all(is_name_letter);
    let mut questions = key.match_indices('?').map(|(at, _)| at);
    questions.find(|&at| key[at + 1..].split_once('=').is_some_and(|(name, _)| is_name(name)))
}

/// Whether what follows a URL's scheme starts with a password that has a bare `/`, `?` or `#`.
pub fn has_broken_login(rest: &str) -> bool {
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let port = authority.rsplit(['@', ']']).next().and_then(|host| Some(host.split_once(':')?.1));
    port.is_some_and(|port| port.parse::<u16>().is_err()) && path.contains('@')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_and_queries_are_hidden() {
        let cases = [
            ("https://me:p@ss@host/a/b.tar?sig=1#x", "https://host/a/b.tar"),
            ("HTTPS://token@host/a?1", "HTTPS://host/a"),
            ("s3://id:secret@bucket/a?.tar", "s3://bucket/a?.tar"),
            ("abfs://data@me.dfs.core.windows.net/a", "abfs://data@me.dfs.core.windows.net/a"),
            ("az://data/a?/year=1/b?sv=2&sig=3", "az://data/a?/year=1/b"),
            ("s3://id:sec/ret@bucket/a", "s3://bucket/a"),
            ("https://me:p#w@host:80/a@b", "https://b"),
            ("/home/http:/me:pw@host/a?b", "/home/http:/host/a"),
            ("/data/c:/a:b@c", "/data/c:/a:b@c"),
        ];
        for (url, redacted) in cases {
            assert_eq!(redact_url(url), redacted);
        }
    }
}
