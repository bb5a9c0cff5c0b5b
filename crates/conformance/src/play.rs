//! Plays a script the way an engine would: scattered pages, reused slots, snapshots.

use ninfer_program::{
    Backend, Capacity, Direction, Error, Executor, InputEmbeds, KvDtype, LogitsOutput,
    LogitsRequest, Op, PAGE_TOKENS, Pass, Program, Span, Stored, SwapSpace, Transfer,
};

use crate::Failure;
use crate::data::{Data, INPUT_ROWS};
use crate::script::{Event, Part, Question, Script};

struct Player<'a> {
    script: &'a Script,
    program: &'a Program,
    executor: Box<dyn Executor>,
    /// Each sequence's pages.
    pages: Vec<Vec<u32>>,
}

impl Script {
    /// Loads `program` and returns each step's answers.
    pub(crate) fn play(
        &self,
        backend: &dyn Backend,
        program: &Program,
        kv: KvDtype,
    ) -> Result<Vec<Vec<LogitsOutput>>, Failure> {
        let capacity = self.capacity(kv);
        let mut executor = backend.load(program, &capacity, &|_| {})?;
        if !matches!(executor.run(&[Span::default()]), Err(Error::Step(_))) {
            return Err(Failure::Mismatch("a span without tokens was not refused".into()));
        }
        let mut pool: Vec<u32> = (0..capacity.pages as u32).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut pool);
        let pages = pool.chunks(capacity.pages_per_span()).map(Vec::from).collect();

        let mut player = Player { script: self, program, executor, pages };
        let mut answers = Vec::new();
        for event in &self.events {
            match *event {
                Event::Step(pass, ref parts) => {
                    answers.push(player.run(pass, parts, answers.len())?)
                }
                Event::Swap { sequence, pages } => player.swap(sequence, pages)?,
                Event::Fork { from, to, pages: count } => {
                    let shared = player.pages[from][..count].to_vec();
                    player.pages[to][..count].copy_from_slice(&shared);
                    player.executor.copy_state(from as u32, to as u32)?;
                }
            }
        }
        Ok(answers)
    }

    /// The least capacity that the script needs, so that a back end gets no slack.
    fn capacity(&self, kv: KvDtype) -> Capacity {
        let steps = self.events.iter().filter_map(|event| match event {
            Event::Step(_, parts) => Some(parts),
            _ => None,
        });
        let in_step = |count: fn(&Part) -> usize| {
            steps.clone().map(|parts| parts.iter().map(count).sum()).max().unwrap_or(0)
        };
        let in_span =
            |count: fn(&Part) -> usize| steps.clone().flatten().map(count).max().unwrap_or(0);
        let context = in_span(|part| part.start + part.tokens);
        Capacity {
            tokens: in_step(|part| part.tokens),
            spans: in_step(|_| 1),
            logit_rows: in_step(|part| part.picks),
            context,
            pages: self.next.len() * context.div_ceil(PAGE_TOKENS),
            slots: self.next.len(),
            drafts: in_span(|part| part.drafts),
            kv,
        }
    }

    fn pick(&self, index: usize) -> LogitsRequest<'_> {
        if self.questions.is_empty() {
            return LogitsRequest { all_logits: true, ..LogitsRequest::default() };
        }
        let Question { ref adjustments, top, target, all_logits } =
            self.questions[index % self.questions.len()];
        LogitsRequest { logit_bias: adjustments, top_k: top, target, all_logits }
    }
}

impl Player<'_> {
    fn run(&mut self, pass: Pass, parts: &[Part], turn: usize) -> Result<Vec<LogitsOutput>, Error> {
        let count: usize = parts.iter().map(|part| part.tokens).sum();
        let table =
            Some(self.program.embedded_tokens()).filter(|&rows| rows > 0).unwrap_or(INPUT_ROWS);
        let tokens: Vec<u32> = (0..count).map(|row| ((row + 37 * turn) % table) as u32).collect();
        let picks: Vec<LogitsRequest<'_>> =
            (0..count).map(|row| self.script.pick(row + turn)).collect();
        let coordinates: Vec<[u32; 3]> =
            tokens.iter().map(|token| [200_000 + token, token % 13, 5000 + token % 29]).collect();
        let width = self.program.input_embeds_width();
        let values = Data::new().values((count + turn) * width, -2.0, 2.0);
        let mut values = &values[turn * width..];
        let given = parts.iter().map(|part| {
            let own = values.split_off(..part.tokens * width).unwrap_or_default();
            self.given(pass, own, turn + part.sequence)
        });
        let given: Vec<_> = given.collect();

        let mut end = 0;
        let spans = parts.iter().zip(&given).map(|(part, given)| {
            end += part.tokens;
            let (rows, spatial) =
                (end - part.tokens..end, self.script.spatial && part.sequence % 2 == 0);
            Span {
                tokens: &tokens[rows.clone()],
                start: part.start,
                block_table: &self.pages[part.sequence]
                    [..(part.start + part.tokens).div_ceil(PAGE_TOKENS)],
                slot: part.sequence as u32,
                coordinates: spatial.then(|| &coordinates[rows]),
                logit_rows: &picks[end - part.picks..end],
                input_embeds: given,
                drafts: part.drafts,
                accepted: part.accepted,
                previous_row: part.recall,
            }
        });
        self.executor.run_pass(pass, &spans.collect::<Vec<_>>())
    }

    /// A span's given rows: all where they are needed, and otherwise every other run of five, or none.
    fn given<'a>(&self, pass: Pass, values: &'a [f32], phase: usize) -> Vec<InputEmbeds<'a>> {
        let partial = self.program.ops()[self.program.pass(pass)].iter().find_map(|op| match op {
            Op::LoadEmbeds(feed) => Some(feed.partial),
            _ => None,
        });
        match partial {
            Some(false) => vec![InputEmbeds { first: 0, values }],
            Some(true) if phase % 3 < 2 => {
                let runs =
                    (0..).step_by(5).zip(values.chunks(5 * self.program.input_embeds_width()));
                runs.skip(phase % 3)
                    .step_by(2)
                    .map(|(first, values)| InputEmbeds { first, values })
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    fn swap(&mut self, sequence: usize, pages: usize) -> Result<(), Error> {
        let wanted = SwapSpace { pages: pages + 1, slots: 2 };
        if self.executor.reserve_swap(wanted) != Some(wanted) {
            return Ok(());
        }
        let transfers = |direction, pages: &[u32]| {
            let pages = pages.iter().zip(1..).map(|(&device, host)| (Stored::Page, device, host));
            let all = pages.chain([(Stored::Slot, sequence as u32, 1)]);
            all.map(|(stored, device, host)| Transfer { stored, direction, device, host })
                .collect::<Vec<_>>()
        };
        self.executor.swap(&transfers(Direction::Out, &self.pages[sequence][..pages]))?;
        self.run(Pass::Main, &[Part { sequence, tokens: 1, ..Part::default() }], 0)?;
        self.pages[sequence].rotate_left(1);
        self.executor.swap(&transfers(Direction::In, &self.pages[sequence][..pages]))
    }
}
