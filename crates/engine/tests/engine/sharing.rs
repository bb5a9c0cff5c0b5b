//! Sequences that share a pool and each other's prefixes.

use fastrand::Rng;
use ninfer_engine::{
    Admission, Context, Demand, Drafter, Engine, Error, Event, Prompt, Sampling, SequenceId,
    Sharing, Task,
};
use ninfer_program::{Capacity, SwapSpace};

use crate::hashing::{Hashing, VOCAB, next_token, program};

pub(crate) const GENERATE: Task = Task::Generate(Sampling::GREEDY);

pub(crate) fn capacity(context: usize, sequences: usize, pages: usize, spare: usize) -> Capacity {
    Capacity {
        tokens: 150,
        spans: sequences,
        logit_rows: 4 * sequences,
        context,
        pages,
        slots: sequences + spare,
        drafts: 3,
        kv: Default::default(),
    }
}

pub(crate) fn engine(
    recurrent: bool,
    context: usize,
    sequences: usize,
    pages: usize,
    spare: usize,
) -> Engine {
    let capacity = capacity(context, sequences, pages, spare);
    let backend = Hashing { free_mib: 1000 };
    let mut engine = Engine::load(&backend, &program(recurrent), capacity, &|_| {}).unwrap();
    engine.share_prefixes();
    engine
}

pub(crate) fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed);
    (0..length).map(|_| rng.u32(..VOCAB as u32)).collect()
}

/// Starts a prompt whose last five tokens open the model's turn. Returns how many were cached.
pub(crate) fn start(engine: &mut Engine, tokens: &[u32], system: usize) -> (SequenceId, usize) {
    let (id, checkpoint) = (engine.open().unwrap(), tokens.len().checked_sub(5));
    let cached = engine.start(id, &Prompt { checkpoint, ..Prompt::new(tokens, GENERATE) }).unwrap();
    engine.expect_sharing(id, system).unwrap();
    (id, cached)
}

/// Adds an answer of `length` to `tokens`, and returns how many were cached.
pub(crate) fn ask(
    engine: &mut Engine,
    tokens: &mut Vec<u32>,
    system: usize,
    length: usize,
) -> usize {
    let (id, cached) = start(engine, tokens, system);
    let end = tokens.len() + length;
    while tokens.len() < end {
        for event in engine.step().unwrap() {
            assert_eq!(event, Event::Token(id, next_token(tokens)));
            tokens.push(next_token(tokens));
        }
    }
    engine.close(id);
    cached
}

#[test]
fn under_pressure_everyone_gets_what_they_would_alone_and_everything_comes_back() {
    let (mut preemptions, mut reused, mut accepted, mut spilled) = (0, 0, 0, [0; 2]);
    for seed in 0..36 {
        let mut rng = Rng::with_seed(seed);
        let mut engine = engine(seed % 3 > 0, 700, 6, rng.usize(11..16), rng.usize(..5));
        if seed % 2 == 1 {
            engine.reserve_swap(SwapSpace { pages: rng.usize(1..30), slots: rng.usize(..6) });
        }
        if seed % 4 > 1 {
            engine.speculate(if rng.bool() { Drafter::Head } else { Drafter::Ngram }).unwrap();
        }
        let mut past = vec![text(1, 300), text(2, 70), Vec::new()];
        let mut running: Vec<(SequenceId, Vec<u32>, usize)> = Vec::new();
        let mut suspended = Vec::new();
        for round in 0.. {
            if !running.is_empty() && rng.u8(..40) == 0 {
                let run = running.remove(rng.usize(..running.len()));
                engine.suspend(run.0);
                suspended.push(run);
            } else if rng.u8(..10) == 0 {
                running.extend(suspended.pop_if(|run| engine.try_resume(run.0).unwrap()));
            }
            let mut tokens = past[rng.usize(..past.len())].clone();
            tokens.truncate(if rng.bool() { 450 } else { rng.usize(..450) });
            tokens.extend(text(rng.u64(..3), rng.usize(1..50)));
            if round < 600
                && engine.admission(&Prompt::new(&tokens, GENERATE)).unwrap() == Admission::Now
            {
                let (id, cached) = start(&mut engine, &tokens, rng.usize(..300));
                reused += cached;
                running.push((id, tokens, rng.usize(1..250)));
            }
            for event in engine.step().unwrap() {
                let Event::Token(id, token) = event else { panic!("nothing is scored") };
                let (_, tokens, left) = running.iter_mut().find(|run| run.0 == id).unwrap();
                assert_eq!(token, next_token(tokens), "seed {seed}");
                tokens.push(token);
                *left -= 1;
            }
            for (id, tokens, _) in running.extract_if(.., |run| run.2 == 0 || rng.u16(..400) == 0) {
                accepted += engine.drafts(id).accepted;
                engine.close(id);
                past.push(tokens);
            }
            assert!(round < 5000, "seed {seed} makes no progress");
            if round >= 600 && running.is_empty() && suspended.is_empty() {
                break;
            }
        }
        let usage = engine.usage();
        assert_eq!((usage.used_pages, usage.used_slots), (0, 0));
        preemptions += usage.preemptions;
        spilled = [spilled[0] + usage.spilled_pages, spilled[1] + usage.spilled_snapshots];
    }
    assert!(preemptions > 20 && reused > 10_000, "{preemptions} and {reused} test too little");
    assert!(
        accepted > 1000 && spilled[0] > 50 && spilled[1] > 5,
        "{accepted} and {spilled:?} test too little"
    );
}

