// Fuzzes the grammar matcher, for the sanitizers to watch: random programs, sound and damaged, on random walks.
// A mask comes from slices and a trie, and accepting a token uses neither, so each checks the other.
//
// usage: test_grammar [FIRST_SEED [SEEDS]]
#include <pthread.h>
#include <string.h>

#include "check.h"

enum { TOKENS = 300, WORDS = (TOKENS + 31) / 32, RULES = 4, LONGEST_PROGRAM = 1 << 15, STEPS = 12 };

typedef struct {
    uint64_t random;
    uint32_t words[LONGEST_PROGRAM];
    size_t length;
} Program;

static uint32_t below(uint64_t *random, uint32_t bound) {
    *random = *random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*random >> 33) % bound;
}

#define PICK(random, choices) (choices)[below(random, sizeof(choices) / sizeof *(choices))]

static bq_vocabulary *random_vocabulary(uint64_t random) {
    static const char *const parts[] = {"a",  "a",    "a",    "b",        "b",    "Z",           " ",
                                        "_",  "(",    "1",    "\"",       "\n",   "é",           "中",
                                        "😀", "\xc3", "\xa9", "\xe4\xb8", "\xff", "aaaaaaaaaaaa"};
    uint8_t text[TOKENS * 64], kinds[TOKENS] = {BQ_TOKEN_END, BQ_TOKEN_END, BQ_TOKEN_CONTROL};
    uint32_t offsets[TOKENS + 1] = {0};
    for (int token = 0; token < TOKENS; token++) {
        offsets[token + 1] = offsets[token];
        for (int count = below(&random, 50) ? 1 + below(&random, 3) : 0; count; count--) {
            const char *part = PICK(&random, parts);
            memcpy(text + offsets[token + 1], part, strlen(part));
            offsets[token + 1] += strlen(part);
        }
    }
    bq_vocabulary *vocabulary = bq_vocabulary_new(text, offsets, kinds, TOKENS);
    CHECK(vocabulary);
    return vocabulary;
}

#define EMIT(program, ...)                                                                                             \
    do {                                                                                                               \
        uint32_t words[] = {__VA_ARGS__};                                                                              \
        memcpy((program)->words + (program)->length, words, sizeof words);                                             \
        (program)->length += sizeof words / sizeof *words;                                                             \
    } while (0)

// Calls go anywhere, so left recursion of every kind is common.
static void emit_expression(Program *program, int depth) {
    static const uint32_t firsts[] = {0, 0, ' ', 'A', 'a', 0xe9, 0x4e2d},
                          lasts[] = {'z', 0xe8, 0xdfff, 0x10ffff, 0x10ffff};
    static const uint32_t spans[] = {0, 1, 1, 2, 5, 30, 1000000, BQ_UNBOUNDED, BQ_UNBOUNDED};
    uint64_t *random = &program->random;
    uint32_t kind = depth < 2 && below(random, 4) ? 8 + below(random, 8) : below(random, depth < 4 ? 16 : 8);
    if (kind < 2) {
        EMIT(program, BQ_OP_LITERAL, 1, (uint32_t)"aab (\""[below(random, 6)]);
    } else if (kind < 5) {
        uint32_t first = PICK(random, firsts), last = PICK(random, lasts);
        EMIT(program, BQ_OP_SET, 1, first, last < first ? first : last);
    } else if (kind < 8) {
        bool terminal = !below(random, 6);
        uint32_t operation = terminal ? BQ_OP_TOKEN + below(random, 2) : BQ_OP_CALL;
        EMIT(program, operation, below(random, terminal ? 8 : RULES));
    } else if (kind < 13) {
        uint32_t count = below(random, 8) ? 2 + below(random, 2) : below(random, 2);
        for (uint32_t i = 0; i < count; i++) emit_expression(program, depth + 1);
        EMIT(program, count && kind > 10 ? BQ_OP_CHOICE : BQ_OP_SEQUENCE, count);
    } else {
        emit_expression(program, depth + 1);
        uint32_t least = below(random, 5) / 2, span = PICK(random, spans);
        EMIT(program, BQ_OP_REPEAT, least, span == BQ_UNBOUNDED ? span : least + span);
    }
}

