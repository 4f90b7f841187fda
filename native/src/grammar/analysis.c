// What each rule can do before it reads anything: end, or call other rules. Chains of rules can be as long as the
// grammar, so nothing here recurses.
#include <string.h>

#include "grammar/network.h"

typedef struct {
    uint32_t waiting_calls; // leading calls of this rule that wait to learn if it is nullable
    uint32_t leading_calls; // the calls that this rule can make before reading
    // For Tarjan's algorithm
    uint32_t unexplored, parent, order, lowest, below;
    bool grouped;
} RuleNotes;

typedef struct {
    uint32_t rule; // NO_INDEX unless the node can be reached before reading
    uint32_t next_pending, next_waiting, next_leading;
} NodeNotes;

typedef struct {
    Network *network;
    RuleNotes *rules;
    NodeNotes *nodes;
    uint32_t pending;
    uint32_t entered, groups, ungrouped;
} Analysis;

static void reach(Analysis *analysis, uint32_t node, uint32_t rule) {
    if (analysis->nodes[node].rule != NO_INDEX) return;
    analysis->nodes[node].rule = rule;
    analysis->nodes[node].next_pending = analysis->pending;
    analysis->pending = node;
}

// The called rule is nullable.
static void pass_call(Analysis *analysis, uint32_t call) {
    const Node *nodes = analysis->network->nodes.at;
    uint32_t after = nodes[call].next;
    reach(analysis, nodes[call].is_round ? nodes[after].next : after, analysis->nodes[call].rule);
}

static void visit(Analysis *analysis, uint32_t index) {
    Network *network = analysis->network;
    Node node = network->nodes.at[index];
    NodeNotes *notes = &analysis->nodes[index];
    switch (node.kind) {
    case NODE_SPLIT: reach(analysis, node.operand, notes->rule); // fall through
    case NODE_EMPTY: reach(analysis, node.next, notes->rule); break;
    case NODE_REPEAT:
        reach(analysis, network->repeats.at[node.operand].body, notes->rule);
        if (!network->repeats.at[node.operand].least) reach(analysis, node.next, notes->rule);
        break;
    case NODE_CALL:
        notes->next_leading = analysis->rules[notes->rule].leading_calls;
        analysis->rules[notes->rule].leading_calls = index;
        notes->next_waiting = analysis->rules[node.operand].waiting_calls;
        analysis->rules[node.operand].waiting_calls = index;
        if (network->rules.at[node.operand].nullable) pass_call(analysis, index);
        break;
    case NODE_RETURN:
        network->rules.at[node.operand].nullable = true;
        for (uint32_t call = analysis->rules[node.operand].waiting_calls; call != NO_INDEX;
             call = analysis->nodes[call].next_waiting)
            pass_call(analysis, call);
        break;
    }
}

static void enter(Analysis *analysis, uint32_t rule, uint32_t parent) {
    RuleNotes *notes = &analysis->rules[rule];
    notes->unexplored = notes->leading_calls;
    notes->parent = parent;
    notes->order = notes->lowest = ++analysis->entered;
    notes->below = analysis->ungrouped;
    analysis->ungrouped = rule;
}

static void close_group(Analysis *analysis, uint32_t first) {
    for (uint32_t member = NO_INDEX; member != first;) {
        member = analysis->ungrouped;
        analysis->ungrouped = analysis->rules[member].below;
        analysis->rules[member].grouped = true;
        analysis->network->rules.at[member].group = analysis->groups;
    }
    analysis->groups++;
}

// Tarjan's strongly connected components, which come out callees first.
static void group_from(Analysis *analysis, uint32_t rule) {
    enter(analysis, rule, NO_INDEX);
    while (rule != NO_INDEX) {
        RuleNotes *notes = &analysis->rules[rule];
        if (notes->unexplored == NO_INDEX) {
            if (notes->lowest == notes->order) close_group(analysis, rule);
            rule = notes->parent;
            continue;
        }
        uint32_t callee = analysis->network->nodes.at[notes->unexplored].operand;
        const RuleNotes *called = &analysis->rules[callee];
        if (!called->order) {
            enter(analysis, callee, rule); // this call is looked at again on the way back
            rule = callee;
            continue;
        }
        if (!called->grouped && called->lowest < notes->lowest) notes->lowest = called->lowest;
        notes->unexplored = analysis->nodes[notes->unexplored].next_leading;
    }
}

static void link_cyclic_calls(Analysis *analysis, Region *region) {
    Network *network = analysis->network;
    for (uint32_t call = 0; call < network->nodes.count; call++) {
        uint32_t caller = analysis->nodes[call].rule;
        if (network->nodes.at[call].kind != NODE_CALL || caller == NO_INDEX) continue;
        Rule *called = &network->rules.at[network->nodes.at[call].operand];
        if (called->group != network->rules.at[caller].group) continue;
        if (!network->next_cyclic_call)
            network->next_cyclic_call = bq_region_take(region, network->nodes.count * sizeof(uint32_t));
        network->next_cyclic_call[call] = called->cyclic ? called->cyclic_calls : NO_INDEX;
        called->cyclic_calls = call;
        called->cyclic = true;
    }
}

void bq_network_analyse(Network *network, Region *region) {
    uint32_t rules = (uint32_t)network->rules.count;
    Analysis analysis = {.network = network, .pending = NO_INDEX};
    analysis.rules = bq_region_resize(region, NULL, rules * sizeof(RuleNotes));
    analysis.nodes = bq_region_resize(region, NULL, network->nodes.count * sizeof(NodeNotes));
    memset(analysis.nodes, 0xff, network->nodes.count * sizeof(NodeNotes));

    for (uint32_t rule = 0; rule < rules; rule++) {
        analysis.rules[rule] = (RuleNotes){.waiting_calls = NO_INDEX, .leading_calls = NO_INDEX};
        reach(&analysis, network->rules.at[rule].start, rule);
    }
    while (analysis.pending != NO_INDEX) {
        uint32_t node = analysis.pending;
        analysis.pending = analysis.nodes[node].next_pending;
        visit(&analysis, node);
    }
    // Empty rounds are never counted, so a repeat whose body may be empty needs none.
    for (size_t i = 0; i < network->repeats.count; i++) {
        Node body = network->nodes.at[network->repeats.at[i].body];
        if (body.is_round && network->rules.at[body.operand].nullable) network->repeats.at[i].least = 0;
    }
    for (uint32_t rule = 0; rule < rules; rule++)
        if (!analysis.rules[rule].order) group_from(&analysis, rule);
    link_cyclic_calls(&analysis, region);

    bq_region_resize(region, analysis.rules, 0);
    bq_region_resize(region, analysis.nodes, 0);
}
