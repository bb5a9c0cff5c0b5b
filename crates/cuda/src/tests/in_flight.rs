//! What happens between `submit` and `collect`.

use ninfer_program::{
    Backend, Builder, Candidate, Direction, InputEmbeds, LoadEmbeds, LogitsRequest, Op, Pass, Rows,
    Span, Stored, SwapSpace, Transfer,
};

use super::mock::{Mock, refuses};
use super::models::{CAPACITY, decode, loaded, open, program, submit, top};

const WAITS: &str = "cuStreamSynchronize";

/// The candidate that the mock's download has at this word.
fn candidate_at(word: u32) -> Candidate {
    Candidate { token: word, logit: f32::from_bits(word + 1) }
}

#[test]
fn submit_enqueues_the_whole_step_and_only_collect_waits() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    mock.set("number downloads", 1).set(WAITS, 0).set("cuMemcpyDtoHAsync_v2", 0);
    let request = LogitsRequest { target: Some(5), logit_bias: &[(3, 1.0)], ..top(2) };
    submit(&mut *executor, 2, 1, request).unwrap();
    assert_eq!(mock.get(WAITS), 0);
    assert_eq!(mock.get("cuMemcpyDtoHAsync_v2"), 1);

    let outputs = executor.collect().unwrap();
    assert_eq!(mock.get(WAITS), 1);
    assert_eq!(mock.get("cuMemcpyDtoHAsync_v2"), 1);
    assert_eq!(outputs[0].candidates, [candidate_at(1), candidate_at(3)]);
    assert_eq!(outputs[1].candidates, [candidate_at(6), candidate_at(8)]);
    assert_eq!(outputs[1].target_logprob, Some(f32::from_bits(5)));
}

#[test]
fn prefill_without_logits_is_waited_for_only_in_collect() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    mock.set(WAITS, 0);
    let span = Span { tokens: &[7; 64], block_table: &[0], ..Span::default() };
    executor.submit(Pass::Main, &[span]).unwrap();
    assert_eq!(mock.get(WAITS), 0);
    assert_eq!(executor.collect().unwrap(), []);
    assert_eq!(mock.get(WAITS), 1);
}

#[test]
fn whole_rows_of_logits_are_fetched_in_collect() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    mock.set("number downloads", 1).set(WAITS, 0);
    submit(&mut *executor, 2, 1, LogitsRequest { all_logits: true, ..top(1) }).unwrap();
    assert_eq!(mock.get(WAITS), 0);
    let outputs = executor.collect().unwrap();
    let vocab = program("synthetic:tiny").vocab();
    assert_eq!(outputs[1].candidates, [candidate_at(4)]);
    assert_eq!(outputs[1].logits.len(), vocab);
    // The head has 1,024 rows, of which the last are padding and no tokens.
    assert_eq!(outputs[1].logits[0].to_bits(), 1024);
}

#[test]
fn input_embeddings_have_been_read_when_submit_returns() {
    let mut builder = Builder::default();
    let output = builder.buffer(Rows::Tokens, 8);
    builder.push(Op::LoadEmbeds(LoadEmbeds { start: 0, partial: false, output }));
    let gathered = builder.gather(output);
    let program = builder.finish(gathered, 8).unwrap();
    let mock = Mock::new();
    let cuda = open(&mock);
    let mut executor = mock.learning(|| cuda.load(&program, &CAPACITY, &|_| {})).unwrap();

    let span = Span {
        tokens: &[0],
        block_table: &[0],
        input_embeds: &[InputEmbeds { first: 0, values: &[0.0; 8] }],
        logit_rows: &[top(1)],
        ..Span::default()
    };
    executor.submit(Pass::Main, &[span]).unwrap();
    assert_eq!(mock.get("cuMemcpy2DAsync_v2"), 1);
    assert_eq!(mock.get("row copies in flight"), 0);
    assert_eq!(executor.collect().unwrap().len(), 1);
}

