//! A span that owns its lists, so that it can be built from parts and outlive its sequence.

use ninfer_program::{Executor, LogitsOutput, LogitsRequest, Pass, Span};

use crate::Error;
use crate::text::Rows;

/// See [`Span`] for the fields.
#[derive(Default)]
pub(crate) struct Leg {
    pub(crate) tokens: Vec<u32>,
    pub(crate) start: usize,
    pub(crate) pages: Vec<u32>,
    pub(crate) slot: u32,
    pub(crate) coordinates: Option<Vec<[u32; 3]>>,
    pub(crate) rows: Vec<Rows>,
    pub(crate) drafts: usize,
    pub(crate) accepted: usize,
    pub(crate) recall: usize,
}

/// Runs a step of one span for each leg and its picks.
pub(crate) fn run(
    executor: &mut dyn Executor,
    pass: Pass,
    legs: &[(Leg, Vec<LogitsRequest<'_>>)],
) -> Result<Vec<LogitsOutput>, Error> {
    let given: Vec<Vec<_>> =
        legs.iter().map(|(leg, _)| leg.rows.iter().map(Rows::given).collect()).collect();
    let spans = legs.iter().zip(&given).map(|((leg, picks), given)| Span {
        tokens: &leg.tokens,
        start: leg.start,
        block_table: &leg.pages,
        slot: leg.slot,
        coordinates: leg.coordinates.as_deref(),
        logit_rows: picks,
        input_embeds: given,
        drafts: leg.drafts,
        accepted: leg.accepted,
        previous_row: leg.recall,
    });
    Ok(executor.run_pass(pass, &spans.collect::<Vec<_>>())?)
}
