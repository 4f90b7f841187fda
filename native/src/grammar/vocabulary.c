#include "grammar/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "core/handle.h"

enum { LONGEST_TOKEN = 2048 }; // bytes; a walk recurses once for each

// Slices as pairs of first and last lead byte. A token joins the first that it fits. No slice holds a quote, a
// backslash or a control character, since those are what ends a string or a line. The lead bytes C2 and E2 are apart
// from the other scripts because grammars often exclude the line separators behind them.
#define LOWER "az"
#define LETTERS "azAZ"
#define SCRIPTS LETTERS "  \xc3\xe1\xe3\xef"
#define PLAIN " !#[]~\xc2\xf4"
static const struct {
    const char *first, *rest;
} slice_shapes[SLICES - 1] = {
    {LOWER, LOWER},  {"  ", LOWER},      {LETTERS, LETTERS},  {"  ", LETTERS}, {"__", LETTERS}, {"..", LETTERS},
    {"((", LETTERS}, {SCRIPTS, SCRIPTS}, {" !#[]~", LETTERS}, {"09", "09"},    {PLAIN, PLAIN},
};

typedef struct {
    const uint8_t *text;
    uint32_t token;
    uint16_t bytes, characters;
    uint8_t slice;
} Entry;

static ByteSet set_of_ranges(const char *ranges) {
    ByteSet set = {{0}};
    for (; *ranges; ranges += 2) set = set_union(set, set_range((uint8_t)ranges[0], (uint8_t)ranges[1]));
    return set;
}

static const Utf8Form *form_of(uint8_t lead) {
    for (const Utf8Form *form = utf8_forms; form < utf8_forms + UTF8_FORMS; form++)
        if (form->first_lead <= lead && lead <= form->last_lead) return form;
    return NULL;
}

// A last character that is cut short counts as whole: what allows every such character allows its start.
static void classify(const bq_vocabulary *vocabulary, Entry *entry) {
    entry->slice = SLICES - 1;
    ByteSet later_leads = {{0}};
    for (int at = 0; at < entry->bytes; entry->characters++) {
        uint8_t lead = entry->text[at];
        const Utf8Form *form = form_of(lead);
        if (!form) return;
        if (at++) later_leads = set_union(later_leads, set_range(lead, lead));
        for (int position = 1; position < form->length && at < entry->bytes; position++) {
            ByteSet allowed = utf8_bytes(form, position);
            if (!set_has(&allowed, entry->text[at++])) return;
        }
    }
    for (entry->slice = 0; entry->slice < SLICES - 1; entry->slice++) {
        const Slice *slice = &vocabulary->slices[entry->slice];
        if (set_has(&slice->first, entry->text[0]) && set_is_empty(set_without(later_leads, slice->rest))) return;
    }
}

static int by_slice_and_text(const void *left, const void *right) {
    const Entry *a = left, *b = right;
    if (a->slice != b->slice) return a->slice - b->slice;
    int order = memcmp(a->text, b->text, a->bytes < b->bytes ? a->bytes : b->bytes);
    return order ? order : a->bytes - b->bytes;
}

// Where the entries that share a node with `entry` end.
static const Entry *node_end(const Entry *entry, const Entry *end, int depth) {
    const Entry *next = entry + 1;
    while (next < end && next->text[depth] == entry->text[depth] && next->bytes > depth + 1) next++;
    return next;
}

// The entries are sorted, agree on their first `depth` bytes, and are longer than that.
static uint32_t add_siblings(bq_vocabulary *vocabulary, const Entry *begin, const Entry *end, int depth) {
    if (begin == end) return 0;
    uint32_t first = (uint32_t)vocabulary->nodes.count;
    for (const Entry *entry = begin, *next; entry < end; entry = next) {
        next = node_end(entry, end, depth);
        TrieNode node = {.token = entry->token, .byte = entry->text[depth], .has_token = entry->bytes == depth + 1};
        node.is_last = next == end;
        for (const Entry *below = entry; below < next; below++)
            if (below->characters > node.longest) node.longest = below->characters < 255 ? below->characters : 255;
        PUSH(&vocabulary->region, vocabulary->nodes, node);
    }
    uint32_t node = first;
    for (const Entry *entry = begin, *next; entry < end; entry = next, node++) {
        next = node_end(entry, end, depth);
        uint32_t children = add_siblings(vocabulary, entry + (entry->bytes == depth + 1), next, depth + 1);
        vocabulary->nodes.at[node].children = children;
    }
    return first;
}

