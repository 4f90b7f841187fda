// Runs the postfix program, joining pieces of graph as Thompson's construction does.
#include "grammar/network.h"

#include <string.h>

// A piece of graph whose exits are not connected yet. The exits are nodes, and form a list through the very `next`
// fields that are waiting for their value.
typedef struct {
    uint32_t start, first_exit, last_exit;
    bool plain; // it reads something on every path, and neither calls nor counts
} Piece;

typedef struct {
    Network *network;
    Region *region;
    const uint32_t *at, *end;
    uint32_t tokens, named_rules, defined_rules;
    VECTOR(Piece) stack;
    VECTOR(uint32_t) loops;
} Builder;

enum { RECENT_SETS = 64 };

// The code points that UTF-8 writes in `length` bytes.
typedef struct {
    uint32_t first, last;
    int length;
} Span;

static const Span spans[] = {
    {0, 0x7f, 1}, {0x80, 0x7ff, 2}, {0x800, 0xd7ff, 3}, {0xe000, 0xffff, 3}, {0x10000, 0x10ffff, 4}};

static uint8_t lead_bits(int length) { return length == 1 ? 0 : (uint8_t)(0xff00 >> length); }

static void require(Builder *builder, bool condition) {
    if (!condition) bq_region_fail(builder->region, "the grammar's program is malformed");
}

static uint32_t operand_below(Builder *builder, uint64_t bound) {
    require(builder, builder->at < builder->end && *builder->at < bound);
    return *builder->at++;
}

static Piece node(Builder *builder, NodeKind kind, uint32_t operand) {
    uint32_t index = (uint32_t)builder->network->nodes.count;
    require(builder, index < 1u << 30);
    PUSH(builder->region, builder->network->nodes, (Node){.next = NO_INDEX, .operand = operand, .kind = kind});
    return (Piece){index, index, index, .plain = kind <= NODE_OTHER_TOKEN};
}

static Piece followed_by(Builder *builder, Piece first, Piece second) {
    for (uint32_t exit = first.first_exit; exit != NO_INDEX;) {
        uint32_t *field = &builder->network->nodes.at[exit].next;
        exit = *field;
        *field = second.start;
    }
    return (Piece){first.start, second.first_exit, second.last_exit, first.plain && second.plain};
}

// Enters `body`, or leaves at once. The body's own exits are not included.
static Piece fork_to(Builder *builder, Piece body) { return node(builder, NODE_SPLIT, body.start); }

static Piece with_exits_of(Builder *builder, Piece piece, Piece other) {
    builder->network->nodes.at[piece.last_exit].next = other.first_exit;
    piece.last_exit = other.last_exit;
    return piece;
}

static Piece either(Builder *builder, Piece first, Piece second) {
    Piece choice = with_exits_of(builder, followed_by(builder, fork_to(builder, first), second), first);
    choice.plain = first.plain && second.plain;
    return choice;
}

static uint32_t add_set(Builder *builder, ByteSet set) {
    PUSH(builder->region, builder->network->sets, set);
    return (uint32_t)builder->network->sets.count - 1;
}

// The first 256 sets hold one byte each. The few ranges of UTF-8 keep coming back, so a recent set often serves.
static Piece byte_range(Builder *builder, uint8_t first, uint8_t last) {
    if (first == last) return node(builder, NODE_BYTES, first);
    ByteSet set = set_range(first, last);
    uint32_t count = (uint32_t)builder->network->sets.count;
    for (uint32_t recent = count - 1; recent > count - RECENT_SETS; recent--)
        if (!memcmp(&builder->network->sets.at[recent], &set, sizeof set)) return node(builder, NODE_BYTES, recent);
    return node(builder, NODE_BYTES, add_set(builder, set));
}

static Piece literal(Builder *builder) {
    uint32_t length = operand_below(builder, UINT32_MAX);
    require(builder, length > 0);
    Piece text = node(builder, NODE_BYTES, operand_below(builder, 256));
    while (--length) text = followed_by(builder, text, node(builder, NODE_BYTES, operand_below(builder, 256)));
    return text;
}

// Adds to `set` the code points from `first` to `last`, which all take `length` bytes. It splits the range until each
// byte of the encoding varies independently.
static void add_encodings(Builder *builder, Piece *set, uint32_t first, uint32_t last, int length) {
    for (int bits = 6; bits < 6 * length && first >> bits != last >> bits; bits += 6) {
        uint32_t low = (1u << bits) - 1;
        if (!(first & low) && (last & low) == low) continue;
        uint32_t middle = first & low ? first | low : (last & ~low) - 1;
        add_encodings(builder, set, first, middle, length);
        add_encodings(builder, set, middle + 1, last, length);
        return;
    }
    int shift = 6 * (length - 1);
    uint8_t lead = lead_bits(length);
    Piece bytes = byte_range(builder, lead | first >> shift, lead | last >> shift);
    while ((shift -= 6) >= 0) {
        Piece next = byte_range(builder, 0x80 | (first >> shift & 63), 0x80 | (last >> shift & 63));
        bytes = followed_by(builder, bytes, next);
    }
    *set = either(builder, bytes, *set);
}

// The lead bytes whose characters all lie between `first` and `last`, which are within the span.
static ByteSet whole_leads(const Span *span, uint32_t first, uint32_t last) {
    int shift = 6 * (span->length - 1);
    uint32_t low = (1u << shift) - 1;
    int from = (int)(first >> shift) + (first != span->first && first & low);
    int to = (int)(last >> shift) - (last != span->last && (last & low) != low);
    return from <= to ? set_range(lead_bits(span->length) | from, lead_bits(span->length) | to) : (ByteSet){{0}};
}

