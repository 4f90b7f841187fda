// The grammar matcher: which tokens may come next under a context-free grammar, with every parse kept alive.
//
// A matcher keeps its grammar alive and a grammar its vocabulary, so they may be freed in any order. Different
// matchers of one grammar may be used from different threads.
#pragma once

typedef struct bq_vocabulary bq_vocabulary;
typedef struct bq_grammar bq_grammar;
typedef struct bq_matcher bq_matcher;

enum {
    BQ_TOKEN_TEXT,    // matches by its bytes or as a token terminal; if empty or starting with NUL, never
    BQ_TOKEN_CONTROL, // matches only as a token terminal
    BQ_TOKEN_END,     // allowed exactly when the text is complete
};

// Token t is text[offsets[t]] up to text[offsets[t + 1]], and kinds[t] is a BQ_TOKEN_ value.
bq_vocabulary *bq_vocabulary_new(const uint8_t *text, const uint32_t *offsets, const uint8_t *kinds, uint32_t tokens);
void bq_vocabulary_free(bq_vocabulary *vocabulary);

// A grammar arrives as a postfix program: each operation is followed by its operands, and pushes one expression.
enum {
    BQ_OP_LITERAL,     // n >= 1, then n bytes
    BQ_OP_SET,         // n, then n pairs of first and last code point
    BQ_OP_TOKEN,       // token id
    BQ_OP_OTHER_TOKEN, // the one token id that does not match
    BQ_OP_CALL,        // rule number
    BQ_OP_SEQUENCE,    // n: pops n expressions
    BQ_OP_CHOICE,      // n >= 1: pops n expressions
    BQ_OP_REPEAT,      // least, most: pops one expression
    BQ_OP_RULE,        // pops the only expression as the body of the next rule, and pushes nothing
};

enum { BQ_UNBOUNDED = 0x7fffffff }; // as the `most` of a repeat

typedef struct {
    // The most work that one mask or one token may take. It is counted as if nothing were cached, so it depends on the
    // grammar and the tokens alone. A unit takes one to a few nanoseconds, and leaves at most a byte in use.
    uint64_t work;
    // The automaton starts afresh once it outgrows this. A matcher fails if its open parses alone outgrow it.
    size_t memory_bytes;
} bq_grammar_limits;

// Rule 0 is the start rule.
bq_grammar *bq_grammar_new(bq_vocabulary *vocabulary, const uint32_t *program, size_t length, uint32_t rules,
                           bq_grammar_limits limits);
void bq_grammar_free(bq_grammar *grammar);
// The memory that the grammar holds now. It grows as matchers explore it.
size_t bq_grammar_bytes(bq_grammar *grammar);

// Fails unless `vocabulary` is the one that the grammar was compiled for.
bq_matcher *bq_matcher_new(bq_grammar *grammar, const bq_vocabulary *vocabulary);
bq_matcher *bq_matcher_copy(const bq_matcher *matcher);
void bq_matcher_free(bq_matcher *matcher);

// Writes (tokens + 31) / 32 words: bit t % 32 of word t / 32 allows token t. Fails if no token is allowed.
bool bq_matcher_mask(bq_matcher *matcher, uint32_t *mask);
// One step. If it fails, the matcher stays where it was.
bool bq_matcher_accept(bq_matcher *matcher, uint32_t token);
// One step for each byte, up to the first that does not fit. That is not a failure: bq_matcher_steps() tells.
bool bq_matcher_accept_text(bq_matcher *matcher, const uint8_t *text, size_t length);
bool bq_matcher_roll_back(bq_matcher *matcher, size_t steps);
size_t bq_matcher_steps(const bq_matcher *matcher);
bool bq_matcher_is_complete(const bq_matcher *matcher);
// The work counted for the last mask or step.
uint64_t bq_matcher_work(const bq_matcher *matcher);
