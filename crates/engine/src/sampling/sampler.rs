//! One sequence's sampler: the draws that it asks the back end for, and what steers them.

use std::collections::HashSet;

use ninfer_program::{Draw, DrawFailure, LogitsOutput, LogitsRequest, Repetition, TokenMask};
use ninfer_sampling::SamplingParams;

use super::repetition::RepeatedTokens;
use super::{Grammar, Logprobs};
use crate::error::Error;

/// Amounts to add to logits, in rising order of token.
type LogitBias = Vec<(u32, f32)>;

/// One sequence's parameters, and the penalties that its tokens have earned.
#[derive(Debug)]
pub(crate) struct Sampler {
    params: SamplingParams,
    repeated: Option<RepeatedTokens>,
    /// The request's biases with the presence and frequency penalties.
    bias_without_bans: LogitBias,
    /// The same with minus infinity for each banned token.
    logit_bias: LogitBias,
    /// What that will be after each draft, if there are penalties.
    bias_after_drafts: Vec<LogitBias>,
    /// Only kept when there are penalties.
    generated: HashSet<u32>,
    grammar: Option<Box<dyn Grammar>>,
    /// For the next token and the one after each draft, or else none.
    masks: Vec<TokenMask>,
    /// Whether the bans or the grammar have been replaced since the last step was prepared.
    is_steered_anew: bool,
    /// How many alternatives to report with each token's logprob.
    pub(crate) top_logprobs: Option<usize>,
    /// Those of the last draw.
    pub(crate) logprobs: Option<Logprobs>,
}

impl Sampler {
    /// `prompt` is the prompt's text, without the placeholders of pictures.
    pub(crate) fn new(params: SamplingParams, prompt: impl Iterator<Item = u32>) -> Self {
        Self {
            params,
            repeated: RepeatedTokens::new(&params, prompt),
            bias_without_bans: Vec::new(),
            logit_bias: Vec::new(),
            bias_after_drafts: Vec::new(),
            generated: HashSet::new(),
            grammar: None,
            masks: Vec::new(),
            is_steered_anew: false,
            top_logprobs: None,
            logprobs: None,
        }
    }

    /// How many of these drafts the bans and the grammar leave a chance.
    pub(crate) fn allowed_drafts(&mut self, drafts: &[u32]) -> usize {
        let is_banned = |token| {
            let found = self.logit_bias.binary_search_by_key(token, |&(token, _)| token);
            found.is_ok_and(|index| self.logit_bias[index].1 == f32::NEG_INFINITY)
        };
        let count = drafts.iter().position(is_banned).unwrap_or(drafts.len());
        let grammar = self.grammar.as_mut().filter(|_| count > 0);
        grammar.map_or(count, |grammar| grammar.allowed_drafts(&drafts[..count]))
    }

    /// Works out what steers the draw at `position`, and the one after each of these drafts.
    pub(crate) fn prepare(&mut self, position: usize, drafts: &[u32]) {
        self.is_steered_anew = false;
        let grammar = self.grammar.as_mut();
        self.masks = grammar.map_or_else(Vec::new, |grammar| grammar.masks(position, drafts));
        if let Some(repeated) = &mut self.repeated {
            repeated.prepare(drafts);
        }
        self.bias_after_drafts.clear();
        for (index, token) in drafts.iter().enumerate() {
            let is_repeated = self.generated.contains(token) || drafts[..index].contains(token);
            let Some(penalty) = self.penalty(is_repeated) else { return };
            let mut logit_bias = self.bias_after_drafts.last().unwrap_or(&self.logit_bias).clone();
            add_bias(&mut logit_bias, *token, -penalty);
            self.bias_after_drafts.push(logit_bias);
        }
    }

