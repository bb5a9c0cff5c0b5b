//! Answers picks on the host. An integrated GPU's logits are in the host's memory already, and one
//! pass over them costs less there than the kernels of a parallel ranking would.

use ninfer_program::{Candidate, Pick, Selection};

pub(crate) fn answer(logits: &mut [f32], pick: &Pick<'_>) -> Selection {
    for &(token, amount) in pick.adjustments {
        logits[token as usize] += amount;
    }
    Selection {
        candidates: best(logits, pick.top),
        target_log_prob: pick.target.map(|token| log_prob(logits, token as usize)),
        logits: if pick.all_logits { logits.to_vec() } else { Vec::new() },
    }
}

fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    const RUN: usize = 64;
    let mut best: Vec<Candidate> = Vec::with_capacity(count + RUN);
    for (run, first) in logits.chunks(RUN).zip((0..).step_by(RUN)).take_while(|_| count > 0) {
        // Nearly every run has nothing to add, which a vectorised comparison shows.
        let bar = best.get(count - 1).map(|last| last.logit);
        if bar.is_some_and(|bar| run.iter().fold(true, |all, &logit| all & (logit <= bar))) {
            continue;
        }
        let all = (first..).zip(run).map(|(token, &logit)| Candidate { token, logit });
        best.extend(all.filter(|it| !bar.is_some_and(|bar| it.logit <= bar)));
        best.sort_by(Candidate::by_rank);
        best.truncate(count);
    }
    best
}

fn log_prob(logits: &[f32], token: usize) -> f32 {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
    logits[token] - peak - sum.ln() as f32
}
