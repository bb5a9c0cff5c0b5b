//! The trained drafting heads, against one that is written out in PyTorch.

use libtest_mimic::{Completion, Failed, Trial};
use ninfer_engine::{Context, Demand, Drafter, Drafts, Engine, Event, Prompt, Sampling, Task};
use ninfer_models::{DraftHead, Model, ProgramOptions};
use ninfer_program::{Backend, Capacity, KvDtype, LogitsRequest, PAGE_TOKENS, Pass, Program, Span};
use ninfer_tests::Subject;
use serde::Deserialize;

use crate::data::{self, Sequence};
use crate::drift::{Bounds, Score, compare, compare_rows, verdict};
use crate::steered;

const CONTEXT: usize = 256;
/// How far the share of accepted drafts may be from PyTorch's, where rounding can turn a near tie.
const SHARE_MARGIN: f64 = 0.03;

#[derive(Deserialize)]
struct Golden {
    document: Document,
    /// Guesses in a step.
    drafts: usize,
    replies: Vec<Reply>,
}

#[derive(Deserialize)]
struct Document {
    /// Scored by the head, from its third token.
    #[serde(flatten)]
    sequence: Sequence,
    last_logits: Vec<f32>,
    /// The head's logits after those, from its own state.
    further_logits: Vec<f32>,
}

#[derive(Deserialize)]
struct Reply {
    prompt: Vec<u32>,
    reply: Vec<u32>,
    drafted: usize,
    accepted: usize,
}

pub(crate) fn trials(subject: &Subject, bounds: Bounds) -> [Trial; 2] {
    ["qwen3.5", "qwen3.5-moe"].map(|family| {
        subject.trial(&format!("drafting/{family}"), move |backend| {
            let golden: Golden = data::golden(&format!("{family}-drafting"))?;
            let model = Model::open(&data::path(&format!("checkpoints/{family}")))?;
            let options = ProgramOptions { draft: Some(DraftHead::Full), ..Default::default() };
            let program = model.program_with(&options)?;
            logits_agree(backend, &program, &golden.document, bounds)?;
            acceptance_agrees(backend, &program, &golden, bounds.exact)?;
            Ok(Completion::Completed)
        })
    })
}

fn logits_agree(
    backend: &dyn Backend,
    program: &Program,
    document: &Document,
    bounds: Bounds,
) -> Result<(), Failed> {
    let capacity = Capacity {
        tokens: CONTEXT,
        spans: 1,
        logit_rows: CONTEXT,
        context: CONTEXT,
        pages: CONTEXT / PAGE_TOKENS,
        slots: 1,
        drafts: 0,
        kv: KvDtype::Bf16,
    };
    let mut executor = backend.load(program, &capacity, &|_| ())?;
    let (tokens, pages) = (&document.sequence.tokens, Vec::from_iter(0..capacity.pages as u32));
    let (count, span) = (tokens.len() - 2, Span { block_table: &pages, ..Span::default() });
    executor.run(&[Span { tokens: &tokens[..count], ..span }])?;

    let pick = |&next| LogitsRequest {
        top_k: 2,
        target: Some(next),
        all_logits: true,
        ..LogitsRequest::default()
    };
    let picks: Vec<_> = tokens[2..].iter().map(pick).collect();
    let first = Span { tokens: &tokens[1..=count], logit_rows: &picks, ..span };
    let rows = executor.run_pass(Pass::Mtp, &[first])?;
    let scores: Vec<_> = rows.iter().map(Score::of).collect();
    compare("the head", &scores, &Vec::from_iter(document.sequence.scores()), bounds)?;
    let (last, width) = (&rows[count - 1].logits, program.vocab());
    compare_rows("its last logits", last, &document.last_logits, width, bounds)?;

    let (tokens, picks) = (&tokens[count + 1..], &picks[..1]);
    let further = Span { tokens, logit_rows: picks, start: count, previous_row: count - 1, ..span };
    let further = &executor.run_pass(Pass::Mtp, &[further])?[0].logits;
    compare_rows("a second draft's logits", further, &document.further_logits, width, bounds)
}

/// An `exact` back end must find PyTorch's replies unaided, and have the same drafts accepted.
fn acceptance_agrees(
    backend: &dyn Backend,
    program: &Program,
    golden: &Golden,
    exact: bool,
) -> Result<(), Failed> {
    let mut demand = Demand::new(Context::Exactly(CONTEXT));
    demand.drafts = golden.drafts;
    let mut engine = Engine::load(backend, program, demand.fit(backend, program)?, &|_| ())?;
    engine.speculate(Drafter::Head)?;
    let (mut found, mut expected) = (Drafts::default(), Drafts::default());
    for Reply { prompt, reply, drafted, accepted } in &golden.replies {
        let id = engine.open()?;
        engine.start(id, &Prompt::new(prompt, Task::Generate(Sampling::GREEDY)))?;
        // The first token, and then each step's own token after its accepted drafts.
        for &token in &reply[..1 + drafted / golden.drafts + accepted] {
            if !exact {
                steered::allow_only(&mut engine, id, token);
            }
            assert_eq!(engine.step()?, [Event::Token(id, token)]);
        }
        let tally = engine.drafts(id);
        (found.drafted, found.accepted) =
            (found.drafted + tally.drafted, found.accepted + tally.accepted);
        (expected.drafted, expected.accepted) =
            (expected.drafted + drafted, expected.accepted + accepted);
        engine.close(id);
    }
    let share = |drafts: Drafts| drafts.accepted as f64 / drafts.drafted as f64;
    let is_near = (share(found) - share(expected)).abs() <= SHARE_MARGIN;
    let report = format!("{found:?} against PyTorch's {expected:?}");
    verdict(if exact { found == expected } else { is_near }, report)
}
