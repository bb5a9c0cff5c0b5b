//! Speculative decoding changes the number of steps, and nothing else.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use ninfer_engine::{
    DraftStats, Drafter, Engine, Grammar, SamplingParams, SequenceEvent, SequenceId,
    SequenceRequest, Task, TokenMask,
};

use crate::hashing::{VOCAB, logits};
use crate::rig::{engine, request, text};

const WARM: SamplingParams =
    SamplingParams { temperature: 0.7, top_k: VOCAB, ..SamplingParams::GREEDY };

fn speculating(recurrent: bool, drafter: Option<Drafter>) -> Engine {
    let mut engine = engine(recurrent, 700, 2, 30, 2);
    if let Some(drafter) = drafter {
        engine.speculate(drafter).unwrap();
    }
    engine
}

fn sampled(prompt: &[u32], params: SamplingParams) -> SequenceRequest {
    SequenceRequest { task: Task::Generate(params), ..request(prompt.to_vec()) }
}

/// Generates `length` tokens, or up to the context, and calls `steer` after each.
fn generate(
    engine: &mut Engine,
    request: SequenceRequest,
    length: usize,
    mut steer: impl FnMut(&mut Engine, SequenceId),
) -> (Vec<u32>, DraftStats) {
    let id = engine.add(request).unwrap();
    let mut output = Vec::new();
    while output.len() < length && engine.is_busy() {
        for event in engine.step().unwrap() {
            let SequenceEvent::Token(_, token) = event else { panic!("nothing is scored") };
            output.push(token);
            steer(engine, id);
        }
    }
    let drafts = engine.draft_stats(id);
    engine.finish(id);
    (output, drafts)
}

#[test]
fn the_output_is_the_plain_one_under_any_sampling_and_steering() {
    let penalised =
        SamplingParams { presence_penalty: 0.5, frequency_penalty: 0.3, top_k: 2, ..WARM };
    let repeats =
        SamplingParams { repetition_penalty: 1.4, repetition_window: Some(3), ..penalised };
    let settings =
        [SamplingParams::GREEDY, WARM, penalised, repeats, SamplingParams { top_k: 0, ..repeats }];
    for (seed, sampling) in (0..20).zip(settings.into_iter().cycle()) {
        let [plain, ngram, mtp] = [None, Some(Drafter::Ngram), Some(Drafter::Mtp)].map(|drafter| {
            let mut rng = Rng::with_seed(seed);
            let request = SequenceRequest {
                logit_bias: (seed % 3 > 0).then(|| (1, rng.f32() - 0.5)).into_iter().collect(),
                logprobs: (seed > 8).then_some(2),
                ..sampled(&text(seed, 200), SamplingParams { seed, ..sampling })
            };
            let mut logprobs = Vec::new();
            let steer = |engine: &mut Engine, id| {
                logprobs.extend(engine.take_logprobs(id));
                match rng.u8(..60) {
                    0 => {
                        for token in text(rng.u64(..), rng.usize(1..3)) {
                            engine.force(id, token).unwrap();
                        }
                    }
                    1 => engine.ban(id, &[rng.u32(..VOCAB as u32)]),
                    2 => engine.set_grammar(id, Some(Box::new(TokenMask::new(vec![0b1101])))),
                    5..9 => engine.ban(id, &[]),
                    9..13 => engine.set_grammar(id, None),
                    _ => {}
                }
            };
            let mut engine = speculating(seed % 2 == 0, drafter);
            let (output, drafts) = generate(&mut engine, request, 999, steer);
            assert_eq!(drafts.accepted > 20, drafter.is_some(), "{drafts:?}");
            (output, logprobs)
        });
        assert!(plain == ngram && plain == mtp, "seed {seed}");
    }
}

/// Forbids each token at every fourth position.
#[derive(Debug)]
struct Rotation {
    position: Arc<AtomicUsize>,
    drops_drafts: bool,
}

impl Grammar for Rotation {
    fn allowed_drafts(&mut self, drafts: &[u32]) -> usize {
        let mut placed = (self.position.load(Relaxed)..).zip(drafts);
        let forbidden = placed.position(|(at, &token)| token as usize == at % VOCAB);
        forbidden.filter(|_| self.drops_drafts).unwrap_or(drafts.len())
    }

