#include "model/module_names.h"

#include "base/util.h"

#include <ctype.h>
#include <fnmatch.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>

/* Each pattern that names no layer is tried on every layer, and regcomp takes time that is exponential in the
 * number of nested repeats. */
enum { LONGEST_PATTERN = 256, MOST_TRIALS = 500000, MOST_REPEATS = 8, NAME_BYTES = 160 };

typedef struct matcher {
    bool is_regex;
    regex_t regex;
    char glob[LONGEST_PATTERN + 8];
} matcher;

/* What checkpoints put before and after a layer's number. NULL ends each list. */
typedef struct naming {
    const char *prefixes[4];
    const char *parents[KM_OUTSIDE_LAYERS][4];
} naming;

static const naming *naming_of(const km_config *config) {
    static const naming llama = {{"model.layers"},
                                 {{"self_attn"}, {"mlp"}, {"mlp.shared_experts", "mlp.shared_expert"}}};
    static const naming multimodal = {
        {"model.layers", "language_model.model.layers", "model.language_model.layers"},
        {{"self_attn"},
         {"mlp", "feed_forward"},
         {"mlp.shared_experts", "mlp.shared_expert", "feed_forward.shared_expert"}}};
    static const naming gpt2 = {{"transformer.h"}, {{"attn"}, {"mlp"}}};
    static const naming hybrid = {{"backbone.layers", "model.layers"},
                                  {{"mixer"}, {"mixer"}, {"mixer.shared_experts"}}};
    if (km_config_get(config, "hybrid_override_pattern"))
        return &hybrid;
    if (km_config_get(config, "n_embd"))
        return &gpt2;
    return config->text == config->root ? &llama : &multimodal;
}

/* False for what POSIX expressions lack, such as look-ahead, and for counted, nested or very many repeats. */
static bool compile_regex(const char *python, regex_t *regex) {
    km_buffer posix = {0};
    km_buffer_printf(&posix, "^(");
    bool known = true;
    int repeats = 0;
    for (const char *at = python + (python[0] == '^'); *at && known; at++) {
        if (strncmp(at, "\\d", 2) == 0) {
            const char *open = memrchr(python, '[', (size_t)(at - python));
            km_buffer_printf(&posix, open && !memchr(open, ']', (size_t)(at - open)) ? "0-9" : "[0-9]");
            at++;
        } else if (strncmp(at, "(?:", 3) == 0) {
            km_buffer_printf(&posix, "(");
            at += 2;
        } else if (at[0] == '\\') {
            known = at[1] == '.' || at[1] == 'w';
            km_buffer_append(&posix, at++, 2);
        } else {
            const bool nested = strchr("*+", *at) && at > python && strchr(")*+?", at[-1]);
            repeats += strchr("*+?^$", *at) != NULL;
            known = !nested && *at != '{' && strncmp(at, "(?", 2) != 0 && repeats <= MOST_REPEATS;
            km_buffer_append(&posix, at, 1);
        }
    }
    km_buffer_printf(&posix, ")");
    known = known && !posix.failed && regcomp(regex, posix.data, REG_EXTENDED | REG_NOSUB) == 0;
    km_buffer_free(&posix);
    return known;
}

static bool compile(const char *pattern, matcher *m) {
    if (strlen(pattern) > LONGEST_PATTERN)
        return false;
    m->is_regex = strncmp(pattern, "re:", 3) == 0;
    if (m->is_regex)
        return compile_regex(pattern + 3, &m->regex);
    /* Between dots, "mlp.gate" does not name "mlp.gate_proj". */
    pattern += strspn(pattern, ".");
    size_t length = strlen(pattern);
    length -= length > 0 && pattern[length - 1] == '.';
    snprintf(m->glob, sizeof m->glob, "*.%.*s.*", (int)length, pattern);
    return true;
}

static bool matches_in(const matcher *m, const char *parent, const char *names) {
    for (size_t length; (length = strcspn(names, " ")); names += length + (names[length] == ' ')) {
        char name[NAME_BYTES];
        snprintf(name, sizeof name, ".%s%.*s%s", parent, (int)length, names, m->is_regex ? "" : ".weight.");
        if ((m->is_regex ? regexec(&m->regex, name + 1, 0, NULL, 0) : fnmatch(m->glob, name, 0)) == 0)
            return true;
    }
    return false;
}

static bool matches_layer(const matcher *m, const naming *style, const km_module *module, int64_t layer) {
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
    matcher m;
    const bool known = compile(pattern, &m);
    if (!known)
        km_config_note(config, "assumed: \"%.*s\", which kmint cannot evaluate, may name any layer or none",
                       (int)km_min((int64_t)strcspn(pattern, "\n"), 80), pattern);
    const int64_t only = known && !m.is_regex ? layer_named(pattern) : -1;
    const int64_t end = only < 0 ? module->end_layer : km_min(only + 1, module->end_layer);
    for (int64_t layer = km_max(only, module->first_layer); layer < end; layer++)
        if (matches[layer] != KM_MATCHED && (!known || matches_layer(&m, style, module, layer)))
            matches[layer] = known ? KM_MATCHED : KM_PERHAPS_MATCHED;
    if (known && m.is_regex)
        regfree(&m.regex);
    config->pattern_trials += only < 0 ? module->end_layer - module->first_layer : 0;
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
