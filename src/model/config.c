#include "model/config.h"

#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

/* Small enough that products of two sizes, and small multiples of those, fit in 64 bits. */
enum { LARGEST_SIZE = 1 << 24, NAME_BYTES = 64, LINE_BYTES = 1024 };

#define GEMMA_2_SIZES "hidden_size=2304 intermediate_size=9216 num_attention_heads=8 num_key_value_heads=4"

/* What cannot be told from a config's fields: whether the MLP is gated, and the values that the family's
 * config class in transformers gives to omitted fields. transformers omits the main sizes only from a config
 * that is nested in a multimodal one, so those defaults, `nested`, do not apply to a flat config. */
static const struct {
    const char *types;
    km_mlp_kind mlp;
    const char *defaults;
    const char *nested;
} families[] = {
    {"llama", KM_MLP_GATED,
     .nested = "hidden_size=4096 intermediate_size=11008 num_attention_heads=32 vocab_size=32000"},
    {"mistral", KM_MLP_GATED, "num_key_value_heads=8",
     "hidden_size=4096 intermediate_size=14336 num_attention_heads=32 vocab_size=32000"},
    {"gemma", KM_MLP_GATED, .defaults = "head_dim=256 vocab_size=256000"},
    {"gemma2", KM_MLP_GATED, "head_dim=256 vocab_size=256000", GEMMA_2_SIZES},
    {"gemma3 gemma3_text", KM_MLP_GATED, "head_dim=256 vocab_size=262208", GEMMA_2_SIZES},
    {"qwen3", KM_MLP_GATED, .defaults = "head_dim=128"},
    {"gpt_oss", KM_MLP_GATED, .defaults = "head_dim=64"},
    {"mixtral phi3 qwen2 qwen2_moe qwen3_moe qwen3_next deepseek deepseek_v2 deepseek_v3 deepseek_v32 "
     "kimi_k2 glm4_moe llama4_text",
     .mlp = KM_MLP_GATED},
    {"gpt2 gpt_bigcode gptj gpt_neox phi starcoder2 nemotron nemotron_h", .mlp = KM_MLP_PLAIN},
};

/* Copies the next word of a list and moves past it. False at the end. */
static bool next_word(const char **words, char word[NAME_BYTES]) {
    const size_t length = strcspn(*words, " ");
    snprintf(word, NAME_BYTES, "%.*s", (int)length, *words);
    *words += length + ((*words)[length] == ' ');
    return length > 0;
}

bool km_word_in(const char *word, const char *words) {
    for (char candidate[NAME_BYTES]; next_word(&words, candidate);)
        if (strcasecmp(candidate, word) == 0)
            return true;
    return false;
}

/* Leaves the spelling that was found in `name`. */
static json_object *find_member(json_object *object, const char *names, char name[NAME_BYTES]) {
    json_object *member = NULL;
    while (!member && next_word(&names, name))
        member = json_object_object_get(object, name);
    return member;
}

static const char *word_of(json_object *value) {
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : "";
}

json_object *km_member(json_object *object, const char *names) {
    return find_member(object, names, (char[NAME_BYTES]){0});
}

const char *km_member_word(json_object *object, const char *names) {
    return word_of(km_member(object, names));
}

static json_object *find_field(const km_config *config, const char *names, char name[NAME_BYTES]) {
    json_object *field = find_member(config->text, names, name);
    return field ? field : find_member(config->root, names, name);
}

json_object *km_config_get(const km_config *config, const char *names) {
    return find_field(config, names, (char[NAME_BYTES]){0});
}

const char *km_config_word(const km_config *config, const char *names) {
    return word_of(km_config_get(config, names));
}

/* `least` after a fault. */
static int64_t read_integer(km_config *config, json_object *field, const char *name, int64_t least) {
    int64_t value = 0;
    if (config->status == KMINT_OK && km_json_integer(field, name, least, LARGEST_SIZE, &value) != KMINT_OK)
        km_config_refuse(config, "%s", kmint_last_error());
    return config->status == KMINT_OK ? value : least;
}

int64_t km_config_count(km_config *config, const char *names) {
    char name[NAME_BYTES];
    json_object *field = find_field(config, names, name);
    return field ? read_integer(config, field, name, 0) : 0;
}

/* The value that a list of "name=value" gives to `name`, or 0. */
static int64_t default_in(const char *defaults, const char *name) {
    const size_t length = strlen(name);
    for (char pair[NAME_BYTES]; defaults && next_word(&defaults, pair);)
        if (strncmp(pair, name, length) == 0 && pair[length] == '=')
            return strtol(pair + length + 1, NULL, 10);
    return 0;
}

int64_t km_config_size(km_config *config, const char *names, int64_t fallback) {
    char name[NAME_BYTES];
    json_object *field = find_field(config, names, name);
    if (field)
        return read_integer(config, field, name, 1);
    next_word(&(const char *){names}, name);
    /* In transformers, an omitted field takes the family's default; a null is derived from others. */
    const bool omitted = !json_object_object_get_ex(config->text, name, NULL);
    const int64_t usual =
        km_max(default_in(config->defaults[0], name), default_in(config->defaults[1], name));
    if (usual && (omitted || !fallback)) {
        km_config_note(config, "assumed: %s is %" PRId64 ", the default of %s", name, usual, config->type);
        return usual;
    }
    if (!fallback)
        km_config_lacks(config, names);
    return fallback ? fallback : 1;
}

