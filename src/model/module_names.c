#include "model/module_names.h"

#include "base/util.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum {
    LONGEST_PATTERN = 256,
    MOST_TRIALS = 500000,  /* the limit on a config's work; a trial is one pattern on one layer */
    STEPS_PER_TRIAL = 400, /* so many of PCRE2's steps count as one more trial, which bounds backtracking */
    MOST_STEPS = 100000,   /* after so many steps on one name, an expression is given up */
    NAME_BYTES = 160
};

typedef struct matcher {
    bool known;        /* false once the pattern has failed to compile or to finish */
    pcre2_code *regex; /* NULL for a shell pattern */
    pcre2_match_data *match;
    pcre2_match_context *context;
    int64_t steps, last_step;
    char glob[LONGEST_PATTERN + 8];
} matcher;

/* How checkpoints spell a module's name: PREFIX.LAYER.PARENT.NAME, as in model.layers.3.mlp.down_proj. NULL
 * ends each list. Expert 0 stands for all experts. */
typedef struct naming {
    const char *prefixes[4];
    const char *parents[KM_OUTSIDE_LAYERS][4];
} naming;

static const naming *naming_of(const km_config *config) {
    static const naming llama = {{"model.layers"},
                                 {{"self_attn"},
                                  {"mlp"},
                                  {"mlp.shared_experts", "mlp.shared_expert"},
                                  {"mlp.experts.0", "mlp.experts", "block_sparse_moe.experts.0"}}};
    static const naming multimodal = {
        {"model.layers", "language_model.model.layers", "model.language_model.layers"},
        {{"self_attn"},
         {"mlp", "feed_forward"},
         {"mlp.shared_experts", "mlp.shared_expert", "feed_forward.shared_expert"},
         {"mlp.experts.0", "mlp.experts", "feed_forward.experts.0"}}};
    /* Where every layer has both a dense MLP and experts, "mlp" is the dense one alone. */
    static const naming side_by_side = {{"model.layers", "model.language_model.layers"},
                                        {{"self_attn"}, {"mlp"}, {"mlp"}, {"experts.0", "experts", "moe"}}};
    static const naming gpt2 = {{"transformer.h"}, {{"attn"}, {"mlp"}}};
    static const naming hybrid = {{"backbone.layers", "model.layers"},
                                  {{"mixer"}, {"mixer"}, {"mixer.shared_experts"}, {"mixer.experts.0"}}};
    if (km_config_get(config, "hybrid_override_pattern"))
        return &hybrid;
    if (json_object_get_boolean(km_config_get(config, "enable_moe_block")))
        return &side_by_side;
    if (km_config_get(config, "n_embd"))
        return &gpt2;
    return config->text == config->root ? &llama : &multimodal;
}

static int count_step(pcre2_callout_block *where, void *data) {
    (void)where;
    matcher *m = data;
    return ++m->steps > m->last_step ? PCRE2_ERROR_MATCHLIMIT : 0;
}

/* Anchored at the start only, as Python's re.match is. */
static bool compile_regex(const char *pattern, matcher *m) {
    m->regex = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED | PCRE2_AUTO_CALLOUT,
                             &(int){0}, &(PCRE2_SIZE){0}, NULL);
    m->match = pcre2_match_data_create(1, NULL);
    m->context = pcre2_match_context_create(NULL);
    return m->regex && m->match && m->context && pcre2_set_callout(m->context, count_step, m) == 0;
}

static bool matches_regex(matcher *m, const char *name) {
    m->last_step = m->steps + MOST_STEPS;
    const int result = pcre2_match(m->regex, (PCRE2_SPTR)name, strlen(name), 0, 0, m->match, m->context);
    m->known &= result >= PCRE2_ERROR_NOMATCH;
    return result >= 0;
}

static bool compile(const char *pattern, matcher *m) {
    if (strlen(pattern) > LONGEST_PATTERN)
        return false;
    if (strncmp(pattern, "re:", 3) == 0)
        return compile_regex(pattern + 3, m);
    /* Between dots, "mlp.gate" does not name "mlp.gate_proj". */
    pattern += strspn(pattern, ".");
    size_t length = strlen(pattern);
    length -= length > 0 && pattern[length - 1] == '.';
    snprintf(m->glob, sizeof m->glob, "*.%.*s.*", (int)length, pattern);
    return true;
}

