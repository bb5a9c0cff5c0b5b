//! Many clients on a small pool. It is a program of its own, since it counts every allocation.

#[expect(dead_code, reason = "the suite uses the rest")]
mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use fastrand::Rng;
use ninfer_program::{Capacity, Spill};
use serde_json::json;

use common::client::joined;
use common::{CHAT, MESSAGES, RESPONSES, Served, Setup, eventually, says, serve_with, with};

const CLIENTS: u64 = 64;
const REQUESTS_PER_ROUND: usize = 8;
const ROUNDS: u64 = 4;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does all of the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Makes one request of a random kind, and says whether it stayed and got its answer.
fn visit(server: &Served, rng: &mut Rng) -> bool {
    // The tokenizer remembers texts up to a bound, which would look like a leak, so they repeat.
    let mut letters = Rng::with_seed(rng.u64(..24));
    let length = if rng.u8(..12) == 0 { 260 } else { letters.usize(1..20) };
    let text: String = (0..length).map(|_| letters.alphabetic()).collect();
    let system = rng.char('a'..='d').to_string().repeat(rng.usize(..3) * 150);
    let turns =
        json!([{ "role": "system", "content": system }, { "role": "user", "content": text }]);
    let (path, whole, streamed, end) = [
        (CHAT, "/choices/0/message/content", "/choices/0/delta/content", "[DONE]"),
        (MESSAGES, "/content/0/text", "/delta/text", "message_stop"),
        (RESPONSES, "/output/0/content/0/text", "/delta", "response.completed"),
    ][rng.usize(..3)];
    let (streams, invalid) = (rng.bool(), rng.u8(..30) == 0);
    let asks = json!({ "messages": turns, "input": turns, "stream": streams, "top_p": if invalid { 2 } else { 1 } });
    let mut pending = server.send(path, &with(says(""), asks));
    if rng.u8(..5) == 0 {
        (0..rng.usize(..4)).filter(|_| streams).for_each(|_| _ = pending.read_until("data:"));
        return false;
    }
    let response = pending.finish();
    match response.status {
        400 if invalid => return false,
        429 | 529 => return false,
        _ if streams => {
            assert_eq!(joined(&response.events(), streamed), text);
            assert!(response.body.contains(end));
        }
        _ => assert_eq!(response.json(200).pointer(whole).unwrap(), &text),
    }
    true
}

/// The two crowds come in turn, since the count of allocations is the program's.
#[test]
fn everyone_who_stays_is_answered_and_everything_comes_back() {
    crowd(|_| {});
    let server = crowd(|setup| {
        setup.draft();
        setup.spill = Spill { pages: 24, slots: 6 };
    });
    let counts = ["drafted_tokens_total", "accepted_tokens_total", "kv_pages_spilled"];
    let counts = counts.map(|name| server.metric(name));
    println!("drafted, accepted, spilled {counts:?}");
    assert!(counts.iter().all(|&count| count > 0), "the run tested too little");
}

fn crowd(change: fn(&mut Setup)) -> Served {
    let server = serve_with(|setup| {
        let (spans, slots) = (CLIENTS as usize, CLIENTS as usize + 8);
        setup.capacity =
            Capacity { spans, picks: spans, slots, context: 1024, pages: 40, ..setup.capacity };
        (setup.settings.max_pending, setup.settings.store_records) = (1, 16);
        change(setup);
    });
    let (answered, mut live_bytes) = (AtomicUsize::new(0), Vec::new());
    for round in 0..ROUNDS {
        thread::scope(|scope| {
            for client in 0..CLIENTS {
                let (server, answered) = (&server, &answered);
                let mut rng = Rng::with_seed(round * CLIENTS + client);
                scope.spawn(move || {
                    let visits = (0..REQUESTS_PER_ROUND).filter(|_| visit(server, &mut rng));
                    answered.fetch_add(visits.count(), Relaxed);
                });
            }
        });
        let held = ["running", "waiting", "kv_pages_used", "state_slots_used"];
        eventually(|| held.iter().all(|name| server.metric(name) == 0));
        live_bytes.push(LIVE_BYTES.load(Relaxed));
    }
    let counts = ["preemptions_total", "cached_tokens_total", "replies_total{end=\"cancelled\"}"];
    let (answered, counts) = (answered.into_inner(), counts.map(|name| server.metric(name)));
    println!("{answered} answered; pre-empted, cached, cancelled {counts:?}; bytes {live_bytes:?}");
    assert!(answered > 1000 && counts.iter().all(|&count| count > 0), "the run tested too little");
    // A leak of 200 bytes in each request would exceed this.
    assert!(live_bytes[ROUNDS as usize - 1] < live_bytes[0] + 300_000);
    server
}
