//! A back end that repeats the last turn of its prompt, so that each request scripts its own reply.
//!
//! It reads that turn from its pages, and checks its state slot against them, so a fault in the
//! cache shows. Control-token spellings come out as those tokens, and `%E4` as that byte. Where
//! an agent wraps the user's words, only what is between `«` and `»` is repeated.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ninfer_chat::Tokenizer;
use ninfer_program::{
    Backend, Candidate, Capacity, Direction, Error, Executor, InFlight, LogitsOutput,
    LogitsRequest, PAGE_TOKENS, Pass, Program, Span, StepRules, Stored, Support, SwapSpace,
    Transfer,
};

/// The scripted token's lead over all the others.
pub(crate) const LEAD: f32 = 30.0;
const CONTROLS: [&str; 6] =
    ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"];

#[derive(Default)]
pub(crate) struct Controls {
    /// The steps that have begun.
    pub(crate) steps: AtomicUsize,
    /// If not zero, this step and later ones wait.
    pub(crate) held_from: AtomicUsize,
    pub(crate) broken: AtomicBool,
    /// The last prompt that was answered, with control tokens in `⟦⟧`.
    pub(crate) prompt: Mutex<String>,
}

#[derive(Clone)]
pub(crate) struct Parrot {
    pub(crate) controls: Arc<Controls>,
    ids: [u32; 6],
}

struct Caches {
    parrot: Parrot,
    rules: StepRules,
    vocab: usize,
    pages: Vec<[u32; PAGE_TOKENS]>,
    slots: Vec<Slot>,
    host: SwapSpace,
    in_flight: InFlight<Vec<LogitsOutput>>,
    host_pages: HashMap<u32, [u32; PAGE_TOKENS]>,
    host_slots: HashMap<u32, Slot>,
}

#[derive(Clone, Default)]
struct Slot {
    state: u64,
    journal: Vec<u32>,
}

impl Parrot {
    /// The tokenizer's first 256 ids must be bytes.
    pub(crate) fn new(tokenizer: &Tokenizer) -> Self {
        Self {
            controls: Arc::default(),
            ids: CONTROLS.map(|tag| tokenizer.encode(tag).unwrap()[0]),
        }
    }

    fn encode(&self, mut text: &[u8]) -> Vec<u32> {
        let mut ids = Vec::new();
        while let [first, rest @ ..] = text {
            let mut tags = CONTROLS.iter().zip(self.ids);
            let tag =
                (*first == b'<').then(|| tags.find(|(tag, _)| text.starts_with(tag.as_bytes())));
            let tag = tag.flatten().map(|(tag, id)| (id, tag.len()));
            let escape = || u32::from_str_radix(str::from_utf8(rest.get(..2)?).ok()?, 16).ok();
            let escaped = if *first == b'%' { escape().map(|byte| (byte, 3)) } else { None };
            let (id, length) = tag.or(escaped).unwrap_or((u32::from(*first), 1));
            ids.push(id);
            text = &text[length..];
        }
        ids
    }

    fn spell(&self, ids: &[u32]) -> String {
        let bytes = ids.iter().flat_map(|&id| match self.ids.iter().position(|&tag| tag == id) {
            Some(index) => {
                format!("⟦{}⟧", CONTROLS[index].trim_matches(['<', '|', '>'])).into_bytes()
            }
            None => vec![id as u8],
        });
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
    }

    /// Without turns, it counts up to `9`.
    fn next(&self, seen: &[u32]) -> u32 {
        let [start, end, ..] = self.ids;
        let mut turns = seen.rsplit(|&id| id == start).peekable();
        let (own, Some(&last)) = (turns.next().unwrap(), turns.peek()) else {
            return Some(seen[seen.len() - 1] + 1).filter(|&id| id <= b'9'.into()).unwrap_or(end);
        };
        let text = |turn: &[u32]| -> Vec<u8> {
            let text = turn.iter().skip_while(|&&id| id != 10).skip(1);
            text.take_while(|&&id| id != end).map(|&id| id as u8).collect()
        };
        let mut users = turns.take_while(|turn| turn.first() == Some(&b'u'.into()));
        let marked = users.find_map(|turn| {
            let text = String::from_utf8(text(turn)).ok()?;
            Some(text.split_once('«')?.1.split_once('»')?.0.into())
        });
        let script = self.encode(&marked.unwrap_or_else(|| text(last)));
        let (opened, closed) = ("assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n");
        let header = [closed, opened].map(|text| self.encode(text.as_bytes()));
        // Only a wrong draft leads anywhere else.
        let Some(written) = header.iter().find_map(|header| own.strip_prefix(&header[..])) else {
            return end;
        };
        if written.is_empty() {
            *self.controls.prompt.lock().unwrap() = self.spell(seen);
        }
        script.get(written.len()).copied().unwrap_or(end)
    }
}

impl Backend for Parrot {
    fn description(&self) -> String {
        "the parrot".into()
    }

    fn support(&self) -> Support {
        Support::everything("parrot")
    }