static Piece character_set(Builder *builder) {
    uint32_t sets = add_set(builder, (ByteSet){{0}});
    add_set(builder, (ByteSet){{0}});
    Piece set = node(builder, NODE_BYTES, sets);
    builder->network->nodes.at[set.start].is_set = true;

    ByteSet leads = {{0}};
    for (uint32_t ranges = operand_below(builder, UINT32_MAX); ranges; ranges--) {
        uint32_t first = operand_below(builder, 0x110000), last = operand_below(builder, 0x110000);
        require(builder, first <= last);
        for (const Span *span = spans; span < spans + sizeof spans / sizeof *spans; span++) {
            uint32_t from = first > span->first ? first : span->first, to = last < span->last ? last : span->last;
            if (from > to) continue;
            leads = set_union(leads, whole_leads(span, from, to));
            if (span->length > 1) add_encodings(builder, &set, from, to, span->length);
        }
    }
    builder->network->sets.at[sets] = set_common(leads, set_range(0, 0x7f));
    builder->network->sets.at[sets + 1] = leads;
    return set;
}

static void define_rule(Builder *builder, uint32_t rule, Piece body) {
    builder->network->rules.at[rule].start = followed_by(builder, body, node(builder, NODE_RETURN, rule)).start;
}

static Piece as_call(Builder *builder, Piece body) {
    Network *network = builder->network;
    bool exits_at_once = body.first_exit == body.start && body.last_exit == body.first_exit;
    if (network->nodes.at[body.start].kind == NODE_CALL && exits_at_once) return body;
    uint32_t rule = (uint32_t)network->rules.count;
    PUSH(builder->region, network->rules, (Rule){0});
    define_rule(builder, rule, body);
    return node(builder, NODE_CALL, rule);
}

static Piece repeat(Builder *builder, Piece body) {
    Network *network = builder->network;
    uint32_t least = operand_below(builder, BQ_UNBOUNDED), most = operand_below(builder, BQ_UNBOUNDED + 1ull);
    require(builder, least <= most);
    if (most == 0) {
        Piece nothing = node(builder, NODE_EMPTY, 0);
        followed_by(builder, body, nothing); // never entered, but no node is left without a successor
        return nothing;
    }
    if (most == 1) return least ? body : with_exits_of(builder, fork_to(builder, body), body);
    if (most == BQ_UNBOUNDED && least <= 1) {
        Piece again = fork_to(builder, body);
        PUSH(builder->region, builder->loops, again.start);
        Piece loop = followed_by(builder, body, again);
        return least ? loop : again;
    }
    if (!body.plain) {
        body = as_call(builder, body);
        network->nodes.at[body.start].is_round = true;
    }
    Piece counter = node(builder, NODE_REPEAT, (uint32_t)network->repeats.count);
    PUSH(builder->region, network->repeats, (Repeat){body.start, least, most});
    PUSH(builder->region, builder->loops, counter.start);
    followed_by(builder, body, counter);
    return counter;
}

static Piece pop(Builder *builder) {
    require(builder, builder->stack.count > 0);
    return builder->stack.at[--builder->stack.count];
}

static Piece joined(Builder *builder, Piece (*join)(Builder *, Piece, Piece), uint32_t count) {
    require(builder, count > 0);
    Piece whole = pop(builder);
    while (--count) whole = join(builder, pop(builder), whole);
    return whole;
}

static Piece expression(Builder *builder, uint32_t operation) {
    switch (operation) {
    case BQ_OP_LITERAL: return literal(builder);
    case BQ_OP_SET: return character_set(builder);
    case BQ_OP_TOKEN: return node(builder, NODE_TOKEN, operand_below(builder, builder->tokens));
    case BQ_OP_OTHER_TOKEN: return node(builder, NODE_OTHER_TOKEN, operand_below(builder, builder->tokens));
    case BQ_OP_CALL: return node(builder, NODE_CALL, operand_below(builder, builder->named_rules));
    case BQ_OP_CHOICE: return joined(builder, either, operand_below(builder, UINT32_MAX));
    case BQ_OP_REPEAT: return repeat(builder, pop(builder));
    default: {
        uint32_t count = operand_below(builder, UINT32_MAX);
        return count ? joined(builder, followed_by, count) : node(builder, NODE_EMPTY, 0);
    }
    }
}

void bq_network_build(Network *network, Region *region, const uint32_t *program, size_t length, uint32_t rules,
                      const bq_vocabulary *vocabulary) {
    Builder builder = {network, region, program, program + length, .tokens = vocabulary->tokens, .named_rules = rules};
    require(&builder, rules > 0 && rules <= length);
    for (uint32_t rule = 0; rule < rules; rule++) PUSH(region, network->rules, (Rule){0});
    for (int byte = 0; byte < 256; byte++) PUSH(region, network->sets, set_range(byte, byte));
    Piece start = node(&builder, NODE_CALL, 0);
    followed_by(&builder, start, node(&builder, NODE_ACCEPT, 0));

    while (builder.at < builder.end) {
        uint32_t operation = operand_below(&builder, BQ_OP_RULE + 1);
        if (operation == BQ_OP_RULE) {
            require(&builder, builder.stack.count == 1 && builder.defined_rules < rules);
            define_rule(&builder, builder.defined_rules++, pop(&builder));
        } else {
            Piece piece = expression(&builder, operation);
            PUSH(region, builder.stack, piece);
        }
    }
    require(&builder, builder.stack.count == 0 && builder.defined_rules == rules);
    bq_network_analyse(network, region);
    for (size_t i = 0; i < builder.loops.count; i++) bq_network_mark_loop(network, vocabulary, builder.loops.at[i]);
}
