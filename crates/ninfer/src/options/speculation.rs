//! Speculative decoding: what proposes the draft tokens, and how many.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use ninfer_engine::{DraftCount, Drafter};
use ninfer_generation::SpeculationConfig;
use ninfer_models::DraftVocab;
use ninfer_program::limits;

use super::parse::within;

/// Each of the MTP head's draft tokens costs a pass, and is less likely than the one before.
const MTP_TOKENS: usize = 3;
/// An n-gram look-up costs nothing, and drafts only as far as it is likely to be right.
const NGRAM_TOKENS: usize = 7;

#[derive(Args)]
#[command(next_help_heading = "Speculation")]
pub(crate) struct SpeculationOptions {
    /// Speculative decoding: draft several tokens, and verify them in one step [default: auto; for bench, none]
    #[arg(long, value_name = "KIND")]
    spec: Option<SpeculationKind>,
    /// The most draft tokens in a step [default: 3 for mtp, otherwise 7]
    #[arg(long, value_name = "N", value_parser = within(1..=limits::DRAFTS))]
    draft_tokens: Option<usize>,
    /// Have the MTP head draft only among the frequent tokens, which is quicker
    #[arg(long)]
    lm_head_draft: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum SpeculationKind {
    /// Both kinds, as far as the model has them and they are measured to pay
    Auto,
    /// The model's own multi-token prediction head
    Mtp,
    /// What followed the same words earlier in the text; suits any model
    Ngram,
    /// No drafts
    None,
    #[value(hide = true, alias = "dflash2")]
    Dflash,
}

impl SpeculationOptions {
    pub(crate) fn config(&self) -> Result<Option<SpeculationConfig>> {
        self.config_of(self.spec.unwrap_or(SpeculationKind::Auto))
    }

    /// For a command that does not speculate unasked.
    pub(crate) fn config_if_asked(&self) -> Result<Option<SpeculationConfig>> {
        self.config_of(self.spec.unwrap_or(SpeculationKind::None))
    }

    fn config_of(&self, kind: SpeculationKind) -> Result<Option<SpeculationConfig>> {
        let (drafter, tokens, count) = match kind {
            SpeculationKind::Auto => (Drafter::Both, NGRAM_TOKENS, DraftCount::Measured),
            SpeculationKind::Mtp => (Drafter::Mtp, MTP_TOKENS, DraftCount::FixedWhenFew),
            SpeculationKind::Ngram => {
                ensure!(!self.lm_head_draft, "--lm-head-draft needs --spec mtp or auto");
                (Drafter::Ngram, NGRAM_TOKENS, DraftCount::FixedWhenFew)
            }
            SpeculationKind::None => {
                ensure!(!self.lm_head_draft, "--lm-head-draft needs --spec mtp or auto");
                ensure!(
                    self.draft_tokens.is_none(),
                    "--draft-tokens needs --spec auto, mtp or ngram"
                );
                return Ok(None);
            }
            SpeculationKind::Dflash => {
                bail!("--spec dflash is not supported; use auto, mtp or ngram")
            }
        };
        Ok(Some(SpeculationConfig {
            drafter,
            mtp_vocab: if self.lm_head_draft { DraftVocab::Reduced } else { DraftVocab::Full },
            tokens: self.draft_tokens.unwrap_or(tokens),
            count,
            optional: count == DraftCount::Measured,
        }))
    }
}
