//! How prompts share steps with the replies that are being written.

use std::time::Duration;

use clap::Args;
use ninfer_engine::PacingConfig;
use ninfer_generation::LoadedModel;

#[derive(Args)]
#[command(next_help_heading = "Context")]
pub(crate) struct PacingOptions {
    /// The time between a reply's tokens to aim for while prompts are read; 0 always fills the steps
    #[arg(long, value_name = "N", default_value_t = 30)]
    token_gap_ms: u32,
}

impl PacingOptions {
    pub(crate) fn apply(&self, loaded: &mut LoadedModel) {
        if self.token_gap_ms > 0 {
            let config = PacingConfig {
                token_gap: Duration::from_millis(self.token_gap_ms.into()),
                streams_weights: loaded.placement.overflow.is_none()
                    && loaded.placement.host_weights().streamed() > 0,
            };
            loaded.engine.pace_prompts(&loaded.program, config);
        }
    }
}
