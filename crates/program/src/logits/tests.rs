//! Holds the definition to plain arithmetic on sorted logits.

use fastrand::Rng;

use super::*;

const WARM: Draw<'static> = Draw { temperature: 1.0, top_k: 0, ..Draw::GREEDY };

fn sorted(logits: &[f32]) -> Vec<Candidate> {
    let mut all: Vec<_> =
        (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit }).collect();
    all.sort_by(Candidate::by_rank);
    all
}

/// Each token's chance, by the words of [`Draw`]'s fields.
fn chances(draw: &Draw<'_>, logits: &[f32]) -> Vec<f64> {
    let mut ranked = sorted(logits);
    ranked.truncate(if draw.top_k == 0 { usize::MAX } else { draw.top_k });
    let weight = |it: &Candidate| {
        (f64::from(it.logit - ranked[0].logit) / f64::from(draw.temperature)).exp()
    };
    let enough = f64::from(draw.top_p) * ranked.iter().map(weight).sum::<f64>();
    let mut chances = vec![0.0; logits.len()];
    let mut total = 0.0;
    for candidate in ranked.iter().filter(|it| weight(it) >= f64::from(draw.min_p)) {
        if total == 0.0 || total < enough {
            chances[candidate.token as usize] = weight(candidate);
            total += weight(candidate);
        }
    }
    chances.iter().map(|chance| chance / total).collect()
}

#[test]
fn ranking_equals_a_full_sort() {
    let mut rng = Rng::with_seed(1);
    let logits: Vec<f32> = (0..5000).map(|_| f32::from(rng.u8(..))).collect();
    for count in [0, 1, 20, 64] {
        assert_eq!(Ranking::of(&logits, count), sorted(&logits)[..count]);
    }
    assert_eq!(Ranking::of(&logits[..3], 20), sorted(&logits[..3]));
}

/// Evenly spaced shares fall on each token in proportion to its chance, give or take one.
#[test]
fn narrow_and_wide_draws_give_each_token_its_chance() {
    const SHARES: u32 = 400;
    for seed in 0..120 {
        let mut rng = Rng::with_seed(seed);
        // Few levels make ties, and an outlier stretches the range.
        let levels = rng.choice([1, 5, 10_000]).unwrap();
        let level = |rng: &mut Rng| rng.u32(..levels) as f32 * 6.0 / levels as f32 - 3.0;
        let mut logits: Vec<f32> = (0..rng.usize(3..150)).map(|_| level(&mut rng)).collect();
        logits[0] = rng.choice([0.0, -1e6, f32::MIN]).unwrap();
        logits[1] = rng.choice([-0.0, f32::NEG_INFINITY]).unwrap();
        let draw = Draw {
            top_k: rng.usize(..130) * rng.usize(..2),
            temperature: (0.2 + rng.f32()) * rng.choice([1.0, 1.0, 1e-30, 30.0]).unwrap(),
            top_p: rng.choice([0.0, 0.371, 0.913, 1.0]).unwrap(),
            min_p: rng.choice([0.0, 0.1, 1.0]).unwrap(),
            ..WARM
        };
        let mut counts = vec![0.0; logits.len()];
        for step in 0..SHARES {
            let share = (f64::from(step) + 0.5) / f64::from(SHARES);
            counts[Draw { share, ..draw }.choose(&logits).unwrap() as usize] += 1.0;
        }
        for (count, chance) in counts.into_iter().zip(chances(&draw, &logits)) {
            let is_near = (count - chance * f64::from(SHARES)).abs() <= 1.01;
            assert!(is_near && (chance > 0.0 || count == 0.0), "seed {seed}: {count}, {chance}");
        }
    }
}

#[test]
fn top_k_holds_at_any_temperature() {
    let logits: Vec<f32> = (0..1000).map(|token| token as f32 / 100.0).collect();
    for temperature in [1.0, 1e6, f32::MAX] {
        let draw = |share| Draw { top_k: 100, temperature, share, ..WARM }.choose(&logits);
        assert_eq!([draw(0.0), draw(0.999_999)], [Ok(900), Ok(999)]);
    }
}

