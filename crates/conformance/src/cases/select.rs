//! `Gather` and `Select`, which must be exact.

use ninfer_program::{Builder, Error, limits};
use ninfer_weights::Matrix;

use crate::compare::noise;
use crate::data::{Data, expose};
use crate::script::{OwnedRequest, Script, span};
use crate::{Case, Trial};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new("gather", gather)];
    for (vocab, width) in [(5, 5), (1000, 1003), (49_152, 49_152), (248_077, 248_320)] {
        cases.push(Case::new(format!("select/{vocab}"), move || select(vocab, width)));
    }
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

fn select(vocab: usize, width: usize) -> Result<Trial, Error> {
    let mut data = Data::new();
    // Eighths, so that many logits tie and the biased ones are still exact.
    let mut eighths = |low, high| -> Vec<f32> {
        data.values(vocab, low, high).iter().map(|value| (value * 8.0).round() / 8.0).collect()
    };
    let peaked =
        eighths(-1.0, 1.0).into_iter().zip(eighths(-12.0, 12.0)).map(|(a, b)| a * b.round());
    let peaked: Vec<f32> = peaked.collect();
    let rising = (0..vocab).map(|token| (200 * (token + 1) / vocab) as f32 / 8.0).collect();
    let rows = [peaked, eighths(-12.0, 12.0), eighths(-25.0, -20.0), vec![120.0; vocab], rising];
    // Padding would win if it were looked at.
    let padded = rows.into_iter().flat_map(|row| row.into_iter().chain(vec![192.0; width - vocab]));

    let mut builder = Builder::default();
    let logits = builder.embed(Matrix::from_values(width, padded.collect()));
    let last = vocab as u32 - 1;
    let penalties = |step| (0..=last).step_by(step).map(|token| (token, -2.0)).collect();
    let banned_and_forced = vec![(0, f32::NEG_INFINITY), (2, 0.5), (last, 4.0)];
    let requests = vec![
        OwnedRequest { top_k: 1, ..OwnedRequest::default() },
        OwnedRequest {
            top_k: 20,
            logit_bias: penalties(1 + vocab / 300),
            ..OwnedRequest::default()
        },
        OwnedRequest { target: Some(last), ..OwnedRequest::default() },
        OwnedRequest { top_k: limits::TOP_K, target: Some(0), ..OwnedRequest::default() },
        OwnedRequest { top_k: 3, logit_bias: banned_and_forced, target: Some(2), all_logits: true },
        OwnedRequest { top_k: 7, logit_bias: penalties(1), target: Some(1), all_logits: false },
    ];
    let script = Script::rows(&[30], &[1, 1, 1, 4]).requesting(requests);
    Ok(Trial::new(expose(builder, logits, vocab)?, script, noise::NONE))
}
