// The public handles: a grammar, which shares one automaton among its matchers, and a matcher, which is a path in it.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core/handle.h"
#include "grammar/automaton.h"

enum { STEPS_KEPT_IN_A_MOVE = 64 }; // rolling back further than this after a move replays the text

struct bq_grammar {
    atomic_int owners;
    bq_vocabulary *vocabulary;
    bq_grammar_limits limits;
    Region region;
    Network network;
    pthread_mutex_t lock; // guards every automaton of this grammar
    Automaton *automaton; // where new matchers start, or NULL
};

typedef struct {
    ItemSet *kernel;     // of the state after this step; NULL if a move left it behind
    uint64_t total_work; // of the steps up to this one
    uint32_t symbol;
    bool is_byte; // else a token
} Step;

struct bq_matcher {
    bq_grammar *grammar;
    Automaton *automaton;
    Step *path; // path[0] is the start and has no symbol
    size_t steps, capacity;
    uint64_t last_work;
    bool complete;
};

bq_grammar *bq_grammar_new(bq_vocabulary *vocabulary, const uint32_t *program, size_t length, uint32_t rules,
                           bq_grammar_limits limits) {
    bq_grammar *volatile grammar = bq_handle_new(sizeof *grammar);
    if (!grammar) return NULL;
    atomic_init(&grammar->owners, 1);
    vocabulary->owners++;
    grammar->vocabulary = vocabulary;
    grammar->limits = limits;
    pthread_mutex_init(&grammar->lock, NULL);
    if (setjmp(grammar->region.escape)) {
        bq_grammar_free(grammar);
        return NULL;
    }
    bq_network_build(&grammar->network, &grammar->region, program, length, rules, vocabulary);
    return grammar;
}

void bq_grammar_free(bq_grammar *grammar) {
    if (!grammar || --grammar->owners) return;
    bq_automaton_release(grammar->automaton);
    bq_region_release(&grammar->region);
    pthread_mutex_destroy(&grammar->lock);
    bq_vocabulary_free(grammar->vocabulary);
    bq_handle_free(grammar);
}

size_t bq_grammar_bytes(bq_grammar *grammar) {
    pthread_mutex_lock(&grammar->lock);
    size_t bytes = grammar->region.bytes + (grammar->automaton ? grammar->automaton->region.bytes : 0);
    pthread_mutex_unlock(&grammar->lock);
    return bytes;
}

static bool is_full(const Automaton *automaton) { return automaton->region.bytes > automaton->byte_limit; }

// Copies the states of the last steps. `open_bytes` becomes the size of the newest one's parses.
static bool import_path(bq_matcher *matcher, Automaton *fresh, size_t *open_bytes) {
    if (setjmp(fresh->region.escape)) return false;
    begin_task(matcher->automaton);
    size_t bytes = 0;
    for (size_t age = 0; age <= matcher->steps && age < STEPS_KEPT_IN_A_MOVE; age++) {
        ItemSet *kernel = matcher->path[matcher->steps - age].kernel;
        if (!kernel || (age && bytes > fresh->byte_limit / 2)) break;
        bq_automaton_import(fresh, matcher->automaton, kernel, &bytes);
        if (!age) *open_bytes = bytes;
    }
    return true;
}

// Moves the matcher to a new automaton, which is how states that nobody needs are freed. With `audit`, it fails if the
// open parses are too large to keep.
static bool move(bq_matcher *matcher, bool audit) {
    bq_grammar *grammar = matcher->grammar;
    Automaton *old = matcher->automaton;
    Automaton *fresh = bq_automaton_new(&grammar->network, grammar->vocabulary, grammar->limits);
    size_t open_bytes = 0;
    bool moved = fresh && import_path(matcher, fresh, &open_bytes);
    if (moved && audit && open_bytes > grammar->limits.memory_bytes)
        moved = bq_fail("the grammar's open parses need more memory than the limit of %zu bytes allows; "
                        "it is too ambiguous or nests too deeply",
                        grammar->limits.memory_bytes);
    if (!moved) {
        bq_automaton_release(fresh);
        return false;
    }
    for (Step *step = matcher->path; step <= matcher->path + matcher->steps; step++)
        step->kernel = step->kernel && step->kernel->moved_in == old->task ? step->kernel->moved : NULL;
    fresh->byte_limit += fresh->region.bytes;
    bq_automaton_release(old);
    bq_automaton_release(grammar->automaton);
    fresh->owners++;
    matcher->automaton = grammar->automaton = fresh;
    return true;
}

