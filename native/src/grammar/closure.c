// Builds a state: everything that the items of its kernel can do before the next byte.
//
// First the kernel's items run on, ending rules and noting calls. Then each called group starts, callers before
// callees, so that the set of its callers is complete when it is stored. A rule that starts here and ends at once is
// not followed to its end: its caller steps over a nullable call instead.
#include <string.h>

#include "grammar/automaton.h"

enum { MOST_VISITS = 1 << 19 }; // bounds the scratch memory, which the work limit alone would not

static VisitSlot *slot_for(Automaton *automaton, Item item, uint32_t group) {
    size_t at = (item_hash(item) >> 32) + group * 0x9e3779b1u;
    for (;; at++) {
        VisitSlot *slot = &automaton->slots[at & (automaton->slot_count - 1)];
        if (slot->closure != automaton->closure) return slot;
        const Visit *visit = &automaton->visits.at[slot->visit];
        if (visit->group == group && !memcmp(&visit->item, &item, sizeof item)) return slot;
    }
}

static void grow_slots(Automaton *automaton) {
    size_t count = automaton->slot_count ? 2 * automaton->slot_count : 256;
    automaton->slots = bq_region_resize(&automaton->region, automaton->slots, count * sizeof(VisitSlot));
    automaton->slot_count = count;
    memset(automaton->slots, 0, count * sizeof(VisitSlot));
    for (uint32_t i = 0; i < automaton->visits.count; i++) {
        const Visit *visit = &automaton->visits.at[i];
        *slot_for(automaton, visit->item, visit->group) = (VisitSlot){automaton->closure, i};
    }
}

// False if it was recorded before.
static bool record(Automaton *automaton, Item item, uint32_t group) {
    if (2 * (automaton->visits.count + 1) > automaton->slot_count) grow_slots(automaton);
    VisitSlot *slot = slot_for(automaton, item, group);
    bool is_new = slot->closure != automaton->closure;
    spend(automaton, is_new ? COST_NEW_ITEM : 2);
    if (is_new) {
        if (automaton->visits.count == MOST_VISITS)
            bq_region_fail(&automaton->region, "the grammar has more parses at this point than the limit allows");
        PUSH(&automaton->region, automaton->visits, (Visit){item, group, NO_INDEX});
        *slot = (VisitSlot){automaton->closure, (uint32_t)automaton->visits.count - 1};
    }
    return is_new;
}

static void reach(Automaton *automaton, uint32_t node, uint32_t rounds, ItemSet *callers) {
    record(automaton, (Item){node, rounds, callers}, NO_INDEX);
}

