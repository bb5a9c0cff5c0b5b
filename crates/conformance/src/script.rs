//! Sequences of steps, played the way an engine would: scattered pages, reused slots, snapshots.

use ninfer_program::{
    Backend, Capacity, Error, Executor, KvDtype, PAGE_TOKENS, Pick, Program, Selection, Span,
};

use crate::Failure;

/// What to do to a loaded program.
#[derive(Default)]
pub(crate) struct Script {
    events: Vec<Event>,
    /// Each sequence's length so far.
    lengths: Vec<usize>,
    /// Whether tokens have RoPE coordinates that differ from their positions.
    spatial: bool,
    /// The questions that picks take in turn. Without any, each asks for its whole row.
    questions: Vec<Question>,
}

/// An owned [`Pick`].
#[derive(Default)]
pub(crate) struct Question {
    pub(crate) adjustments: Vec<(u32, f32)>,
    pub(crate) top: usize,
    pub(crate) target: Option<u32>,
    pub(crate) all_logits: bool,
}

enum Event {
    Step(Vec<Feed>),
    Fork { from: usize, to: usize, pages: usize },
}

struct Feed {
    sequence: usize,
    start: usize,
    tokens: usize,
    picks: usize,
}

impl Script {
    /// One span of each length, then twice a step of each number of one-token spans: back ends
    /// choose kernels by the number of rows, and may replay a recorded step.
    pub(crate) fn rows(lengths: &[usize], batches: &[usize]) -> Self {
        let script = Self::default();
        let script = lengths.iter().fold(script, |script, &n| script.restart(0).step(&[(0, n)]));
        batches.iter().fold(script, |script, &batch| script.decode(batch, 2))
    }

    /// A step of `(sequence, tokens)` spans that picks every token.
    pub(crate) fn step(self, spans: &[(usize, usize)]) -> Self {
        self.picking(&spans.iter().map(|&(sequence, n)| (sequence, n, n)).collect::<Vec<_>>())
    }

    /// A step of `(sequence, tokens, picks)` spans.
    pub(crate) fn picking(mut self, spans: &[(usize, usize, usize)]) -> Self {
        let feeds = spans.iter().map(|&(sequence, tokens, picks)| {
            let length = self.length(sequence);
            *length += tokens;
            Feed { sequence, start: *length - tokens, tokens, picks }
        });
        let feeds = feeds.collect();
        self.events.push(Event::Step(feeds));
        self
    }

    /// Steps of one token for each of the first `sequences`, in an order that rotates.
    pub(crate) fn decode(self, sequences: usize, steps: usize) -> Self {
        (0..steps).fold(self, |script, step| {
            script.step(&(0..sequences).map(|i| ((i + step) % sequences, 1)).collect::<Vec<_>>())
        })
    }

    /// Starts a sequence again, over what it left in its pages and slot.
    pub(crate) fn restart(mut self, sequence: usize) -> Self {
        *self.length(sequence) = 0;
        self
    }

    /// Makes `to` a copy of `from`, which has just filled a page, sharing its pages.
    pub(crate) fn fork(mut self, from: usize, to: usize) -> Self {
        let length = *self.length(from);
        assert!(length.is_multiple_of(PAGE_TOKENS), "only whole pages can be shared");
        *self.length(to) = length;
        self.events.push(Event::Fork { from, to, pages: length / PAGE_TOKENS });
        self
    }

    pub(crate) fn spatial(self, spatial: bool) -> Self {
        Self { spatial, ..self }
    }

    pub(crate) fn asking(self, questions: Vec<Question>) -> Self {
        Self { questions, ..self }
    }

    fn length(&mut self, sequence: usize) -> &mut usize {
        self.lengths.resize(self.lengths.len().max(sequence + 1), 0);
        &mut self.lengths[sequence]
    }

    /// The least capacity that the script needs, so that a back end gets no slack.
    fn capacity(&self, kv: KvDtype) -> Capacity {
        let most = |measure: &dyn Fn(&[Feed]) -> usize| {
            let steps = self.events.iter().map(|event| match event {
                Event::Step(feeds) => measure(feeds),
                Event::Fork { .. } => 0,
            });
            steps.max().unwrap_or(0)
        };
        let context = most(&|feeds| feeds.iter().map(|f| f.start + f.tokens).max().unwrap_or(0));
        Capacity {
            tokens: most(&|feeds| feeds.iter().map(|feed| feed.tokens).sum()),
            spans: most(&<[Feed]>::len),
            picks: most(&|feeds| feeds.iter().map(|feed| feed.picks).sum()),
            context,
            pages: self.lengths.len() * context.div_ceil(PAGE_TOKENS),
            slots: self.lengths.len(),
            kv,
        }
    }

    /// Loads `program` and returns each step's answers.
    pub(crate) fn play(
        &self,
        backend: &dyn Backend,
        program: &Program,
        kv: KvDtype,
    ) -> Result<Vec<Vec<Selection>>, Failure> {
        let capacity = self.capacity(kv);
        let mut executor = backend.load(program, &capacity, &|_| {})?;
        if !matches!(executor.run(&[Span::default()]), Err(Error::Step(_))) {
            return Err(Failure::Mismatch("a span without tokens was not refused".into()));
        }

        let mut pool: Vec<u32> = (0..capacity.pages as u32).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut pool);
        let mut pages: Vec<Vec<u32>> =
            pool.chunks(capacity.pages_per_span()).map(Vec::from).collect();
        let mut answers = Vec::new();
        for event in &self.events {
            match *event {
                Event::Step(ref feeds) => {
                    let turn = answers.len();
                    answers.push(self.run(&mut *executor, program, feeds, &pages, turn)?);
                }
                Event::Fork { from, to, pages: count } => {
                    let shared = pages[from][..count].to_vec();
                    pages[to][..count].copy_from_slice(&shared);
                    executor.copy_state(from as u32, to as u32)?;
                }
            }
        }
        Ok(answers)
    }

    fn run(
        &self,
        executor: &mut dyn Executor,
        program: &Program,
        feeds: &[Feed],
        pages: &[Vec<u32>],
        turn: usize,
    ) -> Result<Vec<Selection>, Error> {
        let count: usize = feeds.iter().map(|feed| feed.tokens).sum();
        let table = program.embedded_tokens();
        let tokens: Vec<u32> = (0..count).map(|row| ((row + 37 * turn) % table) as u32).collect();
        let picks: Vec<Pick<'_>> = (0..count).map(|row| self.pick(row + turn)).collect();
        let coordinates: Vec<[u32; 3]> =
            tokens.iter().map(|token| [200_000 + token, token % 13, 5000 + token % 29]).collect();

        let mut end = 0;
        let spans = feeds.iter().map(|feed| {
            end += feed.tokens;
            let rows = end - feed.tokens..end;
            Span {
                tokens: &tokens[rows.clone()],
                start: feed.start,
                pages: &pages[feed.sequence][..(feed.start + feed.tokens).div_ceil(PAGE_TOKENS)],
                slot: feed.sequence as u32,
                coordinates: (self.spatial && feed.sequence % 2 == 0).then(|| &coordinates[rows]),
                picks: &picks[end - feed.picks..end],
            }
        });
        executor.run(&spans.collect::<Vec<_>>())
    }

    fn pick(&self, index: usize) -> Pick<'_> {
        if self.questions.is_empty() {
            return Pick { all_logits: true, ..Pick::default() };
        }
        let Question { ref adjustments, top, target, all_logits } =
            self.questions[index % self.questions.len()];
        Pick { adjustments, top, target, all_logits }
    }
}
