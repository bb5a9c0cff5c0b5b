//! Shares the engine's places among requests, however many replies each asks for.
//!
//! The next place goes to the request that holds fewest, and equals take turns. A request that holds
//! two more than another gives one up, so it always keeps one, and never starves.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::running::Running;
use super::{Client, Job};

/// One request's replies, apart from those that run.
pub(super) struct Request<'a> {
    pub(super) client: Arc<Client>,
    /// How many of its replies run.
    pub(super) places: usize,
    /// Replies that gave up their places. They go before the others, the last first.
    pub(super) suspended: Vec<Running<'a>>,
    pub(super) unstarted: VecDeque<Job>,
    /// It lets the others pass, until the next step has run.
    pub(super) stands_aside: bool,
}

impl Request<'_> {
    fn waiting(&self) -> usize {
        self.suspended.len() + self.unstarted.len()
    }
}

/// The requests that have a reply still to end, in the order of their turns.
#[derive(Default)]
pub(super) struct Queue<'a> {
    requests: Vec<Request<'a>>,
}

impl<'a> Queue<'a> {
    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The number of replies that wait for a place.
    pub(super) fn waiting(&self) -> usize {
        self.requests.iter().map(Request::waiting).sum()
    }

    pub(super) fn add(&mut self, job: Job) {
        match self.position(&job.client) {
            Some(index) => self.requests[index].unstarted.push_back(job),
            None => self.requests.push(Request {
                client: job.client.clone(),
                places: 0,
                suspended: Vec::new(),
                unstarted: VecDeque::from([job]),
                stands_aside: false,
            }),
        }
    }

    /// Gives those that stood aside their turns again.
    pub(super) fn begin_round(&mut self) {
        for request in &mut self.requests {
            request.stands_aside = false;
        }
    }

    /// The request that the next place is due to.
    pub(super) fn due(&mut self) -> Option<&mut Request<'a>> {
        let requests = self.requests.iter_mut();
        let ready = requests.filter(|request| request.waiting() > 0 && !request.stands_aside);
        ready.min_by_key(|request| request.places)
    }

    pub(super) fn places(&self, client: &Arc<Client>) -> usize {
        self.position(client).map_or(0, |index| self.requests[index].places)
    }

    /// The request that owes a place to one which holds `places`, if any does.
    pub(super) fn owing(&mut self, places: usize) -> Option<&mut Request<'a>> {
        let largest = self.requests.iter_mut().max_by_key(|request| request.places)?;
        (largest.places >= places + 2).then_some(largest)
    }

    /// Notes that a running reply has ended, which also ends its request's turn.
    pub(super) fn release(&mut self, client: &Arc<Client>) {
        let Some(index) = self.position(client) else { return };
        let mut request = self.requests.remove(index);
        request.places -= 1;
        if request.places + request.waiting() > 0 {
            self.requests.push(request);
        }
    }

    /// Takes out the requests whose clients have left.
    pub(super) fn take_abandoned(&mut self) -> Vec<Request<'a>> {
        self.requests.extract_if(.., |request| request.client.reports.is_closed()).collect()
    }

    /// Takes out the requests that have waited longer than `timeout` for their first place.
    pub(super) fn take_overdue(&mut self, timeout: Duration) -> Vec<Request<'a>> {
        let overdue = |request: &mut Request<'a>| {
            let Client { served, ticket, .. } = &*request.client;
            !request.stands_aside && !served.load(Relaxed) && ticket.arrived.elapsed() > timeout
        };
        self.requests.extract_if(.., overdue).collect()
    }

    fn position(&self, client: &Arc<Client>) -> Option<usize> {
        // A request's jobs arrive together, so it is most often the last.
        self.requests.iter().rposition(|request| Arc::ptr_eq(&request.client, client))
    }
}
