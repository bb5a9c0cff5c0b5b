//! Why a media source gave no bytes.

use std::io;

/// A refusal or a failure. No message quotes a URL, which may hold a secret, or an address.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum SourceError {
    #[error("the source must be an http(s) URL or a base64 data URI; the server opens no paths")]
    NotAUrl,
    #[error("the source must be a path, an http(s) URL or a base64 data URI")]
    NotAUrlOrPath,
    #[error("a data URI must have the form data:TYPE;base64,DATA")]
    DataForm,
    #[error("the data URI is not valid base64: {0}")]
    Base64(String),
    #[error("the file cannot be read: {0}")]
    File(io::Error),
    #[error("the media is over the limit of {limit} bytes")]
    TooLarge { limit: usize },
    #[error("the URL holds a user name or a password, which the server does not send")]
    Credentials,
    #[error(
        "the URL leads to an address that is not public, which the server's operator has not allowed; send the file as a data URI"
    )]
    NotPublic,
    #[error("the URL answered with HTTP {0}")]
    Status(u32),
    #[error("the URL redirects more than {0} times")]
    Redirects(u32),
    #[error("the URL redirects to one that is not http(s)")]
    RedirectScheme,
    #[error("the download timed out after {0:.0} seconds")]
    TimedOut(f64),
    #[error("the download was cancelled")]
    Cancelled,
    #[error("the download failed: {0}")]
    Network(String),
}

impl SourceError {
    /// Whether the source is refused for its size.
    pub fn is_over_limit(&self) -> bool {
        matches!(self, Self::TooLarge { .. })
    }
}

impl From<curl::Error> for SourceError {
    fn from(error: curl::Error) -> Self {
        Self::Network(error.description().into())
    }
}
