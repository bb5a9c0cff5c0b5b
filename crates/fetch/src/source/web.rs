//! A download into memory, bounded in time, size and redirects.

use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::guard::Guard;
use super::{MediaSources, SourceError};
use crate::http;

const MAX_REDIRECTS: u32 = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// What a browser escapes in a pasted URL, besides everything outside ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ');
const DISALLOW_USERNAME_IN_URL: curl_sys::CURLoption = curl_sys::CURLOPTTYPE_LONG + 278;

pub(super) fn download(
    sources: &MediaSources,
    url: &str,
    limit: usize,
    cancelled: &dyn Fn() -> bool,
) -> Result<Vec<u8>, SourceError> {
    let guard = sources.guard.as_deref().map(Guard::new);
    // A handle of its own has no open connection that the guard has not seen.
    let mut easy = http::handle(c"http,https", MAX_REDIRECTS, &sources.trust)?;
    if let Some(guard) = &guard {
        // SAFETY: the guard is declared before the handle, so it is dropped after it. The option
        // takes a long.
        let code = unsafe {
            guard.watch(&mut easy)?;
            curl_sys::curl_easy_setopt(easy.raw(), DISALLOW_USERNAME_IN_URL, 1 as std::ffi::c_long)
        };
        http::check(code)?;
    }
    easy.url(&escaped(url))?;
    easy.connect_timeout(CONNECT_TIMEOUT)?;
    easy.timeout(sources.timeout)?;
    easy.max_filesize(limit as u64)?;
    easy.fail_on_error(true)?;
    easy.progress(true)?;

    let mut body = Vec::new();
    let mut transfer = easy.transfer();
    transfer.progress_function(|_, _, _, _| !cancelled())?;
    transfer.write_function(|bytes| {
        let fits = bytes.len() <= limit - body.len();
        if !fits {
            // To libcurl, taking fewer bytes than it gave is an error.
            return Ok(0);
        }
        body.extend_from_slice(bytes);
        Ok(bytes.len())
    })?;
    let outcome = transfer.perform();
    drop(transfer);
    let status = easy.response_code()?;
    Err(match outcome {
        Ok(()) if (200..300).contains(&status) => return Ok(body),
        Ok(()) => SourceError::Status(status),
        Err(e) if e.is_http_returned_error() => SourceError::Status(status),
        Err(e) if e.is_filesize_exceeded() || e.is_write_error() => SourceError::TooLarge { limit },
        Err(e) if e.is_too_many_redirects() => SourceError::Redirects(MAX_REDIRECTS),
        Err(e) if e.is_unsupported_protocol() && status / 100 == 3 => SourceError::RedirectScheme,
        Err(e) if e.is_operation_timedout() => {
            SourceError::TimedOut(easy.total_time()?.as_secs_f64())
        }
        Err(e) if e.is_aborted_by_callback() => SourceError::Cancelled,
        Err(e) if e.code() == curl_sys::CURLE_LOGIN_DENIED => SourceError::Credentials,
        Err(e) if e.is_couldnt_connect() && guard.as_ref().is_some_and(Guard::has_refused) => {
            SourceError::NotPublic
        }
        Err(e) => e.into(),
    })
}

/// Escapes what follows the host, since libcurl refuses spaces there.
fn escaped(url: &str) -> String {
    let path = url.match_indices('/').nth(2).map_or(url.len(), |(at, _)| at);
    format!("{}{}", &url[..path], utf8_percent_encode(&url[path..], ESCAPED))
}
