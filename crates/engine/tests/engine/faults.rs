//! One sequence's fault harms no other, at the time or later.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use ninfer_engine::{
    Drafter, Engine, Error, SamplingParams, SequenceEvent, SequenceRequest, StartedSequence, Task,
    TokenMask,
};
use ninfer_program::{
    Backend, Capacity, DrawFailure, Executor, InFlight, LogitsOutput, PAGE_TOKENS, Pass, Program,
    Span, Support,
};

use crate::hashing::{Hashing, next_token, program};
use crate::rig::{assert_nothing_is_held, capacity, request, start, step_with_failures, text};

type Answer<T> = Result<T, ninfer_program::Error>;

const DEVICE: Hashing = Hashing { free_mib: 1000 };

/// Stores a NaN the next time that a position is run. Each output that sees it is NaN.
#[derive(Default)]
struct Glitching {
    position: Arc<Mutex<Option<usize>>>,
}

struct Glitched {
    sound: Box<dyn Executor>,
    position: Arc<Mutex<Option<usize>>>,
    /// The pages, and the places in them, that hold a NaN.
    nans: HashSet<(u32, usize)>,
    in_flight: InFlight<Vec<LogitsOutput>>,
}

impl Backend for Glitching {
    fn description(&self) -> String {
        DEVICE.description()
    }

    fn support(&self) -> Support {
        DEVICE.support()
    }

