//! Batched equals alone, chunked equals whole, and cached equals cold.

use fastrand::Rng;
use ninfer_engine::{Context, Demand, Engine, Error, Event, Prompt, Sampling, SequenceId, Task};

use crate::hashing::{Hashing, VOCAB, log_prob, next_token, program};

const CONTEXT: usize = 200;
const GENERATE: Task = Task::Generate(Sampling::GREEDY);

fn engine(recurrent: bool, snapshots: bool, sequences: usize, step_tokens: usize) -> Engine {
    let (backend, program) = (Hashing { free_mib: 1000 }, program(recurrent));
    let mut demand = Demand::new(Context::Exactly(CONTEXT));
    demand.sequences = sequences;
    demand.snapshots = snapshots;
    demand.step_tokens = Some(step_tokens);
    Engine::load(&backend, &program, demand.fit(&backend, &program).unwrap(), &|_| {}).unwrap()
}

/// What a caller knows of one sequence.
struct Caller {
    id: SequenceId,
    tokens: Vec<u32>,
    /// The next token to be scored, while scoring.
    scoring: Option<usize>,
}

impl Caller {
    fn prompt_again(&mut self, engine: &mut Engine, rng: &mut Rng) {
        let kept = if rng.bool() { self.tokens.len() } else { rng.usize(..=self.tokens.len()) };
        self.tokens.truncate(kept.min(120));
        self.tokens.extend((0..rng.usize(1..70)).map(|_| rng.u32(..VOCAB as u32)));
        self.scoring = (rng.u8(..4) == 0).then(|| rng.usize(1..=self.tokens.len()));
        let task = self.scoring.map_or(GENERATE, Task::Score);
        let checkpoint = rng.bool().then(|| rng.usize(..=self.tokens.len()));
        engine.start(self.id, &Prompt { checkpoint, ..Prompt::new(&self.tokens, task) }).unwrap();
    }

    fn check(&mut self, event: Event) {
        match event {
            Event::Token(id, token) if id == self.id => {
                assert_eq!((token, self.scoring), (next_token(&self.tokens), None));
                self.tokens.push(token);
            }
            Event::Scored(id, found) if id == self.id => {
                let target = self.scoring.unwrap();
                assert_eq!(found, log_prob(&self.tokens[..=target]));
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
                    let mut caller =
                        Caller { id: engine.open().unwrap(), tokens: vec![], scoring: None };
                    caller.prompt_again(&mut engine, &mut rng);
                    callers.push(caller);
                }
                (0..2, Some(caller)) => caller.prompt_again(&mut engine, &mut rng),
                (2, Some(_)) => engine.close(callers.remove(chosen).id),
                (3, Some(caller)) if caller.scoring.is_none() && caller.tokens.len() < 190 => {
                    caller.tokens.extend([1, 2]);
                    engine.force(caller.id, &[1, 2]).unwrap();
                }
                _ => {
                    for event in engine.step().unwrap() {
                        callers.iter_mut().for_each(|caller| caller.check(event));
                    }
                }
            }
        }

        while engine.is_busy() {
            for event in engine.step().unwrap() {
                callers.iter_mut().for_each(|caller| caller.check(event));
            }
        }
        for Caller { id, tokens, scoring } in callers {
            assert_eq!(scoring.unwrap_or(CONTEXT), tokens.len(), "seed {seed} left work undone");
            engine.close(id);
        }
        assert_eq!(engine.free_pages(), engine.capacity().pages);
    }
}

/// How much of a second prompt is reused, when it shares 30 tokens with a first of 40 whose
/// checkpoint is at 25.
fn reused(recurrent: bool, snapshots: bool) -> usize {
    let mut engine = engine(recurrent, snapshots, 1, 16);
    let id = engine.open().unwrap();
    engine.start(id, &Prompt { checkpoint: Some(25), ..Prompt::new(&[1; 40], GENERATE) }).unwrap();
    while engine.step().unwrap().is_empty() {}
    engine.start(id, &Prompt::new(&[[1; 30], [2; 30]].concat(), GENERATE)).unwrap()
}

#[test]
fn a_cache_is_reused_as_far_as_it_can_be_taken_back() {
    assert_eq!([reused(false, false), reused(true, true), reused(true, false)], [30, 25, 0]);
}

#[test]
fn bad_prompts_and_too_many_sequences_are_refused() {
    let mut engine = engine(false, false, 1, 16);
    let id = engine.open().unwrap();
    assert!(matches!(engine.open(), Err(Error::Exhausted("sequence"))));
    let mut start = |tokens: &[u32], task| engine.start(id, &Prompt::new(tokens, task));
    assert!(matches!(start(&[], GENERATE), Err(Error::EmptyPrompt)));
    assert!(matches!(start(&[0, 4], GENERATE), Err(Error::UnknownToken { token: 4, vocab: 4 })));
    let too_long = start(&[0; CONTEXT], GENERATE);
    assert!(matches!(too_long, Err(Error::PromptTooLong { tokens: CONTEXT, context: CONTEXT })));
    assert!(start(&[0; CONTEXT], Task::Score(1)).is_ok());
}
