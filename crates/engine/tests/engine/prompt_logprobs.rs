//! The logprobs of a generating sequence's prompt.

use fastrand::Rng;
use ninfer_engine::{Drafter, Logprobs, SequenceEvent, SequenceRequest, StartedSequence};

use crate::hashing::{VOCAB, logits, logprob, next_token};
use crate::rig::{engine, request, start, text};

fn check(scores: &[Logprobs], prompt: &[u32], alternatives: usize) {
    assert_eq!(scores.len(), prompt.len() - 1);
    for (at, Logprobs { chosen, top }) in (1..).zip(scores) {
        assert_eq!(*chosen, logprob(&prompt[..=at]));
        assert_eq!(top.len(), alternatives.min(VOCAB));
        assert!(top.first().is_none_or(|best| best.0 == next_token(&prompt[..at])));
        let logits = logits(&prompt[..at]);
        let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
        for &(token, found) in top {
            assert!((found - (logits[token as usize] - total.ln())).abs() < 1e-5);
        }
    }
}

#[test]
fn each_comes_once_before_the_first_token_whatever_is_cached_or_pre_empted() {
    let mut interrupted = 0;
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let mut engine = engine(seed % 2 == 0, 700, 3, 14, rng.usize(..3));
        if seed % 4 > 1 {
            engine.speculate(if rng.bool() { Drafter::Mtp } else { Drafter::Ngram }).unwrap();
        }
        // An older sequence has run the same text. Midway it grows until it needs the pages.
        let older = start(&mut engine, request(text(1, 310))).id;
        let mut older_left = 100;
        let mut older_burst = text(3, 250);
        while engine.step().unwrap().is_empty() {}

        let prompt = text(1, if seed < 4 { 1 + seed as usize } else { rng.usize(400..500) });
        let alternatives = rng.usize(..6);
        let scored =
            SequenceRequest { prompt_logprobs: Some(alternatives), ..request(prompt.clone()) };
        let StartedSequence { id, cached_tokens } = start(&mut engine, scored);
        assert_eq!(cached_tokens, 0);
        let forced = text(2, rng.usize(..3));
        for &token in &forced {
            engine.force(id, token).unwrap();
        }

        let mut tokens = [&prompt[..], &forced].concat();
        let mut scores = Vec::new();
        while tokens.len() < prompt.len() + 20 {
            let computed = engine.computed_tokens(id);
            if computed >= 330 && older_left > 0 {
                for token in older_burst.drain(..) {
                    engine.force(older, token).unwrap();
                }
            }
            let events = engine.step().unwrap();
            interrupted +=
                usize::from(engine.computed_tokens(id) < computed && computed < prompt.len());
            scores.extend(engine.take_prompt_logprobs(id));
            for event in events {
                if event == SequenceEvent::Token(id, next_token(&tokens)) {
                    assert_eq!(scores.len(), prompt.len() - 1);
                    tokens.push(next_token(&tokens));
                    continue;
                }
                assert!(matches!(event, SequenceEvent::Token(whose, _) if whose == older));
                older_left -= 1;
                if older_left == 0 {
                    engine.finish(older);
                }
            }
        }
        check(&scores, &prompt, alternatives);
    }
    assert!(interrupted > 10, "{interrupted} pre-emptions test too little");
}

#[test]
fn a_prompt_that_is_scored_waits_for_no_shared_prefix() {
    let mut engine = engine(false, 2000, 2, 100, 0);
    let plain = request(text(1, 900));
    start(&mut engine, plain.clone());
    engine.add(plain.clone()).unwrap();
    assert_eq!(engine.admit().unwrap().started, []);
    start(&mut engine, SequenceRequest { prompt_logprobs: Some(1), ..plain });
}
