//! The address rule, applied as libcurl opens each socket.
//!
//! The address judged there is the one that it connects to, so neither a redirect, nor an odd
//! spelling of a host, nor a name that resolves differently a second time can get round the rule.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::net::IpAddr;

use curl::easy::Easy;
use curl_sys::{CURL_SOCKET_BAD, curl_sockaddr, curl_socket_t, curlsocktype};
use socket2::{Domain, Socket};

use super::address::{self, AddressRange};
use crate::http;

pub(super) struct Guard<'a> {
    allowed: &'a [AddressRange],
    refused: Cell<bool>,
}

impl<'a> Guard<'a> {
    pub(super) fn new(allowed: &'a [AddressRange]) -> Self {
        Self { allowed, refused: Cell::new(false) }
    }

    /// Whether any address has been refused.
    pub(super) fn has_refused(&self) -> bool {
        self.refused.get()
    }

    /// # Safety
    /// The guard must stay in place for as long as the handle is used.
    pub(super) unsafe fn watch(&self, easy: &mut Easy) -> Result<(), curl::Error> {
        // Through a proxy, the only address seen would be the proxy's.
        easy.proxy("")?;
        let callback: curl_sys::curl_opensocket_callback = open_socket;
        let options = [
            (curl_sys::CURLOPT_OPENSOCKETFUNCTION, callback as *const c_void),
            (curl_sys::CURLOPT_OPENSOCKETDATA, std::ptr::from_ref(self).cast()),
        ];
        for (option, value) in options {
            // SAFETY: the handle is live, and each option takes a pointer of this kind.
            http::check(unsafe { curl_sys::curl_easy_setopt(easy.raw(), option, value) })?;
        }
        Ok(())
    }
}

extern "C" fn open_socket(
    guard: *mut c_void,
    _: curlsocktype,
    target: *mut curl_sockaddr,
) -> curl_socket_t {
    // SAFETY: libcurl passes back the guard, which `watch` requires to be in place.
    let guard = unsafe { &*guard.cast::<Guard>() };
    // SAFETY: libcurl passes a valid target.
    let curl_sockaddr { family, socktype, protocol, addrlen, .. } = *unsafe { &*target };
    // SAFETY: its address goes on for `addrlen` bytes, which may be more than the field's declared
    // type holds.
    let bytes = unsafe {
        std::slice::from_raw_parts((&raw const (*target).addr).cast::<u8>(), addrlen as usize)
    };
    if !ip_address(family, bytes).is_some_and(|ip| address::is_permitted(ip, guard.allowed)) {
        guard.refused.set(true);
        return CURL_SOCKET_BAD;
    }
    Socket::new(family.into(), socktype.into(), Some(protocol.into())).map_or(
        CURL_SOCKET_BAD,
        |socket| {
            #[cfg(unix)]
            return std::os::fd::IntoRawFd::into_raw_fd(socket);
            #[cfg(windows)]
            return std::os::windows::io::IntoRawSocket::into_raw_socket(socket);
        },
    )
}

/// The address in a `sockaddr_in` or a `sockaddr_in6`, which lies at the same offset on all systems.
fn ip_address(family: c_int, sockaddr: &[u8]) -> Option<IpAddr> {
    match Domain::from(family) {
        Domain::IPV4 => Some((*sockaddr.get(4..)?.first_chunk::<4>()?).into()),
        Domain::IPV6 => Some((*sockaddr.get(8..)?.first_chunk::<16>()?).into()),
        _ => None,
    }
}
