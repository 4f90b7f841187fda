// Runs the postfix program, joining pieces of graph as Thompson's construction does.
#include "grammar/network.h"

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
} Builder;

enum { CONTINUATION_SET = 256 }; // the sets before it hold one byte each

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

static Piece one_of(Builder *builder, ByteSet set) {
    PUSH(builder->region, builder->network->sets, set);
    return node(builder, NODE_BYTES, (uint32_t)builder->network->sets.count - 1);
}

static Piece byte_range(Builder *builder, uint8_t first, uint8_t last) {
    if (first == last) return node(builder, NODE_BYTES, first);
    if (first == 0x80 && last == 0xbf) return node(builder, NODE_BYTES, CONTINUATION_SET);
    return one_of(builder, set_range(first, last));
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
    uint8_t lead = (uint8_t)(0xff00 >> length);
    Piece bytes = byte_range(builder, lead | first >> shift, lead | last >> shift);
    while ((shift -= 6) >= 0) {
        Piece next = byte_range(builder, 0x80 | (first >> shift & 63), 0x80 | (last >> shift & 63));
        bytes = followed_by(builder, bytes, next);
    }
    *set = either(builder, bytes, *set);
}

static Piece character_set(Builder *builder) {
    static const struct {
        uint32_t first, last;
        int length;
    } spans[] = {{0x80, 0x7ff, 2}, {0x800, 0xd7ff, 3}, {0xe000, 0xffff, 3}, {0x10000, 0x10ffff, 4}};

    Piece set = one_of(builder, (ByteSet){{0}});
    size_t ascii = builder->network->sets.count - 1;
    for (uint32_t ranges = operand_below(builder, UINT32_MAX); ranges; ranges--) {
        uint32_t first = operand_below(builder, 0x110000), last = operand_below(builder, 0x110000);
        require(builder, first <= last);
        ByteSet *bytes = &builder->network->sets.at[ascii];
        if (first < 0x80) *bytes = set_union(*bytes, set_range(first, last < 0x80 ? last : 0x7f));
        for (size_t i = 0; i < sizeof spans / sizeof *spans; i++) {
            uint32_t from = first > spans[i].first ? first : spans[i].first;
            uint32_t to = last < spans[i].last ? last : spans[i].last;
            if (from <= to) add_encodings(builder, &set, from, to, spans[i].length);
        }
    }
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
    if (most == 0) return node(builder, NODE_EMPTY, 0);
    if (most == 1) return least ? body : with_exits_of(builder, fork_to(builder, body), body);
    if (most == BQ_UNBOUNDED && least <= 1) {
        Piece again = fork_to(builder, body);
        Piece loop = followed_by(builder, body, again);
        return least ? loop : again;
    }
    if (!body.plain) {
        body = as_call(builder, body);
        network->nodes.at[body.start].is_round = true;
    }
    Piece counter = node(builder, NODE_REPEAT, (uint32_t)network->repeats.count);
    PUSH(builder->region, network->repeats, (Repeat){body.start, least, most});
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
                      uint32_t tokens) {
    Builder builder = {network, region, program, program + length, .tokens = tokens, .named_rules = rules};
    require(&builder, rules > 0 && rules <= length);
    for (uint32_t rule = 0; rule < rules; rule++) PUSH(region, network->rules, (Rule){0});
    for (int byte = 0; byte < 256; byte++) PUSH(region, network->sets, set_range(byte, byte));
    PUSH(region, network->sets, set_range(0x80, 0xbf));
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
}