// The state after the last step. Its cost was paid by that step, so the task that follows starts from nothing.
static State *resume(bq_matcher *matcher) {
    Automaton *automaton = matcher->automaton;
    Step *last = &matcher->path[matcher->steps];
    begin_task(automaton);
    if (!last->kernel) last->kernel = bq_automaton_state_at(automaton, START_NODE)->kernel;
    State *state = bq_automaton_state(automaton, last->kernel);
    matcher->complete = state->complete;
    begin_task(automaton);
    return state;
}

static bool settle(bq_matcher *matcher) {
    if (setjmp(matcher->automaton->region.escape)) return false;
    resume(matcher);
    return true;
}

static bool reserve(bq_matcher *matcher, size_t steps) {
    if (steps < matcher->capacity) return true;
    size_t capacity = 2 * steps + 64;
    Step *path = realloc(matcher->path, capacity * sizeof *path);
    if (!path) return bq_fail("out of memory");
    matcher->path = path;
    matcher->capacity = capacity;
    return true;
}

// Leaves `*next` NULL if the symbol does not fit.
static bool find_next(bq_matcher *matcher, uint32_t symbol, bool is_byte, State **next) {
    Automaton *automaton = matcher->automaton;
    if (setjmp(automaton->region.escape)) return false;
    State *state = resume(matcher);
    if (!is_byte)
        *next = bq_automaton_after_token(automaton, state, symbol);
    else if (set_has(&state->alive, (uint8_t)symbol))
        *next = follow(automaton, state, (uint8_t)symbol)->target;
    matcher->last_work = automaton->work;
    return true;
}

typedef enum { STEP_TAKEN, STEP_REFUSED, STEP_FAILED } StepResult;

static StepResult take_step(bq_matcher *matcher, uint32_t symbol, bool is_byte) {
    State *next = NULL;
    if (is_full(matcher->automaton) && !move(matcher, false)) return STEP_FAILED;
    if (!reserve(matcher, matcher->steps + 1) || !find_next(matcher, symbol, is_byte, &next)) return STEP_FAILED;
    if (!next) return STEP_REFUSED;
    bool complete = next->complete;
    uint64_t before = matcher->path[matcher->steps].total_work, after = before + matcher->last_work;
    matcher->path[++matcher->steps] = (Step){next->kernel, after, symbol, is_byte};

    // Audits fall where the text alone decides, so that a failure does not depend on how full the automaton was.
    uint64_t period = matcher->grammar->limits.work;
    if (after / period != before / period && !move(matcher, true)) {
        matcher->steps--;
        return STEP_FAILED;
    }
    matcher->complete = complete;
    return STEP_TAKEN;
}

static bq_matcher *new_matcher(bq_grammar *grammar, size_t steps) {
    bq_matcher *matcher = bq_handle_new(sizeof *matcher);
    if (!matcher) return NULL;
    grammar->owners++;
    matcher->grammar = grammar;
    if (reserve(matcher, steps)) return matcher;
    bq_matcher_free(matcher);
    return NULL;
}

bq_matcher *bq_matcher_new(bq_grammar *grammar, const bq_vocabulary *vocabulary) {
    if (vocabulary != grammar->vocabulary) {
        bq_fail("the grammar was compiled for another model's vocabulary");
        return NULL;
    }
    bq_matcher *matcher = new_matcher(grammar, 0);
    if (!matcher) return NULL;
    matcher->path[0] = (Step){0};
    pthread_mutex_lock(&grammar->lock);
    if (!grammar->automaton) grammar->automaton = bq_automaton_new(&grammar->network, vocabulary, grammar->limits);
    if ((matcher->automaton = grammar->automaton)) matcher->automaton->owners++;
    bool started = matcher->automaton && settle(matcher);
    pthread_mutex_unlock(&grammar->lock);
    if (started) return matcher;
    bq_matcher_free(matcher);
    return NULL;
}

