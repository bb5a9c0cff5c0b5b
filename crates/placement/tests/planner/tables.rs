//! What each model gets on the cards that people have.

use std::fmt::Write;

use ninfer_engine::EngineConfig;

use crate::{DENSE, EXPERTS, GIB, alone, machine, place, program, server};

const CARDS: [&[u64]; 11] =
    [&[6], &[8], &[12], &[16], &[24], &[32], &[8, 8], &[12, 12], &[16, 8], &[8, 24], &[8, 8, 8]];

fn table(name: &str, config: EngineConfig) -> String {
    let program = program(name);
    let mut text = String::new();
    for cards in CARDS {
        let lines = match place(&program, config, &machine(cards, 32 * GIB)) {
            Ok(placement) => {
                let capacity = placement.capacity;
                let (sequences, slots) = (capacity.spans, capacity.slots);
                let pool = config.pool.map(|_| format!("{sequences} sequences, {slots} slots"));
                placement.summary().into_iter().chain(pool).collect()
            }
            Err(error) => vec![error.to_string()],
        };
        writeln!(text, "{cards:?} GiB\n  {}", lines.join("\n  ")).unwrap();
    }
    text
}

#[test]
fn one_sequence_on_each_card() {
    for (label, name) in [("dense", DENSE), ("experts", EXPERTS), ("small", "small")] {
        insta::assert_snapshot!(label, table(name, alone()));
    }
}

#[test]
fn a_server_on_each_card() {
    for (label, name) in [("dense_server", DENSE), ("experts_server", EXPERTS)] {
        insta::assert_snapshot!(label, table(name, server()));
    }
}
