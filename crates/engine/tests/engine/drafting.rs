//! Drafts change the number of steps, and nothing else.

use fastrand::Rng;
use ninfer_engine::{Drafter, Drafts, Engine, Event, Prompt, Sampling, SequenceId, Task};

use crate::hashing::{VOCAB, logits};
use crate::sharing::{engine, text};

const WARM: Sampling = Sampling { temperature: 0.7, top_k: VOCAB, ..Sampling::GREEDY };

fn drafting(recurrent: bool, drafter: Option<Drafter>) -> Engine {
    let mut engine = engine(recurrent, 700, 2, 30, 2);
    drafter.into_iter().for_each(|drafter| engine.speculate(drafter).unwrap());
    engine
}

/// Generates `length` tokens, or up to the context, and calls `steer` after each.
fn generate(
    engine: &mut Engine,
    prompt: &[u32],
    sampling: Sampling,
    length: usize,
    mut steer: impl FnMut(&mut Engine, SequenceId),
) -> (Vec<u32>, Drafts) {
    let id = engine.open().unwrap();
    engine.start(id, &Prompt::new(prompt, Task::Generate(sampling))).unwrap();
    let mut output = Vec::new();
    while output.len() < length && engine.is_busy() {
        for event in engine.step().unwrap() {
            let Event::Token(_, token) = event else { panic!("nothing is scored") };
            output.push(token);
            steer(engine, id);
        }
    }
    let drafts = engine.drafts(id);
    engine.close(id);
    (output, drafts)
}

#[test]
fn the_output_is_the_plain_one_under_any_sampling_and_steering() {
    let penalised = Sampling { presence_penalty: 0.5, frequency_penalty: 0.3, top_k: 2, ..WARM };
    let repeats = Sampling { repetition_penalty: 1.4, repetition_window: Some(3), ..penalised };
    let settings = [Sampling::GREEDY, WARM, penalised, repeats, Sampling { top_k: 0, ..repeats }];
    for (seed, sampling) in (0..20).zip(settings.into_iter().cycle()) {
        let [plain, ngram, head] =
            [None, Some(Drafter::Ngram), Some(Drafter::Head)].map(|drafter| {
                let (mut rng, mut log_probs) = (Rng::with_seed(seed), Vec::new());
                let steer = |engine: &mut Engine, id| {
                    log_probs.extend(engine.take_log_probs(id));
                    match rng.u8(..60) {
                        0 => engine.force(id, &text(rng.u64(..), rng.usize(1..3))).unwrap(),
                        1 => engine.ban(id, &[rng.u32(..VOCAB as u32)]),
                        2 => engine.restrict(id, Some(vec![0b1101])),
                        3 => engine.bias(id, &[(1, rng.f32() - 0.5)]).unwrap(),
                        4 if seed > 8 => engine.keep_log_probs(id, 2),
                        5..9 => engine.ban(id, &[]),
                        9..13 => engine.restrict(id, None),
                        _ => {}
                    }
                };
                let mut engine = drafting(seed % 2 == 0, drafter);
                let (output, drafts) = generate(
                    &mut engine,
                    &text(seed, 200),
                    Sampling { seed, ..sampling },
                    999,
                    steer,
                );
                assert_eq!(drafts.accepted > 20, drafter.is_some(), "{drafts:?}");
                (output, log_probs)
            });
        assert!(plain == ngram && plain == head, "seed {seed}");
    }
}

#[test]
fn the_head_sees_every_position_also_of_an_earlier_turn() {
    for recurrent in [false, true] {
        let mut engine = drafting(recurrent, Some(Drafter::Head));
        let mut tokens = text(1, 301);
        // A turn of one token leaves before the head has run over its last chunk.
        for length in [1, 130, 230] {
            let (output, drafts) =
                generate(&mut engine, &tokens, Sampling::GREEDY, length, |_, _| {});
            // Three guesses, each right three times in four, are accepted 58% of the time.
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
    for drafter in [Drafter::Ngram, Drafter::Head] {
        let mut engine = drafting(true, Some(drafter));
        // The first token comes from the prompt's step, and the next two from the first with drafts.
        let (mut counts, mut accepted) = ([0.0; VOCAB * VOCAB], 0);
        for seed in 0..DRAWS {
            let (output, drafts) =
                generate(&mut engine, &prompt, Sampling { seed, ..WARM }, 3, |_, _| {});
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
