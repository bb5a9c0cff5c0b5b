//! What is asked of the hub, and asked again when the network fails.

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::http::{BodySink, HubClient, ResponseHead};
use crate::id::{is_commit, is_word, stays_inside};
use crate::settings::HubSettings;
use crate::{Error, ModelId};

const MAX_LISTING_BYTES: usize = 32 << 20;
const RETRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What is escaped in one segment of a URL, and in a path of several.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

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
    client: HubClient,
    settings: &'a HubSettings,
}

impl<'a> Remote<'a> {
    pub(crate) fn new(settings: &'a HubSettings) -> Result<Self, Error> {
        let client = HubClient::new(settings).map_err(|error| {
            let version = curl::Version::get().version().to_owned();
            Error::Setting(format!(
                "libcurl {version} cannot be set up ({error}); 7.85 or newer is needed"
            ))
        })?;
        Ok(Self { client, settings })
    }

    pub(crate) fn list(&mut self, id: &ModelId) -> Result<Listing, Error> {
        #[derive(serde::Deserialize)]
        struct ModelInfo {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(serde::Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let HubSettings { endpoint, metadata_timeout, .. } = self.settings;
        let revision = utf8_percent_encode(&id.revision, SEGMENT);
        let url = format!("{endpoint}/api/models/{}/revision/{revision}", id.repository);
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
        let answer: ModelInfo = serde_json::from_slice(&body)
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
        let HubSettings { endpoint, metadata_timeout, .. } = self.settings;
        let path = utf8_percent_encode(name, PATH);
        let url = format!("{endpoint}/{}/resolve/{commit}/{path}", id.repository);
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
        sink: BodySink,
    ) -> Result<ResponseHead, curl::Error> {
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
    fn new(settings: &'a HubSettings, what: &'a str) -> Self {
        Self { endpoint: &settings.endpoint, what, failures: 0 }
    }

    /// A long download may be cut any number of times, as long as it advances.
    pub(crate) fn advanced(&mut self) {
        self.failures = 0;
    }

    /// Gives a success, or `None` after a pause if the request is worth another try.
    pub(crate) fn settle(
        &mut self,
        outcome: Result<ResponseHead, curl::Error>,
    ) -> Result<Option<ResponseHead>, Error> {
        let what = self.what.to_owned();
        let asked_pause = outcome.as_ref().ok().and_then(|head| head.retry_after);
        let (reason, transient) = match outcome {
            Ok(head) if head.is_success() || head.describes_link() => return Ok(Some(head)),
            Ok(head) => match head.status {
                401 => return Err(Error::Unauthorized { what }),
                403 => return Err(Error::Forbidden { what }),
                404 => return Err(Error::NotFound { what }),
                code => (format!("HTTP {code}"), matches!(code, 408 | 429 | 500..)),
            },
            Err(error) => {
                let reason = error.extra_description().unwrap_or(error.description());
                (reason.into(), is_transient(&error))
            }
        };
        if !transient || self.failures == RETRIES {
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

fn is_transient(error: &curl::Error) -> bool {
    !(error.is_unsupported_protocol()
        || error.is_url_malformed()
        || error.is_too_many_redirects()
        || error.is_peer_failed_verification()
        || error.is_ssl_cacert()
        || error.is_ssl_cacert_badfile())
}