#[test]
fn the_repetition_penalty_comes_before_the_biases_and_the_mask() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let logits: Vec<f32> = (0..200).map(|_| rng.f32() * 6.0 - 3.0).collect();
        // Both bit sets may end before the vocabulary does, or after it.
        let [repeated, allowed] =
            [(); 2].map(|()| Vec::from_iter((0..rng.usize(1..9)).map(|_| rng.u32(..))));
        let has = |words: &[u32], token: usize| {
            words.get(token / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
        };
        let penalty = rng.choice([0.6, 1.1, 3.0]).unwrap();
        let amounts = [-2.0, 4.0, f32::NEG_INFINITY];
        let logit_bias: Vec<_> =
            (0..200).step_by(7).map(|token| (token, rng.choice(amounts).unwrap())).collect();

        let mut expected = logits.clone();
        for (token, logit) in expected.iter_mut().enumerate() {
            if has(&repeated, token) {
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
            *logit += if token % 7 == 0 { logit_bias[token / 7].1 } else { 0.0 };
            *logit = if has(&allowed, token) { *logit } else { f32::NEG_INFINITY };
        }
        let plain = Draw { top_k: rng.choice([0, 5, 70]).unwrap(), share: rng.f64(), ..WARM };
        let steered = Draw {
            repetition: Some(Repetition { penalty, tokens: &repeated }),
            logit_bias: &logit_bias,
            mask: Some(&TokenMask::new(allowed)),
            ..plain
        };
        assert_eq!(steered.choose(&logits).unwrap(), plain.choose(&expected).unwrap(), "{seed}");
    }
}

#[test]
fn logprobs_ignore_what_steered_the_draw() {
    let draw = Draw {
        repetition: Some(Repetition { penalty: 1.2, tokens: &[0b11] }),
        logit_bias: &[(0, 2.0), (3, f32::NEG_INFINITY)],
        mask: Some(&TokenMask::new(vec![0b1101])),
        wants_logprob: true,
        ..Draw::GREEDY
    };
    let request = LogitsRequest { top_k: 1, draw: Some(draw), ..LogitsRequest::default() };
    let output = request.answer(&[0.1f32, 0.4, 0.2, 0.3].map(|chance| chance.ln() + 1.0));
    assert_eq!((output.drawn, output.candidates[0].token), (Some(Ok(0)), 1));
    assert!((output.target_logprob.unwrap().exp() - 0.1).abs() < 1e-6);
    assert!((output.candidate_logprobs[0].exp() - 0.4).abs() < 1e-6);
}

#[test]
fn logits_that_give_no_distribution_fail_whatever_hides_them() {
    let one_among_many = |bad| [&[0.0; 300][..], &[bad]].concat();
    let spoiled = [
        vec![f32::NAN; 301],
        vec![f32::NEG_INFINITY; 301],
        one_among_many(-f32::NAN),
        one_among_many(f32::INFINITY),
    ];
    let first_only = TokenMask::new(vec![1]);
    for logits in spoiled {
        for (top_k, mask) in [(1, None), (0, None), (20, Some(&first_only))] {
            assert_eq!(Draw { top_k, mask, ..WARM }.choose(&logits), Err(DrawFailure::NotFinite));
        }
    }
}

#[test]
fn banning_every_token_is_a_failure_of_its_own() {
    let logit_bias = &[(1, f32::NEG_INFINITY)];
    let mask = Some(&TokenMask::new(vec![0b10]));
    for top_k in [1, 0] {
        let draw = Draw { top_k, logit_bias, mask, ..WARM };
        assert_eq!(draw.choose(&[0.0; 300]), Err(DrawFailure::NoTokenAllowed));
        let any = Some(&TokenMask::lazy(|| None));
        assert_eq!(Draw { mask: any, ..draw }.choose(&[0.0; 300]), Ok(0));
    }
}