static void push_group(Automaton *automaton, uint32_t group) {
    PUSH(&automaton->region, automaton->called_groups, group);
    uint32_t *heap = automaton->called_groups.at;
    size_t at = automaton->called_groups.count - 1;
    for (; at && heap[(at - 1) / 2] < group; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = group;
}

static uint32_t pop_group(Automaton *automaton) {
    uint32_t *heap = automaton->called_groups.at;
    size_t count = --automaton->called_groups.count, at = 0;
    uint32_t highest = heap[0], last = heap[count];
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        if (child + 1 < count && heap[child + 1] > heap[child]) child++;
        if (heap[child] <= last) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return highest;
}

static void add_caller(Automaton *automaton, uint32_t rule, Item caller) {
    uint32_t group = automaton->network->rules.at[rule].group;
    GroupCalls *calls = &automaton->calls[group];
    if (calls->closure != automaton->closure) {
        *calls = (GroupCalls){automaton->closure, NO_INDEX, rule};
        push_group(automaton, group);
    }
    if (!record(automaton, caller, group)) return;
    uint32_t visit = (uint32_t)automaton->visits.count - 1;
    automaton->visits.at[visit].previous_caller = calls->last_caller;
    calls->last_caller = visit;
}

static bool is_plain_return(const Network *network, uint32_t node) {
    return network->nodes.at[node].kind == NODE_RETURN && !network->rules.at[network->nodes.at[node].operand].cyclic;
}

static void call(Automaton *automaton, Item item, const Node *node, uint32_t starting_group) {
    const Network *network = automaton->network;
    const Rule *rule = &network->rules.at[node->operand];
    if (rule->group == starting_group) {
        reach(automaton, rule->start, 0, item.callers);
    } else if (rule->cyclic) {
        add_caller(automaton, node->operand, item);
    } else if (is_plain_return(network, node->next)) {
        // A tail call inherits its callers, so right recursion is a loop that comes back to the same state.
        for (uint32_t i = 0; i < item.callers->count; i++) add_caller(automaton, node->operand, item.callers->items[i]);
    } else {
        add_caller(automaton, node->operand, (Item){node->next, item.rounds, item.callers});
    }
    if (rule->nullable && !node->is_round) reach(automaton, node->next, 0, item.callers);
}

// Past the minimum of a repeat without a maximum, the count no longer matters.
static uint32_t next_round(const Repeat *repeat, uint32_t rounds) {
    return repeat->most == BQ_UNBOUNDED && rounds >= repeat->least ? rounds : rounds + 1;
}

// The rules of a cyclic group share one set of callers. Their calls of one another are not in it: all of them are made
// whenever the group starts, so the network lists them.
static void end_cyclic_rule(Automaton *automaton, uint32_t rule, ItemSet *callers) {
    const Network *network = automaton->network;
    const Node *nodes = network->nodes.at;
    spend(automaton, callers->count);
    for (const Item *caller = callers->items; caller < callers->items + callers->count; caller++)
        if (nodes[caller->node].operand == rule)
            reach(automaton, nodes[caller->node].next, caller->rounds, caller->callers);
    for (uint32_t at = network->rules.at[rule].cyclic_calls; at != NO_INDEX; at = network->next_cyclic_call[at]) {
        uint32_t after = nodes[at].next;
        uint32_t rounds = nodes[at].is_round ? next_round(&network->repeats.at[nodes[after].operand], 0) : 0;
        reach(automaton, after, rounds, callers);
    }
}

static Read read_of(const Network *network, Item item, const Node *node) {
    // Ending the rule now, where that is a single step, lets more texts meet in one state.
    if (is_plain_return(network, node->next) && item.callers->count == 1) return (Read){node, item.callers->items[0]};
    return (Read){node, {node->next, item.rounds, item.callers}};
}

// Runs the items recorded from `first` on, and those that they add. True if one reaches the end of the text.
static bool run(Automaton *automaton, size_t first, uint32_t starting_group) {
    const Network *network = automaton->network;
    bool complete = false;
    for (size_t i = first; i < automaton->visits.count; i++) {
        if (automaton->visits.at[i].group != NO_INDEX) continue;
        Item item = automaton->visits.at[i].item;
        const Node *node = &network->nodes.at[item.node];
        switch (node->kind) {
        case NODE_BYTES: PUSH(&automaton->region, automaton->byte_reads, read_of(network, item, node)); break;
        case NODE_TOKEN:
        case NODE_OTHER_TOKEN: PUSH(&automaton->region, automaton->token_reads, read_of(network, item, node)); break;
        case NODE_SPLIT:
            automaton->endless_slices |= node->endless_slices;
            reach(automaton, node->operand, item.rounds, item.callers); // fall through
        case NODE_EMPTY: reach(automaton, node->next, item.rounds, item.callers); break;
        case NODE_CALL: call(automaton, item, node, starting_group); break;
        case NODE_REPEAT: {
            const Repeat *repeat = &network->repeats.at[node->operand];
            if (repeat->most - item.rounds >= automaton->vocabulary->longest)
                automaton->endless_slices |= node->endless_slices;
            if (item.rounds >= repeat->least) reach(automaton, node->next, 0, item.callers);
            if (item.rounds < repeat->most)
                reach(automaton, repeat->body, next_round(repeat, item.rounds), item.callers);
            break;
        }
        case NODE_RETURN:
            if (starting_group != NO_INDEX) break;
            if (network->rules.at[node->operand].cyclic) {
                end_cyclic_rule(automaton, node->operand, item.callers);
                break;
            }
            for (uint32_t j = 0; j < item.callers->count; j++) record(automaton, item.callers->items[j], NO_INDEX);
            break;
        case NODE_ACCEPT: complete = true; break;
        }
    }
    return complete;
}

static void start_group(Automaton *automaton, uint32_t group) {
    GroupCalls calls = automaton->calls[group];
    automaton->gathered.count = 0;
    for (uint32_t at = calls.last_caller; at != NO_INDEX; at = automaton->visits.at[at].previous_caller)
        PUSH(&automaton->region, automaton->gathered, automaton->visits.at[at].item);
    size_t first = automaton->visits.count;
    // Any one rule of a cyclic group starts them all.
    reach(automaton, automaton->network->rules.at[calls.rule].start, 0, bq_automaton_intern(automaton));
    run(automaton, first, group);
}

State *bq_automaton_close(Automaton *automaton, const ItemSet *kernel) {
    const Network *network = automaton->network;
    spend(automaton, COST_STATE);
    if (!automaton->calls)
        automaton->calls = bq_region_take_zeroed(&automaton->region, network->rules.count * sizeof(GroupCalls));
    automaton->closure++;
    automaton->endless_slices = 0;
    automaton->visits.count = automaton->called_groups.count = 0;
    automaton->byte_reads.count = automaton->token_reads.count = 0;

    for (uint32_t i = 0; i < kernel->count; i++) record(automaton, kernel->items[i], NO_INDEX);
    bool complete = run(automaton, 0, NO_INDEX);
    while (automaton->called_groups.count) start_group(automaton, pop_group(automaton));

    uint32_t bytes = (uint32_t)automaton->byte_reads.count, tokens = (uint32_t)automaton->token_reads.count;
    State *state = bq_region_take(&automaton->region, sizeof *state + ((size_t)bytes + tokens) * sizeof(Read));
    *state = (State){.mask_slot = NO_INDEX, .byte_reads = bytes, .token_reads = tokens, .complete = complete};
    state->endless_slices = automaton->endless_slices;
    for (uint32_t i = 0; i < bytes; i++) {
        state->reads[i] = automaton->byte_reads.at[i];
        state->alive = set_union(state->alive, network->sets.at[state->reads[i].node->operand]);
    }
    for (uint32_t i = 0; i < tokens; i++) state->reads[bytes + i] = automaton->token_reads.at[i];
    return state;
}
