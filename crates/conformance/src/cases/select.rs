//! `Gather` and `Select`, which must be exact.

use fastrand::Rng;
use ninfer_program::{
    Builder, Draw, Error, LogitsRequest, OwnedLogitsRequest, Repetition, TokenMask, limits,
};
use ninfer_weights::Matrix;

use crate::compare::noise;
use crate::data::{Data, expose};
use crate::script::{Script, span};
use crate::{Case, Trial};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new("gather", gather)];
    for (vocab, width) in [(5, 5), (1000, 1003), (49_152, 49_152), (248_077, 248_320)] {
        cases.push(Case::new(format!("select/{vocab}"), move || select(vocab, width)));
        for (name, steering) in [("light", Steering::Light), ("heavy", Steering::Heavy)] {
            let name = format!("select/{vocab}/draw/{name}");
            cases.push(Case::new(name, move || draw(vocab, width, steering)));
        }
    }
    cases.push(Case::new("select/faults", draw_beside_faults));
    // The best 64 of each block of logits are too many to merge at once.
    cases.push(Case::new("select/300000", || select(300_000, 300_000)));
    cases
}

fn gather() -> Result<Trial, Error> {
    let mut builder = Builder::default();
    let input = builder.embed(Data::new().inputs(75, 2.0));
    let script = Script::rows(&[1, 70], &[1, 3])
        .step(&[span(0, 5).logits(0)])
        .step(&[span(0, 1).logits(0)])
        .step(&[span(0, 1).logits(0), span(1, 1), span(2, 1)])
        .step(&[span(0, 9).logits(1), span(1, 4).logits(0), span(2, 1), span(3, 30).logits(7)]);
    Ok(Trial::new(expose(builder, input, 75)?, script, noise::NONE))
}

/// Rows that are peaked, even, low, all alike and rising. They are eighths, so that many logits tie.
fn tied_rows(vocab: usize) -> Vec<Vec<f32>> {
    let mut data = Data::new();
    let mut eighths = |low, high| -> Vec<f32> {
        data.values(vocab, low, high).iter().map(|value| (value * 8.0).round() / 8.0).collect()
    };
    let peaked =
        eighths(-1.0, 1.0).into_iter().zip(eighths(-12.0, 12.0)).map(|(a, b)| a * b.round());
    let peaked: Vec<f32> = peaked.collect();
    let rising = (0..vocab).map(|token| (200 * (token + 1) / vocab) as f32 / 8.0).collect();
    vec![peaked, eighths(-12.0, 12.0), eighths(-25.0, -20.0), vec![120.0; vocab], rising]
}

/// Has the `rows` be the logits that follow tokens 0, 1 and so on.
fn trial(
    rows: Vec<Vec<f32>>,
    width: usize,
    script: Script,
    requests: Vec<OwnedLogitsRequest>,
) -> Result<Trial, Error> {
    let vocab = rows[0].len();
    // Padding would win if it were looked at.
    let padded = rows.into_iter().flat_map(|row| row.into_iter().chain(vec![192.0; width - vocab]));
    let mut builder = Builder::default();
    let logits = builder.embed(Matrix::from_values(width, padded.collect()));
    Ok(Trial::new(expose(builder, logits, vocab)?, script.requesting(requests), noise::NONE))
}

fn drawing(top_k: usize, draw: Draw<'_>) -> OwnedLogitsRequest {
    OwnedLogitsRequest::new(&LogitsRequest { top_k, draw: Some(draw), ..LogitsRequest::default() })
}

fn select(vocab: usize, width: usize) -> Result<Trial, Error> {
    let none = LogitsRequest::default();
    let requests = [
        LogitsRequest { top_k: 1, ..none },
        LogitsRequest { top_k: 20, ..none },
        LogitsRequest { target: Some(vocab as u32 - 1), ..none },
        LogitsRequest { top_k: limits::TOP_K, target: Some(0), ..none },
        LogitsRequest { top_k: 3, target: Some(2), all_logits: true, ..none },
        none,
    ];
    let requests = requests.iter().map(OwnedLogitsRequest::new).collect();
    trial(tied_rows(vocab), width, Script::rows(&[30], &[1, 1, 1, 4]), requests)
}

/// What steers the draws of a case.
#[derive(Clone, Copy, PartialEq)]
enum Steering {
    /// A few biases, as a back end may send along with the step.
    Light,
    /// Also masks, the repetition penalty, and biases on up to every token.
    Heavy,
}

