// The table of words that describes a step, which crates/gpu/src/step.rs writes. It begins with
// one Token for each row.

#define PAGE 64

typedef struct {
    uint id;
    // The word where its Span is.
    uint span;
    uint coordinates[3];
    // The last position of the input embeddings that it is in, or else its own.
    uint last_of_embeds;
} Token;

typedef struct {
    uint first_row;
    uint tokens;
    uint start;
    uint slot;
    // The words where its two tables of pages begin.
    uint block_table, window_table;
    uint drafts, accepted;
    uint previous_row;
    // The accepted entries of the spans before it.
    uint accepted_before;
} Span;

typedef struct {
    // The row after its span's last.
    uint end;
    // How many of its span's requests are left, this one included.
    uint left;
    // Any token, if it has no target.
    uint target;
} LogitsRequest;

INLINE global const Token *token_at(global const uint *table, uint row) {
    return (global const Token *)table + row;
}

INLINE Span span_of(global const uint *table, uint row) {
    return *(global const Span *)(table + token_at(table, row)->span);
}

// The spans follow the step's tokens.
INLINE Span span_at(global const uint *table, uint tokens, uint index) {
    return ((global const Span *)token_at(table, tokens))[index];
}

// The logits requests are listed from the word `requests` on.
INLINE LogitsRequest request_at(global const uint *table, uint requests, uint index) {
    return ((global const LogitsRequest *)(table + requests))[index];
}
