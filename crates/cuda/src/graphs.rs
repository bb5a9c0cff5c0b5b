//! The steps that replay a graph. Graphs take memory on the card, so all are recorded at load.

use std::collections::HashMap;

use ninfer_program::{Capacity, LogitsRequest, Pass, Program, Span};

use crate::CudaError;
use crate::driver::{Graph, Stream};
use crate::lowered::Lowered;
use crate::step::Step;
use crate::tables::{BRIEF_TOKENS, Shape};

/// The most tokens in a step that has a graph. Larger steps last long enough to hide their launches.
const GRAPH_TOKENS: usize = 32;
/// What the driver may take for one op of a graph.
const OP_BYTES: u64 = 2 << 10;

/// A step of spans that are all alike.
#[derive(Clone, Copy)]
struct Uniform {
    pass: Pass,
    spans: usize,
    length: usize,
    picks: usize,
    accepted: usize,
}

/// The steps that decode, verify drafts and make them. Those of unlike spans are too many to record.
fn common_steps(capacity: &Capacity, has_draft_pass: bool) -> Vec<Uniform> {
    let lengths = 1..=capacity.drafts.min(BRIEF_TOKENS - 1) + 1;
    let one = |pass, length, picks, accepted| Uniform { pass, spans: 1, length, picks, accepted };
    let mut kinds: Vec<_> =
        lengths.clone().map(|length| one(Pass::Main, length, length, 0)).collect();
    kinds.extend((capacity.drafts > 0).then(|| one(Pass::Main, 1, 1, 1)));
    kinds.extend(lengths.filter(|_| has_draft_pass).map(|length| one(Pass::Mtp, length, 1, 0)));
    let batches = kinds.into_iter().filter(|kind| kind.length <= capacity.context).map(|kind| {
        let most =
            (capacity.tokens.min(GRAPH_TOKENS) / kind.length).min(capacity.logit_rows / kind.picks);
        (1..=most.min(capacity.spans)).map(move |spans| Uniform { spans, ..kind })
    });
    batches.flatten().collect()
}

#[derive(Default)]
pub(crate) struct Graphs(HashMap<Shape, Graph>);

impl Graphs {
    /// An upper bound on the card's memory that a program's graphs take.
    pub(crate) fn most_bytes(program: &Program, capacity: &Capacity) -> u64 {
        let steps = common_steps(capacity, program.has_mtp_pass());
        steps.iter().map(|step| OP_BYTES * program.pass(step.pass).len() as u64).sum()
    }

    /// `words` has room for a step's tables.
    pub(crate) fn record(
        lowered: &Lowered,
        stream: &Stream,
        overlap: bool,
        words: &mut [u32],
    ) -> Result<Self, CudaError> {
        let (tokens, picks) = ([0; BRIEF_TOKENS], [LogitsRequest::default(); BRIEF_TOKENS]);
        let mut graphs = HashMap::new();
        for uniform in common_steps(&lowered.capacity, lowered.has_draft_pass()) {
            let Uniform { pass, accepted, .. } = uniform;
            let (tokens, picks) = (&tokens[..uniform.length], &picks[..uniform.picks]);
            let span = Span { tokens, block_table: &[0], logit_rows: picks, ..Span::default() };
            // A tower takes no step without given rows.
            if lowered.rules.check(pass, &[span]).is_err() {
                continue;
            }
            let spans = &vec![Span { accepted, ..span }; uniform.spans];
            let tables = &lowered.layout.write(pass, spans, words);
            let step = Step { spans, tables, stream, overlap, profile: None };
            graphs.insert(tables.shape, stream.capture(|| lowered.pass(pass).launch(&step))?);
        }
        Ok(Self(graphs))
    }

    pub(crate) fn find(&self, step: &Step) -> Option<&Graph> {
        let recorded = step.profile.is_none()
            && step.tables.runs.count == 0
            && step.spans.iter().all(|span| span.input_embeds.is_empty());
        self.0.get(&step.tables.shape).filter(|_| recorded)
    }
}