    /// What to ask for the token at `position`, and for the one after each draft that was
    /// [prepared](Self::prepare) for.
    pub(crate) fn logits_requests(
        &self,
        position: usize,
        drafts: usize,
    ) -> impl Iterator<Item = LogitsRequest<'_>> {
        let SamplingParams { repetition_penalty, top_k, temperature, min_p, top_p, seed, .. } =
            self.params;
        (0..=drafts).map(move |drafts| {
            let later_bias = drafts.checked_sub(1).and_then(|at| self.bias_after_drafts.get(at));
            let draw = Draw {
                repetition: (self.repeated.as_ref())
                    .map(|it| Repetition { penalty: repetition_penalty, tokens: it.after(drafts) }),
                logit_bias: later_bias.unwrap_or(&self.logit_bias),
                mask: self.masks.get(drafts),
                top_k,
                temperature,
                min_p,
                top_p,
                share: uniform(seed, position + drafts),
                wants_logprob: self.top_logprobs.is_some(),
            };
            let top_k = self.top_logprobs.unwrap_or(0);
            LogitsRequest { top_k, draw: Some(draw), ..LogitsRequest::default() }
        })
    }

    /// Whether a draw that was made after a draft is the one that would be made now. One that found
    /// no token is made again, since a grammar reports its faults only for the text itself.
    pub(crate) fn can_draw_from(&self, output: &LogitsOutput) -> bool {
        !self.is_steered_anew && output.drawn != Some(Err(DrawFailure::NoTokenAllowed))
    }

    /// The token in the output for one of its requests.
    pub(crate) fn take_drawn(&mut self, output: &LogitsOutput) -> Result<u32, Error> {
        let unanswered = || ninfer_program::Error::Step("no token was drawn".into());
        let token = output.drawn.ok_or_else(unanswered)?.map_err(|failure| match failure {
            DrawFailure::NotFinite => Error::NotFinite,
            DrawFailure::NoTokenAllowed => Error::NoTokenAllowed,
        })?;
        if self.top_logprobs.is_some() {
            self.logprobs = Some(Logprobs::of_output(output)?);
        }
        Ok(token)
    }

    /// What generating a token adds to its penalty, unless there are no such penalties.
    fn penalty(&self, is_repeated: bool) -> Option<f32> {
        let SamplingParams { presence_penalty, frequency_penalty, .. } = self.params;
        let presence = if is_repeated { 0.0 } else { presence_penalty };
        (presence_penalty != 0.0 || frequency_penalty != 0.0)
            .then_some(presence + frequency_penalty)
    }

    /// Counts a token of the output towards the penalties.
    pub(crate) fn record(&mut self, token: u32) {
        if let Some(repeated) = &mut self.repeated {
            repeated.record(token);
        }
        if let Some(penalty) = self.penalty(self.generated.contains(&token)) {
            self.generated.insert(token);
            self.add_bias(token, -penalty);
        }
    }

    pub(crate) fn add_bias(&mut self, token: u32, amount: f32) {
        add_bias(&mut self.bias_without_bans, token, amount);
        add_bias(&mut self.logit_bias, token, amount);
    }

    /// Replaces the banned tokens.
    pub(crate) fn ban(&mut self, tokens: impl IntoIterator<Item = u32>) {
        self.is_steered_anew = true;
        self.logit_bias.clone_from(&self.bias_without_bans);
        for token in tokens {
            add_bias(&mut self.logit_bias, token, f32::NEG_INFINITY);
        }
    }

    pub(crate) fn set_grammar(&mut self, grammar: Option<Box<dyn Grammar>>) {
        self.is_steered_anew = true;
        self.grammar = grammar;
    }
}

fn add_bias(logit_bias: &mut LogitBias, token: u32, amount: f32) {
    match logit_bias.binary_search_by_key(&token, |&(token, _)| token) {
        Ok(index) => logit_bias[index].1 += amount,
        Err(index) => logit_bias.insert(index, (token, amount)),
    }
}

/// A number in `[0, 1)`. SplitMix64 is spelled out so that a seed's output never depends on a
/// library's version.
fn uniform(seed: u64, position: usize) -> f64 {
    fn mix(state: u64) -> u64 {
        let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }
    (mix(mix(seed) ^ position as u64) >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: SamplingParams =
        SamplingParams { top_k: 4, temperature: 1.0, ..SamplingParams::GREEDY };

    /// How often each of four tokens is drawn, when their probabilities are 0.1, 0.4, 0.2 and 0.3.
    fn assert_shares(params: SamplingParams, expected: [f64; 4]) {
        const DRAWS: usize = 20_000;
        let sampler = Sampler::new(params, std::iter::empty());
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut counts = [0; 4];
        for request in sampler.logits_requests(0, DRAWS - 1) {
            counts[request.answer(&logits).drawn.unwrap().unwrap() as usize] += 1;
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
        for top_k in [4, 0, 1000, usize::MAX] {
            assert_shares(SamplingParams { top_k, ..PLAIN }, [0.1, 0.4, 0.2, 0.3]);
        }
        let squares = [1.0, 16.0, 4.0, 9.0].map(|x| x / 30.0);
        assert_shares(SamplingParams { temperature: 0.5, ..PLAIN }, squares);
        assert_shares(SamplingParams { top_k: 2, ..PLAIN }, best_two);
        assert_shares(SamplingParams { min_p: 0.6, ..PLAIN }, best_two);
        assert_shares(SamplingParams { top_p: 0.65, ..PLAIN }, best_two);
        let best = [0.0, 1.0, 0.0, 0.0];
        assert_shares(SamplingParams { top_p: 0.0, ..PLAIN }, best);
        assert_shares(SamplingParams { temperature: 0.0, ..PLAIN }, best);
        // `top_p` is a share of the `top_k` tokens' total.
        assert_shares(SamplingParams { top_k: 2, top_p: 0.5, ..PLAIN }, best);
    }

    #[test]
    fn seeds_give_unrelated_draws() {
        let draws = |seed| (0..4).map(|position| uniform(seed, position)).collect::<Vec<_>>();
        assert!(draws(0).iter().all(|draw| !draws(1).contains(draw)));
    }

    #[test]
    fn penalties_count_presence_once_and_frequency_each_time_also_under_a_ban() {
        let params = SamplingParams { presence_penalty: 1.5, frequency_penalty: 0.25, ..PLAIN };
        let mut sampler = Sampler::new(params, std::iter::empty());
        sampler.ban([9]);
        for token in [9, 2, 9, 9] {
            sampler.record(token);
        }
        assert_eq!(sampler.logit_bias, [(2, -1.75), (9, f32::NEG_INFINITY)]);
        assert_eq!(sampler.allowed_drafts(&[2, 5, 9, 2]), 2);
        sampler.ban([]);
        assert_eq!(sampler.logit_bias, [(2, -1.75), (9, -2.25)]);
    }
}