static bool holds_any(const char *name, const char *stems) {
    for (char stem[NAME_BYTES]; next_word(&stems, stem);)
        if (strstr(name, stem))
            return true;
    return false;
}

/* A shape comes from a size, a switch that is on, or a table of those. */
static bool may_change_a_shape(const char *name, json_object *value) {
    /* These are about arithmetic, training, which layers are of which kind, or parts that have their own
     * notes. */
    static const char harmless[] =
        "bias norm scal softmax softcap factor multiplier alpha beta clip fp32 temperature sink "
        "rope window chunk local parallel overlap flash cache drop loss capacity "
        "per_tok topk top_k layer idx interval type lm_head cross index_ linear_ mamba ssm swa_ mtp";
    if (holds_any(name, harmless))
        return false;
    switch (json_object_get_type(value)) {
    case json_type_int:
    case json_type_boolean: return json_object_get_boolean(value);
    case json_type_array: return json_object_array_length(value) > 0;
    case json_type_object: return json_object_object_length(value) > 0;
    default: return false;
    }
}

void km_config_begin_block(km_config *config, const km_block_fields *block) {
    config->block = block;
    config->block_left_out = false;
    if (!block || config->mlp != KM_MLP_UNKNOWN)
        return;
    km_for_members(field, config->text) {
        if (holds_any(field.key, block->stems) && !km_word_in(field.key, block->understood) &&
            may_change_a_shape(field.key, field.val))
            km_config_leave_block_out(config, "kmint does not understand", field.key);
    }
}

void km_config_leave_block_out(km_config *config, const char *fault, const char *field) {
    km_config_note(config, "left out: %s, as %s \"%.60s\"; %s", config->block->name, fault, field,
                   config->block->remedy);
    config->block_left_out = true;
}

void km_config_lacks(km_config *config, const char *names) {
    char name[NAME_BYTES];
    next_word(&names, name);
    if (config->block && config->mlp == KM_MLP_UNKNOWN)
        km_config_leave_block_out(config, "there is no", name);
    km_config_refuse(config, "has no \"%s\"%s%s%s, so the model's shapes cannot be derived", name,
                     *names ? " (or " : "", names, *names ? ")" : "");
}

bool km_config_is_planning(const km_config *config) {
    return config->status == KMINT_OK && !config->block_left_out;
}

void km_config_refuse(km_config *config, const char *format, ...) {
    if (!km_config_is_planning(config))
        return;
    char text[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    config->status = km_fail(KMINT_ERROR_INVALID, "%s: %s", km_buffer_text(&config->path), text);
}

void km_config_note(km_config *config, const char *format, ...) {
    if (config->block_left_out)
        return;
    char text[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    km_buffer line = {0};
    km_buffer_printf(&line, "%s: %s\n", km_buffer_text(&config->path), text);
    if (!strstr(km_buffer_text(config->notes), km_buffer_text(&line)))
        km_buffer_append(config->notes, line.data, line.size);
    km_buffer_free(&line);
}

int64_t km_config_shard(km_config *config, const char *what, int64_t size, const char *option,
                        int64_t ranks) {
    if (size % ranks != 0)
        km_config_refuse(config, "%s is %" PRId64 ", which does not divide by %s %" PRId64, what, size,
                         option, ranks);
    return km_max(size / ranks, 1);
}

kmint_status km_config_open(const char *path, km_buffer *notes, km_config *config) {
    *config = (km_config){.notes = notes};
    struct stat file;
    const bool folder = stat(path, &file) == 0 && S_ISDIR(file.st_mode);
    km_buffer_printf(&config->path, "%s%s%s", path, folder && path[strlen(path) - 1] != '/' ? "/" : "",
                     folder ? "config.json" : "");
    KM_TRY(km_buffer_status(&config->path));
    /* As in Python, whose reader is the one that engines use. */
    KM_TRY(km_json_read(config->path.data, KM_LAST_REPEAT_WINS, &config->root));
    if (km_member(config->root, "problems"))
        km_config_refuse(config, "is a manifest, not a model's config; give it without --model");

    json_object *nested =
        km_member(config->root, "text_config llm_config language_config transformer_layer_config");
    config->text = json_object_is_type(nested, json_type_object) ? nested : config->root;
    config->type = km_config_word(config, "model_type");
    for (size_t i = 0; i < KM_COUNT(families); i++) {
        if (km_word_in(config->type, families[i].types)) {
            config->mlp = families[i].mlp;
            config->defaults[0] = families[i].defaults;
            config->defaults[1] = config->text == config->root ? NULL : families[i].nested;
        }
    }
    return config->status;
}

void km_config_close(km_config *config) {
    json_object_put(config->root);
    km_buffer_free(&config->path);
}
