// The mask of a state: whole slices where they can be proved, and a walk over the trie for the rest.
#include <string.h>

#include "grammar/automaton.h"

enum { STORED_MASK_BYTES = 4 << 20 };

// Returns the number of nodes it looked at. It may skip tokens of fewer than `shortest` characters.
static uint64_t walk(Automaton *automaton, uint32_t *mask, uint32_t siblings, State *state, int shortest) {
    const TrieNode *first = automaton->vocabulary->nodes.at + siblings, *node = first;
    uint64_t below = 0;
    do {
        if (!set_has(&state->alive, node->byte) || node->longest < shortest) continue;
        mask[node->token / 32] |= (uint32_t)node->has_token << (node->token % 32);
        if (node->children)
            below += walk(automaton, mask, node->children, follow(automaton, state, node->byte)->target, shortest);
    } while (!node++->is_last);
    return below + (uint64_t)(node - first);
}

// A breadth-first search over the states that a slice's characters lead to, one layer per character.
typedef struct {
    Automaton *automaton;
    uint64_t first_mark; // states with a lower mark are new to this proof
    uint16_t slice_bit;
    bool loops; // some text goes on past the last layer
} Proof;

static void add_to_layer(Proof *proof, State *state) {
    Automaton *automaton = proof->automaton;
    if (state->endless_slices & proof->slice_bit) {
        proof->loops = true;
    } else if (state->proof_mark < proof->first_mark) {
        state->proof_mark = automaton->proof_mark;
        PUSH(&automaton->region, automaton->proof_states, state);
    } else if (state->proof_mark != automaton->proof_mark) {
        proof->loops = true;
    }
}

// Whether the state reads each of `bytes`, and then every way in which the character can go on.
static bool reads_all(Proof *proof, State *state, ByteSet bytes, const Utf8Form *form, int position) {
    if (!set_is_empty(set_without(bytes, state->alive))) return false;
    while (!set_is_empty(bytes)) {
        spend(proof->automaton, 2);
        const Edge *edge = follow(proof->automaton, state, set_lowest(bytes));
        bytes = set_without(bytes, edge->bytes);
        if (position + 1 == form->length)
            add_to_layer(proof, edge->target);
        else if (!reads_all(proof, edge->target, utf8_bytes(form, position + 1), form, position + 1))
            return false;
    }
    return true;
}

static bool reads_every_character(Proof *proof, State *state, ByteSet leads) {
    if (!set_is_empty(set_without(leads, state->alive))) return false;
    for (const Utf8Form *form = utf8_forms; !set_is_empty(leads); form++) {
        ByteSet of_form = set_common(leads, utf8_bytes(form, 0));
        if (!reads_all(proof, state, of_form, form, 0)) return false;
        leads = set_without(leads, of_form);
    }
    return true;
}

typedef struct {
    int length;    // the state reads every text of the slice's shape up to this many characters
    bool endless;  // and of any length
    bool no_other; // and none that is longer
} Proved;

static Proved prove(Automaton *automaton, State *state, const Slice *slice) {
    Proof proof = {automaton, ++automaton->proof_mark, .slice_bit = 1 << (slice - automaton->vocabulary->slices)};
    if (state->endless_slices & proof.slice_bit && set_is_empty(set_without(slice->first, slice->rest)))
        return (Proved){.endless = true};
    automaton->proof_states.count = 0;
    if (!reads_every_character(&proof, state, slice->first)) return (Proved){0};

    size_t worthwhile = 2 * SLICE_LENGTHS + slice->tokens / 32; // past this many states, walking is cheaper
    size_t begin = 0;
    for (int length = 1;; length++) {
        size_t end = automaton->proof_states.count;
        if (begin == end) return (Proved){.endless = true};
        bool stuck = !proof.loops;
        for (size_t i = begin; stuck && i < end; i++)
            stuck = set_is_empty(set_common(slice->rest, automaton->proof_states.at[i]->alive));
        if (stuck || length == SLICE_LENGTHS || end > worthwhile) return (Proved){length, .no_other = stuck};
        automaton->proof_mark++;
        for (; begin < end; begin++)
            if (!reads_every_character(&proof, automaton->proof_states.at[begin], slice->rest))
                return (Proved){.length = length};
    }
}

static void add_slice(Automaton *automaton, uint32_t *mask, State *state, const Slice *slice) {
    if (set_is_empty(set_common(slice->starts, state->alive))) return;
    Proved proved = slice->all ? prove(automaton, state, slice) : (Proved){0};
    if (proved.endless || proved.length) {
        size_t words = automaton->vocabulary->mask_words;
        mask_merge(mask, proved.endless ? slice->all : slice->up_to_length[proved.length], words);
        spend(automaton, words / 8);
    }
    if (proved.endless || proved.no_other) return;
    spend(automaton, walk(automaton, mask, slice->trie, state, proved.length ? proved.length + 1 : 0));
}

static void add_token_terminals(const bq_vocabulary *vocabulary, uint32_t *mask, const State *state) {
    const Read *reads = state->reads + state->byte_reads;
    const Node *other = NULL; // one of the "any other token" terminals
    for (uint32_t i = 0; i < state->token_reads; i++)
        if (reads[i].node->kind == NODE_OTHER_TOKEN) other = reads[i].node;

    bool excepted = other && !mask_has(mask, other->operand);
    if (other) mask_merge(mask, vocabulary->terminals, vocabulary->mask_words);
    for (uint32_t i = 0; i < state->token_reads; i++) {
        const Node *node = reads[i].node;
        if (other && (node->operand == other->operand) == (node->kind == NODE_TOKEN)) excepted = false;
        if (node->kind == NODE_TOKEN && mask_has(vocabulary->terminals, node->operand)) mask_add(mask, node->operand);
    }
    if (excepted) mask[other->operand / 32] &= ~(1u << other->operand % 32);
}

static void store(Automaton *automaton, State *state, const uint32_t *mask, size_t bytes) {
    size_t slot = automaton->masks.count;
    if (slot * bytes < STORED_MASK_BYTES) {
        uint32_t *words = bq_region_take(&automaton->region, bytes);
        PUSH(&automaton->region, automaton->masks, (StoredMask){.words = words});
    } else {
        slot = automaton->oldest_mask++ % automaton->masks.count;
    }
    automaton->masks.at[slot].state = state;
    automaton->masks.at[slot].work = automaton->work;
    memcpy(automaton->masks.at[slot].words, mask, bytes);
    state->mask_slot = (uint32_t)slot;
}

bool bq_automaton_mask(Automaton *automaton, State *state, uint32_t *mask) {
    const bq_vocabulary *vocabulary = automaton->vocabulary;
    size_t words = vocabulary->mask_words, bytes = words * sizeof *mask;
    if (state->mask_slot != NO_INDEX && automaton->masks.at[state->mask_slot].state == state) {
        memcpy(mask, automaton->masks.at[state->mask_slot].words, bytes);
        automaton->work = automaton->masks.at[state->mask_slot].work;
        return true;
    }

    memset(mask, 0, bytes);
    for (int i = 0; i < SLICES; i++) add_slice(automaton, mask, state, &vocabulary->slices[i]);
    add_token_terminals(vocabulary, mask, state);
    for (size_t i = 0; state->complete && i < vocabulary->end_tokens.count; i++)
        mask_add(mask, vocabulary->end_tokens.at[i]);

    size_t word = 0;
    while (word < words && !mask[word]) word++;
    if (word == words) return false;
    // A mask that took less than copying it would only push better ones out.
    if (automaton->work > words / 2) store(automaton, state, mask, bytes);
    return true;
}
