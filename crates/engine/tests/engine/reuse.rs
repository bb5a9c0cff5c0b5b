//! Batched equals alone, chunked equals whole, and cached equals cold.

use fastrand::Rng;
use ninfer_engine::{
    ContextLength, Engine, EngineConfig, Error, SequenceEvent, SequenceId, SequenceRequest, Task,
};

use crate::hashing::{Hashing, VOCAB, logprob, next_token, program};
use crate::rig::{GENERATE, assert_nothing_is_held, request, start};

const CONTEXT: usize = 200;

fn engine(recurrent: bool, snapshots: bool, sequences: usize, step_tokens: usize) -> Engine {
    let backend = Hashing { free_mib: 1000 };
    let program = program(recurrent);
    let config = EngineConfig {
        sequences,
        snapshots,
        step_tokens: Some(step_tokens),
        ..EngineConfig::new(ContextLength::Exactly(CONTEXT))
    };
    Engine::load(&backend, &program, config.fit(&backend, &program).unwrap(), &|_| {}).unwrap()
}

/// What a caller knows of its conversation.
struct Caller {
    /// That of its latest prompt.
    id: SequenceId,
    cache_salt: u128,
    tokens: Vec<u32>,
    /// The next token to be scored, while scoring.
    scoring: Option<usize>,
}

impl Caller {
    /// Starts a prompt that has some of `tokens`, and then new ones.
    fn prompt(engine: &mut Engine, rng: &mut Rng, cache_salt: u128, mut tokens: Vec<u32>) -> Self {
        let kept = if rng.bool() { tokens.len() } else { rng.usize(..=tokens.len()) };
        tokens.truncate(kept.min(120));
        tokens.extend((0..rng.usize(1..70)).map(|_| rng.u32(..VOCAB as u32)));
        let scoring = (rng.u8(..4) == 0).then(|| rng.usize(1..=tokens.len()));
        let request = SequenceRequest {
            cache_salt: Some(cache_salt),
            history_tokens: rng.bool().then(|| rng.usize(..=tokens.len())),
            is_sole_conversation: true,
            ..SequenceRequest::new(tokens.clone(), scoring.map_or(GENERATE, Task::Score))
        };
        Self { id: start(engine, request).id, cache_salt, tokens, scoring }
    }

    fn check(&mut self, event: SequenceEvent) {
        match event {
            SequenceEvent::Token(id, token) if id == self.id => {
                assert_eq!((token, self.scoring), (next_token(&self.tokens), None));
                self.tokens.push(token);
            }
            SequenceEvent::Scored(id, found) if id == self.id => {
                let target = self.scoring.unwrap();
                assert_eq!(found, logprob(&self.tokens[..=target]));
                self.scoring = Some(target + 1);
            }
            _ => {}
        }
    }
}

#[test]
fn any_interleaving_gives_each_sequence_what_it_would_get_alone() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut engine = engine(seed % 3 > 0, seed % 3 > 1, 4, rng.usize(1..100));
        let mut callers: Vec<Caller> = Vec::new();
        for _ in 0..300 {
            let chosen = rng.usize(..4);
            match (rng.u8(..12), callers.get_mut(chosen)) {
                (0..2, None) => {
                    let cache_salt = rng.u128(..);
                    callers.push(Caller::prompt(&mut engine, &mut rng, cache_salt, Vec::new()));
                }
                (0..2, Some(caller)) => {
                    engine.finish(caller.id);
                    let tokens = caller.tokens.clone();
                    *caller = Caller::prompt(&mut engine, &mut rng, caller.cache_salt, tokens);
                }
                (2, Some(_)) => engine.finish(callers.remove(chosen).id),
                (3, Some(caller)) if caller.scoring.is_none() && caller.tokens.len() < 190 => {
                    for token in [1, 2] {
                        caller.tokens.push(token);
                        engine.force(caller.id, token).unwrap();
                    }
                }
                _ => step(&mut engine, &mut callers),
            }
        }

        while engine.is_busy() {
            step(&mut engine, &mut callers);
        }
        for Caller { id, tokens, scoring, .. } in callers {
            assert_eq!(scoring.unwrap_or(CONTEXT), tokens.len(), "seed {seed} left work undone");
            engine.finish(id);
        }
        assert_nothing_is_held(&engine);
    }
}

fn step(engine: &mut Engine, callers: &mut [Caller]) {
    for event in engine.step().unwrap() {
        for caller in callers.iter_mut() {
            caller.check(event);
        }
    }
}

/// How much of a second prompt is reused, when it shares 30 tokens with a first of 40 whose history
/// ends at 25.
fn reused(recurrent: bool, snapshots: bool) -> usize {
    let mut engine = engine(recurrent, snapshots, 1, 16);
    let first = SequenceRequest { history_tokens: Some(25), ..request(vec![1; 40]) };
    let id = start(&mut engine, first).id;
    while engine.step().unwrap().is_empty() {}
    engine.finish(id);
    start(&mut engine, request([[1; 30], [2; 30]].concat())).cached_tokens
}

#[test]
fn a_cache_is_reused_as_far_as_it_can_be_taken_back() {
    assert_eq!([reused(false, false), reused(true, true), reused(true, false)], [30, 25, 0]);
}

#[test]
fn bad_prompts_are_refused_and_too_many_sequences_wait() {
    let mut engine = engine(false, false, 1, 16);
    let mut add = |tokens: &[u32], task| engine.add(SequenceRequest::new(tokens.to_vec(), task));
    assert!(matches!(add(&[], GENERATE), Err(Error::EmptyPrompt)));
    assert!(matches!(add(&[0, 4], GENERATE), Err(Error::UnknownToken { token: 4, vocab: 4 })));
    let too_long = add(&[0; CONTEXT], GENERATE);
    assert!(matches!(too_long, Err(Error::PromptTooLong { tokens: CONTEXT, context: CONTEXT })));
    for _ in 0..2 {
        add(&[0; CONTEXT], Task::Score(1)).unwrap();
    }
    assert_eq!(engine.admit().unwrap().started.len(), 1);
    assert_eq!(engine.stats().waiting, 1);
}