static void write_program(Program *program) {
    program->length = 0;
    for (int rule = 0; rule < RULES; rule++) {
        emit_expression(program, 0);
        EMIT(program, BQ_OP_RULE);
    }
    if (below(&program->random, 4)) return;
    static const uint32_t damage[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 256, 0x110000, BQ_UNBOUNDED, UINT32_MAX};
    uint32_t at = below(&program->random, (uint32_t)program->length);
    if (below(&program->random, 4))
        program->words[at] = PICK(&program->random, damage);
    else
        program->length = at;
}

static bool is_overrun(void) { return strstr(bq_last_error(), "limit"); }

// Fills `allowed`, and returns how many there are.
static uint32_t checked_mask(bq_matcher *matcher, uint32_t *allowed) {
    uint32_t mask[WORDS], count = 0;
    if (!bq_matcher_mask(matcher, mask) && is_overrun()) return 0;
    for (uint32_t token = 0; token < TOKENS; token++) {
        bool accepted = bq_matcher_accept(matcher, token);
        if (!accepted && is_overrun()) continue;
        CHECK(accepted == (mask[token / 32] >> token % 32 & 1));
        if (token < 2) CHECK(!accepted || bq_matcher_is_complete(matcher));
        if (accepted) CHECK(bq_matcher_roll_back(matcher, 1));
        if (accepted && token >= 2) allowed[count++] = token;
    }
    return count;
}

typedef struct {
    bq_matcher *matcher;
    uint64_t random;
    uint64_t trace; // a hash of the tokens taken, and of the work that each took
} Walk;

static void *walk_and_free(void *argument) {
    Walk *walk = argument;
    uint32_t allowed[TOKENS], count;
    for (int step = 0; step < STEPS && (count = checked_mask(walk->matcher, allowed)); step++) {
        uint32_t token = allowed[below(&walk->random, count)];
        CHECK(bq_matcher_accept(walk->matcher, token));
        walk->trace = (walk->trace * 31 + token) * 1000003 + bq_matcher_work(walk->matcher);
        if (below(&walk->random, 6)) continue;
        bq_matcher *copy = bq_matcher_copy(walk->matcher);
        bq_matcher_free(walk->matcher);
        walk->matcher = copy;
        CHECK(bq_matcher_roll_back(copy, below(&walk->random, (uint32_t)bq_matcher_steps(copy) + 1)));
        CHECK(!bq_matcher_roll_back(copy, bq_matcher_steps(copy) + 1));
    }
    bq_matcher_free(walk->matcher);
    return NULL;
}

// Takes one walk alone, and then twice at once on what the first left behind. False if the program is refused.
static bool fuzz(uint64_t seed) {
    static Program program;
    program.random = seed * 0x9e3779b97f4a7c15u;
    write_program(&program);
    bq_vocabulary *vocabulary = random_vocabulary(seed);
    bq_grammar_limits limits = {.work = seed % 3 ? 400000 : 20000, .memory_bytes = seed % 2 ? 1 << 24 : 40000};
    bq_grammar *grammar = bq_grammar_new(vocabulary, program.words, program.length, RULES, limits);
    Walk walks[3] = {{.random = seed}, {.random = seed}, {.random = seed}};
    for (int i = 0; grammar && i < 3; i++) walks[i].matcher = bq_matcher_new(grammar, vocabulary);
    bq_vocabulary_free(vocabulary);
    bq_grammar_free(grammar);
    if (!walks[0].matcher) {
        CHECK(!walks[1].matcher && !walks[2].matcher);
        return false;
    }
    pthread_t thread;
    walk_and_free(&walks[0]);
    CHECK(!pthread_create(&thread, NULL, walk_and_free, &walks[1]));
    walk_and_free(&walks[2]);
    CHECK(!pthread_join(thread, NULL));
    CHECK(walks[0].trace == walks[1].trace && walks[0].trace == walks[2].trace);
    return true;
}

int main(int count, char **arguments) {
    uint64_t first = count > 1 ? strtoull(arguments[1], NULL, 10) : 0;
    uint64_t seeds = count > 2 ? strtoull(arguments[2], NULL, 10) : 400, compiled = 0;
    for (uint64_t seed = first; seed < first + seeds; seed++) {
        if (count > 1) printf("seed %llu\n", (unsigned long long)seed);
        compiled += fuzz(seed);
        CHECK(bq_live_handles() == 0);
    }
    CHECK(2 * compiled >= seeds);
    return 0;
}
