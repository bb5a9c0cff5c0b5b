//! Makes the engine generate a golden's tokens, so that a near tie cannot lead it elsewhere.

use libtest_mimic::Failed;
use ninfer_engine::{Engine, Event, Prompt, Sampling, SequenceId, Task};

use crate::drift::Score;

/// Lets a sequence draw `token` alone. Its log-probabilities are taken before that.
pub(crate) fn allow_only(engine: &mut Engine, id: SequenceId, token: u32) {
    let mut allowed = vec![0; engine.vocab().div_ceil(32)];
    allowed[token as usize / 32] = 1 << (token % 32);
    engine.restrict(id, Some(allowed));
}

/// Generates each prompt's answer, all at once, and gives their scores one answer after another.
pub(crate) fn generate(
    engine: &mut Engine,
    turns: &[(ninfer_program::Prompt, &[u32])],
) -> Result<Vec<Score>, Failed> {
    let mut lanes = Vec::new();
    for (prompt, answer) in turns {
        let id = engine.open()?;
        engine.start(id, &Prompt::of(prompt, Task::Generate(Sampling::GREEDY)))?;
        engine.keep_log_probs(id, 2);
        allow_only(engine, id, answer[0]);
        lanes.push((id, *answer, Vec::new()));
    }
    while engine.is_busy() {
        for event in engine.step()? {
            let Event::Token(id, token) = event else { unreachable!("nothing is scored") };
            let (_, answer, scores) = lanes.iter_mut().find(|lane| lane.0 == id).expect("a lane");
            assert_eq!(token, answer[scores.len()]);
            let kept = engine.take_log_probs(id).expect("they are kept");
            let (top, lead) = (kept.top[0].0, kept.top[0].1 - kept.top[1].1);
            scores.push(Score { log_prob: kept.drawn, top, lead });
            match answer.get(scores.len()) {
                Some(&next) => allow_only(engine, id, next),
                None => engine.stop(id),
            }
        }
    }
    lanes.iter().for_each(|lane| engine.close(lane.0));
    Ok(lanes.into_iter().flat_map(|lane| lane.2).collect())
}
