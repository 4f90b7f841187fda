// Item sets stored by content, and the edges between states.
#include "grammar/automaton.h"

#include <stdlib.h>
#include <string.h>

#include "core/handle.h"

Automaton *bq_automaton_new(const Network *network, const bq_vocabulary *vocabulary, bq_grammar_limits limits) {
    Automaton *automaton = bq_handle_new(sizeof *automaton);
    if (!automaton) return NULL;
    automaton->owners = 1;
    automaton->byte_limit = limits.memory_bytes;
    automaton->work_limit = limits.work;
    automaton->network = network;
    automaton->vocabulary = vocabulary;
    return automaton;
}

void bq_automaton_release(Automaton *automaton) {
    if (!automaton || --automaton->owners) return;
    bq_region_release(&automaton->region);
    bq_handle_free(automaton);
}

static inline int item_order(const void *left, const void *right) {
    const Item *a = left, *b = right;
    if (a->node != b->node) return a->node < b->node ? -1 : 1;
    if (a->callers != b->callers) return (uintptr_t)a->callers < (uintptr_t)b->callers ? -1 : 1;
    return (a->rounds > b->rounds) - (a->rounds < b->rounds);
}

static void sort_items(Item *items, size_t count) {
    if (count > 32) {
        qsort(items, count, sizeof *items, item_order);
        return;
    }
    for (size_t i = 1; i < count; i++) {
        Item item = items[i];
        size_t at = i;
        for (; at && item_order(&item, &items[at - 1]) < 0; at--) items[at] = items[at - 1];
        items[at] = item;
    }
}

// Drops the items that can do nothing that another cannot. Of two that differ only in their rounds, fewer is better
// once the minimum is met, and more is better if there is no maximum. This keeps ambiguous repeats small.
static size_t drop_redundant(const Network *network, Item *items, size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        Item *last = items + kept - (kept > 0);
        if (kept && last->node == items[i].node && last->callers == items[i].callers) {
            if (last->rounds == items[i].rounds) continue;
            const Node *node = &network->nodes.at[last->node];
            if (node->kind == NODE_REPEAT) {
                const Repeat *repeat = &network->repeats.at[node->operand];
                if (last->rounds >= repeat->least) continue;
                if (repeat->most == BQ_UNBOUNDED) kept--;
            }
        }
        items[kept++] = items[i];
    }
    return kept;
}

static void grow_buckets(Automaton *automaton) {
    size_t count = automaton->bucket_count ? 4 * automaton->bucket_count : 256;
    ItemSet **buckets = bq_region_take_zeroed(&automaton->region, count * sizeof *buckets);
    for (size_t i = 0; i < automaton->bucket_count; i++) {
        for (ItemSet *set = automaton->buckets[i], *next; set; set = next) {
            next = set->same_bucket;
            set->same_bucket = buckets[set->hash & (count - 1)];
            buckets[set->hash & (count - 1)] = set;
        }
    }
    automaton->buckets = buckets;
    automaton->bucket_count = count;
}

ItemSet *bq_automaton_intern(Automaton *automaton) {
    Item *items = automaton->gathered.at;
    size_t count = automaton->gathered.count;
    spend(automaton, COST_SET + COST_SET_ITEM * count);
    sort_items(items, count);
    count = drop_redundant(automaton->network, items, count);

    uint64_t mixed = 0;
    for (size_t i = 0; i < count; i++) mixed = (mixed >> 29 ^ mixed) * 0x9e3779b97f4a7c15u + item_hash(items[i]);
    uint32_t hash = (uint32_t)(mixed >> 32);

    if (automaton->set_count >= automaton->bucket_count) grow_buckets(automaton);
    ItemSet **bucket = &automaton->buckets[hash & (automaton->bucket_count - 1)];
    for (ItemSet *set = *bucket; set; set = set->same_bucket)
        if (set->hash == hash && set->count == count && !memcmp(set->items, items, count * sizeof *items)) return set;

    ItemSet *set = bq_region_take(&automaton->region, sizeof *set + count * sizeof *items);
    *set = (ItemSet){.same_bucket = *bucket, .hash = hash, .count = (uint32_t)count};
    memcpy(set->items, items, count * sizeof *items);
    automaton->set_count++;
    return *bucket = set;
}

typedef struct {
    ItemSet *set;
    uint32_t next_item;
} Import;