#[test]
fn conversations_that_outgrow_the_device_come_back_from_the_host() {
    for recurrent in [false, true] {
        let second_turns = |spill| {
            let mut engine = engine(recurrent, 700, 1, 11, 1);
            engine.reserve_swap(spill);
            let mut conversations = [1, 2, 3, 4].map(|seed| text(seed, 600));
            conversations.iter_mut().for_each(|tokens| _ = ask(&mut engine, tokens, 0, 9));
            conversations.map(|mut tokens| ask(&mut engine, &mut tokens, 0, 9))
        };
        assert!(second_turns(SwapSpace::default()).iter().all(|&cached| cached <= 64));
        assert!(
            second_turns(SwapSpace { pages: 40, slots: 8 }).iter().all(|&cached| cached >= 595)
        );
    }
}

#[test]
fn a_conversation_resumes_at_its_answer_or_at_the_turn_that_was_rewritten() {
    for recurrent in [false, true] {
        let mut engine = engine(recurrent, 2000, 2, 100, 4);
        let mut tokens = text(1, 500);
        assert_eq!(ask(&mut engine, &mut tokens, 0, 100), 0);
        tokens.extend(text(2, 100));
        assert_eq!(ask(&mut engine, &mut tokens, 0, 100), 599);
        tokens.truncate(695);
        tokens.extend([VOCAB as u32 - 1 - text(2, 100)[95]; 50]);
        assert_eq!(ask(&mut engine, &mut tokens, 0, 1), 695);
    }
}

#[test]
fn a_second_conversation_shares_the_system_prompt_and_leaves_the_first_cached() {
    for recurrent in [false, true] {
        let mut engine = engine(recurrent, 2000, 2, 100, 4);
        let [first, mut second] = [2, 3].map(|seed| [text(1, 650), text(seed, 400)].concat());
        assert_eq!(ask(&mut engine, &mut first.clone(), 650, 9), 0);
        assert_eq!(ask(&mut engine, &mut second, 650, 9), 640);
        assert!(ask(&mut engine, &mut first.clone(), 650, 9) >= 1045);
    }
}

#[test]
fn a_snapshot_is_taken_where_two_prompts_parted() {
    let mut engine = engine(true, 2000, 2, 100, 4);
    let cached =
        [2, 3, 4].map(|seed| ask(&mut engine, &mut [text(1, 650), text(seed, 400)].concat(), 0, 1));
    assert_eq!(cached, [0, 0, 640]);
}

#[test]
fn a_busy_conversation_does_not_push_out_an_idle_ones_snapshot() {
    let mut engine = engine(true, 4000, 1, 100, 5);
    let (idle, mut busy) = (text(1, 200), text(2, 200));
    ask(&mut engine, &mut idle.clone(), 0, 1);
    for turn in 0..12 {
        ask(&mut engine, &mut busy, 0, 100);
        busy.extend(text(turn, 100));
    }
    assert_eq!(ask(&mut engine, &mut idle.clone(), 0, 1), 195);
}

#[test]
fn prompts_that_arrive_together_run_their_shared_part_once() {
    for recurrent in [false, true] {
        let mut engine = engine(recurrent, 2000, 2, 100, 4);
        let [first, second] = [2, 3].map(|seed| [text(1, 650), text(seed, 400)].concat());
        start(&mut engine, &first, 0);
        assert_eq!(
            engine.admission(&Prompt::new(&text(4, 900), GENERATE)).unwrap(),
            Admission::Now
        );
        while engine.admission(&Prompt::new(&second, GENERATE)).unwrap()
            == Admission::AfterSharedPrefix
        {
            engine.step().unwrap();
        }
        assert_eq!(start(&mut engine, &second, 0).1, 640);
    }
}

#[test]
fn a_pool_takes_what_fits() {
    let fit = |free_mib, sharing| {
        let demand = Demand::new(Context::Largest { least: 1024, most: 8192 });
        let capacity = demand.fit_shared(&sharing, &Hashing { free_mib }, &program(true))?;
        Ok::<_, Error>((capacity.context, capacity.spans, capacity.pages, capacity.slots))
    };
    assert_eq!(fit(3033, Sharing::default()).unwrap(), (8192, 64, 2000, 128));
    assert_eq!(fit(105, Sharing::default()).unwrap(), (3584, 64, 56, 128));
    let given = Sharing { sequences: Some(3), pool_tokens: Some(4000), ..Sharing::default() };
    assert_eq!(fit(3033, given).unwrap(), (4000, 3, 63, 7));
    assert!(matches!(fit(60, given), Err(Error::PoolTooLarge { .. })));
}