    fn free_memory(&self) -> Result<u64, Error> {
        Ok(u64::MAX)
    }

    fn footprint(&self, _: &Program, _: &Capacity) -> u64 {
        0
    }

    fn preferred_step_tokens(&self) -> usize {
        256
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        _: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Executor>, Error> {
        Ok(Box::new(Caches {
            parrot: self.clone(),
            rules: StepRules::new(program, capacity),
            vocab: program.vocab(),
            pages: vec![[0; PAGE_TOKENS]; capacity.pages],
            slots: vec![Slot::default(); capacity.slots],
            host: SwapSpace::default(),
            in_flight: InFlight::default(),
            host_pages: HashMap::new(),
            host_slots: HashMap::new(),
        }))
    }
}

fn fold(state: u64, tokens: &[u32]) -> u64 {
    tokens.iter().fold(state, |state, &id| state.wrapping_mul(1_000_003).wrapping_add(id.into()))
}

impl Caches {
    fn select(&self, pick: &LogitsRequest<'_>, token: u32) -> LogitsOutput {
        if pick.logit_bias.is_empty()
            && !pick.all_logits
            && pick.top_k == 1
            && pick.target.is_none()
        {
            let candidates = vec![Candidate { token, logit: LEAD }];
            return LogitsOutput { candidates, ..LogitsOutput::default() };
        }
        let mut logits = vec![0.0; self.vocab];
        logits[token as usize] = LEAD;
        pick.logit_bias.iter().for_each(|&(token, amount)| logits[token as usize] += amount);
        let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let target_log_prob = pick.target.map(|target| logits[target as usize] - total);
        let mut candidates = Vec::new();
        if pick.top_k > 0 {
            candidates.extend((0..).zip(&logits).map(|(token, &logit)| Candidate { token, logit }));
            candidates.sort_by(Candidate::by_rank);
            candidates.truncate(pick.top_k);
        }
        LogitsOutput {
            candidates,
            target_logprob: target_log_prob,
            logits: if pick.all_logits { logits } else { Vec::new() },
        }
    }
}

impl Caches {
    fn compute(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<Vec<LogitsOutput>, Error> {
        self.rules.check(pass, spans)?;
        let controls = &self.parrot.controls;
        let step = controls.steps.fetch_add(1, SeqCst) + 1;
        while (1..=step).contains(&controls.held_from.load(SeqCst)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        if controls.broken.load(SeqCst) {
            return Err(Error::Device("the parrot is no more".into()));
        }
        let mut selections = Vec::new();
        for span in spans {
            for (at, &token) in (span.start..).zip(span.tokens) {
                self.pages[span.block_table[at / PAGE_TOKENS] as usize][at % PAGE_TOKENS] = token;
            }
            let pages: Vec<_> =
                span.block_table.iter().map(|&page| self.pages[page as usize]).collect();
            let seen = &pages.as_flattened()[..span.end()];
            let slot = &mut self.slots[span.slot as usize];
            let state = if span.start == 0 { 0 } else { slot.state };
            let state = fold(state, &slot.journal[..span.accepted]);
            if span.tokens.len() > 1 {
                assert_eq!(state, fold(0, &seen[..span.start]), "the state and the pages disagree");
            }
            let (settled, drafts) = span.tokens.split_at(span.tokens.len() - span.drafts);
            *slot = Slot { state: fold(state, settled), journal: drafts.to_vec() };
            for (end, pick) in (span.end() + 1 - span.logit_rows.len()..).zip(span.logit_rows) {
                selections.push(self.select(pick, self.parrot.next(&seen[..end])));
            }
        }
        Ok(selections)
    }
}

impl Executor for Caches {
    fn submit(&mut self, pass: Pass, spans: &[Span<'_>]) -> Result<(), Error> {
        self.in_flight.check_idle()?;
        let outputs = self.compute(pass, spans)?;
        self.in_flight.set(outputs);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<LogitsOutput>, Error> {
        self.in_flight.take()
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), Error> {
        self.slots[to as usize] = self.slots[from as usize].clone();
        Ok(())
    }

    fn reserve_swap(&mut self, wanted: SwapSpace) -> Option<SwapSpace> {
        self.host = wanted;
        Some(wanted)
    }

    fn swap(&mut self, transfers: &[Transfer]) -> Result<(), Error> {
        self.rules.check_transfers(transfers, self.host)?;
        for &Transfer { stored, direction, device, host } in transfers {
            let device = device as usize;
            match (stored, direction) {
                (Stored::Page, Direction::Out) => {
                    _ = self.host_pages.insert(host, self.pages[device])
                }
                (Stored::Page, Direction::In) => self.pages[device] = self.host_pages[&host],
                (Stored::Slot, Direction::Out) => {
                    _ = self.host_slots.insert(host, self.slots[device].clone())
                }
                (Stored::Slot, Direction::In) => {
                    self.slots[device] = self.host_slots[&host].clone()
                }
            }
        }
        Ok(())
    }
}
