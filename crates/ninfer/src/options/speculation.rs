//! Speculative decoding: what proposes the draft tokens, and how many.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use ninfer_engine::Drafter;
use ninfer_generation::SpeculationConfig;
use ninfer_models::DraftVocab;
use ninfer_program::limits;

use super::parse::within;

/// Each of the MTP head's draft tokens costs a pass, and is less likely than the one before.
const MTP_TOKENS: usize = 3;
/// An n-gram look-up costs nothing, and drafts no further than the text has matched.
const NGRAM_TOKENS: usize = 7;

#[derive(Args)]
#[command(next_help_heading = "Speculation")]
pub(crate) struct SpeculationOptions {
    /// Speculative decoding: draft several tokens, and verify them in one step
    #[arg(long, value_name = "KIND")]
    spec: Option<SpeculationKind>,
    /// The most draft tokens in a step [default: 3 for mtp, 7 for ngram]
    #[arg(long, value_name = "N", requires = "spec", value_parser = within(1..=limits::DRAFTS))]
    draft_tokens: Option<usize>,
    /// With mtp, draft only among the frequent tokens, which is quicker
    #[arg(long, requires = "spec")]
    lm_head_draft: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum SpeculationKind {
    /// The model's own multi-token prediction head
    Mtp,
    /// What followed the same words earlier in the text; suits any model
    Ngram,
    #[value(hide = true, alias = "dflash2")]
    Dflash,
}

impl SpeculationOptions {
    pub(crate) fn config(&self) -> Result<Option<SpeculationConfig>> {
        match self.spec {
            None => Ok(None),
            Some(SpeculationKind::Mtp) => {
                let vocab = if self.lm_head_draft { DraftVocab::Reduced } else { DraftVocab::Full };
                let tokens = self.draft_tokens.unwrap_or(MTP_TOKENS);
                Ok(Some(SpeculationConfig {
                    drafter: Drafter::Mtp,
                    mtp_vocab: Some(vocab),
                    tokens,
                }))
            }
            Some(SpeculationKind::Ngram) => {
                ensure!(!self.lm_head_draft, "--lm-head-draft needs --spec mtp");
                let tokens = self.draft_tokens.unwrap_or(NGRAM_TOKENS);
                Ok(Some(SpeculationConfig { drafter: Drafter::Ngram, mtp_vocab: None, tokens }))
            }
            Some(SpeculationKind::Dflash) => {
                bail!("--spec dflash is not supported; use mtp or ngram")
            }
        }
    }
}