// Chains of callers are as deep as the text is nested, so this keeps its own stack.
ItemSet *bq_automaton_import(Automaton *automaton, const Automaton *source, ItemSet *root, size_t *bytes) {
    VECTOR(Import) stack = {0};
    PUSH(&automaton->region, stack, (Import){root, 0});
    while (stack.count) {
        Import *top = &stack.at[stack.count - 1];
        ItemSet *set = top->set;
        if (top->next_item < set->count) {
            ItemSet *callers = set->items[top->next_item++].callers;
            if (callers && callers->moved_in != source->task) PUSH(&automaton->region, stack, (Import){callers, 0});
            continue;
        }
        begin_task(automaton);
        automaton->gathered.count = 0;
        for (uint32_t i = 0; i < set->count; i++) {
            Item item = set->items[i];
            if (item.callers) item.callers = item.callers->moved;
            PUSH(&automaton->region, automaton->gathered, item);
        }
        set->moved = bq_automaton_intern(automaton);
        set->moved_in = source->task;
        *bytes += sizeof *set + set->count * sizeof(Item);
        stack.count--;
    }
    bq_region_resize(&automaton->region, stack.at, 0);
    return root->moved;
}

State *bq_automaton_state(Automaton *automaton, ItemSet *kernel) {
    State *state = kernel->state;
    if (!state) {
        uint64_t before = automaton->work;
        state = kernel->state = bq_automaton_close(automaton, kernel);
        state->kernel = kernel;
        state->cost = automaton->work - before;
    } else if (state->paid_in != automaton->task) {
        spend(automaton, state->cost);
    }
    state->paid_in = automaton->task;
    return state;
}

State *bq_automaton_state_at(Automaton *automaton, uint32_t node) {
    automaton->gathered.count = 0;
    PUSH(&automaton->region, automaton->gathered, (Item){.node = node});
    return bq_automaton_state(automaton, bq_automaton_intern(automaton));
}

// One edge serves all the bytes that the same parses can read.
static Edge *new_edge(Automaton *automaton, State *state, uint8_t byte) {
    uint64_t before = automaton->work;
    spend(automaton, COST_EDGE + state->byte_reads);
    ByteSet bytes = state->alive;
    automaton->gathered.count = 0;
    for (const Read *read = state->reads; read < state->reads + state->byte_reads; read++) {
        const ByteSet *readable = &automaton->network->sets.at[read->node->operand];
        if (set_has(readable, byte)) {
            bytes = set_common(bytes, *readable);
            PUSH(&automaton->region, automaton->gathered, read->after);
        } else {
            bytes = set_without(bytes, *readable);
        }
    }
    ItemSet *kernel = bq_automaton_intern(automaton);
    uint64_t cost = automaton->work - before;
    State *target = bq_automaton_state(automaton, kernel);

    // The widest edge is the likeliest, so single bytes go behind it.
    bool single = set_is_empty(set_without(bytes, set_range(byte, byte)));
    Edge **place = single && state->edges ? &state->edges->sibling : &state->edges;
    Edge *edge = bq_region_take(&automaton->region, sizeof *edge);
    *edge = (Edge){bytes, target, *place, automaton->task, cost};
    return *place = edge;
}

Edge *bq_automaton_pay_edge(Automaton *automaton, State *state, Edge *edge, uint8_t byte) {
    if (!edge) return new_edge(automaton, state, byte);
    spend(automaton, edge->cost);
    edge->paid_in = automaton->task;
    bq_automaton_state(automaton, edge->target->kernel);
    return edge;
}

static State *after_text(Automaton *automaton, State *state, const uint8_t *text, const uint8_t *end) {
    for (; text < end; text++) {
        if (!set_has(&state->alive, *text)) return NULL;
        state = follow(automaton, state, *text)->target;
    }
    return state;
}

State *bq_automaton_after_token(Automaton *automaton, State *state, uint32_t token) {
    const bq_vocabulary *vocabulary = automaton->vocabulary;
    if (vocabulary->kinds[token] == BQ_TOKEN_END)
        return state->complete ? bq_automaton_state_at(automaton, ACCEPT_NODE) : NULL;
    if (!mask_has(vocabulary->terminals, token)) return NULL;

    State *as_text = NULL;
    if (vocabulary->kinds[token] == BQ_TOKEN_TEXT) {
        const uint32_t *span = vocabulary->offsets + token;
        as_text = after_text(automaton, state, vocabulary->text + span[0], vocabulary->text + span[1]);
    }
    automaton->gathered.count = 0;
    const Read *reads = state->reads + state->byte_reads;
    for (uint32_t i = 0; i < state->token_reads; i++)
        if ((reads[i].node->operand == token) == (reads[i].node->kind == NODE_TOKEN))
            PUSH(&automaton->region, automaton->gathered, reads[i].after);
    if (!automaton->gathered.count) return as_text;
    for (uint32_t i = 0; as_text && i < as_text->kernel->count; i++)
        PUSH(&automaton->region, automaton->gathered, as_text->kernel->items[i]);
    return bq_automaton_state(automaton, bq_automaton_intern(automaton));
}