static uint32_t *new_mask(bq_vocabulary *vocabulary) {
    return bq_region_take_zeroed(&vocabulary->region, vocabulary->mask_words * sizeof(uint32_t));
}

static void add_masks(bq_vocabulary *vocabulary, Slice *slice, const Entry *begin, const Entry *end) {
    slice->all = new_mask(vocabulary);
    for (int length = 1; length <= SLICE_LENGTHS; length++) slice->up_to_length[length] = new_mask(vocabulary);
    for (const Entry *entry = begin; entry < end; entry++) {
        mask_add(slice->all, entry->token);
        for (int length = entry->characters; length <= SLICE_LENGTHS; length++)
            mask_add(slice->up_to_length[length], entry->token);
    }
}

static void add_slices(bq_vocabulary *vocabulary, Entry *entries, size_t count) {
    for (int i = 0; i < SLICES - 1; i++) {
        vocabulary->slices[i].first = set_of_ranges(slice_shapes[i].first);
        vocabulary->slices[i].rest = set_of_ranges(slice_shapes[i].rest);
    }
    for (size_t i = 0; i < count; i++) classify(vocabulary, &entries[i]);
    qsort(entries, count, sizeof *entries, by_slice_and_text);

    PUSH(&vocabulary->region, vocabulary->nodes, (TrieNode){0}); // so that index 0 can mean "none"
    const Entry *end = entries;
    for (int i = 0; i < SLICES; i++) {
        Slice *slice = &vocabulary->slices[i];
        const Entry *begin = end;
        for (; end < entries + count && end->slice == i; end++)
            slice->starts = set_union(slice->starts, set_range(end->text[0], end->text[0]));
        slice->tokens = (uint32_t)(end - begin);
        slice->trie = add_siblings(vocabulary, begin, end, 0);
        if (slice->tokens && i < SLICES - 1) add_masks(vocabulary, slice, begin, end);
    }
}

static void *copy_of(Region *region, const void *data, size_t bytes) {
    return memcpy(bq_region_take(region, bytes), data, bytes);
}

static void fill(bq_vocabulary *vocabulary, const uint8_t *text, const uint32_t *offsets, const uint8_t *kinds) {
    Region *region = &vocabulary->region;
    uint32_t tokens = vocabulary->tokens;
    if (!tokens) bq_region_fail(region, "the vocabulary is empty");
    for (uint32_t token = 0; token < tokens; token++)
        if (offsets[token + 1] < offsets[token] || offsets[token + 1] - offsets[token] > LONGEST_TOKEN)
            bq_region_fail(region, "the vocabulary has a token longer than 2048 bytes");
    vocabulary->mask_words = (tokens + 31) / 32;
    vocabulary->text = copy_of(region, text, offsets[tokens]);
    vocabulary->offsets = copy_of(region, offsets, (tokens + (size_t)1) * sizeof *offsets);
    vocabulary->kinds = copy_of(region, kinds, tokens);
    vocabulary->terminals = new_mask(vocabulary);

    Entry *entries = bq_region_resize(region, NULL, tokens * sizeof *entries);
    size_t count = 0;
    for (uint32_t token = 0; token < tokens; token++) {
        Entry entry = {.text = text + offsets[token], .token = token, .bytes = offsets[token + 1] - offsets[token]};
        if (kinds[token] == BQ_TOKEN_END) {
            PUSH(region, vocabulary->end_tokens, token);
        } else if (entry.bytes && entry.text[0]) {
            mask_add(vocabulary->terminals, token);
            if (entry.bytes > vocabulary->longest) vocabulary->longest = entry.bytes;
            if (kinds[token] == BQ_TOKEN_TEXT) entries[count++] = entry;
        }
    }
    add_slices(vocabulary, entries, count);
    bq_region_resize(region, entries, 0);
}

bq_vocabulary *bq_vocabulary_new(const uint8_t *text, const uint32_t *offsets, const uint8_t *kinds, uint32_t tokens) {
    bq_vocabulary *volatile vocabulary = bq_handle_new(sizeof *vocabulary);
    if (!vocabulary) return NULL;
    atomic_init(&vocabulary->owners, 1);
    vocabulary->tokens = tokens;
    if (setjmp(vocabulary->region.escape)) {
        bq_vocabulary_free(vocabulary);
        return NULL;
    }
    fill(vocabulary, text, offsets, kinds);
    return vocabulary;
}

void bq_vocabulary_free(bq_vocabulary *vocabulary) {
    if (!vocabulary || --vocabulary->owners) return;
    bq_region_release(&vocabulary->region);
    bq_handle_free(vocabulary);
}
