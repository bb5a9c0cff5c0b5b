//! Every family on every back end, against what `transformers` computes. See `data/README.md`.

mod data;
mod drafting;
mod drift;
mod feed;
mod scene;
mod steered;
mod towers;
mod vision;

use std::path::Path;

use libtest_mimic::{Completion, Failed};
use ninfer_chat::{Conversation, PromptOptions, Template, Tokenizer};
use ninfer_models::Model;
use ninfer_program::Backend;
use ninfer_tests::Subject;

use crate::data::{Golden, SMOLLM2, Sequence};
use crate::drift::{Bounds, compare};
use crate::feed::{Feed, Loaded};

const FAMILIES: [&str; 5] = ["llama", "qwen3", "qwen3-moe", "qwen3.5", "qwen3.5-moe"];

fn main() {
    let mut trials = Vec::new();
    for subject in ninfer_tests::subjects() {
        let bounds = bounds(&subject);
        for family in FAMILIES {
            for path in [format!("checkpoints/{family}"), format!("gguf/{family}.gguf")] {
                trials.push(subject.trial(&path.clone(), move |backend| {
                    every_feed_agrees(backend, &data::path(&path), &data::golden(family)?, bounds)
                }));
            }
        }
        trials.push(subject.trial("smollm2", move |backend| {
            SMOLLM2.test(|folder| smollm2(backend, folder, bounds))
        }));
        trials.extend(vision::trials(&subject, bounds));
        trials.extend(drafting::trials(&subject, bounds));
    }
    trials.extend(towers::trials());
    ninfer_tests::run(trials)
}

fn bounds(subject: &Subject) -> Bounds {
    if subject.name == "reference" { Bounds::REFERENCE } else { Bounds::TUNED }
}

/// However the tokens are cut into steps, the results agree with `transformers` and each other.
fn every_feed_agrees(
    backend: &dyn Backend,
    path: &Path,
    golden: &Golden,
    bounds: Bounds,
) -> Result<Completion, Failed> {
    let mut loaded = load(backend, path, golden)?;
    let sequences = golden.sequences();
    let expected: Vec<_> = sequences.iter().flat_map(|sequence| sequence.scores()).collect();
    let whole = loaded.score(&sequences, Feed::Whole)?;
    compare("whole", &whole, &expected, bounds)?;
    for feed in [Feed::Chunked, Feed::Batched, Feed::TokenByToken, Feed::BatchedDecode] {
        let scores = loaded.score(&sequences, feed)?;
        compare(&format!("{feed:?}"), &scores, &expected, bounds)?;
        compare(&format!("{feed:?} against whole"), &scores, &whole, bounds.between_feeds())?;
    }
    Ok(Completion::Completed)
}

/// Prose as one prompt, and answers as they are generated.
fn smollm2(backend: &dyn Backend, folder: &Path, bounds: Bounds) -> Result<Completion, Failed> {
    let golden: Golden = data::golden("smollm2")?;
    let mut loaded = load(backend, folder, &golden)?;
    for (name, sequences, feed) in [
        ("prose", &golden.documents, Feed::Whole),
        ("answers", &golden.answers, Feed::BatchedDecode),
    ] {
        let sequences: Vec<&Sequence> = sequences.iter().collect();
        let expected: Vec<_> = sequences.iter().flat_map(|sequence| sequence.scores()).collect();
        compare(name, &loaded.score(&sequences, feed)?, &expected, bounds)?;
    }
    Ok(Completion::Completed)
}

/// Loads the model, once its own tokenizer and template have given the golden tokens.
fn load(backend: &dyn Backend, path: &Path, golden: &Golden) -> Result<Loaded, Failed> {
    let model = Model::open(path)?;
    let resources = model.resources()?;
    let (tokenizer, template) = (Tokenizer::new(&resources)?, Template::of_model(&resources)?);
    for document in &golden.documents {
        assert_eq!(tokenizer.encode(&document.text)?, document.tokens);
    }
    for answer in &golden.answers {
        let conversation = Conversation::from_prompt(&answer.text);
        let prompt = template.render(&tokenizer, &conversation, &PromptOptions::default())?;
        assert_eq!(prompt.tokens, answer.tokens[..answer.given()]);
    }
    let program = model.program(None, None)?;
    assert_eq!(program.vocab(), tokenizer.token_count());
    Loaded::new(backend, &program)
}