bq_matcher *bq_matcher_copy(const bq_matcher *matcher) {
    bq_matcher *copy = new_matcher(matcher->grammar, matcher->steps);
    if (!copy) return NULL;
    memcpy(copy->path, matcher->path, (matcher->steps + 1) * sizeof(Step));
    copy->steps = matcher->steps;
    copy->complete = matcher->complete;
    pthread_mutex_lock(&copy->grammar->lock);
    copy->automaton = matcher->automaton;
    copy->automaton->owners++;
    pthread_mutex_unlock(&copy->grammar->lock);
    return copy;
}

void bq_matcher_free(bq_matcher *matcher) {
    if (!matcher) return;
    bq_grammar *grammar = matcher->grammar;
    pthread_mutex_lock(&grammar->lock);
    bq_automaton_release(matcher->automaton);
    if (grammar->automaton && grammar->automaton->region.bytes > grammar->limits.memory_bytes) {
        bq_automaton_release(grammar->automaton);
        grammar->automaton = NULL;
    }
    pthread_mutex_unlock(&grammar->lock);
    bq_grammar_free(grammar);
    free(matcher->path);
    bq_handle_free(matcher);
}

static bool fill_mask(bq_matcher *matcher, uint32_t *mask) {
    if (setjmp(matcher->automaton->region.escape)) return false;
    bool any = bq_automaton_mask(matcher->automaton, resume(matcher), mask);
    matcher->last_work = matcher->automaton->work;
    return any || bq_fail("the grammar allows no token of this model here");
}

bool bq_matcher_mask(bq_matcher *matcher, uint32_t *mask) {
    pthread_mutex_lock(&matcher->grammar->lock);
    bool done = (!is_full(matcher->automaton) || move(matcher, false)) && fill_mask(matcher, mask);
    pthread_mutex_unlock(&matcher->grammar->lock);
    return done;
}

bool bq_matcher_accept(bq_matcher *matcher, uint32_t token) {
    if (token >= matcher->grammar->vocabulary->tokens) return bq_fail("token %u is not in the vocabulary", token);
    pthread_mutex_lock(&matcher->grammar->lock);
    StepResult result = take_step(matcher, token, false);
    pthread_mutex_unlock(&matcher->grammar->lock);
    if (result == STEP_REFUSED) bq_fail("the grammar does not allow token %u here", token);
    return result == STEP_TAKEN;
}

bool bq_matcher_accept_text(bq_matcher *matcher, const uint8_t *text, size_t length) {
    StepResult result = STEP_TAKEN;
    pthread_mutex_lock(&matcher->grammar->lock);
    for (size_t i = 0; i < length && result == STEP_TAKEN; i++) result = take_step(matcher, text[i], true);
    pthread_mutex_unlock(&matcher->grammar->lock);
    return result != STEP_FAILED;
}

bool bq_matcher_roll_back(bq_matcher *matcher, size_t steps) {
    if (steps > matcher->steps) return bq_fail("cannot roll back %zu steps of %zu", steps, matcher->steps);
    size_t wanted = matcher->steps - steps;
    for (matcher->steps = wanted; matcher->steps && !matcher->path[matcher->steps].kernel;) matcher->steps--;
    pthread_mutex_lock(&matcher->grammar->lock);
    bool done = settle(matcher);
    while (done && matcher->steps < wanted) {
        Step step = matcher->path[matcher->steps + 1];
        done = take_step(matcher, step.symbol, step.is_byte) == STEP_TAKEN;
    }
    pthread_mutex_unlock(&matcher->grammar->lock);
    return done;
}

size_t bq_matcher_steps(const bq_matcher *matcher) { return matcher->steps; }

bool bq_matcher_is_complete(const bq_matcher *matcher) { return matcher->complete; }

uint64_t bq_matcher_work(const bq_matcher *matcher) { return matcher->last_work; }
