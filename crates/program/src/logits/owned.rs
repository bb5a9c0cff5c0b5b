//! A request that outlives the step's spans.

use super::{Draw, LogitsRequest, Repetition, TokenMask};

/// A copy of a [`LogitsRequest`], for an executor that needs it after `submit` has returned.
#[derive(Clone, Debug)]
pub struct OwnedLogitsRequest {
    /// Its lists are empty, and it has no mask.
    bare: LogitsRequest<'static>,
    repeated: Vec<u32>,
    logit_bias: Vec<(u32, f32)>,
    mask: Option<TokenMask>,
}

impl OwnedLogitsRequest {
    /// Copies the lists, and shares the mask.
    pub fn new(request: &LogitsRequest<'_>) -> Self {
        let LogitsRequest { top_k, target, all_logits, draw } = *request;
        let Draw { repetition, logit_bias, mask, .. } = draw.unwrap_or(Draw::GREEDY);
        let bare_draw = |draw: Draw<'_>| Draw {
            repetition: repetition.map(|it| Repetition { penalty: it.penalty, tokens: &[] }),
            ..draw.unsteered()
        };
        Self {
            bare: LogitsRequest { top_k, target, all_logits, draw: draw.map(bare_draw) },
            repeated: repetition.map_or_else(Vec::new, |it| it.tokens.to_vec()),
            logit_bias: logit_bias.to_vec(),
            mask: mask.cloned(),
        }
    }

    /// The [repeated tokens](Repetition::tokens) and the [biases](Draw::logit_bias).
    pub fn lists_mut(&mut self) -> (&mut [u32], &mut [(u32, f32)]) {
        (&mut self.repeated, &mut self.logit_bias)
    }

    /// The request that it was made from.
    pub fn borrowed(&self) -> LogitsRequest<'_> {
        let draw = self.bare.draw.map(|draw| Draw {
            repetition: draw.repetition.map(|it| Repetition { tokens: &self.repeated, ..it }),
            logit_bias: &self.logit_bias,
            mask: self.mask.as_ref(),
            ..draw
        });
        LogitsRequest { draw, ..self.bare }
    }
}
