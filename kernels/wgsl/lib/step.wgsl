// The table of words that describes a step, which crates/gpu/src/step.rs writes. The kernel binds it
// as `table`. It begins with the tokens.

const PAGE = 64u;
const TOKEN_WORDS = 6u;
const SPAN_WORDS = 10u;
const REQUEST_WORDS = 3u;

struct Span {
    first_row: u32,
    tokens: u32,
    start: u32,
    slot: u32,
    // The words where its two tables of pages begin.
    block_table: u32,
    window_table: u32,
    drafts: u32,
    accepted: u32,
    previous_row: u32,
    // The accepted entries of the spans before it.
    accepted_before: u32,
}

struct LogitsRequest {
    // The row after its span's last.
    end: u32,
    // How many of its span's requests are left, this one included.
    left: u32,
    // Any token, if it has no target.
    target_token: u32,
}

fn token_id(row: u32) -> u32 {
    return table[row * TOKEN_WORDS];
}

fn coordinate(row: u32, axis: u32) -> u32 {
    return table[row * TOKEN_WORDS + 2u + axis];
}

// The last position of the input embeddings that a token is in, or else its own.
fn last_of_embeds(row: u32) -> u32 {
    return table[row * TOKEN_WORDS + 5u];
}

fn span_from(word: u32) -> Span {
    return Span(
# for field in range(10)
        table[word + {{ field }}u],
# endfor
    );
}

fn span_of(row: u32) -> Span {
    return span_from(table[row * TOKEN_WORDS + 1u]);
}

// The spans follow the step's tokens.
fn span_at(tokens: u32, index: u32) -> Span {
    return span_from(tokens * TOKEN_WORDS + index * SPAN_WORDS);
}

// The logits requests are listed from the word `requests` on.
fn request_at(requests: u32, index: u32) -> LogitsRequest {
    let word = requests + index * REQUEST_WORDS;
    return LogitsRequest(table[word], table[word + 1u], table[word + 2u]);
}
