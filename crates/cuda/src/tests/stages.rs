//! One model on two cards.

use ninfer_models::Model;
use ninfer_placement::Pipeline;
use ninfer_program::{Backend, Capacity, Error, Executor, Program, Span};
use ninfer_weights::Format;

use super::mock::{Mock, refuses};
use super::models::{CAPACITY, decode, program};
use crate::Cuda;

const ROOMY: Capacity = Capacity { tokens: 640, ..CAPACITY };

fn two_cards(mock: &Mock) -> [Cuda; 2] {
    mock.set("cards", 2);
    [0, 1].map(|device| mock.open(device, "86", "13.1").unwrap())
}

fn halves(program: &Program) -> Vec<Program> {
    let cuts = program.cuts();
    program.stages(&[cuts[cuts.len() / 2 - 1]])
}

fn prefill(executor: &mut dyn Executor) -> Result<(), Error> {
    let block_table = &Vec::from_iter(0..10);
    executor.run(&[Span { tokens: &[7; 640], block_table, ..Span::default() }]).map(drop)
}

/// After a step of each kind.
fn loaded(mock: &Mock, cards: &[Cuda; 2], stages: &[Program]) -> Result<Pipeline, Error> {
    mock.learning(|| {
        let placed: [(&dyn Backend, _); 2] = [(&cards[0], &stages[0]), (&cards[1], &stages[1])];
        let mut pipeline = Pipeline::load(&placed, &ROOMY, &|_| {})?;
        prefill(&mut pipeline)?;
        decode(&mut pipeline, 1, 0).map(|()| pipeline)
    })
}

#[test]
fn each_card_holds_its_own_stage_and_gives_it_back() {
    let mock = Mock::new();
    let cards = two_cards(&mock);
    let stages = halves(&program("synthetic:tiny-moe"));
    let pipeline = loaded(&mock, &cards, &stages).unwrap();
    for (card, stage) in stages.iter().enumerate() {
        let allocated = mock.get(&format!("allocated on {card}"));
        assert!((stage.weight_bytes()..=cards[card].footprint(stage, &ROOMY)).contains(&allocated));
    }
    drop(pipeline);
    assert_eq!(mock.get("allocated"), 0);

    mock.set("free on 1", 1 << 20);
    refuses(loaded(&mock, &cards, &stages), &["Mock Card", "could not allocate"]);
    assert_eq!(mock.get("allocated"), 0);
}

#[test]
fn decoding_replays_a_graph_on_each_card_and_all_rows_cross_in_one_copy() {
    let mock = Mock::new();
    let stages = halves(&program("synthetic:tiny"));
    let mut pipeline = loaded(&mock, &two_cards(&mock), &stages).unwrap();
    let per_step = [
        ("cuGraphLaunch", 2),
        ("cuLaunchKernelEx", 0),
        // The residual.
        ("cuMemcpyDtoHAsync_v2", 1),
        ("cuMemcpy2DAsync_v2", 1),
        // Each card's step, and each half of the residual's way. No results come from the mock, so the
        // last stage waits for both its buffers.
        ("cuStreamSynchronize", 5),
        ("cuMemAlloc_v2", 0),
        ("cuMemHostAlloc", 0),
    ];
    for (sequences, start) in [(1, 1), (4, 63), (2, 639)] {
        let expected = per_step.map(|(call, count)| (call, mock.get(call) + count));
        decode(&mut pipeline, sequences, start).unwrap();
        assert_eq!(per_step.map(|(call, _)| (call, mock.get(call))), expected);
    }

    let copies = mock.get("cuMemcpy2DAsync_v2");
    prefill(&mut pipeline).unwrap();
    assert_eq!(mock.get("cuMemcpy2DAsync_v2") - copies, 2, "one for each micro-batch");
}

#[test]
fn half_of_the_27b_takes_little_more_than_half_the_memory() {
    let mock = Mock::new();
    let [card, _] = two_cards(&mock);
    let model = Model::open("synthetic:qwen3.6-27b".as_ref()).unwrap();
    let whole = model.program(Some(Format::Q4), None).unwrap();
    assert_eq!(whole.cuts().len(), 64);
    for stage in halves(&whole) {
        let share = card.footprint(&stage, &ROOMY) as f64 / card.footprint(&whole, &ROOMY) as f64;
        assert!((0.45..0.55).contains(&share), "{share}");
    }
}
