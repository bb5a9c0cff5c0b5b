//! Speculative decoding: what guesses the next tokens, and how many.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use ninfer_engine::Drafter;
use ninfer_models::DraftHead;
use ninfer_program::limits;

use super::parse::within;
use crate::load::Drafting;

/// Each of a head's guesses costs a pass, and is less likely than the one before.
const HEAD_TOKENS: usize = 3;
/// A look-up costs nothing, and guesses no further than the text has matched.
const NGRAM_TOKENS: usize = 7;

#[derive(Args)]
#[command(next_help_heading = "Speculation")]
pub(crate) struct DraftOptions {
    /// Guess several tokens ahead, and verify them in one step
    #[arg(long, value_name = "KIND")]
    spec: Option<Kind>,
    /// The most guesses in a step [default: 3 for mtp, 7 for ngram]
    #[arg(long, value_name = "N", requires = "spec", value_parser = within(1..=limits::DRAFTS))]
    draft_tokens: Option<usize>,
    /// With mtp, guess only among the frequent tokens, which is quicker
    #[arg(long, requires = "spec")]
    lm_head_draft: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// The model's own drafting head
    Mtp,
    /// What followed the same words earlier in the text; suits any model
    Ngram,
    #[value(hide = true, alias = "dflash2")]
    Dflash,
}

impl DraftOptions {
    pub(crate) fn drafting(&self) -> Result<Option<Drafting>> {
        let (drafter, head, tokens) = match self.spec {
            None => return Ok(None),
            Some(Kind::Mtp) => {
                let head = if self.lm_head_draft { DraftHead::Reduced } else { DraftHead::Full };
                (Drafter::Head, Some(head), HEAD_TOKENS)
            }
            Some(Kind::Ngram) => {
                ensure!(!self.lm_head_draft, "--lm-head-draft needs --spec mtp");
                (Drafter::Ngram, None, NGRAM_TOKENS)
            }
            Some(Kind::Dflash) => bail!("--spec dflash is not supported; use mtp or ngram"),
        };
        Ok(Some(Drafting { drafter, head, tokens: self.draft_tokens.unwrap_or(tokens) }))
    }
}
