//! Accepts connections, and ends them without losing a response.

use std::net::Shutdown;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

/// Connections that may wait to be accepted. The system lowers it to its own limit.
const BACKLOG: i32 = 1 << 16;
/// Accepting fails mostly for want of descriptors, which takes a while to pass.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// After this many pauses, a connection that has sent nothing is taken to be idle.
const PAUSES_BEFORE_SHEDDING: usize = 5;
/// How long a client may be silent while the rest of its refused request is awaited.
const LINGER_SILENCE: Duration = Duration::from_secs(5);

pub(super) struct Connections {
    router: Router,
    /// How long a client may be silent, or leave a response unread.
    client_timeout: Duration,
    /// A message tells each open connection to close once it has no request under way.
    closing: watch::Sender<()>,
}

impl Connections {
    pub(super) fn new(router: Router, client_timeout: Duration) -> Self {
        Self { router, client_timeout, closing: watch::Sender::new(()) }
    }

    /// Never returns.
    pub(super) async fn accept(&self, listener: TcpListener) {
        // Listening again only lengthens the backlog, so a failure does no harm.
        let _ = SockRef::from(&listener).listen(BACKLOG);
        let mut pauses = 0;
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    pauses = 0;
                    self.serve(socket);
                }
                Err(error) => {
                    sleep(ACCEPT_PAUSE).await;
                    pauses += 1;
                    if pauses == PAUSES_BEFORE_SHEDDING {
                        warn!("closing idle connections, since no more can be accepted: {error}");
                    }
                    if pauses % PAUSES_BEFORE_SHEDDING == 0 {
                        self.closing.send_replace(());
                    }
                }
            }
        }
    }

    /// Waits until every request under way has had its response.
    pub(super) async fn close(&self) {
        self.closing.send_replace(());
        self.closing.closed().await;
    }

    fn serve(&self, mut socket: TcpStream) {
        let client_timeout = self.client_timeout;
        // Otherwise a token would wait for the one before it to be acknowledged.
        let _ = socket.set_nodelay(true);
        // Ends a connection whose client has vanished or stopped reading.
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&socket).set_tcp_user_timeout(Some(client_timeout));
        let service = TowerToHyperService::new(self.router.clone());
        let mut closing = self.closing.subscribe();
        tokio::spawn(async move {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(client_timeout);
            let was_told_to_close = {
                let mut connection =
                    pin!(http.serve_connection(TokioIo::new(&mut socket), service));
                let close_message = pin!(closing.changed());
                match select(connection.as_mut(), close_message).await {
                    Either::Left(_) => false,
                    Either::Right(_) => {
                        connection.as_mut().graceful_shutdown();
                        let _ = connection.await;
                        true
                    }
                }
            };
            if !was_told_to_close {
                select(pin!(timeout(client_timeout, linger(&socket))), pin!(closing.changed()))
                    .await;
            }
        });
    }
}

/// Reads away what the client still sends. Closing with bytes unread would reset the connection, and
/// a client that sends its whole body before it reads would never see why it was refused.
async fn linger(socket: &TcpStream) {
    let _ = SockRef::from(socket).shutdown(Shutdown::Write);
    while let Ok(Ok(())) = timeout(LINGER_SILENCE, socket.readable()).await {
        let read = socket.try_read(&mut [0; 64 << 10]);
        match read {
            Ok(1..) => tokio::task::yield_now().await,
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
        }
    }
}

/// Lifts the soft limit on open descriptors, which on some systems is below the clients that the
/// queue admits.
#[cfg(unix)]
pub(super) fn raise_descriptor_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the answer.
    if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } != 0 {
        return;
    }
    // macOS reports no hard limit, and refuses a soft one above 10,240.
    let most = if cfg!(target_os = "macos") { 10_240 } else { 1 << 16 };
    limit.rlim_cur = limit.rlim_max.min(most).max(limit.rlim_cur);
    // SAFETY: `limit` is initialised, and the call only reads it.
    unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) };
}