#[test]
fn copies_are_enqueued_behind_a_step_and_leave_its_outputs_alone() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    mock.set("number downloads", 1).set(WAITS, 0);
    submit(&mut *executor, 1, 1, top(1)).unwrap();
    executor.reserve_swap(SwapSpace { pages: 2, slots: 1 }).unwrap();
    executor.copy_state(0, 1).unwrap();
    let out = Transfer { stored: Stored::Page, direction: Direction::Out, device: 0, host: 1 };
    executor.swap(&[out]).unwrap();
    executor.swap(&[Transfer { direction: Direction::In, ..out }]).unwrap();
    assert_eq!(mock.get(WAITS), 0);

    // This frees the places that those copies use.
    executor.reserve_swap(SwapSpace { pages: 1, slots: 1 }).unwrap();
    assert_eq!(mock.get("freed in flight"), 0);
    assert_eq!(executor.collect().unwrap()[0].candidates, [candidate_at(1)]);
}

#[test]
fn two_executors_on_one_card_have_a_step_in_flight_each() {
    let mock = Mock::new();
    let cuda = open(&mock);
    let program = program("synthetic:tiny");
    let load = || mock.learning(|| cuda.load(&program, &CAPACITY, &|_| {})).unwrap();
    let mut first = load();
    let mut second = load();
    mock.set("number downloads", 1);
    submit(&mut *first, 1, 0, top(1)).unwrap();
    submit(&mut *second, 2, 0, top(2)).unwrap();
    assert_eq!(second.collect().unwrap()[1].candidates, [candidate_at(6), candidate_at(8)]);
    assert_eq!(first.collect().unwrap()[0].candidates, [candidate_at(1)]);
}

#[test]
fn a_submit_that_fails_leaves_no_step_and_its_upload_is_waited_for() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    mock.set("fail cuGraphLaunch", 700);
    refuses(submit(&mut *executor, 1, 1, top(1)), &["cuGraphLaunch"]);
    refuses(executor.collect(), &["no step has been submitted"]);

    mock.set("fail cuGraphLaunch", 0).set(WAITS, 0);
    submit(&mut *executor, 1, 1, top(1)).unwrap();
    assert_eq!(mock.get(WAITS), 1);
    executor.collect().unwrap();
}

#[test]
fn a_fault_during_a_step_is_reported_by_collect_which_ends_the_step() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    mock.set("fail cuStreamSynchronize", 700);
    submit(&mut *executor, 1, 1, top(1)).unwrap();
    refuses(executor.collect(), &["illegal memory access"]);
    refuses(executor.collect(), &["no step has been submitted"]);
    refuses(submit(&mut *executor, 1, 1, top(1)), &["illegal memory access"]);
}

#[test]
fn an_executor_that_is_dropped_waits_for_its_step_first() {
    let mock = Mock::new();
    let mut executor = loaded(&mock).unwrap();
    submit(&mut *executor, 1, 1, top(1)).unwrap();
    mock.set("freed in flight", 0).set("cuMemFree_v2", 0);
    drop(executor);
    assert_eq!(mock.get("cuMemFree_v2"), 3);
    assert_eq!(mock.get("freed in flight"), 0);
}

#[test]
fn the_profile_has_the_steps_that_were_submitted_and_collected_while_it_ran() {
    let mock = Mock::new();
    let cuda = open(&mock);
    let program = program("synthetic:tiny");
    let mut executor = mock.learning(|| cuda.load(&program, &CAPACITY, &|_| {})).unwrap();
    submit(&mut *executor, 1, 0, top(1)).unwrap();
    cuda.profiler().start();
    executor.collect().unwrap();
    decode(&mut *executor, 2, 1).unwrap();
    mock.set(WAITS, 0);
    submit(&mut *executor, 3, 2, top(1)).unwrap();
    assert_eq!(mock.get(WAITS), 0);
    let profile = cuda.profiler().finish();
    executor.collect().unwrap();

    assert!(profile.starts_with("1 steps of 2 tokens") && profile.contains("select_top_k"));
    assert_eq!(profile.matches("steps of").count(), 1);
    assert_eq!(mock.get("cuEventCreate"), mock.get("cuEventDestroy_v2"));
}
