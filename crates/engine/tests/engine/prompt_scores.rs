//! The log-probabilities of a generating sequence's prompt.

use fastrand::Rng;
use ninfer_engine::{Admission, Drafter, Event, LogProbs, Prompt};

use crate::hashing::{VOCAB, log_prob, logits, next_token};
use crate::sharing::{GENERATE, engine, text};

fn check(scores: &[LogProbs], prompt: &[u32], alternatives: usize) {
    assert_eq!(scores.len(), prompt.len() - 1);
    for (at, LogProbs { drawn, top }) in (1..).zip(scores) {
        assert_eq!(*drawn, log_prob(&prompt[..=at]));
        assert_eq!(top.len(), alternatives.min(VOCAB));
        assert!(top.first().is_none_or(|best| best.0 == next_token(&prompt[..at])));
        let logits = logits(&prompt[..at]);
        for &(token, found) in top {
            let lead = logits[token as usize] - logits[prompt[at] as usize];
            assert_eq!(found, (drawn + lead).min(0.0));
        }
    }
}

#[test]
fn each_comes_once_before_the_first_token_whatever_is_cached_or_pre_empted() {
    let mut interrupted = 0;
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let mut engine = engine(seed % 2 == 0, 700, 3, 11, rng.usize(..3));
        if seed % 4 > 1 {
            engine.speculate(if rng.bool() { Drafter::Head } else { Drafter::Ngram }).unwrap();
        }
        // An older sequence has run the same text, and goes on until it needs the pages.
        let (older, mut older_left) = (engine.open().unwrap(), 150);
        engine.start(older, &Prompt::new(&text(1, 310), GENERATE)).unwrap();
        while engine.step().unwrap().is_empty() {}

        let prompt = text(1, if seed < 4 { 1 + seed as usize } else { rng.usize(300..500) });
        let alternatives = rng.usize(..6);
        let id = engine.open().unwrap();
        let scored =
            Prompt { prompt_log_probs: Some(alternatives), ..Prompt::new(&prompt, GENERATE) };
        assert_eq!(engine.start(id, &scored).unwrap(), 0);
        let forced = text(2, rng.usize(..3));
        engine.force(id, &forced).unwrap();

        let mut tokens = [&prompt[..], &forced].concat();
        let mut scores = Vec::new();
        while tokens.len() < prompt.len() + 20 {
            let cached = engine.cached(id);
            let events = engine.step().unwrap();
            interrupted += usize::from(engine.cached(id) < cached && cached < prompt.len());
            scores.extend(engine.take_prompt_log_probs(id));
            for event in events {
                if event == Event::Token(id, next_token(&tokens)) {
                    assert_eq!(scores.len(), prompt.len() - 1);
                    tokens.push(next_token(&tokens));
                    continue;
                }
                assert!(matches!(event, Event::Token(whose, _) if whose == older));
                older_left -= 1;
                if older_left == 0 {
                    engine.close(older);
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
    let (id, tokens) = (engine.open().unwrap(), text(1, 900));
    let plain = Prompt::new(&tokens, GENERATE);
    engine.start(id, &plain).unwrap();
    assert_eq!(engine.admission(&plain).unwrap(), Admission::AfterSharedPrefix);
    let scored = Prompt { prompt_log_probs: Some(1), ..plain };
    assert_eq!(engine.admission(&scored).unwrap(), Admission::Now);
}
