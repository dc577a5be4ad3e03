/* The calls that a server makes for one model. They are written out from its layers' sizes, and use nothing
 * of the code that plans a model, so that they can test it. */
#pragma once

#include "ops/op.h"

typedef enum km_layer_kind {
    KM_LAYER_BF16,
    KM_LAYER_SCORES,   /* a router or lm_head: BF16 in, and BF16 or FP32 out */
    KM_LAYER_BLOCK_FP8 /* with its quantiser */
} km_layer_kind;

typedef struct km_layer {
    int64_t n, k;
    km_layer_kind kind;
} km_layer;

typedef struct km_served_model {
    km_layer layers[12]; /* an n of 0 ends them */
    int64_t vocabulary;
    int64_t heads; /* of latent attention with an FP8 weight; else 0 */
    int64_t latent, nope, rope, value;
} km_served_model;

/* The calls' operands lie at the starts of these, and `call` is given each op's public arguments. */
typedef struct km_server {
    char *activations, *weights, *results;
    char *factors;       /* scales and bias, which are read */
    char *small_results; /* indices, and the quantiser's scales */
    kmint_status (*call)(km_op_id op, const void *args, void *user);
    void *user;
    const char *target; /* the architecture that it runs on */
    void (*wait)(void); /* for its launches; NULL if none runs */
} km_server;

/* A `call` that launches, on the kmint_context that is `user`. */
kmint_status km_server_launch(km_op_id op, const void *args, void *user);

/* One step of `m` tokens. Each call must succeed. */
void km_serve_step(const km_served_model *model, const km_server *server, int64_t m);

enum { KM_SERVED_LARGEST_M = 16384 };

/* A step at every M from 1 to 512, at 200 seeded random M above that, and at the largest. */
void km_serve_every_m(const km_served_model *model, const km_server *server);

/* In km_enter_scratch's folder, with a pack that was baked for the model: serves every M from that pack
 * alone, then records a few small steps, bakes a pack of the recording, and serves every M from that one
 * alone. */
void km_assert_served_from_packs(const km_served_model *model, km_server server, const char *pack);
