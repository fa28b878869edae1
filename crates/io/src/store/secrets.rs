//! Keeping secrets out of messages.

use std::error::Error;

use super::StorageOptions;

/// An option or a variable whose name has one of these holds a secret.
const SECRET_WORDS: [&str; 6] = ["secret", "key", "token", "password", "header.", "sas"];
/// Anything shorter would be found in ordinary words.
const SHORTEST_SECRET: usize = 5;

/// `url` without its password and its query, which may be a signature.
pub fn shown(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.into() };
    // In a bucket's path a question mark is a pattern, and Azure has its container before an @.
    let has_query = scheme.contains("http") || scheme.contains("postgres");
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    let login = match authority.rfind('@') {
        _ if has_broken_login(rest) => rest.rfind('@'),
        at => at.filter(|&at| has_query || authority[..at].contains(':')),
    };
    let rest = &rest[login.map_or(0, |at| at + 1)..];
    format!(
        "{scheme}://{}",
        if has_query { rest.split(['?', '#']).next().unwrap_or(rest) } else { rest }
    )
}

/// Whether what follows a URL's scheme starts with a password that has a bare `/`, `?` or `#`.
pub fn has_broken_login(rest: &str) -> bool {
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let port = authority.rsplit(['@', ']']).next().and_then(|host| Some(host.split_once(':')?.1));
    port.is_some_and(|port| port.parse::<u16>().is_err()) && path.contains('@')
}

/// `text` without the secrets of `options`, of the environment, and of any URL in it.
pub fn scrubbed(text: &str, options: &StorageOptions) -> String {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let variables = variables.filter(|(name, _)| {
        ["AWS_", "AZURE_", "GOOGLE_"].iter().any(|cloud| name.starts_with(cloud))
    });
    let given = options.all().map(|(name, value)| (name.to_owned(), value.to_owned()));
    let secrets = given.chain(variables).filter(|(name, value)| {
        value.len() >= SHORTEST_SECRET
            && SECRET_WORDS.iter().any(|word| name.to_ascii_lowercase().contains(word))
    });
    let text = secrets.fold(text.to_owned(), |text, (_, secret)| text.replace(&secret, "***"));
    text.split(' ').map(shown).collect::<Vec<_>>().join(" ")
}

/// The innermost cause of `error`, which says most and names no URL.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_and_queries_are_hidden() {
        assert_eq!(shown("https://me:p@ss@host/a/b.tar?sig=1#x"), "https://host/a/b.tar");
        assert_eq!(shown("s3://id:secret@bucket/a?.tar"), "s3://bucket/a?.tar");
        assert_eq!(
            shown("abfs://data@me.dfs.core.windows.net/a"),
            "abfs://data@me.dfs.core.windows.net/a"
        );
        assert_eq!(shown("s3://id:sec/ret@bucket/a"), "s3://bucket/a");
        assert_eq!(shown("https://me:p#w@host:80/a@b"), "https://b");
        let options = [("secret", "hunter22"), ("region", "eu-west-1")].into_iter().collect();
        assert_eq!(
            scrubbed("hunter22 in eu-west-1 (http://h/a?b=c", &options),
            "*** in eu-west-1 (http://h/a"
        );
    }
}