    fn masks(&mut self, position: usize, drafts: &[u32]) -> Vec<TokenMask> {
        assert_eq!(position, self.position.load(Relaxed));
        let positions = position..=position + drafts.len();
        positions.map(|at| TokenMask::new(vec![!(1 << (at % VOCAB))])).collect()
    }
}

#[test]
fn each_draft_has_its_own_mask_and_forbidden_drafts_are_not_verified() {
    let run = |drafter, drops_drafts| {
        let position = Arc::new(AtomicUsize::new(200));
        let mut grammar = Some(Rotation { position: position.clone(), drops_drafts });
        let steer = |engine: &mut Engine, id| {
            position.fetch_add(1, Relaxed);
            if let Some(grammar) = grammar.take() {
                engine.set_grammar(id, Some(Box::new(grammar)));
            }
        };
        generate(&mut speculating(true, drafter), sampled(&text(1, 200), WARM), 400, steer)
    };
    let (plain, _) = run(None, false);
    assert!((201..).zip(&plain[1..]).all(|(at, &token)| token as usize != at % VOCAB));
    let (output, all) = run(Some(Drafter::Mtp), false);
    assert_eq!(output, plain);
    let (output, allowed) = run(Some(Drafter::Mtp), true);
    assert_eq!(output, plain);
    let share = |drafts: DraftStats| drafts.accepted as f64 / drafts.drafted as f64;
    assert!(all.accepted > 20 && share(allowed) > 1.2 * share(all), "{all:?}, {allowed:?}");
}

#[test]
fn the_mtp_head_sees_every_position_also_of_an_earlier_turn() {
    for recurrent in [false, true] {
        let mut engine = speculating(recurrent, Some(Drafter::Mtp));
        let mut tokens = text(1, 301);
        // A turn of one token leaves before the head has run over its last chunk.
        for length in [1, 130, 230] {
            let (output, drafts) =
                generate(&mut engine, request(tokens.clone()), length, |_, _| {});
            // Three drafts, each right three times in four, are accepted 58% of the time.
            let share = drafts.accepted as f64 / drafts.drafted as f64;
            assert!(length == 1 || (0.45..0.7).contains(&share), "{drafts:?}");
            tokens.extend(output);
            tokens.extend(text(2, 9));
        }
    }
}

#[test]
fn sampled_tokens_keep_the_models_distribution() {
    const DRAWS: u64 = 4000;
    let prompt = text(3, 30);
    let chance = |tokens: &[u32], next: u32| {
        let weights: Vec<f64> =
            logits(tokens).iter().map(|&x| f64::from(x / WARM.temperature).exp()).collect();
        weights[next as usize] / weights.iter().sum::<f64>()
    };
    for drafter in [Drafter::Ngram, Drafter::Mtp] {
        let mut engine = speculating(true, Some(drafter));
        // The first token comes from the prompt's step, and the next two from the first with drafts.
        let mut counts = [0.0; VOCAB * VOCAB];
        let mut accepted = 0;
        for seed in 0..DRAWS {
            let (output, drafts) = generate(
                &mut engine,
                sampled(&prompt, SamplingParams { seed, ..WARM }),
                3,
                |_, _| {},
            );
            counts[output[1] as usize * VOCAB + output[2] as usize] += 1.0;
            accepted += drafts.accepted;
        }
        let chi_squared: f64 = (0..)
            .zip(counts)
            .map(|(cell, count): (u32, f64)| {
                let path = |first| {
                    let tokens =
                        [&prompt[..], &[first, cell / VOCAB as u32, cell % VOCAB as u32]].concat();
                    (prompt.len()..tokens.len())
                        .map(|at| chance(&tokens[..at], tokens[at]))
                        .product::<f64>()
                };
                let expected = DRAWS as f64 * (0..VOCAB as u32).map(path).sum::<f64>();
                (count - expected).powi(2) / expected
            })
            .sum();
        // The 99.9th percentile for 15 degrees of freedom.
        assert!(
            chi_squared < 37.7 && accepted > 50,
            "{drafter:?}: {chi_squared}, {accepted} accepted"
        );
    }
}