    fn free_memory(&self) -> Answer<u64> {
        DEVICE.free_memory()
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> u64 {
        DEVICE.footprint(program, capacity)
    }

    fn preferred_step_tokens(&self) -> usize {
        DEVICE.preferred_step_tokens()
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Answer<Box<dyn Executor>> {
        let sound = DEVICE.load(program, capacity, progress)?;
        Ok(Box::new(Glitched {
            sound,
            position: self.position.clone(),
            nans: HashSet::new(),
            in_flight: InFlight::default(),
        }))
    }
}

impl Glitched {
    fn compute(&mut self, pass: Pass, spans: &[Span<'_>]) -> Answer<Vec<LogitsOutput>> {
        let mut outputs = self.sound.run_pass(pass, spans)?;
        let mut answers = outputs.iter_mut();
        for span in spans.iter().filter(|_| pass == Pass::Main) {
            let place = |at: usize| (span.block_table[at / PAGE_TOKENS], at % PAGE_TOKENS);
            for at in span.start..span.end() {
                match self.position.lock().unwrap().take_if(|position| *position == at) {
                    Some(_) => self.nans.insert(place(at)),
                    None => self.nans.remove(&place(at)),
                };
            }
            let first_nan = (0..span.end()).find(|&at| self.nans.contains(&place(at)));
            for (at, answer) in (span.end() - span.logit_rows.len()..span.end()).zip(&mut answers) {
                if first_nan.is_some_and(|first| first <= at) {
                    answer.logits.fill(f32::NAN);
                    answer.target_logprob = answer.target_logprob.and(Some(f32::NAN));
                    answer.drawn = answer.drawn.and(Some(Err(DrawFailure::NotFinite)));
                    for candidate in &mut answer.candidates {
                        candidate.logit = f32::NAN;
                    }
                }
            }
        }
        Ok(outputs)
    }
}

impl Executor for Glitched {
    fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Answer<()> {
        self.in_flight.check_idle()?;
        let outputs = self.compute(pass, spans)?;
        self.in_flight.set(outputs);
        Ok(())
    }

    fn collect(&mut self) -> Answer<Vec<LogitsOutput>> {
        self.in_flight.take()
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Answer<()> {
        self.sound.copy_state(from, to)
    }
}

struct Rig {
    engine: Engine,
    backend: Glitching,
}

impl Rig {
    fn new(recurrent: bool) -> Self {
        let backend = Glitching::default();
        let capacity = capacity(2000, 3, 100, 6);
        let engine = Engine::load(&backend, &program(recurrent), capacity, &|_| {}).unwrap();
        Self { engine, backend }
    }

    fn glitch_at(&self, position: usize) {
        *self.backend.position.lock().unwrap() = Some(position);
    }

    /// Starts a prompt whose first 128 tokens are its system prompt.
    fn start(&mut self, request: SequenceRequest) -> StartedSequence {
        let history_tokens = Some(request.prompt.tokens.len() - 1);
        start(&mut self.engine, SequenceRequest { history_tokens, preamble_tokens: 128, ..request })
    }

    /// Runs a prompt to its first token, and returns how many were cached.
    fn ask(&mut self, tokens: &[u32]) -> Result<usize, Error> {
        let StartedSequence { id, cached_tokens } = self.start(request(tokens.to_vec()));
        let mut events = Ok(Vec::new());
        while events.as_ref().is_ok_and(Vec::is_empty) {
            events = self.engine.step();
        }
        self.engine.finish(id);
        assert_eq!(events?, [SequenceEvent::Token(id, next_token(tokens))]);
        Ok(cached_tokens)
    }
}

#[test]
fn a_failure_of_any_kind_ends_one_sequence_and_the_other_goes_on_unchanged() {
    let open = SamplingParams { top_k: 0, temperature: 1.0, ..SamplingParams::GREEDY };
    for drafter in [None, Some(Drafter::Ngram), Some(Drafter::Mtp)] {
        // In the prompt, at its end, and in the reply.
        for position in [420, 499, 510, 511] {
            for kind in ["plain", "open", "masked", "logprobs", "echo", "scored", "no token"] {
                let mut rig = Rig::new(position % 2 == 0);
                if let Some(drafter) = drafter {
                    rig.engine.speculate(drafter).unwrap();
                }
                let mut tokens = text(1, 20);
                let good = rig.start(request(tokens.clone())).id;
                let mut doomed = request(text(2, if kind == "scored" { 600 } else { 500 }));
                match kind {
                    "open" => doomed.task = Task::Generate(open),
                    "scored" => doomed.task = Task::Score(400),
                    "echo" => doomed.prompt_logprobs = Some(1),
                    "logprobs" => doomed.logprobs = Some(2),
                    _ => {}
                }
                let bad = rig.start(doomed).id;
                if matches!(kind, "masked" | "no token") {
                    let bits = if kind == "masked" { vec![0b0110] } else { Vec::new() };
                    rig.engine.set_grammar(bad, Some(Box::new(TokenMask::new(bits))));
                }

                let mut failures = Vec::new();
                while tokens.len() < 400 {
                    // A NaN in a draft that is rejected is written over, so it is put in again.
                    if kind != "no token" {
                        rig.glitch_at(position);
                    }
                    let outcome = step_with_failures(&mut rig.engine);
                    failures.extend(outcome.failures);
                    for event in outcome.events {
                        if matches!(event, SequenceEvent::Token(id, _) if id == good) {
                            assert_eq!(event, SequenceEvent::Token(good, next_token(&tokens)));
                            tokens.push(next_token(&tokens));
                        }
                    }
                }
                match (kind, &failures[..]) {
                    ("no token", [(id, Error::NoTokenAllowed)]) => assert_eq!(*id, bad),
                    (_, [(id, Error::NotFinite)]) if kind != "no token" => assert_eq!(*id, bad),
                    _ => panic!("{kind} at {position} with {drafter:?}: {failures:?}"),
                }
                rig.engine.finish(good);
                assert!(!rig.engine.is_busy());
                assert_nothing_is_held(&rig.engine);
            }
        }
    }
}

#[test]
fn what_a_failed_sequence_ran_is_forgotten_but_not_what_had_served_before() {
    for recurrent in [false, true] {
        let mut rig = Rig::new(recurrent);
        let [first, second] = [2, 3].map(|seed| [text(1, 128), text(seed, 300)].concat());
        rig.ask(&first).unwrap();
        rig.glitch_at(200);
        assert!(matches!(rig.ask(&second), Err(Error::NotFinite)));
        assert_eq!(rig.ask(&second).unwrap(), 128);
        assert_eq!(rig.ask(&first).unwrap(), 427);
    }
}

#[test]
fn a_nan_that_was_cached_unnoticed_fails_those_who_took_it_and_nobody_after() {
    for recurrent in [false, true] {
        let mut rig = Rig::new(recurrent);
        let short = [text(1, 128), text(2, 30)].concat();
        let long = [text(1, 128), text(3, 1500)].concat();
        rig.glitch_at(10);
        let slow = rig.start(request(long.clone())).id;
        rig.engine.step().unwrap();
        assert!(matches!(rig.ask(&short), Err(Error::NotFinite)));
        // The long prompt still holds the pages.
        assert_eq!(rig.ask(&short).unwrap(), 0);
        rig.engine.finish(slow);
        assert_eq!(rig.ask(&long).unwrap(), 128);
    }
}
