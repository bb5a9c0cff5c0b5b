//! Prompts with pictures.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ninfer_engine::{Drafter, Engine, Error, Event, Prompt, Sampling, Task, Tower};
use ninfer_program::{ImageTile, Picture, PlacedPicture};

use crate::hashing::{Hashing, VOCAB, logits, next_token, tower};
use crate::sharing::{GENERATE, engine, text};

/// Sheets whose rows count up, and a count of how many were asked for.
struct Counting {
    first: u32,
    tokens: usize,
    sheets_made: Arc<AtomicUsize>,
}

impl Counting {
    fn rows(&self, sheet: usize) -> impl Iterator<Item = u32> {
        (self.first + (sheet * self.tokens) as u32..).take(self.tokens)
    }
}

impl Picture for Counting {
    fn tile(&self, index: usize) -> ImageTile {
        self.sheets_made.fetch_add(1, Relaxed);
        let values = self.rows(index).flat_map(|row| [row as f32; VOCAB]).collect();
        ImageTile { pixel_values: values, coordinates: vec![[0; 3]; 2 * self.tokens] }
    }
}

#[derive(Clone, Default)]
struct Conversation {
    prompt: ninfer_program::Prompt,
    /// What the model is to see.
    seen: Vec<u32>,
    sheets_made: Arc<AtomicUsize>,
}

impl Conversation {
    fn say(&mut self, tokens: &[u32]) {
        self.prompt.tokens.extend(tokens);
        self.seen.extend(tokens);
    }

    fn show(&mut self, name: u8, sheets: usize, tokens: usize) {
        let picture = Counting {
            first: 1000 * u32::from(name),
            tokens,
            sheets_made: self.sheets_made.clone(),
        };
        let mut runs = Vec::new();
        for sheet in 0..sheets {
            runs.push(self.seen.len()..self.seen.len() + tokens);
            self.seen.extend(picture.rows(sheet));
            self.prompt.tokens.resize(self.seen.len(), 0);
            self.say(&[1]);
        }
        self.prompt.pictures.push(PlacedPicture {
            digest: [name; 32],
            picture: Arc::new(picture),
            placeholders: runs,
        });
    }

    /// Checks and adds an answer. Returns the cached tokens, and the sheets that were encoded.
    fn ask(&mut self, engine: &mut Engine) -> Result<(usize, usize), Error> {
        let id = engine.open()?;
        let cached = engine
            .start(id, &Prompt::of(&self.prompt, GENERATE))
            .inspect_err(|_| engine.close(id))?;
        let end = self.seen.len() + 70;
        while self.seen.len() < end {
            for event in engine.step()? {
                assert_eq!(event, Event::Token(id, next_token(&self.seen)));
                self.say(&[next_token(&self.seen)]);
            }
        }
        let drafts = engine.drafts(id);
        assert!(3 * drafts.accepted >= drafts.drafted, "{drafts:?}");
        engine.close(id);
        Ok((cached, self.sheets_made.swap(0, Relaxed)))
    }
}

fn seeing(recurrent: bool) -> Engine {
    let mut engine = engine(recurrent, 2000, 2, 100, 4);
    engine.attach(Tower::load(&Hashing { free_mib: 1000 }, &tower(), 400, &|_| {}).unwrap());
    engine
}

#[test]
fn rows_take_their_places_across_chunks_and_each_sheet_is_encoded_once() {
    for recurrent in [false, true] {
        let mut engine = seeing(recurrent);
        engine.speculate(Drafter::Head).unwrap();
        let mut conversation = Conversation::default();
        conversation.say(&text(1, 150));
        conversation.show(1, 1, 200);
        conversation.show(2, 20, 3);
        assert_eq!(conversation.ask(&mut engine).unwrap(), (0, 21));
        conversation.show(3, 2, 70);
        assert_eq!(conversation.ask(&mut engine).unwrap(), (500, 2));
    }
}

#[test]
fn another_picture_under_the_same_tokens_is_not_taken_from_the_cache() {
    let mut engine = seeing(false);
    let cached = [1, 2, 1].map(|name| {
        let mut conversation = Conversation::default();
        conversation.say(&text(1, 128));
        conversation.show(name, 1, 128);
        conversation.ask(&mut engine).unwrap()
    });
    assert_eq!(cached, [(0, 1), (128, 1), (256, 0)]);
}

#[test]
fn pictures_that_cannot_be_run_are_refused_at_the_start() {
    let mut conversation = Conversation::default();
    conversation.show(1, 1, 201);
    assert!(matches!(conversation.ask(&mut engine(false, 999, 1, 99, 0)), Err(Error::NoTower)));
    let refusal = conversation.ask(&mut seeing(false));
    assert!(matches!(refusal, Err(Error::PictureTooLarge { tokens: 201, most: 200 })));
    conversation.prompt.tokens.truncate(200);
    assert!(matches!(conversation.ask(&mut seeing(false)), Err(Error::Misplaced)));
}

#[test]
fn a_picture_that_fails_in_the_tower_fails_only_its_own_sequence() {
    let sheet = |value, values, patches| ImageTile {
        pixel_values: vec![value; values],
        coordinates: vec![[0; 3]; patches],
    };
    let not_finite = sheet(f32::NAN, 3 * VOCAB, 6);
    let too_few_values = sheet(1.0, VOCAB, 6);
    let too_few_patches = sheet(1.0, 2 * VOCAB, 4);
    for sheet in [not_finite, too_few_values, too_few_patches] {
        let mut engine = seeing(true);
        let mut sound = Conversation::default();
        sound.show(1, 1, 3);
        let mut broken = sound.prompt.clone();
        broken.pictures[0].picture = Arc::new(vec![sheet]);
        let [bad, good] = [&broken, &sound.prompt].map(|prompt| {
            let id = engine.open().unwrap();
            engine.start(id, &Prompt::of(prompt, GENERATE)).unwrap();
            id
        });
        let outcome = engine.step_each().unwrap();
        assert_eq!(outcome.events, [Event::Token(good, next_token(&sound.seen))]);
        assert!(matches!(outcome.failures[..], [(id, _)] if id == bad));
    }
}

#[test]
fn the_repetition_penalty_counts_a_prompts_text_and_not_its_placeholders() {
    let mut engine = seeing(false);
    let sampling = Sampling { repetition_penalty: 1000.0, ..Sampling::GREEDY };
    let mut outputs = Vec::new();
    for name in 0..20 {
        // The text is a 1, and the placeholders are 0.
        let mut conversation = Conversation::default();
        conversation.show(name, 1, 3);
        let id = engine.open().unwrap();
        engine.start(id, &Prompt::of(&conversation.prompt, Task::Generate(sampling))).unwrap();
        let logits = logits(&conversation.seen);
        let best = [3, 2, 0].into_iter().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
        assert_eq!(engine.step().unwrap(), [Event::Token(id, best as u32)]);
        outputs.push(best);
        engine.close(id);
    }
    assert!(outputs.contains(&0));
}
