//! The one place where the sources of settings are laid over each other.

use crate::{SamplingParams, SamplingSettings};

/// For a family that has no presets.
const GENERAL: SamplingSettings = SamplingSettings::preset(0.7, 0.8, 20);

/// The settings that a family's authors recommend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingPresets {
    /// For a reply that opens with reasoning.
    pub thinking: SamplingSettings,
    /// The same for code, where the authors give another.
    pub thinking_for_code: Option<SamplingSettings>,
    /// For any other reply.
    pub direct: SamplingSettings,
}

/// The layers below a request's own, from the strongest to the weakest.
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplingLayers {
    /// Makes the temperature zero whatever any layer says, and leaves out the model's settings.
    pub greedy: bool,
    /// The command line's.
    pub flags: SamplingSettings,
    /// Those that came with the model's files.
    pub model_file: SamplingSettings,
    /// The family's, if it has any.
    pub presets: Option<SamplingPresets>,
}

impl SamplingLayers {
    /// The parameters of a reply that begins with reasoning, or does not. `random_seed` serves if no
    /// layer has a seed.
    pub fn resolve(
        &self,
        request: SamplingSettings,
        thinking: bool,
        random_seed: u64,
    ) -> SamplingParams {
        let chosen = request.or(self.flags);
        let settings = if self.greedy {
            SamplingSettings { temperature: None, ..chosen }.or(SamplingSettings::GREEDY)
        } else {
            chosen.or(self.recommended(thinking))
        };
        let neutral = SamplingParams::GREEDY;
        SamplingParams {
            repetition_penalty: settings.repetition_penalty.unwrap_or(neutral.repetition_penalty),
            repetition_window: settings.repetition_window.filter(|&tokens| tokens != usize::MAX),
            presence_penalty: settings.presence_penalty.unwrap_or(neutral.presence_penalty),
            frequency_penalty: settings.frequency_penalty.unwrap_or(neutral.frequency_penalty),
            top_k: settings.top_k.unwrap_or(neutral.top_k),
            temperature: settings.temperature.unwrap_or(neutral.temperature),
            min_p: settings.min_p.unwrap_or(neutral.min_p),
            top_p: settings.top_p.unwrap_or(neutral.top_p),
            seed: settings.seed.unwrap_or(random_seed),
        }
    }

    /// What the model's file and its family's presets come to.
    fn recommended(&self, thinking: bool) -> SamplingSettings {
        let file = self.model_file;
        match self.presets {
            None => file.or(GENERAL),
            Some(presets) if thinking => file.or(presets.thinking),
            // A file has room for one set of values, and the family's own files hold those for
            // thinking. They say nothing about other replies.
            Some(presets) if presets.are_for_thinking(file) => presets.direct.or(file),
            Some(presets) => file.or(presets.direct),
        }
    }
}

impl SamplingPresets {
    /// Whether a file's temperature, top-p and top-k only repeat a preset for thinking.
    fn are_for_thinking(&self, file: SamplingSettings) -> bool {
        let file = file.or(self.thinking);
        let repeats = |preset: SamplingSettings| preset.or(file) == file;
        repeats(self.thinking) || self.thinking_for_code.is_some_and(repeats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: SamplingLayers = SamplingLayers {
        greedy: false,
        flags: SamplingSettings {
            seed: Some(5),
            top_k: None,
            ..SamplingSettings::preset(1.5, 0.5, 0)
        },
        model_file: SamplingSettings {
            repetition_window: Some(64),
            repetition_penalty: Some(1.1),
            ..SamplingSettings::preset(1.0, 0.9, 40)
        },
        presets: None,
    };

    #[test]
    fn each_setting_comes_from_the_strongest_layer_that_has_it() {
        let request = SamplingSettings {
            temperature: Some(2.0),
            repetition_window: Some(usize::MAX),
            ..SamplingSettings::default()
        };
        let params = LAYERS.resolve(request, false, 9);
        assert_eq!(
            params.to_string(),
            "temperature 2, top-k 40, top-p 0.5, repetition penalty 1.1"
        );
        assert_eq!(params.seed, 5);
        assert_eq!(SamplingLayers::default().resolve(request, false, 9).seed, 9);
    }

    #[test]
    fn greedy_overrides_a_requests_temperature_and_keeps_its_penalty() {
        let request = SamplingSettings {
            temperature: Some(2.0),
            presence_penalty: Some(0.5),
            ..SamplingSettings::default()
        };
        let params = SamplingLayers { greedy: true, ..LAYERS }.resolve(request, true, 0);
        assert_eq!(params.to_string(), "greedy, presence penalty 0.5");
    }
}
