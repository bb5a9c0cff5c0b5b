//! One HTTP request, by libcurl.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::time::Duration;

use curl::easy::{Easy, List};

use crate::settings::{HubSettings, Trust};

const PROTOCOLS_STR: curl_sys::CURLoption = curl_sys::CURLOPTTYPE_OBJECTPOINT + 318;
const REDIR_PROTOCOLS_STR: curl_sys::CURLoption = curl_sys::CURLOPTTYPE_OBJECTPOINT + 319;
const MAX_REDIRECTS: u32 = 10;

/// What the headers said, over a whole chain of redirects.
#[derive(Debug, Default)]
pub(crate) struct ResponseHead {
    pub(crate) status: u32,
    pub(crate) etag: Option<String>,
    pub(crate) length: Option<u64>,
    pub(crate) retry_after: Option<Duration>,
    /// The hub describes a large file in the redirect that leads to it.
    pub(crate) linked_etag: Option<String>,
    pub(crate) linked_size: Option<u64>,
}

impl ResponseHead {
    pub(crate) fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub(crate) fn describes_link(&self) -> bool {
        self.status < 400 && self.linked_etag.is_some() && self.linked_size.is_some()
    }

    fn read(&mut self, line: &str) {
        if line.starts_with("HTTP/") {
            *self = Self {
                status: line.split(' ').nth(1).and_then(|code| code.parse().ok()).unwrap_or(0),
                linked_etag: self.linked_etag.take(),
                linked_size: self.linked_size,
                ..Self::default()
            };
        } else if let Some((name, value)) = line.split_once(':') {
            let value = value.trim();
            let etag = || Some(value.trim_start_matches("W/").trim_matches('"').to_owned());
            match name.to_ascii_lowercase().as_str() {
                "etag" => self.etag = etag(),
                "x-linked-etag" => self.linked_etag = etag(),
                "content-length" => self.length = value.parse().ok(),
                "x-linked-size" => self.linked_size = value.parse().ok(),
                "retry-after" => self.retry_after = value.parse().ok().map(Duration::from_secs),
                _ => {}
            }
        }
    }
}

/// Takes a piece of a successful answer's body, and says whether to go on.
pub(crate) type BodySink<'a> = &'a mut dyn FnMut(&[u8]) -> bool;

/// One handle, so that requests share their connections.
pub(crate) struct HubClient(Easy);

impl HubClient {
    pub(crate) fn new(settings: &HubSettings) -> Result<Self, curl::Error> {
        let protocols =
            if settings.endpoint.starts_with("https:") { c"https" } else { c"http,https" };
        let mut easy = handle(protocols, MAX_REDIRECTS, &settings.trust)?;
        if let Some(token) = &settings.token {
            // libcurl drops this header when a redirect changes the host, port or scheme.
            let mut headers = List::new();
            headers.append(&format!("Authorization: Bearer {token}"))?;
            easy.http_headers(headers)?;
        }
        Ok(Self(easy))
    }

    /// Asks for headers alone, and does not follow a redirect that already describes the file.
    pub(crate) fn head(
        &mut self,
        url: &str,
        timeout: Duration,
    ) -> Result<ResponseHead, curl::Error> {
        self.0.nobody(true)?;
        self.perform(url, 0, timeout, None)
    }

    pub(crate) fn get(
        &mut self,
        url: &str,
        from: u64,
        timeout: Duration,
        sink: BodySink,
    ) -> Result<ResponseHead, curl::Error> {
        self.0.get(true)?;
        self.perform(url, from, timeout, Some(sink))
    }

    fn perform(
        &mut self,
        url: &str,
        from: u64,
        timeout: Duration,
        mut sink: Option<BodySink>,
    ) -> Result<ResponseHead, curl::Error> {
        self.0.url(url)?;
        self.0.resume_from(from)?;
        self.0.connect_timeout(timeout)?;
        self.0.low_speed_limit(1)?;
        self.0.low_speed_time(timeout)?;

        let headers_only = sink.is_none();
        let head = RefCell::new(ResponseHead::default());
        let enough = Cell::new(false);
        let mut transfer = self.0.transfer();
        transfer.header_function(|line| {
            let line = String::from_utf8_lossy(line);
            let mut head = head.borrow_mut();
            head.read(line.trim_end());
            enough.set(headers_only && line.trim_end().is_empty() && head.describes_link());
            !enough.get()
        })?;
        transfer.write_function(|bytes| {
            let head = head.borrow();
            enough.set(!(head.is_success() && sink.as_mut().is_some_and(|sink| sink(bytes))));
            Ok(if enough.get() { 0 } else { bytes.len() })
        })?;
        let outcome = transfer.perform();
        drop(transfer);
        let head = head.into_inner();
        match outcome {
            Err(error) if !enough.get() && head.status < 400 => Err(error),
            _ => Ok(head),
        }
    }
}

/// A handle that speaks only `protocols`, on every hop, and verifies TLS.
pub(crate) fn handle(protocols: &CStr, redirects: u32, trust: &Trust) -> Result<Easy, curl::Error> {
    let mut easy = Easy::new();
    easy.useragent(concat!("ninfer/", env!("CARGO_PKG_VERSION")))?;
    easy.follow_location(true)?;
    easy.max_redirections(redirects)?;
    easy.buffer_size(512 << 10)?;
    set_protocols(&mut easy, protocols)?;
    if let Some(file) = &trust.file {
        easy.cainfo(file)?;
    }
    if let Some(folder) = &trust.folder {
        // Not every TLS library can read a folder.
        easy.capath(folder).ok();
    }
    Ok(easy)
}

fn set_protocols(easy: &mut Easy, protocols: &CStr) -> Result<(), curl::Error> {
    for option in [PROTOCOLS_STR, REDIR_PROTOCOLS_STR] {
        // SAFETY: the handle is live, and both options take a C string, which libcurl parses at once.
        check(unsafe { curl_sys::curl_easy_setopt(easy.raw(), option, protocols.as_ptr()) })?;
    }
    Ok(())
}

/// The outcome of a call that the `curl` crate does not wrap.
pub(crate) fn check(code: curl_sys::CURLcode) -> Result<(), curl::Error> {
    if code == curl_sys::CURLE_OK { Ok(()) } else { Err(curl::Error::new(code)) }
}
