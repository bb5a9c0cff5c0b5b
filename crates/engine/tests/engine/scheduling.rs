//! Whose turn it is, who is pre-empted, and who gives up waiting.

use std::time::Instant;

use ninfer_engine::{Engine, Error, SequenceEvent, SequenceId, SequenceRequest, TokenMask};

use crate::hashing::next_token;
use crate::rig::{assert_nothing_is_held, engine, request, start, step_with_failures, text};

fn choices(count: u64) -> Vec<SequenceRequest> {
    (0..count).map(|seed| request(text(seed, 10))).collect()
}

/// The sequences that gain a token in the next step.
fn decoding(engine: &mut Engine) -> Vec<SequenceId> {
    let id = |event| match event {
        SequenceEvent::Token(id, _) | SequenceEvent::Scored(id, _) => id,
    };
    let mut ids: Vec<_> = engine.step().unwrap().into_iter().map(id).collect();
    ids.sort();
    ids
}

#[test]
fn a_large_group_gives_up_its_youngest_for_a_newcomer_and_has_it_back_afterwards() {
    let mut engine = engine(true, 700, 3, 100, 2);
    let large = engine.add_group(choices(5), None).unwrap();
    assert_eq!(decoding(&mut engine), large[..3]);

    let newcomer = engine.add(request(text(9, 10))).unwrap();
    assert_eq!(decoding(&mut engine), [large[0], large[1], newcomer]);
    let stats = engine.stats();
    assert_eq!((stats.running, stats.waiting, stats.preemptions), (3, 3, 1));

    engine.finish(newcomer);
    assert_eq!(decoding(&mut engine), large[..3]);
    for id in large {
        engine.finish(id);
    }
    assert_nothing_is_held(&engine);
}

#[test]
fn a_sequence_that_lost_its_pages_goes_on_before_any_that_has_not_started() {
    let mut engine = engine(false, 400, 2, 7, 0);
    let older = start(&mut engine, request(text(1, 100))).id;
    let younger = start(&mut engine, request(text(2, 100))).id;
    while engine.stats().preemptions == 0 {
        engine.step().unwrap();
    }
    // There would be room for this one.
    let newcomer = engine.add(request(text(3, 10))).unwrap();
    assert_eq!(decoding(&mut engine), [older]);

    engine.finish(older);
    engine.step().unwrap();
    assert_eq!(decoding(&mut engine), [younger, newcomer]);
}

#[test]
fn a_deadline_fails_only_a_group_that_has_found_no_room_at_all() {
    let mut engine = engine(false, 700, 1, 100, 0);
    let past = Some(Instant::now());
    let served = engine.add_group(choices(2), past).unwrap();
    let late = engine.add_group(choices(2), past).unwrap();
    let admissions = engine.admit().unwrap();
    assert_eq!(admissions.started[0].id, served[0]);
    assert_eq!(admissions.timed_out, late);

    engine.finish(served[0]);
    assert_eq!(decoding(&mut engine), [served[1]]);
}

#[test]
fn requests_may_come_while_a_step_is_submitted() {
    let mut engine = engine(false, 700, 2, 100, 0);
    let id = start(&mut engine, request(text(1, 10))).id;
    for token in 0..4 {
        engine.set_grammar(id, Some(Box::new(TokenMask::new(vec![1 << token]))));
        engine.submit().unwrap();
        engine.add(request(text(2, 10))).unwrap();
        assert_eq!(engine.collect().unwrap().events, [SequenceEvent::Token(id, token)]);
    }
    assert_eq!(engine.stats().waiting, 4);
}

#[test]
fn a_sequence_that_outgrows_the_whole_pool_fails_alone() {
    let mut engine = engine(false, 700, 2, 2, 0);
    let large = engine.add(request(text(1, 140))).unwrap();
    let small = engine.add(request(text(2, 10))).unwrap();
    let failures = step_with_failures(&mut engine).failures;
    assert!(matches!(failures[..], [(id, Error::OutOfPages)] if id == large));
    assert_eq!(decoding(&mut engine), [small]);
}

#[test]
fn the_model_reads_a_token_that_replaces_its_draw() {
    let mut engine = engine(true, 700, 1, 100, 1);
    let mut tokens = text(1, 60);
    let id = start(&mut engine, request(tokens.clone())).id;
    for token in text(2, 20) {
        assert_eq!(engine.step().unwrap(), [SequenceEvent::Token(id, next_token(&tokens))]);
        engine.replace_drawn(id, token).unwrap();
        tokens.push(token);
    }
}
