//! Draws from outputs that a back end could have given.

use fastrand::Rng;

use super::*;

const PLAIN: SamplingParams =
    SamplingParams { top_k: 4, temperature: 1.0, ..SamplingParams::GREEDY };

fn sampler(params: SamplingParams) -> Sampler {
    Sampler::new(params, std::iter::empty())
}

/// What a back end says to the sampler's request.
fn output_for(sampler: &Sampler, logits: &[f32]) -> LogitsOutput {
    let request = sampler.logits_request();
    let mut logits = logits.to_vec();
    for &(token, amount) in request.logit_bias {
        logits[token as usize] += amount;
    }
    LogitsOutput {
        candidates: rank(all(&logits), request.top_k),
        logits: if request.all_logits { logits } else { Vec::new() },
        target_logprob: None,
    }
}

fn draw(sampler: &mut Sampler, logits: &[f32], position: usize) -> Result<u32, Error> {
    sampler.draw(output_for(sampler, logits), position)
}

/// How often each of four tokens is drawn, when their probabilities are 0.1, 0.4, 0.2 and 0.3.
fn assert_shares(params: SamplingParams, expected: [f64; 4]) {
    const DRAWS: usize = 40_000;
    let mut sampler = sampler(params);
    let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
    let output = output_for(&sampler, &logits);
    let mut counts = [0; 4];
    for position in 0..DRAWS {
        counts[sampler.draw(output.clone(), position).unwrap() as usize] += 1;
    }
    for (count, expected) in counts.into_iter().zip(expected) {
        let share = f64::from(count) / DRAWS as f64;
        let sigma = (expected * (1.0 - expected) / DRAWS as f64).sqrt();
        assert!((share - expected).abs() <= 4.0 * sigma, "{params:?}: {counts:?}");
    }
}

