//! Failed HTTP responses as typed errors.
//!
//! object_store keeps a response's status in a private type. So the client of a bucket turns every
//! failed response into a [`StatusError`] first, which is then found among the error's causes.

use std::error::Error;

use http::StatusCode;
use http::header::LOCATION;
use object_store::client::{HttpError, HttpErrorKind, HttpResponse};

/// A response whose status is not a success. Its body is not kept, since it may repeat credentials.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {status} {code}")]
pub struct StatusError {
    pub status: u16,
    /// The store's name for the error. It may be empty.
    pub code: String,
    /// Whether it is a redirect without a target, as S3 answers for a bucket in another region.
    pub is_bare_redirect: bool,
}

impl StatusError {
    /// Returns `response` if it is a success.
    pub async fn check(response: HttpResponse) -> Result<HttpResponse, HttpError> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let is_bare_redirect = status.is_redirection()
            && status != StatusCode::NOT_MODIFIED
            && !response.headers().contains_key(LOCATION);
        let body = response.into_body().bytes().await.unwrap_or_default();
        let code = error_code(&String::from_utf8_lossy(&body)).unwrap_or_default().to_owned();
        let error = Self { status: status.as_u16(), code, is_bare_redirect };
        Err(HttpError::new(HttpErrorKind::Unknown, error))
    }

    /// The failed response behind `error`, if there was one.
    pub fn behind(error: &object_store::Error) -> Option<&Self> {
        causes(error).find_map(|cause| cause.downcast_ref())
    }
}

/// Whether `error` comes from a response with one of `statuses`.
pub fn has_status(error: &object_store::Error, statuses: &[u16]) -> bool {
    StatusError::behind(error).is_some_and(|failed| statuses.contains(&failed.status))
}

/// `error`, and then each error behind it.
pub fn causes(error: &object_store::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(Some(error as &dyn Error), |&error| error.source())
}

/// The `Code` element of an error's XML body, as S3, Google Cloud Storage and Azure send it.
pub fn error_code(body: &str) -> Option<&str> {
    body.split_once("<Code>")?.1.split('<').next()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use crate::{Address, Stores};

    /// An object in a bucket whose server answers every request with `status`.
    fn failing_bucket(status: u16) -> Address {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
                let body = "<Code>Why</Code> hunter22";
                let head = format!("Connection: close\r\nContent-Length: {}", body.len());
                let _ = write!(stream, "HTTP/1.1 {status} X\r\n{head}\r\n\r\n{body}");
            }
        });
        let options = [
            ("endpoint", endpoint.as_str()),
            ("region", "test"),
            ("access_key_id", "id"),
            ("secret_access_key", "secret"),
            ("retry_seconds", "0.1"),
        ];
        Stores::new(options.into_iter().collect()).address("s3://bucket/key".as_ref()).unwrap()
    }

    #[test]
    fn statuses_reach_every_kind_of_request() {
        for (status, expected) in [
            (301, "in another region"),
            (400, "the server answered 400 Why"),
            (403, "access was refused (the server answered 403 Why)"),
            (503, "could not be reached"),
        ] {
            let address = failing_bucket(status);
            for message in [
                address.read_whole().unwrap_err().reason().to_owned(),
                address.list(0, &Default::default()).err().unwrap().to_string(),
                address.create(b"").unwrap_err().to_string(),
            ] {
                assert!(message.contains(expected) && !message.contains("hunter22"), "{message}");
            }
        }
        assert!(failing_bucket(404).object(String::new()).unwrap().is_none());
        assert!(failing_bucket(403).object(String::new()).is_err());
        assert!(!failing_bucket(403).probe().unwrap());
        failing_bucket(412).create(b"").unwrap();
    }
}
