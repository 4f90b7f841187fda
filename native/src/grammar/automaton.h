// A deterministic automaton over bytes, built only as far as it is used.
//
// A state is the set of all parses that are alive, as in an Earley parser. But where an Earley item records the
// position at which its rule began, ours points to the set of items that go on when the rule ends. Sets are stored
// once, by content. So equal situations are one state wherever they arise, and share their edges and their mask, and
// parses that differ only in their past collapse into one.
//
// Work is counted as if the automaton were empty at the start of each task: a state or an edge remembers what it cost
// to build, and a task pays that the first time it uses one. Other jobs can make a task quicker, but never cheaper.
#pragma once

#include "grammar/network.h"

typedef struct ItemSet ItemSet;
typedef struct State State;

typedef struct {
    uint32_t node;
    uint32_t rounds;  // begun, of the repeat that the node belongs to
    ItemSet *callers; // what goes on when this rule ends; for a cyclic rule, the calls themselves
} Item;

static inline uint64_t item_hash(Item item) {
    uint64_t place = (item.node | (uint64_t)item.rounds << 32) * 0x9e3779b97f4a7c15u;
    return ((place >> 32 ^ place) + (uintptr_t)item.callers) * 0xd6e8feb86659fd93u;
}

struct ItemSet {
    ItemSet *same_bucket;
    State *state; // the state that has this set as its kernel, once it is built
    ItemSet *moved;
    uint64_t moved_in; // the task in which `moved` became its copy in another automaton
    uint32_t hash, count;
    Item items[]; // sorted
};

// A parse that is waiting for input, and where that input takes it.
typedef struct {
    const Node *node;
    Item after;
} Read;

typedef struct Edge {
    ByteSet bytes;
    State *target;
    struct Edge *sibling;
    uint64_t paid_in, cost;
} Edge;

struct State {
    ByteSet alive; // the bytes that some parse can read
    Edge *edges;
    ItemSet *kernel;
    uint64_t paid_in, cost;
    uint64_t proof_mark;
    uint32_t mask_slot;
    uint32_t byte_reads, token_reads;
    uint16_t endless_slices; // of all the loops that its parses are in
    bool complete;
    Read reads[]; // of bytes, then of tokens
};

// An item met while a state is built. With a group, it is a caller of that group.
typedef struct {
    Item item;
    uint32_t group, previous_caller;
} Visit;

typedef struct {
    uint32_t closure, visit;
} VisitSlot;

typedef struct {
    uint32_t closure, last_caller, rule;
} GroupCalls;

typedef struct {
    const State *state;
    uint32_t *words;
    uint64_t work;
} StoredMask;

typedef struct {
    Region region;
    int owners;
    size_t byte_limit;
    const Network *network;
    const bq_vocabulary *vocabulary;
    uint64_t task, work, work_limit;

    ItemSet **buckets;
    size_t bucket_count, set_count;
    VECTOR(Item) gathered; // the items of the next set

    // Scratch of closure.c. An entry counts only if it is marked with the current closure.
    uint32_t closure;
    uint16_t endless_slices;
    VECTOR(Visit) visits;
    VisitSlot *slots;
    size_t slot_count;
    GroupCalls *calls;
    VECTOR(uint32_t) called_groups; // a heap, highest first
    VECTOR(Read) byte_reads, token_reads;

    // Scratch of mask.c, and a ring of the masks computed last.
    uint64_t proof_mark;
    VECTOR(State *) proof_states;
    VECTOR(StoredMask) masks;
    size_t oldest_mask;
} Automaton;

// Costs in units of work. None is much below the bytes that it leaves behind.
enum { COST_STATE = 96, COST_EDGE = 64, COST_SET = 48, COST_NEW_ITEM = 24, COST_SET_ITEM = 16 };

Automaton *bq_automaton_new(const Network *network, const bq_vocabulary *vocabulary, bq_grammar_limits limits);
void bq_automaton_release(Automaton *automaton);

// The functions below fail through the automaton's region.

static inline void begin_task(Automaton *automaton) {
    automaton->task++;
    automaton->work = 0;
}

static inline void spend(Automaton *automaton, uint64_t work) {
    automaton->work += work;
    if (automaton->work > automaton->work_limit)
        bq_region_fail(&automaton->region, "the grammar needs more work for one token than the limit allows; "
                                           "it is too large or too ambiguous at this point");
}

// The set of the gathered items.
ItemSet *bq_automaton_intern(Automaton *automaton);
// A copy of a set that belongs to `source`, with all that it points to. Copies made in one task of `source` share.
// Adds the size of what it copied to `bytes`.
ItemSet *bq_automaton_import(Automaton *automaton, const Automaton *source, ItemSet *set, size_t *bytes);

State *bq_automaton_state(Automaton *automaton, ItemSet *kernel);
State *bq_automaton_state_at(Automaton *automaton, uint32_t node);
// NULL if no parse can read the token.
State *bq_automaton_after_token(Automaton *automaton, State *state, uint32_t token);

Edge *bq_automaton_pay_edge(Automaton *automaton, State *state, Edge *edge, uint8_t byte);

// The byte must be alive in the state.
static inline Edge *follow(Automaton *automaton, State *state, uint8_t byte) {
    Edge *edge = state->edges;
    while (edge && !set_has(&edge->bytes, byte)) edge = edge->sibling;
    return edge && edge->paid_in == automaton->task ? edge : bq_automaton_pay_edge(automaton, state, edge, byte);
}

// closure.c: builds the state of a kernel.
State *bq_automaton_close(Automaton *automaton, const ItemSet *kernel);

// mask.c: false if no token is allowed.
bool bq_automaton_mask(Automaton *automaton, State *state, uint32_t *mask);
