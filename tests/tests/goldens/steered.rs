//! Makes the engine generate a golden's tokens, so that a near tie cannot lead it elsewhere.

use libtest_mimic::Failed;
use ninfer_engine::{
    DraftStats, Engine, Grammar, SamplingParams, SequenceEvent, SequenceId, SequenceRequest, Task,
    TokenMask,
};
use ninfer_program::Prompt;

use crate::drift::Score;

/// A prompt, and the tokens that are to follow it.
pub(crate) struct SteeredTurn<'a> {
    pub(crate) prompt: Prompt,
    pub(crate) answer: &'a [u32],
}

/// What came of generating several answers.
pub(crate) struct SteeredRun {
    /// One answer after another.
    pub(crate) scores: Vec<Score>,
    /// The prompts' tokens that came from the prefix cache.
    pub(crate) cached_tokens: usize,
    pub(crate) drafts: DraftStats,
}

struct Answering<'a> {
    id: SequenceId,
    answer: &'a [u32],
    scores: Vec<Score>,
}

/// Allows only the answer's token at each position. A draw's logprobs are taken before its mask.
#[derive(Debug)]
struct OnlyAnswer {
    prompt_tokens: usize,
    answer: Vec<u32>,
}

impl Grammar for OnlyAnswer {
    fn masks(&mut self, position: usize, drafts: &[u32]) -> Vec<TokenMask> {
        let only = |&token: &u32| {
            let mut words = vec![0; 1 + token as usize / 32];
            words[token as usize / 32] = 1 << (token % 32);
            TokenMask::new(words)
        };
        self.answer[position - self.prompt_tokens..]
            .iter()
            .take(1 + drafts.len())
            .map(only)
            .collect()
    }
}

/// Makes a sequence that has just started generate `answer`.
pub(crate) fn dictate(engine: &mut Engine, id: SequenceId, prompt_tokens: usize, answer: &[u32]) {
    engine.set_grammar(id, Some(Box::new(OnlyAnswer { prompt_tokens, answer: answer.to_vec() })));
}

/// Generates each prompt's answer, all at once, and gives their scores one answer after another.
pub(crate) fn generate(
    engine: &mut Engine,
    turns: &[SteeredTurn<'_>],
) -> Result<Vec<Score>, Failed> {
    Ok(generate_with(engine, turns, |_| {})?.scores)
}

/// The same, with each request changed by `adjust` first.
pub(crate) fn generate_with(
    engine: &mut Engine,
    turns: &[SteeredTurn<'_>],
    adjust: impl Fn(&mut SequenceRequest),
) -> Result<SteeredRun, Failed> {
    let mut sequences = Vec::new();
    for SteeredTurn { prompt, answer } in turns {
        let mut request = SequenceRequest {
            logprobs: Some(2),
            ..SequenceRequest::new(prompt.clone(), Task::Generate(SamplingParams::GREEDY))
        };
        adjust(&mut request);
        sequences.push(Answering { id: engine.add(request)?, answer, scores: Vec::new() });
    }
    let started = engine.admit()?.started;
    assert_eq!(started.len(), turns.len());
    for (turn, sequence) in turns.iter().zip(&sequences) {
        dictate(engine, sequence.id, turn.prompt.tokens.len(), turn.answer);
    }
    let cached_tokens = started.iter().map(|sequence| sequence.cached_tokens).sum();
    let mut drafts = DraftStats::default();
    while engine.is_busy() {
        for event in engine.step()? {
            let SequenceEvent::Token(id, token) = event else { unreachable!("nothing is scored") };
            let Answering { answer, scores, .. } =
                sequences.iter_mut().find(|sequence| sequence.id == id).expect("it is ours");
            assert_eq!(token, answer[scores.len()]);
            let logprobs = engine.take_logprobs(id).expect("they were asked for");
            let (top, top_logprob) = logprobs.top[0];
            let (_, second_logprob) = logprobs.top[1];
            scores.push(Score {
                logprob: logprobs.chosen,
                top,
                lead: top_logprob - second_logprob,
            });
            if scores.len() == answer.len() {
                drafts += engine.draft_stats(id);
                engine.finish(id);
            }
        }
    }
    let scores = sequences.into_iter().flat_map(|sequence| sequence.scores).collect();
    Ok(SteeredRun { scores, cached_tokens, drafts })
}
