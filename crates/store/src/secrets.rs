//! Keeping secrets out of messages.

use std::error::Error;

use feedline_core::redact_url;

use crate::StorageOptions;

/// An option or a variable is secret if its name contains one of these.
const SECRET_WORDS: [&str; 6] = ["secret", "key", "token", "password", "header.", "sas"];
/// Anything shorter would be found in ordinary words.
const MIN_SECRET_LEN: usize = 5;

/// `text` without the secrets of `options`, of the environment, and of any URL in it.
pub fn redact_secrets(text: &str, options: &StorageOptions) -> String {
    let is_cloud = |name: &str| ["AWS_", "AZURE_", "GOOGLE_"].iter().any(|&p| name.starts_with(p));
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| is_cloud(name));
    let given = options.all().map(|(name, value)| (name.to_owned(), value.to_owned()));
    let secrets = given.chain(variables).filter(|(name, value)| {
        value.len() >= MIN_SECRET_LEN
            && SECRET_WORDS.iter().any(|word| name.to_ascii_lowercase().contains(word))
    });
    let text = secrets.fold(text.to_owned(), |text, (_, secret)| text.replace(&secret, "***"));
    text.split(' ').map(redact_url).collect::<Vec<_>>().join(" ")
}

/// The innermost cause of `error`, which is the most specific and names no URL.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_and_urls_are_scrubbed() {
        let options = [("secret", "hunter22"), ("region", "eu-west-1")].into_iter().collect();
        assert_eq!(
            redact_secrets("hunter22 in eu-west-1 (http://h/a?b=c", &options),
            "*** in eu-west-1 (http://h/a"
        );
    }
}
