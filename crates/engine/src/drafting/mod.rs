//! Decides how many draft tokens each step has, from what they have gained and cost so far.
//!
//! [`acceptance`] and [`costs`] estimate, and [`plan`] chooses by the estimates. Those can be wrong,
//! and it takes some waste to correct them. So the [`Governor`] also keeps accounts of the time that
//! was really saved and spent, and stops all drafting while that has lost more than its allowance.

mod acceptance;
mod costs;
mod plan;

pub(crate) use acceptance::{Acceptance, GuessKind};
pub(crate) use costs::{DecodingBatch, DraftShape};
pub(crate) use plan::{Choice, Offer};

use self::costs::DraftCosts;
use self::plan::Planner;

/// The part of decoding's time that drafts may waste.
const DECODING_ALLOWANCE: f64 = 0.01;
/// The same for steps with prompts. It is about what the head of a large model takes to read them.
const PROMPT_ALLOWANCE: f64 = 0.02;
/// Plain steps that may be lost beyond the allowance, so that there can be a first try.
const MOST_DEBT: f64 = 2.0;
/// Plain steps that an account can be ahead or behind by. So an old gain does not excuse a lasting
/// loss, and one long pause does not end drafting for good.
const BALANCES: (f64, f64) = (-16.0, 32.0);

/// A step that is about to be planned, or has been run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StepLoad {
    pub(crate) decoding: DecodingBatch,
    pub(crate) has_prompt: bool,
}

/// The last step that the device ran.
#[derive(Clone, Copy, Default)]
struct LastStep {
    has_prompt: bool,
    seconds: f64,
    /// The seconds that each of its accepted drafts saves.
    token_seconds: f64,
}

pub(crate) struct Governor {
    /// Of all sequences together.
    pub(crate) acceptance: Acceptance,
    costs: DraftCosts,
    /// Seconds that may yet be wasted while only decoding.
    decoding_balance: f64,
    /// The same around steps with prompts. It is apart, so that reading a long prompt does not use up
    /// what the first drafts after it need.
    prompt_balance: f64,
    /// What the head takes to read a step's prompts, as a part of that step.
    reading_cost: f64,
    /// The verdict for the latest batch that decoded.
    head_pays: bool,
    last: LastStep,
}

impl Default for Governor {
    fn default() -> Self {
        Self {
            acceptance: Acceptance::default(),
            costs: DraftCosts::default(),
            decoding_balance: 0.0,
            prompt_balance: 0.0,
            reading_cost: PROMPT_ALLOWANCE,
            head_pays: true,
            last: LastStep::default(),
        }
    }
}

impl Governor {
    /// Whether the MTP head should keep up with the decoding sequences, which make these offers.
    pub(crate) fn runs_head(
        &mut self,
        load: StepLoad,
        offers: &[Offer],
        spare_rows: usize,
    ) -> bool {
        if !offers.is_empty() {
            self.head_pays = self.planner(load, spare_rows).head_pays(offers);
        }
        let balance =
            if self.last.has_prompt { self.prompt_balance } else { self.decoding_balance };
        self.head_pays && self.is_solvent(balance)
    }

    /// Whether the head should read the last step's chunk of a prompt. The end of a prompt tells it the
    /// most, so that may be read on credit.
    pub(crate) fn reads_prompt(&self, is_near_end: bool) -> bool {
        let price = if is_near_end { 0.0 } else { self.reading_cost * self.last.seconds };
        self.head_pays && self.prompt_balance >= price
    }

    /// Whether the coming step may have drafts.
    pub(crate) fn may_draft(&self, load: StepLoad) -> bool {
        if load.has_prompt {
            // They take rows from the prompts, so they are paid for by earlier gains.
            self.prompt_balance > self.costs.plain_seconds().max(self.last.seconds / 4.0)
        } else {
            self.costs.knows_plain_step(load.decoding) && self.is_solvent(self.decoding_balance)
        }
    }

    /// A choice for each offer.
    pub(crate) fn choose(
        &self,
        load: StepLoad,
        offers: &[Offer],
        spare_rows: usize,
    ) -> Vec<Choice> {
        self.planner(load, spare_rows).choose(offers)
    }

    /// Learns from a pass of the head that has made guesses for the coming step.
    pub(crate) fn record_pass(&mut self, load: StepLoad, is_first: bool, seconds: f64) {
        if !self.last.has_prompt {
            self.costs.record_pass(load.decoding, is_first, seconds);
        }
    }

    /// Learns from a pass of the head over the last step's prompts.
    pub(crate) fn record_reading(&mut self, seconds: f64) {
        // A pass that was held up must not keep the head from ever reading again.
        self.reading_cost = (seconds / self.last.seconds).min(4.0 * PROMPT_ALLOWANCE);
    }

    /// Pays for all that was done since the last step to propose drafts.
    pub(crate) fn record_proposing(&mut self, seconds: f64) {
        self.book(-seconds);
    }

    /// Learns from a step of `rows` in all.
    pub(crate) fn record_step(
        &mut self,
        load: StepLoad,
        shape: DraftShape,
        rows: usize,
        seconds: f64,
    ) {
        let (allowance, spent, token_seconds) = if load.has_prompt {
            // Every row of such a step costs about the same.
            let row_seconds = seconds / rows as f64;
            (PROMPT_ALLOWANCE, shape.drafts as f64 * row_seconds, row_seconds)
        } else {
            let spent = self.costs.record_step(load.decoding, shape, seconds);
            (DECODING_ALLOWANCE, spent, self.costs.plain_seconds() / load.decoding.sequences as f64)
        };
        self.last = LastStep { has_prompt: load.has_prompt, seconds, token_seconds };
        self.book(allowance * (seconds - spent) - spent);
    }

    /// Notes that `count` of the last step's drafts were accepted.
    pub(crate) fn record_accepted(&mut self, count: usize) {
        self.book(count as f64 * self.last.token_seconds);
    }

    /// Adds to the account of the last step.
    fn book(&mut self, seconds: f64) {
        let plain = self.costs.plain_seconds();
        let step = plain.max(self.last.seconds / BALANCES.1);
        let (least, most) = (BALANCES.0 * step, BALANCES.1 * step);
        if self.last.has_prompt {
            self.prompt_balance = (self.prompt_balance + seconds).clamp(least, most);
            return;
        }
        // Gains beyond what decoding needs in hand go to the prompts.
        let balance = self.decoding_balance + seconds;
        let surplus = (balance - most / 2.0).clamp(0.0, (most - self.prompt_balance).max(0.0));
        self.prompt_balance += surplus;
        self.decoding_balance = (balance - surplus).clamp(least, most);
    }

    fn is_solvent(&self, balance: f64) -> bool {
        balance >= -MOST_DEBT * self.costs.plain_seconds()
    }

    fn planner(&self, load: StepLoad, spare_rows: usize) -> Planner<'_> {
        Planner { costs: &self.costs, sequences: load.decoding.sequences, spare_rows }
    }
}
