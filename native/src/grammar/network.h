// A grammar as a recursive transition network: one graph of nodes over bytes per rule, and rules that call rules.
#pragma once

#include "grammar/vocabulary.h"

#define NO_INDEX UINT32_MAX

typedef enum {
    NODE_BYTES,       // reads a byte of sets[operand]
    NODE_TOKEN,       // reads the token `operand`
    NODE_OTHER_TOKEN, // reads any token but `operand`
    NODE_EMPTY,
    NODE_SPLIT,  // goes on at `operand` as well as at `next`
    NODE_CALL,   // calls the rule `operand`
    NODE_REPEAT, // counts the rounds of repeats[operand]
    NODE_RETURN, // ends the rule `operand`
    NODE_ACCEPT,
} NodeKind;

// The first two nodes: a call of the start rule, and the end of the text.
enum { START_NODE, ACCEPT_NODE };

typedef struct {
    uint32_t next, operand;
    uint8_t kind;
    bool is_round : 1; // a call that is the body of a repeat, which counts only if it reads something
    bool is_set : 1;   // the ASCII part of a set; sets[operand + 1] has each lead byte whose characters are all in it
    uint16_t endless_slices; // of a loop: a bit for each slice whose later characters it reads any number of
} Node;

// A body either reads something on every path and calls nothing, or is a single call. So a round is never empty, and
// a parse needs one count for each rule that it is in.
typedef struct {
    uint32_t body, least, most;
} Repeat;

typedef struct {
    uint32_t start;
    // Rules that can reach one another before reading anything form a group, which is then cyclic. Any other call
    // made before reading goes to a group with a lower number.
    uint32_t group;
    uint32_t cyclic_calls; // the first of the calls from within its group, linked through `next_cyclic_call`
    bool nullable, cyclic;
} Rule;

typedef struct {
    VECTOR(Node) nodes;
    VECTOR(ByteSet) sets;
    VECTOR(Repeat) repeats;
    VECTOR(Rule) rules;
    uint32_t *next_cyclic_call; // by node
} Network;

void bq_network_build(Network *network, Region *region, const uint32_t *program, size_t length, uint32_t rules,
                      const bq_vocabulary *vocabulary);

// Finds the nullable rules and the groups.
void bq_network_analyse(Network *network, Region *region);

// Sets `endless_slices` of a split that its operand leads back to, or of a repeat.
void bq_network_mark_loop(Network *network, const bq_vocabulary *vocabulary, uint32_t loop);
