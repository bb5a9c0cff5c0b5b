// The table of words that describes a step, which crates/opencl/src/step.rs writes. It begins with
// one Token for each row.

#define PAGE 64

typedef struct {
    uint id;
    // The word where its Span is.
    uint span;
    uint coordinates[3];
} Token;

typedef struct {
    uint first_row;
    uint tokens;
    uint start;
    uint slot;
    // The word where its page numbers begin.
    uint pages;
} Span;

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
