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
    uint drafts, accepted, recall;
    // The accepted entries of the spans before it.
    uint accepted_before;
} Span;

typedef struct {
    // The row after its span's last.
    uint end;
    // Its span's picks from this one on.
    uint left;
    // Any token, if it has no target.
    uint target;
} Pick;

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

// The picks are listed from the word `picks` on.
INLINE Pick pick_at(global const uint *table, uint picks, uint index) {
    return ((global const Pick *)(table + picks))[index];
}
