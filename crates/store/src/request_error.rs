//! Why a remote request failed, which decides whether it is retried.

use feedline_core::Fault;

/// Why a request failed.
pub enum RequestError {
    /// Another try may work.
    Transient(String),
    Refused(String),
    Missing,
    Changed,
    Permanent(Fault),
}

impl RequestError {
    /// What an HTTP status means. `code` is the store's own name for the error, if it gave one.
    pub fn of_status(status: u16, code: &str) -> Self {
        let answer = format!("the server answered {status} {code}").trim_end().to_owned();
        match status {
            401 | 403 => RequestError::Refused(answer),
            400 if code.contains("Token") => RequestError::Refused(answer),
            404 | 410 => RequestError::Missing,
            412 | 416 => RequestError::Changed,
            408 | 429 | 500..=599 if status != 501 => RequestError::Transient(answer),
            400 if code == "RequestTimeout" => RequestError::Transient(answer),
            _ => RequestError::Permanent(Fault::fatal(answer)),
        }
    }
}
