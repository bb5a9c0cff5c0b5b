//! What is asked of the hub, and asked again when the network fails.

use std::fmt::Write;
use std::time::Duration;

use crate::http::{Client, Head, Sink};
use crate::id::{is_commit, is_word, stays_inside};
use crate::settings::Settings;
use crate::{Error, ModelId};

const MAX_LISTING_BYTES: usize = 32 << 20;
const RETRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// The files of one commit.
pub(crate) struct Listing {
    pub(crate) commit: String,
    pub(crate) files: Vec<String>,
}

pub(crate) struct RemoteFile {
    pub(crate) name: String,
    /// The file as a [`ModelId`], for messages.
    pub(crate) label: String,
    /// The name of its blob: the SHA-256 of a large file, or else Git's id.
    pub(crate) etag: String,
    pub(crate) size: Option<u64>,
    url: String,
}

pub(crate) struct Remote<'a> {
    client: Client,
    settings: &'a Settings,
}

impl<'a> Remote<'a> {
    pub(crate) fn new(settings: &'a Settings) -> Result<Self, Error> {
        let client = Client::new(settings).map_err(|error| {
            let version = curl::Version::get().version().to_owned();
            Error::Setting(format!(
                "libcurl {version} cannot be set up ({error}); 7.85 or newer is needed"
            ))
        })?;
        Ok(Self { client, settings })
    }

    pub(crate) fn list(&mut self, id: &ModelId) -> Result<Listing, Error> {
        #[derive(serde::Deserialize)]
        struct Answer {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(serde::Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let Settings { endpoint, metadata_timeout, .. } = self.settings;
        let url = format!(
            "{endpoint}/api/models/{}/revision/{}",
            id.repository,
            escaped(&id.revision, "")
        );
        let what = id.with_path("").to_string();
        let mut body = Vec::new();
        let mut retry = Retry::new(self.settings, &what);
        loop {
            body.clear();
            let outcome = self.client.get(&url, 0, *metadata_timeout, &mut |bytes| {
                body.extend_from_slice(bytes);
                body.len() <= MAX_LISTING_BYTES
            });
            if retry.settle(outcome)?.is_some() {
                break;
            }
        }
        let unusable = |reason: String| Error::Answer { what: what.clone(), reason };
        let answer: Answer = serde_json::from_slice(&body)
            .map_err(|e| unusable(format!("it is not a list of files ({e})")))?;
        if !is_commit(&answer.sha) {
            return Err(unusable(format!("{:?} is not a commit", answer.sha)));
        }
        let names = answer.siblings.into_iter().map(|sibling| sibling.rfilename);
        Ok(Listing { commit: answer.sha, files: names.filter(|name| stays_inside(name)).collect() })
    }

    pub(crate) fn describe(
        &mut self,
        id: &ModelId,
        commit: &str,
        name: &str,
    ) -> Result<RemoteFile, Error> {
        let Settings { endpoint, metadata_timeout, .. } = self.settings;
        let url = format!("{endpoint}/{}/resolve/{commit}/{}", id.repository, escaped(name, "/"));
        let label = id.with_path(name).to_string();
        let mut retry = Retry::new(self.settings, &label);
        let head = loop {
            if let Some(head) = retry.settle(self.client.head(&url, *metadata_timeout))? {
                break head;
            }
        };
        let etag = head.linked_etag.or(head.etag).unwrap_or_default();
        if !is_word(&etag) {
            return Err(Error::Answer { what: label, reason: format!("its ETag is {etag:?}") });
        }
        Ok(RemoteFile {
            name: name.into(),
            label,
            etag,
            size: head.linked_size.or(head.length),
            url,
        })
    }

    /// One try at the bytes from `from` on.
    pub(crate) fn read(
        &mut self,
        file: &RemoteFile,
        from: u64,
        sink: Sink,
    ) -> Result<Head, curl::Error> {
        self.client.get(&file.url, from, self.settings.download_timeout, sink)
    }

    pub(crate) fn retry<'b>(&self, what: &'b str) -> Retry<'b>
    where
        'a: 'b,
    {
        Retry::new(self.settings, what)
    }
}

/// Counts the failures of one request.
pub(crate) struct Retry<'a> {
    endpoint: &'a str,
    what: &'a str,
    failures: u32,
}

impl<'a> Retry<'a> {
    fn new(settings: &'a Settings, what: &'a str) -> Self {
        Self { endpoint: &settings.endpoint, what, failures: 0 }
    }

    /// A long download may be cut any number of times, as long as it advances.
    pub(crate) fn advanced(&mut self) {
        self.failures = 0;
    }

    /// Gives a success, or `None` after a pause if the request is worth another try.
    pub(crate) fn settle(
        &mut self,
        outcome: Result<Head, curl::Error>,
    ) -> Result<Option<Head>, Error> {
        let what = self.what.to_owned();
        let (reason, passing, asked_pause) = match outcome {
            Ok(head) if head.is_success() || head.describes_link() => return Ok(Some(head)),
            Ok(head) => match head.status {
                401 => return Err(Error::Unauthorized { what }),
                403 => return Err(Error::Forbidden { what }),
                404 => return Err(Error::NotFound { what }),
                code => {
                    (format!("HTTP {code}"), matches!(code, 408 | 429 | 500..), head.retry_after)
                }
            },
            Err(error) => {
                let reason = error.extra_description().unwrap_or(error.description());
                (reason.into(), may_pass(&error), None)
            }
        };
        if !passing || self.failures == RETRIES {
            // A mirror's address may hold a password.
            let host = self.endpoint.rsplit('@').next().unwrap_or_default();
            return Err(Error::Network { what, endpoint: host.into(), reason });
        }
        std::thread::sleep(
            asked_pause.unwrap_or(FIRST_PAUSE * (1 << self.failures)).min(LONGEST_PAUSE),
        );
        self.failures += 1;
        Ok(None)
    }
}

fn may_pass(error: &curl::Error) -> bool {
    !(error.is_unsupported_protocol()
        || error.is_url_malformed()
        || error.is_too_many_redirects()
        || error.is_peer_failed_verification()
        || error.is_ssl_cacert()
        || error.is_ssl_cacert_badfile())
}

fn escaped(text: &str, keep: &str) -> String {
    text.bytes().fold(String::new(), |mut url, byte| {
        if byte.is_ascii_alphanumeric()
            || b"-_.~".contains(&byte)
            || keep.as_bytes().contains(&byte)
        {
            url.push(byte.into());
        } else {
            write!(url, "%{byte:02X}").ok();
        }
        url
    })
}
