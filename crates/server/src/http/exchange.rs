//! One generating request, from its body to its last byte.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use tokio::time::{self, timeout, timeout_at};

use super::App;
use super::body::Room;
use super::gate::{Caller, json_text};
use super::intake::{self, Accepted, Held};
use crate::dialects::{Dialect, Events, Presenter};
use crate::error::{ApiError, Result};
use crate::generation::{Report, Reports, Ticket, Transcript};

pub(super) async fn generate(
    app: Arc<App>,
    caller: Caller,
    body: Body,
    dialect: Dialect,
) -> Result<Response> {
    let Caller { request_id, key } = caller;
    let arrived = Instant::now();
    let Accepted { plans, stream, presenter, held } =
        intake::accept(&app, key, body, dialect).await?;
    let Held { place: _place, room: _room } = held;

    let tokenizer = &app.preparer.model.tokenizer;
    let replies = plans.iter().map(|plan| Transcript::new(tokenizer, plan)).collect();
    let reports = app.generator.submit(plans, Ticket { request_id, arrived, _place })?;
    let max_backlog = if stream { app.settings().max_backlog } else { usize::MAX };
    let exchange = Exchange { reports, presenter, replies, max_backlog, failed: false, _room };
    match stream {
        true => exchange.stream(app.settings().keep_alive).await,
        false => exchange.whole(&app).await.map(json_text),
    }
}

struct Exchange {
    reports: Reports,
    presenter: Box<dyn Presenter>,
    replies: Vec<Transcript>,
    max_backlog: usize,
    failed: bool,
    _room: Room,
}

impl Exchange {
    async fn receive(&mut self) -> Result<Report> {
        if self.reports.len() > self.max_backlog {
            return Err(ApiError::SlowReader);
        }
        let report = self.reports.recv().await.unwrap_or(Err(ApiError::Unavailable))?;
        self.replies[report.choice].absorb(&report.update, report.tally);
        Ok(report)
    }

    fn is_complete(&self) -> bool {
        self.replies.iter().all(|reply| reply.end.is_some())
    }

    async fn whole(mut self, app: &App) -> Result<String> {
        while !self.is_complete() {
            self.receive().await?;
        }
        if !self.replies.iter().any(Transcript::has_log_probs) {
            return Ok(self.presenter.whole(&self.replies));
        }
        // These can run to many megabytes, and this thread carries every client's tokens.
        app.lanes.text.run(move |_| Ok(self.presenter.whole(&self.replies))).await
    }

    /// The status is held back while the request waits, so that a failure can still have its own,
    /// but no longer than a stream may be silent.
    async fn stream(mut self, keep_alive: Duration) -> Result<Response> {
        let mut events = Events::default();
        let first = timeout(keep_alive, self.receive()).await.ok().transpose()?;
        self.presenter.open(&mut events);
        match first {
            Some(report) => self.present(Ok(report), &mut events),
            None => self.presenter.keep_alive(&mut events),
        }
        let chunks = futures_util::stream::unfold(
            (self, events),
            move |(mut this, mut events)| async move {
                this.fill(&mut events, keep_alive).await;
                let chunk = events.take()?;
                Some((Ok::<_, Infallible>(chunk), (this, events)))
            },
        );
        let headers = [
            (CONTENT_TYPE, "text/event-stream"),
            (CACHE_CONTROL, "no-cache"),
            // Or nginx would hold the events back.
            (HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        Ok((headers, Body::from_stream(chunks)).into_response())
    }

    /// Waits until there is something to send, unless the stream is over.
    async fn fill(&mut self, events: &mut Events, keep_alive: Duration) {
        let deadline = time::Instant::now() + keep_alive;
        while events.is_empty() && !self.failed && !self.is_complete() {
            match timeout_at(deadline, self.receive()).await {
                Ok(report) => self.present(report, events),
                Err(_) => self.presenter.keep_alive(events),
            }
        }
    }

    fn present(&mut self, report: Result<Report>, events: &mut Events) {
        match report {
            Ok(Report { choice, update, .. }) => {
                self.presenter.update(choice, &update, &self.replies[choice], events);
                if self.is_complete() {
                    self.presenter.close(&self.replies, events);
                }
            }
            Err(error) => {
                self.presenter.fail(&error, events);
                self.reports.close();
                self.failed = true;
            }
        }
    }
}