/// Seeded draws of every kind, each of which must give the reference's token.
fn draw(vocab: usize, width: usize, steering: Steering) -> Result<Trial, Error> {
    let mut rng = Rng::with_seed(vocab as u64);
    let mut rows = tied_rows(vocab);
    rows.push(Data::new().values(vocab, -2.0, 2.0));
    rows.push(Data::new().values(vocab, -0.01, 0.01));
    // A prime number of them, so that each meets several rows.
    let requests = (0..101).map(|_| random_draw(&mut rng, vocab, steering)).collect();
    // More rows than a back end may select from at once.
    let prefill = if vocab < 10_000 { 300 } else { 24 };
    trial(rows, width, Script::rows(&[prefill], &[1, 1, 1, 2, 7, 16]), requests)
}

fn random_draw(rng: &mut Rng, vocab: usize, steering: Steering) -> OwnedLogitsRequest {
    fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
        choices[rng.usize(..choices.len())]
    }
    let is_heavy = steering == Steering::Heavy;
    // From none of the tokens to all. A set may end before the vocabulary does, or after it.
    let bit_set = |rng: &mut Rng| -> Vec<u32> {
        let odds = pick(rng, &[0.0, 0.001, 0.001, 0.5, 0.5, 0.99, 0.99, 1.0]);
        let words = pick(rng, &[vocab / 40, vocab.div_ceil(32), vocab / 32 + 9]);
        let word = |_| (0..32).fold(0, |word, bit| word | u32::from(rng.f32() < odds) << bit);
        (0..words).map(word).collect()
    };
    let repeated = (is_heavy && rng.bool()).then(|| bit_set(rng));
    let mask = match rng.u8(..6) {
        0..3 if is_heavy => Some(TokenMask::new(bit_set(rng))),
        3 if is_heavy => Some(TokenMask::lazy(|| None)),
        _ => None,
    };
    let biased = if is_heavy { pick(rng, &[0, 0, 2, 700, vocab]) } else { pick(rng, &[0, 2, 300]) };
    let tokens = (0..vocab as u32).rev().step_by(vocab.div_ceil(biased.max(1))).take(biased).rev();
    let amounts = [-2.0, -0.3, 0.1, 4.0, f32::NEG_INFINITY];
    let logit_bias: Vec<_> = tokens.map(|token| (token, pick(rng, &amounts))).collect();

    let penalty = pick(rng, &[0.7, 1.1, 1e30]);
    let wants_logprob = rng.bool();
    let draw = Draw {
        repetition: repeated.as_deref().map(|tokens| Repetition { penalty, tokens }),
        logit_bias: &logit_bias,
        mask: mask.as_ref(),
        top_k: pick(rng, &[0, 0, 0, 1, 20, limits::TOP_K, limits::TOP_K + 1, 900, vocab - 1]),
        temperature: pick(rng, &[0.0, 1e-30, 0.3, 0.7, 1.0, 1.0, 1.9, 1e6]),
        min_p: pick(rng, &[0.0, 0.0, 0.05, 1.0]),
        top_p: pick(rng, &[0.0, 0.5, 0.95, 0.95, 1.0, 1.0]),
        share: if rng.u8(..8) == 0 { pick(rng, &[0.0, 1.0f64.next_down()]) } else { rng.f64() },
        wants_logprob,
    };
    drawing(if wants_logprob { pick(rng, &[0, 5, 20]) } else { 0 }, draw)
}

/// A row that is not finite fails its own draw, and no other.
fn draw_beside_faults() -> Result<Trial, Error> {
    const VOCAB: usize = 9000;
    let sound = Data::new().values(VOCAB, -2.0, 2.0);
    let with = |token: usize, logit| {
        let mut row = sound.clone();
        row[token] = logit;
        row
    };
    let rows = vec![
        with(8999, f32::NAN),
        with(4100, f32::NEG_INFINITY),
        with(7, f32::INFINITY),
        vec![f32::NEG_INFINITY; VOCAB],
        sound.clone(),
    ];
    let warm = Draw { temperature: 1.0, top_p: 0.9, share: 0.4, ..Draw::GREEDY };
    let mask = TokenMask::new(vec![0b110]);
    let draws = [
        Draw::GREEDY,
        Draw { top_k: 0, wants_logprob: true, ..warm },
        Draw { top_k: 20, mask: Some(&mask), ..warm },
    ];
    let requests = draws.into_iter().map(|draw| drawing(0, draw)).collect();
    trial(rows, VOCAB, Script::rows(&[15], &[2]), requests)
}