static bool matches_in(matcher *m, const char *parent, const char *names) {
    for (size_t length; (length = strcspn(names, " ")); names += length + (names[length] == ' ')) {
        char name[NAME_BYTES];
        snprintf(name, sizeof name, ".%s%.*s%s", parent, (int)length, names, m->regex ? "" : ".weight.");
        if (m->regex ? m->known && matches_regex(m, name + 1) : fnmatch(m->glob, name, 0) == 0)
            return true;
    }
    return false;
}

static bool matches_layer(matcher *m, const naming *style, const km_module *module, int64_t layer) {
    if (module->group == KM_OUTSIDE_LAYERS)
        return matches_in(m, "", module->names) || matches_in(m, "model.", module->names);
    for (const char *const *prefix = style->prefixes; *prefix; prefix++) {
        for (const char *const *parent = style->parents[module->group]; *parent; parent++) {
            char path[NAME_BYTES / 2];
            snprintf(path, sizeof path, "%s.%d.%s.", *prefix, (int)layer, *parent);
            if (matches_in(m, path, module->names))
                return true;
        }
    }
    return false;
}

/* The first part of a dotted name that is a number, which can only be a layer's; -1 if there is none. */
static int64_t layer_named(const char *pattern) {
    for (const char *at = pattern; (at = strchr(at, '.'));) {
        char *end = NULL;
        const long layer = isdigit((unsigned char)*++at) ? strtol(at, &end, 10) : -1;
        if (end && (*end == '.' || *end == '\0'))
            return km_min(layer, KM_MAX_LAYERS);
    }
    return -1;
}

void km_match_pattern(km_config *config, const char *pattern, const km_module *module,
                      km_match matches[KM_MAX_LAYERS]) {
    if (config->status != KMINT_OK)
        return;
    const naming *style = naming_of(config);
    matcher m = {0};
    m.known = compile(pattern, &m);
    const int64_t only = m.known && !m.regex ? layer_named(pattern) : -1;
    const int64_t end = only < 0 ? module->end_layer : km_min(only + 1, module->end_layer);
    for (int64_t layer = km_max(only, module->first_layer); layer < end; layer++) {
        if (matches[layer] != KM_MATCHED && m.known && matches_layer(&m, style, module, layer))
            matches[layer] = KM_MATCHED;
        if (matches[layer] != KM_MATCHED && !m.known)
            matches[layer] = KM_PERHAPS_MATCHED;
    }
    if (!m.known)
        km_config_note(config, "assumed: \"%.*s\", which kmint cannot evaluate, may name any layer or none",
                       (int)km_min((int64_t)strcspn(pattern, "\n"), 80), pattern);
    pcre2_code_free(m.regex);
    pcre2_match_data_free(m.match);
    pcre2_match_context_free(m.context);
    config->pattern_trials += only < 0 ? module->end_layer - module->first_layer : 0;
    config->pattern_trials += m.steps / STEPS_PER_TRIAL;
    if (config->pattern_trials > MOST_TRIALS)
        km_config_refuse(config,
                         "the quantisation config has too many patterns: trying each on every linear layer "
                         "takes more than %d trials, which is the limit",
                         MOST_TRIALS);
}

void km_match_module(km_config *config, json_object *patterns, const km_module *module,
                     km_match matches[KM_MAX_LAYERS]) {
    if (!patterns)
        return;
    if (!json_object_is_type(patterns, json_type_array)) {
        km_config_refuse(config, "the quantisation config lists modules as %s; that must be a list of names",
                         km_json_quote(patterns).text);
        return;
    }

    for (size_t i = 0; i < json_object_array_length(patterns) && config->status == KMINT_OK; i++) {
        json_object *item = json_object_array_get_idx(patterns, i);
        if (!json_object_is_type(item, json_type_string))
            km_config_refuse(config, "the quantisation config lists the module %s; that must be a name",
                             km_json_quote(item).text);
        else
            km_match_pattern(config, json_object_get_string(item), module, matches);
    }
}
