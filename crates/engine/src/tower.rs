//! A loaded vision tower: sheets in, the text model's input rows out.

use ninfer_program::{
    Backend, Capacity, Executor, GatherRows, ImageTile, InputEmbeds, KvDtype, LogitsRequest, Op,
    PAGE_TOKENS, Program, Span,
};

use crate::Error;
use crate::text::Run;

/// Sheets in one step, if they are small enough. Batching them keeps a GPU busy.
const SHEETS: usize = 16;

/// Encodes pictures for an [`Engine`](crate::Engine).
pub struct Tower {
    executor: Box<dyn Executor>,
    capacity: Capacity,
    /// Patches for each output row.
    group: usize,
}

fn group(program: &Program) -> usize {
    let groups = program.ops().iter().filter_map(|op| match op {
        Op::Gather(op) => match op.rows {
            GatherRows::Logits { group } => Some(group),
            GatherRows::PreviousHidden => None,
        },
        _ => None,
    });
    groups.max().unwrap_or(1)
}

fn capacity(program: &Program, patches: usize) -> Capacity {
    Capacity {
        tokens: patches,
        spans: SHEETS,
        logit_rows: patches / group(program),
        context: patches,
        // Each sheet starts a page.
        pages: patches / PAGE_TOKENS + SHEETS,
        slots: SHEETS,
        drafts: 0,
        kv: KvDtype::Bf16,
    }
}

impl Tower {
    /// An upper bound on the bytes that [`load`](Self::load) takes.
    pub fn footprint(backend: &dyn Backend, program: &Program, patches: usize) -> u64 {
        backend.footprint(program, &capacity(program, patches))
    }

    /// Loads a tower for sheets of up to `patches` rows.
    pub fn load(
        backend: &dyn Backend,
        program: &Program,
        patches: usize,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        let capacity = capacity(program, patches);
        Ok(Self {
            executor: backend.load(program, &capacity, progress)?,
            capacity,
            group: group(program),
        })
    }

    /// The most tokens that one sheet may stand for.
    pub fn most_tokens(&self) -> usize {
        self.capacity.logit_rows
    }

    /// Each sheet's output rows, end to end. Together the sheets must fit one step.
    pub fn encode(&mut self, sheets: &[ImageTile]) -> Result<Vec<Vec<f32>>, Error> {
        let lengths = || sheets.iter().map(|sheet| sheet.coordinates.len());
        let longest = lengths().max().unwrap_or(0);
        let (tokens, picks) = (
            vec![0; longest],
            vec![
                LogitsRequest { all_logits: true, ..LogitsRequest::default() };
                longest / self.group
            ],
        );
        let pages: Vec<u32> = (0..self.capacity.pages as u32).collect();
        let mut pages = pages.as_slice();
        let given: Vec<_> = sheets
            .iter()
            .map(|sheet| [InputEmbeds { first: 0, values: &sheet.pixel_values }])
            .collect();
        let spans = lengths().enumerate().map(|(index, length)| Span {
            tokens: &tokens[..length],
            block_table: pages.split_off(..length.div_ceil(PAGE_TOKENS)).unwrap_or_default(),
            slot: index as u32,
            coordinates: Some(&sheets[index].coordinates),
            logit_rows: &picks[..length / self.group],
            input_embeds: &given[index],
            ..Span::default()
        });
        let rows = self.executor.run(&spans.collect::<Vec<_>>())?;
        let mut rows = rows.iter().map(|row| row.logits.as_slice());
        Ok(lengths()
            .map(|length| rows.by_ref().take(length / self.group).collect::<Vec<_>>().concat())
            .collect())
    }

    /// Gives each run its rows, in as few steps as they fit. Rows that the model could not take are
    /// refused here, where the fault is still one sequence's.
    pub(crate) fn fill(&mut self, mut runs: &mut [&mut Run]) -> Result<(), Error> {
        while !runs.is_empty() {
            let mut tokens = 0;
            let fitting = runs.iter().take(SHEETS).take_while(|run| {
                tokens += run.positions.len();
                tokens <= self.most_tokens()
            });
            let count = fitting.count().max(1);
            let (batch, rest) = runs.split_at_mut(count);
            let sheets: Vec<_> = batch.iter().map(|run| run.picture.tile(run.sheet)).collect();
            let tokens = sheets.iter().map(|sheet| sheet.coordinates.len() / self.group);
            if !tokens.eq(batch.iter().map(|run| run.positions.len())) {
                return Err(Error::Misplaced);
            }
            for (run, rows) in batch.iter_mut().zip(self.encode(&sheets)?) {
                // A fold, unlike `all`, is vectorised.
                if !rows.iter().fold(true, |finite, value| finite & value.is_finite()) {
                    return Err(Error::NotFinite);
                }
                run.rows = Some(rows.into());
            }
            runs = rest;
        }
        Ok(())
    }
}