#[test]
fn draws_follow_the_filtered_distribution() {
    let best_two = [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0];
    assert_shares(PLAIN, [0.1, 0.4, 0.2, 0.3]);
    for top_k in [0, 1000, usize::MAX] {
        assert_shares(SamplingParams { top_k, ..PLAIN }, [0.1, 0.4, 0.2, 0.3]);
    }
    assert_shares(
        SamplingParams { temperature: 0.5, ..PLAIN },
        [1.0, 16.0, 4.0, 9.0].map(|x| x / 30.0),
    );
    assert_shares(SamplingParams { top_k: 2, ..PLAIN }, best_two);
    assert_shares(SamplingParams { min_p: 0.6, ..PLAIN }, best_two);
    assert_shares(SamplingParams { top_p: 0.65, ..PLAIN }, best_two);
    assert_shares(SamplingParams { top_p: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
    assert_shares(SamplingParams { temperature: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn top_p_is_a_share_of_the_top_k_total() {
    assert_shares(SamplingParams { top_k: 2, top_p: 0.5, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn penalties_count_presence_once_and_frequency_each_time() {
    let params = SamplingParams { presence_penalty: 1.5, frequency_penalty: 0.25, ..PLAIN };
    let mut sampler = sampler(params);
    for token in [9, 2, 9, 9] {
        sampler.record(token);
    }
    assert_eq!(sampler.logits_request().logit_bias, [(2, -1.75), (9, -2.25)]);
}

#[test]
fn logprobs_ignore_what_steered_the_draw() {
    let mut sampler =
        Sampler::new(SamplingParams { repetition_penalty: 1.2, ..SamplingParams::GREEDY }, 0..2);
    sampler.add_bias(0, 2.0);
    sampler.ban(&[3]);
    sampler.mask = TokenMask::Bits(vec![0b1101]);
    sampler.top_logprobs = Some(1);
    let logits = [0.1, 0.4, 0.2, 0.3].map(f32::ln);
    assert_eq!(draw(&mut sampler, &logits, 0).unwrap(), 0);
    let Logprobs { chosen, top } = sampler.logprobs.unwrap();
    assert!((chosen.exp() - 0.1).abs() < 1e-6 && (top[0].1.exp() - 0.4).abs() < 1e-6);
    assert_eq!((top.len(), top[0].0), (1, 1));
}

#[test]
fn the_repetition_penalty_comes_first_whichever_answer_is_asked_for() {
    const VOCAB: u32 = 200;
    let mut answers = [0; 2];
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let penalty = rng.choice([0.6, 1.1, 3.0]).unwrap();
        let window = rng.bool().then(|| rng.usize(..70));
        let presence_penalty = rng.choice([0.0, 0.0, 0.5, -0.5]).unwrap();
        let biased_token = rng.u32(..VOCAB);
        let bias = rng.choice([0.0, -2.0, -2.0, 6.0]).unwrap();
        let plain = SamplingParams { top_k: rng.usize(1..30), seed, ..PLAIN };
        let params = SamplingParams {
            repetition_penalty: penalty,
            repetition_window: window,
            presence_penalty,
            ..plain
        };
        let mut text: Vec<u32> = (0..rng.usize(1..40)).map(|_| rng.u32(..VOCAB)).collect();
        let prompt = text.len();
        let mut penalised = Sampler::new(params, text.iter().copied());
        penalised.add_bias(biased_token, bias);
        for position in 0..30 {
            // The text's tokens lead, so that lowering them reaches deep into the ranking.
            let lead = |token| if text.contains(&token) { 2.0 } else { 0.0 };
            let logits: Vec<_> =
                (0..VOCAB).map(|token| rng.f32() * 4.0 - 3.0 + lead(token)).collect();
            let recent = &text[text.len().saturating_sub(window.unwrap_or(usize::MAX))..];
            let mut expected = logits.clone();
            for (token, logit) in (0..).zip(&mut expected) {
                if recent.contains(&token) {
                    *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
                }
                let biased = if token == biased_token { bias } else { 0.0 };
                let present = if text[prompt..].contains(&token) { presence_penalty } else { 0.0 };
                *logit += biased - present;
            }
            answers[usize::from(penalised.logits_request().all_logits)] += 1;
            let token = draw(&mut penalised, &logits, position).unwrap();
            assert_eq!(token, draw(&mut sampler(plain), &expected, position).unwrap(), "{seed}");
            penalised.record(token);
            text.push(token);
        }
    }
    assert!(answers.iter().all(|&count| count > 1000), "{answers:?} test too little");
}

#[test]
fn logits_that_give_no_distribution_are_an_error_under_any_settings() {
    let one_among_many = |bad| [&[0.0; 3000][..], &[bad]].concat();
    let spoiled = [
        vec![f32::NAN; 3001],
        vec![-f32::NAN; 3001],
        vec![f32::NEG_INFINITY; 3001],
        one_among_many(f32::NAN),
        one_among_many(f32::INFINITY),
    ];
    for logits in spoiled {
        for top_k in [1, 20, 100, 0] {
            for steering in 0..4 {
                let repetition_penalty = if steering == 1 { 1.2 } else { 1.0 };
                let mut sampler = sampler(SamplingParams { top_k, repetition_penalty, ..PLAIN });
                if steering == 2 {
                    sampler.mask = TokenMask::Bits(vec![1]);
                }
                sampler.top_logprobs = (steering == 3).then_some(2);
                assert!(matches!(draw(&mut sampler, &logits, 0), Err(Error::NotFinite)));
            }
        }
    }
}

#[test]
fn forbidding_every_token_is_an_error_of_its_own() {
    for top_k in [1, 0] {
        let mut masked = sampler(SamplingParams { top_k, ..PLAIN });
        masked.mask = TokenMask::Bits(vec![0b10]);
        masked.ban(&[1]);
        assert!(matches!(draw(&mut masked, &[0.0; 3000], 0), Err(Error::NoTokenAllowed)));
    }
    let mut pending = sampler(PLAIN);
    pending.mask = TokenMask::Pending;
    assert!(matches!(draw(&mut pending, &[0.0; 2], 0), Err(Error::NoTokenAllowed)));
    let mut banned = sampler(PLAIN);
    banned.ban(&[0, 1]);
    assert!(matches!(draw(&mut banned, &[0.0; 2], 0), Err(Error::NoTokenAllowed)));
}
