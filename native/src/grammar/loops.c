// Which slices each loop can read without end, judged from the network alone.
//
// One parse in `[^"]*` is enough to allow every plain token, whatever the other parses would make of them. Knowing
// that spares a proof the states of those others, which an ambiguous grammar has in any number.
#include "grammar/network.h"

enum { NODES_PER_LOOP = 256 }; // a search that is cut short finds fewer characters, which is safe

// The lead bytes of the characters that, on their own, take a parse from `index` to `end`, or to the end of its rule.
static ByteSet single_characters(const Network *network, uint32_t index, uint32_t end, int *fuel) {
    const Node *node = &network->nodes.at[index];
    ByteSet none = {{0}};
    if (index == end || --*fuel < 0) return none;
    if (node->kind == NODE_SPLIT) {
        ByteSet first = single_characters(network, node->next, end, fuel);
        return set_union(first, single_characters(network, node->operand, end, fuel));
    }
    if (node->kind != NODE_BYTES && node->kind != NODE_CALL) return none;
    if (end == NO_INDEX ? network->nodes.at[node->next].kind != NODE_RETURN : node->next != end) return none;
    if (node->kind == NODE_CALL)
        return single_characters(network, network->rules.at[node->operand].start, NO_INDEX, fuel);
    if (node->is_set) return network->sets.at[node->operand + 1];
    return set_common(network->sets.at[node->operand], set_range(0, 0x7f));
}

void bq_network_mark_loop(Network *network, const bq_vocabulary *vocabulary, uint32_t loop) {
    Node *node = &network->nodes.at[loop];
    uint32_t body = node->kind == NODE_REPEAT ? network->repeats.at[node->operand].body : node->operand;
    int fuel = NODES_PER_LOOP;
    ByteSet characters = single_characters(network, body, loop, &fuel);
    for (int i = 0; i < SLICES - 1; i++)
        if (set_is_empty(set_without(vocabulary->slices[i].rest, characters))) node->endless_slices |= 1 << i;
}
