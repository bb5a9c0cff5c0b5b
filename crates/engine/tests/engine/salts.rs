//! Prompts with different salts learn nothing of each other.

use ninfer_engine::{Admission, Engine, Prompt};
use ninfer_program::SwapSpace;

use crate::sharing::{GENERATE, engine, text};

fn salted(tokens: &[u32], cache_salt: u64) -> Prompt<'_> {
    Prompt { cache_salt, checkpoint: Some(tokens.len() - 5), ..Prompt::new(tokens, GENERATE) }
}

/// Runs a prompt, and returns how many of its tokens were cached.
fn ask(engine: &mut Engine, tokens: &[u32], salt: u64) -> usize {
    let id = engine.open().unwrap();
    let cached = engine.start(id, &salted(tokens, salt)).unwrap();
    while engine.step().unwrap().is_empty() {}
    engine.close(id);
    cached
}

#[test]
fn only_the_same_salt_reuses_a_prompt_from_the_device_or_the_host() {
    for (recurrent, pages) in [(false, 100), (true, 100), (false, 11), (true, 11)] {
        let mut engine = engine(recurrent, 700, 1, pages, 2);
        engine.reserve_swap(SwapSpace { pages: 40, slots: 8 });
        let tokens = text(1, 600);
        assert_eq!([0, 1, 2].map(|salt| ask(&mut engine, &tokens, salt)), [0; 3]);
        assert_eq!(engine.usage().spilled_pages > 0, pages == 11);
        assert!([0, 1, 2].iter().all(|&salt| ask(&mut engine, &tokens, salt) >= 595));
    }
}

#[test]
fn a_sequence_that_changes_its_salt_leaves_its_cache_behind() {
    let mut engine = engine(false, 700, 1, 100, 0);
    let (id, tokens) = (engine.open().unwrap(), text(1, 40));
    let cached = [1, 2, 1].map(|salt| {
        let cached = engine.start(id, &salted(&tokens, salt)).unwrap();
        engine.step().unwrap();
        cached
    });
    assert_eq!(cached, [0, 0, 39]);
}

#[test]
fn another_salts_prompt_is_neither_waited_for_nor_parted_from() {
    let [first, second, third] = [2, 3, 4].map(|seed| [text(1, 650), text(seed, 400)].concat());
    let mut engine = engine(true, 2000, 2, 100, 8);
    let id = engine.open().unwrap();
    engine.start(id, &salted(&first, 1)).unwrap();
    assert_eq!(engine.admission(&salted(&second, 2)).unwrap(), Admission::Now);
    while engine.step().unwrap().is_empty() {}
    engine.close(id);
    // A snapshot where the second parts from the first would serve the third.
    assert_eq!([second, third].map(|tokens| ask(&mut engine, &tokens, 2)), [0, 0]);
}
